//! Finds the program, and refuses one that the stand-in could not be loaded into.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt};

use rustix::fs::{Access, access};
use rustix::process::{getgid, getuid};

use super::elf::Elf;

/// The kernel reads this much of a script's first line.
const MAX_SCRIPT_LINE: u64 = 256;

pub struct Program {
    path: PathBuf,
    /// The file that the kernel loads: the program, or its interpreter if it is a script.
    image: PathBuf,
    elf: Option<Elf>,
}

impl Program {
    /// Looks `name` up as a shell would. One that takes no preload is refused if it `needs_preload`.
    pub fn find(name: &OsStr, needs_preload: bool) -> Result<Self, Refusal> {
        let refuse = |reason| Refusal { program: name.to_owned(), reason };
        let path = locate(name).map_err(refuse)?;
        let image = interpreter(&path).unwrap_or_else(|| path.clone());
        let elf = Elf::read(&image);
        match &elf {
            Some(elf) if !elf.native => Err(refuse(Reason::Foreign)),
            _ if !needs_preload => Ok(Self { path, image, elf }),
            Some(elf) if !elf.dynamic => Err(refuse(Reason::Static)),
            _ if changes_identity(&image) => Err(refuse(Reason::SetId)),
            _ => Ok(Self { path, image, elf }),
        }
    }

    /// What starts it under the name that it was asked for by.
    pub fn command(&self, name: &OsStr, arguments: &[OsString]) -> Command {
        let mut command = Command::new(&self.path);
        command.arg0(name).args(arguments);
        command
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The loaded file and what it says, unless it cannot be read.
    pub fn image(&self) -> Option<(&Path, &Elf)> {
        Some((&self.image, self.elf.as_ref()?))
    }
}

/// The directories of `PATH`.
pub fn search_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into())).collect()
}

fn locate(name: &OsStr) -> Result<PathBuf, Reason> {
    let candidates = if name.as_bytes().contains(&b'/') {
        vec![PathBuf::from(name)]
    } else {
        let directories = search_path().into_iter().map(|entry| Path::new(".").join(entry));
        directories.map(|directory| directory.join(name)).filter(|path| path.is_file()).collect()
    };
    let mut reason = Reason::Missing;
    for path in candidates {
        match access(&path, Access::EXEC_OK).map_err(io::Error::from) {
            Ok(()) if path.is_file() => return Ok(path),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            _ => reason = Reason::NotExecutable,
        }
    }
    Err(reason)
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let start = BufReader::new(File::open(script).ok()?.take(MAX_SCRIPT_LINE));
    let line = start.split(b'\n').next()?.ok()?;
    let name = line.strip_prefix(b"#!")?.trim_ascii().split(u8::is_ascii_whitespace).next()?;
    Some(PathBuf::from(OsStr::from_bytes(name))).filter(|path| path.is_file())
}

/// Whether the loader would run the file in secure mode, where it ignores preloads.
fn changes_identity(image: &Path) -> bool {
    image.metadata().is_ok_and(|file| {
        file.mode() & 0o4000 != 0 && file.uid() != getuid().as_raw()
            || file.mode() & 0o2010 == 0o2010 && file.gid() != getgid().as_raw()
    })
}

/// Why a program was not started.
#[derive(Debug)]
pub struct Refusal {
    program: OsString,
    reason: Reason,
}

#[derive(Debug)]
enum Reason {
    Missing,
    MissingInterpreter,
    NotExecutable,
    Static,
    Foreign,
    SetId,
    Exec(String),
}

impl Refusal {
    pub fn from_exec(program: &OsStr, error: &io::Error) -> Self {
        let reason = match error.kind() {
            ErrorKind::NotFound => Reason::MissingInterpreter,
            _ => Reason::Exec(error.to_string()),
        };
        Self { program: program.to_owned(), reason }
    }

    /// The status that a shell gives.
    pub fn exit_status(&self) -> u8 {
        if matches!(self.reason, Reason::Missing | Reason::MissingInterpreter) { 127 } else { 126 }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason = match &self.reason {
            Reason::Missing => "not found; install it, or check its name and your PATH",
            Reason::MissingInterpreter => "its interpreter was not found; install that first",
            Reason::NotExecutable => "not an executable file; check its path and permissions",
            Reason::Static => {
                "statically linked, so cordage cannot stand in for its libibverbs; \
                 link it dynamically, or start it from `sh -c` if only its children use RDMA"
            }
            Reason::Foreign => "built for another kind of processor; rebuild it for this one",
            Reason::SetId => {
                "set-user-ID or set-group-ID, so the loader would leave cordage out; \
                 change user first, as in `sudo cordage run -- PROGRAM`"
            }
            Reason::Exec(error) => error,
        };
        write!(f, "{:?}: {reason}", self.program)
    }
}

impl std::error::Error for Refusal {}

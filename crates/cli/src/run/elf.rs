//! What an ELF file tells the loader.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::abi::{DT_RPATH, DT_RUNPATH, DT_STRTAB, PT_INTERP, PT_LOAD};
use elf::endian::AnyEndian;

/// The longest search path that is read.
const MAX_SEARCH_PATH: usize = 64 << 10;

pub struct Elf {
    /// Whether it is for the same kind of processor as the stand-in.
    pub native: bool,
    /// Whether it names a dynamic loader.
    pub dynamic: bool,
    /// Directories that come before `LD_LIBRARY_PATH`.
    pub rpath: Vec<PathBuf>,
    /// Directories that come after `LD_LIBRARY_PATH`.
    pub runpath: Vec<PathBuf>,
}

impl Elf {
    /// Returns `None` for a file that is unreadable or not ELF.
    pub fn read(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let mut stream = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
        let ours =
            elf::ElfBytes::<AnyEndian>::minimal_parse(super::shims::VERBS.content).ok()?.ehdr;
        let native = (stream.ehdr.class, stream.ehdr.e_machine) == (ours.class, ours.e_machine);
        let segments = stream.segments().clone();
        let entries: Vec<_> = stream.dynamic().ok()?.into_iter().flatten().collect();
        let value = |tag| entries.iter().find(|entry| entry.d_tag == tag).map(|e| e.d_val());

        let search_path = |tag| {
            let address = value(DT_STRTAB)?.checked_add(value(tag)?)?;
            let offset = segments.iter().filter(|s| s.p_type == PT_LOAD).find_map(|segment| {
                let within = address.checked_sub(segment.p_vaddr)?;
                segment.p_offset.checked_add(within).filter(|_| within < segment.p_filesz)
            })?;
            let mut text = vec![0; MAX_SEARCH_PATH];
            file.read_at(&mut text, offset).ok()?;
            let origin = origin(path)?;
            let entries = text.split(|&b| b == 0).next()?.split(|&b| b == b':');
            Some(entries.map(|entry| expand(OsStr::from_bytes(entry).as_ref(), &origin)).collect())
        };
        let runpath: Option<Vec<_>> = search_path(DT_RUNPATH);
        Some(Self {
            native,
            dynamic: segments.iter().any(|segment| segment.p_type == PT_INTERP),
            // The loader ignores DT_RPATH beside DT_RUNPATH.
            rpath: search_path(DT_RPATH).filter(|_| runpath.is_none()).unwrap_or_default(),
            runpath: runpath.unwrap_or_default(),
        })
    }
}

/// What `$ORIGIN` means in a program.
pub fn origin(program: &Path) -> Option<PathBuf> {
    Some(program.canonicalize().ok()?.parent()?.to_owned())
}

fn expand(entry: &Path, origin: &Path) -> PathBuf {
    match entry.strip_prefix("$ORIGIN").or_else(|_| entry.strip_prefix("${ORIGIN}")) {
        Ok(rest) => origin.join(rest),
        Err(_) => entry.to_owned(),
    }
}

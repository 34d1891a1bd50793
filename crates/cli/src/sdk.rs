//! `cordage sdk`: writes what a C program needs to be built against libcordage or libcordage-tasks.

use std::fs;
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// The name by which programs ask for the library. Under `cordage run` it leads to the stand-in.
pub const SONAME: &str = "libcordage.so.1";
/// What they link against. Its calls fail, and say that `cordage run` is missing.
const STUB: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcordage.so"));
/// The task runtime, which is whole in itself.
const TASKS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tasks-c.so"));
const HEADERS: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/headers.rs"));

#[derive(clap::Args)]
pub struct Options {
    /// Where include/cordage, lib and lib/pkgconfig go, such as /usr/local
    #[arg(value_name = "PREFIX")]
    prefix: PathBuf,
}

pub fn sdk(options: Options) -> Result<()> {
    let prefix = path::absolute(options.prefix)?;
    let plain = |text: &&str| !text.contains(|c: char| c.is_control() || "\"'\\$#,:".contains(c));
    let text = prefix.to_str().filter(plain);
    ensure!(text.is_some(), "pkg-config and the linker cannot name the directory {prefix:?}");
    let package = |name: &str, requires: &str| {
        format!(
            "prefix={}\nincludedir=${{prefix}}/include\nlibdir=${{prefix}}/lib\n\n\
             Name: {name}\nDescription: {}\nVersion: {}\nRequires: {requires}\n\
             Cflags: -I${{includedir}}\nLibs: -L${{libdir}} -Wl,-rpath,${{libdir}} -l{name}\n",
            text.unwrap_or_default().replace(' ', "\\ "),
            env!("CARGO_PKG_DESCRIPTION"),
            env!("CARGO_PKG_VERSION"),
        )
    };
    let (fabric, tasks) = (package("cordage", "libibverbs"), package("cordage-tasks", ""));
    let lib = prefix.join("lib");
    let headers =
        HEADERS.iter().map(|(name, text)| (prefix.join("include/cordage").join(name), *text));
    let rest = [
        (lib.join(SONAME), STUB),
        (lib.join("libcordage.so"), STUB),
        (lib.join("pkgconfig/cordage.pc"), fabric.as_bytes()),
        (lib.join("libcordage-tasks.so.1"), TASKS),
        (lib.join("libcordage-tasks.so"), TASKS),
        (lib.join("pkgconfig/cordage-tasks.pc"), tasks.as_bytes()),
    ];
    headers.chain(rest).try_for_each(|(path, content)| install(&path, content))
}

/// Writes a file, and lists it.
pub fn install(path: &Path, content: &[u8]) -> Result<()> {
    replace(path, content).with_context(|| format!("cannot write {path:?}"))?;
    // A reader that has seen enough must not leave the installation half done.
    let _ = writeln!(io::stdout(), "{}", path.display());
    Ok(())
}

/// A running program may have the old file mapped, and a new one must not find half of it.
fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension(format!("new-{}", std::process::id()));
    let done = fs::write(&draft, content).and_then(|()| fs::rename(&draft, path));
    done.inspect_err(|_| _ = fs::remove_file(&draft))
}

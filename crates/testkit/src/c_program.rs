//! Test programs written in C.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::{Command, repository, target_dir};

/// A C program built on first use against the system's libibverbs and librdmacm.
///
/// ```no_run
/// use cordage_testkit::{CProgram, Fabric};
///
/// static PROGRAM: CProgram = CProgram::new("verbs-cases", &["crates/cli/tests/c/verbs"]);
///
/// let fabric = Fabric::new();
/// fabric.run(fabric.stage(PROGRAM.path())).succeed();
/// ```
pub struct CProgram {
    name: &'static str,
    sources: &'static [&'static str],
    built: OnceLock<PathBuf>,
}

impl CProgram {
    /// Each source is a file or a directory of `.c` files, relative to the root of the checkout.
    pub const fn new(name: &'static str, sources: &'static [&'static str]) -> Self {
        Self { name, sources, built: OnceLock::new() }
    }

    /// The executable.
    pub fn path(&self) -> &Path {
        self.built.get_or_init(|| self.build())
    }

    fn build(&self) -> PathBuf {
        let directory = target_dir().join("c-programs");
        std::fs::create_dir_all(&directory).expect("make a directory for C programs");
        // Another test process may be running the last build, so replace it in one step.
        let fresh = directory.join(format!("{}.{}", self.name, std::process::id()));
        Command::host("cc")
            .words("-std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Werror -pthread -o")
            .arg(&fresh)
            .args(self.sources.iter().flat_map(|source| c_files(repository().join(source))))
            .words("-Wl,--as-needed -lrdmacm -libverbs -ldl")
            .timeout(std::time::Duration::from_secs(600))
            .succeed();
        let executable = directory.join(self.name);
        std::fs::rename(fresh, &executable).expect("move the program into place");
        executable
    }
}

fn c_files(source: PathBuf) -> Vec<PathBuf> {
    let Ok(entries) = source.read_dir() else { return vec![source] };
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
    files.sort();
    files
}

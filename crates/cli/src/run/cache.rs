//! The private directory that the embedded libraries are unpacked to.
//!
//! Names are hashes of content, and each entry appears by one atomic call, so any number of
//! launchers can unpack at once, and each restores whatever a cleaner has removed.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Access, StatVfsMountFlags, access, statvfs};
use rustix::process::geteuid;

/// Files and symbolic links by relative path. Directories are implied.
#[derive(Default, Hash)]
pub struct Tree(BTreeMap<PathBuf, Entry>);

#[derive(Hash)]
enum Entry {
    File(Vec<u8>),
    Link(PathBuf),
}

impl Tree {
    pub fn file(&mut self, path: impl Into<PathBuf>, content: Vec<u8>) {
        self.0.insert(path.into(), Entry::File(content));
    }

    pub fn line(&mut self, path: impl Into<PathBuf>, text: impl fmt::Display) {
        self.file(path, format!("{text}\n").into());
    }

    pub fn link(&mut self, path: impl Into<PathBuf>, target: impl Into<PathBuf>) {
        self.0.insert(path.into(), Entry::Link(target.into()));
    }
}

pub struct Cache(PathBuf);

impl Cache {
    /// Opens the first of the usual places that is private and can hold libraries.
    pub fn open() -> Result<Self> {
        let variable = |name| env::var_os(name).map(PathBuf::from).filter(|p| p.is_absolute());
        // Under sudo these can name another user's home, which must not fill with root's files.
        let own = [variable("XDG_CACHE_HOME"), variable("HOME").map(|home| home.join(".cache"))];
        let own = own.into_iter().flatten().filter(|base| {
            base.ancestors().find_map(|path| path.metadata().ok()).is_some_and(|m| is_ours(&m))
        });
        let shared = [env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
        let name = format!("cordage-cache-{}", geteuid().as_raw());

        let mut reasons = String::new();
        for path in own.map(|base| base.join("cordage")).chain(shared.map(|base| base.join(&name)))
        {
            match prepare(&path) {
                Ok(()) => return Ok(Self(path)),
                Err(reason) => reasons += &format!("\n  {path:?}: {reason}"),
            }
        }
        bail!("nowhere to unpack libraries; set XDG_CACHE_HOME to a directory of yours{reasons}")
    }

    /// Stores a file whose name already holds the hash of its content, and returns its path.
    pub fn store(&self, name: &str, content: &[u8]) -> Result<PathBuf> {
        let path = self.0.join(name);
        self.write(&path, content).with_context(|| self.advice())?;
        Ok(path)
    }

    /// Makes `tree` exist, and returns its root.
    pub fn publish(&self, tree: &Tree) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        tree.hash(&mut hasher);
        let root = self.0.join(format!("{:016x}", hasher.finish()));
        for (path, entry) in &tree.0 {
            let path = root.join(path);
            match entry {
                Entry::File(content) => self.write(&path, content),
                Entry::Link(target) => link(&path, target),
            }
            .with_context(|| self.advice())?;
        }
        Ok(root)
    }

    fn write(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        // The length catches a file that a crash left empty.
        if path.metadata().is_ok_and(|metadata| metadata.len() == content.len() as u64) {
            return Ok(());
        }
        create_parent(path)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(content)?;
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        file.persist(path)?;
        Ok(())
    }

    fn advice(&self) -> String {
        format!("cannot unpack to {:?}; make room there or set XDG_CACHE_HOME", self.0)
    }
}

fn link(path: &Path, target: &Path) -> io::Result<()> {
    if path.is_symlink() {
        return Ok(());
    }
    create_parent(path)?;
    match symlink(target, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn is_ours(metadata: &fs::Metadata) -> bool {
    metadata.uid() == geteuid().as_raw()
}

/// Whether the loader's lists of paths can hold this one.
pub fn suits_loader(path: &Path) -> bool {
    path.is_absolute() && !path.as_os_str().as_bytes().iter().any(|b| b" :;$".contains(b))
}

fn prepare(path: &Path) -> Result<()> {
    ensure!(
        suits_loader(path),
        "the loader needs an absolute path without space, colon, semicolon or dollar sign"
    );
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let metadata = path.symlink_metadata()?;
    ensure!(metadata.is_dir() && is_ours(&metadata), "not a directory that you own");
    ensure!(metadata.mode() & 0o022 == 0, "others can write to it");
    access(path, Access::WRITE_OK)?;
    ensure!(!statvfs(path)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "mounted noexec");
    Ok(())
}

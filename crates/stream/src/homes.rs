//! The homes of managed fabrics. A daemon's directory is not its clients' to write, so these are
//! elsewhere, and do not go with it.

use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use cordage_link::calls::SOCKET;
use rustix::fs::{self, FlockOperation};

use crate::Home;
use crate::home::TOTALS;

const PARENT: &str = "/dev/shm";
const PREFIX: &str = "cordage-sockets-";
/// A link to the fabric's directory.
const FABRIC: &str = "fabric";

/// What the names of a fabric's homes start with. The user's number follows.
fn prefix(fabric: &Path) -> String {
    let (device, inode) = fabric.metadata().map_or((0, 0), |folder| (folder.dev(), folder.ino()));
    format!("{PREFIX}{device:x}-{inode:x}-")
}

fn list(chosen: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = Path::new(PARENT).read_dir().into_iter().flatten().flatten();
    entries.filter(|it| it.file_name().to_str().is_some_and(&chosen)).map(|it| it.path()).collect()
}

fn own(fabric: &Path) -> PathBuf {
    Path::new(PARENT).join(format!("{}{}", prefix(fabric), rustix::process::geteuid().as_raw()))
}

impl Home {
    /// Opens this user's home for the managed fabric at `fabric`. It also returns where that is.
    pub fn of_managed(fabric: &Path) -> (PathBuf, io::Result<Self>) {
        let path = own(fabric);
        let home = Self::open(&path);
        if let (Ok(_), Ok(fabric)) = (&home, std::path::absolute(fabric)) {
            // If this fails, it is there already, or else the home goes early, with only its totals.
            let _ = symlink(fabric, path.join(FABRIC));
        }
        (path, home)
    }

    /// Where every user's home for that fabric is.
    pub fn all_of_managed(fabric: &Path) -> Vec<PathBuf> {
        let prefix = prefix(fabric);
        list(|name| name.starts_with(&prefix))
    }

    /// Removes this user's homes whose fabrics have gone, unless a program still uses them.
    pub fn remove_forsaken() {
        let suffix = format!("-{}", rustix::process::geteuid().as_raw());
        for path in list(|name| name.starts_with(PREFIX) && name.ends_with(&suffix)) {
            if is_forsaken(&path) {
                let _ = remove(&path);
            }
        }
    }
}

fn is_forsaken(path: &Path) -> bool {
    let fabric = path.join(FABRIC);
    own(&fabric) != path || !fabric.join(SOCKET).exists()
}

fn remove(path: &Path) -> io::Result<()> {
    let (home, totals) = Home::open_with_file(path)?;
    fs::flock(&totals, FlockOperation::NonBlockingLockExclusive)?;
    // It may have been so new that it had no link yet.
    if !is_forsaken(path) {
        return Ok(());
    }
    home.sweep();
    let _ = fs::unlink(path.join(FABRIC));
    fs::unlink(path.join(TOTALS))?;
    // This fails if somebody has just moved in, or if unread bytes are being kept.
    Ok(fs::rmdir(path)?)
}

//! The daemon's files: its sockets, and the lock that makes it the only one.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cordage_link::calls::SOCKET;
use cordage_link::socket;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::net::{self, SocketFlags};

const DRAFT: &str = "daemon.new";

/// Opens a directory of the daemon's, making it with `mode` if it is missing.
fn open_folder(path: &Path, mode: u32) -> Result<OwnedFd> {
    let fresh = !path.exists();
    DirBuilder::new()
        .recursive(true)
        .create(path)
        .with_context(|| format!("cannot make {path:?}"))?;
    let folder =
        fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    if fresh {
        fs::fchmod(&folder, Mode::from_raw_mode(mode))?;
    }
    Ok(folder)
}

/// The claim to a fabric directory. Its file is empty unless gates may be running.
pub(crate) struct Claim(File);

impl Claim {
    pub(crate) fn take(fabric: &Path) -> Result<Self> {
        let owner = fs::fstat(open_folder(fabric, 0o755)?)?.st_uid;
        let me = rustix::process::geteuid();
        ensure!(
            me.is_root() || owner == me.as_raw(),
            "{fabric:?} belongs to another user (id {owner}); name another with --fabric"
        );
        let path = fabric.join("daemon.lock");
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = options.open(&path).with_context(|| format!("cannot open {path:?}"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another daemon is serving {fabric:?}"),
            locked => locked?,
        }
        Ok(Self(file))
    }

    /// Whether the last daemon was killed with gates running, which then work until their lease ends.
    pub(crate) fn has_stray_gates(&self) -> Result<bool> {
        Ok(self.0.metadata()?.len() > 0)
    }

    pub(crate) fn note_gates(&self, running: bool) -> Result<()> {
        Ok(self.0.set_len(running.into())?)
    }
}

/// A listening socket, which is removed when it is dropped.
pub(crate) struct Listener {
    pub(crate) path: PathBuf,
    folder: OwnedFd,
    socket: OwnedFd,
}

impl Listener {
    /// Listens at `path`. Whoever can reach it may connect, so a missing directory is made with `mode`.
    pub(crate) fn bind(path: &Path, mode: u32) -> Result<Self> {
        let (Some(parent), true) = (path.parent(), path.ends_with(SOCKET)) else {
            bail!(
                "the socket {path:?} must be named {SOCKET}, which is what clients look for in its directory"
            );
        };
        let listen = || -> Result<Self> {
            let (folder, socket) =
                (open_folder(parent, mode)?, socket::new(SocketFlags::NONBLOCK)?);
            let old = fs::statat(&folder, SOCKET, AtFlags::SYMLINK_NOFOLLOW);
            ensure!(
                old.is_err()
                    || old
                        .is_ok_and(|old| FileType::from_raw_mode(old.st_mode) == FileType::Socket),
                "another kind of file has that name"
            );
            let address = socket::address(parent, folder.as_fd(), SOCKET.as_ref())?;
            ensure!(
                net::connect(socket::new(SocketFlags::NONBLOCK)?, &address).is_err(),
                "it is in use as the fabric's own socket, a tenant's or another daemon's"
            );
            refuse_descriptors(socket.as_fd());
            // Under its real name it is never seen before it listens.
            let _ = fs::unlinkat(&folder, DRAFT, AtFlags::empty());
            let umask = rustix::process::umask(Mode::from_raw_mode(0o111));
            let bound =
                net::bind(&socket, &socket::address(parent, folder.as_fd(), DRAFT.as_ref())?);
            rustix::process::umask(umask);
            bound.and_then(|()| net::listen(&socket, 1024))?;
            fs::renameat(&folder, DRAFT, &folder, SOCKET)?;
            Ok(Self { path: path.into(), folder, socket })
        };
        listen().with_context(|| format!("cannot listen at {path:?}"))
    }
}

/// Closing a descriptor that a client has sent can block. Linux 6.16 and later can refuse them.
fn refuse_descriptors(socket: BorrowedFd<'_>) {
    const SO_PASSRIGHTS: libc::c_int = 83;
    let off: libc::c_int = 0;
    // SAFETY: the value is an `int`, and lives through the call.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_PASSRIGHTS,
            (&raw const off).cast(),
            4,
        )
    };
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // If that is no longer allowed, clients find a socket that says the daemon is not running.
        let _ = fs::unlinkat(&self.folder, SOCKET, AtFlags::empty());
    }
}

//! Why a call failed.

use std::path::PathBuf;
use std::{fmt, io};

use cordage_transport::Refusal;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its text names the cause and, where there is one, the cure.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// An argument or the object's state is wrong, or a limit has been reached.
    Refused(Refusal),
    /// The memory is not mapped, or not with the rights asked for.
    Unmapped,
    /// The object belongs to the process that this one was forked from.
    Inherited,
    /// The fabric directory cannot be made, read or written, or is full.
    Directory(PathBuf, io::Error),
    /// The fabric directory, or a file in it, belongs to the user with this id.
    ForeignOwner(PathBuf, u32),
    /// The fabric directory is used by a release of cordage with another layout.
    Version(PathBuf),
    /// The daemon refused, or there is none: an error number, and the reason.
    Daemon(i32, String),
    /// A host, port or name is unknown, taken or out of reach: an error number, and the reason.
    Address(i32, String),
    /// A fault rule has failed the call, or has killed the device: an error number.
    Injected(i32),
    /// The system refused a descriptor, a thread or the like.
    System(io::Error),
}

impl Error {
    /// The error number that a verb gives for it.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Refused(Refusal::Full(_)) => libc::ENOMEM,
            Self::Refused(Refusal::Unsupported(_)) => libc::EOPNOTSUPP,
            Self::Refused(_) => libc::EINVAL,
            Self::Unmapped => libc::EFAULT,
            Self::Inherited | Self::ForeignOwner(..) => libc::EACCES,
            Self::Version(_) => libc::EPROTO,
            Self::Injected(errno) => *errno,
            Self::Daemon(errno, _) | Self::Address(errno, _) => *errno,
            Self::Directory(_, error) | Self::System(error) => {
                error.raw_os_error().unwrap_or(libc::EIO)
            }
        }
    }

    pub(crate) fn invalid(why: &'static str) -> Self {
        Self::Refused(Refusal::Invalid(why))
    }

    pub(crate) fn full(what: &'static str) -> Self {
        Self::Refused(Refusal::Full(what))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ELSEWHERE: &str = "name another with --fabric or CORDAGE_FABRIC";
        match self {
            Self::Refused(refusal) => refusal.fmt(f),
            Self::Unmapped => f.write_str("the memory is not mapped with the rights asked for"),
            Self::Inherited => {
                f.write_str("the object is the parent process's; open the device again")
            }
            Self::Directory(path, error) => match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => write!(
                    f,
                    "the fabric directory {path:?} is full; free some space, enlarge its file system \
                     (for a container, --shm-size), or {ELSEWHERE}"
                ),
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => write!(
                    f,
                    "the fabric directory {path:?} is not writable: {error}; make it writable, or {ELSEWHERE}"
                ),
                _ => write!(f, "cannot use the fabric directory {path:?}: {error}; {ELSEWHERE}"),
            },
            Self::ForeignOwner(path, owner) => write!(
                f,
                "the fabric directory {path:?} belongs to another user (id {owner}); \
                 run as that user, or {ELSEWHERE}"
            ),
            Self::Version(path) => write!(
                f,
                "the fabric directory {path:?} was set up by another release of cordage; \
                 remove it once its programs have ended, or {ELSEWHERE}"
            ),
            Self::Daemon(_, why) | Self::Address(_, why) => f.write_str(why),
            Self::Injected(errno) => {
                write!(f, "{}, by a fault rule", io::Error::from_raw_os_error(*errno))
            }
            Self::System(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::System(error)
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::System(errno.into())
    }
}

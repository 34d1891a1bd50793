//! Why a call on the connection manager failed.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use cordage_cm::Reason;
use cordage_transport::Refusal;

/// Why a call on the connection manager failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// An argument or the state is wrong, a limit has been reached, or the fabric has failed.
    Fabric(crate::Error),
    /// The address to bind is not one of this host's.
    NotLocal(IpAddr),
    /// The destination is not on the fabric.
    NoRoute(IpAddr),
    /// Another id has this address and port.
    InUse(SocketAddr),
    /// Another id has the port, and its address or this one is a wildcard.
    Overlaps(SocketAddr),
    /// Every ephemeral port is taken.
    NoPort,
    /// The message holds only this many bytes of private data.
    PrivateData(usize),
    /// The connection is established already.
    Established,
    /// The peer refused, with this private data.
    Rejected(Reason, Vec<u8>),
    /// The peer never answered.
    TimedOut,
}

impl Error {
    /// The error number that librdmacm gives for it.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Fabric(error) => error.errno(),
            Self::NotLocal(_) | Self::Overlaps(_) | Self::NoPort => libc::EADDRNOTAVAIL,
            Self::NoRoute(_) => libc::EHOSTUNREACH,
            Self::InUse(_) => libc::EADDRINUSE,
            Self::PrivateData(_) => libc::EINVAL,
            Self::Established => libc::EISCONN,
            Self::Rejected(..) => libc::ECONNREFUSED,
            Self::TimedOut => libc::ETIMEDOUT,
        }
    }

    pub(super) fn invalid(why: &'static str) -> Self {
        Self::Fabric(Refusal::Invalid(why).into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fabric(error) => error.fmt(f),
            Self::NotLocal(address) => write!(f, "{address} is not an address of this host"),
            Self::NoRoute(address) => write!(f, "no host of the fabric has the address {address}"),
            Self::InUse(address) => write!(f, "{address} is in use"),
            Self::Overlaps(address) => write!(f, "{address} overlaps an address that is in use"),
            Self::NoPort => f.write_str("every ephemeral port is in use"),
            Self::PrivateData(limit) => {
                write!(f, "the message holds at most {limit} bytes of private data")
            }
            Self::Established => f.write_str("the connection is established already"),
            Self::Rejected(Reason::INVALID_SERVICE, _) => {
                f.write_str("nobody listens on that address and port")
            }
            Self::Rejected(reason, _) => {
                write!(f, "the peer rejected the connection (reason {})", reason.0)
            }
            Self::TimedOut => f.write_str("the peer did not answer"),
        }
    }
}

impl std::error::Error for Error {}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        Self::Fabric(error)
    }
}

impl From<cordage_cm::Error> for Error {
    fn from(error: cordage_cm::Error) -> Self {
        match error {
            cordage_cm::Error::Established => Self::Established,
            cordage_cm::Error::PrivateData(limit) => Self::PrivateData(limit),
            cordage_cm::Error::Full => crate::Error::full("the table of connections").into(),
            _ => Self::invalid("the connection's state does not allow this"),
        }
    }
}

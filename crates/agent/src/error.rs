//! Why a call failed, and why an agent was sent away.

use std::net::SocketAddr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::pipe::MAX_RECORD;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The other side has left or died.
    Closed,
    /// The host has sent this agent away.
    Dismissed(Dismissal),
    /// Nobody answers at the address, for this reason.
    Unreachable(SocketAddr, String),
    /// The other side sent something that cannot be understood.
    Malformed,
    /// A value takes more than [`MAX_RECORD`] bytes, or cannot be serialised.
    TooLarge,
    /// An argument is wrong.
    Invalid(String),
    /// The fabric refused.
    Fabric(Box<dyn std::error::Error + Send + Sync>),
    /// The system refused.
    System(io::Error),
}

/// Why a host stopped listening to an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Dismissal {
    /// It speaks another protocol, or lacks the secret.
    Refused(String),
    /// It left or died.
    Gone,
    /// It did not answer within the watchdog's period.
    Hung,
    /// It answered, but made no decision within the period although one was expected.
    Stalled,
    /// It sent something impossible.
    Nonsense(String),
    /// A newer agent has attached.
    Replaced,
    /// The host has ended it, or is itself ending.
    Stopped,
}

impl fmt::Display for Dismissal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The texts come from another process, and go to terminals.
        match self {
            Self::Refused(why) => write!(f, "it was refused: {}", why.escape_debug()),
            Self::Gone => f.write_str("it left or died"),
            Self::Hung => f.write_str("it did not answer within the watchdog's period"),
            Self::Stalled => f.write_str("it made no decision within the watchdog's period"),
            Self::Nonsense(what) => write!(f, "it talked nonsense: {}", what.escape_debug()),
            Self::Replaced => f.write_str("a newer agent took its place"),
            Self::Stopped => f.write_str("the host stopped it"),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("the other side has left or died"),
            Self::Dismissed(why) => write!(f, "the host dismissed the agent: {why}"),
            Self::Unreachable(address, why) => write!(f, "cannot reach {address}: {why}"),
            Self::Malformed => f.write_str("the other side sent a malformed record"),
            Self::TooLarge => write!(f, "a value must serialise to at most {MAX_RECORD} bytes"),
            Self::Invalid(why) => f.write_str(why),
            Self::Fabric(error) => error.fmt(f),
            Self::System(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<cordage_fabric::Error> for Error {
    fn from(error: cordage_fabric::Error) -> Self {
        Self::Fabric(error.into())
    }
}

impl From<cordage_fabric::connection::Error> for Error {
    fn from(error: cordage_fabric::connection::Error) -> Self {
        Self::Fabric(error.into())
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

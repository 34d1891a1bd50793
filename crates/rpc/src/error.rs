//! Why a call failed.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::{MAX_PAYLOAD, WINDOW};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each says whether the handler may have run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The handler ran, and returned this error.
    Application(String),
    /// The handler panicked, or the host could not run it or return its reply.
    Failed(String),
    /// The deadline passed. The handler may have run.
    DeadlineExceeded,
    /// The server has all the requests that it may. The handler did not run.
    Overloaded,
    /// The client has [`WINDOW`] calls under way, or too many bytes unsent. Nothing was sent.
    WindowFull,
    /// The connection ended. The handler may have run.
    Disconnected,
    /// The request, which was not sent, or the reply has more than [`MAX_PAYLOAD`] bytes.
    TooLarge,
    /// Connecting or listening failed, for this reason.
    Setup(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // These two come from another process, and go to terminals.
            Self::Application(why) => write!(f, "{}", why.escape_debug()),
            Self::Failed(why) => write!(f, "the server failed: {}", why.escape_debug()),
            Self::DeadlineExceeded => f.write_str("the deadline passed"),
            Self::Overloaded => f.write_str("the server is overloaded"),
            Self::WindowFull => write!(f, "{WINDOW} calls or 16 MiB are under way already"),
            Self::Disconnected => f.write_str("the connection ended before the reply came"),
            Self::TooLarge => write!(f, "a payload has at most {MAX_PAYLOAD} bytes"),
            Self::Setup(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for Error {}

impl From<cordage_agent::Error> for Error {
    fn from(error: cordage_agent::Error) -> Self {
        Self::Setup(error.to_string())
    }
}

impl From<Error> for cordage_agent::Error {
    fn from(error: Error) -> Self {
        Self::System(io::Error::other(error))
    }
}

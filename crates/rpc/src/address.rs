//! Where a server listens.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use crate::Error;

/// Where a server listens: `IP:PORT` or `fabric:IP:PORT` on the fabric, or `tcp:IP:PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// A port of the fabric's connection manager.
    Fabric(SocketAddr),
    /// A TCP port.
    Tcp(SocketAddr),
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        let socket = |rest: &str| rest.trim_start_matches('/').parse();
        let parsed = match lower.strip_prefix("tcp:") {
            Some(rest) => socket(rest).map(Self::Tcp),
            None => socket(lower.strip_prefix("fabric:").unwrap_or(&lower)).map(Self::Fabric),
        };
        parsed.map_err(|_| Error::Setup(format!("{text:?} is neither IP:PORT nor tcp:IP:PORT")))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fabric(address) => write!(f, "fabric:{address}"),
            Self::Tcp(address) => write!(f, "tcp:{address}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        let shown = |text: &str| text.parse::<Address>().map(|address| address.to_string());
        assert_eq!(shown(" TCP://[::1]:80\r\n").unwrap(), "tcp:[::1]:80");
        assert_eq!(shown("192.0.2.1:7").unwrap(), "fabric:192.0.2.1:7");
        assert!(shown("udp:192.0.2.1:7").unwrap_err().to_string().contains("udp:"));
    }
}

//! Links over a fabric, and how their ends find each other.
//!
//! Each end of a link has two rings, and each ring is a mirror of one of the peer's. The end that dialled
//! only SENDs notes of how far it has written and read. The other end moves the bytes: it READs requests
//! and WRITEs replies. So a store gives nobody a key to its memory.

mod card;
mod line;
mod port;
mod rings;

use std::fmt;
use std::str::FromStr;

pub(crate) use self::card::{Card, Role};
pub(crate) use self::line::{Dialler, Line};
pub(crate) use self::port::{Port, Visitor};

/// A store or a volume, and where it is: `NAME` on this host, or `NAME@HOST`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub(crate) name: String,
    /// Empty for this host.
    pub(crate) host: String,
}

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, host) = text.trim().split_once('@').unwrap_or((text.trim(), ""));
        crate::record::check_name(name)?;
        Ok(Self { name: name.into(), host: host.into() })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.name, if self.host.is_empty() { "" } else { "@" }, self.host)
    }
}

//! Why the governor says no.

use std::fmt;

use crate::config::{Mode, quote};

/// A refusal, which displays as a sentence. Nothing has been changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// The client belongs to no tenant.
    Stranger,
    /// No tenant has this name.
    NoSuchTenant(String),
    /// The endpoint has been released.
    NoSuchEndpoint,
    /// A reload has left the endpoint without a tenant.
    Evicted,
    /// This tenant is cut off.
    CutOff(String),
    /// The id is zero or in use, or the block does not exist or has an owner.
    Taken(&'static str),
    /// One of the fabric's tables is full.
    Full {
        /// What it holds.
        what: &'static str,
        /// How many.
        limit: usize,
    },
    /// A tenant's quota would be passed.
    Quota {
        /// The tenant.
        tenant: String,
        /// What is counted.
        what: &'static str,
        /// The quota.
        limit: u64,
        /// How much is held already.
        held: u64,
    },
    /// Policy does not allow a mode.
    Mode {
        /// The tenant.
        tenant: String,
        /// The mode.
        mode: Mode,
        /// The reason.
        why: &'static str,
    },
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stranger => f.write_str("no tenant names this client, and others are refused"),
            Self::NoSuchTenant(name) => write!(f, "there is no tenant {}", quote(name)),
            Self::NoSuchEndpoint => f.write_str("the endpoint has left the fabric"),
            Self::Evicted => f.write_str("the policy no longer has the endpoint's tenant"),
            Self::CutOff(tenant) => write!(f, "tenant {tenant} is cut off"),
            Self::Taken(what) => write!(f, "that {what} is not available"),
            Self::Full { what, limit } => write!(f, "the limit of {limit} {what} is reached"),
            Self::Quota { tenant, what, limit, held } => {
                write!(f, "tenant {tenant} would pass its quota of {limit} {what}; it has {held}")
            }
            Self::Mode { tenant, mode, why } => {
                write!(f, "tenant {tenant} may not use {} mode, since {why}", mode.name())
            }
        }
    }
}

impl std::error::Error for Refusal {}

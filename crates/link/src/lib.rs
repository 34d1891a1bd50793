//! What endpoints and the daemon have in common: the shared layouts, the links that run through them,
//! and the calls between the two.
//!
//! A link is an ordered pipe of frames that knows nothing of verbs. Each direction starts as a lane in
//! an inbox. A busy sender moves to a dedicated ring there, or to a gate, by markers that the receiver
//! reaches before it changes rings.
#![allow(
    missing_docs,
    reason = "the insides of two other crates, documented where a name is not enough"
)]

pub mod abroad;
pub mod bitmap;
pub mod board;
pub mod calls;
pub mod cgroup;
pub mod clock;
pub mod directory;
mod door;
pub mod ethernet;
pub mod inbound;
pub mod inbox;
pub mod introductions;
pub mod latency;
pub mod mailbox;
pub mod names;
pub mod outbound;
pub mod pool;
pub mod ports;
pub mod record;
pub mod section;
pub mod socket;
pub mod status;
pub mod stores;
pub mod tcp;
pub mod verdict;

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

pub use self::door::Door;

/// The first word of each shared segment: "cordage", and the version of this crate's layouts.
pub const MAGIC: u64 = u64::from_le_bytes(*b"cordage\x01");

/// An endpoint's number on its fabric. It is not used again for two thousand million attachments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EndpointId(NonZeroU32);

impl EndpointId {
    /// The bit of a proxy: a peer on another host or on a wire, for which the daemon stands.
    pub(crate) const PROXY: u32 = 1 << 31;

    /// The proxy with this serial number.
    pub fn proxy(serial: u32) -> Self {
        Self(NonZeroU32::new(serial | Self::PROXY).expect("a bit is set"))
    }

    #[inline]
    pub fn is_proxy(self) -> bool {
        self.get() & Self::PROXY != 0
    }

    /// From a shared word, in which zero means nobody.
    #[inline]
    pub fn new(word: u32) -> Option<Self> {
        NonZeroU32::new(word).map(Self)
    }

    #[inline]
    pub fn get(self) -> u32 {
        self.0.get()
    }
}

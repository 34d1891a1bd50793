//! Where a frame goes, and when. Nothing here does I/O or reads a clock: every `now` is in nanoseconds.
#![forbid(unsafe_code)]

mod bridge;
mod frame;
pub(crate) mod offload;
mod queue;
mod tenants;
mod vlans;

pub(crate) use self::bridge::{Bridge, Role, Rules};
pub use self::frame::Mac;
pub(crate) use self::frame::{Frame, HEADER, MAX_FRAME, MAX_MTU, Meta, Raw, Reason};
pub(crate) use self::offload::{Abilities, Offload};
pub(crate) use self::queue::{Claim, Queue};
pub(crate) use self::tenants::{Standing, TenantId, Tenants};
pub use self::vlans::Vlans;

/// A port's place on its switch.
pub(crate) type PortId = usize;

/// So many fit in a bulletin, whatever their names and counts.
pub(crate) const MAX_PORTS: usize = 128;

pub(crate) const MILLISECOND: u64 = 1_000_000;

//! The records in a link's rings.

use cordage_transport::frame::{BASE_PAYLOAD, Header};

use crate::inbox::{DEDICATED_BYTES, LANE_BYTES};

/// Their tags.
pub mod tag {
    /// A header and its payload.
    pub const FRAME: u8 = 0;
    /// The same with [`GAP`](super::GAP) bytes between them, which put the payload on a cache line.
    pub const ALIGNED_FRAME: u8 = 1;
    /// A datagram for queue pair 1.
    pub const MANAGEMENT: u8 = 2;
    /// On a lane: what follows is in the dedicated ring with this number.
    pub const PROMOTE: u8 = 3;
    /// On a dedicated ring: what follows is in the lane. On a lane: the gate is no longer used.
    pub const DEMOTE: u8 = 4;
    /// On a lane: what follows comes through a gate, until there is something in the lane again.
    pub const GATE: u8 = 5;
}

/// What a header leaves of its cache line. A larger payload starts on the next.
pub(crate) const GAP: usize = 8;
/// The payload of a frame on a dedicated ring: small enough that the two copies overlap.
pub const DEDICATED_PAYLOAD: usize = 32 << 10;
/// The length of every management datagram.
pub const DATAGRAM_LEN: usize = 256;

const _: () = assert!(8 + size_of::<Header>() + GAP == 64);
const _: () = assert!(64 + BASE_PAYLOAD <= LANE_BYTES && 8 * DEDICATED_PAYLOAD <= DEDICATED_BYTES);

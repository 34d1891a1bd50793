//! Links: ordered pipes of frames between two endpoints, which know nothing of verbs.
//!
//! Each direction starts as a lane in the receiver's inbox. A busy sender claims a dedicated ring
//! there too, and moves between the two by markers that the receiver reaches before it changes rings.

pub(crate) mod inbound;
pub(crate) mod outbound;
pub(crate) mod peer;

use cordage_transport::frame::{BASE_PAYLOAD, Header};

use crate::shared::inbox::{DEDICATED_BYTES, LANE_BYTES};

/// The tags of a ring's records.
pub(crate) mod tag {
    /// A header and its payload.
    pub(crate) const FRAME: u8 = 0;
    /// The same with [`GAP`](super::GAP) bytes between them, which put the payload on a cache line.
    pub(crate) const ALIGNED_FRAME: u8 = 1;
    /// A datagram for queue pair 1.
    pub(crate) const MANAGEMENT: u8 = 2;
    /// On a lane: what follows is in the dedicated ring with this number.
    pub(crate) const PROMOTE: u8 = 3;
    /// On a dedicated ring: what follows is in the lane, and the ring may be freed.
    pub(crate) const DEMOTE: u8 = 4;
}

pub(crate) const GAP: usize = 8;
/// Larger payloads are worth aligning.
pub(crate) const SMALL_PAYLOAD: usize = 256;
/// The payload of a frame on a dedicated ring: small enough that the two copies overlap.
pub(crate) const DEDICATED_PAYLOAD: usize = 32 << 10;

const _: () = assert!(8 + size_of::<Header>() + GAP == 64);
const _: () = assert!(64 + BASE_PAYLOAD <= LANE_BYTES && 8 * DEDICATED_PAYLOAD <= DEDICATED_BYTES);

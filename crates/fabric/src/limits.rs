//! The device's limits. A call that would pass one is refused at once.

pub use cordage_transport::{MAX_MESSAGE, MAX_READS};

/// Queue pairs and XRC shared receive queues in one endpoint.
pub const MAX_QUEUE_PAIRS: u32 = cordage_link::inbox::MAX_QUEUE_PAIRS;
/// Requests in one send queue, receive queue or shared receive queue.
pub const MAX_REQUESTS: u32 = 1 << 15;
/// Pieces in one scatter list.
pub const MAX_PIECES: u32 = 32;
/// Bytes in one inline payload.
pub const MAX_INLINE: u32 = 1024;
/// Completions in one completion queue.
pub const MAX_COMPLETIONS: u32 = (1 << 22) - 1;
/// Regions and windows in one endpoint.
pub const MAX_KEYS: u32 = (1 << 20) - 1;
/// Other endpoints that one endpoint talks to at a time.
pub const MAX_PEERS: u32 = cordage_link::inbox::LANES as u32 - 1;
/// Multicast groups that one endpoint is in.
pub const MAX_GROUPS: u32 = 1024;
/// One endpoint's queue pairs in one multicast group.
pub const MAX_GROUP_MEMBERS: u32 = 256;
/// Devices of one host.
pub const MAX_DEVICES: u8 = cordage_link::ports::MAX_DEVICES;

//! The packets that frames stand for, as InfiniBand and RoCEv2 put them on a wire.
//!
//! The crate does no I/O and reads no clock. Clause numbers refer to volume 1 of the InfiniBand
//! Architecture Specification, and annex A17 is RoCEv2.
#![forbid(unsafe_code)]

mod assemble;
mod icrc;
pub mod infiniband;
mod opcode;
mod pacer;
mod packet;
mod segment;
mod train;

pub use assemble::{Assembler, Ends};
pub use icrc::Envelope;
pub use opcode::{Kind, Place, Transport};
pub use pacer::{NOTIFICATION_GAP, Pacer};
pub use packet::{Headers, Malformed, Packet};
pub use segment::Segments;
pub use train::Train;

/// The UDP port of RoCEv2.
pub const UDP_PORT: u16 = 4791;

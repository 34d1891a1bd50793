//! What a queue pair means: InfiniBand's state machine, sequence numbers, acknowledgements,
//! retransmission and errors.
//!
//! The crate does no I/O and reads no clock. A [`QueuePair`] is handed requests, frames and the time,
//! and acts through a [`Host`], which is a real endpoint or a simulation. Clause numbers refer to
//! volume 1 of the InfiniBand Architecture Specification.
#![forbid(unsafe_code)]

mod address;
mod attributes;
mod completion;
pub mod frame;
mod host;
mod mishap;
mod queue_pair;
mod receive_queue;
mod request;
mod requester;
mod responder;
mod scatter;
mod slots;
mod transition;

pub use address::{Address, Gid, GlobalRoute};
pub use attributes::{Attributes, Capacity, Mask, Mtu, Refusal, Service, State};
pub use completion::{Completion, CompletionFlags, Event, Opcode, Status};
pub use cordage_ring::{Guard, Lock};
pub use host::{Atomic, Counter, Delivery, Denied, Destination, Host, Memory, Sent, Transfer};
pub use mishap::{Attempt, Mishap, Objection};
pub use queue_pair::{Config, Owed, QueuePair, Terms};
pub use receive_queue::{Receive, ReceiveQueue};
pub use request::{Access, Bind, Operation, Payload, Remote, SendFlags, SendRequest, Sge, Target};
pub use slots::Slots;

/// The largest message, in bytes.
pub const MAX_MESSAGE: u32 = 1 << 31;
/// The most READs and atomics that a queue pair may have outstanding, or accept.
pub const MAX_READS: u8 = 128;

//! A software RDMA device, as a safe Rust API. The stand-in for libibverbs is built on it.
//!
//! [`Device::open`] attaches the process to a fabric, which is a directory in shared memory. The
//! objects and their rules are those of verbs. Each may be shared between threads and dropped in any
//! order, since it keeps alive what it needs.
//!
//! ```
#![doc = include_str!("../examples/hello.rs")]
//! ```

mod api;
#[doc(hidden)]
pub mod card;
pub mod connection;
pub mod dial;
mod endpoint;
mod engine;
mod error;
mod event_queue;
#[doc(hidden)]
pub mod explain;
#[doc(hidden)]
pub mod faults;
mod home;
pub mod limits;
mod management;
mod memory;
mod options;
mod port;
pub mod status;
mod table;

pub use cordage_link::calls::Mode;
pub use cordage_link::ethernet::Ethernet;
pub use cordage_link::ports::HostName;
pub use cordage_transport::{
    Access, Address, Attributes, Bind, Capacity, Completion, CompletionFlags, Event, Gid,
    GlobalRoute, Mask, Mtu, Opcode, Operation, Payload, Refusal, Remote, SendFlags, SendRequest,
    Service, Sge, State, Status, Target,
};

pub use self::api::{
    AsyncEvent, CompletionChannel, CompletionQueue, CompletionQueueOptions, Device,
    ProtectionDomain, QueuePair, QueuePairOptions, RawRegion, Region, SharedReceiveQueue, Window,
    WindowKind, XrcDomain,
};
#[doc(hidden)]
pub use self::engine::remap::before_mremap;
pub use self::error::{Error, Result};
pub use self::event_queue::EventQueue;
pub use self::home::Fabric;
pub use self::memory::fault;
#[doc(hidden)]
pub use self::memory::remap::{before_madvise, watch_forks};
pub use self::options::Options;
pub use self::port::Port;

//! Connections by host and port that exchange no message, and regions that are found by name.
//!
//! [`connect`](crate::ProtectionDomain::connect) gives an ordinary reliable queue pair, on which any
//! request may be posted at once. [`bind`](crate::ProtectionDomain::bind) gives a [`Bound`] queue pair,
//! which takes messages of any size from any number of callers. [`publish`](crate::Region::publish) and
//! [`look_up`](crate::ProtectionDomain::look_up) lead a new process to memory without a side channel.
//!
//! ```
//! use cordage_fabric::dial::{BindOptions, Event};
//! use cordage_fabric::*;
//!
//! # let directory = tempfile::tempdir_in("/dev/shm")?;
//! # let options = Options::in_directory(directory.path());
//! let device = Device::open(&options)?;
//! let domain = device.protection_domain()?;
//! let memory = domain.register(8192, Access::LOCAL_WRITE)?;
//! let bound = domain.bind(7000, &BindOptions::default())?;
//! bound.post_receive(1, &[memory.piece(0..4096)])?;
//!
//! let completions = device.completion_queue(&CompletionQueueOptions::new(16))?;
//! let pair = domain.connect("", 7000, &QueuePairOptions::new(Service::Rc, &completions))?;
//! pair.post_receive(2, &[memory.piece(4096..8192)])?;
//! pair.post_send(&SendRequest::new(3, Operation::Send, &[]))?;
//!
//! if let Some(Event::Message(caller, _)) = bound.wait(None)? {
//!     caller.post_send(&SendRequest::new(4, Operation::Send, &[memory.piece(0..5)]))?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bound;
mod caller;
mod connect;
mod listing;
mod publish;
mod socket;

pub use self::bound::{BindOptions, Bound, Event};
pub use self::caller::{Caller, Identity, Large};
pub use self::listing::MAX_NAME;
pub use self::publish::{Publication, RemoteRegion};
pub use self::socket::SocketClaim;
pub(crate) use self::{caller::Acquaintance, connect::Dormant};

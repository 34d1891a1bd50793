//! The connection manager: connects queue pairs by IP address and port.
//!
//! [`Listener`] and [`Connection`] block, like their namesakes for TCP. Beneath them, [`Id`] is the
//! event-driven interface of `rdma_cm`, with its options, datagram services and multicast groups.
//!
//! ```
//! use cordage_fabric::connection::{Connection, Listener};
//! use cordage_fabric::{CompletionQueueOptions, Device, Options, QueuePairOptions, Service};
//!
//! # let directory = tempfile::tempdir_in("/dev/shm")?;
//! # let options = Options::in_directory(directory.path());
//! let device = Device::open(&options)?;
//! let domain = device.protection_domain()?;
//! let completions = device.completion_queue(&CompletionQueueOptions::new(16))?;
//! let pair = || domain.queue_pair(&QueuePairOptions::new(Service::Rc, &completions));
//! let (near, far) = (pair()?, pair()?);
//!
//! let listener = Listener::bind(&device, "127.0.0.1:0".parse()?)?;
//! let address = listener.address();
//! let server = std::thread::spawn(move || listener.request()?.accept(&far, b"welcome"));
//! let connection = Connection::connect(&device, &near, address, b"")?;
//! assert!(connection.private_data().starts_with(b"welcome"));
//! # server.join().unwrap()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod addresses;
mod blocking;
mod driver;
mod error;
mod farewell;
mod id;
mod ports;
mod terms;

pub use cordage_cm::ip::service_id;
pub use cordage_cm::{ConnectionId, Event, Offer, Reason, Route, ServiceStatus};

pub use self::addresses::is_local;
pub use self::blocking::{Connection, Listener, Request};
pub use self::driver::Sink;
pub use self::error::Error;
pub use self::id::{Id, source_on};
pub use self::ports::{Listening, Space};

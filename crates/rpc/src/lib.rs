//! Remote procedure calls over a fabric or TCP, with deadlines, back-pressure and errors.
//!
//! A [`Client`] calls a [`Server`]. The server's owner can answer by itself, or hand the server to an
//! agent: [`Steering`] picks one of a host's [`Workers`] for each request, and [`Scheduled`] makes each
//! a preemptible task with its latency objective. A call runs at most once.
//!
//! ```
//! use cordage_fabric::{Device, Options};
//! use cordage_rpc::{Client, Request, Server, ServerOptions};
//!
//! # let directory = tempfile::tempdir_in("/dev/shm")?;
//! # let options = Options::in_directory(directory.path());
//! let listen = ServerOptions::new(["127.0.0.1:0".parse()?]);
//! let mut server = Server::bind(Some(&Device::open(&options)?), &listen)?;
//! let addresses = server.addresses();
//! std::thread::spawn(move || server.serve(|request| Ok(request.payload.to_ascii_uppercase())));
//!
//! let mut client = Client::connect(Some(&Device::open(&options)?), &addresses)?;
//! assert_eq!(client.call(Request::new(0, *b"hello"))?, b"HELLO");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
mod client;
mod error;
mod message;
mod scheduled;
mod server;
mod steering;

pub use self::address::Address;
pub use self::client::{CallId, Client, WINDOW};
pub use self::error::{Error, Result};
pub use self::message::{MAX_PAYLOAD, Request};
pub use self::scheduled::{Scheduled, serve_on};
pub use self::server::{MAX_CONNECTIONS, Server, ServerOptions, Token};
pub use self::steering::{Steered, Steering, Workers};

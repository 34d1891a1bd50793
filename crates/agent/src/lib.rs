//! Moves a host's policy into agents anywhere on a fabric, and leaves the mechanism on the host.
//!
//! A [`Host`] publishes the state of its resources through [`Queue`]s. An [`Agent`] runs a [`Policy`],
//! which answers with transactions. A transaction names the versions that it was decided on, and
//! fails if one has changed. Whenever no agent is attached, or the watchdog has dismissed it, a local
//! policy takes its place. Each newcomer is first told all that is published.
//!
//! ```
//! use std::time::{Duration, Instant};
//! use cordage_agent::*;
//!
//! /// The host publishes temperatures, and the policy sets fan speeds.
//! struct Cooling;
//! impl Protocol for Cooling {
//!     const NAME: &'static str = "cooling/1";
//!     type State = u32;
//!     type Message = ();
//!     type Decision = u32;
//!     type Reply = ();
//! }
//!
//! #[derive(Default)]
//! struct Linear(Vec<(QueueId, Stamp, u32)>);
//! impl Policy<Cooling> for Linear {
//!     fn observe(&mut self, event: Event<Cooling>) {
//!         if let Event::Published { queue, stamp, state } = event {
//!             self.0.push((queue, stamp, state));
//!         }
//!     }
//!     fn decide(&mut self, agent: &mut Agent<Cooling>) -> Result<Option<Instant>> {
//!         for (queue, stamp, degrees) in self.0.drain(..) {
//!             agent.create(queue, &[stamp], &(degrees * 30))?;
//!             agent.commit(queue, Wake::Yes)?;
//!         }
//!         Ok(None)
//!     }
//! }
//!
//! let host = Host::new(&HostOptions::default(), || Ok(Linear::default()))?;
//! let queue = host.create_queue(QueueKind::InPlace);
//! queue.lock().publish(7, 60)?;
//! assert!(queue.wait(Some(Duration::from_secs(60))));
//! let mut queue = queue.lock();
//! let transaction = queue.poll().unwrap();
//! assert_eq!(transaction.decision, 1800);
//! queue.finish(transaction.ticket, Outcome::Applied(()))?;
//! # Ok::<(), Error>(())
//! ```

mod agent;
mod error;
mod host;
pub mod pipe;
mod protocol;
pub mod wait;
mod wire;

pub use self::agent::{Agent, Policy};
pub use self::error::{Dismissal, Error, Result};
pub use self::host::{
    Host, HostOptions, MAX_BACKLOG, MAX_STAGED, Queue, QueueGuard, Status, Ticket, Transaction,
};
pub use self::protocol::{
    Delay, Event, Outcome, Protocol, QueueId, QueueKind, Stamp, TransactionId, Wake,
};

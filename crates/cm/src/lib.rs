//! InfiniBand connection management: the messages of QP 1 and the state machines that exchange them.
//!
//! The crate does no I/O and reads no clock. A driver hands a [`Manager`] datagrams, calls and the
//! time, then asks it what to send, what happened and when to wake it. Clause numbers refer to volume 1
//! of the InfiniBand specification. Where that leaves a choice, Linux's is followed.
#![forbid(unsafe_code)]

mod bits;
pub mod ip;
mod manager;
mod types;
pub mod wire;

pub use manager::Manager;
pub use types::{
    Config, ConnectionId, Error, Event, ListenerId, Negotiated, Offer, Reason, Route,
    ServiceStatus, Transport,
};

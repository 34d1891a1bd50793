//! Channels: shared memory beside a kernel TCP connection, through which its bytes take a short cut.
//!
//! Each direction is one stream of bytes, of which any run may travel by TCP or by the channel's ring.
//! Three rules keep it in order, and let anybody use the socket at any time:
//!
//! - The ring's bytes follow a stated number of TCP's bytes, the *anchor*. The kernel's own counts say
//!   where each end is, so calls that went past the channel are accounted for.
//! - The writer can *recall* what has not been read, and send it by TCP. It does so before it closes or
//!   uses TCP itself, and when the bytes lie unread.
//! - Nobody sleeps on the ring. A reader sleeps on the socket, and is woken by the stream's next byte.
//!
//! So TCP never carries a byte that is not the program's, and is always a correct way on.
// loom checks the cursors alone, since its atomics cannot live in a segment.
#![cfg(not(loom))]
#![deny(unsafe_code)]

mod channel;
pub mod cursors;
mod home;
mod homes;
mod layout;
mod mirror;
mod patience;
mod peer;
mod reason;
mod receive;
mod send;
pub mod survey;
#[cfg(test)]
mod tests;
mod wire;

pub use channel::{Channel, Mark, Outstanding};
pub use cordage_link::clock::now;
pub use home::Home;
pub use mirror::{Mirror, Note};
pub use patience::{Patience, Spin, Turn};
pub use peer::{Ends, addresses};
pub use reason::Reason;
pub use receive::Reading;
pub use send::{Detour, Sent};
pub use wire::{Reclaimed, Sending, Sink, Source, Wire};

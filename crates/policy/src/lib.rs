//! Who may send what to whom, and how fast.
//!
//! A [`Config`] is the operator's file. The [`Governor`] turns it into [`Tables`], which decide on each
//! frame. The crate does no I/O and reads no clock: every `now` is in nanoseconds on one monotonic clock.

pub mod config;
pub mod governor;
pub mod tables;

pub use config::{Config, ConfigError, Mode, Name, Priority};
pub use governor::{Governor, Identity, Refusal, Seat, State};
pub use tables::{Crossing, Frame, Passage, Reason, Tables, Verdict};

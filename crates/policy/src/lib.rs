//! Who may send what to whom, and how fast.
//!
//! The crate does no I/O and reads no clock. [`Tables`] decide on each frame.

pub mod tables;

pub use tables::{Crossing, Frame, Reason, Tables, Verdict};

//! Measures cordage against its peers.
//!
//! A suite is a table of rows, and a row is two measurements with a target for their ratio. The
//! two take turns, so that a noisy machine disturbs both alike, and the medians are compared.

pub mod chart;
mod programs;
pub mod report;
mod row;
mod suites;
pub mod tail;

pub use row::{Outcome, Row, Suite};
pub use suites::SUITES;

//! The suites, one a file.

mod gate_steps;
mod mpi;
mod verbs;

use crate::Suite;

/// Every suite.
pub static SUITES: &[Suite] = &[verbs::SUITE, mpi::SUITE, gate_steps::SUITE];

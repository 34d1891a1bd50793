//! The suites, one a file.

mod mpi;
mod verbs;

use crate::Suite;

/// Every suite.
pub static SUITES: &[Suite] = &[verbs::SUITE, mpi::SUITE];

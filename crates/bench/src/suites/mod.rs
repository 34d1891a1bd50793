//! The suites, one a file.

mod block;
mod connect;
mod cord;
mod fast;
mod gate;
mod gate_steps;
mod hosts;
mod mpi;
mod observe;
mod roce;
mod sched;
mod sockets;
mod switch;
mod tasks;
mod tier;
mod verbs;

use crate::Suite;

/// Every suite.
pub static SUITES: &[Suite] = &[
    verbs::SUITE,
    fast::SUITE,
    mpi::SUITE,
    gate::SUITE,
    cord::SUITE,
    gate_steps::SUITE,
    connect::SUITE,
    hosts::SUITE,
    roce::SUITE,
    observe::SUITE,
    tasks::SUITE,
    sched::SUITE,
    sockets::SUITE,
    block::SUITE,
    tier::SUITE,
    switch::SUITE,
];

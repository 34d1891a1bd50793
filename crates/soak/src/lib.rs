//! Runs verified workloads on several hosts while their processes and links fail.
//!
//! A run is a series of episodes. Each is a few overlapping faults, after which every workload has
//! to make progress over the fabric again, and the long-lived processes are measured.
//! `docs/testing.md` says what is checked.

mod cast;
mod clock;
mod gauges;
mod program;
mod run;
mod schedule;
mod site;
mod volume;
mod witness;

use std::time::Duration;

/// What to run.
#[derive(Clone, Copy, Debug)]
pub struct Soak {
    /// How long faults go on for.
    pub time: Duration,
    /// What picks them.
    pub seed: u64,
    /// Whether to print each event and each sample on standard error.
    pub verbose: bool,
    /// A defect in place of the faults, with only the workload that it concerns.
    pub flaw: Option<Flaw>,
}

/// The kinds of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    /// Open MPI on UCX.
    Mpi,
    /// Redis under `--sockets`.
    Redis,
    /// Replicated volumes.
    Volumes,
}

/// A defect that is put in on purpose, to show that the check for it can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// A workload sends one wrong bit.
    WrongData(Workload),
    /// A store is killed behind the schedule's back.
    Death,
    /// So is a client's connection.
    Break,
    /// A server is stopped for good.
    Hang,
    /// Clients run without `--sockets`.
    Bypass,
    /// A client leaks, and files pile up in a fabric's directory.
    Leak,
}

impl Flaw {
    fn workload(self) -> Workload {
        match self {
            Self::WrongData(workload) => workload,
            Self::Death => Workload::Volumes,
            Self::Break | Self::Hang | Self::Bypass | Self::Leak => Workload::Redis,
        }
    }
}

/// Why a run failed.
#[derive(Debug)]
pub struct Failure {
    /// The check that failed.
    pub reason: String,
    /// The schedule so far, and the logs.
    pub evidence: String,
    seed: u64,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}\nThe soak with seed {} failed: {}", self.evidence, self.seed, self.reason)
    }
}

impl Soak {
    /// Returns a summary. Where the machine lacks something, it [skips](cordage_testkit::skip).
    pub fn run(&self) -> Option<Result<String, Failure>> {
        let mut run = run::Run::new(*self, site::Site::new(self)?);
        // The test kit panics when a daemon or a command fails.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run.play()));
        let outcome = outcome.unwrap_or_else(|panic| {
            Err(panic.downcast_ref::<String>().map_or("a panic".into(), String::clone))
        });
        Some(outcome.map_err(|reason| Failure {
            reason,
            evidence: run.evidence(),
            seed: self.seed,
        }))
    }
}

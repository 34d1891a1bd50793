//! Why a call, a task or a run failed.

use std::any::Any;
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use cordage_ring::Lock;

use crate::limits::MAX_FAILURES;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its text names the cause.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// Tasks of this run have failed.
    Failed(Failures),
    /// A generator has given up, for this reason of its own.
    Abandoned(String),
    /// The order that was asked for would close a cycle of these tasks, each waiting for the one before.
    Cycle(Vec<String>),
    /// The pool has no free task, and the call cannot wait for one.
    Exhausted,
    /// An argument or a setting is wrong, or past a [limit](crate::limits).
    Invalid(String),
    /// The fabric refused.
    Fabric(cordage_fabric::Error),
    /// The system refused a thread, or the cores for it.
    System(io::Error),
}

impl Error {
    pub(crate) fn invalid(why: impl Into<String>) -> Self {
        Self::Invalid(why.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(failures) => failures.fmt(f),
            Self::Cycle(tasks) => {
                f.write_str("these tasks would wait for each other: ")?;
                tasks.iter().try_for_each(|task| write!(f, "{task:?} -> "))?;
                tasks.first().map_or(Ok(()), |first| write!(f, "{first:?}"))
            }
            Self::Exhausted => f.write_str(
                "the pool of tasks is exhausted; release held tasks, wait, or raise the capacity",
            ),
            Self::Invalid(why) => f.write_str(why),
            Self::Abandoned(why) => write!(f, "the generator gave up: {why}"),
            Self::Fabric(error) => error.fmt(f),
            Self::System(error) => write!(f, "cannot start a worker: {error}"),
        }
    }
}

impl std::error::Error for Error {}

impl From<cordage_fabric::Error> for Error {
    fn from(error: cordage_fabric::Error) -> Self {
        Self::Fabric(error)
    }
}

/// A task that returned an error, panicked, or lost its pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The task's name.
    pub task: String,
    /// What went wrong.
    pub cause: String,
}

/// What has gone wrong in a run so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failures {
    /// The earliest failures, at most [`MAX_FAILURES`].
    pub first: Vec<Failure>,
    /// How many tasks failed.
    pub failed: u64,
    /// How many did not run, because they depended on one that failed.
    pub cancelled: u64,
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Failure { task, cause }) = self.first.first() {
            write!(f, "task {task:?} failed: {}; ", cause.escape_debug())?;
        }
        write!(f, "{} failed and {} cancelled in all", self.failed, self.cancelled)
    }
}

/// What a task may return: nothing, or a result whose error can be shown.
pub trait Outcome {
    /// The error's text, if it failed.
    fn into_result(self) -> Result<(), String>;
}

impl Outcome for () {
    #[inline]
    fn into_result(self) -> Result<(), String> {
        Ok(())
    }
}

impl<E: fmt::Display> Outcome for Result<(), E> {
    #[inline]
    fn into_result(self) -> Result<(), String> {
        self.map_err(|error| error.to_string())
    }
}

/// Runs `work`, and takes a panic for a failure.
#[inline(always)]
pub(crate) fn catching(work: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
    #[cold]
    fn describe(panic: &(dyn Any + Send)) -> String {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        format!("it panicked: {}", text.or(panic.downcast_ref().copied()).unwrap_or("no message"))
    }
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(describe(&*panic)))
}

/// Runs the program's code where a panic has nobody to be reported to.
pub(crate) fn regardless(work: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
}

/// The record of one run's failures.
#[derive(Default)]
pub(crate) struct Ledger {
    any: AtomicBool,
    /// With the serials of the tasks that did not succeed, whose slots have long been reused when a later
    /// task asks about them.
    entries: Lock<(Failures, HashSet<u64>)>,
}

impl Ledger {
    /// Comes before the task is marked as finished, which publishes it.
    pub(crate) fn note_unsuccessful(&self, serial: u64) {
        self.entries.lock().1.insert(serial);
        self.any.store(true, Ordering::Relaxed);
    }

    pub(crate) fn note_failure(&self, failure: Failure) {
        let failures = &mut self.entries.lock().0;
        failures.failed += 1;
        if failures.first.len() < MAX_FAILURES {
            failures.first.push(failure);
        }
    }

    pub(crate) fn note_cancelled(&self) {
        self.entries.lock().0.cancelled += 1;
    }

    /// For a task that has finished.
    #[inline]
    pub(crate) fn was_unsuccessful(&self, serial: u64) -> bool {
        self.any.load(Ordering::Relaxed) && self.entries.lock().1.contains(&serial)
    }

    pub(crate) fn error(&self) -> Error {
        Error::Failed(self.entries.lock().0.clone())
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.any.load(Ordering::Relaxed) { Err(self.error()) } else { Ok(()) }
    }
}

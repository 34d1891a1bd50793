//! What a runtime has done, and which deadlines it has missed.

use std::time::Duration;

/// A task or a system that finished after its deadline.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Miss {
    pub(crate) task: arrayvec::ArrayString<{ crate::limits::MAX_NAME }>,
    /// By how much.
    pub late: Duration,
}

impl Miss {
    /// Its name, which is empty if it was given none.
    pub fn task(&self) -> &str {
        &self.task
    }
}

/// Counts since the runtime was made. A run's tasks are all in them when it returns.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Tasks and systems that succeeded.
    pub succeeded: u64,
    /// Those that failed. A system fails with any of its tasks.
    pub failed: u64,
    /// Those that did not run, because something that they needed had not succeeded.
    pub cancelled: u64,
    /// Those that ran, and finished after their deadline.
    pub missed_deadlines: u64,
    /// The latest of those, at most [`MAX_FAILURES`](crate::limits::MAX_FAILURES), oldest first.
    pub misses: Vec<Miss>,
    /// Tasks that ran for longer than their worst-case time.
    pub overruns: u64,
    /// Calls that a remote pool has answered.
    pub remote_calls: u64,
    /// Calls that were started again, because their remote pool was lost.
    pub repeated_calls: u64,
    /// Tasks that an agent has chosen to run.
    pub agent_decisions: u64,
}

impl Statistics {
    /// Has room for its misses, so that noting one allocates nothing.
    pub(crate) fn new() -> Self {
        Self { misses: Vec::with_capacity(crate::limits::MAX_FAILURES), ..Self::default() }
    }

    pub(crate) fn note(&mut self, miss: Miss) {
        self.missed_deadlines += 1;
        if self.misses.len() == crate::limits::MAX_FAILURES {
            self.misses.remove(0);
        }
        self.misses.push(miss);
    }
}

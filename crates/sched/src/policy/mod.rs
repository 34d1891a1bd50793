//! The order in which tasks run, and for how long.

mod fair;
mod queues;

use std::cmp::Ordering;
use std::time::{Duration, Instant};

use cordage_agent::Stamp;

pub use self::fair::Fair;
pub use self::queues::{Fifo, MultiQueue, Shinjuku};
use crate::Account;

/// A run queue. The [`Dispatcher`](crate::Dispatcher) does the rest: cores, transactions and timers.
pub trait Policy: Send + 'static {
    /// Adds a task that is new, was preempted or has woken, or whose decision failed.
    fn push(&mut self, task: Task);

    /// Takes the task to run next. It must not hold one back while there are any.
    fn pop(&mut self, now: Instant) -> Option<Task>;

    /// How long this task's turn lasts if others are waiting. `None` lets it run to its end. It is
    /// asked again whenever something happens.
    fn slice(&self, running: &Account) -> Option<Duration>;
}

impl Policy for Box<dyn Policy> {
    fn push(&mut self, task: Task) {
        (**self).push(task);
    }

    fn pop(&mut self, now: Instant) -> Option<Task> {
        (**self).pop(now)
    }

    fn slice(&self, running: &Account) -> Option<Duration> {
        (**self).slice(running)
    }
}

/// A task that waits for a core. Tasks compare by when they became ready, the earliest being least.
#[derive(Debug)]
pub struct Task {
    /// Its number, its objective and its time so far.
    pub account: Account,
    /// When the agent learned that it is ready.
    pub since: Instant,
    pub(crate) arrival: u64,
    pub(crate) work: Work,
}

#[derive(Debug)]
pub(crate) enum Work {
    /// The host has it.
    Hosted(Stamp),
    /// It came through the agent, and has not started.
    Request { token: u64, deadline: Option<Instant>, request: Vec<u8> },
}

impl PartialEq for Task {
    fn eq(&self, other: &Self) -> bool {
        self.arrival == other.arrival
    }
}

impl Eq for Task {}

impl PartialOrd for Task {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Task {
    fn cmp(&self, other: &Self) -> Ordering {
        self.arrival.cmp(&other.arrival)
    }
}

#[cfg(test)]
fn task(id: u64, objective: Option<Duration>, ran: Duration, since: Instant) -> Task {
    let work = Work::Hosted(Stamp { resource: id, version: 0 });
    Task { account: Account { id, objective, ran }, since, arrival: id, work }
}

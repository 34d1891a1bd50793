//! The endpoint's timers, which the progress thread and idle polls run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cordage_transport::Lock;
use smallvec::SmallVec;

use super::Endpoint;
use crate::engine::{Pair, Turn};
use cordage_link::clock;

/// The connection manager's place in the heap: the number of its queue pair.
const MANAGER: u32 = 1;
/// The backlog's: a number that no queue pair has.
const BACKLOG: u32 = 0;
/// The fault rules': another.
const FAULTS: u32 = 2;

/// What a timer is for.
#[derive(Clone, Copy)]
pub(crate) enum Task<'a> {
    Pair(&'a Pair),
    Manager,
    /// Nothing but the look at the backlog that follows every run of the timers.
    Backlog,
    Faults,
}

#[derive(Default)]
struct Schedule {
    /// Times and queue pair numbers. An entry counts only if its task's own time agrees with it.
    heap: BinaryHeap<Reverse<(u64, u32)>>,
    /// When the progress thread will wake by itself; zero for never.
    planned: u64,
}

#[derive(Default)]
pub(super) struct Timers {
    schedule: Lock<Schedule>,
    manager_due: AtomicU64,
    backlog_due: AtomicU64,
    faults_due: AtomicU64,
}

impl Endpoint {
    /// Has `task` ticked no later than `time`.
    pub(crate) fn tick_by(&self, task: Task<'_>, time: Duration) {
        let (due, number) = match task {
            Task::Pair(pair) => (&pair.due, pair.number()),
            Task::Manager => (&self.timers.manager_due, MANAGER),
            Task::Backlog => (&self.timers.backlog_due, BACKLOG),
            Task::Faults => (&self.timers.faults_due, FAULTS),
        };
        let time = clock::nanos(time).max(1);
        let mut schedule = self.timers.schedule.lock();
        if (1..=time).contains(&due.load(Ordering::Relaxed)) {
            return;
        }
        due.store(time, Ordering::Relaxed);
        schedule.heap.push(Reverse((time, number)));
        // While somebody attends, the thread is awake or will be within a lease.
        if !(1..=time).contains(&schedule.planned) && !self.inbox.head.attention.is_attended() {
            schedule.planned = time;
            if !self.watched.wake_at(Duration::from_nanos(time)) {
                self.door.ring();
            }
        }
    }

    /// The earliest timer.
    pub(super) fn next_timer(&self) -> Option<Duration> {
        self.timers
            .schedule
            .lock()
            .heap
            .peek()
            .map(|Reverse((time, _))| Duration::from_nanos(*time))
    }

    /// For the progress thread: when to wake, given that it has to by `limit` anyway.
    pub(super) fn plan_sleep(&self, limit: Option<Duration>) -> Option<Duration> {
        let mut schedule = self.timers.schedule.lock();
        let first = schedule.heap.peek().map(|Reverse((time, _))| Duration::from_nanos(*time));
        let wake = first.into_iter().chain(limit).min();
        schedule.planned = wake.map_or(0, clock::nanos);
        wake
    }

    /// Runs the timers that are due. The caller has just read the links.
    pub(super) fn run_timers(&self, now: Duration) {
        loop {
            let mut schedule = self.timers.schedule.lock();
            let Some(&Reverse((time, number))) =
                schedule.heap.peek().filter(|first| first.0.0 <= clock::nanos(now))
            else {
                return;
            };
            schedule.heap.pop();
            drop(schedule);
            let current = |due: &AtomicU64| {
                due.compare_exchange(time, 0, Ordering::Relaxed, Ordering::Relaxed).is_ok()
            };
            let (pair, next);
            let task = if number == BACKLOG {
                current(&self.timers.backlog_due);
                continue;
            } else if number == FAULTS {
                if current(&self.timers.faults_due) {
                    self.tick_faults(now);
                }
                continue;
            } else if number == MANAGER {
                let manager = self.manager.get().filter(|_| current(&self.timers.manager_due));
                next = manager.and_then(|manager| manager.tick(self, now));
                Task::Manager
            } else {
                let Some(found) = self.pair(number).filter(|pair| current(&pair.due)) else {
                    continue;
                };
                pair = found;
                next = pair.machine.tick(&Turn::new(self, &pair), now);
                Task::Pair(&pair)
            };
            if let Some(next) = next {
                self.tick_by(task, next.max(now + Duration::from_nanos(1)));
            }
        }
    }

    /// Makes every queue pair's timer due.
    pub(super) fn hasten_timers(&self, now: Duration) {
        let numbers: Vec<_> =
            self.timers.schedule.lock().heap.iter().map(|entry| entry.0.1).collect();
        for pair in numbers.into_iter().filter_map(|number| self.pair(number)) {
            self.tick_by(Task::Pair(&pair), now);
        }
    }

    /// Some of the queue pairs that are in use; another `round` gives others.
    pub(super) fn watched(&self, round: usize) -> SmallVec<[u32; 16]> {
        let schedule = self.timers.schedule.lock();
        let entries = schedule.heap.as_slice();
        let batch = entries.chunks(16).nth(round % entries.len().div_ceil(16).max(1));
        batch.unwrap_or_default().iter().map(|entry| entry.0.1).collect()
    }
}

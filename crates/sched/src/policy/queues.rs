//! The policies that are made of first-in, first-out queues.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::{Policy, Task};
use crate::Account;

const SLICE: Duration = Duration::from_micros(150);

/// In order of arrival, each to its end.
#[derive(Debug, Default)]
pub struct Fifo(VecDeque<Task>);

impl Policy for Fifo {
    fn push(&mut self, task: Task) {
        match self.0.back() {
            // One whose decision failed gets its place back.
            Some(last) if *last > task => {
                self.0.insert(self.0.partition_point(|t| *t < task), task)
            }
            _ => self.0.push_back(task),
        }
    }

    fn pop(&mut self, _: Instant) -> Option<Task> {
        self.0.pop_front()
    }

    fn slice(&self, _: &Account) -> Option<Duration> {
        None
    }
}

/// In order of arrival, but a task that has used its slice goes to the back.
#[derive(Debug)]
pub struct Shinjuku {
    queue: Fifo,
    slice: Duration,
}

impl Shinjuku {
    /// With this slice. The default is 150 µs.
    pub fn new(slice: Duration) -> Self {
        Self { queue: Fifo::default(), slice }
    }
}

impl Default for Shinjuku {
    fn default() -> Self {
        Self::new(SLICE)
    }
}

impl Policy for Shinjuku {
    fn push(&mut self, task: Task) {
        self.queue.push(task);
    }

    fn pop(&mut self, now: Instant) -> Option<Task> {
        self.queue.pop(now)
    }

    fn slice(&self, _: &Account) -> Option<Duration> {
        Some(self.slice)
    }
}

/// Shinjuku with a queue for each latency objective. The next task is the head that has waited for
/// the greatest part of its objective, so tight objectives go first and none starves.
#[derive(Debug)]
pub struct MultiQueue {
    /// Objectives within a factor of two share a queue, which bounds their number.
    queues: BTreeMap<u32, Fifo>,
    slice: Duration,
}

impl MultiQueue {
    /// With this slice. The default is 150 µs.
    pub fn new(slice: Duration) -> Self {
        Self { queues: BTreeMap::new(), slice }
    }
}

impl Default for MultiQueue {
    fn default() -> Self {
        Self::new(SLICE)
    }
}

/// A task without an objective is in no hurry.
fn objective(task: &Task) -> Duration {
    task.account.objective.unwrap_or(Duration::from_secs(1)).max(Duration::from_micros(1))
}

impl Policy for MultiQueue {
    fn push(&mut self, task: Task) {
        self.queues.entry(objective(&task).as_nanos().ilog2()).or_default().push(task);
    }

    fn pop(&mut self, now: Instant) -> Option<Task> {
        // Counting a slice as waited already orders the tasks that have only just come.
        let urgency = |task: &Task| {
            (now - task.since).saturating_add(self.slice).div_duration_f64(objective(task))
        };
        let heads = self.queues.values_mut().filter_map(|q| Some((urgency(q.0.front()?), q)));
        heads.max_by(|a, b| a.0.total_cmp(&b.0))?.1.pop(now)
    }

    fn slice(&self, _: &Account) -> Option<Duration> {
        Some(self.slice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::task;

    fn order(policy: &mut impl Policy, now: Instant) -> Vec<u64> {
        std::iter::from_fn(|| policy.pop(now)).map(|task| task.account.id).collect()
    }

    #[test]
    fn a_task_that_comes_back_keeps_its_place() {
        let (mut fifo, now) = (Fifo::default(), Instant::now());
        [2, 4, 1, 3].into_iter().for_each(|id| fifo.push(task(id, None, Duration::ZERO, now)));
        assert_eq!(order(&mut fifo, now), [1, 2, 3, 4]);
    }

    #[test]
    fn a_tight_objective_goes_first_until_a_loose_one_has_waited_long() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        for (waited, expected) in [(ms(1), [2, 1]), (ms(90), [1, 2])] {
            let mut policy = MultiQueue::default();
            policy.push(task(1, Some(ms(100)), Duration::ZERO, start));
            policy.push(task(2, Some(ms(1)), Duration::ZERO, start + waited));
            assert_eq!(order(&mut policy, start + waited), expected);
        }
    }
}

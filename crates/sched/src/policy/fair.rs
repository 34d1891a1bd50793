//! Equal shares of processor time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::{Duration, Instant};

use super::{Policy, Task};
use crate::Account;

const SHORTEST: Duration = Duration::from_millis(5);
const LONGEST: Duration = Duration::from_millis(10);

/// The task that has had the least time runs next, for 5 ms, or up to 10 ms while it is still behind.
/// A task that is new or has slept starts level with the others, so sleeping earns nothing.
#[derive(Debug, Default)]
pub struct Fair {
    /// By virtual time: the time that a task has run, plus what levelled it.
    queue: BinaryHeap<Reverse<(Duration, Task)>>,
    /// Each task's virtual and real time when it was last pushed.
    known: HashMap<u64, (Duration, Duration)>,
    /// The virtual time of the latest task to be picked.
    level: Duration,
    prune_at: usize,
}

impl Fair {
    fn virtual_time(&self, account: &Account) -> Duration {
        let carried =
            |&(time, ran): &(Duration, _)| time.saturating_add(account.ran.saturating_sub(ran));
        self.known.get(&account.id).map_or(self.level, carried).max(self.level)
    }
}

impl Policy for Fair {
    fn push(&mut self, task: Task) {
        if self.known.len() >= self.prune_at {
            // One that is this far behind has ended, or would be levelled anyway.
            let oldest = self.level.saturating_sub(LONGEST);
            self.known.retain(|_, (time, ran)| *time >= oldest && !ran.is_zero());
            self.prune_at = 2 * self.known.len() + 1024;
        }
        let time = self.virtual_time(&task.account);
        self.known.insert(task.account.id, (time, task.account.ran));
        self.queue.push(Reverse((time, task)));
    }

    fn pop(&mut self, _: Instant) -> Option<Task> {
        let Reverse((time, task)) = self.queue.pop()?;
        self.level = self.level.max(time);
        Some(task)
    }

    fn slice(&self, running: &Account) -> Option<Duration> {
        let next = self.queue.peek().map_or(Duration::ZERO, |next| next.0.0);
        Some(next.saturating_sub(self.virtual_time(running)).clamp(SHORTEST, LONGEST))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::task;

    #[test]
    fn shares_are_equal_whatever_a_turn_costs_and_a_latecomer_gets_no_arrears() {
        let (mut fair, now) = (Fair::default(), Instant::now());
        let mut ran = [Duration::ZERO; 3];
        (0..2).for_each(|id| fair.push(task(id, None, Duration::ZERO, now)));
        let mut before = ran;
        for turn in 0..600 {
            if turn == 300 {
                fair.push(task(2, None, Duration::ZERO, now));
                before = ran;
            }
            let account = fair.pop(now).unwrap().account;
            let slice = fair.slice(&account).unwrap();
            assert!((SHORTEST..=LONGEST).contains(&slice));
            // Task 1 has three threads.
            ran[account.id as usize] += slice * if account.id == 1 { 3 } else { 1 };
            fair.push(task(account.id, None, ran[account.id as usize], now));
        }
        assert!(before[0].abs_diff(before[1]) <= 3 * LONGEST, "{before:?}");
        assert!((ran[0] - before[0]).abs_diff(ran[2]) <= 3 * LONGEST, "{before:?} {ran:?}");
    }
}

//! The queue of pages to take out of a process, one request at a time.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::kernel::faults::Change;
use crate::mover::Mover;

/// How long faults wait for a mover that has not picked its request up: at first, and at the most.
const GRACE: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(32));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// One page of each of some batches, to see whether it is missed.
    Sample,
    /// All of this batch.
    Evict(u64),
}

pub struct Job {
    pub purpose: Purpose,
    pub pages: Vec<u64>,
    /// A first try has found them shared.
    pub shared: bool,
}

enum Stage {
    Idle,
    /// With the time from which it may be taken back, unless that has been tried.
    Out(Job, Option<Instant>),
    /// The mover has answered, and is emptying its staging area.
    Clearing,
}

pub struct Takes {
    pub queue: VecDeque<Job>,
    stage: Stage,
    grace: Duration,
    staging: Range<u64>,
}

impl Takes {
    pub fn new(mover: &Mover) -> Self {
        let staging = mover.own[1].clone();
        Self { queue: VecDeque::new(), stage: Stage::Idle, grace: GRACE.0, staging }
    }

    pub fn is_out(&self) -> bool {
        matches!(self.stage, Stage::Out(..))
    }

    /// The next job, if the mover is free for it.
    pub fn next(&mut self) -> Option<Job> {
        matches!(self.stage, Stage::Idle).then(|| self.queue.pop_front())?
    }

    pub fn send(&mut self, mover: &Mover, job: Job, now: Instant) {
        mover.take(&job.pages, job.shared);
        self.stage = Stage::Out(job, Some(now + self.grace));
    }

    /// Whether it is worth looking for a report of the kernel's, and if not when it will be.
    pub fn may_listen(&self, now: Instant) -> Result<(), Option<Instant>> {
        match self.stage {
            Stage::Out(_, until) if until.is_none_or(|until| now < until) => Err(until),
            _ => Ok(()),
        }
    }

    /// Makes way for reading a report; false if a take has to end first.
    pub fn make_way(&mut self, mover: &Mover) -> bool {
        let Stage::Out(_, until) = &mut self.stage else { return true };
        *until = None;
        let recalled = mover.recall();
        if recalled {
            self.grace = GRACE.1.min(2 * self.grace);
            self.end(Stage::Idle).into_iter().for_each(|job| self.queue.push_front(job));
        }
        recalled
    }

    /// The job that an answer is to.
    pub fn answered(&mut self) -> Option<Job> {
        self.grace = GRACE.0;
        self.end(Stage::Clearing)
    }

    fn end(&mut self, next: Stage) -> Option<Job> {
        let Stage::Out(job, _) = std::mem::replace(&mut self.stage, next) else { return None };
        Some(job)
    }

    /// Whether a change is just the mover's emptying its staging area.
    pub fn note_cleared(&mut self, change: &Change) -> bool {
        let is_it = matches!(change, Change::Discarded(range) if *range == self.staging);
        if is_it {
            self.stage = Stage::Idle;
        }
        is_it
    }

    /// Whether an eviction is waiting or under way.
    pub fn is_evicting(&self) -> bool {
        let out = if let Stage::Out(job, _) = &self.stage { Some(job) } else { None };
        self.queue.iter().chain(out).any(|job| job.purpose != Purpose::Sample)
    }
}

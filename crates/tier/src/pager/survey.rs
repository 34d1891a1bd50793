//! Finds a process's mappings, registers them, and sees which pages they have, in short steps.

use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::ledger::Ledger;
use crate::kernel::faults::{Faults, Probe};
use crate::kernel::maps::{self, Stretch};
use crate::mover::Mover;

/// It rests this many times as long as it has worked.
const REST: u32 = 50;

pub struct Survey {
    /// What is left of the present round, last first.
    left: Vec<Range<u64>>,
    spent: Duration,
    pub due: Instant,
}

/// The addresses that a step has looked at, and the runs of pages in them that hold data.
pub type Finding = (Range<u64>, Vec<Range<u64>>);

impl Survey {
    pub fn new(now: Instant) -> Self {
        Self { left: Vec::new(), spent: Duration::ZERO, due: now }
    }

    /// Rounds are at least `period` apart. The ledger must be true.
    pub fn step(
        &mut self,
        (mover, faults): (&Mover, &Faults),
        ledger: &mut Ledger,
        period: Duration,
    ) -> Option<Finding> {
        let (start, worked) = (Instant::now(), work_time());
        if self.left.is_empty() {
            let stretches = maps::stretches(&mover.maps).unwrap_or_default();
            stretches.iter().for_each(|stretch| register(stretch, faults, ledger));
            self.left = ledger.registered.iter().rev().cloned().collect();
        }
        let finding = self.left.pop().and_then(|range| {
            let (runs, end) = maps::filled(&mover.pagemap, &range).ok()?;
            self.left.extend(Some(end..range.end).filter(|rest| !rest.is_empty()));
            Some((range.start..end, runs))
        });
        if let Some((range, runs)) = &finding {
            let ends = [range.start].into_iter().chain(runs.iter().map(|run| run.end));
            let starts = runs.iter().map(|run| run.start).chain([range.end]);
            let gaps = ends.zip(starts).filter(|(start, end)| start < end);
            gaps.for_each(|(start, end)| ledger.doomed.remove(start..end));
        }
        self.spent += work_time() - worked;
        if self.left.is_empty() {
            self.due = start + period.max(REST * std::mem::take(&mut self.spent));
        }
        finding
    }
}

/// Time spent waiting for a core is no reason to rest.
fn work_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Registering part of a mapping would split it, which mremap cannot bear. One may have grown since it
/// was listed, so the gaps around it are registered too.
fn register(stretch: &Stretch, faults: &Faults, ledger: &mut Ledger) {
    let is_new = |mapping: &&Range<u64>| ledger.registered.gaps(mapping).next().is_some();
    let new: Vec<_> = stretch.mappings.iter().filter(is_new).collect();
    if !new.is_empty() && faults.register(&stretch.bounds).is_err() {
        // One of them is of a kind that cannot be registered, or has a userfaultfd of the program's.
        let alone = new.into_iter().filter(|mapping| faults.register(mapping).is_ok());
        return confirm(alone, faults, ledger);
    }
    confirm(new.into_iter(), faults, ledger);
}

fn confirm<'a>(
    mappings: impl Iterator<Item = &'a Range<u64>>,
    faults: &Faults,
    ledger: &mut Ledger,
) {
    let sure = mappings.filter(|mapping| faults.probe(mapping) == Probe::Registered);
    ledger.registered.extend(sure.cloned());
}

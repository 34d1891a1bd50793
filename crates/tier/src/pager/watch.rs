//! The batches of a process: where their pages are, and whether they are used.
//!
//! Linux shows no access bits here. So a scan takes one page of a batch into the pager's memory, and
//! the batch counts as used if any of its pages faults before the next.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

use super::ledger::{Away, Ledger};
use super::space::pages_of;
use super::survey::{Finding, Survey};
use super::takes::{Job, Purpose, Takes};
use crate::kernel::faults::Change;
use crate::mover::{Mover, Taken};
use crate::protocol::Pages;
use crate::{BATCH, BATCH_PAGES, PAGE, ones, say};

/// A scan of a batch that is in use costs the program a fault, so those are this far apart on average,
/// however much memory it has.
const SPACING: Duration = Duration::from_millis(5);
/// Up to this many can be saved up.
const BURST: u32 = 32;

#[derive(Default)]
struct Batch {
    /// A bit for each page that the process has.
    present: u64,
    /// The page that was taken at the last scan.
    sample: Option<u64>,
    is_used: bool,
    /// Zero stands for the shortest.
    period: Duration,
    scanned: Option<Instant>,
    /// What the agent has been told.
    told: Pages,
}

pub struct Watch {
    /// No other process that is being watched has it.
    pub number: u64,
    pub mover: Mover,
    pub takes: Takes,
    pub survey: Survey,
    /// The bytes that the agent has been told are in memory.
    pub hot: u64,
    /// By address.
    batches: BTreeMap<u64, Batch>,
    /// Those whose counts may have changed.
    changed: BTreeSet<u64>,
    /// The last batch in use that was scanned, and the time up to which such scans have been spent.
    turn: (u64, Instant),
    has_overflowed: bool,
}

fn batch_of(page: u64) -> u64 {
    page / BATCH * BATCH
}

/// The bits of a batch's pages that are in `range`, which overlaps it.
fn bits(batch: u64, range: &Range<u64>) -> u64 {
    let below = |address: u64| {
        let pages = (address.clamp(batch, batch + BATCH) - batch) / PAGE;
        !u64::MAX.unbounded_shl(pages as u32)
    };
    below(range.end) & !below(range.start)
}

impl Watch {
    pub fn new(number: u64, mover: Mover) -> Self {
        let (takes, survey) = (Takes::new(&mover), Survey::new(Instant::now()));
        let (batches, changed) = Default::default();
        let turn = (0, Instant::now());
        Self { number, mover, takes, survey, hot: 0, batches, changed, turn, has_overflowed: false }
    }

    fn edit(&mut self, page: u64) -> &mut Batch {
        self.changed.insert(batch_of(page));
        self.batches.entry(batch_of(page)).or_default()
    }

    pub fn note_use(&mut self, page: u64) {
        self.batches.get_mut(&batch_of(page)).into_iter().for_each(|batch| batch.is_used = true);
    }

    pub fn note_moved(&mut self, page: u64) {
        self.edit(page);
    }

    pub fn note_present(&mut self, page: u64) {
        self.edit(page).present |= 1 << (page % BATCH / PAGE);
    }

    pub fn note_changes(&mut self, changes: &[Change]) {
        for change in changes {
            if let Change::Moved(range, _) | Change::Discarded(range) | Change::Unmapped(range) =
                change
            {
                for (address, batch) in self.batches.range_mut(batch_of(range.start)..range.end) {
                    batch.present &= !bits(*address, range);
                    self.changed.insert(*address);
                }
            }
        }
    }

    pub fn note_finding(&mut self, (range, runs): &Finding) {
        let mut found = BTreeMap::<u64, u64>::new();
        found.extend(self.batches.range(batch_of(range.start)..range.end).map(|(it, _)| (*it, 0)));
        for run in runs {
            for batch in (batch_of(run.start)..run.end).step_by(BATCH as usize) {
                *found.entry(batch).or_default() |= bits(batch, run);
            }
        }
        for (batch, within) in found {
            let before = self.batches.get(&batch).map_or(0, |it| it.present);
            let own = self.mover.own.iter().fold(0, |own, range| own | bits(batch, range));
            let present = (before & !bits(batch, range) | within) & !own;
            if present != before {
                self.edit(batch).present = present;
            }
        }
    }

    pub fn pace(&mut self, batch: u64, period: Duration) {
        self.batches.get_mut(&batch).into_iter().for_each(|batch| batch.period = period);
    }

    fn count(batch: u64, present: u64, ledger: &Ledger) -> Pages {
        let mut pages = Pages { hot: present.count_ones() as u8, cold: 0 };
        for (_, away) in ledger.away.range(batch..batch + BATCH) {
            *if matches!(away, Away::Held(_)) { &mut pages.hot } else { &mut pages.cold } += 1;
        }
        pages
    }

    pub fn pages(&self, batch: u64, ledger: &Ledger) -> Pages {
        Self::count(batch, self.batches.get(&batch).map_or(0, |it| it.present), ledger)
    }

    /// Whether the agent knows how the batch is.
    pub fn is_told(&self, batch: u64, ledger: &Ledger) -> bool {
        self.batches.get(&batch).is_some_and(|it| it.told == Self::count(batch, it.present, ledger))
    }

    /// The batches that have changed since the last call. One without pages is forgotten.
    pub fn news(&mut self, ledger: &Ledger) -> Vec<(u64, Pages)> {
        let tell = |address| {
            let batch = self.batches.get_mut(&address)?;
            let pages = Self::count(address, batch.present, ledger);
            let before = std::mem::replace(&mut batch.told, pages);
            self.hot = self.hot + u64::from(pages.hot) * PAGE - u64::from(before.hot) * PAGE;
            if pages == Pages::default() {
                self.batches.remove(&address);
            }
            (pages != before).then_some((address, pages))
        };
        std::mem::take(&mut self.changed).into_iter().filter_map(tell).collect()
    }

    pub fn batches(&self) -> impl Iterator<Item = u64> {
        self.batches.keys().copied()
    }

    /// Scans the batches that are due. Returns what was found, and the samples to put back.
    pub fn scan(
        &mut self,
        (now, shortest): (Instant, Duration),
        random: &mut SmallRng,
    ) -> (Vec<(u64, bool)>, Vec<u64>) {
        let (mut found, mut old, mut new) = (Vec::new(), Vec::new(), Vec::new());
        if self.takes.queue.iter().any(|job| job.purpose == Purpose::Sample) {
            return (found, old);
        }
        let is_due = |(_, batch): &(&u64, &mut Batch)| {
            let period = batch.period.max(shortest);
            batch.told.hot > 0 && batch.scanned.is_none_or(|time| now >= time + period)
        };
        let mut due: Vec<_> = self.batches.iter_mut().filter(is_due).collect();
        let before = due.partition_point(|(address, _)| **address <= self.turn.0);
        due.rotate_left(before);
        self.turn.1 = self.turn.1.max(now.checked_sub(BURST * SPACING).unwrap_or(now));
        for (&address, batch) in due {
            if batch.is_used {
                if self.turn.1 > now {
                    continue;
                }
                self.turn = (address, self.turn.1 + SPACING);
            }
            let (sample, is_used) = (batch.sample.take(), std::mem::take(&mut batch.is_used));
            if batch.scanned.replace(now).is_some() && (sample.is_some() || is_used) {
                found.push((address, is_used));
            }
            match ones(batch.present).collect::<Vec<_>>().choose(random) {
                Some(index) => {
                    old.extend(sample);
                    new.push(address + *index as u64 * PAGE);
                }
                // All that it has in memory is held, so any use would show.
                None => batch.sample = sample.or(Some(address)),
            }
        }
        let job =
            |pages: &[u64]| Job { purpose: Purpose::Sample, pages: pages.into(), shared: false };
        self.takes.queue.extend(new.chunks(BATCH_PAGES).map(job));
        (found, old)
    }

    pub fn evict(&mut self, batch: u64) {
        let present = self.batches.get(&batch).map_or(0, |it| it.present);
        let pages = ones(present).map(|index| pages_of(batch)[index]).collect();
        self.takes.queue.push_back(Job { purpose: Purpose::Evict(batch), pages, shared: false });
    }

    /// Gives the mover its next job, if it is free. Returns the purpose of one that needs no page.
    pub fn offer(&mut self, ledger: &Ledger, now: Instant) -> Option<Purpose> {
        let mut job = self.takes.next()?;
        job.pages.retain(|page| {
            ledger.registered.contains(page)
                && !ledger.doomed.contains(page)
                && !ledger.away.contains_key(page)
        });
        if job.pages.is_empty() {
            return Some(job.purpose);
        }
        self.takes.send(&self.mover, job, now);
        None
    }

    /// Enters what the mover has taken, and returns what for.
    pub fn receive(&mut self, taken: &Taken, ledger: &mut Ledger) -> Option<Purpose> {
        let job = self.takes.answered()?;
        let pages = |mask| ones(mask).filter_map(|index| job.pages.get(index).copied());
        for (page, bytes) in pages(taken.moved).zip(taken.bytes.chunks(PAGE as usize)) {
            // A missing page reads as zeroes anyway.
            if bytes != [0; PAGE as usize] {
                ledger.away.insert(page, Away::Held(bytes.into()));
            }
            let batch = self.edit(page);
            batch.present &= !(1 << (page % BATCH / PAGE));
            batch.sample = (job.purpose == Purpose::Sample).then_some(page);
        }
        if taken.shared != 0 && !job.shared {
            let again = Job { pages: pages(taken.shared).collect(), shared: true, ..job };
            self.takes.queue.push_front(again);
        }
        if taken.overflowed && !std::mem::replace(&mut self.has_overflowed, true) {
            say(format_args!(
                "process {} has had over 4,000 thread stacks, so no more of its pages move",
                self.mover.pid
            ));
        }
        Some(job.purpose)
    }
}

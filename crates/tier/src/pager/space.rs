//! One address space: hearing of its changes, and giving its pages back.

use std::ops::Range;
use std::rc::Rc;

use rustix::io::Errno;

use super::ledger::{self, Away, Ledger};
use super::strides::Strides;
use super::watch::Watch;
use crate::kernel::faults::{Change, Faults, Probe};
use crate::report::Paging;
use crate::shelf::{Cold, Shelf};
use crate::{BATCH, BATCH_PAGES, PAGE, say};

/// A held page, with its address.
pub type Parcel = (u64, Rc<[u8]>);

pub struct Space {
    pub faults: Faults,
    pub ledger: Ledger,
    /// Only a process with a mover is watched. A forked child just gets its pages back.
    pub watch: Option<Watch>,
    /// What has been heard, and not dealt with.
    needed: Vec<u64>,
    changes: Vec<Change>,
    strides: Strides,
}

impl Space {
    pub fn new(faults: Faults, ledger: Ledger, watch: Option<Watch>) -> Self {
        let (needed, changes, strides) = Default::default();
        Self { faults, ledger, watch, needed, changes, strides }
    }

    /// Whether the ledger is true, and no thread is known to wait.
    pub fn is_settled(&self) -> bool {
        self.needed.is_empty() && self.changes.is_empty()
    }

    /// Whether it has no more need of the pager.
    pub fn is_over(&self) -> bool {
        self.watch.is_none()
            && self.changes.is_empty()
            && (self.ledger.away.is_empty() || self.faults.state() == Probe::Ended)
    }

    pub fn listen(&mut self) {
        self.faults.read(&mut self.needed, &mut self.changes);
        if let Some(watch) = &mut self.watch {
            self.changes.retain(|change| !watch.takes.note_cleared(change));
        }
    }

    /// Deals with what has been heard, as far as can be now, and returns the children of its forks.
    pub fn settle(&mut self, shelf: &mut Shelf, report: &mut Paging) -> Vec<Self> {
        let Some(children) = self.apply_changes() else { return Vec::new() };
        while let Some(&page) = self.needed.last() {
            if matches!(self.serve(page, shelf, report), Err(Errno::AGAIN | Errno::NOMEM)) {
                break;
            }
            self.needed.pop();
        }
        children.into_iter().map(|(faults, ledger)| Self::new(faults, ledger, None)).collect()
    }

    /// `None` while more are to come.
    fn apply_changes(&mut self) -> Option<Vec<(Faults, Ledger)>> {
        if self.changes.is_empty() {
            return Some(Vec::new());
        }
        let mut registered = ledger::questions(&self.changes);
        registered.retain(|page| self.faults.probe(&(*page..page + PAGE)) != Probe::Unregistered);
        // A change that had been under way for any of those answers would still be unread.
        if self.faults.state() == Probe::Changing {
            return None;
        }
        let changes = std::mem::take(&mut self.changes);
        self.watch.iter_mut().for_each(|watch| watch.note_changes(&changes));
        Some(self.ledger.apply(changes, |page| registered.contains(&page)))
    }

    fn serve(&mut self, page: u64, shelf: &mut Shelf, report: &mut Paging) -> Result<(), Errno> {
        self.watch.iter_mut().for_each(|watch| watch.note_use(page));
        let was_cold = matches!(self.ledger.away.get(&page), Some(Away::Cold(_)));
        self.unshelve(&[page], shelf);
        let served = match self.ledger.away.get(&page) {
            None => self.zero_around(page),
            Some(Away::Lost) => self.stop(page),
            Some(_) => self.put_back(&[page]),
        };
        if was_cold {
            report.faults += 1;
            let ahead: Vec<_> = self.strides.follow(page).collect();
            report.read_ahead += self.fetch(&ahead, shelf) * PAGE;
        }
        // It may have been there already, or have been unmapped.
        served.inspect_err(|_| self.faults.wake(page))
    }

    fn stop(&self, page: u64) -> Result<(), Errno> {
        // Nothing is sure while the mappings are changing.
        if self.faults.state() == Probe::Changing {
            return Err(Errno::AGAIN);
        }
        let who = self
            .watch
            .as_ref()
            .map_or("a forked child".into(), |it| format!("process {}", it.mover.pid));
        say(format_args!(
            "{who} is stopped: it needs the page at {page:#x}, of which no sound copy is left"
        ));
        self.watch.iter().for_each(|watch| watch.mover.kill());
        self.faults.poison(page)
    }

    /// A first touch brings the zeroes of the rest of the batch along, which saves their faults.
    fn zero_around(&mut self, page: u64) -> Result<(), Errno> {
        let (batch, away) = (page / BATCH * BATCH, &self.ledger.away);
        let start = away.range(batch..page).next_back().map_or(batch, |(before, _)| before + PAGE);
        let end = away.range(page..batch + BATCH).next().map_or(batch + BATCH, |(after, _)| *after);
        let mut zero = |range: Range<u64>| {
            let len = self.faults.zero(range.clone())?;
            self.ledger.doomed.remove(range.start..range.start + len);
            Ok(())
        };
        // The batch may go on in another mapping.
        let zeroed = zero(page..end).or_else(|_: Errno| zero(page..page + PAGE));
        if zeroed.is_ok() && start < page {
            let _ = zero(start..page);
        }
        if zeroed == Err(Errno::INVAL) {
            // Huge pages were mapped here as it was being registered.
            self.faults.unregister(page..page + PAGE);
        }
        zeroed
    }

    /// Brings back those of at most a batch of pages that are cold, and returns how many.
    pub fn fetch(&mut self, pages: &[u64], shelf: &mut Shelf) -> u64 {
        let mut cold = self.unshelve(pages, shelf);
        cold.sort_unstable();
        // What cannot go in now is held until it is needed.
        let _ = self.put_back(&cold);
        cold.len() as u64
    }

    /// Moves those that are cold into the pager's memory, and returns them.
    fn unshelve(&mut self, pages: &[u64], shelf: &mut Shelf) -> Vec<u64> {
        let cold = |page: &u64| match self.ledger.away.get(page)? {
            Away::Cold(cold) => Some((*page, cold.clone())),
            _ => None,
        };
        let (pages, cold): (Vec<_>, Vec<_>) = pages.iter().filter_map(cold).unzip();
        for (page, bytes) in pages.iter().zip(shelf.load(&cold)) {
            self.ledger.away.insert(*page, bytes.map_or(Away::Lost, Away::Held));
            self.watch.iter_mut().for_each(|watch| watch.note_moved(*page));
        }
        pages
    }

    fn held(&self, page: u64) -> Option<Parcel> {
        match self.ledger.away.get(&page)? {
            Away::Held(bytes) => Some((page, bytes.clone())),
            _ => None,
        }
    }

    /// Gives the program those of these ascending pages that the pager holds.
    pub fn put_back(&mut self, pages: &[u64]) -> Result<(), Errno> {
        let held: Vec<_> = pages.iter().filter_map(|page| self.held(*page)).collect();
        for run in held.chunk_by(|one, next| one.0 + PAGE == next.0) {
            let bytes = run.iter().map(|(_, bytes)| &**bytes).collect::<Vec<_>>().concat();
            let filled = self.faults.fill(run[0].0, &bytes);
            let (done, rest) = run.split_at((filled.unwrap_or(0) / PAGE) as usize);
            for (page, _) in done {
                self.ledger.away.remove(page);
                self.watch.iter_mut().for_each(|watch| watch.note_present(*page));
            }
            match (filled, run) {
                (Err(error @ Errno::AGAIN), _) | (Err(error), [_]) => return Err(error),
                _ => rest.iter().try_for_each(|(page, _)| self.put_back(&[*page]))?,
            }
        }
        Ok(())
    }

    /// The pages of a batch that the pager holds.
    pub fn held_in(&self, batch: u64) -> Vec<Parcel> {
        pages_of(batch).into_iter().filter_map(|page| self.held(page)).collect()
    }

    /// Enters the copies of the first of some held pages, and gives the others back. Returns how many
    /// have become cold: the program may have had some back meanwhile.
    pub fn shelve(&mut self, held: &[Parcel], copies: Vec<Cold>) -> u64 {
        let (refused, mut count) = (&held[copies.len()..], 0);
        for ((page, bytes), cold) in held.iter().zip(copies) {
            if self.held(*page).is_some_and(|(_, now)| Rc::ptr_eq(&now, bytes)) {
                self.ledger.away.insert(*page, Away::Cold(cold.into()));
                self.watch.iter_mut().for_each(|watch| watch.note_moved(*page));
                count += 1;
            }
        }
        if self.is_settled() {
            let _ = self.put_back(&refused.iter().map(|(page, _)| *page).collect::<Vec<_>>());
        }
        count
    }
}

pub fn pages_of(batch: u64) -> [u64; BATCH_PAGES] {
    std::array::from_fn(|index| batch + index as u64 * PAGE)
}

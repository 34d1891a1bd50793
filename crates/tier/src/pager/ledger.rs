//! The pages that have been taken out of one address space, kept true while its mappings change.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use rangemap::RangeSet;

use crate::kernel::faults::{Change, Faults};
use crate::shelf::Cold;

/// Where a page is. A forked child shares it.
#[derive(Clone)]
pub enum Away {
    /// In the pager's memory.
    Held(Rc<[u8]>),
    Cold(Rc<Cold>),
    Lost,
}

#[derive(Clone, Default)]
pub struct Ledger {
    pub away: BTreeMap<u64, Away>,
    /// Addresses that are certain to be registered. Only their pages are taken.
    pub registered: RangeSet<u64>,
    /// A discard is reported before it is done, and nothing says when it has been. So these addresses'
    /// pages are left alone until they are seen to be missing.
    pub doomed: RangeSet<u64>,
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> Option<Range<u64>> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|both| !both.is_empty())
}

fn destination(change: &Change) -> Option<Range<u64>> {
    let Change::Moved(from, to) = change else { return None };
    Some(*to..to + (from.end - from.start))
}

impl Ledger {
    fn extract(&mut self, range: &Range<u64>) -> Vec<(u64, Away)> {
        self.away.extract_if(range.clone(), |_, _| true).collect()
    }

    fn unmap(&mut self, range: &Range<u64>) {
        self.extract(range);
        self.registered.remove(range.clone());
        self.doomed.remove(range.clone());
    }

    fn remap(&mut self, from: &Range<u64>, to: Range<u64>) {
        let shift = |address: u64| address - from.start + to.start;
        let pages = self.extract(from);
        let doomed: Vec<_> =
            self.doomed.overlapping(from).filter_map(|it| overlap(it, from)).collect();
        self.unmap(from);
        self.unmap(&to);
        self.away.extend(pages.into_iter().map(|(page, away)| (shift(page), away)));
        self.doomed.extend(doomed.into_iter().map(|it| shift(it.start)..shift(it.end)));
        self.registered.insert(to);
    }

    /// Applies all the changes between two moments at which none was under way, and returns the
    /// children with their ledgers. `is_registered` says how a page is at the second.
    ///
    /// A thread reports a change after it has let go of the mappings. So another can move a mapping into
    /// the room that the first has made, and be heard of first. The mover lets no second move begin,
    /// and no change follow from the first, before all have been heard. For a program that remaps behind
    /// its back, the order is only the likeliest.
    pub fn apply(
        &mut self,
        changes: Vec<Change>,
        is_registered: impl Fn(u64) -> bool,
    ) -> Vec<(Faults, Self)> {
        let (mut changes, mut children) = (without_echoes(changes), Vec::new());
        // Each exchange of places is for a change that was made earlier, so a circle means nonsense.
        let mut exchanges = changes.len() * changes.len();
        while let Some(change) = changes.pop_front() {
            let arrival = destination(&change).filter(|_| exchanges > 0);
            if let Some(late) = arrival.and_then(|to| self.find_late(&to, &changes, &is_registered))
            {
                let late = changes.remove(late);
                changes.push_front(change);
                late.into_iter().for_each(|late| changes.push_front(late));
                exchanges -= 1;
                continue;
            }
            match (destination(&change), change) {
                (_, Change::Forked(faults)) => children.push((faults, self.clone())),
                (Some(to), Change::Moved(from, _)) if !to.is_empty() => self.remap(&from, to),
                (_, Change::Discarded(range)) if !range.is_empty() => {
                    self.extract(&range);
                    self.doomed.insert(range);
                }
                (_, Change::Unmapped(range)) if !range.is_empty() => self.unmap(&range),
                _ => {}
            }
        }
        children
    }

    /// Among the changes that were heard of after an arrival at `to`, one that made room for it.
    fn find_late(
        &self,
        to: &Range<u64>,
        later: &VecDeque<Change>,
        is_registered: impl Fn(u64) -> bool,
    ) -> Option<usize> {
        later.iter().enumerate().position(|(index, change)| {
            let (Change::Moved(left, _) | Change::Unmapped(left)) = change else { return false };
            overlap(left, to).is_some_and(|both| {
                let mut arrivals = later.iter().skip(index + 1).filter_map(destination);
                // Either something is still there, or what has arrived is there in the end.
                self.registered.overlaps(&both)
                    || arrivals.all(|it| overlap(&it, &both).is_none()) && is_registered(both.start)
            })
        })
    }
}

/// Leaves out the report of an unmapping that follows each move.
fn without_echoes(changes: Vec<Change>) -> VecDeque<Change> {
    let (mut kept, mut expected) = (VecDeque::new(), Vec::new());
    for change in changes {
        match &change {
            Change::Moved(from, _) => expected.push(from.clone()),
            Change::Unmapped(range) => {
                if let Some(index) = expected.iter().position(|from| from == range) {
                    expected.remove(index);
                    continue;
                }
            }
            _ => {}
        }
        kept.push_back(change);
    }
    kept
}

/// The pages whose state [`Ledger::apply`] may ask for.
pub fn questions(changes: &[Change]) -> Vec<u64> {
    let left = |change: &Change| match change {
        Change::Moved(left, _) | Change::Unmapped(left) => Some(left.clone()),
        _ => None,
    };
    let both =
        |to: Range<u64>| changes.iter().filter_map(left).filter_map(move |it| overlap(&it, &to));
    changes.iter().filter_map(destination).flat_map(both).map(|both| both.start).collect()
}

#[cfg(test)]
mod tests {
    use super::Change::{Moved, Unmapped};
    use super::*;

    const X: Range<u64> = 0x10000..0x12000;
    const Y: Range<u64> = 0x20000..0x22000;
    const Z: Range<u64> = 0x30000..0x32000;

    /// The first bytes of the pages at X, Y and Z, which start as `before`. Zero stands for a mapping
    /// that the ledger does not know.
    fn after(before: [u8; 3], changes: Vec<Change>, registered: &[Range<u64>]) -> [u8; 3] {
        let mut ledger = Ledger::default();
        for (range, byte) in [X, Y, Z].into_iter().zip(before).filter(|(_, byte)| *byte != 0) {
            ledger.away.insert(range.start, Away::Held([byte].into()));
            ledger.registered.insert(range);
        }
        let asked = questions(&changes);
        ledger.apply(changes, |page| {
            assert!(asked.contains(&page));
            registered.iter().any(|range| range.contains(&page))
        });
        [X, Y, Z].map(|range| match ledger.away.get(&range.start) {
            Some(Away::Held(bytes)) => bytes[0],
            _ => 0,
        })
    }

    #[test]
    fn a_change_that_is_heard_of_late_is_put_in_its_place() {
        for x in [1, 0] {
            let unmapped = vec![Moved(Z, X.start), Unmapped(X), Unmapped(Z)];
            assert_eq!(after([x, 0, 3], unmapped, &[X]), [3, 0, 0]);
            let moved = vec![Moved(Z, X.start), Moved(X, Y.start), Unmapped(Z), Unmapped(X)];
            assert_eq!(after([x, 0, 3], moved, &[X, Y]), [3, x, 0]);
        }
    }

    #[test]
    fn one_threads_changes_keep_their_order() {
        let twice = vec![Moved(Z, X.start), Unmapped(Z), Moved(X, Y.start), Unmapped(X)];
        assert_eq!(after([0, 0, 3], twice, &[Y]), [0, 3, 0]);
        let back = vec![Moved(Z, X.start), Unmapped(Z), Moved(X, Z.start), Unmapped(X)];
        assert_eq!(after([0, 0, 3], back, &[Z]), [0, 0, 3]);
        let replaced =
            vec![Moved(Z, X.start), Unmapped(Z), Unmapped(X), Moved(Y, X.start), Unmapped(Y)];
        assert_eq!(after([0, 2, 3], replaced, &[X]), [2, 0, 0]);
    }
}

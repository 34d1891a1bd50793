//! What the pager tells its agent, and does for it.

use std::time::{Duration, Instant};

use cordage_agent::{Outcome, Ticket, Transaction};

use super::space::{Space, pages_of};
use super::watch::Watch;
use super::{Pager, find};
use crate::BATCH;
use crate::protocol::{Decision, Pages, State, Tiering};

/// A resource is a process's number above a batch's.
const BATCH_BITS: u32 = 40;

/// How long an eviction may hold up the transactions behind it.
const STUCK: Duration = Duration::from_secs(1);
const FULL: &str = "the cold tier is full";

/// An eviction that is under way.
pub(super) struct Eviction {
    ticket: Ticket,
    resource: u64,
    since: Instant,
    /// The batch's pages then.
    before: Option<Pages>,
}

/// What is known when the wait for an eviction ends.
#[derive(Clone, Copy)]
struct Ending {
    before: Option<Pages>,
    /// `None` if the process has gone.
    after: Option<Pages>,
    is_stuck: bool,
    was_refused: bool,
}

impl Ending {
    fn outcome(self) -> Outcome<()> {
        let Some((before, after)) = self.before.zip(self.after) else { return Outcome::Stale };
        // Pages of zeroes leave without becoming cold, and others may be back already.
        let has_left = after.hot < before.hot || after.cold > before.cold || before.hot == 0;
        Outcome::Failed(match self {
            Self { is_stuck: true, .. } => "the process has not given the pages up in time".into(),
            Self { was_refused: true, .. } => FULL.into(),
            _ if !has_left => "its pages are pinned, or in use".into(),
            _ => return Outcome::Applied(()),
        })
    }
}

fn resource(watch: &Watch, batch: u64) -> u64 {
    watch.number << BATCH_BITS | (batch / BATCH)
}

impl Pager {
    /// Publishes the batches that have changed, and sends the samples of those that are due.
    pub(super) fn tell_agent(&mut self, now: Instant) {
        for space in self.spaces.iter_mut().filter(|space| space.is_settled()) {
            let Some(watch) = &mut space.watch else { continue };
            let mut queue = self.queue.lock();
            // Neither a state nor a message is anywhere near too large.
            for (batch, pages) in watch.news(&space.ledger) {
                match pages == Pages::default() {
                    true => queue.retract(resource(watch, batch)),
                    false => _ = queue.publish(resource(watch, batch), State::Batch(pages)),
                }
            }
            // A page that is being taken is neither here nor there.
            if watch.takes.is_out() {
                continue;
            }
            let (found, mut old) = watch.scan((now, self.settings.shortest), &mut self.random);
            self.report.scans += found.len() as u64;
            for part in found.chunks(16 << 10) {
                let _ = queue.send(
                    part.iter().map(|(batch, used)| (resource(watch, *batch), *used)).collect(),
                );
            }
            drop(queue);
            old.sort_unstable();
            // One that cannot go back now stays held, and still counts as in memory.
            let _ = space.put_back(&old);
        }
        self.queue.flush();
    }

    pub(super) fn retract(&self, watch: &Watch) {
        let mut queue = self.queue.lock();
        watch.batches().for_each(|batch| queue.retract(resource(watch, batch)));
    }

    fn locate(spaces: &mut [Space], resource: u64) -> Option<(&mut Space, u64)> {
        Some((find(spaces, resource >> BATCH_BITS)?, (resource & ((1 << BATCH_BITS) - 1)) * BATCH))
    }

    /// Where a batch's pages are now, if its process is still there.
    fn pages(&mut self, resource: u64) -> Option<Pages> {
        let (space, batch) = Self::locate(&mut self.spaces, resource)?;
        Some(space.watch.as_ref()?.pages(batch, &space.ledger))
    }

    /// Takes the next transaction, unless an eviction is under way. True if another may follow at once.
    pub(super) fn decide(&mut self) -> bool {
        // A process that is stopped must not hold up the others' for ever.
        let recent = self.evicting.as_ref().filter(|it| it.since.elapsed() < STUCK);
        let awaited = recent.map(|it| it.resource >> BATCH_BITS);
        if self.storing.is_some()
            || self.watches().any(|it| Some(it.number) == awaited && it.takes.is_evicting())
        {
            return false;
        }
        if let Some(Eviction { ticket, resource, since, before }) = self.evicting.take() {
            let after = self.pages(resource);
            let watch = Self::locate(&mut self.spaces, resource).and_then(|it| it.0.watch.as_ref());
            let is_stuck = watch.is_some_and(|watch| watch.takes.is_evicting());
            let was_refused = self.refused.is_some_and(|time| time >= since);
            let outcome = Ending { before, after, is_stuck, was_refused }.outcome();
            let _ = self.queue.lock().finish(ticket, outcome);
        }
        let Some(transaction) = self.queue.lock().poll() else { return false };
        match self.carry_out(&transaction) {
            Some(outcome) => _ = self.queue.lock().finish(transaction.ticket, outcome),
            None => {
                let (ticket, resource) = (transaction.ticket, transaction.guards[0].resource);
                let (since, before) = (Instant::now(), self.pages(resource));
                self.evicting = Some(Eviction { ticket, resource, since, before });
            }
        }
        true
    }

    /// `None` if it has been begun.
    fn carry_out(&mut self, transaction: &Transaction<Tiering>) -> Option<Outcome<()>> {
        if let Decision::Pace(paces) = &transaction.decision {
            for (resource, period) in paces {
                let Some((space, batch)) = Self::locate(&mut self.spaces, *resource) else {
                    continue;
                };
                let period = self.settings.longest.min(*period);
                space.watch.iter_mut().for_each(|watch| watch.pace(batch, period));
            }
            return Some(Outcome::Applied(()));
        }
        let guard = transaction.guards.first();
        let Some((space, batch)) = guard.and_then(|it| Self::locate(&mut self.spaces, it.resource))
        else {
            return Some(Outcome::Failed("it is guarded by no batch".into()));
        };
        let is_ready = space.is_settled();
        let is_current =
            |watch: &&mut Watch| watch.is_told(batch, &space.ledger) && !watch.takes.is_evicting();
        let Some(watch) = space.watch.as_mut().filter(is_current).filter(|_| is_ready) else {
            return Some(Outcome::Stale);
        };
        if transaction.decision == Decision::Fetch {
            self.report.read_ahead += space.fetch(&pages_of(batch), &mut self.shelf) * crate::PAGE;
            return Some(Outcome::Applied(()));
        }
        if self.refused.is_some_and(|time| time.elapsed() < self.settings.epoch) {
            return Some(Outcome::Failed(FULL.into()));
        }
        watch.evict(batch);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_eviction_is_applied_only_if_pages_have_left() {
        let pages = |hot, cold| Some(Pages { hot, cold });
        let done = Ending {
            before: pages(64, 0),
            after: pages(0, 64),
            is_stuck: false,
            was_refused: false,
        };
        for (ending, expected) in [
            (done, "Applied"),
            (Ending { after: pages(0, 0), ..done }, "Applied"),
            (Ending { after: pages(3, 61), ..done }, "Applied"),
            (Ending { after: pages(64, 0), ..done }, "pinned"),
            (Ending { after: pages(32, 32), was_refused: true, ..done }, FULL),
            (Ending { after: pages(64, 0), is_stuck: true, ..done }, "in time"),
            (Ending { after: None, ..done }, "Stale"),
        ] {
            let outcome = format!("{:?}", ending.outcome());
            assert!(outcome.contains(expected), "{outcome} is not {expected}");
        }
    }
}

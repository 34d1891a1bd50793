//! Finding what differs between replicas, and copying it: repair, resynchronising and scrubbing.
//!
//! No list of missed writes is kept. Replicas are compared by their checksums, a digest for each unit
//! first, so the result is right however they came to differ.

use std::rc::Rc;

use super::{Contact, Fault, Standing, Volume};
use crate::blocks::{BLOCK, Blocks, LOST, Span, UNIT, UNIT_BYTES, ZEROES, has_data, runs};
use crate::protocol::{MAX_DIGESTS, Request};
use crate::report::{Progress, Scrub};
use crate::tasks::in_parallel;
use crate::world::{End, all};

/// The units that background work has under way, which is what a client's request may queue behind.
const WIDTH: usize = 4;

impl Volume {
    /// Reads blocks from every holder, and gives each the first intact version. The caller keeps writes
    /// away. Returns the blocks, [`LOST`] where none is intact.
    async fn harmonize(&self, holders: &[Contact], span: Span) -> Result<Blocks, End> {
        let shuttings = self.shuttings.get();
        let copies = all(holders.iter().map(|one| one.link.read(self.locate(one, span)))).await?;
        if self.shuttings.get() != shuttings {
            return Err(End::Broken("the members have changed".into()));
        }
        let sound = |copy: &Blocks| (0..span.len()).map(|index| copy.is_sound(index)).collect();
        let sound: Vec<Vec<bool>> = copies.iter().map(sound).collect();
        let mut best = copies[0].clone();
        for index in (0..span.len()).filter(|&index| !sound[0][index]) {
            match copies.iter().zip(&sound).find(|(_, sound)| sound[index]) {
                Some((copy, _)) => best.set(index, copy.sums[index], copy.block(index)),
                None => best.set(index, LOST, &ZEROES),
            }
        }
        let (mut writes, mut damaged) = (Vec::new(), 0);
        for ((holder, copy), sound) in holders.iter().zip(&copies).zip(&sound) {
            // A block that no replica can give stays as it is, since the disk may yet read it again.
            let differs = |index: usize| {
                best.sums[index] != LOST && (copy.sums[index] != best.sums[index] || !sound[index])
            };
            for run in runs(span.len(), differs, |_| true) {
                damaged += run.clone().filter(|&index| !sound[index]).count() as u64;
                let place = self.locate(holder, span.part(run.clone()));
                writes.push(holder.link.order(Request::Write(place, Rc::new(best.part(run)))));
            }
        }
        all(writes).await?;
        self.repaired.set(self.repaired.get() + damaged);
        Ok(best)
    }

    /// Mends blocks that the caller has locked.
    pub(super) async fn repair(&self, span: Span) -> Result<Blocks, Fault> {
        loop {
            self.pass_gate().await?;
            match self.harmonize(&self.readers(span.unit), span).await {
                Ok(blocks) => return Ok(blocks),
                Err(_) => self.note_losses(),
            }
        }
    }

    /// Of a batch of a stripe's units, those in which the holders differ. The requests leave together
    /// and links are ordered, so each answers for the same moment.
    async fn differing(
        &self,
        holders: &[Contact],
        stripe: u32,
        first: u32,
    ) -> Result<Vec<u32>, End> {
        let count = MAX_DIGESTS.min(self.shape.units_per_stripe() - first);
        let ask = |holder: &Contact| {
            let first =
                self.shape.in_replica(holder.peer.stripes, self.shape.unit_of(stripe, first));
            holder.link.sums(Request::Digests { first, count }, count as usize)
        };
        let digests = all(holders.iter().map(ask)).await?;
        let differs = |&index: &usize| digests.iter().any(|one| one[index] != digests[0][index]);
        let units = (0..count as usize).filter(differs);
        Ok(units.map(|index| self.shape.unit_of(stripe, first + index as u32)).collect())
    }

    fn batches(&self) -> impl Iterator<Item = u32> + use<> {
        (0..self.shape.units_per_stripe()).step_by(MAX_DIGESTS as usize)
    }

    /// Makes members that all have the flushed writes agree on the others too, while the gate is shut.
    /// The earlier in the list wins.
    pub(super) async fn reconcile(&self, members: &[Contact]) -> Result<(), End> {
        for stripe in 0..self.shape.stripes.into() {
            let holders: Vec<_> =
                members.iter().filter(|one| one.peer.holds(stripe)).cloned().collect();
            for first in self.batches().filter(|_| holders.len() > 1) {
                let units = self.differing(&holders, stripe, first).await?;
                let each =
                    units.into_iter().map(|unit| self.harmonize(&holders, Span::whole(unit)));
                in_parallel(WIDTH, each, drop).await?;
            }
        }
        Ok(())
    }

    /// Copies to a member what it has missed, while it takes the new writes.
    pub(super) async fn resynchronize(self: Rc<Self>, target: Contact) {
        let peer = &target.peer;
        match self.copy_all(&target).await {
            Ok(()) if target.link.end().is_none() => peer.standing.set(Standing::Copied),
            _ => target.link.hang_up("copying to it was interrupted"),
        }
        self.note_losses();
        self.changes.raise();
    }

    async fn copy_all(&self, target: &Contact) -> Result<(), Fault> {
        let peer = &target.peer;
        let total_bytes = u64::from(self.shape.replica_units(peer.stripes)) * UNIT_BYTES;
        peer.progress.set(Progress { done_bytes: 0, total_bytes });
        peer.copied.set(0);
        let advance = |units: usize| peer.progress.set(peer.progress.get().after(units));
        for stripe in (0..self.shape.stripes.into()).filter(|&stripe| peer.holds(stripe)) {
            for first in self.batches() {
                self.pass_gate().await?;
                let pair = [self.readers(self.shape.unit_of(stripe, 0)).remove(0), target.clone()];
                let units =
                    self.differing(&pair, stripe, first).await.or(Err(Fault::Unavailable))?;
                advance(
                    MAX_DIGESTS.min(self.shape.units_per_stripe() - first) as usize - units.len(),
                );
                let each = units.into_iter().map(|unit| self.copy_unit(target, Span::whole(unit)));
                in_parallel(WIDTH, each, |()| advance(1)).await?;
            }
        }
        // Its long commit is better made now than behind the shut gate.
        target.link.order(Request::Flush(Default::default())).await.or(Err(Fault::Unavailable))
    }

    async fn copy_unit(&self, target: &Contact, unit: Span) -> Result<(), Fault> {
        let _lock = self.locks.lock(unit).await;
        let has = target.link.sums(Request::Sums(self.locate(target, unit)), UNIT);
        let (wanted, has) = (self.sums(unit).await?, has.await.or(Err(Fault::Unavailable))?);
        let copy = async |span: Span| {
            let mut blocks = self.fetch(span).await?;
            if !blocks.are_sound() {
                blocks = self.repair(span).await?;
            }
            let moved = blocks.sums.iter().filter(|&&sum| has_data(sum)).count() * BLOCK;
            target.peer.copied.set(target.peer.copied.get() + moved as u64);
            let write = Request::Write(self.locate(target, span), Rc::new(blocks));
            target.link.order(write).await.or(Err(Fault::Unavailable))
        };
        let missed = runs(UNIT, |index| wanted[index] != has[index], |_| true);
        in_parallel(UNIT, missed.map(|run| copy(unit.part(run))), drop).await
    }

    /// Starts to read and mend every block of every current member, unless that is under way.
    pub fn start_scrub(self: &Rc<Self>) {
        if self.scrub.get().is_some_and(|scrub| scrub.running) {
            return;
        }
        let units = self.shape.replica_units(self.shape.all_stripes());
        let progress = Progress { done_bytes: 0, total_bytes: u64::from(units) * UNIT_BYTES };
        let mut scrub = Scrub { running: true, progress, repaired_blocks: 0, lost_blocks: 0 };
        self.scrub.set(Some(scrub));
        let (volume, before) = (self.clone(), self.repaired.get());
        self.world.tasks.spawn(async move {
            let check = async |unit| {
                let _lock = volume.locks.lock(Span::whole(unit)).await;
                volume.repair(Span::whole(unit)).await
            };
            let count = |blocks: Blocks| {
                scrub.progress = scrub.progress.after(1);
                scrub.repaired_blocks = volume.repaired.get() - before;
                scrub.lost_blocks += blocks.sums.iter().filter(|&&sum| sum == LOST).count() as u64;
                volume.scrub.set(Some(scrub));
            };
            if in_parallel(WIDTH, (0..units).map(check), count).await.is_ok() {
                // Repairs are no client's writes, so no flush is owed for them but this one.
                volume.unflushed.borrow_mut().written += 1;
                let _ = volume.flush().await;
            }
            volume.scrub.set(Some(Scrub { running: false, ..scrub }));
        });
    }
}

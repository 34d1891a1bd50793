//! The one task that changes the record and opens the gate.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Contact, Peer, Standing, Unflushed, Volume};
use crate::blocks::{Span, Sum, UNIT};
use crate::protocol::Request;
use crate::record::{Member, Record};
use crate::tasks::in_parallel;
use crate::world::{End, all};

/// Whether it has every flushed write, and can be reached.
fn is_source(peer: &Peer) -> bool {
    peer.trusted.get() && peer.standing.get() != Standing::Away
}

fn is_in_step(peer: &Peer) -> bool {
    peer.standing.get() >= Standing::Copied
}

impl Volume {
    pub(super) async fn supervise(self: Rc<Self>) {
        loop {
            self.changes.until(|| self.stopped().is_some() || self.has_work()).await;
            self.note_losses();
            if self.stopped().is_some() {
                return;
            }
            if !self.covers(is_source) {
                self.strand();
                self.changes.until(|| self.covers(is_source) || self.stopped().is_some()).await;
                continue;
            }
            if !self.gate.get() || self.wanted_record() != *self.record.borrow() {
                self.shut_gate();
                if self.settle().await.is_err() {
                    continue;
                }
                self.stranded_since.take();
                // While it was being stored, the record may have come to need another change.
                self.note_losses();
                let is_due = self.wanted_record() == *self.record.borrow();
                self.gate.set(is_due && self.stopped().is_none());
                self.changes.raise();
            }
            if self.gate.get() {
                self.admit();
            }
        }
    }

    fn has_work(&self) -> bool {
        let waits =
            |peer: &Rc<Peer>| peer.standing.get() == Standing::Returned || self.is_relieved(peer);
        !self.gate.get()
            || self.wanted_record() != *self.record.borrow()
            || self.peers.borrow().iter().any(waits)
    }

    fn strand(&self) {
        if self.stranded_since.get().is_none() {
            self.stranded_since.set(Some(self.world.tasks.now()));
            let peers = self.peers.borrow();
            let awaited = peers.iter().filter(|peer| peer.trusted.get() && !is_source(peer));
            let awaited: Vec<_> = awaited.map(|peer| &*peer.store).collect();
            self.world
                .log(format!("no current replica is left; waiting for {}", awaited.join(" or ")));
        }
    }

    /// Starts to copy to the members that have returned, and lets those go that have been replaced.
    fn admit(self: &Rc<Self>) {
        for contact in self.contacts(|peer| peer.standing.get() == Standing::Returned) {
            contact.peer.standing.set(Standing::Copying);
            self.world.log(format!("store {} is here; copying what it lacks", contact.peer.store));
            self.world.tasks.spawn(self.clone().resynchronize(contact));
        }
        let relieved = self.peers.borrow().iter().find(|peer| self.is_relieved(peer)).cloned();
        relieved.inspect(|peer| self.dismiss(peer));
    }

    /// Whether the member that replaces it is current.
    fn is_relieved(&self, peer: &Peer) -> bool {
        let relieves = |other: &Rc<Peer>| other.replaces.borrow().as_ref() == Some(&peer.store);
        self.peers
            .borrow()
            .iter()
            .any(|other| relieves(other) && other.standing.get() == Standing::Current)
    }

    /// The record that fits the members as they stand, with the last one's epoch.
    fn wanted_record(&self) -> Record {
        let member = |peer: &Rc<Peer>| Member {
            store: peer.store.clone(),
            stripes: peer.stripes,
            current: is_in_step(peer),
            replaces: peer.replaces.borrow().clone(),
        };
        let members = self.peers.borrow().iter().map(member).collect();
        Record { members, cache: self.cache.get(), ..self.record.borrow().clone() }
    }

    /// Brings the stores to one state, and records which of them have it.
    async fn settle(&self) -> Result<(), End> {
        // Behind this, every request that was under way has had its answer, and has been noted.
        all(self.contacts(|_| true).iter().map(|one| one.link.order(Request::Ping))).await?;
        if !self.covers(|peer| peer.standing.get() == Standing::Current) {
            self.recover().await?;
        }
        // No member loses its trust until the others have shown that they are alive.
        let (members, stamp) = (self.contacts(is_in_step), self.next_epoch());
        all(members.iter().map(|one| one.link.order(Request::Flush(stamp)))).await?;
        self.note_losses();
        let unchanged = self.contacts(is_in_step).len() == members.len()
            && members.iter().all(|one| one.link.end().is_none() && is_in_step(&one.peer));
        if !unchanged || !self.covers(|peer| peer.standing.get() == Standing::Current) {
            return Err(End::Broken("the members have changed".into()));
        }
        let mut record = self.wanted_record();
        if self.proposed.get() || record != *self.record.borrow() {
            record.epoch = self.next_epoch();
            self.proposed.set(true);
            self.peers
                .borrow()
                .iter()
                .filter(|peer| !is_in_step(peer))
                .for_each(|peer| peer.trusted.set(false));
            all(members.iter().map(|one| one.link.order(Request::Record(record.clone())))).await?;
            self.record.replace(record);
            self.proposed.set(false);
        }
        self.flushed.set(stamp);
        self.unflushed.replace_with(|&mut Unflushed { written, in_flush, .. }| Unflushed {
            written,
            durable: written,
            in_flush,
            ..Unflushed::default()
        });
        self.flushes.raise();
        let mut outcome = Ok(());
        for Contact { peer, link } in &members {
            peer.trusted.set(true);
            if let Some(end) = link.end() {
                outcome = Err(end);
            } else if peer.standing.replace(Standing::Current) == Standing::Copied {
                let copied = crate::show_size(peer.copied.get());
                self.world.log(format!("store {} is current, after copying {copied}", peer.store));
            }
        }
        outcome
    }

    /// Restores a stripe that has no current member, from trusted ones that have returned.
    async fn recover(&self) -> Result<(), End> {
        // These have taken writes that the others may never have seen. They start again.
        for one in self
            .contacts(|peer| matches!(peer.standing.get(), Standing::Copying | Standing::Copied))
        {
            one.link.hang_up("the store that it was copied from has gone");
        }
        let mut members = self.contacts(is_source);
        for one in members.iter().filter(|one| one.peer.standing.get() == Standing::Returned) {
            if one.peer.stamp.get() < self.flushed.get() || !self.has_unflushed(one).await? {
                self.distrust(&one.peer, "it has lost writes that it had acknowledged");
                return Err(End::Broken("a member has lost writes".into()));
            }
        }
        let held = members.iter().fold(0, |held, one| held | one.peer.stripes);
        if held != self.shape.all_stripes() {
            return Err(End::Broken("the members have changed".into()));
        }
        members.sort_by_key(|one| Reverse((one.peer.standing.get(), one.peer.stamp.get())));
        self.reconcile(&members).await?;
        if let Some(end) = members.iter().find_map(|one| one.link.end()) {
            return Err(end);
        }
        members.iter().for_each(|one| one.peer.standing.set(Standing::Current));
        Ok(())
    }

    /// Gives up a member's replica as a source. With the last of a stripe, the server stops: its clients
    /// must not go on as if their writes were there.
    pub(super) fn distrust(&self, peer: &Peer, why: &str) {
        if peer.trusted.replace(false) {
            self.world.log(format!("store {} is stale: {why}", peer.store));
            if !self.covers(|peer| peer.trusted.get()) {
                self.stop(format!("store {} was the last current replica, and {why}", peer.store));
            }
        }
    }

    /// Whether a member still has the writes that were not yet flushed. A loss of power may take them.
    async fn has_unflushed(&self, member: &Contact) -> Result<bool, End> {
        let mut expected = BTreeMap::<u32, BTreeMap<u32, Sum>>::new();
        {
            let unflushed = self.unflushed.borrow();
            for (&block, &sum) in unflushed.flushing.iter().chain(&unflushed.fresh) {
                expected.entry(Span::of_block(block).unit).or_default().insert(block, sum);
            }
        }
        expected.retain(|&unit, _| member.peer.holds(self.shape.stripe_of(unit)));
        let check = async |(unit, blocks): (u32, BTreeMap<u32, Sum>)| {
            let found = member
                .link
                .sums(Request::Sums(self.locate(member, Span::whole(unit))), UNIT)
                .await?;
            let doubtful = &self.unflushed.borrow().doubtful;
            Ok::<_, End>(blocks.into_iter().all(|(block, sum)| {
                let found = found[block as usize % UNIT];
                found == sum || doubtful.contains(&(block, found))
            }))
        };
        let mut intact = true;
        in_parallel(64, expected.into_iter().map(check), |unit| intact &= unit).await?;
        Ok(intact)
    }
}

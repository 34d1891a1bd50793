//! The progress thread's care of the outbound links: promotion, demotion, and peers that stop reading.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::Endpoint;
use crate::clock;
use crate::link::outbound::Outbound;
use crate::link::peer::Peer;
use crate::shared::inbox::{self, DEDICATED_BYTES};

/// A dedicated ring that carries nothing for this long is given up, and a peer that reads nothing for
/// this long no longer holds up datagrams.
const PERIOD: Duration = Duration::from_millis(500);
/// Dedicated rings leave a quarter of the file system free for lanes and records, or this much.
const HEADROOM: u64 = 64 << 20;

impl Endpoint {
    /// Asks for a dedicated ring, if the link has become busy.
    #[inline]
    pub(crate) fn note_heat(&self, outbound: &Outbound) {
        if outbound.wants_dedicated {
            self.upkeep_by(1);
        }
    }

    /// Makes sure that the links are looked after for as long as one has a backlog.
    pub(crate) fn watch_backlog(&self) {
        if self.upkeep_due.load(Ordering::Relaxed) == 0 {
            self.upkeep_by(1);
        }
    }

    #[cold]
    fn upkeep_by(&self, time: u64) {
        if self.upkeep_due.swap(time, Ordering::SeqCst) != time {
            self.bell.ring();
        }
    }

    /// Does what is due, and returns when to come back. `aged` is when the links' ages were last taken.
    pub(super) fn upkeep(&self, now: Duration, aged: &mut Duration) -> Option<Duration> {
        match self.upkeep_due.load(Ordering::SeqCst) {
            0 => return None,
            due if due > clock::nanos(now) => return Some(Duration::from_nanos(due)),
            _ => self.upkeep_due.store(0, Ordering::SeqCst),
        }
        let ageing = now >= *aged + PERIOD;
        if ageing {
            *aged = now;
        }
        let mut again = false;
        for peer in self.peers.all() {
            if ageing {
                self.age(&peer);
            }
            let wanted = std::mem::take(&mut peer.outbound.lock().wants_dedicated);
            if wanted && !peer.outbound.lock().has_dedicated() {
                self.promote(&peer);
            }
            let outbound = peer.outbound.lock();
            again |= outbound.has_dedicated() || outbound.has_backlog();
        }
        let next = again.then_some(*aged + PERIOD)?;
        let _ = self.upkeep_due.compare_exchange(
            0,
            clock::nanos(next),
            Ordering::SeqCst,
            Ordering::SeqCst,
        );
        Some(next)
    }

    fn age(&self, peer: &Peer) {
        let mut outbound = peer.outbound.lock();
        let (written, read) = outbound.progress();
        let (written_before, read_before) = std::mem::replace(&mut outbound.seen, (written, read));
        outbound.deaf = read == read_before && read < written_before;
        if outbound.has_dedicated()
            && read == written
            && written == written_before
            && !outbound.has_backlog()
        {
            outbound.demote(peer);
            peer.notify();
        }
    }

    fn promote(&self, peer: &Peer) {
        let head = &peer.inbox.head;
        // A file system without a limit reports no size.
        let roomy = |(free, all): (u64, u64)| {
            all == 0 || free >= HEADROOM.min(all / 4) + DEDICATED_BYTES as u64
        };
        let slot = self
            .fabric
            .space()
            .is_ok_and(roomy)
            .then(|| inbox::claim(&head.dedicated_owners, self.id));
        let Some(slot) = slot.flatten() else {
            return peer.outbound.lock().stay_on_lane(clock::now() + PERIOD);
        };
        let ring = &peer.inbox.dedicated[slot].0;
        if self.fabric.reserve(peer.id, &peer.inbox, ring).is_err() {
            return head.dedicated_owners[slot].store(0, Ordering::Release);
        }
        // Takes the page faults here, away from the data path.
        ring.iter().step_by(4096 / 8).for_each(|word| word.store(0, Ordering::Relaxed));
        peer.outbound
            .lock()
            .set_dedicated(slot, inbox::dedicated_ring(&peer.inbox, slot).producer());
    }
}

//! The progress thread's care of the outbound links: promotion, demotion, moving to the daemon, and
//! peers that stop reading.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_link::calls::Request;
use cordage_link::inbox::{self, DEDICATED_BYTES};
use cordage_link::{Door, clock};
use cordage_ring::gate;

use super::Endpoint;
use super::peer::{Peer, Sending};

/// A dedicated ring that carries nothing for this long is given up, and a peer that reads nothing for
/// this long no longer holds up datagrams.
pub(super) const PERIOD: Duration = Duration::from_millis(500);
/// How often a link that is closing is looked at.
const CLOSING_PERIOD: Duration = Duration::from_millis(2);
/// Dedicated rings leave a quarter of the file system free for lanes and records, or this much.
const HEADROOM: u64 = 64 << 20;

/// What a busy link moves to.
enum Promotion {
    Ring(usize),
    Gate(gate::Sender),
}

impl Endpoint {
    /// Makes sure that the links are looked after for as long as one has a backlog.
    pub(crate) fn watch_backlog(&self) {
        if self.upkeep_due.load(Ordering::Relaxed) == 0 {
            self.request_upkeep();
        }
    }

    #[cold]
    pub(super) fn request_upkeep(&self) {
        if self.upkeep_due.swap(1, Ordering::SeqCst) != 1 {
            self.door.ring();
        }
    }

    /// When [`Endpoint::upkeep`] next has something to do.
    pub(super) fn next_upkeep(&self) -> Option<Duration> {
        Some(self.upkeep_due.load(Ordering::SeqCst))
            .filter(|due| *due != 0)
            .map(Duration::from_nanos)
    }

    /// Does what is due. `aged` is when the links' ages were last taken.
    pub(super) fn upkeep(&self, now: Duration, aged: &mut Duration) {
        if self.next_upkeep().is_none_or(|due| due > now) {
            return;
        }
        self.upkeep_due.store(0, Ordering::SeqCst);
        let elapsed = now.saturating_sub(*aged);
        let ageing = elapsed >= PERIOD;
        if ageing {
            *aged = now;
        }
        let mut next = None;
        for peer in self.peers.all() {
            if ageing {
                self.age(&peer, now, elapsed);
            }
            self.promote(&peer);
            let unwatched = !self.watch_correspondent(&peer, now);
            let mut sending = peer.sending.lock();
            if sending.closing && !self.move_to_daemon(&peer, &mut sending) {
                next = Some(now + CLOSING_PERIOD);
            } else if unwatched || sending.link.has_dedicated() || sending.has_backlog() {
                next = next.or(Some(*aged + PERIOD));
            }
        }
        if let Some(next) = next.map(clock::nanos) {
            let sooner = |due| (due == 0 || next < due).then_some(next);
            let _ = self.upkeep_due.fetch_update(Ordering::SeqCst, Ordering::SeqCst, sooner);
        }
    }

    fn age(&self, peer: &Peer, now: Duration, elapsed: Duration) {
        let mut sending = peer.sending.lock();
        // It has nothing to give up, and looking would touch the peer's mailbox.
        if sending.link.mail().is_some() {
            return;
        }
        let (written, read) = sending.link.progress();
        let (written_before, read_before) = std::mem::replace(&mut sending.seen, (written, read));
        sending.deaf = read == read_before && read < written_before;
        sending.rate =
            (written.saturating_sub(written_before) as f64 / elapsed.as_secs_f64()) as u64;
        if read == written && written == written_before && !sending.has_backlog() {
            sending.link.demote();
        } else if self.is_outbid(&sending) && sending.link.demote() {
            // Long enough for the bidder to come back for the ring.
            sending.stay_on_lane(now + 4 * PERIOD);
        }
    }

    /// Whether a much busier link is waiting for this one's ring.
    fn is_outbid(&self, sending: &Sending) -> bool {
        let has_ring = sending.link.has_dedicated() && !self.is_mediated(sending);
        let door = sending.link.door().filter(|_| has_ring);
        door.is_some_and(|door| door.inbox.head.pool.gives_way(sending.rate))
    }

    /// Leaves the peer's inbox for the outbox, once that cannot reorder anything.
    fn move_to_daemon(&self, peer: &Peer, sending: &mut Sending) -> bool {
        let (written, read) = sending.link.progress();
        sending.closing =
            !(written == read && sending.link.demote() && self.claim_lane(peer, sending).is_ok());
        if !sending.closing {
            self.backlog.add(peer.slot);
            self.door.ring();
        }
        !sending.closing
    }

    fn promote(&self, peer: &Peer) {
        let sending = peer.sending.lock();
        let wanted = sending.wants_dedicated && !sending.link.has_dedicated() && !sending.closing;
        let Some(door) = sending.link.door().filter(|_| wanted).cloned() else { return };
        let (mediated, rate) = (self.is_mediated(&sending), sending.rate);
        drop(sending);
        let promotion = if mediated {
            self.ask_daemon(peer, &door)
        } else {
            self.claim_ring(peer, &door, rate)
        };
        let mut sending = peer.sending.lock();
        sending.stay_on_lane(clock::now() + PERIOD);
        match promotion {
            Some(Promotion::Ring(slot)) => sending.link.set_dedicated(slot),
            Some(Promotion::Gate(sender)) => sending.link.set_gate(sender),
            None => {}
        }
    }

    fn claim_ring(&self, peer: &Peer, door: &Arc<Door>, rate: u64) -> Option<Promotion> {
        let (free, all) = self.fabric.space().ok()?;
        if all != 0 && free < HEADROOM.min(all / 4) + DEDICATED_BYTES as u64 {
            return None;
        }
        let owners = &door.inbox.head.dedicated_owners;
        let Some(slot) = door.inbox.claim_dedicated(self.id) else {
            door.inbox.head.pool.bid(rate);
            return None;
        };
        if self.fabric.reserve(peer.id, &door.inbox, &door.inbox.dedicated[slot].0).is_err() {
            owners[slot].store(0, Ordering::Release);
            return None;
        }
        door.inbox.dedicated[slot].touch();
        Some(Promotion::Ring(slot))
    }

    fn ask_daemon(&self, peer: &Peer, outbox: &Door) -> Option<Promotion> {
        let (daemon, owners) = (self.fabric.daemon()?, &outbox.inbox.head.dedicated_owners);
        let slot = inbox::claim(owners, peer.id)?;
        let fds = daemon.call(&Request::Promote(peer.id)).ok().map(|(_, fds)| fds);
        if fds.as_ref().is_some_and(Vec::is_empty) {
            outbox.inbox.dedicated[slot].touch();
            return Some(Promotion::Ring(slot));
        }
        owners[slot].store(0, Ordering::Release);
        let [program, staging] = daemon.descriptors(fds?).ok()?;
        gate::Sender::new(program, staging.as_fd()).ok().map(Promotion::Gate)
    }
}

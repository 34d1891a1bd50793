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
const PERIOD: Duration = Duration::from_millis(500);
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
        let mut next = None;
        for peer in self.peers.all() {
            if ageing {
                self.age(&peer);
            }
            self.promote(&peer);
            let mut sending = peer.sending.lock();
            if sending.closing && !self.move_to_daemon(&peer, &mut sending) {
                next = Some(now + CLOSING_PERIOD);
            } else if sending.link.has_dedicated() || sending.has_backlog() {
                next = next.or(Some(*aged + PERIOD));
            }
        }
        let _ = self.upkeep_due.compare_exchange(
            0,
            clock::nanos(next?),
            Ordering::SeqCst,
            Ordering::SeqCst,
        );
        next
    }

    fn age(&self, peer: &Peer) {
        let mut sending = peer.sending.lock();
        let (written, read) = sending.link.progress();
        let (written_before, read_before) = std::mem::replace(&mut sending.seen, (written, read));
        sending.deaf = read == read_before && read < written_before;
        if read == written && written == written_before && !sending.has_backlog() {
            sending.link.demote();
        }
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
        let mediated = self.is_mediated(&sending);
        drop(sending);
        let promotion =
            if mediated { self.ask_daemon(peer, &door) } else { self.claim_ring(peer, &door) };
        let mut sending = peer.sending.lock();
        sending.stay_on_lane(clock::now() + PERIOD);
        match promotion {
            Some(Promotion::Ring(slot)) => sending.link.set_dedicated(slot),
            Some(Promotion::Gate(sender)) => sending.link.set_gate(sender),
            None => {}
        }
    }

    fn claim_ring(&self, peer: &Peer, door: &Arc<Door>) -> Option<Promotion> {
        let (free, all) = self.fabric.space().ok()?;
        if all != 0 && free < HEADROOM.min(all / 4) + DEDICATED_BYTES as u64 {
            return None;
        }
        let owners = &door.inbox.head.dedicated_owners;
        let slot = inbox::claim(owners, self.id)?;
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

//! Sharing an outbound link between queue pairs, in turn, when it is short of room.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::Endpoint;
use crate::clock;
use crate::engine::{Pair, Turn};
use crate::link::outbound::Outbound;
use crate::link::peer::Peer;

/// The turns that one call gives on one link, before it returns to its caller.
const TURNS: u32 = 16;
/// How long a closing endpoint waits for room for the acknowledgements that it owes.
const LINGER: Duration = Duration::from_secs(1);

impl Endpoint {
    /// Puts a queue pair in line for a link: at the front if it has lost its turn for want of room.
    /// The call that led here ends with [`Endpoint::send_backlog`].
    pub(crate) fn enqueue(&self, peer: &Peer, outbound: &mut Outbound, pair: &Pair, front: bool) {
        if pair.queued_on.swap(peer.id.get(), Ordering::Relaxed) != peer.id.get() {
            match front {
                true => outbound.waiting.push_front(pair.number()),
                false => outbound.waiting.push_back(pair.number()),
            }
            self.backlog.add(peer.slot);
        }
    }

    /// Sends a record now, or whenever there is room.
    pub(crate) fn send_eventually(&self, peer: &Peer, tag: u8, bytes: &[u8]) {
        let mut outbound = peer.outbound.lock();
        outbound.push_or_keep(peer, tag, bytes);
        if outbound.has_kept() {
            self.backlog.add(peer.slot);
            self.wake_if_napping();
        }
        self.note_heat(&outbound);
        drop(outbound);
        peer.notify();
    }

    /// Sends what is waiting, as far as there is room, and arranges to be woken for the rest.
    /// Returns whether anything went.
    #[inline]
    pub(crate) fn send_backlog(&self) -> bool {
        !self.backlog.is_empty() && self.serve_links()
    }

    #[inline(never)]
    fn serve_links(&self) -> bool {
        let mut moved = false;
        self.backlog
            .take(|slot| moved |= self.peers.at(slot).is_some_and(|peer| self.serve_link(&peer)));
        moved
    }

    fn serve_link(&self, peer: &Peer) -> bool {
        let (mut moved, mut full, mut asked) = (false, false, false);
        for _ in 0..TURNS {
            let mut outbound = peer.outbound.lock();
            if full {
                if asked {
                    self.backlog.add(peer.slot);
                    return moved;
                }
                outbound.await_room();
            }
            asked = full;
            if outbound.has_kept() {
                full = !outbound.flush_kept(peer);
                drop(outbound);
                peer.notify();
                continue;
            }
            let Some(number) = outbound.waiting.pop_front() else { return moved };
            drop(outbound);
            let sent;
            (sent, full) = self.serve(peer, number);
            // The peer may have answered the request for room before this turn used the room up.
            asked &= !sent;
            moved |= sent;
        }
        self.backlog.add(peer.slot);
        self.wake_if_napping();
        moved
    }

    /// Gives a queue pair its turn. Returns whether it sent anything, and whether it ran out of room.
    pub(super) fn serve(&self, peer: &Peer, number: u32) -> (bool, bool) {
        let Some(pair) = self.pair(number) else { return (false, false) };
        let _ =
            pair.queued_on.compare_exchange(peer.id.get(), 0, Ordering::Relaxed, Ordering::Relaxed);
        let turn = Turn::in_line(self, &pair);
        pair.machine.resume(&turn, pair.requests_first.fetch_not(Ordering::Relaxed));
        turn.outcome()
    }

    /// Waits a little for the records that are still kept to go out.
    pub(super) fn linger(&self) {
        let deadline = clock::now() + LINGER;
        for peer in self.peers.all() {
            while peer.outbound.lock().has_kept() && !peer.has_stopped() && clock::now() < deadline
            {
                self.serve_link(&peer);
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

//! Getting pushed frames on their way, and sharing a link between queue pairs when it is short of room.

use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_link::clock;
use cordage_link::record::tag;

use super::peer::{Peer, Sending};
use super::{Endpoint, Task, lookout};
use crate::engine::{Pair, Turn};

/// The turns that one call gives on one link, before it returns to its caller.
const TURNS: u32 = 16;
/// How long a closing endpoint waits for room for the acknowledgements that it owes.
const LINGER: Duration = Duration::from_secs(1);
/// This many frames with no poll between them go through a gate at once. Later ones go in batches.
const BURST: u32 = 2;
const BATCH: u32 = 32;
/// On rings, the frames after this many with no poll between them share a fence.
const STREAM: u32 = 4;
/// In a batch, each this many bytes count as one more frame.
const BYTES_AS_FRAME: usize = 3072;

impl Endpoint {
    /// Puts a queue pair in line for a link: at the front if it has lost its turn for want of room.
    /// The call that led here ends with [`Endpoint::send_backlog`].
    pub(crate) fn enqueue(&self, peer: &Peer, sending: &mut Sending, pair: &Pair, front: bool) {
        if pair.queued_on.swap(peer.id.get(), Ordering::Relaxed) != peer.id.get() {
            match front {
                true => sending.waiting.push_front(pair.number()),
                false => sending.waiting.push_back(pair.number()),
            }
            self.backlog.add(peer.slot);
        }
    }

    /// Follows an attempt to push a frame of `len` bytes. With `more`, the caller has another to come,
    /// and will [flush](Endpoint::flush_batches) after the last.
    #[inline(always)]
    pub(crate) fn dispatch(&self, peer: &Peer, sending: &mut Sending, len: usize, more: bool) {
        if sending.link.is_gated() {
            return self.dispatch_gated(peer, sending, len, more);
        }
        if !sending.link.has_dedicated() {
            sending.link.notify();
            if sending.warm(len) {
                self.request_upkeep();
            }
            return;
        }
        self.wake_reader(peer, sending);
    }

    #[inline(always)]
    pub(crate) fn note_spoken(&self) {
        self.spoken.store(self.spoken.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
    }

    /// Wakes the peer, if need be, for a frame in a dedicated ring.
    #[inline(always)]
    fn wake_reader(&self, peer: &Peer, sending: &mut Sending) {
        let Some(door) = sending.link.door() else { return };
        let unpolled = self.unpolled.load(Ordering::Relaxed);
        if sending.batched == 0 && (unpolled < STREAM || !self.door.is_attended()) {
            self.unpolled.store(unpolled.saturating_add(1), Ordering::Relaxed);
            return door.notify();
        }
        // A fence after each frame of a stream would wait for each line in turn. The one that counts
        // comes with the next poll, or when the lease lapses.
        door.hint();
        if sending.batched == 0 {
            sending.batched = 1;
            self.batching.add(peer.slot);
            self.door.notify();
        }
    }

    /// A call of the gate costs as much as a dozen small frames, so a stream of them shares one. What
    /// is left over goes with the next poll, or when the lease lapses.
    #[inline(never)]
    fn dispatch_gated(&self, peer: &Peer, sending: &mut Sending, len: usize, more: bool) {
        sending.burst = sending.burst.saturating_add(1);
        sending.batched += 1 + (len / BYTES_AS_FRAME) as u32;
        let streaming = sending.burst > BURST && self.door.is_attended();
        let waits = (more || streaming) && sending.batched < BATCH;
        if !waits {
            self.end_batch(peer, sending);
        }
        if sending.burst == 1 {
            self.batching.add(peer.slot);
        }
        if waits && !more {
            self.door.notify();
        }
    }

    fn end_batch(&self, peer: &Peer, sending: &mut Sending) {
        sending.batched = 0;
        sending.link.notify();
        if sending.has_backlog() {
            self.backlog.add(peer.slot);
        }
    }

    /// Sends the frames that are waiting for their batch to fill.
    #[inline(always)]
    pub(crate) fn flush_batches(&self) {
        self.unpolled.store(0, Ordering::Relaxed);
        if !self.batching.is_empty() {
            self.send_batches();
        }
    }

    #[inline(never)]
    fn send_batches(&self) {
        self.batching.take(|slot| {
            let Some(peer) = self.peers.at(slot) else { return };
            let mut sending = peer.sending.lock();
            sending.burst = 0;
            if sending.batched > 0 {
                self.end_batch(&peer, &mut sending);
            }
        });
    }

    /// Sends a record now, or whenever there is room.
    pub(crate) fn send_eventually(&self, peer: &Peer, tag: u8, bytes: &[u8]) {
        let mut sending = peer.sending.lock();
        sending.push_or_keep(tag, bytes);
        self.follow_record(peer, &mut sending);
    }

    /// The same for a datagram, which wakes the peer unless a thread of its own is looking out for one.
    pub(crate) fn post_datagram(&self, peer: &Peer, bytes: &[u8]) {
        let mut sending = peer.sending.lock();
        let is_plain = !(sending.closing || self.is_mediated(&sending));
        sending.push_or_keep(tag::MANAGEMENT, bytes);
        if is_plain
            && !sending.has_backlog()
            && sending.link.door().is_some_and(|it| lookout::is_posted(it))
        {
            return;
        }
        self.follow_record(peer, &mut sending);
        drop(sending);
        // An application that has been polling waits for connection events without arming anything.
        // The relay does the same for what it delivers.
        if self.is_direct() {
            self.nudge(peer);
        }
    }

    fn follow_record(&self, peer: &Peer, sending: &mut Sending) {
        sending.link.notify();
        if sending.has_backlog() {
            self.backlog.add(peer.slot);
            self.door.notify();
        }
    }

    /// Sends what is waiting, as far as there is room, and arranges to be woken for the rest.
    /// Returns whether anything went.
    #[inline(always)]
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
            let mut sending = peer.sending.lock();
            if sending.closing {
                return moved;
            }
            if sending.link.is_gated() {
                sending.batched = 0;
                sending.link.notify();
                if let Some(time) = sending.link.retry_at() {
                    self.backlog.add(peer.slot);
                    self.tick_by(Task::Backlog, time);
                    return moved;
                }
            } else if full && sending.link.mail().is_some() {
                drop(sending);
                self.outgrow_mailbox(peer);
                full = false;
                continue;
            } else if full {
                if asked {
                    self.backlog.add(peer.slot);
                    return moved;
                }
                sending.link.await_room();
            }
            asked = full;
            if sending.link.has_kept() {
                full = !sending.link.flush_kept();
                sending.link.notify();
                continue;
            }
            let Some(number) = sending.waiting.pop_front() else { return moved };
            drop(sending);
            let sent;
            (sent, full) = self.serve(peer, number);
            // The peer may have answered the request for room before this turn used the room up.
            asked &= !sent;
            moved |= sent;
        }
        self.backlog.add(peer.slot);
        self.door.notify();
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

    /// Waits a little for the records that are still kept or staged to go out.
    pub(super) fn linger(&self) {
        self.flush_batches();
        let deadline = clock::now() + LINGER;
        for peer in self.peers.all() {
            while peer.sending.lock().has_backlog()
                && !peer.has_stopped()
                && clock::now() < deadline
            {
                self.serve_link(&peer);
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

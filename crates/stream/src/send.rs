//! Writing to a channel.

use std::cell::RefCell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use cordage_link::stores::{BULK, Stores};
use cordage_ring::{Bytes, Space};
use rustix::thread::futex::{self, Flags};

use crate::layout::{DISTANT, LARGE, SMALL};
use crate::{Channel, Patience, Reclaimed, Source, Turn, Wire, now};

/// A write up to this size is its own doorbell: if the reader sleeps, all of it goes by TCP.
const WHOLE: usize = 4096;
/// The reader may start on a long write after this much.
const CHUNK: u64 = 32 << 10;
/// One turn at the lock moves at most this much, so that signals and other writers get theirs.
const TURN: usize = 1 << 20;
/// How long a full ring is waited on while the reader does not move. The socket has far more room.
const BLOCKING_WAIT: Duration = Duration::from_millis(5);
const NONBLOCKING_WAIT: Duration = Duration::from_millis(2);

thread_local! {
    static STORES: RefCell<Stores> = RefCell::default();
}

/// How a turn at writing ended. The source says how far it got.
#[derive(Debug)]
pub enum Sent<'a> {
    /// The next turn, if anything is left, may use the ring again.
    Ring,
    /// The next bytes are to be written to the socket, while this is held.
    Socket(Detour<'a>),
    /// As `Socket`, but a signal is waiting, so the call must not block.
    Interrupted(Detour<'a>),
    /// The socket is full, and the ring's bytes must go first. Try again when it is writable.
    Full,
}

/// Keeps other writers out of the ring, since bytes of TCP's may come at any moment.
#[derive(Debug)]
pub struct Detour<'a>(&'a Channel);

impl Drop for Detour<'_> {
    fn drop(&mut self) {
        self.0.outbound().writer.detours.fetch_sub(1, SeqCst);
    }
}

/// Why the ring takes no more.
enum Stop {
    Declined,
    Signalled,
}

impl Channel {
    /// Takes a turn at writing `source`.
    #[inline]
    pub fn send(&self, wire: &mut impl Wire, source: &mut impl Source) -> Sent<'_> {
        let held = self.outbound().writing.lock();
        let stop = match held.as_ref().map(|_| self.fill(wire, source)) {
            Some(Ok(())) => return Sent::Ring,
            Some(Err(stop)) => stop,
            None => Stop::Declined,
        };
        if held.is_some() && !self.recall_locked(wire) {
            return Sent::Full;
        }
        match stop {
            Stop::Declined => Sent::Socket(self.detour()),
            Stop::Signalled => Sent::Interrupted(self.detour()),
        }
    }

    /// Sends what is unread by TCP, so that the socket can be used directly while the result is held.
    /// `None` if it is too full for that.
    pub fn recall(&self, wire: &mut impl Wire) -> Option<Detour<'_>> {
        let held = self.outbound().writing.lock();
        (held.is_none() || self.recall_locked(wire)).then(|| self.detour())
    }

    /// As [`Channel::recall`], for bytes that the reader has asked for or has `neglected`. It leaves
    /// them to a writer that is at work.
    pub fn deliver(&self, wire: &mut impl Wire, neglected: bool) {
        if let Some(_held) = self.outbound().writing.try_lock() {
            if neglected {
                self.withdraw();
            }
            self.recall_locked(wire);
        }
    }

    /// Gives back the memory of a ring that has grown. False if it is in use.
    pub fn shrink(&self, wire: &mut impl Wire) -> bool {
        let (held, cursors) = (self.outbound().writing.try_lock(), self.outgoing());
        let idle = held.is_some() && cursors.pending() == 0;
        if idle && cursors.size() > SMALL {
            let ring = self.layout.ring(self.end, cursors.size());
            cursors.set_size(SMALL);
            self.layout.discard(ring);
            wire.forward();
        }
        idle
    }

    /// Has the socket's room measured again before the ring is next used.
    pub fn forget_room(&self) {
        self.outbound().writer.room.store(0, Relaxed);
    }

    fn detour(&self) -> Detour<'_> {
        self.outbound().writer.detours.fetch_add(1, SeqCst);
        self.forget_room();
        Detour(self)
    }

    fn withdraw(&self) {
        let terms = &self.outbound().terms;
        terms.neglected.store(1, Relaxed);
        terms.invited.store(0, SeqCst);
    }

    #[inline]
    fn fill(&self, wire: &mut impl Wire, source: &mut impl Source) -> Result<(), Stop> {
        let (lane, cursors) = (self.outbound(), self.outgoing());
        if !self.may_send() || lane.writer.detours.load(SeqCst) != 0 {
            return Err(Stop::Declined);
        }
        if self.is_open_for(wire, source.left() as u64) {
            let missed = self.put(source, source.left());
            if missed || lane.terms.invited.load(SeqCst) == 0 {
                self.recall_locked(wire);
            }
            return Ok(());
        }
        if cursors.is_recalling() {
            return Err(Stop::Declined);
        }
        lane.writer.tail_seen.store(cursors.tail(), Relaxed);
        let rest = source.left().saturating_sub(TURN);
        let mut capacity = self.open(wire, source, if self.distant { DISTANT } else { 0 })?;
        while source.left() > rest {
            let pending = cursors.pending();
            let free = capacity.saturating_sub(pending);
            // A small write goes in whole, as it would into the socket.
            if free >= source.left().min(WHOLE).min(capacity as usize) as u64 {
                let len = free.min(CHUNK).min(source.left() as u64) as usize;
                let missed = self.put(source, len);
                wire.forward();
                if missed || lane.terms.invited.load(SeqCst) == 0 {
                    // The reader fell asleep or left meanwhile, and may have missed those.
                    if !self.recall_locked(wire) {
                        return Ok(());
                    }
                    return if source.left() == 0 { Ok(()) } else { Err(Stop::Declined) };
                }
            } else if capacity == cursors.size().max(SMALL) && self.can_grow(2 * capacity) {
                // Only an empty ring can grow.
                if !self.recall_locked(wire) || cursors.pending() != 0 {
                    return Err(Stop::Declined);
                }
                capacity = self.open(wire, source, 4 * capacity)?;
            } else {
                let reads = lane.reader.reads.load(SeqCst);
                if cursors.pending() == pending {
                    self.await_read(wire, reads)?;
                }
            }
        }
        Ok(())
    }

    /// Whether a small write can go in as the ring is, which is told without a look at the reader's line.
    #[inline]
    fn is_open_for(&self, wire: &mut impl Wire, len: u64) -> bool {
        let cursors = self.outgoing();
        let head = cursors.head();
        let held = head.wrapping_sub(self.outbound().writer.tail_seen.load(Relaxed));
        let fits = len <= WHOLE as u64 && held.saturating_add(2 * len) <= self.capacity();
        if !fits || self.distant || cursors.has_sleepers() {
            return false;
        }
        // The lines come while the kernel answers.
        self.layout.prefetch::<true>(self.end, cursors.size(), head, len);
        wire.sending().is_some_and(|it| it.established && it.written == cursors.anchor())
    }

    /// How much the ring may hold.
    #[inline]
    fn capacity(&self) -> u64 {
        self.outgoing().size().clamp(SMALL, LARGE).min(self.outbound().writer.room.load(Relaxed))
    }

    /// Copies `len` bytes in. True if a sleeper may never see them.
    #[inline]
    fn put(&self, source: &mut impl Source, len: usize) -> bool {
        let (cursors, head) = (self.outgoing(), self.outgoing().head());
        let spaces = self.layout.space(self.end, cursors.size(), head, len);
        let give =
            |streaming| spaces.into_iter().for_each(|it| source.give(it.streaming(streaming)));
        match len < BULK || self.distant {
            true => give(false),
            false => STORES.with_borrow_mut(|stores| stores.write(len, give)),
        }
        cursors.publish(head.wrapping_add(len as u64))
    }

    fn largest(&self) -> u64 {
        if self.distant { DISTANT } else { LARGE }
    }

    fn can_grow(&self, size: u64) -> bool {
        size <= self.largest()
            && self.outbound().terms.discarding.load(SeqCst) == 0
            && self.layout.populate(self.layout.ring(self.end, size)).is_ok()
    }

    /// Makes the ring the stream's continuation, and returns how much it may hold. An empty one grows
    /// to `least` and to suit the source. A sleeping reader is sent the source's first byte.
    #[inline]
    fn open(
        &self,
        wire: &mut impl Wire,
        source: &mut impl Source,
        least: u64,
    ) -> Result<u64, Stop> {
        let (lane, cursors) = (self.outbound(), self.outgoing());
        let empty = cursors.pending() == 0;
        let asleep = empty && cursors.has_sleepers();
        if asleep {
            if source.left() <= WHOLE {
                return Err(Stop::Declined);
            }
            wire.hold_signals();
        }
        let sending = wire.sending().filter(|sending| sending.established).ok_or(Stop::Declined)?;
        if sending.written != cursors.anchor() || lane.writer.room.load(Relaxed) == 0 {
            // Somebody has written to the socket behind unread bytes, if there are any.
            if cursors.pending() != 0 {
                return Err(Stop::Declined);
            }
            self.move_anchor(wire)?;
        }
        let wanted = least.max(2 * source.left() as u64).min(self.largest());
        if empty && wanted > cursors.size().max(SMALL) {
            let size = wanted.max(4096).next_power_of_two();
            if self.can_grow(size) {
                cursors.set_size(size);
            } else if least != 0 {
                return Err(Stop::Declined);
            }
        }
        if self.distant && cursors.size() != DISTANT {
            return Err(Stop::Declined);
        }
        if asleep && cursors.has_sleepers() {
            self.ring_bell(wire, source, self.capacity())?;
        }
        // Another thread may have had the room forgotten meanwhile.
        Some(self.capacity()).filter(|capacity| *capacity != 0).ok_or(Stop::Declined)
    }

    /// Lets the socket's backlog drain, and then puts the empty ring after all that it has sent.
    #[cold]
    fn move_anchor(&self, wire: &mut impl Wire) -> Result<(), Stop> {
        let lane = self.outbound();
        let mut pushed = false;
        loop {
            let reads = lane.reader.reads.load(SeqCst);
            let sending = wire.sending().ok_or(Stop::Declined)?;
            if !sending.backlog {
                let room = wire.room(sending.written).filter(|room| *room >= SMALL);
                lane.writer.room.store(room.ok_or(Stop::Declined)?, Relaxed);
                lane.cursors.set_anchor(sending.written);
                return Ok(());
            }
            match std::mem::replace(&mut pushed, true) {
                false => wire.push(),
                // A distant reader says nothing of what it reads from TCP.
                true if self.distant => return Err(Stop::Declined),
                true => self.await_read(wire, reads)?,
            }
        }
    }

    /// Sends one byte by TCP. The chunk after it is in the ring first, so one read gets both.
    #[cold]
    fn ring_bell(
        &self,
        wire: &mut impl Wire,
        source: &mut impl Source,
        capacity: u64,
    ) -> Result<(), Stop> {
        let (cursors, mut first) = (self.outgoing(), [0]);
        source.give(Space::from(&mut first[..]));
        let len = capacity.min(2 * CHUNK).min(source.left() as u64) as usize;
        let anchor = cursors.anchor();
        cursors.set_anchor(anchor.wrapping_add(1));
        self.put(source, len);
        if wire.send([Bytes::from(&first[..]), Bytes::from(&[][..])]) == 1 {
            return Ok(());
        }
        // The reader cannot have started on the chunk, since it has not had the byte before it.
        let unread = cursors.begin_recall();
        cursors.end_recall(unread, unread.len);
        cursors.set_anchor(anchor);
        source.rewind(len + 1);
        Err(Stop::Declined)
    }

    /// Waits until the count of reads is no longer `reads`.
    fn await_read(&self, wire: &mut impl Wire, reads: u32) -> Result<(), Stop> {
        let lane = self.outbound();
        let moved = || lane.reader.reads.load(SeqCst) != reads;
        if self.distant {
            // It may be the tenant's rate that holds the bytes back, and TCP is no way round that.
            wire.hold_signals();
            let heard = wire.await_reader(|| moved() || !self.may_send());
            return match wire.is_signalled() && wire.is_blocking() && !moved() {
                true => Err(Stop::Signalled),
                false => (heard && self.may_send()).then_some(()).ok_or(Stop::Declined),
            };
        }
        let start = now();
        if let Some(mut spin) = { Patience::NEW }.spin(Some(Duration::from_micros(50))) {
            while !moved() {
                match spin.turn() {
                    Turn::Look => {}
                    Turn::Pause => {
                        wire.hold_signals();
                        spin.give_way();
                    }
                    Turn::Over => break,
                }
            }
        }
        if !moved() {
            wire.hold_signals();
            let limit = if wire.is_blocking() { BLOCKING_WAIT } else { NONBLOCKING_WAIT };
            let left = (start + limit).saturating_sub(now()).try_into().unwrap_or_default();
            lane.terms.stalled.store(1, SeqCst);
            let _ = futex::wait(&lane.reader.reads, Flags::empty(), reads, Some(&left));
            lane.terms.stalled.store(0, SeqCst);
            if wire.is_signalled() {
                return Err(Stop::Signalled);
            }
        }
        if !moved() {
            self.withdraw();
        }
        if self.may_send() { Ok(()) } else { Err(Stop::Declined) }
    }

    /// False if bytes remain that must be sent before any others, and the socket is full.
    fn recall_locked(&self, wire: &mut impl Wire) -> bool {
        let cursors = self.outgoing();
        if cursors.pending() == 0 && !cursors.is_recalling() {
            return true;
        }
        wire.hold_signals();
        self.outbound().terms.wanted.store(0, SeqCst);
        let Some(sending) = wire.sending() else { return true };
        if cursors.is_recalling() {
            // A writer died in the middle of this, and the kernel knows how far it got.
            let unread = cursors.begin_recall();
            cursors.end_recall(unread, sending.written.wrapping_sub(unread.anchor).min(unread.len));
        }
        if sending.written != cursors.anchor() {
            // Later bytes are in the socket already, so these can only be read from the ring.
            return true;
        }
        match wire.reclaim() {
            Reclaimed::Yes => {}
            Reclaimed::Later => return false,
            Reclaimed::Lost => wire.abort(),
        }
        // What is queued takes some of the room, so that is measured again.
        self.forget_room();
        let unread = cursors.begin_recall();
        let pieces = self.layout.bytes(self.end, unread, unread.len.min(LARGE) as usize);
        let sent = if unread.len == 0 { 0 } else { wire.send(pieces) as u64 };
        cursors.end_recall(unread, sent);
        wire.release(sent);
        sent == unread.len || wire.sending().is_none()
    }
}

//! One end's handle on a channel.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Duration;

use cordage_ring::Segment;
use rustix::thread::futex::{self, Flags};

use crate::cursors::Cursors;
use crate::layout::{Lane, Layout};
use crate::{Home, Reason, now};

/// One end of a channel. It has no state of its own, so any number of processes may hold that end.
#[derive(Debug)]
pub struct Channel {
    pub(crate) layout: Segment<Layout>,
    pub(crate) home: &'static Home,
    /// The index of the lane that it writes.
    pub(crate) end: usize,
    pub(crate) distant: bool,
}

/// How much of the stream had arrived, and by which way, when a reader was told of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// The bytes in all, up to the last that was put in the ring. A recall does not change it.
    pub stream: u64,
    /// Those of them that came by TCP.
    pub by_tcp: u64,
}

/// Written bytes that have not been read, for telling whether the reader is moving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outstanding {
    tail: u64,
    reads: u32,
}

impl Channel {
    #[inline]
    pub(crate) fn outbound(&self) -> &Lane {
        &self.layout.front.lanes[self.end & 1]
    }

    #[inline]
    pub(crate) fn inbound(&self) -> &Lane {
        &self.layout.front.lanes[!self.end & 1]
    }

    /// The cursors of the direction that this end reads.
    #[inline]
    pub fn incoming(&self) -> &Cursors {
        &self.inbound().cursors
    }

    /// The cursors of the direction that this end writes.
    #[inline]
    pub fn outgoing(&self) -> &Cursors {
        &self.outbound().cursors
    }

    /// The kernel's name for this end's socket.
    pub fn cookie(&self) -> u64 {
        self.layout.front.head.cookies[self.end & 1].load(Relaxed)
    }

    /// Whether both ends have joined, and neither has given the channel up.
    #[inline]
    pub fn is_usable(&self) -> bool {
        let head = &self.layout.front.head;
        head.paired.load(Acquire) != 0 && head.retired.load(Relaxed) == 0
    }

    /// Whether the other end is reached over the fabric, and so is played by a [`Mirror`](crate::Mirror).
    #[inline]
    pub fn is_distant(&self) -> bool {
        self.distant
    }

    /// Why it was given up, if it was.
    pub fn retired(&self) -> Option<Reason> {
        Reason::from_number(self.layout.front.head.retired.load(SeqCst))
    }

    /// Whether a write might use the ring.
    #[inline]
    pub fn may_send(&self) -> bool {
        self.outbound().terms.invited.load(Acquire) != 0 && self.is_usable()
    }

    /// Whether the socket had room at the last write, which went by the ring and so took none of it.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.may_send() && self.outbound().writer.room.load(Relaxed) != 0
    }

    /// Whether bytes are in the ring for this end, or could be put there.
    #[inline]
    pub fn may_receive(&self) -> bool {
        self.inbound().terms.invited.load(SeqCst) != 0 || self.is_readable()
    }

    /// Whether there is something to read that the socket does not show.
    #[inline]
    pub fn is_readable(&self) -> bool {
        self.incoming().pending() != 0
    }

    /// As [`Channel::is_readable`], for a waiter. The bytes are fetched beside the news of them, and
    /// not after it.
    #[inline]
    pub fn watch(&self) -> bool {
        let cursors = self.incoming();
        let pending = cursors.pending();
        self.layout.prefetch::<false>(!self.end & 1, cursors.size(), cursors.tail(), pending);
        pending != 0
    }

    /// `None` unless the ring has bytes to read.
    #[inline]
    pub fn mark(&self) -> Option<Mark> {
        self.watch().then(|| self.last_mark()).filter(|_| self.is_readable())
    }

    /// The mark of the bytes that were last in the ring.
    pub fn last_mark(&self) -> Mark {
        let cursors = self.incoming();
        loop {
            self.await_recall();
            let (tail, recalling) = (cursors.tail(), cursors.is_recalling());
            let (head, by_tcp) = (cursors.head(), cursors.anchor());
            let stream = by_tcp.wrapping_add(head).wrapping_sub(cursors.recalled());
            if (cursors.is_recalling(), cursors.tail()) == (recalling, tail) {
                return Mark { stream, by_tcp };
            }
        }
    }

    /// What this end has written and the other has not read.
    pub fn outstanding(&self) -> Option<Outstanding> {
        let lane = self.outbound();
        (lane.cursors.pending() != 0).then(|| Outstanding {
            tail: lane.cursors.tail(),
            reads: lane.reader.reads.load(Relaxed),
        })
    }

    /// Whether the reader has asked for the outstanding bytes by TCP.
    pub fn is_wanted(&self) -> bool {
        self.outbound().terms.wanted.load(SeqCst) != 0
    }

    /// Gives the channel up for good, in both directions. What is in it is still read or recalled.
    pub fn retire(&self, reason: Reason) {
        let head = &self.layout.front.head;
        if head.retired.compare_exchange(0, reason.number(), SeqCst, Relaxed).is_ok() {
            self.home.count(reason);
        }
        self.outbound().terms.invited.store(0, SeqCst);
        self.withdraw_invitation();
    }

    /// Asks the writer to send what is unread by TCP, if anything is.
    pub fn summon(&self) {
        if self.is_readable() && !self.distant {
            self.inbound().terms.wanted.store(1, SeqCst);
            self.home.summon();
        }
    }

    /// Has this end's bytes come by TCP until it next reads, those that are unread now included.
    pub fn turn_away(&self) {
        self.withdraw_invitation();
        self.summon();
    }

    /// A distant writer goes on until it hears of this, so it is the one to say when it has stopped.
    fn withdraw_invitation(&self) {
        if !self.distant {
            self.inbound().terms.invited.store(0, SeqCst);
            // The writer publishes, fences and looks at this, and the caller looks at the ring next.
            std::sync::atomic::fence(SeqCst);
        }
    }

    /// After [`Channel::turn_away`]: waits until the ring is empty, `deadline` passes, or the writer
    /// `has_ended`. True if it is empty.
    pub fn await_empty(&self, deadline: Duration, mut has_ended: impl FnMut() -> bool) -> bool {
        let mut pause = Duration::from_micros(20);
        while self.is_readable() && now() < deadline && !has_ended() {
            let _ = pause.try_into().map(|pause| rustix::thread::nanosleep(&pause));
            pause = (pause * 2).min(Duration::from_millis(5));
            self.summon();
        }
        !self.is_readable()
    }

    /// Waits out a recall, which is one system call unless its writer has stopped or died.
    pub(crate) fn await_recall(&self) {
        if self.incoming().is_recalling() {
            let deadline = now() + Duration::from_millis(200);
            while self.incoming().is_recalling() && now() < deadline {
                rustix::thread::sched_yield();
            }
        }
    }

    /// Notes a read, for a writer that waits for room.
    #[inline]
    pub(crate) fn note_read(&self) {
        let lane = self.inbound();
        lane.reader.reads.fetch_add(1, SeqCst);
        if lane.terms.stalled.load(SeqCst) != 0 {
            let _ = futex::wake(&lane.reader.reads, Flags::empty(), 1);
        }
    }

    /// Lets go of the channel, and removes it if nobody else holds it.
    pub fn close(self) {
        let (home, cookie) = (self.home, self.cookie());
        drop(self);
        home.tidy(cookie);
    }
}

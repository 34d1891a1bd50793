//! A channel whose other end is in another process's memory, behind a reliable connection.
//!
//! Each end keeps a whole channel of its own. Bytes are written from the sender's copy of a ring to the
//! same place in the receiver's, and [`Note`]s, which travel in order with them, keep the cursors in
//! step. The peer is not trusted: whatever it says is checked.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::Channel;
use crate::layout::{DISTANT, SMALL};

/// What one end says to the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// The start of everything. It is only ever sent to the port that the true peer has claimed, so
    /// whoever returns its token as the `echo` is that peer.
    Offer {
        /// Which of the recipient's connections it is about.
        connection: u64,
        /// The sender's secret, which also gives its ring's address.
        token: u64,
        /// The recipient's, or zero.
        echo: u64,
        /// The key of the sender's ring.
        key: u64,
    },
    /// From the reader: the ring may be used.
    Invite,
    /// From the reader: stop, and recall what is unread. It has the number of a
    /// [`Reason`](crate::Reason) if that is for good.
    Dismiss(u64),
    /// From the writer: it has done so.
    Left,
    /// From the writer, while the ring is empty: the next bytes' anchor, and the ring's size.
    Shape(u64, u64),
    /// From the reader: it has read up to this position.
    Tail(u64),
    /// From the writer: read no more until a `Thaw`. It has a serial number.
    Freeze(u64),
    /// The answer: that number, and the tail.
    Frozen(u64, u64),
    /// From the writer: this many of the unread bytes have gone by TCP.
    Thaw(u64),
    /// From a reader that has found bytes in its socket, and must know that none comes before them.
    Fence(u64),
    /// The answer, behind all that had been written.
    Fenced(u64),
    /// The sender has closed its socket, having read up to this position.
    Goodbye(u64),
}

const VERSION: u64 = 1;

impl Note {
    /// The size of each.
    pub const LEN: usize = 40;

    /// Its bytes: five little-endian words, of which the first is the version and the kind.
    pub fn encode(self) -> [u8; Self::LEN] {
        let mut words = match self {
            Self::Offer { connection, token, echo, key } => [0, connection, token, echo, key],
            Self::Invite => [1, 0, 0, 0, 0],
            Self::Dismiss(reason) => [2, reason, 0, 0, 0],
            Self::Left => [3, 0, 0, 0, 0],
            Self::Shape(anchor, size) => [4, anchor, size, 0, 0],
            Self::Tail(tail) => [5, tail, 0, 0, 0],
            Self::Freeze(serial) => [6, serial, 0, 0, 0],
            Self::Frozen(serial, tail) => [7, serial, tail, 0, 0],
            Self::Thaw(sent) => [8, sent, 0, 0, 0],
            Self::Fence(serial) => [9, serial, 0, 0, 0],
            Self::Fenced(serial) => [10, serial, 0, 0, 0],
            Self::Goodbye(tail) => [11, tail, 0, 0, 0],
        };
        words[0] |= VERSION << 32;
        std::array::from_fn(|at| words[at / 8].to_le_bytes()[at % 8])
    }

    /// `None` unless [`Note::encode`] could have made these bytes.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[kind, a, b, c, d], []) = bytes.as_chunks() else { return None };
        let [kind, a, b, c, d] = [kind, a, b, c, d].map(u64::from_le_bytes);
        let note = match kind ^ VERSION << 32 {
            0 => Self::Offer { connection: a, token: b, echo: c, key: d },
            1 => Self::Invite,
            2 => Self::Dismiss(a),
            3 => Self::Left,
            4 => Self::Shape(a, b),
            5 => Self::Tail(a),
            6 => Self::Freeze(a),
            7 => Self::Frozen(a, b),
            8 => Self::Thaw(a),
            9 => Self::Fence(a),
            10 => Self::Fenced(a),
            11 => Self::Goodbye(a),
            _ => return None,
        };
        (note.encode() == bytes).then_some(note)
    }
}

/// The far end's part in a [distant](Channel::is_distant) channel. One thread at a time plays it.
#[derive(Clone, Copy, Debug)]
pub struct Mirror<'a>(pub &'a Channel);

impl<'a> Mirror<'a> {
    /// The memory of the ring that this end writes, and of the one that it reads.
    pub fn rings(self) -> [&'a [AtomicU64]; 2] {
        [0, 1].map(|end| self.0.layout.ring(end, DISTANT))
    }

    /// Notes that the far end has proved itself.
    pub fn pair(self) {
        if self.0.layout.front.head.paired.swap(1, SeqCst) == 0 {
            self.0.home.totals.paired.fetch_add(1, Relaxed);
        }
    }

    /// Whether the far end wants this end's bytes in the ring.
    pub fn set_invited(self, invited: bool) {
        self.0.outbound().terms.invited.store(invited.into(), SeqCst);
    }

    /// Whether the far end may have yet to follow a [`Note::Shape`] that shrinks the ring. Bytes land
    /// without waiting for notes to be read, so any that were written meanwhile would be wiped out.
    pub fn set_discarding(self, discarding: bool) {
        self.0.outbound().terms.discarding.store(discarding.into(), SeqCst);
    }

    /// Whether the far end may still be writing to the ring.
    pub fn is_inviting(self) -> bool {
        self.0.inbound().terms.invited.load(SeqCst) != 0
    }

    /// Notes that it no longer is. If it was `neglected`, the next invitation is put off.
    pub fn left(self, neglected: bool) {
        self.0.inbound().terms.neglected.fetch_or(neglected.into(), Relaxed);
        self.0.inbound().terms.invited.store(0, SeqCst);
    }

    /// A count that changes whenever this end reads.
    pub fn reads(self) -> u32 {
        self.0.inbound().reader.reads.load(Relaxed)
    }

    /// Follows a [`Note::Shape`]. Like those below, it returns false if that is impossible.
    pub fn shape(self, anchor: u64, size: u64) -> bool {
        let (cursors, layout, ring) = (self.0.incoming(), &self.0.layout, self.rings()[1]);
        let fits = cursors.pending() == 0 && !cursors.is_recalling();
        match size {
            _ if !fits || anchor < cursors.anchor() => return false,
            DISTANT if cursors.size() == DISTANT || layout.populate(ring).is_ok() => {}
            ..=SMALL if cursors.size() == DISTANT => layout.discard(ring),
            ..=SMALL => {}
            _ => return false,
        }
        cursors.set_size(size);
        cursors.set_anchor(anchor);
        true
    }

    /// Shows `len` bytes that have been written to the ring.
    pub fn arrived(self, len: u64) -> bool {
        let cursors = self.0.incoming();
        let fits = cursors.size() == DISTANT && len <= DISTANT.saturating_sub(cursors.pending());
        if fits {
            cursors.publish(cursors.head().wrapping_add(len));
        }
        fits
    }

    /// Frees what the far end has read.
    pub fn read_to(self, tail: u64) -> bool {
        let cursors = self.0.outgoing();
        // A recall may have moved this end's tail further since.
        let Some(len) = tail.checked_sub(cursors.tail()).filter(|len| *len != 0) else {
            return true;
        };
        let freed = cursors.unread().is_some_and(|it| len <= it.len && cursors.claim(it, len));
        self.0.outbound().reader.reads.fetch_add(1, SeqCst);
        freed
    }

    /// Stops this end's reading, and returns its tail.
    pub fn freeze(self) -> u64 {
        self.0.incoming().begin_recall().tail
    }

    /// Follows a [`Note::Thaw`].
    pub fn thaw(self, sent: u64) -> bool {
        let cursors = self.0.incoming();
        let fits = cursors.is_recalling() && sent <= cursors.pending();
        if fits {
            cursors.end_recall(cursors.begin_recall(), sent);
        }
        fits
    }
}

//! Where one direction of a channel has got to. A reader and a writer share this without a lock.
//!
//! Positions count the bytes that were ever put in the ring. Each byte is claimed once: by the reader,
//! which copies first and then moves the tail, or by a recall, which marks the tail so that it cannot.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

/// Set in the claim while the writer is sending the unread bytes by TCP.
const RECALLING: u64 = 1 << 63;

/// A cache line of its own.
#[derive(Debug, Default)]
#[repr(C, align(64))]
struct Line<T>(T);

#[derive(Debug, Default)]
#[repr(C)]
struct Written {
    head: AtomicU64,
    anchor: AtomicU64,
    recalled: AtomicU64,
    size: AtomicU64,
}

#[derive(Debug, Default)]
#[repr(C)]
struct Read {
    claim: AtomicU64,
    taken: AtomicU64,
}

/// The shared words. One writer and one reader use them at a time; anybody may watch or sleep.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Cursors {
    written: Line<Written>,
    read: Line<Read>,
    sleepers: Line<AtomicU32>,
}

/// The unread bytes of the ring at some moment. It is only known to hold while [`Cursors::holds`].
#[derive(Clone, Copy, Debug)]
pub struct Unread {
    /// The position of the first.
    pub tail: u64,
    /// How many there are.
    pub len: u64,
    /// How many bytes of TCP's come before them.
    pub anchor: u64,
    /// The size of the ring that they are in.
    pub size: u64,
}

impl Cursors {
    /// The position after the last byte written.
    #[inline]
    pub fn head(&self) -> u64 {
        self.written.0.head.load(Acquire)
    }

    /// The position of the first byte that is neither read nor recalled.
    #[inline]
    pub fn tail(&self) -> u64 {
        self.read.0.claim.load(Acquire) & !RECALLING
    }

    /// How many bytes of TCP's come before the unread ones.
    #[inline]
    pub fn anchor(&self) -> u64 {
        self.written.0.anchor.load(Acquire)
    }

    /// The size of the ring.
    #[inline]
    pub fn size(&self) -> u64 {
        self.written.0.size.load(Relaxed)
    }

    /// How many of the ring's bytes went by TCP after all.
    pub fn recalled(&self) -> u64 {
        self.written.0.recalled.load(Acquire)
    }

    /// How many bytes have been read from TCP, at least.
    #[inline]
    pub fn taken(&self) -> u64 {
        self.read.0.taken.load(Acquire)
    }

    /// The bytes that are in the ring, or on their way from there to TCP.
    #[inline]
    pub fn pending(&self) -> u64 {
        let tail = self.tail();
        self.head().wrapping_sub(tail)
    }

    /// Whether a recall has begun and not ended.
    #[inline]
    pub fn is_recalling(&self) -> bool {
        self.read.0.claim.load(Acquire) & RECALLING != 0
    }

    /// For the reader: what it may try to claim.
    #[inline]
    pub fn unread(&self) -> Option<Unread> {
        let tail = self.read.0.claim.load(Acquire);
        let len = self.head().wrapping_sub(tail);
        (tail & RECALLING == 0 && len != 0).then(|| Unread {
            tail,
            len,
            anchor: self.anchor(),
            size: self.size(),
        })
    }

    /// For the reader: whether all that it has seen since [`Cursors::unread`] was still unread.
    #[inline]
    pub fn holds(&self, unread: Unread) -> bool {
        fence(Acquire);
        self.read.0.claim.load(Relaxed) == unread.tail
    }

    /// For the reader: claims the first `len` bytes, which it has copied. False if they were recalled.
    #[inline]
    pub fn claim(&self, unread: Unread, len: u64) -> bool {
        let next = unread.tail.wrapping_add(len);
        self.read.0.claim.compare_exchange(unread.tail, next, SeqCst, Relaxed).is_ok()
    }

    /// For the reader: notes how many bytes have been read from TCP.
    #[inline]
    pub fn set_taken(&self, taken: u64) {
        self.read.0.taken.store(taken, Release);
    }

    /// Asks that new bytes make the socket readable. The caller must then look at the ring once more.
    pub fn sleep(&self) {
        self.sleepers.0.fetch_add(1, SeqCst);
        fence(SeqCst);
    }

    /// Ends a [`Cursors::sleep`].
    pub fn wake(&self) {
        self.sleepers.0.fetch_sub(1, SeqCst);
    }

    /// Whether anybody is watching the socket alone.
    #[inline]
    pub fn has_sleepers(&self) -> bool {
        self.sleepers.0.load(Acquire) != 0
    }

    /// For the writer, while nothing is pending: the next bytes follow `anchor` bytes of TCP's.
    pub fn set_anchor(&self, anchor: u64) {
        self.written.0.anchor.store(anchor, Release);
    }

    /// For the writer, while nothing is pending.
    pub fn set_size(&self, size: u64) {
        self.written.0.size.store(size, Release);
    }

    /// For the writer: shows the bytes up to `head`. True if a sleeper may never see them, because
    /// nothing before them is waiting in the socket.
    #[inline]
    pub fn publish(&self, head: u64) -> bool {
        self.written.0.head.store(head, Release);
        fence(SeqCst);
        self.has_sleepers() && self.taken() >= self.anchor()
    }

    /// For the writer: takes the unread bytes from the reader, until [`Cursors::end_recall`].
    pub fn begin_recall(&self) -> Unread {
        let tail = self.read.0.claim.fetch_or(RECALLING, AcqRel) & !RECALLING;
        // A reader that sees these bytes overwritten must also find that they no longer hold.
        fence(Release);
        Unread {
            tail,
            len: self.head().wrapping_sub(tail),
            anchor: self.anchor(),
            size: self.size(),
        }
    }

    /// For the writer: the first `sent` of the recalled bytes have gone by TCP, and the others are the
    /// reader's again.
    pub fn end_recall(&self, unread: Unread, sent: u64) {
        self.written.0.recalled.fetch_add(sent, Release);
        self.set_anchor(unread.anchor.wrapping_add(sent));
        self.read.0.claim.store(unread.tail.wrapping_add(sent), Release);
    }
}

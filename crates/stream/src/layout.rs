//! What a channel's file holds. All zeros is a channel that nobody has joined.

use std::sync::atomic::{AtomicU32, AtomicU64};

use cordage_ring::{Bytes, Shared, SharedLock, Space, prefetch};

use crate::cursors::{Cursors, Unread};

/// The version of the layouts and of the rules for using them.
pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"cdgtcp\0\x01");

/// A ring starts in the channel's first page, so that is all that an idle connection takes.
pub(crate) const SMALL: u64 = 1024;
pub(crate) const LARGE: u64 = 512 << 10;
/// The one size of a ring that is written over the fabric.
pub(crate) const DISTANT: u64 = 256 << 10;

/// One direction.
#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Lane {
    pub(crate) cursors: Cursors,
    pub(crate) writing: SharedLock,
    pub(crate) reading: SharedLock,
    pub(crate) terms: Terms,
    pub(crate) writer: Writer,
    pub(crate) reader: Reader,
    pub(crate) small: [AtomicU64; SMALL as usize / 8],
}

/// What both sides read often and write seldom.
#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Terms {
    /// Set by a reader that looks at the ring. The writer puts nothing there otherwise.
    pub(crate) invited: AtomicU32,
    /// Set by the writer that withdraws the invitation, since the reader left it waiting.
    pub(crate) neglected: AtomicU32,
    /// Set by a reader that wants the unread bytes by TCP now.
    pub(crate) wanted: AtomicU32,
    /// Set while the writer sleeps until the reader reads.
    pub(crate) stalled: AtomicU32,
    /// Set while a distant reader may have yet to give the ring's memory back.
    pub(crate) discarding: AtomicU32,
}

/// What the writing side's processes share.
#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Writer {
    /// How many bytes the socket is sure to take in a recall.
    pub(crate) room: AtomicU64,
    /// The threads that are writing to the socket itself.
    pub(crate) detours: AtomicU32,
    /// A position that the tail has reached. Looking at the tail itself takes its line from the reader.
    pub(crate) tail_seen: AtomicU64,
}

/// What the reading side's processes share.
#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Reader {
    /// Counts the reads. A stalled writer sleeps on it.
    pub(crate) reads: AtomicU32,
    /// The count at the last invitation, and the reads that must pass before the next.
    pub(crate) invited_at: AtomicU32,
    pub(crate) delay: AtomicU32,
    pub(crate) countdown: AtomicU32,
    /// An error that the socket gave before the bytes ahead of it had been read.
    pub(crate) error: AtomicU32,
}

#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Head {
    pub(crate) magic: AtomicU64,
    /// The kernel's names for the two sockets. The lower is end 0.
    pub(crate) cookies: [AtomicU64; 2],
    /// Each end's inode number, for `cordage status`. Zero until that end has joined.
    pub(crate) inodes: [AtomicU64; 2],
    /// The [`Reason`](crate::Reason) for which the channel was given up, or zero.
    pub(crate) retired: AtomicU32,
    /// Set once both ends have joined, and once the totals include its bytes.
    pub(crate) paired: AtomicU32,
    pub(crate) counted: AtomicU32,
    /// Set if the other end is reached over the fabric.
    pub(crate) distant: AtomicU32,
}

#[derive(Debug)]
#[repr(C, align(4096))]
pub(crate) struct Front {
    pub(crate) head: Head,
    /// By the end that writes it.
    pub(crate) lanes: [Lane; 2],
}

#[cfg(not(loom))]
const _: () = assert!(size_of::<Front>() == 4096);

#[derive(Debug)]
#[repr(C)]
pub(crate) struct Layout {
    pub(crate) front: Front,
    pub(crate) large: [[AtomicU64; LARGE as usize / 8]; 2],
}

/// What the channels of one user on one fabric have done.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Totals {
    pub(crate) magic: AtomicU64,
    pub(crate) made: AtomicU64,
    pub(crate) paired: AtomicU64,
    /// What was read from the rings of the channels that are gone.
    pub(crate) bytes: AtomicU64,
    pub(crate) retired: [AtomicU64; 32],
    /// Changes when a reader wants bytes recalled. Writers' threads sleep on it.
    pub(crate) summons: AtomicU32,
    /// How many names the last sweep left.
    pub(crate) kept: AtomicU32,
}

#[allow(unsafe_code)]
// SAFETY: it is `repr(C)`, and atomics throughout.
unsafe impl Shared for Layout {}
#[allow(unsafe_code)]
// SAFETY: as above.
unsafe impl Shared for Totals {}

impl Layout {
    /// The memory of a ring of this size, which may be anything.
    #[inline]
    pub(crate) fn ring(&self, end: usize, size: u64) -> &[AtomicU64] {
        match size {
            ..=SMALL => &self.front.lanes[end].small,
            _ => &self.large[end][..size.min(LARGE).next_power_of_two() as usize / 8],
        }
    }

    /// Starts to fetch the first lines of `len` bytes from a position on, and one line at least.
    #[inline]
    pub(crate) fn prefetch<const WRITE: bool>(&self, end: usize, size: u64, from: u64, len: u64) {
        let ring = self.ring(end, size);
        let (first, last) = (from / 64, from.wrapping_add(len.clamp(1, SMALL) - 1) / 64);
        for line in first..last + 1 {
            prefetch::<WRITE>(&ring[(8 * line as usize) & (ring.len() - 1)]);
        }
    }

    /// The first `len` unread bytes, in two pieces since they may wrap.
    #[inline]
    pub(crate) fn bytes(&self, end: usize, unread: Unread, len: usize) -> [Bytes<'_>; 2] {
        let ring = Bytes::of(self.ring(end, unread.size));
        let (back, front) = ring.split(unread.tail as usize & (ring.len() - 1));
        let front = front.split(len).0;
        [front, back.split(len - front.len()).0]
    }

    /// The space for `len` bytes from `head` on, likewise.
    #[inline]
    pub(crate) fn space(&self, end: usize, size: u64, head: u64, len: usize) -> [Space<'_>; 2] {
        let ring = Space::of(self.ring(end, size));
        let offset = head as usize & (ring.len() - 1);
        let (back, front) = ring.split(offset);
        let front = front.split(len).0;
        let rest = len - front.len();
        [front, back.split(rest).0]
    }
}

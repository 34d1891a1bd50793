//! A ring of variable-length records with one producer and one consumer.
//!
//! A record starts on a cache line with one word that holds its tag, its length and a stamp of its
//! position. The consumer polls that word, so a small record costs one cache line in all. The
//! producer looks at the consumer's cursor only when it runs short of room.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence};
use crate::view::{Bytes, Space};

const LINE: u64 = 64;
const WORD: u64 = 8;
/// How far ahead of its records the producer asks for lines. Any further, and the consumer's own
/// prefetching takes them back.
const AHEAD: u64 = 4 * LINE;
const VALID: u64 = 1 << 31;
const TAG_SHIFT: u32 = 24;
const LEN_MASK: u64 = (1 << TAG_SHIFT) - 1;
/// Fills the end of the ring when the next record does not fit there.
const TAG_PAD: u8 = 0x7f;

/// The other side wrote something that no correct peer writes. The ring is of no further use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The shared words beside a ring's data. All zero is the initial state, as it is for the data.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct Control {
    /// The position up to which the consumer is done. Its release lets the producer overwrite.
    tail: AtomicU64,
    /// Set by a producer that found no room and wants to be woken.
    waiting: AtomicU32,
}

impl Control {
    /// Whether the ring in `data` may have something for its consumer. Any thread may ask.
    #[inline]
    pub fn may_have_record(&self, data: &[AtomicU64]) -> bool {
        let tail = self.tail.load(Ordering::Relaxed);
        is_stamped(data[(tail / WORD) as usize % data.len()].load(Ordering::Relaxed), tail)
    }

    /// Returns to the initial state. Neither side may be using the ring.
    pub fn reset(&self) {
        self.tail.store(0, Ordering::Relaxed);
        self.waiting.store(0, Ordering::Relaxed);
    }

    /// The position up to which the consumer says that it is done.
    #[cfg(not(loom))]
    pub(crate) fn released(&self) -> u64 {
        self.tail.load(Ordering::Acquire)
    }
}

/// The memory of a ring, from which one process takes the producer and another the consumer.
pub struct Ring {
    control: NonNull<Control>,
    data: NonNull<AtomicU64>,
    capacity: u64,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the pointers lead to atomics, which `_owner` keeps alive and which any thread may use.
unsafe impl Send for Ring {}

impl Ring {
    /// A ring in the part of `owner` that `pick` selects.
    ///
    /// # Panics
    /// Unless the data's size is a power of two from 128 bytes to 8 MiB.
    pub fn new<O: Send + Sync + 'static>(
        owner: Arc<O>,
        pick: impl FnOnce(&O) -> (&Control, &[AtomicU64]),
    ) -> Self {
        let (control, data) = pick(&owner);
        let capacity = data.len() as u64 * WORD;
        assert!(capacity.is_power_of_two() && (2 * LINE..=LEN_MASK).contains(&capacity));
        Self { control: control.into(), data: NonNull::from(data).cast(), capacity, _owner: owner }
    }

    /// The writing end of a ring in its initial state.
    pub fn producer(self) -> Producer {
        Producer { head: 0, limit: self.capacity, doubtful_until: self.capacity, ring: self }
    }

    /// The reading end of a ring that nobody has read yet.
    pub fn consumer(self) -> Consumer {
        Consumer { tail: 0, ring: self }
    }

    /// A reading end that goes on where the last one stopped.
    #[cfg(not(loom))]
    pub(crate) fn resume(self) -> Consumer {
        Consumer { tail: self.control().released() & !(LINE - 1), ring: self }
    }

    #[inline]
    fn control(&self) -> &Control {
        // SAFETY: it was borrowed from the owner, which `self` keeps alive and in place.
        unsafe { self.control.as_ref() }
    }

    #[inline]
    fn address(&self, position: u64) -> *mut AtomicU64 {
        self.data.as_ptr().wrapping_add(((position & (self.capacity - 1)) / WORD) as usize)
    }

    #[inline]
    fn word(&self, position: u64) -> &AtomicU64 {
        // SAFETY: the position is masked into the data, which the owner keeps alive.
        unsafe { &*self.address(position) }
    }

    #[inline]
    fn to_end(&self, position: u64) -> u64 {
        self.capacity - (position & (self.capacity - 1))
    }
}

/// The bits of a first word that say "a record was written at this position, in this lap".
#[inline]
fn stamp(position: u64) -> u64 {
    (position / LINE) << 32 | VALID
}

#[inline]
pub(crate) fn is_stamped(word: u64, position: u64) -> bool {
    word & !(VALID - 1) == stamp(position)
}

/// Starts taking a line from the other side's cache, so that a later load or store need not wait for it.
#[inline(always)]
pub fn prefetch<const WRITE: bool>(line: *const impl Sized) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing and never faults. Processors without it take it for a no-op.
    unsafe {
        use std::arch::asm;
        match WRITE {
            true => {
                asm!("prefetchw [{}]", in(reg) line.addr(), options(nostack, preserves_flags, nomem))
            }
            false => {
                asm!("prefetcht0 [{}]", in(reg) line.addr(), options(nostack, preserves_flags, nomem))
            }
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch changes nothing and never faults.
    unsafe {
        use std::arch::asm;
        match WRITE {
            true => {
                asm!("prfm pstl1keep, [{}]", in(reg) line.addr(), options(nostack, preserves_flags, nomem))
            }
            false => {
                asm!("prfm pldl1keep, [{}]", in(reg) line.addr(), options(nostack, preserves_flags, nomem))
            }
        }
    }
    let _ = line;
}

#[inline]
fn footprint(len: u64) -> u64 {
    (WORD + len + LINE - 1) & !(LINE - 1)
}

/// The writing end of a ring.
pub struct Producer {
    ring: Ring,
    head: u64,
    /// The position up to which there was room when the consumer's cursor was last read.
    limit: u64,
    /// From this position on, every line starts with the first word of an earlier lap's record.
    doubtful_until: u64,
}

impl Producer {
    /// Appends a record of `len` bytes that `fill` writes, and returns what `fill` returned.
    ///
    /// Returns `None` if there is no room. The consumer may have new padding to read even then. If
    /// `fill` fails, nothing is appended.
    ///
    /// # Panics
    /// If the record is larger than the ring, or the tag is above 126.
    #[inline(always)]
    pub fn push<E>(
        &mut self,
        tag: u8,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), E>,
    ) -> Result<Option<Result<(), E>>, Corrupt> {
        assert!(tag < TAG_PAD && len as u64 <= self.ring.capacity - WORD);
        let size = footprint(len as u64);
        if (size > self.ring.to_end(self.head) || self.head + size > self.limit)
            && !self.make_room(size)?
        {
            return Ok(None);
        }
        self.clear_after(size);
        // SAFETY: the record lies before the ring's end, in room that the consumer has released.
        let space = unsafe { Space::new(self.ring.address(self.head).wrapping_add(1).cast(), len) };
        let filled = fill(space);
        if filled.is_ok() {
            self.publish(tag, len as u64, size);
        }
        Ok(Some(filled))
    }

    /// Appends a record of one line, of which `len` bytes count, if there is known to be room. `words`
    /// is asked only then, and may decline.
    #[inline(always)]
    pub fn push_line(
        &mut self,
        tag: u8,
        len: usize,
        words: impl FnOnce() -> Option<[u64; 7]>,
    ) -> bool {
        debug_assert!(tag < TAG_PAD && len as u64 <= LINE - WORD);
        let Some(words) = (if self.head + LINE <= self.limit { words() } else { None }) else {
            return false;
        };
        self.clear_after(LINE);
        // SAFETY: the consumer has released the line.
        unsafe { self.ring.address(self.head).add(1).cast::<[u64; 7]>().write(words) };
        self.publish(tag, len as u64, LINE);
        true
    }

    #[cold]
    fn make_room(&mut self, size: u64) -> Result<bool, Corrupt> {
        self.limit = self.head + self.ring.capacity - self.unread()?;
        let to_end = self.ring.to_end(self.head);
        if size > to_end {
            if self.head + to_end > self.limit {
                return Ok(false);
            }
            self.clear_after(to_end);
            self.publish(TAG_PAD, to_end - WORD, to_end);
        }
        Ok(self.head + size <= self.limit)
    }

    /// Keeps an earlier lap's payload from passing for the record after the next `size` bytes. If the
    /// ring is full, that word is an unread record's instead, whose stamp is a lap old.
    #[inline(always)]
    fn clear_after(&mut self, size: u64) {
        let next = self.head + size;
        if size > LINE {
            self.doubtful_until = next + self.ring.capacity;
        }
        if next < self.doubtful_until
            && is_stamped(self.ring.word(next).load(Ordering::Relaxed), next)
        {
            self.ring.word(next).store(0, Ordering::Relaxed);
        }
    }

    #[inline(always)]
    fn publish(&mut self, tag: u8, len: u64, size: u64) {
        let next = self.head + size;
        let word = stamp(self.head) | u64::from(tag) << TAG_SHIFT | len;
        self.ring.word(self.head).store(word, Ordering::Release);
        self.head = next;
        if next + AHEAD < self.limit {
            prefetch::<true>(self.ring.address(next + AHEAD));
            // Again, in case the consumer has fetched it back.
            prefetch::<true>(self.ring.address(next + LINE));
        }
    }

    /// The address at which the next record is likely to start.
    #[inline]
    pub fn next_line(&self) -> usize {
        self.ring.address(self.head).addr()
    }

    /// The bytes written so far, padding included.
    #[inline]
    pub fn written(&self) -> u64 {
        self.head
    }

    /// The bytes that the consumer has yet to release.
    pub fn unread(&self) -> Result<u64, Corrupt> {
        let unread = self.head.wrapping_sub(self.ring.control().tail.load(Ordering::Acquire));
        if unread <= self.ring.capacity { Ok(unread) } else { Err(Corrupt) }
    }

    /// Asks to be woken when there is more room. Try the push once more afterwards: either that
    /// sees the room, or [`Consumer::take_waiter`] sees the request.
    pub fn await_room(&self) {
        let waiting = &self.ring.control().waiting;
        if waiting.load(Ordering::Relaxed) == 0 {
            waiting.swap(1, Ordering::Relaxed);
        }
        fence(Ordering::SeqCst);
    }
}

/// The reading end of a ring.
pub struct Consumer {
    ring: Ring,
    tail: u64,
}

impl Consumer {
    /// Passes the next record's tag and bytes to `read`, then releases it. `None` if there is none.
    #[inline(always)]
    pub fn pop<R>(&mut self, read: impl FnOnce(u8, Bytes<'_>) -> R) -> Result<Option<R>, Corrupt> {
        self.pop_if(|tag, bytes| (read(tag, bytes), true))
    }

    /// Starts fetching the next few lines, for a caller that expects them to have been written.
    #[inline]
    pub fn prefetch(&self) {
        (0..16).for_each(|line| prefetch::<false>(self.ring.address(self.tail + line * LINE)));
    }

    /// Whether anything has been written that has not been released.
    #[inline]
    pub fn has_record(&self) -> bool {
        is_stamped(self.ring.word(self.tail).load(Ordering::Acquire), self.tail)
    }

    /// The records that [`Consumer::pop`] would give next, none of which is released. They end early at
    /// anything that is corrupt.
    pub fn ahead(&self) -> impl Iterator<Item = (u8, Bytes<'_>)> {
        let (ring, mut next) = (&self.ring, self.tail);
        let word_at =
            |at| Some(ring.word(at).load(Ordering::Acquire)).filter(|it| is_stamped(*it, at));
        std::iter::from_fn(move || {
            if tag_of(word_at(next)?) == TAG_PAD {
                next += ring.to_end(next);
            }
            let (at, word) = (next, word_at(next)?);
            let len = word & LEN_MASK;
            if tag_of(word) == TAG_PAD || footprint(len) > ring.to_end(at) {
                return None;
            }
            next += footprint(len);
            let start = ring.address(at).wrapping_add(1).cast();
            // SAFETY: the record ends before the ring does.
            Some((tag_of(word), unsafe { Bytes::new(start, len as usize) }))
        })
    }

    /// The same as [`Consumer::pop`], but the record stays first unless `read` also returns true.
    #[inline(always)]
    pub fn pop_if<R>(
        &mut self,
        read: impl FnOnce(u8, Bytes<'_>) -> (R, bool),
    ) -> Result<Option<R>, Corrupt> {
        let mut word = self.ring.word(self.tail).load(Ordering::Acquire);
        if !is_stamped(word, self.tail) {
            return Ok(None);
        }
        if tag_of(word) == TAG_PAD {
            self.release(self.ring.to_end(self.tail));
            word = self.ring.word(self.tail).load(Ordering::Acquire);
            if !is_stamped(word, self.tail) {
                return Ok(None);
            }
        }
        let len = word & LEN_MASK;
        if tag_of(word) == TAG_PAD || footprint(len) > self.ring.to_end(self.tail) {
            return Err(Corrupt);
        }
        if len > LINE - WORD {
            // It arrives while the first line is being decoded.
            prefetch::<false>(self.ring.address(self.tail + LINE));
        }
        let start = self.ring.address(self.tail).wrapping_add(1).cast();
        // SAFETY: the record ends before the ring does.
        let (result, done) = read(tag_of(word), unsafe { Bytes::new(start, len as usize) });
        if done {
            self.release(footprint(len));
        }
        Ok(Some(result))
    }

    /// The next record's tag and bytes, if it is neither padding nor corrupt.
    #[inline(always)]
    pub fn peek(&self) -> Option<(u8, Bytes<'_>)> {
        let (tail, first) = (self.tail, self.ring.address(self.tail));
        let to_end = self.ring.to_end(tail);
        let word = self.ring.word(tail).load(Ordering::Acquire);
        let len = word & LEN_MASK;
        let is_sound = is_stamped(word, tail) && tag_of(word) != TAG_PAD && WORD + len <= to_end;
        // SAFETY: the record ends before the ring does.
        is_sound.then(|| (tag_of(word), unsafe { Bytes::new(first.add(1).cast(), len as usize) }))
    }

    /// Releases the record of `len` bytes that [`Consumer::peek`] has given.
    #[inline(always)]
    pub fn skip(&mut self, len: usize) {
        self.release(footprint(len as u64));
    }

    #[inline]
    fn release(&mut self, size: u64) {
        self.tail += size;
        self.ring.control().tail.store(self.tail, Ordering::Release);
    }

    /// The bytes released so far, padding included.
    #[inline]
    pub fn released(&self) -> u64 {
        self.tail
    }

    /// Whether the producer asked to be woken on room. Call it after releasing anything.
    #[inline]
    pub fn take_waiter(&self) -> bool {
        fence(Ordering::SeqCst);
        let waiting = &self.ring.control().waiting;
        waiting.load(Ordering::Relaxed) != 0 && waiting.swap(0, Ordering::Relaxed) != 0
    }
}

#[inline]
fn tag_of(word: u64) -> u8 {
    (word >> TAG_SHIFT) as u8 & TAG_PAD
}

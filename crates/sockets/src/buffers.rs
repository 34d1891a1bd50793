//! A program's buffers, as the source of a write or the sink of a read.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use cordage_ring::{Bytes, Space};
use cordage_stream::{Sink, Source};
use libc::iovec;
use rustix::io::Result;
use smallvec::SmallVec;

use crate::hidden::raw;

/// The most that the kernel moves in one call.
const MOST: usize = 0x7fff_f000;
/// No buffer is below this address.
const FIRST_PAGE: usize = 4096;

/// Whether `memcpy` would be slow. For long copies it uses the processor's string instruction, which
/// on some runs at a seventh of its speed if the target is just ahead of the source within their pages.
/// A doorbell byte puts a ring exactly there.
#[inline]
fn is_awkward(from: *const u8, to: *mut u8, len: usize) -> bool {
    len >= 2048 && (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096))
}

/// Copies a line at a time.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
unsafe fn copy_by_lines(from: *const u8, to: *mut u8, len: usize) {
    let whole = len - len % 64;
    // SAFETY: the caller's promise, and every piece is within `len`.
    unsafe {
        for at in (0..whole).step_by(64) {
            ptr::copy_nonoverlapping(from.add(at), to.add(at), 64);
            // Or the compiler would make one `memcpy` of the loop.
            compiler_fence(SeqCst);
        }
        ptr::copy_nonoverlapping(from.add(whole), to.add(whole), len - whole);
    }
}

/// A list of buffers, and a place in it.
pub struct Buffers<'a> {
    fd: c_int,
    parts: &'a [iovec],
    len: usize,
    done: usize,
    /// The part that holds that place or comes before it, and the bytes before that part.
    index: usize,
    before: usize,
    /// For `MSG_TRUNC`: what is read is dropped.
    discard: bool,
}

impl<'a> Buffers<'a> {
    /// `None` for a list that is empty or that the kernel would refuse.
    ///
    /// # Safety
    /// `parts` is null or has `count` entries. Unless `discard` is set, each is null or is valid for
    /// the way in which the buffers are used.
    #[inline]
    pub unsafe fn new(fd: c_int, parts: *const iovec, count: usize, discard: bool) -> Option<Self> {
        if parts.is_null() || count > libc::UIO_MAXIOV as usize {
            return None;
        }
        // SAFETY: the caller's promise.
        let parts = unsafe { std::slice::from_raw_parts(parts, count) };
        let mut len = 0usize;
        for part in parts.iter().filter(|part| part.iov_len != 0) {
            let address = part.iov_base.addr() as isize;
            if part.iov_len > isize::MAX as usize || (address < FIRST_PAGE as isize && !discard) {
                return None;
            }
            len = len.saturating_add(part.iov_len).min(MOST);
        }
        (len != 0).then_some(Self { fd, parts, len, done: 0, index: 0, before: 0, discard })
    }

    /// The bytes that have been moved.
    pub fn done(&self) -> usize {
        self.done
    }

    pub fn advance(&mut self, len: usize) {
        self.done += len;
    }

    /// Moves past the next `len` bytes, and shows each run of them.
    #[inline]
    fn walk(&mut self, mut len: usize, mut visit: impl FnMut(*mut u8, usize)) {
        while len > 0 {
            let (part, offset) = (self.parts[self.index], self.done - self.before);
            if offset >= part.iov_len {
                (self.index, self.before) = (self.index + 1, self.before + part.iov_len);
                continue;
            }
            let run = len.min(part.iov_len - offset);
            visit(part.iov_base.cast::<u8>().wrapping_add(offset), run);
            (self.done, len) = (self.done + run, len - run);
        }
    }

    fn back(&mut self, len: usize) {
        (self.done, self.index, self.before) = (self.done - len, 0, 0);
    }

    /// Calls `call` with a message of the next bytes, `limit` at most, and moves past those that it took.
    pub fn with_message(
        &mut self,
        limit: usize,
        call: impl FnOnce(*mut libc::msghdr) -> Result<usize>,
    ) -> Result<usize> {
        let (mut parts, place) =
            (SmallVec::<[iovec; 8]>::new(), (self.done, self.index, self.before));
        let len = limit.min(self.len - self.done);
        self.walk(len, |base, iov_len| parts.push(iovec { iov_base: base.cast(), iov_len }));
        (self.done, self.index, self.before) = place;
        // SAFETY: all zeros is an empty message.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len());
        call(&mut message).inspect(|moved| self.advance(*moved))
    }
}

impl Source for Buffers<'_> {
    #[inline]
    fn left(&self) -> usize {
        self.len - self.done
    }

    #[inline]
    fn give(&mut self, space: Space<'_>) {
        let (all, mut rest) = (space.len(), Some(space));
        self.walk(all, |from, len| {
            let awkward = |it: &mut Space| !it.is_streaming() && is_awkward(from, it.as_ptr(), len);
            if let Some((front, back)) = rest.take_if(awkward).map(|space| space.split(len)) {
                // SAFETY: the run is the program's, and the space is no longer.
                unsafe { copy_by_lines(from, front.as_ptr(), front.len()) };
                return rest = Some(back);
            }
            // SAFETY: the run is the program's, which lends it for the call.
            let run = unsafe { std::slice::from_raw_parts(from, len) };
            // Stores that bypass the cache must be aligned.
            let odd =
                rest.as_ref().filter(|it| it.is_streaming()).map(|it| it.as_ptr().align_offset(64));
            let (front, back) = Bytes::from(run).split(odd.unwrap_or(0));
            rest = rest.take().map(|space| space.fill(front).fill(back));
        });
    }

    fn rewind(&mut self, len: usize) {
        self.back(len);
    }
}

impl Sink for Buffers<'_> {
    #[inline]
    fn room(&self) -> usize {
        self.len - self.done
    }

    #[inline]
    fn put(&mut self, bytes: Bytes<'_>) {
        if self.discard {
            return self.advance(bytes.len());
        }
        let mut from = bytes.as_ptr();
        self.walk(bytes.len(), |to, len| {
            // SAFETY: the run is the program's, and the runs together are as long as the bytes.
            unsafe {
                match is_awkward(from, to, len) {
                    true => copy_by_lines(from, to, len),
                    false => ptr::copy_nonoverlapping(from, to, len),
                }
            }
            from = from.wrapping_add(len);
        });
    }

    fn pull(&mut self, limit: usize, peek: bool) -> Result<usize> {
        let mut flags = libc::MSG_DONTWAIT | if peek { libc::MSG_PEEK } else { 0 };
        flags |= if self.discard { libc::MSG_TRUNC } else { 0 };
        let fd = self.fd as usize;
        // SAFETY: the message lists buffers that the program gave to be filled.
        self.with_message(limit, |message| unsafe {
            raw(libc::SYS_recvmsg, [fd, message as usize, flags as usize])
        })
    }

    fn rewind(&mut self, len: usize) {
        self.back(len);
    }
}

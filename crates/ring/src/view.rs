//! Views of memory that another process may change at any moment.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicU64;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Readable bytes. Two reads of the same byte may differ: copy once and check the copy.
#[derive(Clone, Copy, Debug)]
pub struct Bytes<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Bytes<'a> {
    /// # Safety
    /// `start` must be readable for `len` bytes throughout `'a`.
    #[inline]
    pub(crate) unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// The bytes of a part of a segment.
    #[inline]
    pub fn of(words: &'a [AtomicU64]) -> Self {
        Self { start: words.as_ptr().cast(), len: size_of_val(words), borrow: PhantomData }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The address of the first byte.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The first `mid` bytes, or all if there are fewer, and the rest.
    #[inline]
    pub fn split(self, mid: usize) -> (Self, Self) {
        let mid = mid.min(self.len);
        let rest = Self { start: self.start.wrapping_add(mid), len: self.len - mid, ..self };
        (Self { len: mid, ..self }, rest)
    }

    /// Copies a value off the front, if there are enough bytes, and returns it with the rest.
    #[inline]
    pub fn take<T: FromBytes>(self) -> Option<(T, Self)> {
        if self.len < size_of::<T>() {
            return None;
        }
        // SAFETY: the bytes are readable, and every bit pattern is a `T`.
        let value = unsafe { self.start.cast::<T>().read_unaligned() };
        // Stops the compiler from reading a field again from the source instead of from the copy.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        Some((value, self.split(size_of::<T>()).1))
    }
}

impl<'a> From<&'a [u8]> for Bytes<'a> {
    #[inline]
    fn from(slice: &'a [u8]) -> Self {
        Self { start: slice.as_ptr(), len: slice.len(), borrow: PhantomData }
    }
}

/// Writable bytes.
#[derive(Debug)]
pub struct Space<'a> {
    start: *mut u8,
    len: usize,
    streaming: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Space<'a> {
    /// # Safety
    /// `start` must be writable for `len` bytes, and not otherwise used by this process, throughout `'a`.
    #[inline]
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, streaming: false, borrow: PhantomData }
    }

    /// The bytes of a part of a segment. Those who write it take turns, or garble it.
    #[inline]
    pub fn of(words: &'a [AtomicU64]) -> Self {
        let start = words.as_ptr().cast_mut().cast();
        Self { start, len: size_of_val(words), streaming: false, borrow: PhantomData }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of the first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The first `mid` bytes, or all if there are fewer, and the rest.
    #[inline]
    pub fn split(self, mid: usize) -> (Self, Self) {
        let mid = mid.min(self.len);
        let rest = Self { start: self.start.wrapping_add(mid), len: self.len - mid, ..self };
        (Self { len: mid, ..self }, rest)
    }

    /// Says whether it is best written by stores that bypass the cache.
    #[inline]
    pub fn streaming(self, streaming: bool) -> Self {
        Self { streaming, ..self }
    }

    /// See [`Space::streaming`]. Whoever uses such stores must fence them.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.streaming
    }

    /// Copies as much of `from` as fits to the front, and returns the rest of the space.
    #[inline]
    pub fn fill(self, from: Bytes<'_>) -> Self {
        let (front, rest) = self.split(from.len);
        #[cfg(target_arch = "x86_64")]
        if front.streaming && front.start.addr().is_multiple_of(16) {
            front.stream(from);
            return rest;
        }
        // SAFETY: both views cover `front.len` bytes, and a space overlaps no other view.
        unsafe { ptr::copy_nonoverlapping(from.start, front.start, front.len) };
        rest
    }

    /// Fills an aligned space from at least as many bytes, past the cache.
    #[cfg(target_arch = "x86_64")]
    fn stream(self, from: Bytes<'_>) {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        let whole = self.len & !15;
        // SAFETY: both views cover `self.len` bytes, the stores are aligned, and they are fenced.
        unsafe {
            for at in (0..whole).step_by(16) {
                _mm_stream_si128(
                    self.start.add(at).cast(),
                    _mm_loadu_si128(from.start.add(at).cast()),
                );
            }
            _mm_sfence();
            ptr::copy_nonoverlapping(
                from.start.add(whole),
                self.start.add(whole),
                self.len - whole,
            );
        }
    }

    /// Writes a value at the front, and returns the rest of the space.
    ///
    /// # Panics
    /// If the value does not fit.
    #[inline]
    pub fn put<T: IntoBytes + Immutable + Copy>(self, value: T) -> Self {
        assert!(self.len >= size_of::<T>());
        // SAFETY: the space is writable and large enough.
        unsafe { self.start.cast::<T>().write_unaligned(value) };
        self.split(size_of::<T>()).1
    }
}

impl<'a> From<&'a mut [u8]> for Space<'a> {
    #[inline]
    fn from(slice: &'a mut [u8]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), streaming: false, borrow: PhantomData }
    }
}

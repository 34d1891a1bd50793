//! Copies and atomics that fail, instead of crashing, when the memory is not there.
//!
//! Registered memory is not pinned, so the program can unmap it at any time. The routines below use no
//! stack and lie between two labels. When one faults, the [handler](super::fault) resumes it at an exit
//! that reports the failure.

use std::arch::global_asm;
use std::sync::atomic::{Ordering, fence};

use cordage_transport::{Atomic, Denied};
use rustix::io::Errno;
use rustix::mm::{self, Advice};

#[cfg(target_arch = "x86_64")]
global_asm!(include_str!("guarded_x86_64.s"));
#[cfg(target_arch = "aarch64")]
global_asm!(include_str!("guarded_aarch64.s"));

/// The source and the destination of a copy this long fill a core's own cache.
#[cfg(any(target_arch = "x86_64", test))]
pub(super) const BEYOND_CACHE: usize = 384 << 10;

// Each returns 0, or 1 after a fault.
unsafe extern "C" {
    fn cordage_guarded_start();
    /// May store a byte twice, and in any order. `way` is 1 to allow AVX, and 2 to bypass the cache too.
    fn cordage_guarded_copy(to: *mut u8, from: *const u8, len: usize, way: u8) -> u32;
    /// A copy by the string instruction. Later stores are seen after all of its own.
    #[cfg(target_arch = "x86_64")]
    fn cordage_guarded_string(to: *mut u8, from: *const u8, len: usize) -> u32;
    /// One load and one store, of 1, 4 or 8 bytes.
    fn cordage_guarded_move(to: *mut u8, from: *const u8, len: usize) -> u32;
    fn cordage_guarded_compare_swap(word: *mut u64, old: u64, new: u64, found: *mut u64) -> u32;
    fn cordage_guarded_fault();
}

/// Where to resume after a fault at `pc`, if that is inside these routines.
pub(super) fn recovery(pc: usize) -> Option<usize> {
    let start = cordage_guarded_start as *const () as usize;
    let fault = cordage_guarded_fault as *const () as usize;
    (start..fault).contains(&pc).then_some(fault)
}

#[inline]
fn outcome(faulted: u32) -> Result<(), Denied> {
    if faulted == 0 { Ok(()) } else { Err(Denied) }
}

/// # Safety
/// Each range must be one that the caller may use that way, unless it is unmapped or protected.
#[inline]
pub(crate) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), Denied> {
    // SAFETY: the caller's promise.
    unsafe { copy_or_stream(to, from, len, false) }
}

/// The same, by stores that bypass the cache if `streaming`.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub(crate) unsafe fn copy_or_stream(
    to: *mut u8,
    from: *const u8,
    len: usize,
    streaming: bool,
) -> Result<(), Denied> {
    if len == 8 {
        // SAFETY: the caller's promise.
        return unsafe { move_once(to, from, len) };
    }
    #[cfg(target_arch = "x86_64")]
    if len >= BEYOND_CACHE && !streaming && has_fast_strings() {
        // SAFETY: the caller's promise.
        return outcome(unsafe { cordage_guarded_string(to, from, len) });
    }
    #[cfg(target_arch = "x86_64")]
    let wide = len > 64 && std::is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    let wide = false;
    // SAFETY: the caller's promise.
    outcome(unsafe { cordage_guarded_copy(to, from, len, u8::from(wide) << u8::from(streaming)) })
}

/// On Intel's processors the string instruction writes whole lines without fetching them, which is 40%
/// faster once the destination is not in the core's own cache. On AMD's, the loop keeps up with `memcpy`.
#[cfg(target_arch = "x86_64")]
#[inline(never)]
fn has_fast_strings() -> bool {
    use std::sync::atomic::AtomicU8;
    // A lock could be left held by a fork.
    static ANSWER: AtomicU8 = AtomicU8::new(u8::MAX);
    if ANSWER.load(Ordering::Relaxed) == u8::MAX {
        #[allow(unused_unsafe, reason = "it is safe only in newer versions of Rust")]
        // SAFETY: every x86-64 processor has this leaf.
        let vendor = unsafe { std::arch::x86_64::__cpuid(0) }.ebx.to_le_bytes();
        let is_fast = vendor == *b"Genu" && std::is_x86_feature_detected!("ermsb");
        ANSWER.store(is_fast.into(), Ordering::Relaxed);
    }
    ANSWER.load(Ordering::Relaxed) == 1
}

/// One load and one store, of 1, 4 or 8 bytes.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
unsafe fn move_once(to: *mut u8, from: *const u8, len: usize) -> Result<(), Denied> {
    let faulted;
    // SAFETY: the caller's promise. The routine changes only these two registers, so the caller need
    // not save the others.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "call {}", sym cordage_guarded_move,
            in("rdi") to, in("rsi") from, in("rdx") len, out("eax") faulted, out("rcx") _,
        );
        #[cfg(not(target_arch = "x86_64"))]
        {
            faulted = cordage_guarded_move(to, from, len);
        }
    }
    outcome(faulted)
}

/// How many bytes at the end of a write are stored last, and at once. Programs watch the last byte, or
/// an aligned last word, to learn that all has arrived.
#[inline]
pub(crate) fn tail_len(address: u64, len: usize) -> usize {
    let end = address.wrapping_add(len as u64);
    [8, 4].into_iter().find(|size| len >= *size && end.is_multiple_of(*size as u64)).unwrap_or(1)
}

/// Copies at least one byte so that the [tail](tail_len) becomes visible last.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub(crate) unsafe fn copy_in_order(to: *mut u8, from: *const u8, len: usize) -> Result<(), Denied> {
    let tail = tail_len(to as u64, len);
    let body = len - tail;
    // SAFETY: the caller's promise; the two parts make up the range.
    unsafe {
        if body > 0 {
            copy(to, from, body)?;
        }
        fence(Ordering::Release);
        move_once(to.wrapping_add(body), from.wrapping_add(body), tail)
    }
}

/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn atomic(word: *mut u64, atomic: Atomic) -> Result<u64, Denied> {
    if !word.is_aligned() {
        return Err(Denied);
    }
    let mut found = 0;
    loop {
        let (old, new) = match atomic {
            Atomic::CompareSwap(old, new) => (old, new),
            Atomic::Add(add) => (found, u64::wrapping_add(found, add)),
            Atomic::Swap(new) => (found, new),
        };
        // SAFETY: the caller's promise, and the word is aligned.
        outcome(unsafe { cordage_guarded_compare_swap(word, old, new, &raw mut found) })?;
        if found == old || matches!(atomic, Atomic::CompareSwap(..)) {
            // As on x86, no later access passes it.
            #[cfg(not(target_arch = "x86_64"))]
            fence(Ordering::SeqCst);
            return Ok(found);
        }
    }
}

/// Brings in a range's pages as pinning them would, and fails where pinning would.
///
/// # Safety
/// As for [`copy`], though no byte is changed.
pub(crate) unsafe fn populate(address: u64, len: u64, write: bool) -> Result<(), Denied> {
    let page = rustix::param::page_size();
    let first = address as usize & !(page - 1);
    let end = address.checked_add(len).ok_or(Denied)? as usize;
    let advice = if write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: populating changes no contents.
    match unsafe { mm::madvise(first as *mut _, end - first, advice) } {
        Ok(()) => Ok(()),
        Err(Errno::NOMEM | Errno::FAULT) => Err(Denied),
        // A wrong protection, or a kernel before 5.14: touching each page tells which.
        Err(_) => (first..end).step_by(page).try_for_each(|at| {
            let mut byte = 0;
            // SAFETY: the caller's promise; swapping a value for itself changes nothing.
            unsafe {
                match write {
                    true => atomic(at as *mut u64, Atomic::CompareSwap(0, 0)).map(drop),
                    false => copy(&raw mut byte, at as *const u8, 1),
                }
            }
        }),
    }
}

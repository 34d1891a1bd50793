//! Survives a monitor that truncates the file behind its guest's memory.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{Ordering, compiler_fence};
use std::{io, ptr};

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap};

thread_local! {
    /// The memory that this thread is touching, and whether that has faulted.
    static TOUCHED: Cell<*const GuestMemoryMmap> = const { Cell::new(ptr::null()) };
    static HAS_FAULTED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `action`, and says whether a region of `memory` had to be replaced by zeros meanwhile.
pub(super) fn run<T>(memory: &GuestMemoryMmap, action: impl FnOnce() -> T) -> (T, bool) {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            compiler_fence(Ordering::SeqCst);
            TOUCHED.set(ptr::null());
        }
    }
    TOUCHED.set(memory);
    compiler_fence(Ordering::SeqCst);
    let leave = Leave;
    let outcome = action();
    drop(leave);
    (outcome, HAS_FAULTED.replace(false))
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: `info` is the kernel's, and `run` has the memory borrowed while it is set. Guest memory
    // is only ever copied from and to, so nothing relies on what a replaced region held.
    unsafe {
        let address = (*info).si_addr() as usize;
        let mut regions = TOUCHED.get().as_ref().into_iter().flat_map(|memory| memory.iter());
        let hit = regions.find(|it| address.wrapping_sub(it.as_ptr() as usize) < it.size());
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let is_mended = hit.is_some_and(|it| {
            libc::mmap(it.as_ptr().cast(), it.size(), it.prot(), flags, -1, 0) != libc::MAP_FAILED
        });
        HAS_FAULTED.set(true);
        if !is_mended {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

pub(crate) fn install() -> io::Result<()> {
    // SAFETY: zeros are a valid action, and the handler has the signature that its flag asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handle as *const () as usize, libc::SA_SIGINFO);
        cordage_fabric::fault::sigaction(libc::SIGBUS, Some(&action)).map(drop)
    }
}

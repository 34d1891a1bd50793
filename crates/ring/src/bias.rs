//! Letting the one thread that keeps taking a lock do so without an atomic operation.
//!
//! Such an operation waits for the thread's earlier stores, and a store to a ring waits for its line to
//! come from another core. So the favoured thread says that it is inside and checks that it is still
//! favoured, with no fence between. Anybody else ends the favour, and has the kernel run the missing fence.

use std::sync::atomic::{self, AtomicBool};

use rustix::thread::{MembarrierCommand, membarrier};

use crate::sync::{AtomicU32, AtomicU64, Ordering};

/// The turns in a row that earn the favour. They save several times what ending it costs.
const STREAK: u32 = if cfg!(loom) { 1 } else { 4096 };

/// Set in a streak once somebody has been favoured.
const SETTLED: u32 = 1 << 31;

static ALLOWED: AtomicBool = AtomicBool::new(cfg!(loom));

/// Lets this process's locks favour a thread from now on. Once there is a second thread the kernel takes
/// milliseconds to agree, so then it does nothing.
pub fn allow_bias() {
    if !ALLOWED.load(Ordering::Relaxed) && crate::process::threads() == Some(1) {
        register();
    }
}

/// Returns whether the kernel has agreed.
pub(crate) fn register() -> bool {
    let agreed = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
    ALLOWED.store(agreed, Ordering::Relaxed);
    agreed
}

/// A number, not zero, that no other running thread has.
#[cfg(not(loom))]
#[inline(always)]
pub(crate) fn this_thread() -> u64 {
    let pointer;
    // SAFETY: it reads the thread pointer, where the ABI keeps it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags, readonly, pure));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, preserves_flags, readonly, pure));
    }
    pointer
}

/// The favoured thread's half of the fence.
#[inline(always)]
fn light_fence() {
    #[cfg(loom)]
    crate::sync::fence(Ordering::SeqCst);
    atomic::compiler_fence(Ordering::SeqCst);
}

/// The other half, which interrupts the process's running threads.
fn heavy_fence() {
    crate::sync::fence(Ordering::SeqCst);
    if !cfg!(loom) && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // A filter has forbidden it since. No store stays in a processor's buffer for this long.
        ALLOWED.store(false, Ordering::Relaxed);
        let end = std::time::Instant::now() + std::time::Duration::from_millis(10);
        while std::time::Instant::now() < end {
            std::hint::spin_loop();
        }
    }
}

/// A second way into a lock. All but [`Bias::enter`] are for whoever has come in the usual way.
#[derive(Default)]
pub struct Bias {
    /// The favoured thread, or zero.
    favoured: AtomicU64,
    /// The thread whose turns are counted. Once it has been favoured no other takes its place, since it
    /// may still be about to clear `inside`.
    heir: AtomicU64,
    /// Whether the favoured thread is inside. It leaves by a release store of zero.
    pub inside: AtomicU32,
    /// The turns in a row that the heir has had.
    streak: AtomicU32,
}

impl Bias {
    /// Lets `thread` in if it is favoured, and not inside already.
    #[inline(always)]
    pub fn enter(&self, thread: u64) -> bool {
        if self.favoured.load(Ordering::Relaxed) != thread
            || self.inside.load(Ordering::Relaxed) != 0
        {
            return false;
        }
        self.inside.store(1, Ordering::Relaxed);
        light_fence();
        let favoured = self.favoured.load(Ordering::Acquire) == thread;
        if !favoured {
            self.inside.store(0, Ordering::Release);
        }
        favoured
    }

    /// Shuts the second way. Returns whether somebody may still be inside, and has to be waited for.
    #[inline(always)]
    pub fn shut(&self) -> bool {
        if self.favoured.load(Ordering::Relaxed) != 0 {
            self.revoke();
        }
        self.inside.load(Ordering::Acquire) != 0
    }

    #[cold]
    fn revoke(&self) {
        self.favoured.store(0, Ordering::Relaxed);
        heavy_fence();
    }

    /// Notes that `thread` has the lock to itself.
    #[inline(always)]
    pub fn note_turn(&self, thread: u64) {
        let streak = self.streak.load(Ordering::Relaxed);
        if self.heir.load(Ordering::Relaxed) == thread && streak & !SETTLED < STREAK {
            self.streak.store(streak + 1, Ordering::Relaxed);
        } else {
            self.end_streak(thread, streak);
        }
    }

    #[inline(never)]
    fn end_streak(&self, thread: u64, streak: u32) {
        let earned = self.heir.load(Ordering::Relaxed) == thread && ALLOWED.load(Ordering::Relaxed);
        let settled = if earned { SETTLED } else { streak & SETTLED };
        self.streak.store(settled, Ordering::Relaxed);
        if earned {
            self.favoured.store(thread, Ordering::Relaxed);
        } else if settled == 0 {
            self.heir.store(thread, Ordering::Relaxed);
        }
    }
}

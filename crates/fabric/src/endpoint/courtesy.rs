//! How an application that polls in vain lets others have its core.
//!
//! Among pollers a yield is best, since the core comes back within microseconds. A program that computes
//! keeps it for a whole time slice, though, and then a short sleep is better: a sleeper is let back in
//! as soon as it wakes.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use cordage_link::clock;

/// The empty polls between two turns given to others, and the same when there were others last time.
const EVERY: u32 = 512;
const EVERY_CROWDED: u32 = 8;
/// A yield that takes this long has let another thread run.
const CROWDED: Duration = Duration::from_micros(3);
/// Two yields that take this long, within [`SLOW_WITHIN`], are no accident.
const SLOW: Duration = Duration::from_millis(1);
const SLOW_WITHIN: Duration = Duration::from_millis(20);
/// For this long, sleeps then take the place of yields.
const SLEEPY_FOR: Duration = Duration::from_millis(100);
/// A sleep is a quarter of the wait so far, within these bounds.
const SLEEPS: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(1));

/// Threads may lose each other's updates, which costs nothing.
#[derive(Default)]
pub(super) struct Courtesy {
    crowded: AtomicBool,
    last_slow: AtomicU64,
    sleepy_until: AtomicU64,
}

impl Courtesy {
    /// How many empty polls in a row call for [`Courtesy::give_way`].
    #[inline(always)]
    pub(super) fn patience(&self) -> u32 {
        if self.crowded.load(Ordering::Relaxed) { EVERY_CROWDED } else { EVERY }
    }

    /// Whether a thread that computes has lately been keeping the core.
    pub(super) fn is_sleepy(&self, now: Duration) -> bool {
        clock::nanos(now) < self.sleepy_until.load(Ordering::Relaxed)
    }

    /// Lets others run, for a caller that has polled in vain for `waited`. If it is `relayed`, the daemon
    /// may be waiting for this core, and takes too short a turn to be noticed.
    pub(super) fn give_way(&self, waited: Duration, relayed: bool) {
        let before = clock::now();
        if self.is_sleepy(before) {
            // A peer on another core may be about to answer.
            self.crowded.store(false, Ordering::Relaxed);
            let time = (waited / 4).clamp(SLEEPS.0, SLEEPS.1);
            let _ = time.try_into().map(|time| rustix::thread::nanosleep(&time));
            return;
        }
        std::thread::yield_now();
        let after = clock::now();
        self.crowded.store(relayed || after > before + CROWDED, Ordering::Relaxed);
        if after > before + SLOW {
            let last =
                Duration::from_nanos(self.last_slow.swap(clock::nanos(after), Ordering::Relaxed));
            if before < last + SLOW_WITHIN {
                self.sleepy_until.store(clock::nanos(after + SLEEPY_FOR), Ordering::Relaxed);
            }
        }
    }
}

//! The mutex of the data path.

use std::cell::UnsafeCell;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};

const SPINS: u32 = 100;
/// How long a waiter sleeps before it first looks again, and in nanoseconds at most.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };
const LONGEST_NAP: i64 = 10_000_000;

/// A mutex whose release is a plain store, which halves its cost when nobody else wants it.
///
/// Without a fence there, the holder can miss a waiter that arrives in that very moment, so waiters
/// sleep with a timeout. There is no poisoning: a panic caught at a C border must not make every later
/// call panic.
#[derive(Default)]
pub struct Lock<T> {
    held: AtomicU32,
    wanted: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: `held` gives the value to one thread at a time, and orders their uses of it.
unsafe impl<T: Send> Sync for Lock<T> {}

/// The use of a [`Lock`]'s value.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// Shares and sends as `&mut T` does.
    value: std::marker::PhantomData<&'a mut T>,
}

impl<T> Lock<T> {
    /// A lock around `value`.
    pub const fn new(value: T) -> Self {
        Self {
            held: AtomicU32::new(0),
            wanted: AtomicBool::new(false),
            value: UnsafeCell::new(value),
        }
    }

    /// Waits for the lock.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if !take(&self.held) {
            wait(&self.held, &self.wanted);
        }
        Guard { lock: self, value: std::marker::PhantomData }
    }

    /// Takes the lock if it is free.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        take(&self.held).then(|| Guard { lock: self, value: std::marker::PhantomData })
    }
}

#[inline(always)]
fn take(held: &AtomicU32) -> bool {
    held.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).is_ok()
}

#[cold]
fn wait(held: &AtomicU32, wanted: &AtomicBool) {
    loop {
        for _ in 0..SPINS {
            if held.load(Ordering::Relaxed) == 0 && take(held) {
                return;
            }
            std::hint::spin_loop();
        }
        wanted.store(true, Ordering::SeqCst);
        // Only a release in that very moment is missed. A holder that has lost its core may stay away
        // for long, and waiters that kept looking would keep it away.
        let mut nap = NAP;
        while futex::wait(held, Flags::PRIVATE, 1, Some(&nap)) == Err(Errno::TIMEDOUT)
            && wanted.load(Ordering::Relaxed)
        {
            nap.tv_nsec = LONGEST_NAP.min(8 * nap.tv_nsec);
        }
    }
}

#[cold]
fn wake(held: &AtomicU32, wanted: &AtomicBool) {
    wanted.store(false, Ordering::Relaxed);
    let _ = futex::wake(held, Flags::PRIVATE, i32::MAX as u32);
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.held.store(0, Ordering::Release);
        if self.lock.wanted.load(Ordering::Relaxed) {
            wake(&self.lock.held, &self.lock.wanted);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held for as long as the guard lives.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above, and the guard is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> fmt::Debug for Lock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_update_is_lost_under_contention() {
        let lock = super::Lock::new(0u64);
        let add = || (0..100_000).for_each(|_| *lock.lock() += 1);
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(add)));
        assert_eq!(*lock.lock(), 400_000);
    }
}

//! The mutex of the data path.

use std::cell::UnsafeCell;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};

use crate::bias::{Bias, this_thread};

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

// SAFETY: `held`, with a `BiasedLock`'s bias, gives the value to one thread at a time, and orders their
// uses of it.
unsafe impl<T: Send> Sync for Lock<T> {}

/// The use of a [`Lock`]'s value.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// The word that says that it is held.
    word: &'a AtomicU32,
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
        acquire(&self.held, &self.wanted);
        self.guard(&self.held)
    }

    /// Takes the lock if it is free.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        take(&self.held).then(|| self.guard(&self.held))
    }

    #[inline(always)]
    fn guard<'a>(&'a self, word: &'a AtomicU32) -> Guard<'a, T> {
        Guard { lock: self, word, value: std::marker::PhantomData }
    }
}

/// A larger [`Lock`], which a thread that has long had it to itself also takes by a plain store.
#[derive(Default)]
pub struct BiasedLock<T> {
    bias: Bias,
    lock: Lock<T>,
}

impl<T> BiasedLock<T> {
    /// A lock around `value`.
    pub fn new(value: T) -> Self {
        Self { bias: Bias::default(), lock: Lock::new(value) }
    }

    /// Waits for the lock.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let (Self { bias, lock }, thread) = (self, this_thread());
        if bias.enter(thread) {
            return lock.guard(&bias.inside);
        }
        acquire_unfavoured(&lock.held, &lock.wanted, bias, thread);
        self.settle(lock.guard(&lock.held), thread)
    }

    /// Takes the lock if it is free.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let (Self { bias, lock }, thread) = (self, this_thread());
        if bias.enter(thread) {
            return Some(lock.guard(&bias.inside));
        }
        let usual = lock.try_lock().filter(|_| !bias.shut())?;
        bias.note_turn(thread);
        Some(self.settle(usual, thread))
    }

    /// Moves a thread that has just earned the favour to the second way, so that it cannot enter twice.
    #[inline(always)]
    fn settle<'a>(&'a self, usual: Guard<'a, T>, thread: u64) -> Guard<'a, T> {
        if self.bias.enter(thread) { self.lock.guard(&self.bias.inside) } else { usual }
    }
}

#[inline(always)]
fn acquire(held: &AtomicU32, wanted: &AtomicBool) {
    while !take(held) {
        wait(held, wanted);
    }
}

#[inline(never)]
fn acquire_unfavoured(held: &AtomicU32, wanted: &AtomicBool, bias: &Bias, thread: u64) {
    acquire(held, wanted);
    while bias.shut() {
        wait(&bias.inside, wanted);
    }
    bias.note_turn(thread);
}

#[inline(always)]
fn take(held: &AtomicU32) -> bool {
    held.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).is_ok()
}

/// Waits until `word` may be zero.
#[cold]
fn wait(word: &AtomicU32, wanted: &AtomicBool) {
    for _ in 0..SPINS {
        if word.load(Ordering::Relaxed) == 0 {
            return;
        }
        std::hint::spin_loop();
    }
    wanted.store(true, Ordering::SeqCst);
    // Only a release in that very moment is missed. A holder that has lost its core may stay away
    // for long, and waiters that kept looking would keep it away.
    let mut nap = NAP;
    while futex::wait(word, Flags::PRIVATE, 1, Some(&nap)) == Err(Errno::TIMEDOUT)
        && wanted.load(Ordering::Relaxed)
    {
        nap.tv_nsec = LONGEST_NAP.min(8 * nap.tv_nsec);
    }
}

#[cold]
fn wake(word: &AtomicU32, held: &AtomicU32, wanted: &AtomicBool) {
    wanted.store(false, Ordering::Relaxed);
    let _ = futex::wake(held, Flags::PRIVATE, i32::MAX as u32);
    if !std::ptr::eq(word, held) {
        let _ = futex::wake(word, Flags::PRIVATE, 1);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.word.store(0, Ordering::Release);
        if self.lock.wanted.load(Ordering::Relaxed) {
            wake(self.word, &self.lock.held, &self.lock.wanted);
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

impl<T> fmt::Debug for BiasedLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lock.fmt(f)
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

    #[test]
    fn a_holder_cannot_enter_again_on_any_turn() {
        assert!(crate::bias::register(), "the kernel refuses membarrier");
        let lock = super::BiasedLock::new(());
        for turn in 0..20_000 {
            let _held = if turn < 10_000 { lock.lock() } else { lock.try_lock().unwrap() };
            // Asking ends a favour, which so is earned again and again.
            assert!(lock.try_lock().is_none(), "turn {turn}");
        }
    }

    #[test]
    fn no_update_is_lost_when_one_thread_keeps_earning_the_favour() {
        assert!(crate::bias::register(), "the kernel refuses membarrier");
        let (lock, thread) = (super::BiasedLock::new(0u64), super::this_thread());
        let (ask, asked) = std::sync::mpsc::channel();
        let mut turns = 0;
        std::thread::scope(|scope| {
            let lock = &lock;
            scope.spawn(move || asked.iter().for_each(|()| *lock.lock() += 1));
            for _ in 0..50 {
                while !lock.bias.enter(thread) {
                    *lock.lock() += 1;
                    turns += 1;
                }
                assert!(lock.try_lock().is_none());
                lock.bias.inside.store(0, super::Ordering::Release);
                ask.send(()).unwrap();
                (0..5000).for_each(|_| *lock.lock() += 1);
                turns += 5001;
            }
            drop(ask);
        });
        assert_eq!(*lock.lock(), turns);
    }
}

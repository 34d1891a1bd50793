//! Threads that have found nothing to do.
//!
//! A thread enlists, looks once more under the locks of whatever it waits for, and then parks. Whoever
//! changes one of those things takes its lock first, so one of the two sees the other.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Thread};

use cordage_ring::Lock;

pub(crate) struct Sleepers {
    count: AtomicUsize,
    threads: Lock<Vec<Thread>>,
}

impl Sleepers {
    pub(crate) fn with_room(threads: usize) -> Self {
        Self { count: 0.into(), threads: Lock::new(Vec::with_capacity(threads)) }
    }

    /// Sleeps until woken, unless `is_due`, which is asked after enlisting. It may return early.
    pub(crate) fn sleep(&self, is_due: impl FnOnce() -> bool) {
        let me = thread::current();
        let id = me.id();
        self.change(|threads| threads.push(me));
        if !is_due() {
            thread::park();
        }
        self.change(|threads| threads.retain(|thread| thread.id() != id));
    }

    fn change<T>(&self, change: impl FnOnce(&mut Vec<Thread>) -> T) -> T {
        let mut threads = self.threads.lock();
        let result = change(&mut threads);
        self.count.store(threads.len(), Ordering::Relaxed);
        result
    }

    #[inline]
    pub(crate) fn wake_one(&self) {
        if self.count.load(Ordering::Relaxed) != 0 {
            self.change(Vec::pop).inspect(Thread::unpark);
        }
    }

    #[inline]
    pub(crate) fn wake_all(&self) {
        if self.count.load(Ordering::Relaxed) != 0 {
            self.change(|threads| threads.drain(..).for_each(|thread| thread.unpark()));
        }
    }
}

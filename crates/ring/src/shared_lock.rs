//! A mutex between processes, which the kernel releases when its holder dies.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

const BLANK: u32 = 0;
const PREPARING: u32 = 1;
const READY: u32 = 2;

/// A robust POSIX mutex in a segment. It holds addresses while it is locked, so only processes that
/// trust each other may map it.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct SharedLock {
    mutex: [AtomicU64; 7],
    state: AtomicU32,
}

const _: () = assert!(size_of::<libc::pthread_mutex_t>() <= size_of::<[AtomicU64; 7]>());

/// A [`SharedLock`], held by this thread.
#[derive(Debug)]
pub struct Held<'a>(&'a SharedLock, PhantomData<*const ()>);

impl SharedLock {
    fn mutex(&self) -> *mut libc::pthread_mutex_t {
        self.mutex.as_ptr().cast_mut().cast()
    }

    /// Makes zeroed memory a lock, unless somebody has. False while somebody else is doing so.
    pub fn prepare(&self) -> bool {
        let claim =
            self.state.compare_exchange(BLANK, PREPARING, Ordering::Acquire, Ordering::Acquire);
        if let Err(state) = claim {
            return state == READY;
        }
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised first. The mutex is large enough, aligned and ours.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(
                attributes.as_mut_ptr(),
                libc::PTHREAD_PROCESS_SHARED,
            );
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(self.mutex(), attributes.as_ptr());
        }
        self.state.store(READY, Ordering::Release);
        true
    }

    /// Waits for the lock. What it guards may be as a dead holder left it. `None` if it is no lock.
    #[inline]
    pub fn lock(&self) -> Option<Held<'_>> {
        self.take(libc::pthread_mutex_lock)
    }

    /// Takes the lock if it is free.
    pub fn try_lock(&self) -> Option<Held<'_>> {
        self.take(libc::pthread_mutex_trylock)
    }

    #[inline]
    fn take(
        &self,
        how: unsafe extern "C" fn(*mut libc::pthread_mutex_t) -> i32,
    ) -> Option<Held<'_>> {
        if self.state.load(Ordering::Acquire) != READY {
            return None;
        }
        // SAFETY: the mutex is initialised, and stays mapped while it is borrowed.
        let taken = unsafe {
            match how(self.mutex()) {
                libc::EOWNERDEAD => libc::pthread_mutex_consistent(self.mutex()) == 0,
                result => result == 0,
            }
        };
        taken.then(|| Held(self, PhantomData))
    }
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex, since a `Held` cannot be sent.
        unsafe { libc::pthread_mutex_unlock(self.0.mutex()) };
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_lock_outlives_its_holder() {
        let lock = super::SharedLock::default();
        assert!(lock.lock().is_none());
        assert!(lock.prepare() && lock.prepare());
        std::thread::scope(|scope| _ = scope.spawn(|| std::mem::forget(lock.lock())));
        let held = lock.lock();
        assert!(held.is_some() && lock.try_lock().is_none());
    }
}

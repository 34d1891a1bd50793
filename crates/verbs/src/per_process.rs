//! State of which a forked child gets its own, since a thread that it lacks may hold the parent's lock.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};

/// Null, or a leaked value with the id of the process that it is for.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&self) -> &T {
        let process = std::process::id();
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: values are never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(id, _)| *id == process) {
                return value;
            }
            // A thread that loses this race leaks one empty value.
            let fresh = Box::into_raw(Box::new((process, T::default())));
            let _ = self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}

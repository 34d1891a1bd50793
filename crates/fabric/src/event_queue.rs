//! A queue of events behind a descriptor.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cordage_transport::Lock;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::ReadWriteFlags;

/// A queue whose descriptor is readable while it holds an event, as a kernel's event file is.
#[derive(Debug)]
pub struct EventQueue<T> {
    events: Lock<VecDeque<T>>,
    /// A semaphore that counts the events.
    count: OwnedFd,
}

impl<T> EventQueue<T> {
    /// An empty queue.
    pub fn new() -> io::Result<Self> {
        let count = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?;
        Ok(Self { events: Lock::new(VecDeque::with_capacity(4)), count })
    }

    /// Appends an event.
    pub fn push(&self, event: T) {
        self.events.lock().push_back(event);
        // Outside the lock, which the woken thread wants at once. The count cannot overflow.
        let _ = rustix::io::write(&self.count, &1u64.to_ne_bytes());
    }

    /// Whether it holds no event.
    pub fn is_empty(&self) -> bool {
        self.events.lock().is_empty()
    }

    /// Takes the oldest event. Like `read`, it waits unless the descriptor has `O_NONBLOCK`, and fails
    /// with `EINTR` on a signal without `SA_RESTART`.
    pub fn pop(&self) -> io::Result<T> {
        self.pop_with(|event| event)
    }

    /// The same, but passes the event to `take` while the queue is locked. Once [`Self::remove`] has
    /// returned, each event has thus been either removed or seen by `take`.
    pub fn pop_with<R>(&self, take: impl FnOnce(T) -> R) -> io::Result<R> {
        loop {
            rustix::io::read(&self.count, &mut [0; 8])?;
            let mut events = self.events.lock();
            if let Some(event) = events.pop_front() {
                return Ok(take(event));
            }
        }
    }

    /// Takes the oldest event, for a caller that has itself waited by reading eight bytes from the
    /// descriptor. `None` means that the event has been removed since.
    pub fn pop_after_read(&self) -> Option<T> {
        self.events.lock().pop_front()
    }

    /// Takes out the events that `unwanted` picks, and returns them in order.
    pub fn remove(&self, mut unwanted: impl FnMut(&T) -> bool) -> Vec<T> {
        let (mut events, mut removed) = (self.events.lock(), Vec::new());
        for _ in 0..events.len() {
            match events.pop_front() {
                Some(event) if unwanted(&event) => removed.push(event),
                kept => events.extend(kept),
            }
        }
        for _ in &removed {
            // If a reader has taken the count first, it finds no event and waits again.
            let into = &mut [0; 8];
            let into = &mut [IoSliceMut::new(into)];
            let _ = rustix::io::preadv2(&self.count, into, u64::MAX, ReadWriteFlags::NOWAIT);
        }
        removed
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.count.as_fd()
    }
}

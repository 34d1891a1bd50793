//! A completion queue's entries.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use cordage_ring::BiasedLock;
use cordage_transport::{Completion, Guard, Slots, Status};

use super::{AsyncEvent, Reporter};
use crate::error::{Error, Result};
use cordage_link::clock;
use cordage_link::mailbox::Mailbox;
use rustix::thread::futex::{self, Timespec};

/// A send queue's place among those that report here, and how many of its requests had finished.
pub(crate) type Receipt = (u32, u32);
/// The receipt of a receive.
pub(crate) const NO_RECEIPT: Receipt = (u32::MAX, 0);

/// Which completion raises an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Armed {
    #[default]
    No,
    Solicited,
    Any,
}

#[derive(Debug, Default)]
struct Entries {
    queue: Slots<(Completion, Receipt)>,
    capacity: usize,
    armed: Armed,
    /// Whether threads sleep until there is a completion: one in a mailbox's bed, and how many others.
    awaited: bool,
    bed: Option<Mailbox>,
    sleepers: u32,
    overrun: bool,
    /// For each send queue, the count that tells it which of its requests have been reaped.
    senders: Vec<Option<Arc<AtomicU32>>>,
    vacant: Vec<u32>,
}

#[derive(Debug)]
pub(crate) struct Completions {
    entries: BiasedLock<Entries>,
    /// The queue's length, so that finding it empty takes no lock.
    len: AtomicU32,
    /// Counts the times that sleepers were woken. Those that have no bed sleep on it.
    wakes: AtomicU32,
    timestamps: bool,
    /// Whether a completion for a full queue takes the place of the oldest, and is no error.
    overwrite: bool,
    pub(crate) channel: Reporter<u64>,
    pub(crate) events: Reporter<AsyncEvent>,
}

impl Completions {
    pub(crate) fn new(
        capacity: u32,
        (timestamps, overwrite): (bool, bool),
        channel: Reporter<u64>,
        events: Reporter<AsyncEvent>,
    ) -> Self {
        // It grows to the depth in use, which keeps a large queue's working set small.
        let entries =
            BiasedLock::new(Entries { capacity: capacity as usize, ..Entries::default() });
        Self { entries, len: 0.into(), wakes: 0.into(), timestamps, overwrite, channel, events }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed) as usize
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.entries.lock().capacity as u32
    }

    /// Appends a completion; false if the queue has overrun.
    #[inline(always)]
    pub(crate) fn push(
        &self,
        mut completion: Completion,
        receipt: Receipt,
        solicited: bool,
    ) -> bool {
        if self.timestamps {
            completion.timestamp = clock::nanos(clock::now());
        }
        let mut entries = self.entries.lock();
        if !self.has_room(&mut entries) {
            return false;
        }
        *entries.queue.push() = (completion, receipt);
        self.announce(entries, solicited || completion.status != Status::Success);
        true
    }

    /// The same for receives that succeeded, and were not solicited. Returns how many there was room for.
    #[inline(always)]
    pub(crate) fn push_receives(&self, completions: impl Iterator<Item = Completion>) -> usize {
        let timestamp = if self.timestamps { clock::nanos(clock::now()) } else { 0 };
        let (mut entries, mut count) = (self.entries.lock(), 0);
        for mut completion in completions {
            if !self.has_room(&mut entries) {
                break;
            }
            completion.timestamp = timestamp;
            *entries.queue.push() = (completion, NO_RECEIPT);
            count += 1;
        }
        if count > 0 {
            self.announce(entries, false);
        }
        count
    }

    #[inline(always)]
    fn has_room(&self, entries: &mut Entries) -> bool {
        entries.queue.len() < entries.capacity && !entries.overrun || self.make_room(entries)
    }

    /// Tells whoever waits that there are new completions.
    #[inline(always)]
    fn announce<'a>(&'a self, mut entries: Guard<'a, Entries>, urgent: bool) {
        self.len.store(entries.queue.len() as u32, Ordering::Relaxed);
        if entries.awaited {
            entries = self.wake(entries);
        }
        if entries.armed >= if urgent { Armed::Solicited } else { Armed::Any } {
            entries.armed = Armed::No;
            drop(entries);
            self.channel.report(|tag| tag);
        }
    }

    /// Wakes the sleepers, with the lock let go meanwhile, since they want it at once.
    #[cold]
    fn wake<'a>(&'a self, mut entries: Guard<'a, Entries>) -> Guard<'a, Entries> {
        let (bed, others) = (entries.bed.take(), entries.sleepers > 0);
        entries.awaited = false;
        self.wakes.fetch_add(1, Ordering::Relaxed);
        drop(entries);
        bed.inspect(|bed| _ = bed.wake());
        if others {
            let _ = futex::wake(&self.wakes, futex::Flags::PRIVATE, i32::MAX as u32);
        }
        self.entries.lock()
    }

    /// Sleeps until there may be a completion, in the bed if the caller has taken one. `prepare` runs
    /// when none can be missed any more.
    pub(crate) fn sleep(&self, bed: Option<&Mailbox>, timeout: Duration, prepare: impl FnOnce()) {
        let mut entries = self.entries.lock();
        let (wakes, ready) = (self.wakes.load(Ordering::Relaxed), entries.queue.len() > 0);
        entries.awaited = true;
        entries.sleepers += u32::from(bed.is_none());
        entries.bed = bed.cloned().or(entries.bed.take());
        drop(entries);
        prepare();
        let timeout = Timespec::try_from(if ready { Duration::ZERO } else { timeout }).ok();
        match bed {
            Some(bed) => bed.sleep(timeout.as_ref()),
            None => _ = futex::wait(&self.wakes, futex::Flags::PRIVATE, wakes, timeout.as_ref()),
        }
        let mut entries = self.entries.lock();
        entries.sleepers -= u32::from(bed.is_none());
        if bed.is_some() {
            entries.bed = None;
        }
        entries.awaited &= entries.sleepers > 0 || entries.bed.is_some();
    }

    #[cold]
    fn make_room(&self, entries: &mut Entries) -> bool {
        if self.overwrite {
            entries.pop();
        } else if !std::mem::replace(&mut entries.overrun, true) {
            crate::explain::overrun(entries.capacity);
            self.events.report(AsyncEvent::Overrun);
        }
        self.overwrite
    }

    /// Passes up to `max` completions to `each`, and returns how many.
    #[inline(always)]
    pub(crate) fn pop(&self, max: usize, mut each: impl FnMut(&Completion)) -> usize {
        if self.len() == 0 {
            return 0;
        }
        let mut entries = self.entries.lock();
        let count = max.min(entries.queue.len());
        for _ in 0..count {
            entries.pop().into_iter().for_each(&mut each);
        }
        self.len.store(entries.queue.len() as u32, Ordering::Relaxed);
        count
    }

    pub(crate) fn arm(&self, armed: Armed) {
        let mut entries = self.entries.lock();
        entries.armed = entries.armed.max(armed);
    }

    pub(crate) fn resize(&self, wanted: u32, capacity: u32) -> Result<()> {
        let mut entries = self.entries.lock();
        if entries.queue.len() > wanted as usize {
            return Err(Error::invalid("the queue holds more completions than the new size"));
        }
        entries.capacity = capacity as usize;
        Ok(())
    }

    /// Gives a send queue its place in receipts.
    pub(crate) fn add_sender(&self, reaped: Arc<AtomicU32>) -> u32 {
        let mut entries = self.entries.lock();
        let place = entries.vacant.pop().unwrap_or_else(|| {
            entries.senders.push(None);
            entries.senders.len() as u32 - 1
        });
        entries.senders[place as usize] = Some(reaped);
        place
    }

    pub(crate) fn remove_sender(&self, place: u32) {
        let mut entries = self.entries.lock();
        entries.senders[place as usize] = None;
        entries.vacant.push(place);
    }

    pub(crate) fn has_success_of(&self, qp: u32) -> bool {
        let queue = &self.entries.lock().queue;
        (0..queue.len()).any(|at| (queue[at].0.qp, queue[at].0.status) == (qp, Status::Success))
    }

    /// Discards a queue pair's completions, whose identifiers may be about to dangle.
    pub(crate) fn purge(&self, qp: u32) {
        let mut entries = self.entries.lock();
        for _ in 0..entries.queue.len() {
            if let Some(&mut entry) = entries.queue.pop().filter(|entry| entry.0.qp != qp) {
                *entries.queue.push() = entry;
            }
        }
        self.len.store(entries.queue.len() as u32, Ordering::Relaxed);
    }
}

impl Entries {
    #[inline(always)]
    fn pop(&mut self) -> Option<&Completion> {
        let &mut (ref completion, (sender, finished)) = self.queue.pop()?;
        if let Some(Some(reaped)) = self.senders.get(sender as usize) {
            reaped.store(finished, Ordering::Relaxed);
        }
        Some(completion)
    }
}

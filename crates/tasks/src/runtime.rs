//! A runtime: its threads, and what they share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::thread::JoinHandle;

use cordage_ring::Lock;

use crate::agent::{Agency, Scheduling};
use crate::builder::Builder;
use crate::error::{Error, Ledger, Result};
use crate::generator::{Generator, Scratch};
use crate::hand::Hand;
use crate::kind::{Kind, Processors};
use crate::recording::{Recorder, Recording};
use crate::slots::Slots;
use crate::statistics::{Miss, Statistics};
use crate::system::System;

pub(crate) type OnMiss = Box<dyn Fn(&Miss) + Send + Sync>;

/// Keeps what is written often away from what is read for every task.
#[repr(align(128))]
pub(crate) struct Apart<T>(pub(crate) T);

impl<T> std::ops::Deref for Apart<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

pub(crate) struct Shared {
    pub(crate) kinds: Vec<Processors>,
    pub(crate) slots: Slots,
    /// Whether a thread may run a task's successor without queueing it, and tell barriers of its tasks in
    /// batches. Either could let a lesser task run first.
    pub(crate) is_relaxed: bool,
    pub(crate) agency: Option<Agency>,
    pub(crate) recorder: Option<Recorder>,
    pub(crate) on_miss: Option<OnMiss>,
    pub(crate) stopping: AtomicBool,
    pub(crate) next_serial: Apart<AtomicU64>,
    pub(crate) statistics: Apart<Lock<Statistics>>,
    pub(crate) scratch: Apart<Lock<Vec<Scratch>>>,
}

impl Shared {
    #[inline]
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    #[cold]
    pub(crate) fn wake_generators(&self) {
        self.kinds.iter().for_each(|kind| kind.generators.wake_all());
    }

    #[cold]
    pub(crate) fn report(&self, miss: Miss) {
        // A panic there has been printed, and must not cost the worker.
        crate::error::regardless(|| self.on_miss.iter().for_each(|call| call(&miss)));
        self.statistics.lock().note(miss);
    }
}

/// Pools of workers, and a pool of tasks for them. Dropping it ends the workers.
pub struct Runtime {
    pub(crate) shared: Arc<Shared>,
    /// In the order of their tracks.
    pub(crate) threads: Vec<JoinHandle<()>>,
}

/// A track for the calling thread, above those of any runtime's own.
fn callers_track() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1 << 20);
    thread_local!(static TRACK: u32 = NEXT.fetch_add(1, Ordering::Relaxed));
    TRACK.with(|track| *track)
}

impl Runtime {
    /// The settings for a runtime, at their defaults.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Calls `generator` on this thread, and then works for the first pool's kind until every task has
    /// ended. Several threads may do this at once.
    ///
    /// The error is the generator's own, or else [`Error::Failed`] if a task has failed.
    pub fn run<'env, T>(
        &self,
        generator: impl for<'s> FnOnce(&mut System<'s, 'env>) -> Result<T>,
    ) -> Result<T> {
        let ledger = Ledger::default();
        let mut hand = Hand::new(self.shared.clone(), callers_track(), 0, 0);
        let result = generator(&mut System::new(Generator::new(&mut hand, &ledger, None)));
        match result {
            // More may have failed since.
            Ok(_) | Err(Error::Failed(_)) => ledger.check().and(result),
            Err(error) => Err(error),
        }
    }

    /// The kind of the pools that have this name.
    pub fn kind(&self, name: &str) -> Result<Kind> {
        let names = || self.shared.kinds.iter().map(|kind| &kind.name);
        let index = names().position(|known| known == name).ok_or_else(|| {
            Error::invalid(format!(
                "no pool is of kind {name:?}, only {:?}",
                Vec::from_iter(names())
            ))
        })?;
        Ok(Kind(index as u8))
    }

    /// The counts so far.
    pub fn statistics(&self) -> Statistics {
        self.shared.statistics.lock().clone()
    }

    /// What has been [recorded](Builder::record), which then starts afresh.
    pub fn take_recording(&self) -> Recording {
        let name = |thread: &JoinHandle<()>| thread.thread().name().unwrap_or_default().to_owned();
        let names = self.threads.iter().map(name).collect();
        self.shared.recorder.as_ref().map(|recorder| recorder.take(names)).unwrap_or_default()
    }

    /// Where agents attach, if the runtime was [built for one](Builder::agent).
    pub fn host(&self) -> Option<&cordage_agent::Host<Scheduling>> {
        self.shared.agency.as_ref().map(|agency| &agency.host)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.shared.agency.iter().for_each(Agency::interrupt);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

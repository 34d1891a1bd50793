//! The tasks, cores and threads of a scheduler. Its lock is taken after a queue's, and under a shield.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use super::preempt::{Desk, Switch};
use super::{MAX_THREADS, worker};
use crate::Account;
use crate::cores::{Core, FIRST_TASK, Guard, publish_ready, set_of};

pub(super) type Job = Box<dyn FnOnce() + Send>;
pub(super) type Handler = Arc<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

/// A thread. It has a core, or a task that waits for one, or is spare.
pub(super) struct Worker {
    pub(super) switch: Switch,
    /// The task that it has, or had last.
    pub(super) task: AtomicU64,
    pinned: AtomicUsize,
}

impl Worker {
    /// Moves the thread, which has started, to a core.
    pub(super) fn pin(&self, cpu: usize) {
        if self.pinned.swap(cpu, Ordering::Relaxed) != cpu {
            let thread = rustix::thread::Pid::from_raw(self.switch.thread());
            // A core that has been taken away leaves the thread where it was.
            let _ = rustix::thread::sched_setaffinity(thread, &set_of(&[cpu]));
        }
    }
}

pub(super) enum Body {
    Fresh(Job),
    Started(Arc<Worker>),
}

#[derive(Default)]
pub(super) struct Seat {
    /// The task that runs here, since when, and on which thread.
    pub(super) running: Option<(Account, Instant, Arc<Worker>)>,
    /// Whether the agent was last told that a task runs here.
    pub(super) shown_busy: bool,
}

#[derive(Default)]
pub(super) struct Table {
    pub(super) ready: HashMap<u64, (Account, Body)>,
    pub(super) seats: Vec<Seat>,
    pub(super) spares: Vec<Arc<Worker>>,
    threads: Vec<JoinHandle<()>>,
    pub(super) handler: Option<Handler>,
    accounts: u64,
    /// The tasks that have not ended.
    pub(super) live: usize,
    /// Whether the scheduler waits for its last task, and whether that has ended.
    pub(super) closing: bool,
    pub(super) closed: bool,
}

impl Table {
    pub(super) fn open_account(&mut self, objective: Option<Duration>) -> Account {
        self.accounts += 1;
        self.live += 1;
        Account { id: FIRST_TASK + self.accounts, objective, ran: Duration::ZERO }
    }

    pub(super) fn make_ready(&mut self, guard: &mut Guard<'_>, account: Account, body: Body) {
        self.ready.insert(account.id, (account, body));
        publish_ready(guard, account);
        self.review(guard);
    }

    /// Tells the watchdog whether a core is idle while a task waits.
    pub(super) fn review(&self, guard: &mut Guard<'_>) {
        let idle = || self.seats.iter().any(|seat| seat.running.is_none());
        guard.expect_decision(!self.ready.is_empty() && idle());
    }

    /// Takes the running task off a core, and charges it for its turn.
    pub(super) fn unseat(&mut self, core: usize) -> Option<(Account, Arc<Worker>)> {
        let (mut account, since, worker) = self.seats[core].running.take()?;
        account.ran += since.elapsed();
        Some((account, worker))
    }
}

pub(super) struct Shared {
    pub(super) cores: Vec<Core>,
    pub(super) spin: Duration,
    table: Mutex<Table>,
    /// Says that no task is left, while closing.
    pub(super) drained: Condvar,
    pub(super) desks: Arc<[Desk]>,
}

impl Shared {
    pub(super) fn new(cores: Vec<Core>, spin: Duration) -> Arc<Self> {
        let seats = cores.iter().map(|_| Seat::default()).collect();
        let table = Mutex::new(Table { seats, ..Table::default() });
        let desks = cores.iter().map(|_| Desk::default()).collect();
        Arc::new(Self { cores, spin, table, drained: Condvar::new(), desks })
    }

    pub(super) fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives a core to a spare thread, or a new one. The caller wakes it, best after unlocking.
    pub(super) fn staff(
        self: &Arc<Self>,
        table: &mut Table,
        core: usize,
    ) -> io::Result<Arc<Worker>> {
        let worker = match table.spares.pop() {
            Some(worker) => worker,
            None if table.threads.len() >= MAX_THREADS => {
                return Err(io::Error::other("the scheduler has all the threads that it may"));
            }
            None => {
                let switch = Switch::new(self.desks.clone());
                let worker = Arc::new(Worker { switch, task: 0.into(), pinned: usize::MAX.into() });
                let (shared, own) = (self.clone(), worker.clone());
                let run = move || worker::live(shared, own);
                table.threads.push(Builder::new().name("task".into()).spawn(run)?);
                worker
            }
        };
        worker.switch.release(core);
        Ok(worker)
    }

    /// Waits for the tasks, tells the threads to end, and returns the workers'.
    pub(super) fn close(&self) -> Vec<JoinHandle<()>> {
        let mut table = self.table();
        table.closing = true;
        let drained = self.drained.wait_while(table, |table| table.live > 0);
        let mut table = drained.unwrap_or_else(PoisonError::into_inner);
        table.closed = true;
        for spare in table.spares.drain(..) {
            spare.switch.release(0);
            spare.switch.wake();
        }
        let threads = std::mem::take(&mut table.threads);
        drop(table);
        for core in &self.cores {
            core.work.interrupt();
            core.interrupts.interrupt();
        }
        self.desks.iter().for_each(Desk::ask);
        threads
    }
}

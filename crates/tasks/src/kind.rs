//! The ready work of one kind of processor, and the threads that wait for it.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::limits::MAX_DEPTH;
use crate::node::{NodeRef, Role};
use crate::queue::{Policy, Queue};
use crate::sleepers::Sleepers;

/// A kind of processor: all the pools that were given one name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Kind(pub(crate) u8);

pub(crate) struct Processors {
    pub(crate) name: String,
    /// The first is for threads that are not this kind's workers. First come, first served, each worker has
    /// one more. Any other policy holds across the kind, so they all share the first.
    pub(crate) queues: Vec<Queue>,
    /// Systems that are ready to generate, by depth. A generator that waits takes only deeper ones, which
    /// bounds its stack and still leaves the deepest able to go on.
    systems: Vec<Queue>,
    waiting_systems: AtomicUsize,
    /// The calls that a remote pool may take, if the kind has one.
    pub(crate) calls: Option<Queue>,
    /// Whether any thread runs closures of this kind.
    pub(crate) is_local: bool,
    /// The connections to remote pools that stand.
    pub(crate) connected: AtomicUsize,

    pub(crate) workers: Sleepers,
    /// Generators that wait for something, and work meanwhile.
    pub(crate) generators: Sleepers,
    pub(crate) couriers: Sleepers,
}

/// How many threads of each sort a kind has.
#[derive(Clone, Copy)]
pub(crate) struct Staff {
    pub(crate) workers: usize,
    pub(crate) couriers: usize,
    /// The threads that call `run` work for this kind.
    pub(crate) callers: bool,
}

impl Processors {
    pub(crate) fn new(name: String, staff: Staff, policy: Policy, capacity: usize) -> Self {
        // Generators' spare nodes come on top of the pool's.
        let room = capacity + 64;
        let queues = 1 + if policy == Policy::Fifo { staff.workers } else { 0 };
        Self {
            name,
            queues: (0..queues).map(|_| Queue::new(policy, room)).collect(),
            systems: (0..MAX_DEPTH).map(|_| Queue::new(policy, 0)).collect(),
            waiting_systems: 0.into(),
            calls: (staff.couriers > 0).then(|| Queue::new(policy, room)),
            is_local: staff.callers || staff.workers > 0,
            connected: 0.into(),
            workers: Sleepers::with_room(staff.workers),
            generators: Sleepers::with_room(staff.workers + 1),
            couriers: Sleepers::with_room(staff.couriers),
        }
    }

    /// Adds a ready node, by default to the queue with this index.
    #[inline]
    pub(crate) fn offer(&self, node: NodeRef, queue: usize) {
        match (node.role.get(), &self.calls) {
            (Role::System, _) => {
                self.waiting_systems.fetch_add(1, Ordering::Relaxed);
                self.systems[usize::from(node.depth.get())].push(node);
            }
            (Role::Call, Some(calls)) => {
                calls.push(node);
                self.couriers.wake_one();
            }
            _ => self.queues[queue].push(node),
        }
        self.announce();
    }

    /// A generator that is woken may not be able to take the work, so it never stands in for a worker.
    #[inline]
    pub(crate) fn announce(&self) {
        self.workers.wake_one();
        self.generators.wake_all();
    }

    /// The deepest ready system that is inside at least `depth` others.
    #[inline]
    pub(crate) fn system(&self, depth: usize) -> Option<NodeRef> {
        if self.waiting_systems.load(Ordering::Relaxed) == 0 {
            return None;
        }
        let system = self.systems[depth..].iter().rev().find_map(Queue::pop)?;
        self.waiting_systems.fetch_sub(1, Ordering::Relaxed);
        Some(system)
    }

    /// Whether anything is left that can run a call.
    pub(crate) fn has_processors(&self) -> bool {
        self.is_local || self.connected.load(Ordering::SeqCst) > 0
    }

    /// The last look before sleeping.
    pub(crate) fn has_work(&self, depth: usize) -> bool {
        let mut queues = self.queues.iter().chain(&self.systems[depth..]).chain(&self.calls);
        queues.any(|queue| !queue.is_empty())
    }
}

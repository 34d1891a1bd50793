//! Scheduling by an agent: a process anywhere on the fabric that chooses which ready task runs next.
//!
//! The runtime publishes each ready task, and a vacancy for each thread. A transaction that is guarded by a
//! task and a vacancy of its kind stages that task, and the vacancy returns when the task starts. So each
//! thread's next task is chosen while it runs the present one. Generators, and calls of a kind that has a
//! remote pool, do not wait for the agent.
//!
//! ```no_run
//! use cordage_tasks::agent::Ranked;
//!
//! // The shortest task first.
//! let mut policy = Ranked::by(|task| task.worst_case);
//! let why = cordage_agent::Agent::from_env()?.run(&mut policy);
//! # Ok::<(), cordage_agent::Error>(())
//! ```

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use cordage_agent::{
    Agent, Event, Host, HostOptions, Outcome, Protocol, Queue, QueueGuard, QueueId, QueueKind,
    Stamp, Wake,
};
use cordage_ring::Lock;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::node::{NodeRef, Role};
use crate::queue::Policy;
use crate::runtime::Shared;

/// The protocol between a runtime and its agent. A decision says nothing beyond its two guards: the task,
/// then the vacancy.
pub struct Scheduling;

impl Protocol for Scheduling {
    const NAME: &'static str = "tasks/1";
    type State = Resource;
    type Message = ();
    type Decision = ();
    type Reply = ();
}

/// What a runtime publishes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Resource {
    /// A task whose predecessors have finished.
    Ready(ReadyTask),
    /// Room for one task of the kind with this index.
    Vacancy(u8),
}

/// A ready task, as an agent sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReadyTask {
    /// Its name, which may be empty.
    pub name: String,
    /// Its kind's index, in the order in which the pools named them.
    pub kind: u8,
    /// Its priority.
    pub priority: i32,
    /// Its deadline, counted from the runtime's start, since hosts share no clock.
    pub deadline: Option<Duration>,
    /// Its worst-case time.
    pub worst_case: Option<Duration>,
    /// When it became ready, counted in the same way.
    pub ready: Duration,
}

/// An agent's policy that runs the task with the least key first, and among equals the oldest.
pub struct Ranked<K, F> {
    key: F,
    /// By kind, key and resource.
    tasks: BTreeMap<(u8, Option<K>, u64), Stamp>,
    places: HashMap<u64, (u8, Option<K>, u64)>,
    vacancies: BTreeMap<u64, (u8, QueueId, Stamp)>,
}

impl<K: Ord + Clone + Send, F: FnMut(&ReadyTask) -> K + Send> Ranked<K, F> {
    /// Ranks each task once, when it becomes ready.
    pub fn by(key: F) -> Self {
        Self { key, tasks: BTreeMap::new(), places: HashMap::new(), vacancies: BTreeMap::new() }
    }
}

impl<K, F> cordage_agent::Policy<Scheduling> for Ranked<K, F>
where
    K: Ord + Clone + Send,
    F: FnMut(&ReadyTask) -> K + Send,
{
    fn observe(&mut self, event: Event<Scheduling>) {
        match event {
            Event::Published { stamp, state: Resource::Ready(task), .. } => {
                let place = (task.kind, Some((self.key)(&task)), stamp.resource);
                self.places.insert(stamp.resource, place.clone());
                self.tasks.insert(place, stamp);
            }
            Event::Published { queue, stamp, state: Resource::Vacancy(kind) } => {
                self.vacancies.insert(stamp.resource, (kind, queue, stamp));
            }
            Event::Retracted(resource) => {
                self.vacancies.remove(&resource);
                self.places.remove(&resource).map(|place| self.tasks.remove(&place));
            }
            _ => {}
        }
    }

    fn decide(&mut self, agent: &mut Agent<Scheduling>) -> cordage_agent::Result<Option<Instant>> {
        for (resource, (kind, queue, vacancy)) in std::mem::take(&mut self.vacancies) {
            let first = self.tasks.range((kind, None, 0)..).next().filter(|(at, _)| at.0 == kind);
            match first.map(|(place, stamp)| (place.clone(), *stamp)) {
                Some((place, task)) => {
                    self.tasks.remove(&place);
                    agent.create(queue, &[task, vacancy], &())?;
                    agent.commit(queue, Wake::Yes)?;
                }
                None => _ = self.vacancies.insert(resource, (kind, queue, vacancy)),
            }
        }
        Ok(None)
    }
}

/// What is published, by resource. It is changed under the host's lock.
#[derive(Default)]
struct Books {
    last: u64,
    tasks: HashMap<u64, NodeRef>,
    vacancies: HashMap<u64, u8>,
    /// By kind: how many tasks, and how many vacancies.
    counts: BTreeMap<u8, [usize; 2]>,
}

impl Books {
    fn publish(&mut self, queue: &mut QueueGuard<'_, Scheduling>, resource: Resource) -> u64 {
        let (kind, which) = match &resource {
            Resource::Ready(task) => (task.kind, 0),
            Resource::Vacancy(kind) => (*kind, 1),
        };
        self.last += 1;
        self.counts.entry(kind).or_default()[which] += 1;
        queue.publish(self.last, resource).expect("a resource is far below the size limit");
        self.tell_watchdog(queue);
        self.last
    }

    fn open_vacancy(&mut self, queue: &mut QueueGuard<'_, Scheduling>, kind: u8) {
        let resource = self.publish(queue, Resource::Vacancy(kind));
        self.vacancies.insert(resource, kind);
    }

    /// The task that a transaction stages, if its guards are a task and a vacancy of one kind.
    fn fill(
        &mut self,
        queue: &mut QueueGuard<'_, Scheduling>,
        guards: &[Stamp],
    ) -> Option<NodeRef> {
        let [task, vacancy] = <[Stamp; 2]>::try_from(guards).ok()?.map(|guard| guard.resource);
        let kind = self.tasks.get(&task)?.kind.get();
        self.vacancies.get(&vacancy).filter(|vacant| **vacant == kind)?;
        self.counts.entry(kind).and_modify(|counts| *counts = counts.map(|count| count - 1));
        [task, vacancy].into_iter().for_each(|resource| queue.retract(resource));
        self.tell_watchdog(queue);
        self.vacancies.remove(&vacancy);
        self.tasks.remove(&task)
    }

    fn tell_watchdog(&self, queue: &mut QueueGuard<'_, Scheduling>) {
        queue.expect_decision(self.counts.values().any(|counts| !counts.contains(&0)));
    }
}

/// A runtime's side of the protocol.
pub(crate) struct Agency {
    queue: Queue<Scheduling>,
    pub(crate) host: Host<Scheduling>,
    books: Lock<Books>,
    origin: Instant,
}

impl Agency {
    /// `threads` is by kind.
    pub(crate) fn new(
        options: &HostOptions,
        fallback: Policy,
        threads: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        let key = move |task: &ReadyTask| {
            let deadline = task.deadline.filter(|_| fallback == Policy::EarliestDeadline);
            let priority = if fallback == Policy::Fifo { 0 } else { task.priority };
            (deadline.is_none(), deadline, Reverse(priority))
        };
        let host = Host::new(options, move || Ok(Ranked::by(key)));
        let host = host.map_err(|error| Error::invalid(error.to_string()))?;
        let (queue, mut books) = (host.create_queue(QueueKind::InPlace), Books::default());
        for (kind, threads) in threads.enumerate() {
            (0..threads).for_each(|_| books.open_vacancy(&mut queue.lock(), kind as u8));
        }
        Ok(Self { queue, host, books: Lock::new(books), origin: Instant::now() })
    }

    fn governs(shared: &Shared, node: NodeRef) -> bool {
        let is_local = shared.kinds[usize::from(node.kind.get())].calls.is_none();
        node.role.get() == Role::Task || node.role.get() == Role::Call && is_local
    }

    /// Takes a ready node, unless it is not the agent's to place.
    #[inline(never)]
    pub(crate) fn submit(&self, shared: &Shared, node: NodeRef) -> bool {
        if !Self::governs(shared, node) {
            return false;
        }
        let properties = node.properties().unwrap_or_default();
        let task = ReadyTask {
            name: properties.name.to_string(),
            kind: node.kind.get(),
            priority: properties.priority,
            deadline: properties.deadline.map(|deadline| deadline - self.origin),
            worst_case: properties.worst_case,
            ready: self.origin.elapsed(),
        };
        let (mut queue, mut books) = (self.queue.lock(), self.books.lock());
        let resource = books.publish(&mut queue, Resource::Ready(task));
        books.tasks.insert(resource, node);
        true
    }

    #[inline(never)]
    pub(crate) fn started(&self, shared: &Shared, node: NodeRef) {
        if Self::governs(shared, node) {
            let mut queue = self.queue.lock();
            self.books.lock().open_vacancy(&mut queue, node.kind.get());
        }
    }

    pub(crate) fn interrupt(&self) {
        self.queue.interrupt();
    }

    /// The life of the thread that applies decisions.
    pub(crate) fn apply(shared: &Shared) {
        let Some(agency) = &shared.agency else { return };
        while !shared.is_stopping() {
            agency.queue.wait(None);
            let mut queue = agency.queue.lock();
            while let Some(transaction) = queue.poll() {
                let Some(node) = agency.books.lock().fill(&mut queue, &transaction.guards) else {
                    queue.reject(
                        transaction.ticket,
                        "the guards are not a task and a vacancy of its kind",
                    );
                    continue;
                };
                // An empty reply cannot be too large.
                let _ = queue.finish(transaction.ticket, Outcome::Applied(()));
                shared.statistics.lock().agent_decisions += 1;
                shared.kinds[usize::from(node.kind.get())].offer(node, 0);
            }
        }
    }
}

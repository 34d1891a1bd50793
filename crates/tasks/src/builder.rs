//! A runtime's settings, and starting its threads.

use std::sync::{Arc, mpsc};
use std::{io, thread};

use cordage_agent::HostOptions;
use cordage_ring::Lock;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::agent::Agency;
use crate::error::{Error, Result};
use crate::hand::Hand;
use crate::kind::{Processors, Staff};
use crate::limits::{MAX_CAPACITY, MAX_KINDS, MAX_THREADS};
use crate::queue::Policy;
use crate::recording::Recorder;
use crate::remote::{Courier, RemotePool};
use crate::runtime::{Apart, OnMiss, Runtime, Shared};
use crate::slots::Slots;
use crate::statistics::{Miss, Statistics};

/// Threads of this process that run one kind of task.
#[derive(Clone, Debug)]
pub struct Pool {
    kind: String,
    threads: usize,
    cores: Vec<usize>,
}

impl Pool {
    /// The first pool may have no thread, since the caller of [`Runtime::run`] works for its kind.
    pub fn new(kind: &str, threads: usize) -> Self {
        Self { kind: kind.into(), threads, cores: Vec::new() }
    }

    /// Pins each thread to one of these cores, in turn.
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.cores = cores.into_iter().collect();
        self
    }
}

/// The settings for a [`Runtime`].
#[must_use]
pub struct Builder {
    pools: Vec<Pool>,
    remote: Vec<RemotePool>,
    policy: Policy,
    agent: Option<HostOptions>,
    capacity: usize,
    record: usize,
    on_miss: Option<OnMiss>,
}

impl Default for Builder {
    fn default() -> Self {
        let (pools, remote, policy, agent, record, on_miss) = Default::default();
        Self { pools, remote, policy, agent, capacity: 4096, record, on_miss }
    }
}

impl Builder {
    /// Adds a pool. Without one there is a pool of kind `cpu`, with a thread for every core but the caller's.
    pub fn pool(mut self, pool: Pool) -> Self {
        self.pools.push(pool);
        self
    }

    /// Adds a pool in another process.
    pub fn remote_pool(mut self, pool: RemotePool) -> Self {
        self.remote.push(pool);
        self
    }

    /// Chooses the order of ready tasks.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// Leaves that order to an [agent](crate::agent). The policy then decides while there is none.
    pub fn agent(mut self, options: HostOptions) -> Self {
        self.agent = Some(options);
        self
    }

    /// Sets how many tasks may be unfinished: 4,096 by default, of 448 bytes each.
    pub fn capacity(mut self, tasks: usize) -> Self {
        self.capacity = tasks;
        self
    }

    /// Keeps a [record](Runtime::take_recording) of up to this many tasks, which slows them and allocates.
    pub fn record(mut self, tasks: usize) -> Self {
        self.record = tasks;
        self
    }

    /// Has the thread that finishes a task call `report` if the task is late.
    pub fn on_missed_deadline(mut self, report: impl Fn(&Miss) + Send + Sync + 'static) -> Self {
        self.on_miss = Some(Box::new(report));
        self
    }

    /// The kinds, in the order in which they were first named.
    fn staff(&self) -> Result<Vec<(String, Staff)>> {
        let mut kinds: Vec<(String, Staff)> = Vec::new();
        let local = self.pools.iter().map(|pool| (&pool.kind, pool.threads, 0));
        for (name, workers, couriers) in
            local.chain(self.remote.iter().map(|it| (&it.kind, 0, it.calls)))
        {
            let least = usize::from(!kinds.is_empty());
            if !(least..=MAX_THREADS).contains(&(workers + couriers)) || name.contains('\0') {
                let why = format!("a pool needs a plain name and {least} to {MAX_THREADS} threads");
                return Err(Error::invalid(format!("{why}, unlike {name:?}")));
            }
            match kinds.iter_mut().find(|(known, _)| known == name) {
                Some((_, staff)) => {
                    staff.workers += workers;
                    staff.couriers += couriers;
                }
                None => {
                    kinds.push((name.clone(), Staff { workers, couriers, callers: least == 0 }))
                }
            }
        }
        match kinds.len() <= MAX_KINDS {
            true => Ok(kinds),
            false => Err(Error::invalid(format!("a runtime has at most {MAX_KINDS} kinds"))),
        }
    }

    /// Starts the workers, and connects to the remote pools.
    pub fn build(mut self) -> Result<Runtime> {
        if !(1..=MAX_CAPACITY).contains(&self.capacity) {
            return Err(Error::invalid(format!("the capacity is 1 to {MAX_CAPACITY} tasks")));
        }
        if self.pools.is_empty() {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            self.pools.push(Pool::new("cpu", (cores - 1).min(MAX_THREADS)));
        }
        let staff = self.staff()?;
        let threads = 1 + staff.iter().map(|(_, it)| it.workers + it.couriers).sum::<usize>();
        let local = staff.iter().map(|(_, it)| it.workers + usize::from(it.callers));
        let agency = self.agent.map(|options| Agency::new(&options, self.policy, local));
        // An agent's choices run in the order in which it made them.
        let policy = if agency.is_some() { Policy::Fifo } else { self.policy };
        let processors = |(name, staff)| Processors::new(name, staff, policy, self.capacity);
        let shared = Shared {
            is_relaxed: policy == Policy::Fifo && agency.is_none(),
            agency: agency.transpose()?,
            kinds: staff.into_iter().map(processors).collect(),
            slots: Slots::new(self.capacity, threads)?,
            recorder: (self.record > 0).then(|| Recorder::new(self.record)),
            on_miss: self.on_miss,
            stopping: false.into(),
            next_serial: Apart(0.into()),
            statistics: Apart(Lock::new(Statistics::new())),
            scratch: Apart(Lock::default()),
        };
        let mut runtime = Runtime { shared: Arc::new(shared), threads: Vec::new() };

        let mut hired = vec![0; runtime.shared.kinds.len()];
        for pool in &self.pools {
            let kind = usize::from(runtime.kind(&pool.kind)?.0);
            for core in (0..pool.threads).map(|index| pool.cores.iter().cycle().nth(index)) {
                hired[kind] += 1;
                let queue = hired[kind] % runtime.shared.kinds[kind].queues.len();
                let name = format!("{} {}", pool.kind, hired[kind]);
                runtime.start(name, core.copied(), (kind, queue), |mut hand| hand.work())?;
            }
        }
        for pool in &self.remote {
            let kind = usize::from(runtime.kind(&pool.kind)?.0);
            for _ in 0..pool.calls {
                let courier = Courier::connect(pool.clone(), &runtime.shared.kinds[kind])?;
                runtime.start(pool.to_string(), None, (kind, 0), |hand| courier.work(hand))?;
            }
        }
        if runtime.shared.agency.is_some() {
            runtime.start("decisions".into(), None, (0, 0), |hand| Agency::apply(&hand.shared))?;
        }
        Ok(runtime)
    }
}

fn pin(core: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    (core < CpuSet::MAX_CPU).then(|| set.set(core));
    let refused = |_| io::Error::other(format!("this process may not use core {core}"));
    sched_setaffinity(None, &set).map_err(refused)
}

impl Runtime {
    fn start(
        &mut self,
        name: String,
        core: Option<usize>,
        (kind, queue): (usize, usize),
        work: impl FnOnce(Hand) + Send + 'static,
    ) -> Result<()> {
        let hand = Hand::new(self.shared.clone(), self.threads.len() as u32, kind, queue);
        let (tell, told) = mpsc::sync_channel(1);
        let thread = thread::Builder::new().name(name).spawn(move || {
            let _ = tell.send(core.map_or(Ok(()), pin));
            work(hand);
        });
        self.threads.push(thread.map_err(Error::System)?);
        told.recv().unwrap_or(Ok(())).map_err(Error::System)
    }
}

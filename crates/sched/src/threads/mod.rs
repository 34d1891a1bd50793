//! Runs closures on real threads, one at a time on each core.

mod interrupts;
mod preempt;
mod table;
mod worker;

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, Builder};
use std::time::Duration;

use cordage_agent::{Error, Host, HostOptions, Result};
use cordage_fabric::{Device, Options};

pub use self::preempt::without_preemption;
use self::table::{Body, Shared};
pub use self::worker::{blocking, yield_now};
use crate::cores::{Core, set_of};
use crate::{Dispatcher, Policy, Scheduling, allowed_cores};

/// The most tasks that have been spawned and have not ended.
pub const MAX_TASKS: usize = 1 << 20;
/// The most threads of one scheduler. When that many tasks have started, none more is preempted.
pub const MAX_THREADS: usize = 1024;

/// What a [`Scheduler`] is made with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SchedulerOptions {
    /// The cores that tasks run on. The default is the last that this thread may use.
    pub cores: Vec<usize>,
    /// How long an idle core polls before it sleeps: 200 µs by default.
    pub spin: Duration,
    /// The watchdog, the emulated delay and the secret.
    pub host: HostOptions,
}

impl Default for SchedulerOptions {
    fn default() -> Self {
        let cores = allowed_cores().pop().into_iter().collect();
        Self { cores, spin: Duration::from_micros(200), host: HostOptions::default() }
    }
}

/// The host of a scheduler for threads. Dropping it waits for its tasks to end.
///
/// Preemption uses the signal `SIGRTMIN+7`, so the few system calls that are never restarted, such as
/// `poll`, can fail with `EINTR` in a task.
pub struct Scheduler {
    shared: Arc<Shared>,
    interrupters: Vec<thread::JoinHandle<()>>,
    host: Host<Scheduling>,
}

/// The end of a task.
#[derive(Debug)]
pub struct JoinHandle<T>(mpsc::Receiver<thread::Result<T>>);

impl<T> JoinHandle<T> {
    /// Waits for what the task returned, or panicked with. A task that calls this gives up its core.
    pub fn join(self) -> thread::Result<T> {
        let result = self.0.try_recv().or_else(|_| blocking(|| self.0.recv()));
        result.expect("every task runs")
    }
}

/// Runs `make` on a thread whose offspring will displace a task as soon as they wake.
fn promptly<T: Send>(make: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let run = || {
            preempt::set_prompt(true);
            make()
        };
        Builder::new()
            .spawn_scoped(scope, run)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl Scheduler {
    /// Starts the cores. The policy that `fallback` makes decides whenever no agent does.
    pub fn new<P: Policy>(
        options: &SchedulerOptions,
        mut fallback: impl FnMut() -> P + Send + 'static,
    ) -> Result<Self> {
        Self::with_agent(options, move || Ok(Dispatcher::new(fallback())))
    }

    /// The same, for a fallback that is a whole agent.
    pub fn with_agent<A: cordage_agent::Policy<Scheduling> + 'static>(
        options: &SchedulerOptions,
        fallback: impl FnMut() -> Result<A> + Send + 'static,
    ) -> Result<Self> {
        preempt::install()?;
        promptly(|| {
            let host = Host::new(&options.host, fallback)?;
            let shared = Shared::new(Core::all(&host, &options.cores)?, options.spin);
            let mut this = Self { shared, interrupters: Vec::new(), host };
            for core in 0..options.cores.len() {
                let shared = this.shared.clone();
                shared.staff(&mut shared.table(), core)?.switch.wake();
                for (name, life) in [
                    ("wake-ups", interrupts::take_wakes as fn(&_, _)),
                    ("ticks", interrupts::take_ticks),
                ] {
                    let shared = shared.clone();
                    let run = move || life(&shared, core);
                    this.interrupters.push(Builder::new().name(name.into()).spawn(run)?);
                }
            }
            Ok(this)
        })
    }

    /// Accepts agents at an address on the fabric, and returns it. The device is opened here so that
    /// its progress thread, which passes preemptions on, lives on the scheduler's own cores.
    pub fn listen(&self, fabric: &Options, address: SocketAddr) -> Result<SocketAddr> {
        promptly(|| {
            let cpus: Vec<_> = self.shared.cores.iter().map(|core| core.cpu).collect();
            rustix::thread::sched_setaffinity(None, &set_of(&cpus))?;
            self.host.listen(&Device::open(fabric)?, address)
        })
    }

    /// The framework's host, which starts and kills agents and says who decides.
    pub fn host(&self) -> &Host<Scheduling> {
        &self.host
    }

    /// Sets what runs, as a task, for each request that an agent [admits](Dispatcher::admit).
    pub fn serve(&self, handler: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static) {
        without_preemption(|| self.shared.table().handler = Some(Arc::new(handler)));
    }

    /// Adds a task, with the latency that it should keep within if it has one.
    pub fn spawn<T: Send + 'static>(
        &self,
        objective: Option<Duration>,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Result<JoinHandle<T>> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let job = Box::new(move || _ = sender.send(catch_unwind(AssertUnwindSafe(task))));
        without_preemption(|| {
            let mut guard = self.shared.cores[0].work.lock();
            let mut table = self.shared.table();
            if table.live >= MAX_TASKS {
                return Err(Error::Invalid(format!("a scheduler holds at most {MAX_TASKS} tasks")));
            }
            let account = table.open_account(objective);
            table.make_ready(&mut guard, account, Body::Fresh(job));
            Ok(JoinHandle(receiver))
        })
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        let workers = self.shared.close();
        self.interrupters.drain(..).chain(workers).for_each(|thread| _ = thread.join());
    }
}

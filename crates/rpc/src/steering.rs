//! An agent that picks a worker for each request, and the host that has the workers.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, JoinHandle};
use std::time::Instant;

use cordage_agent::{
    Agent, Event, Host, HostOptions, Outcome, Policy, Protocol, Queue, QueueId, QueueKind, Wake,
};
use cordage_fabric::Device;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::client::SPIN;
use crate::{Error, Request, Result, Server, Token};

/// The protocol between [`Steering`] and [`Workers`]. Each worker has a queue, a request is a
/// transaction in it, and the reply is the outcome.
pub struct Steered;

impl Protocol for Steered {
    const NAME: &'static str = "rpc/1";
    type State = ();
    type Message = ();
    type Decision = Request;
    type Reply = Result<Vec<u8>>;
}

#[derive(Default)]
struct Worker {
    serving: Option<Token>,
    /// The requests whose keys lead here.
    own: VecDeque<(Token, Request)>,
}

/// An agent that holds requests until a worker is free, so that none waits behind a long one while
/// another worker is idle. A request with a key waits for that key's worker.
pub struct Steering {
    server: Server,
    workers: BTreeMap<QueueId, Worker>,
    shared: VecDeque<(Token, Request)>,
}

impl Steering {
    /// One that steers the requests of `server`.
    pub fn new(server: Server) -> Self {
        Self { server, workers: BTreeMap::new(), shared: VecDeque::new() }
    }
}

impl Policy<Steered> for Steering {
    fn observe(&mut self, event: Event<Steered>) {
        match event {
            Event::Queue { queue, core: Some(_), .. } => _ = self.workers.entry(queue).or_default(),
            Event::QueueDestroyed(queue) => {
                self.shared.extend(self.workers.remove(&queue).into_iter().flat_map(|one| one.own));
            }
            Event::Outcome { queue, outcome, .. } => {
                let reply = match outcome {
                    Outcome::Applied(reply) => reply,
                    Outcome::Failed(why) => Err(Error::Failed(why)),
                    Outcome::Stale => Err(Error::Failed("the worker has ended".into())),
                };
                if let Some(token) = self.workers.get_mut(&queue).and_then(|one| one.serving.take())
                {
                    self.server.answer(token, reply);
                }
            }
            _ => {}
        }
    }

    fn decide(&mut self, agent: &mut Agent<Steered>) -> cordage_agent::Result<Option<Instant>> {
        let mut next = self.server.poll();
        while let Some((token, request)) = next {
            let place = request.key.and_then(|key| key.checked_rem(self.workers.len() as u64));
            let worker = place.and_then(|place| self.workers.values_mut().nth(place as usize));
            worker.map_or(&mut self.shared, |worker| &mut worker.own).push_back((token, request));
            next = self.server.take();
        }
        for (&queue, worker) in &mut self.workers {
            while worker.serving.is_none() {
                // Its own and the shared requests are taken in the order of their arrival.
                let first =
                    |waiting: &VecDeque<(Token, _)>| waiting.front().map(|one| one.0.arrival);
                let waiting = match (first(&worker.own), first(&self.shared)) {
                    (Some(own), shared) if shared.is_none_or(|shared| own < shared) => {
                        &mut worker.own
                    }
                    _ => &mut self.shared,
                };
                let Some((token, request)) = waiting.pop_front() else { break };
                if request.is_expired() {
                    self.server.answer(token, Err(Error::DeadlineExceeded));
                    continue;
                }
                agent.create(queue, &[], &request)?;
                agent.commit(queue, Wake::No)?;
                worker.serving = Some(token);
            }
        }
        Ok(self.server.due())
    }

    fn prepare_to_sleep(&mut self) -> Option<BorrowedFd<'_>> {
        Some(self.server.arm())
    }
}

/// A host with threads that serve the requests which a [`Steering`] agent gives them.
pub struct Workers {
    threads: Vec<(Arc<Queue<Steered>>, JoinHandle<()>)>,
    stopping: Arc<AtomicBool>,
    host: Host<Steered>,
}

impl Workers {
    /// Starts a thread on each of `cores`, where one may be named more than once. Whenever no agent is
    /// attached, the host steers the requests of a server that `fallback` makes.
    pub fn start(
        options: &HostOptions,
        cores: &[usize],
        mut fallback: impl FnMut() -> Result<Server> + Send + 'static,
        handler: impl Fn(&Request) -> Result<Vec<u8>, String> + Send + Sync + 'static,
    ) -> Result<Self> {
        let allowed = cordage_sched::allowed_cores();
        if cores.is_empty() || !cores.iter().all(|core| allowed.contains(core)) {
            return Err(Error::Setup(format!("workers need one or more of the cores {allowed:?}")));
        }
        let host = Host::new(options, move || Ok(Steering::new(fallback()?)))?;
        let mut this = Self { threads: Vec::new(), stopping: Arc::default(), host };
        let handler = Arc::new(handler);
        for &core in cores {
            let queue = Arc::new(this.host.create_queue(QueueKind::InPlace));
            queue.associate(core as u32);
            let (own, stopping, handler) = (queue.clone(), this.stopping.clone(), handler.clone());
            let run = move || {
                let mut set = CpuSet::new();
                set.set(core);
                let _ = sched_setaffinity(None, &set);
                work(&own, &stopping, &*handler);
            };
            let thread = Builder::new().name("worker".into()).spawn(run);
            this.threads.push((queue, thread.map_err(cordage_agent::Error::from)?));
        }
        Ok(this)
    }

    /// Accepts agents at an address on the fabric, and returns it.
    pub fn listen(&self, device: &Device, address: SocketAddr) -> Result<SocketAddr> {
        Ok(self.host.listen(device, address)?)
    }

    /// The framework's host, which starts and kills agents and says who decides.
    pub fn host(&self) -> &Host<Steered> {
        &self.host
    }
}

fn work(
    queue: &Queue<Steered>,
    stopping: &AtomicBool,
    handler: &impl Fn(&Request) -> Result<Vec<u8>, String>,
) {
    let mut active = Instant::now();
    while !stopping.load(Ordering::Acquire) {
        let next = queue.lock().poll();
        match next {
            Some(transaction) => {
                let reply = transaction.decision.handle(handler);
                let finished = queue.lock().finish(transaction.ticket, Outcome::Applied(reply));
                finished.expect("the reply's size is checked");
                active = Instant::now();
            }
            None if active.elapsed() >= SPIN => _ = queue.wait(None),
            None => {}
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Release);
        for (queue, thread) in self.threads.drain(..) {
            queue.interrupt();
            let _ = thread.join();
        }
    }
}

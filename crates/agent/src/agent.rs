//! The agent's side.

use std::collections::{BTreeMap, VecDeque};
use std::env;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use cordage_fabric::{Device, Options};

use crate::pipe::Pipe;
use crate::wait::{earlier, sleep};
use crate::wire::{self, Hello, ToAgent, Written};
use crate::{
    Delay, Error, Event, Protocol, QueueId, QueueKind, Result, Stamp, TransactionId, Wake,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long [`Agent::run`] polls after the last event, unless told otherwise.
const SPIN: Duration = Duration::from_millis(1);

/// The decisions of one part of a host. The same value serves in an [`Agent`] and as a host's fallback.
pub trait Policy<P: Protocol>: Send {
    /// Takes note of an event.
    fn observe(&mut self, event: Event<P>);

    /// Creates and commits transactions, and returns when it wants to be called even if nothing
    /// happens. It is called after every run of events from [`Event::Synced`] on, and at other times.
    /// It must return well within the watchdog's period, or call [`Agent::keep_alive`] as it works.
    fn decide(&mut self, agent: &mut Agent<P>) -> Result<Option<Instant>>;

    /// For a policy with inputs of its own: arms them, and returns a descriptor that will become
    /// readable. [`Policy::decide`] is called once more before the agent sleeps.
    fn prepare_to_sleep(&mut self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// An attachment to a [`Host`](crate::Host), which lasts until it is dropped or dismissed.
pub struct Agent<P: Protocol> {
    pipe: Pipe,
    delay: Duration,
    spin: Duration,
    /// With the time from which each may be seen, if a delay is emulated.
    events: VecDeque<(Option<Instant>, Event<P>)>,
    kinds: BTreeMap<QueueId, QueueKind>,
    next: u64,
    synced: bool,
    /// How many times something came, and how many events were handed out.
    arrivals: u64,
    observed: u64,
}

impl<P: Protocol> Agent<P> {
    pub(crate) fn over(pipe: Pipe, spin: Duration) -> Self {
        Self {
            pipe,
            delay: Duration::ZERO,
            spin,
            events: VecDeque::new(),
            kinds: BTreeMap::new(),
            next: 0,
            synced: false,
            arrivals: 0,
            observed: 0,
        }
    }

    /// Attaches to the host that listens at `address`, in place of its present agent. The watchdog
    /// runs from now on.
    pub fn connect(device: &Device, address: SocketAddr, secret: &str) -> Result<Self> {
        Self::attach(device, address, secret.into(), None)
    }

    /// Attaches to the host that [started](crate::Host::start_agent) this process.
    pub fn from_env() -> Result<Self> {
        let text = |name| env::var(name).unwrap_or_default();
        let address = text(wire::ADDRESS_VARIABLE).trim().parse().map_err(|_| {
            Error::Invalid(format!("{} must be an IP address and port", wire::ADDRESS_VARIABLE))
        })?;
        let device = Device::open(&Options::from_env()?)?;
        let launch = text(wire::LAUNCH_VARIABLE).parse().ok();
        Self::attach(&device, address, text(wire::SECRET_VARIABLE), launch)
    }

    fn attach(
        device: &Device,
        address: SocketAddr,
        secret: String,
        launch: Option<u64>,
    ) -> Result<Self> {
        let mut this = Self::over(Pipe::connect(device, address, CONNECT_TIMEOUT)?, SPIN);
        let protocol = P::NAME.into();
        this.pipe.push(&Hello { version: wire::VERSION, protocol, secret, launch })?;
        this.pipe.flush(Wake::Yes);
        match this.wait(Some(CONNECT_TIMEOUT))? {
            true => Ok(this),
            false => Err(Error::Unreachable(address, "what listens there is no host".into())),
        }
    }

    /// Sets how long [`Agent::run`] polls after the last event before it sleeps: 1 ms by default, and
    /// `Duration::MAX` on a core of its own.
    pub fn set_spin(&mut self, spin: Duration) {
        self.spin = spin;
    }

    /// Takes in what has come and answers the watchdog. The events wait for [`Agent::poll`].
    pub fn keep_alive(&mut self) -> Result<()> {
        if !self.pipe.fill()? {
            return Ok(());
        }
        self.arrivals += 1;
        let due = (!self.delay.is_zero()).then(|| Instant::now() + self.delay);
        while let Some(record) = self.pipe.pop()? {
            match record {
                ToAgent::Dismissed(why) => return Err(Error::Dismissed(why)),
                ToAgent::Welcome(delay) if delay.message > Delay::LONGEST => {
                    return Err(Error::Malformed);
                }
                ToAgent::Welcome(delay) => self.delay = delay.message,
                ToAgent::Ping => {
                    self.pipe.push(&Written::<P>::Pong)?;
                    self.pipe.flush(Wake::No);
                }
                ToAgent::Event(event) => self.events.push_back((due, event)),
            }
        }
        Ok(())
    }

    fn take(&mut self) -> Option<Event<P>> {
        if self.events.front()?.0.is_some_and(|due| Instant::now() < due) {
            return None;
        }
        let (_, event) = self.events.pop_front()?;
        match event {
            Event::Queue { queue, kind, .. } => _ = self.kinds.insert(queue, kind),
            Event::QueueDestroyed(queue) => _ = self.kinds.remove(&queue),
            Event::Synced => self.synced = true,
            _ => {}
        }
        self.observed += 1;
        Some(event)
    }

    /// Takes the next message, outcome or other event, without waiting.
    pub fn poll(&mut self) -> Result<Option<Event<P>>> {
        if self.events.is_empty() {
            self.keep_alive()?;
        }
        Ok(self.take())
    }

    /// Sends what is batched, and waits until an event has come. Returns false if the time ran out.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.flush();
        loop {
            let (retry, arrivals) = (self.pipe.arm(false), self.arrivals);
            self.keep_alive()?;
            if !self.events.is_empty() || deadline.is_some_and(|time| time <= Instant::now()) {
                return Ok(!self.events.is_empty());
            }
            if self.arrivals == arrivals {
                sleep([self.pipe.descriptor().as_fd()], earlier(deadline, retry));
            }
        }
    }

    /// Opens a transaction, which the host sees after the queue's next [commit](Agent::commit). It
    /// fails as [stale](crate::Outcome::Stale) unless every guard is current when the host takes it.
    pub fn create(
        &mut self,
        queue: QueueId,
        guards: &[Stamp],
        decision: &P::Decision,
    ) -> Result<TransactionId> {
        let id = TransactionId(self.next);
        self.pipe.push(&Written::<P>::Create { queue, id, guards, decision })?;
        self.next += 1;
        Ok(id)
    }

    /// Commits the queue's open transactions. On a [`QueueKind::BatchedAsync`] queue, without a
    /// wake-up, they leave with the next [flush](Agent::flush).
    pub fn commit(&mut self, queue: QueueId, wake: Wake) -> Result<()> {
        self.pipe.push(&Written::<P>::Commit { queue, wake })?;
        let kind = self.kinds.get(&queue).copied();
        if kind != Some(QueueKind::BatchedAsync) || wake == Wake::Yes {
            self.pipe.flush(wake);
        }
        while kind == Some(QueueKind::BatchedSync) && !self.pipe.is_delivered() {
            let (retry, arrivals) = (self.pipe.arm(false), self.arrivals);
            self.keep_alive()?;
            if self.arrivals == arrivals && !self.pipe.is_delivered() {
                sleep([self.pipe.descriptor().as_fd()], retry);
            }
        }
        Ok(())
    }

    /// Sends what is batched. Every [turn](Agent::turn) ends with this.
    pub fn flush(&mut self) {
        self.pipe.flush(Wake::No);
    }

    /// Passes what has come to the policy and lets it decide, without waiting. Returns when the next
    /// turn is due if nothing more comes.
    pub fn turn(&mut self, policy: &mut (impl Policy<P> + ?Sized)) -> Result<Option<Instant>> {
        self.keep_alive()?;
        while let Some(event) = self.take() {
            policy.observe(event);
            if self.observed.is_multiple_of(1024) {
                self.keep_alive()?;
            }
        }
        let wanted = if self.synced { policy.decide(self)? } else { None };
        self.flush();
        Ok(earlier(wanted, self.events.front().map(|(due, _)| due.unwrap_or_else(Instant::now))))
    }

    /// Runs the policy until the host is gone or has dismissed this agent, and returns which.
    pub fn run(&mut self, policy: &mut (impl Policy<P> + ?Sized)) -> Error {
        let mut active = Instant::now();
        loop {
            if let Err(error) = self.step(policy, &mut active) {
                return error;
            }
        }
    }

    fn step(&mut self, policy: &mut (impl Policy<P> + ?Sized), active: &mut Instant) -> Result<()> {
        let observed = self.observed;
        let due = self.turn(policy)?;
        let now = Instant::now();
        if self.observed != observed || due.is_some_and(|due| due <= now) {
            *active = now;
        }
        if now - *active < self.spin {
            return Ok(());
        }
        let inputs = policy.prepare_to_sleep().map(|inputs| inputs.try_clone_to_owned());
        let inputs = inputs.transpose()?;
        let (retry, before) = (self.pipe.arm(false), (self.arrivals, self.observed));
        let due = self.turn(policy)?;
        if self.observed != before.1 {
            *active = now;
        } else if self.arrivals == before.0 {
            let own = self.pipe.descriptor();
            let inputs = inputs.as_ref().map(std::os::fd::AsFd::as_fd);
            sleep(inputs.into_iter().chain([own.as_fd()]), earlier(due, retry));
        }
        Ok(())
    }
}

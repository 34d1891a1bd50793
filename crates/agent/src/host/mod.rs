//! The host's side.

mod queue;
mod state;
mod watchdog;

use std::net::SocketAddr;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use cordage_fabric::Device;

pub use self::queue::{Queue, QueueGuard, Ticket, Transaction};
use self::state::State;
use self::watchdog::Watchdog;
use crate::pipe::Listener;
use crate::wait::Bell;
use crate::{Delay, Dismissal, Error, Policy, Protocol, QueueKind, Result, wire};

/// The most transactions that may wait in one queue. An agent that sends more is dismissed.
pub const MAX_STAGED: usize = 1 << 16;
/// The most bytes that may wait for an agent to read them, beyond those that it was greeted with.
pub const MAX_BACKLOG: usize = 64 << 20;

/// What a [`Host`] is made with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostOptions {
    /// How long an agent may be silent, or leave an expected decision unmade: from 1 ms to a day.
    pub watchdog: Duration,
    /// The delay to emulate for agents, at most a second. The fallback has none.
    pub delay: Delay,
    /// What an agent must know to attach.
    pub secret: String,
}

impl Default for HostOptions {
    fn default() -> Self {
        Self { watchdog: Duration::from_millis(20), delay: Delay::default(), secret: String::new() }
    }
}

/// Who decides for a host, and how that has gone.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Status {
    /// Whether an agent decides now, and not the fallback.
    pub attached: bool,
    /// How many agents have attached.
    pub attachments: u64,
    /// How many have been dismissed.
    pub dismissals: u64,
    /// Why the last was.
    pub last_dismissal: Option<Dismissal>,
    /// Transactions that were applied.
    pub applied: u64,
    /// Transactions that were stale.
    pub stale: u64,
    /// Transactions that failed.
    pub failed: u64,
}

struct Shared<P: Protocol> {
    state: Mutex<State<P>>,
}

impl<P: Protocol> Shared<P> {
    fn lock(&self) -> MutexGuard<'_, State<P>> {
        // A panic under a guard leaves whole records and tables behind.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One part of a machine, governed by one agent at a time. That agent can name only this part's
/// queues and resources, so a machine with several agents has a `Host` for each.
pub struct Host<P: Protocol> {
    shared: Arc<Shared<P>>,
    watchdog: Option<JoinHandle<()>>,
}

impl<P: Protocol> Host<P> {
    /// Starts the watchdog, and the local policy on a thread of its own. `fallback` makes that policy
    /// afresh each time that an agent is lost.
    pub fn new<L: Policy<P> + 'static>(
        options: &HostOptions,
        mut fallback: impl FnMut() -> Result<L> + Send + 'static,
    ) -> Result<Self> {
        if !(Duration::from_millis(1)..=Duration::from_secs(86_400)).contains(&options.watchdog) {
            return Err(Error::Invalid("the watchdog's period must be from 1 ms to a day".into()));
        }
        let Delay { message, read, wake } = options.delay;
        if message.max(read).max(wake) > Delay::LONGEST {
            return Err(Error::Invalid("an emulated delay must be at most 1 s".into()));
        }
        let state = Mutex::new(State::new(options.clone(), Arc::new(Bell::new()?)));
        let shared = Arc::new(Shared { state });
        let boxed = move || fallback().map(|policy| Box::new(policy) as Box<dyn Policy<P>>);
        let mut watchdog = Watchdog::new(shared.clone(), Box::new(boxed));
        watchdog.fall_back()?;
        let thread = Builder::new().name("watchdog".into()).spawn(move || watchdog.run())?;
        Ok(Self { shared, watchdog: Some(thread) })
    }

    /// Accepts agents at an address on the fabric, and returns it. Port 0 picks a free port.
    pub fn listen(&self, device: &Device, address: SocketAddr) -> Result<SocketAddr> {
        let listener = Arc::new(Listener::bind(device, address)?);
        let mut state = self.shared.lock();
        state.bell.ring();
        Ok(state.listener.insert(listener).address())
    }

    /// Starts a process that calls [`Agent::from_env`](crate::Agent::from_env), and returns its ID.
    /// It is killed when it is dismissed, or the host is dropped.
    pub fn start_agent(&self, command: &mut Command) -> Result<u32> {
        let mut state = self.shared.lock();
        let address = state.listener.as_ref().map(|listener| listener.address());
        let mut address = address.ok_or(Error::Invalid("the host must listen first".into()))?;
        if address.ip().is_unspecified() {
            address.set_ip(match address {
                SocketAddr::V4(_) => std::net::Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V6(_) => std::net::Ipv6Addr::LOCALHOST.into(),
            });
        }
        state.launches += 1;
        let launch = state.launches;
        command.env(wire::ADDRESS_VARIABLE, address.to_string());
        command.env(wire::SECRET_VARIABLE, &state.options.secret);
        drop(state);
        let child = command.env(wire::LAUNCH_VARIABLE, launch.to_string()).spawn()?;
        let id = child.id();
        self.shared.lock().children.push((launch, child));
        Ok(id)
    }

    /// Dismisses the agent, if there is one. The fallback takes over.
    pub fn kill_agent(&self) {
        let mut state = self.shared.lock();
        if state.status.attached {
            state.dismiss(Dismissal::Stopped);
        }
    }

    /// Makes a queue. Dropping it destroys it.
    pub fn create_queue(&self, kind: QueueKind) -> Queue<P> {
        Queue::new(self.shared.clone(), kind)
    }

    /// Who decides now, and the counts so far.
    pub fn status(&self) -> Status {
        self.shared.lock().status.clone()
    }
}

impl<P: Protocol> Drop for Host<P> {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.stopping = true;
        state.listener = None;
        state.bell.ring();
        drop(state);
        let _ = self.watchdog.take().map(JoinHandle::join);
        // The watchdog has done it, unless it has panicked.
        self.shared.lock().dismiss(Dismissal::Stopped);
    }
}

#[cfg(test)]
mod tests;

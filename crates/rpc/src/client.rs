//! The caller's side.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use cordage_agent::Wake;
use cordage_agent::pipe::Pipe;
use cordage_agent::wait::{earlier, sleep};
use cordage_fabric::Device;

use crate::message::{Call, Reply};
use crate::{Address, Error, MAX_PAYLOAD, Request, Result};

/// The most calls that one client has under way.
pub const WINDOW: usize = 4096;
const MAX_UNSENT: usize = 16 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a wait polls before it sleeps, unless told otherwise.
pub(crate) const SPIN: Duration = Duration::from_micros(100);
/// The polls between two readings of the clock.
pub(crate) const POLLS: usize = 32;

/// A call's number within its client. They count from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(pub u64);

/// A connection to a server, with any number of calls up to [`WINDOW`] under way.
pub struct Client {
    device: Option<Device>,
    addresses: Vec<Address>,
    pipe: Option<Pipe>,
    spin: Duration,
    next: u64,
    pending: BTreeMap<u64, Option<Instant>>,
    deadlines: BTreeSet<(Instant, u64)>,
    ended: VecDeque<(CallId, Result<Vec<u8>>)>,
}

impl Client {
    /// Connects to the first of `addresses` that answers. When a connection ends, the next call does
    /// the same, so a host's fallback belongs after its agent. TCP needs no device.
    pub fn connect(device: Option<&Device>, addresses: &[Address]) -> Result<Self> {
        let (pending, deadlines, ended) = Default::default();
        let (device, addresses) = (device.cloned(), addresses.to_vec());
        let mut this =
            Self { device, addresses, pipe: None, spin: SPIN, next: 0, pending, deadlines, ended };
        this.pipe = Some(this.dial(None)?);
        Ok(this)
    }

    /// Sets how long a wait polls before it sleeps: 100 µs by default.
    pub fn set_spin(&mut self, spin: Duration) {
        self.spin = spin;
    }

    fn dial(&self, deadline: Option<Instant>) -> Result<Pipe> {
        let mut failures = Vec::new();
        for &address in &self.addresses {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = left.unwrap_or(CONNECT_TIMEOUT).min(CONNECT_TIMEOUT);
            let pipe = match (address, &self.device) {
                _ if timeout.is_zero() => return Err(Error::DeadlineExceeded),
                (Address::Fabric(to), Some(device)) => Pipe::connect(device, to, timeout),
                (Address::Fabric(to), None) => {
                    Err(cordage_agent::Error::Unreachable(to, "the client has no device".into()))
                }
                (Address::Tcp(to), _) => TcpStream::connect_timeout(&to, timeout)
                    .map_err(|error| cordage_agent::Error::Unreachable(to, error.to_string()))
                    .and_then(Pipe::tcp),
            };
            match pipe {
                Ok(pipe) => return Ok(pipe),
                Err(error) => failures.push(error.to_string()),
            }
        }
        let why =
            if failures.is_empty() { "no address was given".into() } else { failures.join("; ") };
        Err(Error::Setup(why))
    }

    /// Starts a call. Its end comes from [`Client::poll`] or [`Client::wait`], exactly once. This
    /// waits only if it has to connect again.
    pub fn send(&mut self, request: Request) -> Result<CallId> {
        if request.payload.len() > MAX_PAYLOAD {
            return Err(Error::TooLarge);
        }
        // A connection that has ended unnoticed must not cost a call that another address can serve.
        if self.pending.is_empty() && self.addresses.len() > 1 {
            self.receive();
        }
        let (id, deadline) = (self.next, request.deadline);
        let pipe = match &mut self.pipe {
            Some(pipe) => pipe,
            None => self.pipe.insert(self.dial(deadline)?),
        };
        if self.pending.len() + self.ended.len() >= WINDOW || pipe.backlog() >= MAX_UNSENT {
            return Err(Error::WindowFull);
        }
        pipe.push(&Call::V1(id, request))?;
        pipe.flush(Wake::No);
        self.next += 1;
        self.pending.insert(id, deadline);
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        Ok(CallId(id))
    }

    fn end(&mut self, (id, result): Reply) {
        // The reply to a call that has expired is dropped here.
        if let Some(deadline) = self.pending.remove(&id) {
            deadline.inspect(|&deadline| _ = self.deadlines.remove(&(deadline, id)));
            self.ended.push_back((CallId(id), result));
        }
    }

    /// Takes in replies, and returns whether anything came.
    fn receive(&mut self) -> bool {
        let Some(mut pipe) = self.pipe.take() else { return false };
        let came = pipe.fill().and_then(|came| {
            while came && let Some(reply) = pipe.pop()? {
                self.end(reply);
            }
            Ok(came)
        });
        match came {
            Ok(_) => self.pipe = Some(pipe),
            Err(_) => {
                while let Some((&id, _)) = self.pending.first_key_value() {
                    self.end((id, Err(Error::Disconnected)));
                }
            }
        }
        while let Some(&(_, id)) = self.deadlines.first().filter(|first| first.0 <= Instant::now())
        {
            self.end((id, Err(Error::DeadlineExceeded)));
        }
        came.unwrap_or(true)
    }

    /// Takes a call that has ended, without waiting.
    pub fn poll(&mut self) -> Option<(CallId, Result<Vec<u8>>)> {
        if self.ended.is_empty() {
            self.receive();
        }
        self.ended.pop_front()
    }

    /// Waits for a call to end. Returns `None` after the timeout, or if none is under way.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Option<(CallId, Result<Vec<u8>>)> {
        let until = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.receive_until(until, |this| !this.ended.is_empty() || this.pending.is_empty());
        self.ended.pop_front()
    }

    /// Makes a call and waits for its end. Other calls that end meanwhile are kept.
    pub fn call(&mut self, request: Request) -> Result<Vec<u8>> {
        let id = self.send(request)?;
        self.receive_until(None, |this| !this.pending.contains_key(&id.0));
        let place = self.ended.iter().rposition(|(ended, _)| *ended == id);
        place.and_then(|place| self.ended.remove(place)).expect("the call has ended").1
    }

    fn receive_until(&mut self, until: Option<Instant>, done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        loop {
            for _ in 0..if self.spin.is_zero() { 0 } else { POLLS } {
                if done(self) {
                    return;
                }
                self.receive();
            }
            let now = Instant::now();
            let retry = match &mut self.pipe {
                Some(pipe) if now - start >= self.spin => Some(pipe.arm(false)),
                _ => None,
            };
            let came = self.receive();
            if done(self) || until.is_some_and(|until| until <= now) {
                return;
            }
            if let (Some(retry), Some(pipe), false) = (retry, &self.pipe, came) {
                let expiry = self.deadlines.first().map(|first| first.0);
                sleep([pipe.descriptor().as_fd()], earlier(until, earlier(retry, expiry)));
            }
        }
    }
}

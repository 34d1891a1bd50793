//! The thread that carries calls to a remote pool, one at a time.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cordage_fabric::{
    Access, CompletionChannel, CompletionQueue, CompletionQueueOptions, Device, Operation,
    ProtectionDomain, QueuePair, QueuePairOptions, Region, SendRequest, Service, Status,
};

use super::{Layout, MESSAGE, Request, VERSION, Verdict};
use crate::buffer::Mode;
use crate::error::Result;
use crate::hand::Hand;
use crate::kernel::Call;
use crate::kind::Processors;
use crate::limits::{MAX_ATTEMPTS, MAX_OPERANDS};
use crate::node::NodeRef;

/// How long it polls for a verdict before it sleeps.
const SPIN: Duration = Duration::from_micros(50);
/// How often a lost pool is tried, while others do its work.
const RETRY: Duration = Duration::from_millis(100);

/// A [`Server`](crate::Server) that runs one kind's [calls](crate::System::call).
///
/// If it is lost, its calls go to the kind's other pools, or fail if there is none. It is used again when
/// it is back.
#[derive(Clone)]
pub struct RemotePool {
    pub(crate) kind: String,
    pub(crate) calls: usize,
    device: Device,
    host: String,
    port: u16,
    timeout: Duration,
}

impl RemotePool {
    /// `host` is a host's name, or empty for this one.
    pub fn new(kind: &str, device: &Device, host: &str, port: u16) -> Self {
        let (kind, device, host) = (kind.into(), device.clone(), host.into());
        Self { kind, calls: 2, device, host, port, timeout: Duration::from_secs(60) }
    }

    /// Sets how many calls it is given at once: 2 by default, so that one moves while another runs.
    pub fn calls(mut self, calls: usize) -> Self {
        self.calls = calls;
        self
    }

    /// Sets how long a call may take before the pool counts as lost: a minute by default. A server's death
    /// is noticed at once.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

impl fmt::Display for RemotePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}:{}", self.kind.escape_debug(), self.host.escape_debug(), self.port)
    }
}

/// One connection. It has a domain of its own, so the server can reach its one region and nothing else.
struct Line {
    pair: QueuePair,
    completions: CompletionQueue,
    channel: CompletionChannel,
    /// The request, then the verdict.
    messages: Region,
    buffers: Region,
    room: usize,
    domain: ProtectionDomain,
}

/// Why a connection is of no more use.
struct Lost(String);

impl From<cordage_fabric::Error> for Lost {
    fn from(error: cordage_fabric::Error) -> Self {
        Self(error.to_string())
    }
}

const SHARED: Access = Access::LOCAL_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_WRITE);

impl Line {
    fn open(pool: &RemotePool) -> cordage_fabric::Result<Self> {
        let (domain, channel) =
            (pool.device.protection_domain()?, pool.device.completion_channel()?);
        let mut options = CompletionQueueOptions::new(256);
        options.channel = Some(&channel);
        let completions = pool.device.completion_queue(&options)?;
        let options = QueuePairOptions::new(Service::Rc, &completions);
        let pair = domain.connect(&pool.host, pool.port, &options)?;
        let messages = domain.register(2 * MESSAGE, Access::LOCAL_WRITE)?;
        let buffers = domain.register(0, SHARED)?;
        Ok(Self { pair, completions, channel, messages, buffers, room: 0, domain })
    }

    /// The outer error is the connection's, and the inner the call's.
    fn call(&mut self, call: &Call<'_>, timeout: Duration) -> Result<Result<(), String>, Lost> {
        let layout = match Layout::of(call.operands().map(|(bytes, mode)| (bytes.len(), mode))) {
            Ok(layout) => layout,
            Err(why) => return Ok(Err(why)),
        };
        if layout.len() > self.room {
            let room = layout.len().next_power_of_two();
            (self.buffers, self.room) = (self.domain.register(room, SHARED)?, room);
        }
        let mut operands = [(0, Mode::Read); MAX_OPERANDS];
        for (((bytes, mode), (place, _)), operand) in
            call.operands().zip(&layout.places).zip(&mut operands)
        {
            *operand = (bytes.len() as u32, mode);
            if mode != Mode::Write {
                // SAFETY: the call's task is running.
                self.buffers.write(place.start, unsafe { bytes.as_ref() });
            }
        }
        let (at, count) = (self.buffers.remote(0), layout.places.len() as u8);
        let (kernel, parameter) = (call.kernel.name(), call.parameter);
        let request = Request {
            version: VERSION,
            kernel,
            parameter,
            address: at.addr,
            key: at.key,
            count,
            operands,
        };
        let mut message = [0; MESSAGE];
        let request = postcard::to_slice(&request, &mut message).expect("a request is short");
        let len = self.exchange(request, timeout)?;
        self.messages.read(MESSAGE, &mut message[..len]);
        let verdict: Verdict<'_> = postcard::from_bytes(&message[..len])
            .map_err(|_| Lost("its answer is not a task server's".into()))?;
        for ((mut bytes, mode), (place, _)) in call.operands().zip(&layout.places) {
            if mode != Mode::Read && verdict.is_ok() {
                // SAFETY: the call's task is running, and declared this output once.
                self.buffers.read(place.start, unsafe { bytes.as_mut() });
            }
        }
        Ok(verdict.map_err(String::from))
    }

    /// Returns the verdict's length.
    fn exchange(&self, request: &[u8], timeout: Duration) -> Result<usize, Lost> {
        self.messages.write(0, request);
        self.pair.post_receive(0, &[self.messages.piece(MESSAGE..2 * MESSAGE)])?;
        let list = [self.messages.piece(0..request.len())];
        self.pair.post_send(&SendRequest::new(0, Operation::Send, &list))?;
        let (start, mut armed) = (Instant::now(), false);
        loop {
            match (self.completions.poll()?, start.elapsed()) {
                (Some(done), _) if done.status != Status::Success => {
                    return Err(Lost("it has ended, or cannot be reached".into()));
                }
                (Some(done), _) if done.is_receive() => return Ok(done.len as usize),
                (None, waited) if waited >= timeout => {
                    return Err(Lost(format!("it gave no answer within {timeout:?}")));
                }
                (None, _) if armed => {
                    let events = self.channel.events();
                    cordage_agent::wait::sleep([events.as_fd()], start.checked_add(timeout));
                    events.remove(|_| true);
                    armed = false;
                }
                (None, waited) if waited >= SPIN => {
                    armed = self.completions.arm(false).map(|()| true)?
                }
                _ => {}
            }
        }
    }
}

pub(crate) struct Courier {
    pool: RemotePool,
    line: Result<Line, Lost>,
}

impl Courier {
    pub(crate) fn connect(pool: RemotePool, kind: &Processors) -> Result<Self> {
        let line = Ok(Line::open(&pool)?);
        kind.connected.fetch_add(1, Ordering::SeqCst);
        Ok(Self { pool, line })
    }

    pub(crate) fn work(mut self, mut hand: Hand) {
        let shared = hand.shared.clone();
        let kind = &shared.kinds[hand.kind];
        let calls = kind.calls.as_ref().expect("a kind with a remote pool has a queue of calls");
        while !shared.is_stopping() {
            self.check(kind);
            // Only when nobody else is left does it take calls, in order to fail them.
            if self.line.is_err() && kind.has_processors() {
                // The wake-up that brought it here may have been meant for one that can work.
                if !calls.is_empty() {
                    kind.couriers.wake_one();
                }
                hand.give_back();
                std::thread::park_timeout(RETRY);
            } else if let Some(node) = calls.pop() {
                hand.perform(node, |hand| self.carry(hand, kind, node));
            } else {
                hand.give_back();
                kind.couriers.sleep(|| !calls.is_empty() || shared.is_stopping());
            }
        }
    }

    /// Notices a server that has gone while it was idle, and one that has come back.
    fn check(&mut self, kind: &Processors) {
        if self.line.as_ref().is_ok_and(|line| !line.pair.is_connected()) {
            self.lose(kind, Lost("it has ended".into()));
        }
        if self.line.is_err()
            && let Ok(line) = Line::open(&self.pool)
        {
            self.line = Ok(line);
            kind.connected.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn lose(&mut self, kind: &Processors, why: Lost) {
        self.line = Err(why);
        kind.connected.fetch_sub(1, Ordering::SeqCst);
    }

    fn carry(
        &mut self,
        hand: &Hand,
        kind: &Processors,
        node: NodeRef,
    ) -> Option<Result<(), String>> {
        // SAFETY: this thread has the node, and only calls come through that queue. What the call borrows
        // lasts until the node has finished.
        let mut call = unsafe { node.take::<Call<'_>>() };
        if let Ok(line) = &mut self.line {
            match line.call(&call, self.pool.timeout) {
                Ok(verdict) => {
                    hand.shared.statistics.lock().remote_calls += 1;
                    return Some(
                        verdict.map_err(|why| format!("in the pool {}: {why}", self.pool)),
                    );
                }
                Err(why) => {
                    call.attempts += 1;
                    self.lose(kind, why);
                }
            }
        }
        match &self.line {
            Err(Lost(why)) if call.attempts == MAX_ATTEMPTS || !kind.has_processors() => {
                Some(Err(format!("the pool {} is lost: {why}", self.pool)))
            }
            _ => {
                hand.shared.statistics.lock().repeated_calls += 1;
                // SAFETY: as above.
                unsafe { node.store(call) };
                kind.offer(node, 0);
                None
            }
        }
    }
}

//! What a host knows, under its one lock.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::process::Child;
use std::sync::Arc;
use std::time::Instant;

use super::{HostOptions, MAX_BACKLOG, MAX_STAGED, Status};
use crate::pipe::{Listener, Pipe};
use crate::wait::Bell;
use crate::wire::{Read, ToAgent, ToHost};
use crate::{
    Delay, Dismissal, Error, Event, Outcome, Protocol, QueueId, QueueKind, Result, Stamp,
    TransactionId, Wake,
};

/// A transaction that the host has not taken yet.
pub(super) struct Staged<P: Protocol> {
    pub(super) id: TransactionId,
    pub(super) guards: Vec<Stamp>,
    pub(super) decision: P::Decision,
    pub(super) wake: Wake,
    /// When it may be seen, if a delay is emulated.
    pub(super) due: Option<Instant>,
}

/// A thread that sleeps on a queue.
pub(super) struct Sleeper {
    pub(super) bell: Arc<Bell>,
    pub(super) wakes_only: bool,
}

pub(super) struct Entries<P: Protocol> {
    pub(super) kind: QueueKind,
    pub(super) core: Option<u32>,
    /// Transactions that are created, and those that are also committed.
    open: Vec<Staged<P>>,
    pub(super) staged: VecDeque<Staged<P>>,
    pub(super) sleepers: Vec<Sleeper>,
    /// Whether the next wait, or the present ones, must return.
    pub(super) interrupted: bool,
}

impl<P: Protocol> Entries<P> {
    pub(super) fn new(kind: QueueKind) -> Self {
        let (open, staged, sleepers) = Default::default();
        Self { kind, core: None, open, staged, sleepers, interrupted: false }
    }
}

pub(super) struct Resource<P: Protocol> {
    pub(super) queue: QueueId,
    pub(super) version: u64,
    /// Empty only while it is being sent, which needs it by value.
    pub(super) state: Option<P::State>,
}

/// The attachment of one agent, or of one instance of the fallback.
pub(super) struct Session {
    pub(super) pipe: Pipe,
    pub(super) launch: Option<u64>,
    delay: Delay,
    max_backlog: usize,
    /// Pings that are unanswered, and the watchdog's ticks since the last answer.
    pub(super) pings: u32,
    pub(super) silence: u32,
    /// How many of those pings were part of the greeting.
    pub(super) greeting: u32,
}

pub(super) struct State<P: Protocol> {
    pub(super) options: HostOptions,
    pub(super) queues: BTreeMap<QueueId, Entries<P>>,
    pub(super) queues_made: u32,
    pub(super) resources: HashMap<u64, Resource<P>>,
    pub(super) version: u64,
    pub(super) session: Option<Session>,
    /// Counts the sessions, so that an outcome never reaches another agent than the one that asked.
    pub(super) epoch: u64,
    /// For how many of the watchdog's ticks a decision has been expected.
    pub(super) expecting: Option<u32>,
    pub(super) status: Status,
    pub(super) listener: Option<Arc<Listener>>,
    /// The agents that the host has started, and which of them are to be killed.
    pub(super) children: Vec<(u64, Child)>,
    pub(super) launches: u64,
    pub(super) condemned: Vec<u64>,
    /// Wakes the watchdog, and says whether it must be woken to send a backlog.
    pub(super) bell: Arc<Bell>,
    pub(super) resting: bool,
    /// Bells that no sleeper uses now.
    pub(super) spare_bells: Vec<Arc<Bell>>,
    pub(super) stopping: bool,
}

impl<P: Protocol> State<P> {
    pub(super) fn new(options: HostOptions, bell: Arc<Bell>) -> Self {
        Self {
            options,
            queues: BTreeMap::new(),
            queues_made: 0,
            resources: HashMap::new(),
            version: 0,
            session: None,
            epoch: 0,
            expecting: None,
            status: Status::default(),
            listener: None,
            children: Vec::new(),
            launches: 0,
            condemned: Vec::new(),
            bell,
            resting: false,
            spare_bells: Vec::new(),
            stopping: false,
        }
    }

    /// Starts a session, and tells it all that there is. `agent` holds its launch, and is `None` for the
    /// fallback.
    pub(super) fn attach(&mut self, mut pipe: Pipe, agent: Option<Option<u64>>) {
        self.dismiss(Dismissal::Replaced);
        let delay = if agent.is_some() { self.options.delay } else { Delay::default() };
        // Each of these has been pushed before, or is small.
        let _ = pipe.push(&ToAgent::<P>::Welcome(delay));
        for (&queue, &Entries { kind, core, .. }) in &self.queues {
            let _ = pipe.push(&ToAgent::<P>::Event(Event::Queue { queue, kind, core }));
        }
        let mut resources: Vec<_> = self.resources.iter_mut().collect();
        resources.sort_unstable_by_key(|(_, resource)| resource.version);
        // Answers to pings along the way show that a long greeting is being read.
        let mut pings = 1;
        for some in resources.chunks_mut(256) {
            for (number, resource) in some {
                let _ = announce(&mut pipe, **number, resource);
            }
            let _ = pipe.push(&ToAgent::<P>::Ping);
            pings += 1;
        }
        let _ = pipe.push(&ToAgent::<P>::Event(Event::Synced));
        let _ = pipe.push(&ToAgent::<P>::Ping);
        let (launch, max_backlog) = (agent.flatten(), pipe.backlog() + MAX_BACKLOG);
        pipe.flush(Wake::No);
        self.session =
            Some(Session { pipe, launch, delay, max_backlog, pings, silence: 0, greeting: pings });
        self.status.attached = agent.is_some();
        self.status.attachments += u64::from(agent.is_some());
        self.rouse_all();
    }

    /// Ends the session. Its transactions that have not been taken never will be.
    pub(super) fn dismiss(&mut self, why: Dismissal) {
        self.end_session(why);
    }

    /// The same, but keeps the pipe, in which the reason may still be waiting.
    pub(super) fn end_session(&mut self, why: Dismissal) -> Option<Session> {
        let mut session = self.session.take()?;
        let _ = session.pipe.push(&ToAgent::<P>::Dismissed(why.clone()));
        session.pipe.flush(Wake::No);
        self.condemned.extend(session.launch);
        if std::mem::take(&mut self.status.attached) {
            self.status.dismissals += 1;
            self.status.last_dismissal = Some(why);
        }
        self.epoch += 1;
        self.expecting = self.expecting.map(|_| 0);
        for entries in self.queues.values_mut() {
            entries.open.clear();
            entries.staged.clear();
        }
        self.bell.ring();
        self.rouse_all();
        Some(session)
    }

    /// Has the sleepers look again at which descriptor to sleep on.
    fn rouse_all(&self) {
        self.queues.values().flat_map(|entries| &entries.sleepers).for_each(|one| one.bell.ring());
    }

    pub(super) fn tell(&mut self, event: Event<P>) -> Result<()> {
        self.session.as_mut().map_or(Ok(()), |session| session.pipe.push(&ToAgent::Event(event)))
    }

    pub(super) fn answer(
        &mut self,
        queue: QueueId,
        transaction: TransactionId,
        outcome: Outcome<P::Reply>,
    ) -> Result<()> {
        match outcome {
            Outcome::Applied(_) => {
                self.status.applied += 1;
                self.expecting = self.expecting.map(|_| 0);
            }
            Outcome::Stale => self.status.stale += 1,
            Outcome::Failed(_) => self.status.failed += 1,
        }
        self.tell(Event::Outcome { queue, transaction, outcome })
    }

    pub(super) fn answer_stale(&mut self, queue: QueueId, transaction: TransactionId) {
        self.answer(queue, transaction, Outcome::Stale).expect("the record is small");
    }

    /// Fails all the transactions of a queue that the host has not taken.
    pub(super) fn recall(&mut self, queue: QueueId, open_too: bool) {
        let Some(entries) = self.queues.get_mut(&queue) else { return };
        let open = if open_too { std::mem::take(&mut entries.open) } else { Vec::new() };
        for staged in std::mem::take(&mut entries.staged).into_iter().chain(open) {
            self.answer_stale(queue, staged.id);
        }
    }

    pub(super) fn flush(&mut self) {
        if let Some(session) = &mut self.session {
            session.pipe.flush(Wake::No);
        }
    }

    /// Leaves what has not been sent to the watchdog.
    pub(super) fn review_backlog(&mut self) {
        let Some(session) = &self.session else { return };
        let backlog = session.pipe.backlog();
        if backlog > session.max_backlog {
            self.dismiss(Dismissal::Hung);
        } else if backlog > 0 && std::mem::take(&mut self.resting) {
            self.bell.ring();
        }
    }

    pub(super) fn is_current(&self, stamp: Stamp) -> bool {
        self.resources.get(&stamp.resource).is_some_and(|known| known.version == stamp.version)
    }

    /// Moves what the agent has sent into the queues. Returns whether there was anything.
    pub(super) fn pump(&mut self) -> bool {
        self.try_pump().unwrap_or_else(|why| {
            self.dismiss(why);
            true
        })
    }

    fn try_pump(&mut self) -> Result<bool, Dismissal> {
        let Some(session) = &mut self.session else { return Ok(false) };
        if !session.pipe.fill().map_err(|_| Dismissal::Gone)? {
            return Ok(false);
        }
        while let Some(session) = &mut self.session {
            let record = session.pipe.pop().map_err(|_| nonsense("a malformed record"))?;
            let Some(record) = record else { break };
            self.accept(record)?;
        }
        Ok(true)
    }

    fn accept(&mut self, record: Read<P>) -> Result<(), Dismissal> {
        let Some(session) = &mut self.session else { return Ok(()) };
        match record {
            ToHost::Pong => {
                session.pings = session.pings.checked_sub(1).ok_or_else(|| nonsense("a pong"))?;
                (session.greeting, session.silence) = (session.greeting.saturating_sub(1), 0);
            }
            ToHost::Create { queue, .. } | ToHost::Commit { queue, .. }
                if queue.0 >= self.queues_made =>
            {
                return Err(nonsense("a queue that does not exist"));
            }
            ToHost::Create { queue, id, guards, decision } => {
                if guards.iter().any(|guard| guard.version > self.version) {
                    return Err(nonsense("a version that was never published"));
                }
                match self.queues.get_mut(&queue) {
                    Some(entries) if entries.open.len() + entries.staged.len() >= MAX_STAGED => {
                        return Err(nonsense("more transactions than a queue holds"));
                    }
                    Some(entries) => entries.open.push(Staged {
                        id,
                        guards,
                        decision,
                        wake: Wake::No,
                        due: None,
                    }),
                    None => {
                        self.answer_stale(queue, id);
                        self.flush();
                    }
                }
            }
            ToHost::Commit { queue, wake } => {
                let Some(entries) = self.queues.get_mut(&queue) else { return Ok(()) };
                let delay = if wake == Wake::Yes { session.delay.wake } else { session.delay.read };
                let due = (!delay.is_zero()).then(|| Instant::now() + delay);
                entries.staged.extend(entries.open.drain(..).map(|open| Staged {
                    wake,
                    due,
                    ..open
                }));
                let concerned = |sleeper: &&Sleeper| wake == Wake::Yes || !sleeper.wakes_only;
                entries.sleepers.iter().filter(concerned).for_each(|sleeper| sleeper.bell.ring());
            }
        }
        Ok(())
    }
}

fn nonsense(what: &str) -> Dismissal {
    Dismissal::Nonsense(what.into())
}

/// Pushes a resource's state, which stays where it is.
pub(super) fn announce<P: Protocol>(
    pipe: &mut Pipe,
    number: u64,
    resource: &mut Resource<P>,
) -> Result<()> {
    let stamp = Stamp { resource: number, version: resource.version };
    let state = resource.state.take().ok_or(Error::TooLarge)?;
    let record = ToAgent::<P>::Event(Event::Published { queue: resource.queue, stamp, state });
    let pushed = pipe.push(&record);
    if let ToAgent::Event(Event::Published { state, .. }) = record {
        resource.state = Some(state);
    }
    pushed
}

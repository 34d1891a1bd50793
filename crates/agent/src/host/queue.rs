//! A host's queues.

use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use super::Shared;
use super::state::{Entries, Resource, Sleeper, State, announce};
use crate::pipe::MAX_RECORD;
use crate::wait::{Bell, earlier, sleep};
use crate::{
    Dismissal, Error, Event, Outcome, Protocol, QueueId, QueueKind, Result, Stamp, TransactionId,
    Wake,
};

/// A batch leaves by itself once it has this many bytes.
const BATCH: usize = 32 << 10;

/// A decision whose guards were current when it was taken.
#[non_exhaustive]
pub struct Transaction<P: Protocol> {
    /// What [`QueueGuard::finish`] needs, now or later.
    pub ticket: Ticket,
    /// The versions that it was decided on.
    pub guards: Vec<Stamp>,
    /// What to do.
    pub decision: P::Decision,
}

/// The duty to answer one transaction.
#[derive(Debug)]
#[must_use]
pub struct Ticket {
    epoch: u64,
    queue: QueueId,
    id: TransactionId,
}

impl Ticket {
    /// The number by which the agent knows the transaction.
    pub fn id(&self) -> TransactionId {
        self.id
    }
}

/// A path for messages to the agent and transactions from it. It outlasts agents.
pub struct Queue<P: Protocol> {
    shared: Arc<Shared<P>>,
    id: QueueId,
}

impl<P: Protocol> Queue<P> {
    pub(super) fn new(shared: Arc<Shared<P>>, kind: QueueKind) -> Self {
        let mut state = shared.lock();
        let id = QueueId(state.queues_made);
        state.queues_made += 1;
        state.queues.insert(id, Entries::new(kind));
        drop(state);
        let this = Self { shared, id };
        this.set_kind(kind);
        this
    }

    /// The number by which the agent knows it.
    pub fn id(&self) -> QueueId {
        self.id
    }

    /// Ties it to a core, which the agent is told.
    pub fn associate(&self, core: u32) {
        self.change(|entries| entries.core = Some(core));
    }

    /// Changes how its entries travel.
    pub fn set_kind(&self, kind: QueueKind) {
        self.change(|entries| entries.kind = kind);
    }

    fn change(&self, change: impl FnOnce(&mut Entries<P>)) {
        let mut guard = self.lock();
        change(guard.entries());
        let &mut Entries { kind, core, .. } = guard.entries();
        let event = Event::Queue { queue: self.id, kind, core };
        guard.state.tell(event).expect("the record is small");
        guard.state.flush();
    }

    /// Locks the whole host, so that taking a transaction, applying it and publishing the result are
    /// one step. A thread must hold one guard at a time, and not for long.
    pub fn lock(&self) -> QueueGuard<'_, P> {
        QueueGuard { state: self.shared.lock(), queue: self.id }
    }

    /// Sends what is batched, which otherwise leaves at 32 KiB or within a quarter of the watchdog's
    /// period. A [`QueueKind::BatchedSync`] queue waits until it has arrived, or the agent is dismissed.
    pub fn flush(&self) {
        let mut guard = self.lock();
        guard.state.flush();
        let (epoch, sync) = (guard.state.epoch, guard.entries().kind == QueueKind::BatchedSync);
        drop(guard);
        if sync {
            self.sleep_until(None, false, |guard| {
                let session = guard.state.session.as_mut();
                let arrived = session.is_none_or(|session| session.pipe.is_delivered());
                // Another thread may take the completion, and rings nobody for it.
                let again = Some(Instant::now() + Duration::from_micros(200));
                if arrived || guard.state.epoch != epoch { Ok(true) } else { Err(again) }
            });
        }
    }

    /// Sleeps until the queue has a transaction, which may yet prove stale. Returns false after the
    /// timeout, or an [interruption](Queue::interrupt).
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        self.wait_for(timeout, false)
    }

    /// The same for a transaction that was committed with a wake-up. Others do not disturb the sleep.
    pub fn wait_for_wake(&self, timeout: Option<Duration>) -> bool {
        self.wait_for(timeout, true)
    }

    /// Ends one wait: a present one, or else the next.
    pub fn interrupt(&self) {
        let mut guard = self.lock();
        guard.entries().interrupted = true;
        guard.entries().sleepers.iter().for_each(|sleeper| sleeper.bell.ring());
    }

    fn wait_for(&self, timeout: Option<Duration>, wakes_only: bool) -> bool {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.sleep_until(deadline, wakes_only, |guard| {
            let entries = guard.entries();
            if std::mem::take(&mut entries.interrupted) {
                return Ok(false);
            }
            let wanted = entries.staged.iter().find(|one| !wakes_only || one.wake == Wake::Yes);
            match wanted.ok_or(None)?.due {
                Some(due) if Instant::now() < due => Err(Some(due)),
                _ => Ok(true),
            }
        })
    }

    /// Sleeps until `look` has an answer. Its error is when to look again if nothing arrives.
    fn sleep_until(
        &self,
        deadline: Option<Instant>,
        wakes_only: bool,
        mut look: impl FnMut(&mut QueueGuard<'_, P>) -> Result<bool, Option<Instant>>,
    ) -> bool {
        let mut guard = self.lock();
        loop {
            // One completion queue serves all sleepers, so it is armed for the lightest of them.
            let mut sleepers = guard.state.queues.values().flat_map(|entries| &entries.sleepers);
            let all = wakes_only && sleepers.all(|sleeper| sleeper.wakes_only);
            let retry = guard.state.session.as_mut().and_then(|session| session.pipe.arm(all));
            let came = guard.state.pump();
            let again = match look(&mut guard) {
                Ok(answer) => return answer,
                Err(_) if deadline.is_some_and(|deadline| deadline <= Instant::now()) => {
                    return false;
                }
                Err(_) if came => continue,
                Err(again) => again,
            };
            let mut until = earlier(deadline, earlier(again, retry));
            let bell = guard.state.spare_bells.pop().or_else(|| Bell::new().ok().map(Arc::new));
            match &bell {
                Some(bell) => {
                    guard.entries().sleepers.push(Sleeper { bell: bell.clone(), wakes_only })
                }
                // Without a descriptor to be rung on, polling is what is left.
                None => until = earlier(until, Some(Instant::now() + Duration::from_millis(1))),
            }
            let pipe = guard.state.session.as_ref().map(|session| session.pipe.descriptor());
            drop(guard);
            let own = bell.as_deref().map(std::os::fd::AsFd::as_fd);
            sleep(pipe.iter().map(|pipe| pipe.as_fd()).chain(own), until);
            guard = self.lock();
            if let Some(bell) = bell {
                guard.entries().sleepers.retain(|sleeper| !Arc::ptr_eq(&sleeper.bell, &bell));
                bell.silence();
                guard.state.spare_bells.push(bell);
            }
        }
    }
}

impl<P: Protocol> Drop for Queue<P> {
    fn drop(&mut self) {
        let (mut state, queue) = (self.shared.lock(), self.id);
        state.recall(queue, true);
        let gone = state.resources.extract_if(|_, resource| resource.queue == queue);
        let gone: Vec<_> = gone.map(|(number, _)| Event::Retracted(number)).collect();
        for event in gone.into_iter().chain([Event::QueueDestroyed(queue)]) {
            state.tell(event).expect("the record is small");
        }
        state.queues.remove(&queue);
        state.flush();
        state.review_backlog();
    }
}

/// The use of a queue. What an in-place queue is given leaves, all together, when this is dropped.
pub struct QueueGuard<'a, P: Protocol> {
    state: MutexGuard<'a, State<P>>,
    queue: QueueId,
}

impl<P: Protocol> QueueGuard<'_, P> {
    fn entries(&mut self) -> &mut Entries<P> {
        self.state.queues.get_mut(&self.queue).expect("a queue outlives its guards")
    }

    /// Sets a resource's state. Transactions that were decided on an earlier one become stale.
    pub fn publish(&mut self, resource: u64, state: P::State) -> Result<Stamp> {
        let host = &mut *self.state;
        let version = host.version + 1;
        let mut known = Resource { queue: self.queue, version, state: Some(state) };
        match &mut host.session {
            Some(session) => announce(&mut session.pipe, resource, &mut known)?,
            // A later agent must be able to take it, with the words that go before it.
            None => match postcard::to_stdvec(&known.state) {
                Ok(bytes) if bytes.len() + 32 <= MAX_RECORD => {}
                _ => return Err(Error::TooLarge),
            },
        }
        host.version = version;
        host.resources.insert(resource, known);
        Ok(Stamp { resource, version })
    }

    /// Removes a resource. Transactions that it guards become stale.
    pub fn retract(&mut self, resource: u64) {
        if self.state.resources.remove(&resource).is_some() {
            self.state.tell(Event::Retracted(resource)).expect("the record is small");
        }
    }

    /// Whether the resource still has that version, for a transaction that is applied in steps.
    pub fn is_current(&self, stamp: Stamp) -> bool {
        self.state.is_current(stamp)
    }

    /// Sends a message.
    pub fn send(&mut self, message: P::Message) -> Result<()> {
        self.state.tell(Event::Message { queue: self.queue, message })
    }

    /// Fetches what the agent has committed, so that a later [`QueueGuard::poll`] need not wait for
    /// the link.
    pub fn prefetch(&mut self) {
        self.state.pump();
    }

    /// Whether a transaction has been fetched, or is being. [`QueueGuard::poll`] may not have it yet.
    pub fn has_pending(&mut self) -> bool {
        !self.entries().staged.is_empty()
    }

    /// Takes the next transaction whose guards are current, and fails the stale ones before it.
    pub fn poll(&mut self) -> Option<Transaction<P>> {
        if self.entries().staged.is_empty() {
            self.state.pump();
        }
        loop {
            let staged = &mut self.entries().staged;
            if staged.front()?.due.is_some_and(|due| Instant::now() < due) {
                return None;
            }
            let (next, queue) = (staged.pop_front()?, self.queue);
            if next.guards.iter().all(|&guard| self.state.is_current(guard)) {
                let ticket = Ticket { epoch: self.state.epoch, queue, id: next.id };
                return Some(Transaction { ticket, guards: next.guards, decision: next.decision });
            }
            self.state.answer_stale(queue, next.id);
        }
    }

    /// Tells the agent what became of a transaction, unless that agent has been dismissed since. A
    /// reply that is too large reaches it as a failure.
    pub fn finish(&mut self, ticket: Ticket, outcome: Outcome<P::Reply>) -> Result<()> {
        let Ticket { epoch, queue, id: transaction } = ticket;
        if epoch != self.state.epoch {
            return Ok(());
        }
        self.state.answer(queue, transaction, outcome).inspect_err(|error| {
            let outcome = Outcome::Failed(error.to_string());
            let _ = self.state.tell(Event::Outcome { queue, transaction, outcome });
        })
    }

    /// Dismisses the agent that committed a transaction which no sound policy would have.
    pub fn reject(&mut self, ticket: Ticket, why: &str) {
        if ticket.epoch == self.state.epoch {
            self.state.dismiss(Dismissal::Nonsense(why.into()));
        }
    }

    /// Fails as stale every committed transaction that waits in a queue of this host.
    pub fn recall(&mut self, queue: QueueId) {
        self.state.recall(queue, false);
    }

    /// Says whether the host is waiting for a decision. While it is, an agent that has no transaction
    /// applied or waiting for a whole watchdog period is dismissed.
    pub fn expect_decision(&mut self, expected: bool) {
        self.state.expecting = expected.then(|| self.state.expecting.unwrap_or(0));
    }

    /// Says that nobody will poll for a while, so that a wake-up is passed on without delay.
    pub fn look_away(&mut self) {
        self.state.flush();
        self.state.session.iter().for_each(|session| session.pipe.look_away());
    }
}

impl<P: Protocol> Drop for QueueGuard<'_, P> {
    fn drop(&mut self) {
        let backlog = self.state.session.as_ref().map_or(0, |session| session.pipe.backlog());
        if backlog > 0 {
            if backlog >= BATCH || self.entries().kind == QueueKind::InPlace {
                self.state.flush();
            }
            self.state.review_backlog();
        }
    }
}

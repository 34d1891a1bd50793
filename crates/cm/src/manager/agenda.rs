//! What a manager owes the outside: datagrams, events and wake-ups. Transitions that arm a timer live here.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::connection::{Connection, Owner, State, timeout};
use crate::wire::Datagram;
use crate::{Config, ConnectionId, Event};

pub(super) struct Agenda<P> {
    pub datagrams: VecDeque<(P, Datagram)>,
    pub events: VecDeque<(ConnectionId, Event)>,
    /// Holds exactly the connections' `deadline`s.
    pub timers: BTreeSet<(Duration, ConnectionId)>,
}

impl<P: Clone> Agenda<P> {
    pub fn new() -> Self {
        Self { datagrams: VecDeque::new(), events: VecDeque::new(), timers: BTreeSet::new() }
    }

    pub fn send(&mut self, connection: &Connection<P>, datagram: Datagram) {
        self.datagrams.push_back((connection.peer.clone(), datagram));
    }

    pub fn repeat(&mut self, connection: &Connection<P>) {
        if let Some(last) = &connection.last {
            self.send(connection, **last);
        }
    }

    pub fn report(&mut self, connection: &Connection<P>, event: Event) {
        if !matches!(connection.owner, Owner::Lingering(_)) {
            self.events.push_back((connection.id, event));
        }
    }

    pub fn set_timer(&mut self, connection: &mut Connection<P>, deadline: Option<Duration>) {
        if let Some(old) = std::mem::replace(&mut connection.deadline, deadline) {
            self.timers.remove(&(old, connection.id));
        }
        self.timers.extend(deadline.map(|deadline| (deadline, connection.id)));
    }

    /// Enters a state in which nothing is awaited.
    pub fn rest(&mut self, connection: &mut Connection<P>, state: State) {
        connection.state = state;
        connection.last = None;
        self.set_timer(connection, None);
    }

    /// Enters a state in which `datagram` is repeated until the peer answers it.
    pub fn ask(
        &mut self,
        now: Duration,
        config: &Config,
        connection: &mut Connection<P>,
        state: State,
        datagram: Datagram,
    ) {
        connection.state = state;
        connection.last = Some(Box::new(datagram));
        connection.patience = timeout(config.response_timeout);
        connection.interval = config.first_repeat.clamp(timeout(0), connection.patience);
        connection.retries_left = config.max_retries;
        self.set_timer(connection, Some(now + connection.interval));
        self.send(connection, datagram);
    }

    /// Enters timewait (clause 12.9.8.4), sending `last_word` if there is one.
    pub fn finish(
        &mut self,
        now: Duration,
        connection: &mut Connection<P>,
        last_word: Option<Datagram>,
    ) {
        connection.state = State::Timewait;
        connection.last = last_word.map(Box::new);
        // An answer about a datagram service has no acknowledgement, so it is kept for the first retry.
        let wait = match connection.is_datagram() {
            true => connection.patience * 2,
            false => timeout(connection.terms.route.path.ack_timeout),
        };
        self.set_timer(connection, Some(now + wait));
        self.repeat(connection);
    }
}

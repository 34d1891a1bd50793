//! The connections and listeners of one endpoint, and the calls that an application makes on them.

mod agenda;
mod connection;
mod receive;
mod timers;

use std::collections::BTreeMap;
use std::time::Duration;

use self::agenda::Agenda;
use self::connection::{Connection, Owner, State, padded, timeout};
use crate::ip::Scope;
use crate::wire::{DATAGRAM_LEN, Message};
use crate::{
    Config, ConnectionId, Error, Event, ListenerId, Negotiated, Offer, Reason, Route,
    ServiceStatus, Transport,
};

/// The connection manager of one endpoint, whose peers have addresses of type `P`.
///
/// `now` is the time since any fixed origin. After each call, drain [`poll_transmit`](Self::poll_transmit)
/// and [`poll_event`](Self::poll_event), and arrange to [`tick`](Self::tick) at [`deadline`](Self::deadline).
pub struct Manager<P> {
    config: Config,
    listeners: BTreeMap<ListenerId, Listener>,
    connections: BTreeMap<ConnectionId, Box<Connection<P>>>,
    /// Connections that a peer asked for, by that peer's ID, to recognise repeated requests.
    requested: BTreeMap<(P, u32), ConnectionId>,
    /// Released connections, oldest first.
    lingering: BTreeMap<u64, ConnectionId>,
    agenda: Agenda<P>,
    /// Numbers listeners and releases.
    serial: u64,
    last_id: u32,
}

struct Listener {
    scope: Scope,
    transport: Transport,
    /// Free places in the backlog.
    room: usize,
}

impl<P: Clone + Ord> Manager<P> {
    /// A manager with no connections.
    pub fn new(config: Config) -> Self {
        Self {
            last_id: scramble(config.seed) as u32,
            config,
            listeners: BTreeMap::new(),
            connections: BTreeMap::new(),
            requested: BTreeMap::new(),
            lingering: BTreeMap::new(),
            agenda: Agenda::new(),
            serial: 0,
        }
    }

    /// Answers requests for `service_id` at the addresses in `scope`. While `backlog` of them wait to be
    /// [taken](Self::take), more are dropped, and their senders repeat them.
    pub fn listen(
        &mut self,
        service_id: u64,
        scope: Scope,
        transport: Transport,
        backlog: usize,
    ) -> ListenerId {
        self.serial += 1;
        let id = ListenerId { service_id, serial: self.serial };
        self.listeners.insert(id, Listener { scope, transport, room: backlog });
        id
    }

    /// Stops listening, and rejects and releases the requests that were not taken.
    pub fn unlisten(&mut self, now: Duration, listener: ListenerId) {
        self.listeners.remove(&listener);
        for id in self.select(|connection| connection.owner == Owner::Backlog(listener)) {
            self.release(now, id);
        }
    }

    /// Takes a request out of its listener's backlog. The caller must [release](Self::release) it in the end.
    pub fn take(&mut self, id: ConnectionId) -> Result<(), Error> {
        let connection = self.connections.get_mut(&id).ok_or(Error::State)?;
        let Owner::Backlog(listener) = connection.owner else { return Err(Error::State) };
        connection.owner = Owner::Application;
        if let Some(listener) = self.listeners.get_mut(&listener) {
            listener.room += 1;
        }
        Ok(())
    }

    /// Asks `peer` for a connection or, with [`Transport::Ud`], for the queue pair of a service.
    pub fn connect(
        &mut self,
        now: Duration,
        peer: P,
        service_id: u64,
        transport: Transport,
        route: Route,
        offer: &Offer,
    ) -> Result<ConnectionId, Error> {
        let mut connection = self.create(peer, service_id, transport, route)?;
        connection.local_qpn = offer.qpn & QPN_MASK;
        connection.terms.responder_resources = offer.responder_resources;
        connection.terms.initiator_depth = offer.initiator_depth;
        connection.terms.retry_count = offer.retry_count.min(7);
        let request = connection.request(&self.config, offer)?;
        self.agenda.ask(now, &self.config, &mut connection, State::RequestSent, request);
        let id = connection.id;
        self.connections.insert(id, connection);
        Ok(id)
    }

    /// Sends an unanswered request to `peer` instead, for a driver that has only now found the listener.
    pub fn redirect(&mut self, id: ConnectionId, peer: P, route: Route) -> Result<(), Error> {
        let connection = held(&mut self.connections, id)?;
        if connection.state != State::RequestSent {
            return Err(Error::State);
        }
        (connection.peer, connection.terms.route) = (peer, route);
        self.agenda.repeat(connection);
        Ok(())
    }

    /// Ends a request that never found a peer: as its host would for a port that nobody has, or as one
    /// that had no answer.
    pub fn abandon(&mut self, id: ConnectionId, has_reached_host: bool) -> Result<(), Error> {
        let connection = held(&mut self.connections, id)?;
        if connection.state != State::RequestSent {
            return Err(Error::State);
        }
        let event = match (has_reached_host, connection.is_datagram()) {
            (false, _) => Event::Unreachable,
            (true, true) => {
                Event::Resolved { status: ServiceStatus::UNSUPPORTED, offer: Offer::default() }
            }
            (true, false) => {
                Event::Rejected { reason: Reason::INVALID_SERVICE, private_data: Vec::new() }
            }
        };
        self.agenda.report(connection, event);
        self.close(id);
        Ok(())
    }

    /// Accepts a request.
    pub fn accept(&mut self, now: Duration, id: ConnectionId, offer: &Offer) -> Result<(), Error> {
        let connection = held(&mut self.connections, id)?;
        if connection.state != State::RequestReceived {
            return Err(Error::State);
        }
        if connection.is_datagram() {
            let answer = connection.service_reply(ServiceStatus::VALID, offer)?;
            self.agenda.finish(now, connection, Some(answer));
            return Ok(());
        }
        let reply = connection.reply(&self.config, offer)?;
        connection.local_qpn = offer.qpn & QPN_MASK;
        connection.terms.responder_resources = offer.responder_resources;
        connection.terms.initiator_depth = offer.initiator_depth;
        self.agenda.ask(now, &self.config, connection, State::ReplySent, reply);
        Ok(())
    }

    /// Confirms a reply, which establishes the connection.
    pub fn confirm(&mut self, id: ConnectionId) -> Result<(), Error> {
        let connection = held(&mut self.connections, id)?;
        if connection.state != State::ReplyReceived {
            return Err(Error::State);
        }
        self.agenda.rest(connection, State::Established);
        self.agenda.send(connection, connection.confirmation(Message::Ready));
        Ok(())
    }

    /// Establishes an accepted connection because its data arrived ahead of the confirmation.
    pub fn notify(&mut self, id: ConnectionId) -> Result<(), Error> {
        let connection = held(&mut self.connections, id)?;
        match connection.state {
            State::ReplySent => {
                self.agenda.rest(connection, State::Established);
                self.agenda.report(connection, Event::Established);
                Ok(())
            }
            State::Established => Err(Error::Established),
            _ => Err(Error::State),
        }
    }

    /// Refuses a request or a reply, or abandons a connection that is not yet established.
    pub fn reject(
        &mut self,
        now: Duration,
        id: ConnectionId,
        reason: Reason,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let connection = held(&mut self.connections, id)?;
        let refusal = match (connection.state, connection.is_datagram()) {
            (State::RequestReceived, true) => {
                let offer = Offer { private_data: private_data.to_vec(), ..Offer::default() };
                connection.service_reply(ServiceStatus::REJECTED, &offer)?
            }
            (
                State::RequestSent
                | State::RequestReceived
                | State::ReplySent
                | State::ReplyReceived,
                false,
            ) => connection.rejection(&self.config, reason, padded(private_data)?),
            _ => return Err(Error::State),
        };
        self.agenda.finish(now, connection, Some(refusal));
        Ok(())
    }

    /// Ends an established connection, or answers the peer's wish to. In other states it does nothing.
    pub fn disconnect(&mut self, now: Duration, id: ConnectionId) -> Result<(), Error> {
        let connection = held(&mut self.connections, id)?;
        match connection.state {
            State::Established => {
                let request = connection.disconnect_request();
                self.agenda.ask(now, &self.config, connection, State::DisconnectSent, request);
            }
            State::DisconnectReceived => {
                let answer = connection.confirmation(Message::Disconnected);
                self.agenda.finish(now, connection, Some(answer));
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives up a connection in any state, telling the peer. No more of its events are reported.
    pub fn release(&mut self, now: Duration, id: ConnectionId) {
        // Each call applies to some states only, and the others refuse it without effect.
        let _ = self.take(id);
        let Ok(connection) = held(&mut self.connections, id) else { return };
        let reason =
            if connection.state == State::RequestSent { Reason::TIMEOUT } else { Reason::CONSUMER };
        let _ = self.reject(now, id, reason, &[]);
        let _ = self.disconnect(now, id);
        self.agenda.events.retain(|(about, _)| *about != id);

        self.serial += 1;
        self.lingering.insert(self.serial, id);
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.owner = Owner::Lingering(self.serial);
            if !matches!(connection.state, State::DisconnectSent | State::Timewait) {
                self.close(id);
            }
        }
        if self.lingering.len() > self.config.max_lingering
            && let Some((_, oldest)) = self.lingering.pop_first()
        {
            self.close(oldest);
        }
    }

    /// The attributes for the local queue pair, until the connection begins to end.
    pub fn negotiated(&self, id: ConnectionId) -> Option<&Negotiated> {
        let connection = self.connections.get(&id)?;
        let ending =
            [State::DisconnectSent, State::DisconnectReceived, State::Timewait, State::Closed];
        (!ending.contains(&connection.state)).then_some(&connection.terms)
    }

    /// The peer of a connection, and the way to it.
    pub fn peer(&self, id: ConnectionId) -> Option<(&P, &Route)> {
        self.connections.get(&id).map(|connection| (&connection.peer, &connection.terms.route))
    }

    /// How many connections take up memory, lingering ones included.
    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    /// The next datagram to send, and to whom.
    pub fn poll_transmit(&mut self) -> Option<(P, [u8; DATAGRAM_LEN])> {
        self.agenda.datagrams.pop_front().map(|(peer, datagram)| (peer, datagram.encode()))
    }

    /// The next event, and the connection that it is about.
    pub fn poll_event(&mut self) -> Option<(ConnectionId, Event)> {
        self.agenda.events.pop_front()
    }

    /// A connection with a fresh ID, set up as a requester's and not yet in the table.
    fn create(
        &mut self,
        peer: P,
        service_id: u64,
        transport: Transport,
        route: Route,
    ) -> Result<Box<Connection<P>>, Error> {
        if self.connections.len() - self.lingering.len() >= self.config.max_connections {
            return Err(Error::Full);
        }
        // IDs go round in order, so one is not seen again until 2³² others have been.
        let id = loop {
            self.last_id = self.last_id.wrapping_add(1);
            if self.last_id != 0 && !self.connections.contains_key(&ConnectionId(self.last_id)) {
                break ConnectionId(self.last_id);
            }
        };
        let noise = scramble(self.config.seed ^ u64::from(id.0));
        let patience = timeout(self.config.response_timeout);
        Ok(Box::new(Connection {
            id,
            peer,
            state: State::RequestSent,
            owner: Owner::Application,
            remote_id: 0,
            transaction: noise << 32 | u64::from(id.0),
            service_id,
            local_qpn: 0,
            terms: Negotiated {
                transport,
                active: true,
                route,
                remote_qpn: None,
                send_psn: 0,
                receive_psn: (noise >> 40) as u32,
                responder_resources: 0,
                initiator_depth: 0,
                retry_count: 0,
                rnr_retry_count: 0,
            },
            last: None,
            deadline: None,
            interval: patience,
            patience,
            retries_left: 0,
        }))
    }

    fn select(&self, wanted: impl Fn(&Connection<P>) -> bool) -> Vec<ConnectionId> {
        self.connections
            .values()
            .filter(|connection| wanted(connection))
            .map(|connection| connection.id)
            .collect()
    }

    /// Ends a connection's part in the protocol. It stays in the table until it is released.
    fn close(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if connection.state != State::Closed && !connection.terms.active {
            self.requested.remove(&(connection.peer.clone(), connection.remote_id));
        }
        self.agenda.rest(connection, State::Closed);
        if let Owner::Lingering(serial) = connection.owner {
            self.lingering.remove(&serial);
            self.connections.remove(&id);
        }
    }
}

const QPN_MASK: u32 = 0xff_ffff;

/// A connection that the application holds.
fn held<P>(
    connections: &mut BTreeMap<ConnectionId, Box<Connection<P>>>,
    id: ConnectionId,
) -> Result<&mut Connection<P>, Error> {
    connections
        .get_mut(&id)
        .map(Box::as_mut)
        .filter(|connection| connection.owner == Owner::Application)
        .ok_or(Error::State)
}

/// Spreads nearby numbers far apart.
fn scramble(value: u64) -> u64 {
    let product = u128::from(value ^ 0x5555_5555_5555_5555) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

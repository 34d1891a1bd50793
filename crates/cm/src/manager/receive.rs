//! What each message does in each state (clause 12.9.7). A message that fits no state is dropped.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Manager;
use super::connection::{
    ABOUT_NEITHER, ABOUT_REPLY, ABOUT_REQUEST, Connection, Owner, State, timeout,
};
use crate::wire::{self, Datagram, Message};
use crate::{
    ConnectionId, Error, Event, ListenerId, Offer, Reason, Route, ServiceStatus, Transport, ip,
};

/// A request for a connection or for a datagram service.
struct Incoming {
    remote_id: u32,
    transaction: u64,
    service_id: u64,
    transport: Transport,
    route: Route,
    send_psn: u32,
    offer: Offer,
}

impl<P: Clone + Ord> Manager<P> {
    /// Acts on a datagram from `peer`.
    pub fn receive(&mut self, now: Duration, peer: P, bytes: &[u8]) -> Result<(), Error> {
        let Datagram { transaction, modifier, message } =
            Datagram::parse(bytes).map_err(Error::Malformed)?;
        let answer = match &message {
            Message::Request(request) => self.on_request(&peer, transaction, modifier, request),
            Message::ServiceRequest(request) => {
                self.on_service_request(&peer, transaction, request)
            }
            Message::Reply(reply) => self.on_reply(&peer, modifier, reply),
            Message::Disconnect(request) => self.on_disconnect(now, &peer, transaction, request),
            Message::Ready(ready) => self.on_ready(&peer, ready),
            Message::Receipt(receipt) => self.on_receipt(now, &peer, receipt),
            Message::Reject(reject) => self.on_reject(now, &peer, reject),
            Message::Disconnected(answer) => self.on_disconnected(now, &peer, answer),
            Message::ServiceReply(reply) => self.on_service_reply(&peer, modifier, reply),
        };
        // Each handler returns what to say, if anything, on behalf of a connection that does not exist.
        if let Some(message) = answer {
            self.agenda.datagrams.push_back((peer, Datagram { transaction, modifier: 0, message }));
        }
        Ok(())
    }

    fn on_request(
        &mut self,
        peer: &P,
        transaction: u64,
        modifier: u32,
        request: &wire::Request,
    ) -> Option<Message> {
        let refuse = |reason| Some(refusal(0, request.local_id, ABOUT_REQUEST, reason));
        let transport = match (request.transport, request.extended_transport) {
            (0, _) => Transport::Rc,
            (1, _) => Transport::Uc,
            (3, 1) => Transport::Xrc,
            _ => return refuse(Reason::INVALID_TRANSPORT),
        };
        if !(1..=5).contains(&request.mtu) {
            return refuse(Reason::INVALID_MTU);
        }
        let theirs = request.primary;
        let path = wire::Path {
            local_lid: theirs.remote_lid,
            remote_lid: theirs.local_lid,
            local_gid: theirs.remote_gid,
            remote_gid: theirs.local_gid,
            ..theirs
        };
        let offer = Offer {
            qpn: request.qpn,
            qkey: 0,
            responder_resources: request.responder_resources,
            initiator_depth: request.initiator_depth,
            retry_count: request.retry_count,
            rnr_retry_count: request.rnr_retry_count,
            flow_control: request.flow_control,
            srq: request.srq,
            vendor: request.vendor,
            vendor_options: modifier,
            private_data: request.private_data.to_vec(),
        };
        let incoming = Incoming {
            remote_id: request.local_id,
            transaction,
            service_id: request.service_id,
            transport,
            route: Route { path, mtu: request.mtu, pkey: request.pkey },
            send_psn: request.starting_psn,
            offer,
        };
        self.admit(peer, incoming).err().and_then(refuse)
    }

    fn on_service_request(
        &mut self,
        peer: &P,
        transaction: u64,
        request: &wire::ServiceRequest,
    ) -> Option<Message> {
        let incoming = Incoming {
            remote_id: request.request_id,
            transaction,
            service_id: request.service_id,
            transport: Transport::Ud,
            route: Route { pkey: request.pkey, ..Route::default() },
            send_psn: 0,
            offer: Offer { private_data: request.private_data.to_vec(), ..Offer::default() },
        };
        let status = match self.admit(peer, incoming).err()? {
            Reason::NO_RESOURCES => ServiceStatus::NO_QUEUE_PAIR,
            _ => ServiceStatus::UNSUPPORTED,
        };
        Some(Message::ServiceReply(wire::ServiceReply {
            request_id: request.request_id,
            status: status.0,
            service_id: request.service_id,
            ..Default::default()
        }))
    }

    /// Puts a new request in its listener's backlog, and answers a repeated one as it was answered before.
    fn admit(&mut self, peer: &P, incoming: Incoming) -> Result<(), Reason> {
        let Incoming { remote_id, service_id, transport, offer, .. } = incoming;
        if let Some(connection) =
            self.requested.get(&(peer.clone(), remote_id)).and_then(|id| self.connections.get(id))
        {
            match connection.state {
                State::RequestReceived if !connection.is_datagram() => {
                    self.agenda.send(connection, connection.receipt(&self.config, ABOUT_REQUEST));
                }
                State::ReplySent | State::Timewait => self.agenda.repeat(connection),
                _ => {}
            }
            return Ok(());
        }

        let (header, _) = ip::Header::parse(&offer.private_data).ok_or(Reason::INVALID_SERVICE)?;
        let candidates =
            ListenerId { service_id, serial: 0 }..=ListenerId { service_id, serial: u64::MAX };
        let (&listener, found) = (self.listeners.range(candidates))
            .find(|(_, listener)| listener.scope.covers(header.destination))
            .ok_or(Reason::INVALID_SERVICE)?;
        if found.transport != transport {
            return Err(Reason::INVALID_TRANSPORT);
        }
        if found.room == 0 {
            return Ok(());
        }

        let mut connection = self
            .create(peer.clone(), service_id, transport, incoming.route)
            .map_err(|_| Reason::NO_RESOURCES)?;
        connection.state = State::RequestReceived;
        connection.owner = Owner::Backlog(listener);
        connection.transaction = incoming.transaction;
        connection.terms.active = false;
        connection.terms.retry_count = offer.retry_count;
        learn(&mut connection, remote_id, incoming.send_psn, &offer);
        self.listeners.entry(listener).and_modify(|listener| listener.room -= 1);
        self.agenda.report(&connection, Event::Requested { listener, offer });
        self.requested.insert((peer.clone(), remote_id), connection.id);
        self.connections.insert(connection.id, connection);
        Ok(())
    }

    fn on_reply(&mut self, peer: &P, modifier: u32, reply: &wire::Reply) -> Option<Message> {
        let Some(connection) = find(&mut self.connections, peer, reply.remote_id, reply.local_id)
        else {
            return Some(refusal(reply.remote_id, reply.local_id, ABOUT_REPLY, Reason::INVALID_ID));
        };
        match connection.state {
            State::RequestSent => {
                let offer = Offer {
                    qpn: reply.qpn,
                    qkey: 0,
                    responder_resources: reply.responder_resources,
                    initiator_depth: reply.initiator_depth,
                    retry_count: 0,
                    rnr_retry_count: reply.rnr_retry_count,
                    flow_control: reply.flow_control,
                    srq: reply.srq,
                    vendor: u32::from_be_bytes([
                        0,
                        reply.vendor_high,
                        reply.vendor_middle,
                        reply.vendor_low,
                    ]),
                    vendor_options: modifier,
                    private_data: reply.private_data.to_vec(),
                };
                learn(connection, reply.local_id, reply.starting_psn, &offer);
                self.agenda.rest(connection, State::ReplyReceived);
                self.agenda.report(connection, Event::Replied(offer));
            }
            State::ReplyReceived => {
                self.agenda.send(connection, connection.receipt(&self.config, ABOUT_REPLY))
            }
            State::Established => {
                self.agenda.send(connection, connection.confirmation(Message::Ready))
            }
            State::Timewait => self.agenda.repeat(connection),
            _ => {}
        }
        None
    }

    fn on_ready(&mut self, peer: &P, ready: &wire::Confirm) -> Option<Message> {
        let Some(connection) = find(&mut self.connections, peer, ready.remote_id, ready.local_id)
        else {
            return Some(refusal(
                ready.remote_id,
                ready.local_id,
                ABOUT_NEITHER,
                Reason::INVALID_ID,
            ));
        };
        match connection.state {
            State::ReplySent => {
                self.agenda.rest(connection, State::Established);
                self.agenda.report(connection, Event::Established);
            }
            State::Timewait => self.agenda.repeat(connection),
            _ => {}
        }
        None
    }

    fn on_receipt(&mut self, now: Duration, peer: &P, receipt: &wire::Receipt) -> Option<Message> {
        let connection = find(&mut self.connections, peer, receipt.remote_id, receipt.local_id)?;
        if let (State::RequestSent, ABOUT_REQUEST) | (State::ReplySent, ABOUT_REPLY) =
            (connection.state, receipt.subject)
        {
            connection.patience = connection.patience.max(timeout(receipt.service_timeout));
            connection.interval = connection.patience;
            let deadline = now + connection.interval;
            self.agenda.set_timer(connection, Some(deadline));
        }
        None
    }

    fn on_reject(&mut self, now: Duration, peer: &P, reject: &wire::Reject) -> Option<Message> {
        let id = match reject.remote_id {
            0 => self.requested.get(&(peer.clone(), reject.local_id))?.0,
            id => id,
        };
        let connection = find(&mut self.connections, peer, id, reject.local_id)?;
        let event = match connection.state {
            State::DisconnectReceived | State::Timewait | State::Closed => return None,
            State::DisconnectSent => Event::Disconnected { timed_out: false },
            _ => Event::Rejected {
                reason: Reason(reject.reason),
                private_data: reject.private_data.to_vec(),
            },
        };
        self.agenda.report(connection, event);
        match connection.state {
            // No queue pair can have sent anything yet, so there is nothing to wait out.
            State::RequestSent => self.close(ConnectionId(id)),
            _ => self.agenda.finish(now, connection, None),
        }
        None
    }

    fn on_disconnect(
        &mut self,
        now: Duration,
        peer: &P,
        transaction: u64,
        request: &wire::Disconnect,
    ) -> Option<Message> {
        let (local_id, remote_id) = (request.remote_id, request.local_id);
        let done = Some(Message::Disconnected(wire::Confirm {
            local_id,
            remote_id,
            ..Default::default()
        }));
        let Some(connection) = find(&mut self.connections, peer, local_id, remote_id) else {
            return done;
        };
        match connection.state {
            State::Timewait => return done,
            _ if request.remote_qpn != connection.local_qpn => {}
            State::ReplySent | State::Established => {
                if connection.state == State::ReplySent {
                    // Only an established peer disconnects, so its confirmation was lost.
                    self.agenda.report(connection, Event::Established);
                }
                connection.transaction = transaction;
                self.agenda.rest(connection, State::DisconnectReceived);
                self.agenda.report(connection, Event::Disconnected { timed_out: false });
            }
            State::DisconnectSent => {
                self.agenda.report(connection, Event::Disconnected { timed_out: false });
                self.agenda.finish(now, connection, None);
                return done;
            }
            _ => {}
        }
        None
    }

    fn on_disconnected(
        &mut self,
        now: Duration,
        peer: &P,
        answer: &wire::Confirm,
    ) -> Option<Message> {
        let connection = find(&mut self.connections, peer, answer.remote_id, answer.local_id)?;
        if connection.state == State::DisconnectSent {
            self.agenda.report(connection, Event::Disconnected { timed_out: false });
            self.agenda.finish(now, connection, None);
        }
        None
    }

    fn on_service_reply(
        &mut self,
        peer: &P,
        modifier: u32,
        reply: &wire::ServiceReply,
    ) -> Option<Message> {
        let id = ConnectionId(reply.request_id);
        let connection = self.connections.get(&id)?;
        if connection.peer == *peer
            && connection.is_datagram()
            && connection.state == State::RequestSent
        {
            let offer = Offer {
                qpn: reply.qpn,
                qkey: reply.qkey,
                vendor: u32::from(reply.vendor_high) << 8 | u32::from(reply.vendor_low),
                vendor_options: modifier,
                private_data: reply.private_data.to_vec(),
                ..Offer::default()
            };
            self.agenda
                .report(connection, Event::Resolved { status: ServiceStatus(reply.status), offer });
            self.close(id);
        }
        None
    }
}

/// The open connection with these IDs, if it is `peer`'s: nobody else may speak for it.
fn find<'a, P: Eq>(
    connections: &'a mut BTreeMap<ConnectionId, Box<Connection<P>>>,
    peer: &P,
    local_id: u32,
    remote_id: u32,
) -> Option<&'a mut Connection<P>> {
    connections.get_mut(&ConnectionId(local_id)).map(Box::as_mut).filter(|connection| {
        let known = connection.terms.remote_qpn.is_some();
        connection.peer == *peer
            && !connection.is_datagram()
            && connection.state != State::Closed
            && (!known || connection.remote_id == remote_id)
    })
}

/// Records the peer's terms. What it issues we serve, and the other way round.
fn learn<P>(connection: &mut Connection<P>, remote_id: u32, send_psn: u32, offer: &Offer) {
    connection.remote_id = remote_id;
    let terms = &mut connection.terms;
    terms.remote_qpn = Some(offer.qpn);
    terms.send_psn = send_psn;
    terms.responder_resources = offer.initiator_depth;
    terms.initiator_depth = offer.responder_resources;
    terms.rnr_retry_count = offer.rnr_retry_count;
}

fn refusal(local_id: u32, remote_id: u32, subject: u8, reason: Reason) -> Message {
    Message::Reject(wire::Reject {
        local_id,
        remote_id,
        subject,
        reason: reason.0,
        ..Default::default()
    })
}

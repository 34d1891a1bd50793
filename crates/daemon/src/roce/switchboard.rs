//! Queue pair 1, which a host has once and each endpoint has a connection manager for.
//!
//! A request goes to whoever listens on its port. Any other message names one of this host's
//! connections, and goes to the endpoint that first used that name towards the sender.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use cordage_cm::wire::{DATAGRAM_LEN, Datagram, Disconnect, Message};
use cordage_cm::{Config, Manager, Reason, ip};
use cordage_link::EndpointId;
use cordage_link::ethernet::{self, Path};
use cordage_link::names::{Holding, Space};
use cordage_ring::Bytes;
use cordage_roce::Packet;

use super::Port;
use super::paths::Key;
use crate::MILLISECOND;
use crate::fabric::Fabric;

/// How long a request waits for somebody to listen, here or at the peer, and how often it looks. perftest
/// and qperf tell their client to connect before they listen.
const GRACE: u64 = 250 * MILLISECOND;
const LOOK_EVERY: u64 = 2 * MILLISECOND;
const MAX_EARLY: usize = 64;
/// The connections of one endpoint. At the limit, those that were never established are forgotten.
const MAX_CALLS: usize = 1 << 16;

/// A peer's address, and one side's name for a connection.
type Name = (IpAddr, u32);

struct Call {
    key: Key,
    begun: u64,
    /// The peer's name for it, and its queue pair.
    theirs: Option<(u32, u32)>,
}

pub(super) struct Switchboard {
    /// By our name.
    calls: BTreeMap<Name, Call>,
    counts: BTreeMap<EndpointId, usize>,
    /// The requests that have been passed on, by the peer's name: where to, and its queue pair.
    requests: BTreeMap<Name, (Key, u32)>,
    /// Those requests from the oldest, since an endpoint may never answer.
    ages: VecDeque<Name>,
    /// The requests for which nobody listens yet, and until when they wait.
    early: VecDeque<(u64, Path, [u8; DATAGRAM_LEN])>,
    /// It has no listener and no connection, and so answers as a host does that has none.
    nobody: Manager<()>,
    psn: u32,
}

impl Switchboard {
    pub(super) fn new(guid: u64) -> Self {
        Self {
            calls: BTreeMap::new(),
            counts: BTreeMap::new(),
            requests: BTreeMap::new(),
            ages: VecDeque::new(),
            early: VecDeque::new(),
            nobody: Manager::new(Config::new(guid, 0)),
            psn: 0,
        }
    }

    fn packet(&mut self) -> Packet {
        self.psn = self.psn.wrapping_add(1);
        Packet::management(self.psn)
    }

    fn begin(&mut self, name: Name, call: Call) -> bool {
        let id = call.key.0;
        let count = self.counts.entry(id).or_default();
        if *count >= MAX_CALLS {
            let before = self.calls.len();
            self.calls.retain(|_, call| call.key.0 != id || call.theirs.is_some());
            *count -= before - self.calls.len();
        }
        if name.1 != 0 && *count < MAX_CALLS && !self.calls.contains_key(&name) {
            *count += 1;
            self.calls.insert(name, call);
        }
        self.calls.contains_key(&name)
    }

    fn end(&mut self, name: Name) {
        if let Some(call) = self.calls.remove(&name) {
            self.counts.entry(call.key.0).and_modify(|count| *count -= 1);
        }
    }

    /// Follows what an endpoint says. False if that is about another endpoint's connection.
    fn note_sent(&mut self, now: u64, key: Key, peer: IpAddr, message: &Message) -> bool {
        let (ours, theirs) = names(message);
        if self.calls.get(&(peer, ours)).is_some_and(|call| call.key.0 != key.0) {
            return false;
        }
        let call = |theirs| Call { key, begun: now, theirs };
        let request = self.requests.get(&(peer, theirs)).filter(|(to, _)| to.0 == key.0);
        match (message, request) {
            (Message::Request(_) | Message::ServiceRequest(_), _) => {
                return self.begin((peer, ours), call(None));
            }
            (Message::Reply(_), request) => {
                return self.begin((peer, ours), call(request.map(|(_, qp)| (theirs, *qp))));
            }
            (Message::Reject(_) | Message::Disconnected(_), _) => self.end((peer, ours)),
            _ => {}
        }
        true
    }

    fn note_request(&mut self, name: Name, to: (Key, u32)) {
        if self.requests.insert(name, to).is_none() {
            self.ages.push_back(name);
        }
        if self.ages.len() > MAX_CALLS {
            self.ages.pop_front().and_then(|oldest| self.requests.remove(&oldest));
        }
    }
}

/// A message's sender's name for its connection, and its receiver's. One that it lacks is zero.
fn names(message: &Message) -> (u32, u32) {
    match message {
        Message::Request(it) => (it.local_id, 0),
        Message::ServiceRequest(it) => (it.request_id, 0),
        Message::ServiceReply(it) => (0, it.request_id),
        Message::Receipt(it) => (it.local_id, it.remote_id),
        Message::Reject(it) => (it.local_id, it.remote_id),
        Message::Reply(it) => (it.local_id, it.remote_id),
        Message::Ready(it) | Message::Disconnected(it) => (it.local_id, it.remote_id),
        Message::Disconnect(it) => (it.local_id, it.remote_id),
        _ => (0, 0),
    }
}

/// The endpoint on the device that listens for a request, and the requester's queue pair.
fn listener(fabric: &Fabric, message: &Message) -> Option<(EndpointId, u32)> {
    let (service, private_data, qp) = match message {
        Message::Request(it) => (it.service_id, &it.private_data[..], it.qpn),
        Message::ServiceRequest(it) => (it.service_id, &it.private_data[..], 0),
        _ => return None,
    };
    let destination = ip::Header::parse(private_data)?.0.destination;
    let hears = |held: &Holding| {
        let member = fabric.members.get(&held.holder).filter(|member| member.leaving.is_none());
        member.is_some_and(|it| it.lid == ethernet::LID) && held.name.listens_at(destination)
    };
    let found =
        fabric.directory.names.find(Space::RocePort, service.try_into().ok()?).find(hears)?;
    Some((found.holder, qp))
}

impl Port {
    pub(super) fn send_management(&mut self, now: u64, key: Key, peer: IpAddr, bytes: Bytes<'_>) {
        let copy = bytes.take::<[u8; DATAGRAM_LEN]>().map(|(copy, _)| copy);
        let allowed = copy.filter(|copy| {
            let datagram = Datagram::parse(copy);
            datagram.is_ok_and(|it| self.switchboard.note_sent(now, key, peer, &it.message))
        });
        match allowed {
            Some(copy) => {
                let packet = self.switchboard.packet();
                self.send_packets(now, key, [(packet, copy[..].into())]);
            }
            None => self.figures.unsent += 1,
        }
    }

    #[cold]
    pub(super) fn take_management(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        path: Path,
        bytes: &[u8],
    ) {
        let (Ok(datagram), Ok(bytes)) = (Datagram::parse(bytes), bytes.try_into()) else {
            return self.figures.malformed += 1;
        };
        if self.connect(now, fabric, path, &datagram.message, &bytes) {
            return;
        }
        let early = &mut self.switchboard.early;
        match datagram.message {
            Message::Request(_) | Message::ServiceRequest(_) if early.len() < MAX_EARLY => {
                early.push_back((now + GRACE, path, bytes));
            }
            _ => self.turn_away(path, &bytes),
        }
    }

    /// Passes a message on to its endpoint; false if it has none.
    fn connect(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        path: Path,
        message: &Message,
        bytes: &[u8; DATAGRAM_LEN],
    ) -> bool {
        let (board, peer, (theirs, ours)) = (&mut self.switchboard, path.remote, names(message));
        let id = match (board.calls.get_mut(&(peer, ours)).filter(|_| ours != 0), message) {
            // The endpoint repeats its request, and the peer may be listening by then.
            (Some(call), Message::Reject(reject))
                if reject.reason == Reason::INVALID_SERVICE.0 && now < call.begun + GRACE =>
            {
                return true;
            }
            (Some(call), _) => {
                let id = call.key.0;
                match message {
                    Message::Reply(reply) => call.theirs = Some((theirs, reply.qpn)),
                    Message::Reject(_) | Message::Disconnected(_) | Message::ServiceReply(_) => {
                        board.end((peer, ours))
                    }
                    _ => {}
                }
                Some((id, None))
            }
            (None, _) if ours != 0 => None,
            (None, _) => match board.requests.get(&(peer, theirs)) {
                Some((key, _)) => Some((key.0, None)),
                None => listener(fabric, message).map(|(id, qp)| (id, Some(qp))),
            },
        };
        let Some((id, new_request)) = id else { return false };
        let Some(key) = self.paths.hear(now, fabric, id, path) else { return false };
        new_request.into_iter().for_each(|qp| board.note_request((peer, theirs), (key, qp)));
        self.deliver(now, fabric, key, None, bytes);
        true
    }

    fn turn_away(&mut self, path: Path, bytes: &[u8]) {
        // It has been read before.
        let _ = self.switchboard.nobody.receive(Duration::ZERO, (), bytes);
        match self.switchboard.nobody.poll_transmit() {
            Some(((), answer)) => {
                let packet = self.switchboard.packet();
                self.say(path, &packet, &answer);
            }
            None => self.figures.stray += 1,
        }
    }

    /// Looks again for the listeners of early requests.
    pub(super) fn look_for_listeners(&mut self, now: u64, fabric: &mut Fabric) {
        for (until, path, bytes) in std::mem::take(&mut self.switchboard.early) {
            let connect = |it: Datagram| self.connect(now, fabric, path, &it.message, &bytes);
            if Datagram::parse(&bytes).is_ok_and(connect) {
                continue;
            }
            if now < until {
                self.switchboard.early.push_back((until, path, bytes));
                self.wake_by(now + LOOK_EVERY);
            } else {
                self.turn_away(path, &bytes);
            }
        }
    }

    /// Disconnects what an endpoint has left connected, as a kernel does for a process that ends.
    pub(super) fn hang_up(&mut self, id: EndpointId) {
        let board = &mut self.switchboard;
        board.counts.remove(&id);
        board.requests.retain(|_, (key, _)| key.0 != id);
        board.ages.retain(|name| board.requests.contains_key(name));
        let mut left = Vec::new();
        board.calls.retain(|&(_, ours), call| {
            left.extend(call.theirs.filter(|_| call.key.0 == id).map(|it| (call.key, ours, it)));
            call.key.0 != id
        });
        for (key, local_id, (remote_id, remote_qpn)) in left {
            let Some(path) = self.paths.all.get(&key).map(|peer| peer.path) else { continue };
            let mut request = Disconnect::default();
            (request.local_id, request.remote_id, request.remote_qpn) =
                (local_id, remote_id, remote_qpn);
            let message = Message::Disconnect(request);
            let datagram = Datagram { transaction: local_id.into(), modifier: 0, message };
            let packet = self.switchboard.packet();
            self.say(path, &packet, &datagram.encode());
        }
    }
}

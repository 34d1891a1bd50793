//! Rules about the connection manager's datagrams.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use cordage_cm::ServiceStatus;
use cordage_cm::wire::{Datagram, Message, Reject, ServiceReply};
use cordage_fault::{Action, Kind, Op};
use cordage_link::record::DATAGRAM_LEN;
use cordage_link::{EndpointId, clock};

use super::armed::Event;
use super::capture::{Note, Parcel};
use super::frames::Verdict;
use super::held::Held;
use crate::endpoint::{Endpoint, Peer};

/// The line in which datagrams are held: the number of their queue pair.
const LINE: u32 = 1;
/// How many datagrams are remembered.
const MEMORY: usize = 4096;

/// The digests of the latest datagrams, so that a repeated request meets the fate of its original:
/// the rule that refused it, if any.
#[derive(Default)]
pub(super) struct Recent(VecDeque<(u64, Option<(u64, Action)>)>);

pub(super) fn event_of(lid: u16, inbound: bool) -> Event<'static> {
    let mut event = Event::new(Kind::Frame, Some(Op::Management), None, Some(lid));
    event.occasion.inbound = inbound;
    event
}

/// If the datagram is a request: its number, and what rejects it.
fn as_request(bytes: &[u8], reason: u16) -> Option<(u32, [u8; DATAGRAM_LEN])> {
    let Datagram { transaction, message, .. } = Datagram::parse(bytes).ok()?;
    let (number, message) = match message {
        Message::Request(request) => {
            let mut reject = Reject::default();
            (reject.remote_id, reject.reason) = (request.local_id, reason);
            (request.local_id, Message::Reject(reject))
        }
        Message::ServiceRequest(request) => {
            let mut reply = ServiceReply::default();
            (reply.request_id, reply.service_id) = (request.request_id, request.service_id);
            reply.status = ServiceStatus::REJECTED.0;
            (request.request_id, Message::ServiceReply(reply))
        }
        _ => return None,
    };
    Some((number, Datagram { transaction, modifier: 0, message }.encode()))
}

impl Endpoint {
    /// Decides on a datagram to or from `peer`, and arranges the answer to a request that is refused.
    fn judge_datagram(
        &self,
        peer: &Arc<Peer>,
        bytes: &[u8; DATAGRAM_LEN],
        inbound: bool,
    ) -> Verdict {
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one((peer.id, inbound, bytes));
        let (mut traffic, mut event) = (self.faults.traffic.lock(), event_of(peer.lid, inbound));
        let recent = &mut traffic.recent.0;
        let earlier = recent.iter().rfind(|(other, _)| *other == digest).map(|(_, fate)| *fate);
        event.occasion.repeat = earlier.is_some();
        let fate = match earlier {
            Some(fate) => fate.filter(|(id, _)| self.still_applies(*id)),
            None => {
                let request = as_request(bytes, 0);
                let fate = request.and_then(|_| self.fire(event.of_kind(Kind::Connection)));
                recent.drain(..recent.len().saturating_sub(MEMORY));
                recent.push_back((digest, fate));
                fate
            }
        };
        let Some((id, action)) = fate else { return traffic.behind_held(LINE, self.judge(event)) };
        drop(traffic);
        // An answer needs a lane, which a peer that has only been heard from lacks.
        let _ = self.reach(peer.id);
        let reason = if let Action::Reject(reason) = action { reason } else { 0 };
        match (action, as_request(bytes, reason)) {
            (Action::Reject(_), Some((_, answer))) if inbound => {
                self.hold(LINE, Duration::ZERO, Held::Datagram(peer.clone(), answer.into()));
            }
            (Action::Reject(_), Some((_, answer))) => {
                self.hold(0, Duration::ZERO, Held::Answer(id, peer.clone(), answer.into()));
            }
            (Action::TimeOut(time), Some((request, _))) if !inbound && earlier.is_none() => {
                self.hold(0, time, Held::TimeOut(request));
            }
            _ => {}
        }
        Verdict::Lose(id)
    }

    fn still_applies(&self, id: u64) -> bool {
        let rules = self.faults.rules.lock();
        rules.armed.iter().any(|armed| armed.score.id == id && armed.is_open(clock::now()))
    }

    #[cold]
    pub(crate) fn send_datagram_under_rules(&self, peer: &Arc<Peer>, bytes: &[u8; DATAGRAM_LEN]) {
        match self.judge_datagram(peer, bytes, false) {
            Verdict::Lose(id) => {
                self.record(None, Parcel::Datagram(peer.lid, bytes), Note::Lost(id))
            }
            Verdict::Hold(delay) => {
                self.hold(LINE, delay, Held::Datagram(peer.clone(), Box::new(*bytes)));
            }
            _ => self.send_datagram(peer, bytes),
        }
    }

    pub(super) fn send_datagram(&self, peer: &Peer, bytes: &[u8; DATAGRAM_LEN]) {
        self.record(None, Parcel::Datagram(peer.lid, bytes), Note::None);
        self.post_datagram(peer, bytes);
    }

    /// Whether a datagram that has arrived gets to the connection manager.
    #[cold]
    pub(crate) fn admit_datagram(&self, from: EndpointId, bytes: &[u8; DATAGRAM_LEN]) -> bool {
        // The last words of a peer that ended before it was met come from no known port.
        let Some(peer) = self.known_peer(from) else { return !self.faults.is_dead() };
        let note = match self.judge_datagram(&peer, bytes, true) {
            Verdict::Lose(id) => Note::Lost(id),
            _ => Note::None,
        };
        self.record(Some(from), Parcel::Datagram(peer.lid, bytes), note);
        note == Note::None
    }

    pub(super) fn take_answer(&self, id: u64, peer: &Peer, bytes: &[u8; DATAGRAM_LEN]) {
        self.record(Some(peer.id), Parcel::Datagram(peer.lid, bytes), Note::Made(id));
        self.manager.get().inspect(|manager| manager.datagram(self, peer.id, bytes));
    }
}

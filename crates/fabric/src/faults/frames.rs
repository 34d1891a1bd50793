//! Rules about frames: which are lost, which are held, and which have to wait for a cap.

use std::time::Duration;

use cordage_fault::{Action, Kind, Op};
use cordage_link::record::tag;
use cordage_link::{EndpointId, clock};
use cordage_ring::Bytes;
use cordage_transport::frame::{self, Header, MASK_24};
use cordage_transport::{Counter, Host};
use zerocopy::IntoBytes;

use super::armed::{Event, Rules};
use super::capture::{Note, Parcel};
use super::held::{Held, Traffic};
use crate::endpoint::{Endpoint, Peer, Task};
use crate::engine::Turn;

/// A cap lets a sender make up for this much lateness of its timer.
const CAP_SLACK: Duration = Duration::from_millis(4);

/// What becomes of a frame.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Pass,
    /// It is lost, because of the rule with this id, or with zero because the device has failed.
    Lose(u64),
    /// It leaves after this long, and after those of its queue pair that are held already.
    Hold(Duration),
    /// Not now. Its queue pair will be given another turn.
    Wait,
}

/// How far one queue pair's requests, or its responses, have got in one direction.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    newest: Option<u32>,
    /// The frame that the rules have passed and for which the link then had no room.
    excused: Option<u32>,
}

/// A queue pair, an operation's class, and whether the frames arrive.
pub(super) type Flow = (u32, bool, bool);

fn flow(header: &Header, inbound: bool) -> Option<Flow> {
    let op = header.op().filter(|op| !matches!(op, frame::Op::Ack | frame::Op::Nak))?;
    Some((if inbound { header.qp } else { header.source_qp }, op.is_request(), inbound))
}

pub(super) fn event_of(header: &Header, inbound: bool) -> Event<'static> {
    let op = header.op().map(|op| match op {
        frame::Op::Send => Op::Send,
        frame::Op::Write => Op::Write,
        frame::Op::Read => Op::Read,
        frame::Op::Response => Op::Response,
        frame::Op::Ack | frame::Op::Nak => Op::Ack,
        _ => Op::Atomic,
    });
    let (qp, lid) =
        if inbound { (header.qp, header.source_lid) } else { (header.source_qp, header.lid) };
    let mut event = Event::new(Kind::Frame, op, Some(qp), Some(lid));
    event.occasion.inbound = inbound;
    event
}

impl Traffic {
    /// The frame as an event, which says whether it has been here before.
    fn note(&mut self, header: &Header, inbound: bool) -> Event<'static> {
        let mut event = event_of(header, inbound);
        // Datagrams of several senders have unrelated numbers, and only a reliable frame is repeated.
        let service = cordage_transport::Service::from_code(header.service().into());
        if let Some(flow) =
            flow(header, inbound).filter(|_| service.is_some_and(|it| it.is_reliable()))
        {
            let mark = self.marks.entry(flow).or_default();
            let is_old = |newest: u32| newest.wrapping_sub(header.psn) & MASK_24 <= MASK_24 / 2;
            event.occasion.repeat = mark.newest.is_some_and(is_old);
            if !event.occasion.repeat {
                mark.newest = Some(header.psn);
            }
        }
        event
    }
}

impl Endpoint {
    /// Whether the state of the device, the port or the network stops a frame, or else a rule picks it.
    pub(super) fn judge(&self, event: Event<'_>) -> Verdict {
        if let Some(id) = self.obstacle(event) {
            return Verdict::Lose(id);
        }
        let (mut lost, mut delay) = (None, None);
        self.matching(event, |armed, occasion, _| match armed.picks(occasion) {
            Some(_) if armed.rule.action() == Action::Drop => lost = lost.or(Some(armed.score.id)),
            Some(time) => *delay.get_or_insert_default() += time,
            None => {}
        });
        lost.map(Verdict::Lose).or(delay.map(Verdict::Hold)).unwrap_or(Verdict::Pass)
    }

    fn obstacle(&self, event: Event<'_>) -> Option<u64> {
        let (mut rules, now) = (self.faults.rules.lock(), clock::now());
        let down = rules.holding_port_down(now).map(|armed| armed.score.id);
        let Rules { site, hosts, armed, .. } = &mut *rules;
        self.faults.is_dead().then_some(0).or(down).or_else(|| {
            let peer = hosts.resolve(self, event).peer?;
            let partition = armed.iter().find(|armed| {
                armed.rule.action() == Action::Partition
                    && armed.is_in_force(now)
                    && armed.rule.separates(site, peer)
            })?;
            if !partition.rule.has_trigger() {
                partition.score.add(true);
            }
            Some(partition.score.id)
        })
    }

    /// Charges the caps for a frame, or says until when it has to wait. With `queued`, others are
    /// waiting, and go first.
    fn pace(&self, header: &Header, len: usize, queued: bool) -> Option<Duration> {
        let (event, mut until) = (event_of(header, false).of_kind(Kind::Payload), None);
        self.matching(event, |armed, _, now| {
            if armed.paid_until > now || queued {
                until = until.max(Some(armed.paid_until));
            }
        });
        self.matching(event, |armed, _, now| {
            if let (Action::Cap(bits), None) = (armed.rule.action(), until) {
                let cost = Duration::from_nanos(len as u64 * 8_000_000_000 / bits);
                armed.paid_until = armed.paid_until.max(now.saturating_sub(CAP_SLACK)) + cost;
                armed.score.add(armed.paid_until > now);
            }
        });
        until
    }

    /// Decides on a frame of `len` bytes that a queue pair wants to send.
    pub(crate) fn judge_departure(&self, header: &Header, len: usize) -> Verdict {
        let (mut traffic, qp) = (self.faults.traffic.lock(), header.source_qp);
        let mark = flow(header, false).and_then(|flow| traffic.marks.get_mut(&flow));
        if mark.is_some_and(|mark| mark.excused.take() == Some(header.psn)) {
            return traffic.behind_held(qp, Verdict::Pass);
        }
        let queued = !traffic.waiting.is_empty() && !traffic.serving;
        let crowded = traffic.is_full().then(|| traffic.next()).flatten();
        let until = (len > 0).then(|| crowded.or_else(|| self.pace(header, len, queued)));
        if let Some(time) = until.flatten() {
            traffic.waiting.insert(qp);
            self.tick_by(Task::Faults, *traffic.resume_at.insert(time));
            return Verdict::Wait;
        }
        let event = traffic.note(header, false);
        traffic.behind_held(qp, self.judge(event))
    }

    /// Notes that a frame which was passed found no room, so that it is not judged twice.
    pub(crate) fn excuse(&self, header: &Header) {
        if let Some(flow) = flow(header, false) {
            self.faults.traffic.lock().marks.entry(flow).or_default().excused = Some(header.psn);
        }
    }

    /// Forgets the sequence numbers of a queue pair that has been reset.
    #[cold]
    pub(crate) fn forget_flows(&self, qp: u32) {
        let mut traffic = self.faults.traffic.lock();
        for (requests, inbound) in [(false, false), (false, true), (true, false), (true, true)] {
            traffic.marks.remove(&(qp, requests, inbound));
        }
        self.faults.taps.lock().forget(qp);
    }

    /// Carries out a verdict other than to pass or to wait. Without a `peer`, the frame is for a group.
    pub(crate) fn divert(
        &self,
        verdict: Verdict,
        peer: Option<&Peer>,
        header: &Header,
        payload: &[u8],
    ) {
        if let Verdict::Hold(delay) = verdict {
            let (header, payload) = (*header, payload.into());
            let held = match peer.and_then(|peer| self.known_peer(peer.id)) {
                Some(peer) => Held::Frame(peer, header, payload),
                None => Held::Unrouted(header, payload),
            };
            self.hold(header.source_qp, delay, held);
        } else if let Verdict::Lose(id) = verdict {
            self.pair(header.source_qp).inspect(|it| Turn::new(self, it).count(Counter::Drops, 1));
            self.record(None, Parcel::Frame(header, payload.into()), Note::Lost(id));
        }
    }

    /// [`Endpoint::send_eventually`] for a frame without payload.
    pub(crate) fn send_last_word(&self, peer: &Peer, header: &Header) {
        match self.faults.is_on().then(|| self.judge_departure(header, 0)) {
            None => self.send_eventually(peer, tag::FRAME, header.as_bytes()),
            Some(Verdict::Pass) => self.send_frame_eventually(peer, header, &[]),
            Some(verdict) => self.divert(verdict, Some(peer), header, &[]),
        }
    }

    pub(super) fn send_frame_eventually(&self, peer: &Peer, header: &Header, payload: &[u8]) {
        self.record_departure(header, payload.into());
        self.send_eventually(peer, tag::FRAME, &[header.as_bytes(), payload].concat());
    }

    pub(crate) fn record_departure(&self, header: &Header, payload: Bytes<'_>) {
        self.record(None, Parcel::Frame(header, payload), Note::None);
    }

    /// Whether a frame that has arrived gets to its queue pair.
    #[cold]
    pub(crate) fn admit_frame(
        &self,
        from: EndpointId,
        header: &Header,
        payload: Bytes<'_>,
    ) -> bool {
        let pair = self.pair(header.qp);
        let event = match pair {
            Some(_) => self.faults.traffic.lock().note(header, true),
            None => event_of(header, true),
        };
        let note = match self.judge(event) {
            Verdict::Lose(id) => Note::Lost(id),
            _ => Note::None,
        };
        self.record(Some(from), Parcel::Frame(header, payload), note);
        if let Some(pair) = pair.filter(|_| note != Note::None) {
            Turn::new(self, &pair).count(Counter::Drops, 1);
        }
        note == Note::None
    }
}

//! One direction between two endpoints: from a link in the sender's outbox to one in the receiver's inbox.
//!
//! A frame that cannot go on stays where its sender put it. So the daemon buffers nothing, and a slow
//! receiver or an exhausted rate holds up this one route and no other.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_gate::Link;
use cordage_link::calls::Progress;
use cordage_link::inbound::{Arrival, Inbound, Step};
use cordage_link::outbound::{Outbound, Pushed, copy_of};
use cordage_link::record::tag;
use cordage_link::{Door, EndpointId};
use cordage_policy::{Crossing, Frame, Verdict};
use cordage_ring::{Bytes, Space};
use cordage_transport::Denied;
use cordage_transport::frame::Header;

use crate::MILLISECOND;
use crate::authority::Authority;

/// What one visit forwards at most: this many small frames, or four of the largest.
const BUDGET: usize = 64;
const BYTES_AS_FRAME: usize = 2048;
/// A frame that others have beaten to its tenant's rate is next looked at this long before it is due.
/// Without that, a sender that spins on a gate would always be first.
const HEAD_START: u64 = MILLISECOND;

/// How a visit ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Rest {
    #[default]
    Empty,
    /// More may be waiting.
    Unfinished,
    /// The receiver has no room, and will ring.
    Full,
    /// Policy holds the next frame until this time.
    Throttled(u64),
}

/// What a visit did.
#[derive(Default)]
pub(crate) struct Visit {
    pub(crate) moved: bool,
    /// It has used a rate that others may be waiting for.
    pub(crate) had_turn: bool,
    /// The payload of the frames that it took.
    pub(crate) bytes: u64,
    /// The sender has announced its gate, which the receiver is to be given before the marker.
    pub(crate) gated: bool,
}

/// The way into the receiver.
struct Delivery {
    source: EndpointId,
    crossing: Crossing,
    target: Arc<Door>,
    link: Outbound,
    /// A lane is claimed for the first frame that policy lets pass, so a stranger can take none.
    has_lane: bool,
}

pub(crate) struct Route {
    /// The sender's lane in its outbox, and what is read from it.
    pub(crate) lane: usize,
    uplink: Inbound,
    delivery: Delivery,
    pub(crate) rest: Rest,
    /// The time as of which a frame with a head start is judged.
    due: u64,
    /// The sender is back on its lane, and the receiver is yet to be told.
    demoting: bool,
    /// The sender's gate, and whether the receiver has been told of it.
    gate: Option<(Link, bool)>,
    /// A gate is being loaded.
    pub(crate) loading: bool,
}

impl Delivery {
    /// Judges a record and pushes it on. The error says why it has to wait.
    #[inline]
    fn pass(
        &mut self,
        authority: &Authority,
        now: u64,
        header: Option<&Header>,
        bytes: Bytes<'_>,
    ) -> Result<(), Rest> {
        if bytes.len() > self.link.frame_size() {
            authority.counters[self.crossing.source_slot as usize]
                .forged
                .fetch_add(1, Ordering::Relaxed);
            return Ok(());
        }
        let frame = header.map_or(Frame::Management, |header| Frame::Transport {
            header,
            payload: bytes.len() as u32,
        });
        let crossing = self.crossing;
        let judge = || authority.judge(now, &crossing, &frame);
        // Passing is charged for, so a frame is judged only once there is room for it.
        let mut verdict = (!self.has_lane).then(judge);
        if verdict == Some(Verdict::Pass) {
            self.claim_lane();
        }
        for asked in [false, true] {
            let fill = |space: Space<'_>| match *verdict.get_or_insert_with(judge) {
                Verdict::Pass => copy_of(bytes)(space),
                _ => Err(Denied),
            };
            let pushed = match header {
                Some(header) => self.link.push_frame(header, bytes.len(), fill),
                None => self.link.push(tag::MANAGEMENT, bytes.len(), fill),
            };
            match (pushed, verdict) {
                (_, Some(Verdict::Wait(until))) => return Err(Rest::Throttled(until)),
                (Pushed::Full, _) if !asked => self.link.await_room(),
                (Pushed::Full, _) => break,
                // An application that has been polling waits for connection events without arming anything.
                (Pushed::Done, _) if header.is_none() && self.target.is_attended() => {
                    self.target.ring();
                    return Ok(());
                }
                _ => return Ok(()),
            }
        }
        Err(Rest::Full)
    }

    #[cold]
    fn claim_lane(&mut self) {
        if let Some(lane) = self.target.inbox.claim_lane(self.source) {
            self.link.set_lane(self.target.clone(), lane);
            self.has_lane = true;
        }
    }

    /// Runs something that needs room, asking to be woken if there is none.
    fn with_room(&mut self, attempt: impl Fn(&mut Outbound) -> bool) -> bool {
        attempt(&mut self.link) || {
            self.link.await_room();
            attempt(&mut self.link)
        }
    }
}

impl Route {
    pub(crate) fn new(
        outbox: &Door,
        lane: usize,
        (source, to): (EndpointId, EndpointId),
        crossing: Crossing,
        target: Arc<Door>,
    ) -> Self {
        Self {
            lane,
            uplink: Inbound::new(&outbox.inbox, lane, to),
            delivery: Delivery {
                source,
                crossing,
                target,
                link: Outbound::default(),
                has_lane: false,
            },
            rest: Rest::Empty,
            due: 0,
            demoting: false,
            gate: None,
            loading: false,
        }
    }

    /// Whether it must be looked at without a mark.
    pub(crate) fn is_busy(&self) -> bool {
        self.rest != Rest::Empty || self.uplink.dedicated().is_some()
    }

    /// Forwards a batch. `sender` is woken if it was waiting for room.
    pub(crate) fn visit(
        &mut self,
        authority: &Authority,
        now: u64,
        outbox: &Door,
        sender: &Door,
    ) -> Visit {
        let mut visit = Visit::default();
        if matches!(self.rest, Rest::Throttled(until) if now < until) {
            return visit;
        }
        let before = self.rest;
        let mut budget = BUDGET;
        self.rest = loop {
            if self.demoting && !self.delivery.with_room(Outbound::demote) {
                break Rest::Full;
            }
            self.demoting = false;
            if self.delivery.link.has_kept() && !self.delivery.with_room(Outbound::flush_kept) {
                break Rest::Full;
            }
            if budget == 0 {
                break Rest::Unfinished;
            }
            let now = now.max(std::mem::take(&mut self.due));
            let (mut held, mut len) = (Rest::Empty, 0);
            let step = self.uplink.step(&outbox.inbox, |arrival| {
                let (header, bytes) = match arrival {
                    Arrival::Frame(header, payload) => (Some(header), payload),
                    Arrival::Management(bytes) => (None, bytes),
                };
                len = header.map_or(0, |_| bytes.len());
                self.delivery
                    .pass(authority, now, header, bytes)
                    .map_err(|rest| held = rest)
                    .is_ok()
            });
            match step {
                Step::Empty | Step::Held => break held,
                Step::Delivered | Step::Promoted(_) => {}
                Step::Demoted(slot) => {
                    outbox.free_dedicated(slot);
                    self.demoting = true;
                }
                Step::Gated => {
                    (visit.gated, budget) = (matches!(self.gate, Some((_, false))), 0);
                }
                Step::Ungated => self.close_gate(),
            }
            (visit.moved, visit.bytes) = (true, visit.bytes + len as u64);
            budget = budget.saturating_sub(1 + len / BYTES_AS_FRAME);
        };
        let throttled = |rest| matches!(rest, Rest::Throttled(_));
        visit.had_turn = visit.moved && (throttled(before) || throttled(self.rest));
        if let Rest::Throttled(until) = self.rest
            && throttled(before)
            && !visit.moved
        {
            (self.due, self.rest) = (until, Rest::Throttled(until.saturating_sub(HEAD_START)));
        }
        if visit.moved || before != Rest::Empty {
            self.delivery.link.notify();
        }
        if self.uplink.take_waiter() {
            sender.notify();
        }
        visit
    }

    /// Sends a frame of the daemon's own making in the sender's name, if it can go at once.
    pub(crate) fn send_for(&mut self, authority: &Authority, now: u64, header: &Header) {
        let _ = self.delivery.pass(authority, now, Some(header), (&[][..]).into());
        self.delivery.link.notify();
    }

    /// How far its frames have got, through the relay and the gate together.
    pub(crate) fn progress(&mut self) -> Progress {
        let gate = self.gate.as_ref().map(|(gate, _)| gate);
        // While a gate is being loaded, the sender's progress thread is waiting for it.
        let holding = self.loading
            || gate.is_some_and(Link::is_holding)
            || self.uplink.has_record()
            || !self.delivery.link.is_drained();
        let (relayed, read) = self.delivery.link.progress();
        let (gated, released) = gate.map_or((0, 0), |gate| (gate.delivered(), gate.released()));
        Progress {
            holding,
            delivered: relayed.wrapping_add(gated),
            read: read.wrapping_add(released),
        }
    }

    /// Whether the sender is on its lane, with nothing else in place or on the way.
    pub(crate) fn can_promote(&mut self) -> bool {
        if self.gate.as_ref().is_some_and(|(gate, _)| gate.is_closed()) {
            self.close_gate();
        }
        self.delivery.has_lane
            && self.uplink.dedicated().is_none()
            && !(self.demoting || self.loading || self.has_gate())
    }

    /// Whether the receiver's side has a dedicated ring, from a promotion that the sender never used.
    pub(crate) fn has_dedicated(&self) -> bool {
        self.delivery.link.has_dedicated()
    }

    /// Makes room for large frames on the receiver's side; false if it has no ring to spare.
    pub(crate) fn promote(&mut self) -> bool {
        let Delivery { source, target, link, .. } = &mut self.delivery;
        if !link.has_dedicated()
            && let Some(slot) = target.inbox.claim_dedicated(*source)
        {
            link.set_dedicated(slot);
        }
        link.has_dedicated()
    }

    pub(crate) fn has_gate(&self) -> bool {
        self.gate.is_some()
    }

    pub(crate) fn set_gate(&mut self, gate: Link) {
        self.gate = Some((gate, false));
    }

    /// Tells the receiver of the gate, and returns it. The receiver asks for its ring next.
    pub(crate) fn announce_gate(&mut self) -> Option<&Link> {
        let (gate, announced) = self.gate.as_mut()?;
        *announced = true;
        self.delivery.link.push_or_keep(tag::GATE, &[]);
        self.delivery.link.notify();
        Some(gate)
    }

    /// Revokes the gate. The marker brings the receiver back to the lane.
    pub(crate) fn close_gate(&mut self) {
        if let Some((gate, announced)) = self.gate.take() {
            gate.revoke();
            if announced {
                self.delivery.link.push_or_keep(tag::DEMOTE, &[]);
                self.delivery.link.notify();
            }
        }
    }
}

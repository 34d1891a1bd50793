//! The frames from one local endpoint to one on another host.
//!
//! On the trunk a flow has a window, so that its receiver's daemon can always take what comes and no flow
//! holds up another. A flow of bulk moves to a stream of its own, where the stream's own window does that.

use std::collections::BTreeMap;

use cordage_link::calls::{Backlog, Progress};
use cordage_policy::config::cluster::Host as Entry;
use cordage_ring::Bytes;
use cordage_transport::frame::Header;
use cordage_trunk::message::{Message, Purpose};
use cordage_trunk::{Kind, Wire};
use zerocopy::IntoBytes;

use super::host::{self, Figures};
use super::session::{Ends, Session};
use super::{Shared, greeting};
use crate::MILLISECOND;
use crate::gateway::Room;

/// The bytes of a flow that may be on the trunk or in its receiver's daemon.
pub(super) const WINDOW: usize = 128 << 10;
/// What may wait for a stream. The rest stays in the outboxes, where weights apply.
const GATHER: usize = 64 << 10;
/// A flow moves when its payloads, without this much of each, add up to so many bytes.
const SMALL: usize = 256;
const BUSY: usize = 1 << 20;
/// It starts counting again, or moves back, after this much silence.
const COOL: u64 = 2000 * MILLISECOND;
/// The most streams of their own to one host.
pub(super) const MAX_STREAMS: usize = 32;
/// A probe that has had no answer for two round trips and this long is behind frames that are held up.
const OVERDUE: u64 = MILLISECOND;

const HELD: Backlog =
    Backlog { ways: [Progress { holding: true, delivered: 0, read: 0 }; 2], throttled: 0 };

struct Outflow {
    /// The bytes that it has sent on the trunk and has not been given back.
    in_flight: usize,
    heat: usize,
    last_sent: u64,
    stream: Option<Stream>,
    /// When the probe that is on its way left, and the last answer.
    probe: Option<u64>,
    answer: Backlog,
}

struct Stream {
    serial: u32,
    wire: Wire,
    /// What the other host knows it by.
    name: u32,
    /// Until it is in use: when it was dialled.
    dialled: Option<u64>,
}

#[derive(Default)]
pub(super) struct Outflows {
    all: BTreeMap<Ends, Outflow>,
    /// Those that have a stream or want one.
    busy: Vec<Ends>,
    /// Streams that end once they have taken their last bytes, or at this time.
    closing: Vec<(u64, Stream)>,
    last_name: u32,
    /// A flow has been refused because too much was waiting for the trunk.
    is_crowded: bool,
}

impl Outflow {
    #[inline]
    fn own(&mut self) -> Option<&mut Wire> {
        self.stream
            .as_mut()
            .filter(|stream| stream.dialled.is_none())
            .map(|stream| &mut stream.wire)
    }
}

impl Outflows {
    pub(super) fn wire(&mut self, serial: u32) -> Option<&mut Wire> {
        let has =
            |ends: &&Ends| self.all[ends].stream.as_ref().is_some_and(|it| it.serial == serial);
        match self.busy.iter().find(has) {
            Some(ends) => self.all.get_mut(ends)?.stream.as_mut(),
            None => self.closing.iter_mut().map(|(_, it)| it).find(|it| it.serial == serial),
        }
        .map(|stream| &mut stream.wire)
    }

    pub(super) fn streams(&self) -> usize {
        let in_use = |stream: &Stream| stream.dialled.is_none();
        self.busy.iter().filter(|ends| self.all[ends].stream.as_ref().is_some_and(in_use)).count()
    }

    pub(super) fn credit(&mut self, ends: Ends, bytes: u32) {
        self.all
            .entry(ends)
            .and_modify(|flow| flow.in_flight = flow.in_flight.saturating_sub(bytes as usize));
    }

    pub(super) fn probed(&mut self, ends: Ends, backlog: Backlog) {
        self.all.entry(ends).and_modify(|flow| (flow.probe, flow.answer) = (None, backlog));
    }

    pub(super) fn close(&mut self, now: u64, pick: impl Fn(Ends) -> bool) {
        self.busy.retain(|ends| !pick(*ends));
        let streams =
            self.all.extract_if(.., |ends, _| pick(*ends)).filter_map(|(_, flow)| flow.stream);
        let in_use = streams.filter(|stream| stream.dialled.is_none());
        self.closing.extend(in_use.map(|stream| (now + greeting::PATIENCE, stream)));
    }
}

impl Session {
    #[cold]
    fn open_outflow(&mut self, shared: &Shared, ends: Ends) -> Option<()> {
        self.introduce(ends.0, shared.owners.get(&ends.0)?);
        let flow = Outflow {
            in_flight: 0,
            heat: 0,
            last_sent: 0,
            stream: None,
            probe: None,
            answer: HELD,
        };
        self.outflows.all.insert(ends, flow);
        Some(())
    }

    #[inline]
    pub(super) fn room(&mut self, shared: &Shared, ends: Ends) -> Room {
        let Some(flow) = self.outflows.all.get_mut(&ends) else {
            return self
                .open_outflow(shared, ends)
                .map_or(Room::Lost, |()| self.room(shared, ends));
        };
        let is_free = match flow.own() {
            Some(wire) => wire.unsent() < GATHER,
            None if self.trunk.unsent() >= GATHER => {
                self.outflows.is_crowded = true;
                false
            }
            None => flow.in_flight < WINDOW,
        };
        if is_free { Room::Free } else { Room::Full }
    }

    pub(super) fn has_made_room(&mut self) -> bool {
        self.trunk.unsent() < GATHER && std::mem::take(&mut self.outflows.is_crowded)
    }

    #[inline]
    pub(super) fn send(&mut self, now: u64, ends: Ends, header: Option<&Header>, bytes: Bytes<'_>) {
        let Outflows { all, busy, .. } = &mut self.outflows;
        let Some(flow) = all.get_mut(&ends) else { return };
        let (kind, head) =
            header.map_or((Kind::Management, &[][..]), |it| (Kind::Frame, it.as_bytes()));
        if now > std::mem::replace(&mut flow.last_sent, now) + COOL {
            flow.heat = 0;
        }
        if let Some(wire) = flow.own() {
            return wire.push(kind, ends, head, bytes);
        }
        self.trunk.push(kind, ends, head, bytes);
        flow.in_flight += Wire::cost(head.len() + bytes.len());
        flow.heat += bytes.len().saturating_sub(SMALL);
        if flow.heat >= BUSY {
            flow.heat = 0;
            if busy.len() < MAX_STREAMS && !busy.contains(&ends) {
                busy.push(ends);
            }
        }
    }

    /// Only a stream of its own does, since that has no window to keep to.
    pub(super) fn takes_run(&mut self, ends: Ends) -> bool {
        let own = self.outflows.all.get_mut(&ends).and_then(Outflow::own);
        own.is_some_and(|wire| wire.unsent() < GATHER)
    }

    pub(super) fn send_run(&mut self, now: u64, ends: Ends, frames: &[(Header, Bytes<'_>)]) {
        let Some(flow) = self.outflows.all.get_mut(&ends) else { return };
        flow.last_sent = now;
        if let Some(wire) = flow.own() {
            wire.push_run(ends, frames.iter().map(|(header, bytes)| (header.as_bytes(), *bytes)));
        }
    }

    /// What the other host last said of a flow. It is asked again, behind the flow's frames.
    pub(super) fn backlog(&mut self, now: u64, shared: &Shared, ends: Ends) -> Backlog {
        self.room(shared, ends);
        let Some(flow) = self.outflows.all.get_mut(&ends) else { return Backlog::default() };
        if flow.probe.is_none() {
            flow.probe = Some(now);
            flow.own().unwrap_or(&mut self.trunk).push(Kind::Probe, ends, &[], (&[][..]).into());
        }
        let patience = OVERDUE + 2 * self.least_round_trip.unwrap_or(0);
        let is_held = flow.probe.is_some_and(|sent| now > sent + patience)
            || self.inflows.is_holding((ends.1, ends.0));
        if is_held { HELD } else { flow.answer }
    }

    /// Makes, moves to and writes the flows' own streams. Returns whether that has made room.
    #[inline]
    pub(super) fn tend_outflows(
        &mut self,
        now: u64,
        shared: &mut Shared,
        (entry, lid): (&Entry, u16),
        figures: &mut Figures,
    ) -> bool {
        let Self { outflows: Outflows { all, busy, closing, last_name, .. }, trunk, id, .. } = self;
        closing.retain_mut(|(_, stream)| stream.wire.flush().is_ok_and(|is_done| !is_done));
        let mut moved = false;
        busy.retain(|ends| {
            let Some(flow) = all.get_mut(ends) else { return false };
            let Some(stream) = &mut flow.stream else {
                *last_name = last_name.wrapping_add(1);
                let purpose = Purpose::Flow { session: *id, serial: *last_name };
                let dialled = host::dial(shared, entry, lid, purpose).ok();
                flow.stream = dialled.map(|(serial, wire)| Stream {
                    serial,
                    wire,
                    name: *last_name,
                    dialled: Some(now),
                });
                return flow.stream.is_some();
            };
            let was_full = stream.wire.unsent() >= GATHER;
            // After its welcome the other host says nothing, so whatever else comes is the stream's end.
            match (stream.wire.exchange(), stream.dialled) {
                (Ok(None), _) => moved |= was_full && stream.wire.unsent() < GATHER,
                (Ok(Some(Message::Welcome(_))), Some(_)) => {
                    trunk.say(&Message::Moved { from: ends.0, to: ends.1, serial: stream.name });
                    (stream.dialled, moved, figures.moves) = (None, true, figures.moves + 1);
                }
                _ => {
                    trunk.say(&Message::Abandoned(stream.name));
                    (flow.stream, flow.probe, moved) = (None, None, true);
                }
            }
            flow.stream.is_some()
        });
        moved
    }

    /// Brings the flows that have fallen silent back to the trunk.
    pub(super) fn age_outflows(&mut self, now: u64) {
        let Outflows { all, busy, closing, .. } = &mut self.outflows;
        closing.retain(|(deadline, _)| now < *deadline);
        busy.retain(|ends| {
            let Some(flow) = all.get_mut(ends) else { return false };
            let is_cold = now > flow.last_sent + COOL;
            let is_over = |stream: &mut Stream| match stream.dialled {
                Some(time) => now > time + greeting::PATIENCE,
                None => is_cold && stream.wire.flush().unwrap_or(false),
            };
            flow.stream.take_if(is_over).is_none()
        });
    }
}

//! One connection of a trunk, and everything that ends with it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::IpAddr;

use cordage_link::EndpointId;
use cordage_trunk::catalog::Layout;
use cordage_trunk::message::Message;
use cordage_trunk::{Record, Wire};

use super::host::Host;
use super::inflow::{Arrivals, Inflows};
use super::outflow::Outflows;
use super::{Shared, greeting};
use crate::fabric::Fabric;

/// A trunk that nobody uses is pinged this many times less often.
const IDLE: u64 = 20;
/// A peer that leaves this much unread is broken.
const MAX_UNSENT: usize = 16 << 20;

/// A flow's sender and receiver, each by its id on its own host.
pub(super) type Ends = (EndpointId, EndpointId);

pub(super) struct Session {
    pub(super) id: u64,
    serial: u32,
    pub(super) trunk: Wire,
    pub(super) source: Option<IpAddr>,
    /// When something last came, when the last ping went, and since when one has had no answer.
    heard: u64,
    pinged: u64,
    unanswered: Option<u64>,
    pub(super) least_round_trip: Option<u64>,

    /// That of the other host's catalog.
    pub(super) layout: Layout,
    /// The local endpoints that the other host knows, and the offsets at which it has read.
    pub(super) introduced: BTreeSet<EndpointId>,
    pub(super) watched: BTreeSet<u32>,
    pub(super) outflows: Outflows,
    pub(super) inflows: Inflows,
    /// The streams that the other host has dialled for flows, by its names for them.
    pub(super) offered: BTreeMap<u32, (u64, u32, Wire)>,
}

pub(super) fn violation(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("it broke the protocol with {what}"))
}

impl Session {
    pub(super) fn new(id: u64, serial: u32, trunk: Wire, incarnation: u64) -> Self {
        Self {
            id,
            serial,
            source: trunk.source().map(|address| address.ip()),
            trunk,
            heard: 0,
            pinged: 0,
            unanswered: None,
            least_round_trip: None,
            layout: Layout(incarnation),
            introduced: BTreeSet::new(),
            watched: BTreeSet::new(),
            outflows: Outflows::default(),
            inflows: Inflows::default(),
            offered: BTreeMap::new(),
        }
    }

    #[inline]
    pub(super) fn wire(&mut self, serial: u32) -> Option<&mut Wire> {
        if serial == self.serial {
            return Some(&mut self.trunk);
        }
        let offered = self.offered.values_mut().find(|(_, own, _)| *own == serial);
        (self.inflows.wire(serial))
            .or_else(|| self.outflows.wire(serial))
            .or(offered.map(|(_, _, wire)| wire))
    }

    /// Whether it needs a turn without an edge of a stream.
    pub(super) fn is_restless(&self) -> bool {
        self.trunk.is_readable() || self.inflows.is_restless()
    }

    pub(super) fn deadline(&self) -> Option<u64> {
        self.trunk.is_readable().then_some(0).or_else(|| self.inflows.deadline())
    }

    pub(super) fn ping(&mut self, now: u64) {
        self.trunk.say(&Message::Ping(crate::now()));
        self.pinged = now;
        self.unanswered.get_or_insert(now);
    }

    /// Returns when to be called again.
    pub(super) fn run_timers(
        &mut self,
        now: u64,
        timeout: u64,
        is_in_use: bool,
    ) -> io::Result<u64> {
        self.unanswered.take_if(|since| self.heard > *since);
        if self.unanswered.is_some_and(|since| now >= since + timeout) {
            // This daemon may itself have been stopped, with the answer waiting.
            self.trunk.stir(false);
            if !self.trunk.fill()? {
                return Err(io::Error::other(format!(
                    "it has been silent for {} ms",
                    timeout / 1_000_000
                )));
            }
            self.trunk.stir(false);
            self.unanswered = None;
        }
        let period = timeout / 4 * if is_in_use { 1 } else { IDLE };
        if now >= self.pinged + period {
            self.ping(now);
        }
        let is_fresh = |since: u64| now < since + 2 * greeting::PATIENCE;
        self.offered.retain(|name, (since, ..)| is_fresh(*since) || self.inflows.awaits(*name));
        self.age_outflows(now);
        self.trunk.flush()?;
        Ok((self.pinged + period).min(self.unanswered.map_or(u64::MAX, |since| since + timeout)))
    }

    pub(super) fn check_unsent(&self) -> io::Result<()> {
        match self.trunk.unsent() > MAX_UNSENT {
            true => Err(io::Error::other("it does not read")),
            false => Ok(()),
        }
    }

    /// Forgets a local endpoint, and returns whether the other host had known it.
    pub(super) fn endpoint_ended(&mut self, now: u64, id: EndpointId) -> bool {
        self.outflows.close(now, |(from, _)| from == id);
        self.inflows.close(|(_, to)| to == id);
        let was_known = self.introduced.remove(&id);
        if was_known {
            self.trunk.say(&Message::Ended(id));
        }
        was_known
    }
}

impl Host {
    /// Reads and writes the session's streams. Returns whether anything moved.
    #[inline]
    pub(super) fn converse(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        shared: &mut Shared,
    ) -> io::Result<bool> {
        let Some(session) = &mut self.session else { return Ok(false) };
        // What has come is used before its end is acted on.
        let filled = session.trunk.fill();
        if matches!(filled, Ok(true)) {
            session.heard = now + 1;
        }
        let mut moved = false;
        while let Some(session) = &mut self.session {
            let mut arrivals = Arrivals {
                now,
                fabric,
                lid: self.lid,
                figures: &mut self.figures,
                replies: Vec::new(),
            };
            let message = match session.trunk.peek()? {
                None => {
                    moved |= session.inflows.pump(&mut arrivals, &mut session.offered);
                    arrivals.replies.iter().for_each(|reply| session.trunk.say(reply));
                    break;
                }
                Some(Record::Control(message)) => Some(message),
                Some(Record::Flow { kind, from, to, body }) => {
                    let proxy = |fabric: &mut Fabric| {
                        self.visitors.proxy(now, fabric, (shared.index, &self.entry), from)
                    };
                    session.inflows.take(&mut arrivals, (from, to), (kind, body), proxy)?;
                    None
                }
            };
            session.trunk.consume();
            arrivals.replies.iter().for_each(|reply| session.trunk.say(reply));
            moved |= !matches!(message, Some(Message::Ping(_) | Message::Pong(_)));
            if let Some(message) = message {
                self.heed(now, fabric, shared, message)?;
            }
        }
        filled?;
        let Some(session) = &mut self.session else { return Ok(true) };
        moved |= session.tend_outflows(now, shared, (&self.entry, self.lid), &mut self.figures);
        session.trunk.flush()?;
        session.check_unsent()?;
        Ok(moved | session.has_made_room())
    }

    fn heed(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        shared: &mut Shared,
        message: Message,
    ) -> io::Result<()> {
        let Some(session) = &mut self.session else { return Ok(()) };
        match message {
            Message::Ping(stamp) => session.trunk.say(&Message::Pong(stamp)),
            Message::Pong(stamp) => {
                self.figures.round_trip = crate::now().checked_sub(stamp);
                let both = [session.least_round_trip, self.figures.round_trip];
                session.least_round_trip = both.into_iter().flatten().min();
            }
            Message::Credit { from, to, bytes } => session.outflows.credit((from, to), bytes),
            Message::Probed { from, to, backlog } => session.outflows.probed((from, to), backlog),
            Message::Moved { from, to, serial } => {
                let proxy = |fabric: &mut Fabric| {
                    self.visitors.proxy(now, fabric, (shared.index, &self.entry), from)
                };
                if !session.inflows.note_move(fabric, (from, to), serial, proxy)? {
                    session.offered.remove(&serial);
                }
            }
            Message::Abandoned(serial) => {
                session.offered.remove(&serial);
                session.inflows.abandon(serial);
            }
            Message::Recall(ids) => ids.into_iter().for_each(|id| session.recall(fabric, id)),
            Message::Read(span) => session.serve_read(shared, span)?,
            Message::Data(offset, bytes) => {
                let layout = session.layout;
                self.take_data(now, fabric, shared, layout, (offset, &bytes))?;
            }
            Message::Written(offset) => {
                let is_there = |subject| session.layout.first_read(subject).offset == offset;
                fabric.directory.abroad.forget_subjects(self.lid, is_there);
            }
            Message::Group(number, found) => {
                self.take_group(now, fabric, shared, (number, found))?
            }
            Message::Introduce(id, owner) => self.note_visitor(now, fabric, id, owner)?,
            Message::Ended(id) => self.note_end(now, fabric, id),
            Message::Bye => {
                self.break_off(now, fabric, "its daemon has stopped");
                self.end_visitors(now, fabric);
            }
            Message::Hello(..) | Message::Welcome(_) | Message::Refused(_) => {
                return Err(violation("a second greeting"));
            }
        }
        Ok(())
    }
}

//! Another host: keeping a trunk to it, and what outlives a break.
//!
//! The lower LID dials the trunk. The higher knocks, which makes the lower dial at once.

use std::io;

use cordage_policy::config::cluster::Host as Entry;
use cordage_ring::Bytes;
use cordage_transport::frame::Header;
use cordage_trunk::Wire;
use cordage_trunk::catalog::Layout;
use cordage_trunk::message::{Message, Purpose};

use super::directory::{Asked, Visitors};
use super::session::{Ends, Session};
use super::{Shared, greeting, random};
use crate::fabric::Fabric;
use crate::gateway::Room;
use crate::{MILLISECOND, log};

/// The pause before the next attempt: at first, at most while frames are being lost, and at most.
const FIRST_PAUSE: u64 = 5 * MILLISECOND;
pub(super) const URGENT_PAUSE: u64 = 40 * MILLISECOND;
const LAST_PAUSE: u64 = 5000 * MILLISECOND;
/// The least that an attempt may take to connect. The kernel would wait a second to repeat a lost request.
const CONNECT: u64 = 200 * MILLISECOND;
/// After this many failures in a row nobody waits for the host.
const HOPELESS: u32 = 2;
/// The processes of a host that has been out of reach for this long count as ended.
const FORGET: u64 = 60_000 * MILLISECOND;

/// A stream that this host has dialled, until it is welcomed.
struct Attempt {
    serial: u32,
    wire: Wire,
    purpose: Purpose,
    started: u64,
    deadline: u64,
}

#[derive(Default)]
pub(super) struct Figures {
    pub(super) connects: u64,
    pub(super) round_trip: Option<u64>,
    pub(super) frames_sent: u64,
    pub(super) bytes_sent: u64,
    pub(super) frames_received: u64,
    pub(super) bytes_received: u64,
    pub(super) frames_lost: u64,
    /// The times that a flow to it has moved to a stream of its own.
    pub(super) moves: u64,
}

pub(super) struct Host {
    pub(super) lid: u16,
    pub(super) entry: Entry,
    /// The config file lists it, and not only etcd.
    pub(super) is_configured: bool,
    /// Nothing lists it any more, and whether it is to go even if it answers.
    pub(super) is_lapsed: bool,
    pub(super) is_unwanted: bool,
    pub(super) is_active: bool,
    /// When its timers are next looked at.
    pub(super) due: u64,
    /// Whether the timers were last set for a trunk that is in use, which is pinged more often.
    was_in_use: bool,

    pub(super) session: Option<Session>,
    attempt: Option<Attempt>,
    next_attempt: u64,
    failures: u32,
    /// Why there is no trunk, as last logged.
    pub(super) problem: String,
    /// The run of its daemon that the visitors are of, and when they are given up.
    incarnation: Option<u64>,
    forget_at: Option<u64>,

    pub(super) visitors: Visitors,
    pub(super) asked: Vec<Asked>,
    pub(super) figures: Figures,
}

impl Host {
    pub(super) fn new(lid: u16, entry: Entry, is_configured: bool) -> Self {
        Self {
            lid,
            entry,
            is_configured,
            is_lapsed: false,
            is_unwanted: false,
            is_active: false,
            due: 0,
            was_in_use: false,
            session: None,
            attempt: None,
            next_attempt: 0,
            failures: 0,
            problem: String::new(),
            incarnation: None,
            forget_at: None,
            visitors: Visitors::default(),
            asked: Vec::new(),
            figures: Figures::default(),
        }
    }

    pub(super) fn is_run(&self, incarnation: u64) -> bool {
        self.incarnation == Some(incarnation)
    }

    pub(super) fn is_hopeless(&self) -> bool {
        self.session.is_none() && self.failures >= HOPELESS
    }

    pub(super) fn has_departed(&self) -> bool {
        self.is_unwanted || self.is_lapsed && self.is_hopeless()
    }

    pub(super) fn wire(&mut self, serial: u32) -> Option<&mut Wire> {
        let attempt = self.attempt.as_mut().filter(|attempt| attempt.serial == serial);
        attempt.map(|attempt| &mut attempt.wire).or_else(|| self.session.as_mut()?.wire(serial))
    }

    #[inline]
    pub(super) fn room(&mut self, now: u64, shared: &Shared, ends: Ends) -> Room {
        match &mut self.session {
            Some(session) => session.room(shared, ends),
            None => {
                self.figures.frames_lost += 1;
                self.hurry(now + URGENT_PAUSE);
                Room::Lost
            }
        }
    }

    #[inline]
    pub(super) fn send(&mut self, now: u64, ends: Ends, header: Option<&Header>, bytes: Bytes<'_>) {
        if let Some(session) = &mut self.session {
            self.figures.frames_sent += 1;
            self.figures.bytes_sent += bytes.len() as u64;
            session.send(now, ends, header, bytes);
        }
    }

    pub(super) fn send_run(&mut self, now: u64, ends: Ends, frames: &[(Header, Bytes<'_>)]) {
        if let Some(session) = &mut self.session {
            self.figures.frames_sent += frames.len() as u64;
            self.figures.bytes_sent += frames.iter().map(|it| it.1.len() as u64).sum::<u64>();
            session.send_run(now, ends, frames);
        }
    }

    /// Sends what has been gathered. A failure is met again in the turn.
    #[inline]
    pub(super) fn send_off(&mut self) {
        self.session.iter_mut().for_each(|session| _ = session.trunk.flush());
    }

    /// Has the next attempt start by this time.
    pub(super) fn hurry(&mut self, time: u64) {
        self.next_attempt = self.next_attempt.min(time);
        self.due = self.due.min(time);
    }

    /// When it needs another turn, while it is active.
    pub(super) fn deadline(&self) -> Option<u64> {
        self.session.as_ref()?.deadline()
    }

    /// Returns whether anything moved.
    pub(super) fn turn(&mut self, now: u64, fabric: &mut Fabric, shared: &mut Shared) -> bool {
        if self.attempt.is_some() {
            self.follow_attempt(now, fabric, shared);
        }
        let mut outcome = self.converse(now, fabric, shared);
        if (now >= self.due || self.is_in_use() && !self.was_in_use) && outcome.is_ok() {
            outcome = self.run_timers(now, fabric, shared).and(outcome);
        }
        if let Err(error) = &outcome {
            self.break_off(now, fabric, &error.to_string());
        }
        self.is_active = self.session.as_ref().is_some_and(Session::is_restless);
        // Frames that were waiting for room are now to be dropped.
        outcome.unwrap_or(true)
    }

    fn is_in_use(&self) -> bool {
        !(self.visitors.is_empty() && self.asked.is_empty())
    }

    #[cold]
    fn run_timers(&mut self, now: u64, fabric: &mut Fabric, shared: &mut Shared) -> io::Result<()> {
        if self.forget_at.take_if(|time| now >= *time).is_some() {
            self.end_visitors(now, fabric);
        }
        if self.attempt.as_ref().is_some_and(|attempt| now >= attempt.deadline) {
            self.review_attempt(now, fabric);
        }
        if self.session.is_none() && self.attempt.is_none() && now >= self.next_attempt {
            match self.dial(now, shared) {
                Ok(attempt) => self.attempt = Some(attempt),
                Err(error) => self.fail(now, fabric, &error.to_string()),
            }
        }
        let asked = self.give_up_asking(now, fabric);
        let visitors = self.see_off_visitors(now, fabric);
        self.was_in_use = self.is_in_use();
        let trunk = match (&mut self.session, &self.attempt) {
            (Some(session), _) => session.run_timers(now, shared.timeout, self.was_in_use)?,
            (None, Some(attempt)) => attempt.deadline,
            (None, None) => self.next_attempt,
        };
        self.due = [self.forget_at, asked, visitors].into_iter().flatten().fold(trunk, u64::min);
        Ok(())
    }

    fn dial(&mut self, now: u64, shared: &mut Shared) -> io::Result<Attempt> {
        let is_lower = shared.own.lid < self.lid;
        let purpose = if is_lower { Purpose::Trunk { session: random() } } else { Purpose::Knock };
        let (serial, wire) = dial(shared, &self.entry, self.lid, purpose)?;
        let patience = self.figures.round_trip.map_or(shared.timeout, |time| CONNECT.max(4 * time));
        // Every so often it waits longer, in case the network has become slower.
        let patience =
            if self.failures % 32 == 31 { shared.timeout } else { patience.min(shared.timeout) };
        Ok(Attempt { serial, wire, purpose, started: now, deadline: now + patience })
    }

    fn review_attempt(&mut self, now: u64, fabric: &mut Fabric) {
        let Some(attempt) = &mut self.attempt else { return };
        attempt.deadline = attempt.started + greeting::PATIENCE;
        if attempt.wire.source().is_none() || now >= attempt.deadline {
            self.fail(now, fabric, "it does not answer");
        }
    }

    #[cold]
    fn follow_attempt(&mut self, now: u64, fabric: &mut Fabric, shared: &Shared) {
        let Some(attempt) = &mut self.attempt else { return };
        let answer = match attempt.wire.exchange() {
            Ok(None) => return,
            Ok(Some(Message::Welcome(it)))
                if (it.lid, &it.name) == (self.lid, &self.entry.name) =>
            {
                Ok(it.incarnation)
            }
            Ok(Some(Message::Welcome(it))) => Err(format!(
                "what answers is host {:.80} with LID {}",
                it.name.escape_debug().to_string(),
                it.lid
            )),
            Ok(Some(Message::Refused(why))) => {
                Err(format!("it refused: {:.300}", why.escape_debug().to_string()))
            }
            Ok(Some(_)) => Err("it did not answer the greeting".into()),
            Err(error) => Err(error.to_string()),
        };
        match (answer, self.attempt.take()) {
            (
                Ok(incarnation),
                Some(Attempt { serial, wire, purpose: Purpose::Trunk { session }, .. }),
            ) => {
                self.establish(now, fabric, Session::new(session, serial, wire, incarnation));
            }
            (Ok(_), _) => (self.next_attempt, self.due) = (now + shared.timeout, now),
            (Err(why), _) => self.fail(now, fabric, &why),
        }
    }

    fn fail(&mut self, now: u64, fabric: &mut Fabric, why: &str) {
        let pause = LAST_PAUSE.min(FIRST_PAUSE << self.failures.min(16));
        (self.attempt, self.next_attempt, self.due) = (None, now + pause, now);
        self.failures = self.failures.saturating_add(1);
        if self.is_hopeless() {
            self.give_up_asking(u64::MAX, fabric);
        }
        if self.problem != why {
            log!("no trunk to host {} at {}: {why}", self.entry.name, self.entry.address);
            self.problem = why.into();
        }
    }

    /// Takes a stream that it has dialled, and that has been welcomed.
    pub(super) fn receive_guest(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        (serial, wire): (u32, Wire),
        incarnation: u64,
        purpose: Purpose,
    ) {
        match (purpose, &mut self.session) {
            (Purpose::Trunk { session }, _) => {
                self.establish(now, fabric, Session::new(session, serial, wire, incarnation));
            }
            (Purpose::Flow { session: id, serial: name }, Some(session)) if session.id == id => {
                session.offer(now, name, (serial, wire));
            }
            (Purpose::Flow { .. }, _) => {}
            // The knock may have crossed the trunk. If the trunk is dead there, a ping shows it.
            (Purpose::Knock, Some(session)) if self.incarnation == Some(incarnation) => {
                session.ping(now)
            }
            (Purpose::Knock, Some(_)) => self.break_off(now, fabric, "its daemon has restarted"),
            (Purpose::Knock, None) => {
                self.failures = 0;
                // A request to connect that was lost would not be repeated for a second.
                self.attempt.take_if(|attempt| {
                    attempt.wire.source().is_none() && now > attempt.started + CONNECT
                });
                self.hurry(now);
            }
        }
    }

    fn establish(&mut self, now: u64, fabric: &mut Fabric, mut session: Session) {
        let Layout(incarnation) = session.layout;
        self.break_off(now, fabric, "it has dialled again");
        if self.incarnation.replace(incarnation) != Some(incarnation) {
            self.end_visitors(now, fabric);
        }
        session.begin(now, fabric, &self.visitors, &self.asked);
        (self.session, self.attempt, self.forget_at, self.failures) =
            (Some(session), None, None, 0);
        (self.due, self.figures.connects) = (now, self.figures.connects + 1);
        self.problem.clear();
        log!("the trunk to host {} at {} is up", self.entry.name, self.entry.address);
    }

    /// Ends the session. What was on its way is lost, for the transport to repeat.
    pub(super) fn break_off(&mut self, now: u64, fabric: &mut Fabric, why: &str) {
        if self.session.take().is_some() {
            log!("the trunk to host {} is down: {why}", self.entry.name);
            self.problem = why.into();
            (self.next_attempt, self.due, self.forget_at) = (now, now, Some(now + FORGET));
            self.forget_names(fabric);
        }
    }

    /// Ends all that there is of it.
    pub(super) fn dismiss(&mut self, now: u64, fabric: &mut Fabric) {
        self.session = None;
        self.forget_names(fabric);
        self.end_visitors(now, fabric);
        self.give_up_asking(u64::MAX, fabric);
    }
}

/// Starts a stream, and its greeting.
pub(super) fn dial(
    shared: &mut Shared,
    entry: &Entry,
    lid: u16,
    purpose: Purpose,
) -> io::Result<(u32, Wire)> {
    let mut wire = Wire::new(shared.carrier.dial(entry)?);
    wire.say(&Message::Hello(shared.own.clone(), purpose));
    Ok((shared.watch(lid, &wire)?, wire))
}

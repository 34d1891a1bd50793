//! From a link in an endpoint's outbox to a gateway. A frame that cannot go on stays where it is.

use std::collections::BTreeMap;

use cordage_link::EndpointId;
use cordage_link::abroad::Query;
use cordage_link::calls::Progress;
use cordage_link::inbound::{Arrival, Inbound, Step};
use cordage_link::record::DEDICATED_PAYLOAD;
use cordage_policy::{Frame, Priority, Verdict};
use cordage_ring::Bytes;
use cordage_transport::frame::Header;

use super::shares::{Claim, Shares};
use super::{Gateway, Gateways, Room, Terms, Way};
use crate::authority::Authority;
use crate::fabric::Fabric;
use crate::member::Member;
use crate::route::Rest;

/// What one visit sends at most: this many small frames, or four of the largest.
const BUDGET: usize = 256;
const BYTES_AS_FRAME: usize = 512;
/// A frame with this much payload starts a run, which has at most so many frames, or seven of the largest.
const BULK: usize = 16 << 10;
const RUN: usize = 32;
const RUN_BUDGET: usize = 448;

type Key = (EndpointId, EndpointId);

struct Exit {
    way: Way,
    gateway: usize,
    terms: Terms,
    claim: Claim,
    lane: usize,
    uplink: Inbound,
    rest: Rest,
    is_busy: bool,
    /// Its last visit sent little, and left its sender with no more to send.
    was_brief: bool,
    /// When it last sent, which orders a tenant's exits.
    last_turn: u64,
    /// The frames that it has taken, and the times that the way out has made it wait.
    taken: u64,
    paced: u64,
}

#[derive(Default)]
pub(super) struct Exits {
    all: BTreeMap<Key, Exit>,
    /// Those that are looked at on every turn.
    busy: Vec<Key>,
    shares: Shares,
}

impl Exit {
    /// Judges a record and hands it over. The error says why it has to wait.
    #[inline]
    fn pass(
        (way, terms): (&Way, &Terms),
        (gateway, authority): (&mut dyn Gateway, &Authority),
        now: u64,
        header: Option<&Header>,
        bytes: Bytes<'_>,
    ) -> Result<bool, Rest> {
        match gateway.room(now, way, bytes.len()) {
            Room::Free if bytes.len() <= DEDICATED_PAYLOAD => {}
            Room::Full => return Err(Rest::Full),
            Room::Free | Room::Lost => return Ok(false),
        }
        let payload = bytes.len() as u32;
        let frame = header.map_or(Frame::Management, |header| Frame::Transport { header, payload });
        match authority.judge_passage(now, &terms.crossing, terms.passage, &frame) {
            Verdict::Pass => gateway.send(now, way, header, bytes),
            Verdict::Wait(until) => return Err(Rest::Throttled(until)),
            Verdict::Drop(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Hands over the frames that are next, if they are bulk, while they are still in the outbox. Returns
    /// how many are then to be passed over, and why the one after them has to wait.
    fn send_run(
        &self,
        now: u64,
        (gateway, authority): (&mut dyn Gateway, &Authority),
        shares: &mut Shares,
        relayed: &mut u64,
    ) -> Option<(usize, Rest)> {
        let mut frames = self.uplink.frames_ahead().take(RUN).peekable();
        frames.peek().filter(|(_, bytes)| bytes.len() >= BULK && gateway.takes_run(&self.way))?;
        let (mut run, mut budget, mut judged, mut rest) =
            (Vec::new(), RUN_BUDGET, 0, Rest::Unfinished);
        for (header, bytes) in frames {
            if budget == 0 || bytes.len() > DEDICATED_PAYLOAD || shares.allowed_at(self.claim) > now
            {
                break;
            }
            let frame = Frame::Transport { header: &header, payload: bytes.len() as u32 };
            match authority.judge_passage(now, &self.terms.crossing, self.terms.passage, &frame) {
                Verdict::Pass => {
                    shares.charge(now, self.claim, size_of::<Header>() + bytes.len());
                    *relayed += bytes.len() as u64;
                    run.push((header, bytes));
                }
                Verdict::Wait(until) => {
                    rest = Rest::Throttled(until);
                    break;
                }
                Verdict::Drop(_) => {}
            }
            (judged, budget) =
                (judged + 1, budget.saturating_sub(1 + bytes.len() / BYTES_AS_FRAME));
        }
        if !run.is_empty() {
            gateway.send_run(now, &self.way, &run);
        }
        (judged > 0 || rest != Rest::Unfinished).then_some((judged, rest))
    }

    /// Sends a batch, and returns whether it took anything.
    fn visit(
        &mut self,
        now: u64,
        member: &mut Member,
        (gateway, authority): (&mut (dyn Gateway + 'static), &Authority),
        shares: &mut Shares,
    ) -> bool {
        let (before, relayed) = (self.taken, member.relayed_bytes);
        let run = self.send_run(now, (gateway, authority), shares, &mut member.relayed_bytes);
        self.rest = match run {
            Some((judged, rest)) => {
                (0..judged).for_each(|_| _ = Self::take(&mut self.uplink, member, |_| true));
                self.taken += judged as u64;
                rest
            }
            None => self.send_each(now, member, (gateway, authority), shares),
        };
        let has_more = self.uplink.take_waiter();
        if has_more {
            member.door.notify();
        }
        self.was_brief =
            !has_more && self.rest == Rest::Empty && member.relayed_bytes < relayed + BULK as u64;
        self.taken != before
    }

    /// Reads a record, and returns whether there was one that `deliver` did not leave.
    #[inline(always)]
    fn take(
        uplink: &mut Inbound,
        member: &Member,
        deliver: impl FnOnce(Arrival<'_>) -> bool,
    ) -> bool {
        match uplink.step(&member.outbox.inbox, deliver) {
            Step::Empty | Step::Held => return false,
            Step::Demoted(slot) => member.outbox.free_dedicated(slot),
            _ => {}
        }
        true
    }

    #[inline]
    fn send_each(
        &mut self,
        now: u64,
        member: &mut Member,
        (gateway, authority): (&mut dyn Gateway, &Authority),
        shares: &mut Shares,
    ) -> Rest {
        let mut budget = BUDGET;
        loop {
            if budget == 0 {
                break Rest::Unfinished;
            }
            if shares.allowed_at(self.claim) > now && self.uplink.has_record() {
                self.paced += 1;
                break Rest::Unfinished;
            }
            let (mut held, mut len) = (Rest::Empty, 0);
            let is_taken = Self::take(&mut self.uplink, member, |arrival| {
                let (header, bytes) = match arrival {
                    Arrival::Frame(header, payload) => (Some(header), payload),
                    Arrival::Management(bytes) => (None, bytes),
                };
                let means = (&mut *gateway as &mut dyn Gateway, authority);
                match Self::pass((&self.way, &self.terms), means, now, header, bytes) {
                    Ok(true) => {
                        len = header.map_or(0, |_| bytes.len());
                        shares.charge(now, self.claim, size_of::<Header>() + bytes.len());
                    }
                    Ok(false) => {}
                    Err(rest) => held = rest,
                }
                held == Rest::Empty
            });
            if !is_taken {
                break held;
            }
            self.taken += 1;
            member.relayed_bytes += len as u64;
            budget = budget.saturating_sub(1 + len / BYTES_AS_FRAME);
        }
    }
}

impl Exits {
    pub(super) fn close(&mut self, pick: impl Fn(EndpointId, EndpointId) -> bool) {
        self.all.retain(|_, exit| !pick(exit.way.from, exit.way.to));
        self.busy.retain(|(from, to)| !pick(*from, *to));
    }

    pub(super) fn stir(&mut self, id: EndpointId) {
        let exits = self.all.values_mut().filter(|exit| exit.is_busy && exit.way.from == id);
        exits.for_each(|exit| exit.rest = Rest::Unfinished);
    }

    pub(super) fn has_frames_of(&self, id: EndpointId) -> bool {
        self.busy.iter().any(|key| key.0 == id && self.all[key].rest != Rest::Empty)
    }

    pub(super) fn deadline(&self, now: u64) -> Option<u64> {
        let due = |exit: &Exit| match exit.rest {
            Rest::Unfinished => Some(now.max(self.shares.allowed_at(exit.claim))),
            Rest::Throttled(until) => Some(until),
            Rest::Empty | Rest::Full => None,
        };
        self.busy.iter().filter_map(|key| due(&self.all[key])).min()
    }

    /// How far an exit has got, and how often the way out has made it wait.
    pub(super) fn progress(&mut self, from: EndpointId, to: EndpointId) -> (Progress, u64) {
        self.all.get_mut(&(from, to)).map_or_else(Default::default, |exit| {
            let holding = exit.uplink.has_record();
            (Progress { holding, delivered: exit.taken, read: exit.taken }, exit.paced)
        })
    }
}

impl Fabric {
    fn claim_of(&self, member: &Member) -> Option<Claim> {
        let (tenant, policy) = self.governor.tenant_of(member.seat).ok()?;
        Some(Claim { tenant, weight: policy.weight, urgent: policy.priority == Priority::Latency })
    }

    /// Notes that an endpoint has marked its lane for a proxy. Any second lane for it is ignored.
    pub(crate) fn note_exit(&mut self, from: EndpointId, lane: usize, to: EndpointId) {
        if !self.gateways.exits.all.contains_key(&(from, to)) {
            self.open_exit(from, lane, to);
        }
        let Exits { all, busy, .. } = &mut self.gateways.exits;
        let Some(exit) = all.get_mut(&(from, to)).filter(|exit| exit.lane == lane) else { return };
        if exit.rest == Rest::Empty {
            exit.rest = Rest::Unfinished;
        }
        if !std::mem::replace(&mut exit.is_busy, true) {
            busy.push((from, to));
        }
    }

    #[cold]
    fn open_exit(&mut self, from: EndpointId, lane: usize, to: EndpointId) -> Option<()> {
        let terms = self.terms(from, to);
        let member = self.members.get_mut(&from)?;
        member.met.insert(to);
        let Some((terms, proxy)) = terms.zip(self.gateways.proxies.get(&to)) else {
            // It was closed after the endpoint had seen it in the directory.
            member.forget(to);
            return None;
        };
        let (way, gateway) = (Way { from, to, key: proxy.key }, proxy.gateway);
        let exit = Exit {
            way,
            gateway,
            terms,
            lane,
            uplink: Inbound::new(&member.outbox.inbox, lane, to),
            claim: self.claim_of(&self.members[&from])?,
            rest: Rest::Empty,
            is_busy: false,
            was_brief: false,
            last_turn: 0,
            taken: 0,
            paced: 0,
        };
        self.gateways.exits.all.insert((from, to), exit);
        let mut served = std::mem::take(&mut self.gateways.served);
        served[gateway].open_way(self, &way);
        self.gateways.served = served;
        Some(())
    }

    /// Gives the busy exits their turns, in the order of their tenants' claims.
    pub(super) fn visit_exits(&mut self, now: u64) -> bool {
        let Gateways { exits: Exits { all, busy, shares }, served, vigil, .. } = &mut self.gateways;
        if busy.len() > 1 {
            busy.sort_by_cached_key(|key| (shares.rank(all[key].claim), all[key].last_turn));
        }
        // By class: whether anybody has sent, and the rank of the first that has more to send.
        let (mut led, mut horizons) = ([false; 2], [None; 2]);
        busy.retain(|key| {
            let Some(exit) = all.get_mut(key) else { return false };
            let (rank, class) = (shares.rank(exit.claim), usize::from(exit.claim.urgent));
            if matches!(exit.rest, Rest::Throttled(until) if now < until) {
                return true;
            }
            if !exit.uplink.has_record() {
                exit.rest = Rest::Empty;
            } else if horizons[class].is_some_and(|horizon| rank > horizon) {
                (exit.rest, exit.paced) = (Rest::Unfinished, exit.paced + 1);
            } else if let Some(member) = self.members.get_mut(&key.0) {
                if exit.visit(now, member, (&mut *served[exit.gateway], &self.authority), shares) {
                    // On a link that is not busy, the sender is as likely to be still waking up.
                    vigil.is_due = exit.was_brief && exit.uplink.dedicated().is_some();
                    (exit.last_turn, member.warm) = (now, member.warm.map(|_| now));
                    if !std::mem::replace(&mut led[class], true) {
                        shares.lead(exit.claim, rank);
                    }
                }
                if exit.rest == Rest::Unfinished {
                    horizons[class].get_or_insert(shares.rank(exit.claim));
                }
            }
            exit.is_busy = exit.rest != Rest::Empty || exit.uplink.dedicated().is_some();
            exit.is_busy
        });
        led.contains(&true)
    }

    /// Sends a frame of the daemon's own making in an endpoint's name, if it can go at once.
    pub(crate) fn send_abroad_for(&mut self, now: u64, from: EndpointId, header: &Header) {
        let found = self.directory.abroad.find(Query::number(header.lid, header.qp)).next();
        let to = match header.source_lid {
            // There a LID is one path's, and no directory knows the peer's queue pairs.
            cordage_link::ethernet::LID => {
                let exits = self.gateways.exits.all.keys().filter(|key| key.0 == from);
                exits
                    .map(|key| key.1)
                    .find(|to| self.directory.abroad.lid_of(*to) == Some(header.lid))
            }
            _ => found.and_then(|found| EndpointId::new(found.value)),
        };
        if let Some(exit) = to.and_then(|to| self.gateways.exits.all.get(&(from, to))) {
            let means = (&mut *self.gateways.served[exit.gateway] as _, &self.authority);
            let _ =
                Exit::pass((&exit.way, &exit.terms), means, now, Some(header), (&[][..]).into());
        }
    }

    pub(super) fn review_exits(&mut self) {
        let mut all = std::mem::take(&mut self.gateways.exits.all);
        for (&(from, to), exit) in &mut all {
            let claim = self.members.get(&from).and_then(|member| self.claim_of(member));
            exit.claim = claim.unwrap_or(exit.claim);
            exit.terms = self.terms(from, to).unwrap_or(exit.terms);
        }
        self.gateways.exits.all = all;
        let cluster = self.governor.config().cluster.as_ref();
        self.gateways.exits.shares.rate = cluster.and_then(|cluster| cluster.rate);
    }
}

//! From a gateway to a link in an endpoint's inbox, which the daemon writes in a proxy's name.

use std::collections::BTreeMap;
use std::sync::Arc;

use cordage_link::calls::Progress;
use cordage_link::outbound::{Outbound, Pushed, copy_of};
use cordage_link::record::{DATAGRAM_LEN, DEDICATED_PAYLOAD, tag};
use cordage_link::{Door, EndpointId, inbox};
use cordage_policy::{Frame, Verdict};
use cordage_ring::{Bytes, Space};
use cordage_transport::frame::{BASE_PAYLOAD, Flags, Header, MASK_24, Op};
use cordage_transport::{Denied, Mtu};
use zerocopy::IntoBytes;

use super::Terms;
use crate::MILLISECOND;
use crate::authority::Authority;
use crate::fabric::Fabric;

/// A lane is busy when this many frames, each 256 bytes counting as one, pass within a period. A dedicated
/// ring that carries nothing for a whole period is given up.
const BUSY: usize = 64;
const PERIOD: u64 = 1000 * MILLISECOND;
/// A reader that claims to be polling, and has left a frame unread for this long, is woken all the same.
const STALE_LEASE: u64 = 30_000;
/// In the middle of a long message a reader is woken only once this much is unread, or after this long.
/// Each wake-up costs two switches and an acknowledgement.
const WAKE_BYTES: u64 = inbox::DEDICATED_BYTES as u64 / 2;
const WAKE_DELAY: u64 = 100_000;
/// The payload of each piece of a frame that is too large for a lane.
const PIECE: usize = Mtu::B4096.bytes() as usize;

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrived {
    /// It was delivered, or dropped.
    Done,
    /// Offer it again at this time or, without one, at each turn: the endpoint rings when it has room.
    Later(Option<u64>),
}

type Key = (EndpointId, EndpointId);

struct Entry {
    terms: Terms,
    target: Arc<Door>,
    link: Outbound,
    /// A lane is claimed for the first frame that policy lets pass, so a stranger can take none.
    has_lane: bool,
    heat: usize,
    /// When its reader is to be told of what has been pushed, at the latest.
    tell_by: Option<u64>,
    is_tended: bool,
    /// When to see whether this much has been read.
    check: Option<(u64, u64)>,
}

#[derive(Default)]
pub(super) struct Entries {
    all: BTreeMap<Key, Entry>,
    /// Those that are looked at after every turn.
    tended: Vec<Key>,
    /// When they are next aged, while any is warm.
    ageing: Option<u64>,
}

/// Cuts a frame at multiples of every MTU, as its sender would have for a lane.
fn pieces<'a>(header: &Header, payload: Bytes<'a>) -> impl Iterator<Item = (Header, Bytes<'a>)> {
    let divisible = matches!(header.op(), Some(Op::Send | Op::Write | Op::Response));
    let mtu = Mtu::from_code(header.detail.into()).filter(|_| divisible);
    let (whole, count) = (*header, mtu.map_or(0, |_| payload.len().div_ceil(PIECE)));
    let packets = mtu.map_or(0, |mtu| PIECE as u32 / mtu.bytes());
    (0..count).map(move |index| {
        let psn = whole.psn.wrapping_add(index as u32 * packets) & MASK_24;
        let mut header = Header { psn, ..whole };
        if index > 0 {
            header.flags.remove(Flags::FIRST);
        }
        if index + 1 < count {
            header.flags.remove(Flags::LAST | Flags::SOLICITED | Flags::ACK_REQUEST);
        }
        let rest = payload.split(index * PIECE).1;
        (header, rest.split(rest.len().min(PIECE)).0)
    })
}

impl Entry {
    #[inline]
    fn pass(
        &mut self,
        (authority, source): (&Authority, EndpointId),
        now: u64,
        header: Option<&Header>,
        bytes: Bytes<'_>,
    ) -> Arrived {
        let (Terms { crossing, passage }, payload) = (self.terms, bytes.len() as u32);
        let frame = header.map_or(Frame::Management, |header| Frame::Transport { header, payload });
        let judge = || authority.judge_passage(now, &crossing, passage, &frame);
        // Passing is charged for, so a frame is judged only once there is room for it.
        let mut verdict = (!self.has_lane).then(judge);
        if verdict == Some(Verdict::Pass) {
            self.claim_lane(source);
        }
        self.heat += 1 + bytes.len() / 256;
        if self.heat >= BUSY && self.has_lane && !self.link.has_dedicated() {
            let slot = self.target.inbox.claim_dedicated(source);
            slot.into_iter().for_each(|slot| self.link.set_dedicated(slot));
        }
        for asked in [false, true] {
            let mut passes = || *verdict.get_or_insert_with(judge) == Verdict::Pass;
            let pushed = match header {
                Some(header) if bytes.len() > self.link.frame_size() => {
                    self.push_pieces(header, bytes, passes)
                }
                _ => {
                    let fill = |space: Space<'_>| match passes() {
                        true => copy_of(bytes)(space),
                        false => Err(Denied),
                    };
                    match header {
                        Some(header) => self.link.push_frame(header, bytes.len(), fill),
                        None => self.link.push(tag::MANAGEMENT, bytes.len(), fill),
                    }
                }
            };
            match (pushed, verdict) {
                (_, Some(Verdict::Wait(until))) => return Arrived::Later(Some(until)),
                (Pushed::Full, _) if !asked => self.link.await_room(),
                (Pushed::Full, _) => break,
                // An application that has been polling waits for connection events without arming anything.
                (Pushed::Done, _) if header.is_none() && self.target.is_attended() => {
                    self.target.ring();
                    return Arrived::Done;
                }
                _ => return Arrived::Done,
            }
        }
        Arrived::Later(None)
    }

    /// For a receiver that has no dedicated ring to spare. The pieces of one frame at most are kept.
    #[cold]
    fn push_pieces(
        &mut self,
        header: &Header,
        payload: Bytes<'_>,
        passes: impl FnOnce() -> bool,
    ) -> Pushed {
        if !self.link.flush_kept() {
            return Pushed::Full;
        }
        if !passes() {
            return Pushed::Denied;
        }
        let mut record = [0; size_of::<Header>() + BASE_PAYLOAD];
        for (header, piece) in pieces(header, payload) {
            Space::from(&mut record[..]).fill(header.as_bytes().into()).fill(piece);
            self.link.push_or_keep(tag::FRAME, &record[..size_of::<Header>() + piece.len()]);
        }
        Pushed::Done
    }

    #[cold]
    fn claim_lane(&mut self, source: EndpointId) {
        if let Some(lane) = self.target.inbox.claim_lane(source) {
            self.link.set_lane(self.target.clone(), lane);
            self.has_lane = true;
        }
    }

    /// Tells the reader of what is new. Returns whether kept pieces have moved.
    fn tend(&mut self, now: u64) -> bool {
        let before = self.link.has_kept().then(|| self.link.progress().0);
        if before.is_some() && !self.link.flush_kept() {
            self.link.await_room();
            self.link.flush_kept();
        }
        let moved = before.is_some_and(|before| before != self.link.progress().0);
        if self.check.is_some_and(|(time, _)| now >= time)
            && self.check.take().is_some_and(|(_, written)| self.link.progress().1 < written)
            && self.target.is_attended()
        {
            self.target.ring();
        }
        let (written, read) =
            self.tell_by.filter(|time| now < *time).map_or((0, 0), |_| self.link.progress());
        if self.tell_by.take_if(|time| now >= *time || written - read >= WAKE_BYTES).is_some()
            || moved
        {
            self.link.notify();
            if self.check.is_none() && self.target.is_attended() {
                self.check = Some((crate::now() + STALE_LEASE, self.link.progress().0));
            }
        }
        moved
    }
}

impl Entries {
    pub(super) fn close(&mut self, pick: impl Fn(EndpointId, EndpointId) -> bool) {
        self.all.retain(|(from, to), _| !pick(*from, *to));
        self.tended.retain(|(from, to)| !pick(*from, *to));
    }

    pub(super) fn deadline(&self) -> Option<u64> {
        let checks = self
            .tended
            .iter()
            .map(|key| &self.all[key])
            .flat_map(|entry| [entry.check.map(|(time, _)| time), entry.tell_by]);
        checks.flatten().chain(self.ageing).min()
    }

    pub(super) fn progress(&self, from: EndpointId, to: EndpointId) -> Progress {
        self.all.get(&(from, to)).map_or_else(Progress::default, |Entry { link, .. }| {
            let (delivered, read) = link.progress();
            Progress { holding: !link.is_drained(), delivered, read }
        })
    }

    fn age(&mut self, now: u64) {
        let mut warm = false;
        for entry in self.all.values_mut() {
            if std::mem::take(&mut entry.heat) == 0 && entry.link.is_drained() {
                entry.link.demote();
            }
            warm |= entry.link.has_dedicated();
        }
        self.ageing = warm.then_some(now + PERIOD);
    }
}

impl Fabric {
    /// Judges a frame from a proxy, or without a header a management datagram, and delivers it.
    #[inline]
    pub(crate) fn arrive(
        &mut self,
        now: u64,
        from: EndpointId,
        to: EndpointId,
        header: Option<&Header>,
        bytes: Bytes<'_>,
    ) -> Arrived {
        if header.map_or(bytes.len() != DATAGRAM_LEN, |_| bytes.len() > DEDICATED_PAYLOAD) {
            return Arrived::Done;
        }
        let Entries { all, tended, ageing } = &mut self.gateways.entries;
        let Some(entry) = all.get_mut(&(from, to)) else {
            let opened = self.open_entry(from, to);
            return opened.map_or(Arrived::Done, |()| self.arrive(now, from, to, header, bytes));
        };
        self.gateways.vigil.is_due = false;
        if !std::mem::replace(&mut entry.is_tended, true) {
            tended.push((from, to));
            ageing.get_or_insert(now + PERIOD);
        }
        let arrived = entry.pass((&self.authority, from), now, header, bytes);
        let may_wait = header
            .is_some_and(|it| !it.flags.intersects(Flags::LAST | Flags::ACK_REQUEST))
            && bytes.len() >= PIECE
            && arrived == Arrived::Done
            && entry.link.has_dedicated();
        entry.tell_by = if may_wait { entry.tell_by.or(Some(now + WAKE_DELAY)) } else { Some(0) };
        arrived
    }

    #[cold]
    fn open_entry(&mut self, from: EndpointId, to: EndpointId) -> Option<()> {
        let terms = self.terms(from, to)?;
        self.introduce(to, from);
        let member = self.members.get_mut(&to)?;
        member.met.insert(from);
        let entry = Entry {
            terms,
            target: member.door.clone(),
            link: Outbound::default(),
            has_lane: false,
            heat: 0,
            tell_by: None,
            is_tended: false,
            check: None,
        };
        self.gateways.entries.all.insert((from, to), entry);
        Some(())
    }

    /// Whether some of what has [arrived](Fabric::arrive) from a proxy is not in its inbox yet.
    pub(crate) fn is_arriving(&self, from: EndpointId) -> bool {
        let Entries { all, tended, .. } = &self.gateways.entries;
        tended.iter().any(|key| key.0 == from && all[key].link.has_kept())
    }

    pub(super) fn tend_entries(&mut self, now: u64) -> bool {
        let (entries, mut moved) = (&mut self.gateways.entries, false);
        entries.tended.retain(|key| {
            entries.all.get_mut(key).is_some_and(|entry| {
                moved |= entry.tend(now);
                entry.is_tended =
                    entry.check.is_some() || entry.tell_by.is_some() || entry.link.has_kept();
                entry.is_tended
            })
        });
        if entries.ageing.is_some_and(|time| now >= time) {
            entries.age(now);
        }
        moved
    }

    pub(super) fn review_entries(&mut self) {
        let mut all = std::mem::take(&mut self.gateways.entries.all);
        for (&(from, to), entry) in &mut all {
            entry.terms = self.terms(from, to).unwrap_or(entry.terms);
        }
        self.gateways.entries.all = all;
    }
}

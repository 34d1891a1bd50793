//! The relay: passes over the outboxes of the members that have lately had something to send.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;

use cordage_link::EndpointId;
use cordage_link::bitmap::Bitmap;

use crate::MILLISECOND;
use crate::fabric::Fabric;
use crate::member::Member;
use crate::route::{Rest, Route};

/// A member that has sent nothing for this long is left to ring.
const COOL_AFTER: u64 = MILLISECOND;
/// How soon a poller answers a frame, in nanoseconds, if it does so at once.
const ANSWER_WITHIN: u64 = 2500;
/// The gates that are kept for a member that does not fetch them.
const MAX_UNFETCHED: usize = 32;

impl Member {
    fn marks(&self) -> &Bitmap {
        &self.outbox.inbox.head.marks
    }

    fn rests(&self) -> impl Iterator<Item = Rest> {
        self.busy.iter().filter_map(|to| self.routes.get(to)).map(|route| route.rest)
    }

    /// Whether everything in its outbox has been forwarded.
    fn is_idle(&self) -> bool {
        self.marks().is_empty() && self.rests().all(|rest| rest == Rest::Empty)
    }
}

impl Fabric {
    /// Whether everything in a member's outbox has gone on, to other hosts too.
    fn is_drained(&self, member: &Member) -> bool {
        member.is_idle() && !self.gateways.has_frames_of(member.id)
    }

    /// Starts watching a member's outbox, after it has rung.
    pub(crate) fn wake(&mut self, now: u64, id: EndpointId) {
        let Some(member) = self.members.get(&id) else { return };
        member.outbox.inbox.head.attention.attend();
        if member.warm.is_none() {
            let place = if self.is_urgent(member) { 0 } else { self.warm.len() };
            self.warm.insert(place, id);
        }
        self.members.entry(id).and_modify(|member| member.warm = Some(now));
    }

    /// Gives each warm member a turn. Returns whether anything was forwarded.
    pub(crate) fn relay(&mut self, now: u64) -> bool {
        if std::mem::take(&mut self.reorder) {
            let mut warm = std::mem::take(&mut self.warm);
            warm.sort_by_key(|id| {
                self.members.get(id).map(|it| (!self.is_urgent(it), it.last_turn))
            });
            self.warm = warm;
        }
        let (mut moved, mut index) = (false, 0);
        while let Some(&id) = self.warm.get(index) {
            moved |= self.serve(now, id);
            let stale = |member: &Member| {
                member.leaving.is_some() || member.warm.is_some_and(|last| now > last + COOL_AFTER)
            };
            match self.members.get(&id).is_none_or(stale) && self.cool(now, id) {
                true => _ = self.warm.remove(index),
                false => index += 1,
            }
        }
        moved
    }

    /// The same, and then waits a moment for an answer if the recipient polls on another core. Giving
    /// this core away and getting it back would take longer than that answer does.
    pub(crate) fn relay_with_answer(&mut self, mut time: u64) -> bool {
        if !self.relay(time) {
            return false;
        }
        let recipient = self.last_recipient.and_then(|id| self.members.get(&id));
        let core =
            recipient.map_or(0, |member| member.outbox.inbox.head.core.load(Ordering::Relaxed));
        if core != 0 && core != rustix::thread::sched_getcpu() as u32 + 1 {
            let deadline = crate::now() + ANSWER_WITHIN;
            while time < deadline && !self.relay(time) {
                time = crate::now();
            }
        }
        true
    }

    /// Stops watching a member, and removes it if it has left, unless it still has frames waiting.
    fn cool(&mut self, now: u64, id: EndpointId) -> bool {
        let Some(member) = self.members.get(&id) else { return true };
        if let Some(deadline) = member.leaving {
            let over = self.is_drained(member) || now >= deadline;
            if over {
                self.remove(now, id);
            }
            return over;
        }
        if !member.is_idle() {
            return false;
        }
        member.outbox.inbox.head.attention.nap();
        if self.serve(now, id) || !self.members[&id].is_idle() {
            self.wake(now, id);
            return false;
        }
        self.members.entry(id).and_modify(|member| member.warm = None);
        true
    }

    /// Asks every member to ring, and looks once more. Returns when to look again at the latest.
    pub(crate) fn prepare_to_sleep(&mut self, now: u64) -> Option<u64> {
        let warm = self.warm.iter().filter_map(|id| self.members.get(id));
        warm.for_each(|member| member.outbox.inbox.head.attention.nap());
        let warm = self.warm.clone();
        if warm.into_iter().fold(false, |moved, id| self.serve(now, id) | moved) {
            return Some(now);
        }
        let warm = self.warm.iter().filter_map(|id| self.members.get(id));
        let times = warm.flat_map(|member| {
            let rests = member.rests().filter_map(|rest| match rest {
                Rest::Throttled(until) => Some(until),
                Rest::Unfinished => Some(now),
                Rest::Empty | Rest::Full => None,
            });
            rests.chain(
                member.leaving.map(|deadline| if self.is_drained(member) { now } else { deadline }),
            )
        });
        times.min()
    }

    /// Gives one member a turn. Returns whether anything was forwarded.
    pub(crate) fn serve(&mut self, now: u64, id: EndpointId) -> bool {
        if self.members.get(&id).is_some_and(|member| !member.marks().is_empty()) {
            let outbox = self.members[&id].outbox.inbox.clone();
            outbox.head.marks.take(|lane| {
                if let Some(to) =
                    EndpointId::new(outbox.head.lane_owners[lane].load(Ordering::Acquire))
                {
                    self.note_mark(id, lane, to);
                }
            });
        }
        let Some(member) = self.members.get_mut(&id) else { return false };
        let (mut moved, mut gated, mut turn) = (false, Vec::new(), None);
        let Member { busy, routes, outbox, door, relayed_bytes, .. } = member;
        busy.retain(|to| {
            routes.get_mut(to).is_some_and(|route| {
                let visit = route.visit(&self.authority, now, outbox, door);
                moved |= visit.moved;
                if visit.moved {
                    self.last_recipient = Some(*to);
                }
                *relayed_bytes += visit.bytes;
                turn = turn.or(visit.had_turn.then_some(*to));
                gated.extend(visit.gated.then_some(*to));
                route.is_busy()
            })
        });
        if let Some(to) = turn {
            // Whoever is first when a rate allows a frame gets it, so the first goes last.
            busy.sort_by_key(|other| *other == to);
            (member.last_turn, self.reorder) = (now, true);
        }
        if moved {
            member.warm = Some(now);
        }
        gated.into_iter().for_each(|to| self.hand_over_gate(id, to));
        moved
    }

    /// A sender has one lane for each destination. Any other that it marks is ignored.
    fn note_mark(&mut self, id: EndpointId, lane: usize, to: EndpointId) {
        if to.is_proxy() {
            return self.note_exit(id, lane, to);
        }
        let known = self.members.get(&id).is_some_and(|member| member.routes.contains_key(&to));
        let target = self
            .members
            .get(&to)
            .filter(|_| !known)
            .map(|target| (target.seat, target.door.clone()));
        let Some(member) = self.members.get_mut(&id) else { return };
        if let Some((seat, door)) = target {
            member
                .routes
                .insert(to, Route::new(&member.outbox, lane, (id, to), member.seat.to(seat), door));
        }
        if member.routes.get(&to).is_some_and(|route| route.lane == lane) {
            member.keep_busy(to);
        }
    }

    #[cold]
    fn hand_over_gate(&mut self, from: EndpointId, to: EndpointId) {
        let route = self.members.get_mut(&from).and_then(|member| member.routes.get_mut(&to));
        let Some(gate) = route.and_then(Route::announce_gate) else { return };
        let fds = gate.receiver_fds().iter().map(BorrowedFd::try_clone_to_owned).collect();
        if let (Some(target), Ok(fds)) = (self.members.get_mut(&to), fds)
            && target.gates_in.len() < MAX_UNFETCHED
        {
            target.gates_in.push_back((from, fds));
        }
    }
}

//! Answering an endpoint's requests.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use cordage_gate::Link;
use cordage_link::EndpointId;
use cordage_link::calls::{Backlog, Mode, Quota, Reply, Request};
use cordage_link::directory::BLOCK;
use cordage_link::inbox::{GATES, MAX_BLOCKS};
use cordage_link::names::{Name, Space};
use cordage_link::tcp;
use cordage_link::verdict::PeerView;
use cordage_policy::Crossing;

use crate::connection::Answer;
use crate::fabric::{Fabric, Refusal};
use crate::member::Member;
use crate::route::Route;

/// A tenant holds at most this share of the directory's blocks and names, so it cannot shut others out.
const MAX_TENANT_BLOCKS: usize = 4096;
const MAX_TENANT_NAMES: usize = 4096;
/// The gates from one endpoint, and into one. A receiver has room for a few more, which it may still be
/// reading after they have been closed. Further busy links get the relay's dedicated rings.
const MAX_GATES: usize = GATES - 4;

/// What is to be done about a request.
pub(crate) enum Outcome {
    Answer(Answer),
    Nothing,
    /// A gateway will answer.
    Later,
    /// Load a gate for a sender with this LID, and answer with [`Fabric::finish_promotion`].
    LoadGate(Crossing, u16),
}

impl From<Reply> for Outcome {
    fn from(reply: Reply) -> Self {
        Self::Answer((reply, Vec::new()))
    }
}

pub(crate) fn done_with(fds: &[BorrowedFd<'_>]) -> io::Result<Outcome> {
    reply_with(Reply::Done, fds)
}

fn reply_with(reply: Reply, fds: &[BorrowedFd<'_>]) -> io::Result<Outcome> {
    Ok(Outcome::Answer((
        reply,
        fds.iter().map(BorrowedFd::try_clone_to_owned).collect::<io::Result<_>>()?,
    )))
}

fn refusal(errno: i32, why: &str) -> Refusal {
    Refusal(errno, why.into())
}

impl Fabric {
    fn member(&mut self, id: EndpointId) -> Result<&mut Member, Refusal> {
        self.members.get_mut(&id).ok_or_else(|| refusal(libc::EIO, "the endpoint has ended"))
    }

    fn route(&mut self, from: EndpointId, to: EndpointId) -> Option<&mut Route> {
        self.members.get_mut(&from)?.routes.get_mut(&to)
    }

    /// The members of the same tenant, itself included.
    fn siblings<'a>(&'a self, member: &Member) -> impl Iterator<Item = &'a Member> + use<'a> {
        let tenant = self.tenant(member);
        self.members.values().filter(move |other| self.tenant(other) == tenant)
    }

    /// Another member, if policy lets anything pass between the two.
    pub(crate) fn within_reach(&self, id: EndpointId, other: EndpointId) -> Option<&Member> {
        self.members
            .get(&other)
            .filter(|other| self.governor.may_meet(self.members[&id].seat, other.seat))
    }

    pub(crate) fn answer(&mut self, id: EndpointId, request: Request) -> Result<Outcome, Refusal> {
        let member = self.member(id)?;
        let reply = match request {
            Request::Meet(other) => return self.meet(id, other),
            // A gateway takes frames of any size, so the ring in the outbox is all that is needed.
            Request::Promote(to) if to.is_proxy() => Reply::Done,
            Request::LookUp(query) => {
                self.look_up(crate::now(), id, query);
                return Ok(Outcome::Later);
            }
            Request::IsHeld(other) if other.is_proxy() => {
                Reply::Held(self.backlog_abroad(crate::now(), id, other))
            }
            Request::Path(path) => self.open_path(crate::now(), id, path)?,
            Request::Promote(to) => return self.promote(id, to),
            Request::News => Reply::News {
                ended: std::mem::take(&mut member.ended),
                direct: member.mode == Mode::Direct,
            },
            Request::Identify(other) => self.identify(id, other),
            Request::ClaimBlock => Reply::Block(self.claim_block(id)?),
            Request::InsertName(Name { space: Space::Socket, .. }) => {
                return Err(refusal(libc::EPERM, "only the daemon names a socket"));
            }
            Request::ClaimSocket { local, remote, cookie, port } => {
                tcp::Sockets::open()?
                    .find(local, remote)
                    .filter(|it| it.is_open && (it.cookie, it.user) == (cookie, member.uid))
                    .ok_or_else(|| refusal(libc::EACCES, "the user has no such socket here"))?;
                return self.insert_name(id, &tcp::name(local, remote, port));
            }
            Request::InsertName(name) => return self.insert_name(id, &name),
            Request::WithdrawName(ticket) => {
                if let Some(name) = member.names.remove(&ticket) {
                    self.directory.names.withdraw(ticket);
                    self.announce_name(&name);
                }
                Reply::Done
            }
            Request::CheckQuota(quota) => {
                self.check_quota(&self.members[&id], quota).map(|()| Reply::Done)?
            }
            Request::Spend(used) => {
                let (wait, most) =
                    self.governor.spend(crate::now(), self.members[&id].seat, used)?;
                Reply::Allowance { wait, most }
            }
            Request::TakeGate(from) => {
                let place = member.gates_in.iter().position(|(source, _)| *source == from);
                let (_, fds) = place
                    .and_then(|place| member.gates_in.remove(place))
                    .ok_or_else(|| refusal(libc::ENOENT, "there is no such gate"))?;
                return Ok(Outcome::Answer((Reply::Done, fds)));
            }
            Request::IsHeld(other) => Reply::Held(self.backlog(id, other)),
            Request::Nudge(other) => {
                if let Some(other) =
                    self.within_reach(id, other).filter(|other| other.door.is_attended())
                {
                    other.door.ring();
                }
                return Ok(Outcome::Nothing);
            }
            Request::Inspect(number) => self.inspect(id, number).map_or(Reply::Gone, Reply::Peer),
            Request::ShareInbox => {
                member.shares_inbox = true;
                Reply::Done
            }
            Request::MapInbox(owner) => {
                let me = &self.members[&id];
                let owner = self
                    .siblings(me)
                    .find(|other| other.id == owner && other.uid == me.uid && other.shares_inbox);
                let owner = owner.ok_or_else(|| {
                    refusal(libc::EACCES, "that endpoint has not shared its inbox")
                })?;
                return Ok(done_with(&[owner.inbox_file.as_fd()])?);
            }
            _ => return Err(refusal(libc::EINVAL, "an endpoint cannot ask that")),
        };
        Ok(reply.into())
    }

    fn inspect(&self, id: EndpointId, number: u32) -> Option<PeerView> {
        let owner = self.members.get(&self.directory.owner(number)?)?;
        (self.tenant(owner)? == self.tenant(&self.members[&id])?).then(|| {
            let view = PeerView::of(&owner.door.inbox, owner.records().len(), number);
            PeerView { pid: owner.pid, lid: owner.lid, ..view }
        })
    }

    fn backlog(&mut self, id: EndpointId, other: EndpointId) -> Backlog {
        let Some(peer) = self.within_reach(id, other) else { return Backlog::default() };
        let [mine, theirs] = [&self.members[&id], peer].map(|member| {
            self.authority.counters[member.seat.slot as usize].throttled.load(Ordering::Relaxed)
        });
        let ways = [(id, other), (other, id)]
            .map(|(from, to)| self.route(from, to).map(Route::progress).unwrap_or_default());
        Backlog { ways, throttled: mine.wrapping_add(theirs) }
    }

    fn meet(&mut self, id: EndpointId, other: EndpointId) -> Result<Outcome, Refusal> {
        if !self.members.contains_key(&other) {
            return Ok(Reply::Gone.into());
        }
        self.member(id)?.met.insert(other);
        let (me, other) = (&self.members[&id], &self.members[&other]);
        let trusted = |member: &Member| self.allows(member.seat, Mode::Direct, None).is_ok();
        // One that sends another way still needs the doorbell of one that writes to it directly.
        let needed = me.mode == Mode::Direct || other.mode == Mode::Direct;
        let met = Reply::Met(other.lid);
        match needed && self.tenant(me) == self.tenant(other) && trusted(me) && trusted(other) {
            true => Ok(reply_with(met, &[other.inbox_file.as_fd(), other.door.bell().as_fd()])?),
            false => Ok(met.into()),
        }
    }

    pub(crate) fn claim_block(&mut self, id: EndpointId) -> Result<u32, Refusal> {
        let member = &self.members[&id];
        let (_, tenant) = self.governor.tenant_of(member.seat)?;
        // Freed numbers rest before they are used again, which takes one block more than the quota.
        let by_quota = tenant
            .max_queue_pairs
            .map_or(usize::MAX, |most| most.div_ceil(BLOCK.into()) as usize + 1);
        let has_room = member.blocks < MAX_BLOCKS.min(by_quota)
            && self.siblings(member).map(|other| other.blocks).sum::<usize>() < MAX_TENANT_BLOCKS;
        let block = has_room.then(|| self.directory.claim_block(id)).flatten();
        let block = block.ok_or_else(|| {
            refusal(libc::ENOMEM, "the tenant has as many queue pair numbers as it may")
        })?;
        let seat = member.seat;
        self.member(id)?.blocks += 1;
        self.governor.grant_block(seat, block)?;
        self.announce_block(block);
        Ok(block)
    }

    fn insert_name(&mut self, id: EndpointId, name: &Name) -> Result<Outcome, Refusal> {
        let member = &self.members[&id];
        // Within a tenant the library knows which bindings of a port can stand together.
        let foreign = |holder| {
            self.members.get(&holder).is_some_and(|other| {
                other.leaving.is_none() && self.tenant(other) != self.tenant(member)
            })
        };
        if matches!(name.space, Space::Port | Space::RocePort | Space::Dial | Space::Region)
            && self.directory.names.find(name.space, name.number).any(|held| foreign(held.holder))
        {
            return Err(refusal(libc::EADDRINUSE, "another tenant has that port or name"));
        }
        let has_room =
            self.siblings(member).map(|other| other.names.len()).sum::<usize>() < MAX_TENANT_NAMES;
        let ticket = has_room.then(|| self.directory.names.insert(id, name)).flatten();
        let ticket = ticket.ok_or_else(|| {
            refusal(libc::ENOMEM, "the tenant has as many ports and groups as it may")
        })?;
        self.member(id)?.names.insert(ticket, *name);
        self.announce_name(name);
        Ok(Reply::Ticket(ticket).into())
    }

    fn check_quota(&self, member: &Member, quota: Quota) -> Result<(), Refusal> {
        let (_, tenant) = self.governor.tenant_of(member.seat)?;
        let (limit, what) = match quota {
            Quota::QueuePairs => (tenant.max_queue_pairs, "queue pairs"),
            Quota::RegisteredBytes => (tenant.max_memory, "bytes of registered memory"),
        };
        let present = self.siblings(member).filter(|other| other.leaving.is_none());
        let used = present
            .map(|other| other.door.inbox.usage(quota).load(Ordering::SeqCst))
            .fold(0, u64::saturating_add);
        match limit.filter(|limit| used > *limit) {
            Some(limit) => Err(Refusal(
                libc::ENOMEM,
                format!("the tenant {:?} may have {limit} {what}", tenant.name),
            )),
            None => Ok(()),
        }
    }

    fn promote(&mut self, id: EndpointId, to: EndpointId) -> Result<Outcome, Refusal> {
        let not_now = || refusal(libc::EAGAIN, "the link cannot be promoted now");
        let crossing =
            self.members[&id].seat.to(self.within_reach(id, to).ok_or_else(not_now)?.seat);
        // The request can overtake the link's first frames, which are what makes its route.
        let now = crate::now();
        self.wake(now, id);
        self.serve(now, id);
        let me = &self.members[&id];
        let gated = |route: &&Route| route.has_gate() || route.loading;
        let into =
            self.members.values().filter_map(|other| other.routes.get(&to)).filter(gated).count();
        let wants_gate = me.takes_gates
            && self.allows(me.seat, Mode::Gate, None).is_ok()
            && me
                .routes
                .values()
                .filter(gated)
                .count()
                .max(into + self.members[&to].gates_in.len())
                < MAX_GATES;
        let route = self
            .route(id, to)
            .and_then(|route| route.can_promote().then_some(route))
            .ok_or_else(not_now)?;
        if wants_gate && !route.has_dedicated() {
            route.loading = true;
            return Ok(Outcome::LoadGate(crossing, self.members[&id].lid));
        }
        if route.promote() { Ok(Reply::Done.into()) } else { Err(not_now()) }
    }

    /// Answers the request for which a gate has been loaded. Without one, the relay has to do.
    pub(crate) fn finish_promotion(
        &mut self,
        crossing: Crossing,
        gate: Option<Link>,
    ) -> Result<Outcome, Refusal> {
        let ends =
            EndpointId::new(crossing.source_id).zip(EndpointId::new(crossing.destination_id));
        let route = ends.and_then(|(from, to)| self.route(from, to));
        let route = route.ok_or_else(|| refusal(libc::ENOENT, "the peer has ended"))?;
        route.loading = false;
        match gate {
            Some(gate) => {
                let answer = done_with(&gate.sender_fds())?;
                route.set_gate(gate);
                Ok(answer)
            }
            None if route.promote() => Ok(Reply::Done.into()),
            None => Err(refusal(libc::EAGAIN, "the peer has no ring to spare")),
        }
    }
}

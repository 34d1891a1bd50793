//! Reading another host's directory, showing this one's, and the processes that they name.
//!
//! What has been read is kept until the other daemon says that those bytes have changed. Multicast groups
//! are always told, since a sender has no host to ask.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use cordage_link::EndpointId;
use cordage_link::abroad::{Found, Query};
use cordage_link::directory::BLOCK;
use cordage_link::names::{Name, Space, Ticket, port};
use cordage_policy::config::cluster::Host as Entry;
use cordage_trunk::catalog::{Layout, Listing, Reading, Span};
use cordage_trunk::message::{MAX_TENANT, Message, Owner};

use super::host::{Host, URGENT_PAUSE};
use super::session::{Session, violation};
use super::{Shared, Trunks, key_of};
use crate::fabric::{Fabric, Refusal};
use crate::gateway::Origin;
use crate::{MILLISECOND, log};

/// The most processes of one host that are known, and its most memberships of groups.
const MAX_VISITORS: usize = 8192;
const MAX_MEMBERSHIPS: usize = 1024;
/// The most offsets at which one host is told of changes. Past this, one of them counts as changed.
const MAX_WATCHED: usize = 1 << 14;
/// The most ids in one message.
const MAX_IDS: usize = 1024;
/// How long the last frames of a process that has ended wait for their receiver, and how often that is
/// looked at.
const LEAVING: u64 = 10_000 * MILLISECOND;
const LOOK_EVERY: u64 = MILLISECOND;
/// How long a refusal of a proxy stands.
const RETRY: u64 = 1000 * MILLISECOND;

/// A process on another host.
struct Visitor {
    owner: Owner,
    /// Made when it is first needed.
    proxy: Option<EndpointId>,
    refused_until: u64,
    /// When it was said to have ended.
    ended: Option<u64>,
}

#[derive(Default)]
pub(super) struct Visitors {
    /// By their ids on their own host.
    all: BTreeMap<EndpointId, Visitor>,
    /// Their groups in this host's table of names, by the names' numbers.
    groups: BTreeMap<u32, Vec<Ticket>>,
}

/// A look-up that an endpoint is waiting for.
pub(super) struct Asked {
    asker: EndpointId,
    query: Query,
    deadline: u64,
}

pub(super) fn owner_of(fabric: &Fabric, id: EndpointId) -> Option<Owner> {
    // The LIDs of virtual hosts and further devices mean nothing elsewhere.
    let member = fabric.members.get(&id).filter(|member| member.lid == fabric.directory.lid())?;
    let tenant = fabric.governor.tenant_of(member.seat).ok()?.1.name.clone();
    Some(Owner { tenant, user: member.uid, process: member.pid })
}

fn holder(found: &Found) -> io::Result<EndpointId> {
    EndpointId::new(found.value).ok_or_else(|| violation("a name that nobody holds"))
}

/// Who holds what other hosts may look for. Bindings that do not listen, XRC domains, and all that belongs
/// to virtual hosts and to other devices stay on this host.
fn listings(fabric: &Fabric, query: Query) -> Vec<Listing> {
    let is_shown = |name: &Name| match name.space {
        Space::Port => name.flags & port::LISTENING != 0,
        space => matches!(space, Space::Dial | Space::Region | Space::Socket | Space::Group),
    };
    let listing = |id, found| Some(Listing { found, owner: owner_of(fabric, id)? });
    match query {
        Query::Block { block, .. } => {
            let holder = fabric.directory.owner(block * BLOCK);
            holder.and_then(|id| listing(id, Found::of(id.get()))).into_iter().collect()
        }
        Query::Names { space, number, .. } => (fabric.directory.names.find(space, number))
            .filter(|held| is_shown(&held.name))
            .filter_map(|held| listing(held.holder, Found::of_name(held.holder, &held.name)))
            .collect(),
        Query::Host(_) | Query::Named(_) => Vec::new(),
    }
}

impl Trunks {
    /// Shows what this host's directory now says to a query. Those who have to know are told at once, so
    /// that it is on its way before the process can tell anybody of a name.
    pub(super) fn show(&mut self, fabric: &Fabric, query: Query) {
        let listings = listings(fabric, query);
        if let Query::Names { space: Space::Group, number, .. } = query {
            self.tell_sessions(|session| {
                session.tell_group(number, &listings);
                true
            });
        } else if let Some(offset) = self.shared.catalog.set(query.subject_there(), &listings) {
            self.tell_sessions(|session| session.note_written(offset));
        }
    }

    pub(super) fn show_name(&mut self, fabric: &Fabric, &Name { space, number, .. }: &Name) {
        self.show(fabric, Query::Names { lid: self.shared.own.lid, space, number });
    }

    /// The same for all that an endpoint holds, or has held until its end.
    pub(super) fn show_holdings(&mut self, fabric: &Fabric, id: EndpointId) {
        for query in self.shared.catalog.blocks_of(self.shared.own.lid, id) {
            self.show(fabric, query);
        }
        let names = fabric.members.get(&id).into_iter().flat_map(|member| member.names.values());
        names.for_each(|name| self.show_name(fabric, name));
    }

    fn tell_sessions(&mut self, tell: impl Fn(&mut Session) -> bool) {
        self.tell_hosts(|host, _| {
            host.session.as_mut().is_some_and(&tell).then(|| host.send_off()).is_some()
        });
    }
}

impl Visitors {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// A visitor's proxy, unless this host's policy refuses it one.
    pub(super) fn proxy(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        (gateway, host): (usize, &Entry),
        id: EndpointId,
    ) -> io::Result<Option<EndpointId>> {
        let visitor = self
            .all
            .get_mut(&id)
            .ok_or_else(|| violation("an endpoint that it had not introduced"))?;
        if visitor.proxy.is_none() && now >= visitor.refused_until {
            let (tenant, lid) = (&visitor.owner.tenant, host.lid.unwrap_or_default());
            let origin = Origin { gateway, key: key_of(lid, id), tenant, host: &host.name, lid };
            match fabric.open_proxy(now, origin) {
                Ok(proxy) => {
                    fabric.set_process(proxy, visitor.owner.user, visitor.owner.process);
                    visitor.proxy = Some(proxy);
                }
                Err(Refusal(_, why)) => {
                    if std::mem::replace(&mut visitor.refused_until, now + RETRY) == 0 {
                        log!(
                            "refused a process of the tenant {tenant:?} on host {}: {why}",
                            host.name
                        );
                    }
                }
            }
        }
        Ok(visitor.proxy)
    }
}

impl Session {
    /// Says what a new session's other end has missed.
    pub(super) fn begin(
        &mut self,
        now: u64,
        fabric: &Fabric,
        visitors: &Visitors,
        asked: &[Asked],
    ) {
        self.ping(now);
        let known: Vec<_> = visitors.all.keys().copied().collect();
        known.chunks(MAX_IDS).for_each(|ids| self.trunk.say(&Message::Recall(ids.into())));
        asked.iter().for_each(|asked| self.read(asked.query));
        let names = fabric.members.values().flat_map(|member| member.names.values());
        let groups: BTreeSet<_> =
            names.filter(|it| it.space == Space::Group).map(|it| it.number).collect();
        for number in groups {
            let query = Query::Names { lid: fabric.directory.lid(), space: Space::Group, number };
            self.tell_group(number, &listings(fabric, query));
        }
    }

    pub(super) fn introduce(&mut self, id: EndpointId, owner: &Owner) {
        if self.introduced.insert(id) {
            self.trunk.say(&Message::Introduce(id, owner.clone()));
        }
    }

    /// Tells of an endpoint's new tenant, and returns whether there was a need to.
    pub(super) fn reintroduce(&mut self, shared: &Shared, id: EndpointId) -> bool {
        let owner = shared.owners.get(&id).filter(|_| self.introduced.remove(&id));
        owner.map(|owner| self.introduce(id, owner)).is_some()
    }

    pub(super) fn recall(&mut self, fabric: &Fabric, id: EndpointId) {
        match owner_of(fabric, id) {
            Some(owner) => self.introduce(id, &owner),
            None => self.trunk.say(&Message::Ended(id)),
        }
    }

    fn read(&mut self, query: Query) {
        self.trunk.say(&Message::Read(self.layout.first_read(query.subject_there())));
    }

    pub(super) fn serve_read(&mut self, shared: &Shared, span: Span) -> io::Result<()> {
        let bytes = shared.catalog.read(span);
        let bytes = bytes.ok_or_else(|| violation("a READ beyond the directory"))?;
        if self.watched.len() == MAX_WATCHED
            && let Some(&offset) = self.watched.first()
        {
            self.note_written(offset);
        }
        self.watched.insert(span.offset);
        self.trunk.say(&Message::Data(span.offset, bytes));
        self.check_unsent()
    }

    /// Returns whether the other host had to be told.
    fn note_written(&mut self, offset: u32) -> bool {
        self.watched.remove(&offset).then(|| self.trunk.say(&Message::Written(offset))).is_some()
    }

    fn tell_group(&mut self, number: u32, members: &[Listing]) {
        let members = &members[..members.len().min(MAX_MEMBERSHIPS)];
        for Listing { found, owner } in members {
            EndpointId::new(found.value).into_iter().for_each(|id| self.introduce(id, owner));
        }
        self.trunk.say(&Message::Group(number, members.iter().map(|it| it.found).collect()));
    }
}

impl Host {
    /// Starts a read, unless the host is known to be out of reach.
    pub(super) fn ask(&mut self, now: u64, timeout: u64, asker: EndpointId, query: Query) -> bool {
        self.hurry(now + if self.is_hopeless() { URGENT_PAUSE } else { 0 });
        if self.is_hopeless() {
            return false;
        }
        self.session.iter_mut().for_each(|session| session.read(query));
        self.asked.push(Asked { asker, query, deadline: now + timeout });
        true
    }

    /// Answers those whose time is up. Returns when the next one's is.
    pub(super) fn give_up_asking(&mut self, now: u64, fabric: &mut Fabric) -> Option<u64> {
        for asked in self.asked.extract_if(.., |asked| now >= asked.deadline) {
            fabric.answer_look_up(asked.asker, None);
        }
        self.asked.iter().map(|asked| asked.deadline).min()
    }

    /// Answers the look-up for which these bytes of its catalog were read. The asker, and the table that
    /// all tenants read, get nothing of them but the answer.
    pub(super) fn take_data(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        shared: &Shared,
        layout: Layout,
        (offset, bytes): (u32, &[u8]),
    ) -> io::Result<()> {
        // Each has its own READ, and the bytes of an earlier one may be too old for it.
        let is_here = |it: &Asked| layout.first_read(it.query.subject_there()).offset == offset;
        let Some(place) = self.asked.iter().position(is_here) else { return Ok(()) };
        let Asked { asker, query, .. } = self.asked[place];
        let listings = match layout.interpret(query.subject_there(), bytes)? {
            Reading::Complete(listings) => listings,
            Reading::Short(span) => {
                self.session.iter_mut().for_each(|it| it.trunk.say(&Message::Read(span)));
                return Ok(());
            }
        };
        let mut found = Vec::new();
        for Listing { found: theirs, owner } in listings {
            let id = holder(&theirs)?;
            // Its daemon does not know that it has been met, and is to tell of its end.
            if let Some(session) = &mut self.session
                && !self.visitors.all.contains_key(&id)
            {
                session.trunk.say(&Message::Recall(vec![id]));
            }
            self.note_visitor(now, fabric, id, owner)?;
            found.extend(self.by_proxy(now, fabric, shared, theirs)?);
        }
        fabric.directory.abroad.remember(query, &found);
        if let (Query::Names { .. }, Some(first)) = (query, found.first()) {
            fabric.note_sought(asker, holder(first)?);
        }
        self.asked.remove(place);
        fabric.answer_look_up(asker, Some(found));
        Ok(())
    }

    /// An answer as it holds here, unless its holder is refused a proxy.
    fn by_proxy(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        shared: &Shared,
        theirs: Found,
    ) -> io::Result<Option<Found>> {
        let proxy =
            self.visitors.proxy(now, fabric, (shared.index, &self.entry), holder(&theirs)?)?;
        Ok(proxy.map(|proxy| Found { value: proxy.get(), ..theirs }))
    }

    pub(super) fn take_group(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        shared: &Shared,
        (number, theirs): (u32, Vec<Found>),
    ) -> io::Result<()> {
        let mut members = Vec::new();
        for member in theirs {
            members.extend(self.by_proxy(now, fabric, shared, member)?);
        }
        self.set_group(fabric, number, &members);
        Ok(())
    }

    /// Puts a host's members of a group where senders look. None is missing at any moment.
    fn set_group(&mut self, fabric: &Fabric, number: u32, members: &[Found]) {
        let (names, groups) = (&fabric.directory.names, &mut self.visitors.groups);
        let mut old = groups.remove(&number).unwrap_or_default();
        let standing: Vec<_> =
            names.find(Space::Group, number).filter(|it| old.contains(&it.ticket)).collect();
        let room = MAX_MEMBERSHIPS - groups.values().map(Vec::len).sum::<usize>();
        let ticket = |member: &Found| {
            let (holder, Found { flags, address, .. }) = (EndpointId::new(member.value)?, *member);
            let name = Name { space: Space::Group, number, flags, address };
            let held = standing.iter().find(|it| it.holder == holder && it.name == name);
            held.map(|it| it.ticket).or_else(|| names.insert(holder, &name))
        };
        let new: Vec<_> = members.iter().take(room).filter_map(ticket).collect();
        old.retain(|ticket| !new.contains(ticket));
        old.into_iter().for_each(|ticket| names.withdraw(ticket));
        groups.extend((!new.is_empty()).then_some((number, new)));
    }

    /// Forgets what the host has said, now that it can no longer say when that changes.
    pub(super) fn forget_names(&mut self, fabric: &Fabric) {
        fabric.directory.abroad.forget_host(self.lid);
        let tickets = std::mem::take(&mut self.visitors.groups).into_values().flatten();
        tickets.for_each(|ticket| fabric.directory.names.withdraw(ticket));
    }

    pub(super) fn note_visitor(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        id: EndpointId,
        owner: Owner,
    ) -> io::Result<()> {
        if self.visitors.all.get(&id).is_some_and(|visitor| visitor.owner != owner) {
            // Under another tenant it is another peer.
            self.end_visitor(now, fabric, id);
        }
        if self.visitors.len() >= MAX_VISITORS || owner.tenant.len() > MAX_TENANT {
            return Err(violation("too many endpoints, or too long a name"));
        }
        if self.visitors.is_empty() {
            // The trunk is now in use, and is watched more closely.
            self.due = now;
        }
        self.visitors.all.entry(id).or_insert(Visitor {
            owner,
            proxy: None,
            refused_until: 0,
            ended: None,
        });
        Ok(())
    }

    pub(super) fn note_end(&mut self, now: u64, fabric: &Fabric, id: EndpointId) {
        if let Some(visitor) = self.visitors.all.get_mut(&id) {
            visitor
                .proxy
                .into_iter()
                .for_each(|proxy| fabric.directory.abroad.forget_holder(proxy));
            (visitor.ended, self.due) = (Some(now), now);
        }
    }

    /// Closes the proxies of those that have ended, once their frames are in. Returns when to look again.
    pub(super) fn see_off_visitors(&mut self, now: u64, fabric: &mut Fabric) -> Option<u64> {
        let ended =
            self.visitors.all.iter().filter_map(|(id, it)| Some((*id, it.proxy, it.ended?)));
        let mut next = None;
        for (id, proxy, since) in ended.collect::<Vec<_>>() {
            let has_more = self.session.as_ref().is_some_and(|it| it.inflows.has_more_from(id))
                || proxy.is_some_and(|proxy| fabric.is_arriving(proxy));
            match has_more && now < since + LEAVING {
                true => {
                    next = next.into_iter().chain([now + LOOK_EVERY.max((now - since) / 4)]).min()
                }
                false => self.end_visitor(now, fabric, id),
            }
        }
        next
    }

    fn end_visitor(&mut self, now: u64, fabric: &mut Fabric, id: EndpointId) {
        if let Some(session) = &mut self.session {
            session.inflows.close(|(from, _)| from == id);
            session.outflows.close(now, |(_, to)| to == id);
        }
        let proxy = self.visitors.all.remove(&id).and_then(|visitor| visitor.proxy);
        proxy.into_iter().for_each(|proxy| fabric.close_proxy(now, proxy));
    }

    pub(super) fn end_visitors(&mut self, now: u64, fabric: &mut Fabric) {
        while let Some(&id) = self.visitors.all.keys().next() {
            self.end_visitor(now, fabric, id);
        }
    }
}

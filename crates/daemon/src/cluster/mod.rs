//! The gateway to other hosts: a trunk to each, and a proxy for each process there that is met.

mod directory;
mod greeting;
mod host;
mod inflow;
mod membership;
mod outflow;
mod session;
mod status;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::Result;
use cordage_link::EndpointId;
use cordage_link::abroad::{Found, Query};
use cordage_link::calls::Backlog;
use cordage_link::names::Name;
use cordage_link::status::Snapshot;
use cordage_policy::Seat;
use cordage_policy::config::cluster::{Cluster, Host as Entry};
use cordage_ring::Bytes;
use cordage_transport::frame::Header;
use cordage_trunk::catalog::{Catalog, Layout};
use cordage_trunk::message::{Identity, Message, Owner};
use cordage_trunk::{Carrier, Wire};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use self::greeting::Lobby;
use self::host::Host;
use self::membership::Membership;
pub(crate) use self::membership::check_reload;
use crate::fabric::Fabric;
use crate::gateway::{Gateway, Room, Way};
use crate::{MILLISECOND, log};

/// The two descriptors that are no stream's. A stream's token is its host's LID, if known, and a serial.
const LISTENER: u64 = u64::MAX;
const NEWS: u64 = u64::MAX - 1;

/// What every host's trunk needs.
struct Shared {
    /// The gateway's index.
    index: usize,
    own: Identity,
    carrier: Box<dyn Carrier>,
    poller: OwnedFd,
    last_serial: u32,
    /// How long a trunk may be silent.
    timeout: u64,
    /// The owners of the local endpoints that have sent to other hosts.
    owners: BTreeMap<EndpointId, Owner>,
    catalog: Catalog,
}

impl Shared {
    fn token(lid: u16, serial: u32) -> EventData {
        EventData::new_u64(u64::from(lid) << 32 | u64::from(serial))
    }

    fn edges() -> EventFlags {
        EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET
    }

    /// Watches a new wire, and returns its serial number.
    fn watch(&mut self, lid: u16, wire: &Wire) -> std::io::Result<u32> {
        self.last_serial = self.last_serial.wrapping_add(1);
        epoll::add(&self.poller, wire.as_fd(), Self::token(lid, self.last_serial), Self::edges())?;
        Ok(self.last_serial)
    }

    /// Has a wire's edges go to the host that it has turned out to be from.
    fn assign(&self, lid: u16, serial: u32, wire: &Wire) -> std::io::Result<()> {
        Ok(epoll::modify(&self.poller, wire.as_fd(), Self::token(lid, serial), Self::edges())?)
    }
}

pub(crate) struct Trunks {
    shared: Shared,
    /// The other hosts, by LID.
    hosts: BTreeMap<u16, Host>,
    /// Those that have something to do at the next turn.
    active: Vec<u16>,
    /// No timer is due before this.
    due: u64,
    lobby: Lobby,
    membership: Membership,
}

fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), crate::now())
}

/// A proxy's key is its host's LID and its id there.
fn key_of(lid: u16, id: EndpointId) -> u64 {
    u64::from(lid) << 32 | u64::from(id.get())
}

impl Trunks {
    /// Listens, and gets this host its LID, which may mean waiting for etcd.
    pub(crate) fn open(cluster: &Cluster) -> Result<Self> {
        let carrier = cordage_trunk::open(cluster)?;
        let membership = Membership::join(cluster)?;
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let edge = EventFlags::IN | EventFlags::ET;
        epoll::add(&poller, carrier.as_fd(), EventData::new_u64(LISTENER), edge)?;
        epoll::add(&poller, &membership, EventData::new_u64(NEWS), edge)?;
        let own =
            Identity { name: cluster.name.clone(), lid: membership.lid(), incarnation: random() };
        let (timeout, owners) = (cluster.timeout_ms * MILLISECOND, BTreeMap::new());
        let catalog = Catalog::new(Layout(own.incarnation));
        Ok(Self {
            shared: Shared {
                index: 0,
                own,
                carrier,
                poller,
                last_serial: 0,
                timeout,
                owners,
                catalog,
            },
            hosts: BTreeMap::new(),
            active: Vec::new(),
            due: 0,
            lobby: Lobby::default(),
            membership,
        })
    }

    /// Takes up its work for a fabric that nobody has joined yet, once the daemon has shed its privileges.
    pub(crate) fn start(mut self, fabric: &mut Fabric) -> Result<Box<Self>> {
        let Shared { index, own, carrier, .. } = &mut self.shared;
        *index = fabric.gateways.next_index();
        fabric.directory.set_lid(own.lid);
        fabric.directory.start_blocks_at(random() as u32);
        log!(
            "this is host {} with LID {}, and its trunks are {}",
            own.name,
            own.lid,
            carrier.name()
        );
        self.membership.follow()?;
        self.update_hosts(crate::now(), fabric);
        Ok(Box::new(self))
    }

    /// A host, which gets a turn for whatever the caller does to it.
    #[inline]
    fn stir(&mut self, lid: u16) -> Option<(&mut Host, &mut Shared)> {
        let host = self.hosts.get_mut(&lid)?;
        if !std::mem::replace(&mut host.is_active, true) {
            self.active.push(lid);
        }
        Some((host, &mut self.shared))
    }

    /// A way's host, and its two ends as their own hosts know them.
    #[inline]
    fn along(&mut self, way: &Way) -> Option<(&mut Host, &mut Shared, (EndpointId, EndpointId))> {
        let to = EndpointId::new(way.key as u32)?;
        self.stir((way.key >> 32) as u16).map(|(host, shared)| (host, shared, (way.from, to)))
    }

    /// Calls `tell` for each host, and gives a turn to those for which it returns true.
    fn tell_hosts(&mut self, mut tell: impl FnMut(&mut Host, &mut Shared) -> bool) {
        for (lid, host) in &mut self.hosts {
            if tell(host, &mut self.shared) && !std::mem::replace(&mut host.is_active, true) {
                self.active.push(*lid);
            }
        }
    }

    fn take_events(&mut self, now: u64, fabric: &mut Fabric) {
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) =
            epoll::wait(&self.shared.poller, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            let (token, flags) = (event.data.u64(), event.flags);
            let hung_up = flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
            match (token, (token >> 32) as u16) {
                (LISTENER, _) => self.accept(now),
                (NEWS, _) => self.update_hosts(now, fabric),
                (_, 0) => self.greet(now, fabric, token as u32, hung_up),
                (_, lid) => {
                    let wire = self.stir(lid).and_then(|(host, _)| host.wire(token as u32));
                    wire.into_iter().for_each(|wire| wire.stir(hung_up));
                }
            }
        }
    }

    #[cold]
    fn run_timers(&mut self, now: u64, fabric: &mut Fabric) {
        self.tell_hosts(|host, _| now >= host.due);
        self.drop_departed(now, fabric);
        let later = self.hosts.values().filter(|host| !host.is_active).map(|host| host.due);
        self.due = later.min().unwrap_or(u64::MAX);
        self.sweep_lobby(now);
    }

    fn introduce(&mut self, fabric: &Fabric, id: EndpointId) {
        if let Some(owner) = directory::owner_of(fabric, id) {
            self.shared.owners.insert(id, owner);
        }
    }
}

impl Gateway for Trunks {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.shared.poller.as_fd()
    }

    fn turn(&mut self, now: u64, fabric: &mut Fabric) -> bool {
        // What the exits have just handed over goes first.
        for lid in &self.active {
            self.hosts.get_mut(lid).into_iter().for_each(Host::send_off);
        }
        self.take_events(now, fabric);
        if now >= self.due {
            self.run_timers(now, fabric);
        }
        let mut moved = false;
        self.active.retain(|lid| {
            self.hosts.get_mut(lid).is_some_and(|host| {
                moved |= host.turn(now, fabric, &mut self.shared);
                self.due = self.due.min(host.due);
                host.is_active
            })
        });
        moved
    }

    fn deadline(&self) -> Option<u64> {
        let active = self.active.iter().filter_map(|lid| self.hosts.get(lid)?.deadline());
        active.chain(Some(self.due).filter(|due| *due != u64::MAX)).min()
    }

    fn open_way(&mut self, fabric: &Fabric, way: &Way) {
        self.introduce(fabric, way.from);
    }

    #[inline]
    fn room(&mut self, now: u64, way: &Way, _: usize) -> Room {
        self.along(way).map_or(Room::Lost, |(host, shared, ends)| host.room(now, shared, ends))
    }

    #[inline]
    fn send(&mut self, now: u64, way: &Way, header: Option<&Header>, bytes: Bytes<'_>) {
        if let Some((host, _, ends)) = self.along(way) {
            host.send(now, ends, header, bytes);
        }
    }

    fn takes_run(&mut self, way: &Way) -> bool {
        self.along(way).is_some_and(|(host, _, ends)| {
            host.session.as_mut().is_some_and(|session| session.takes_run(ends))
        })
    }

    fn send_run(&mut self, now: u64, way: &Way, frames: &[(Header, Bytes<'_>)]) {
        if let Some((host, _, ends)) = self.along(way) {
            host.send_run(now, ends, frames);
        }
    }

    fn backlog(&mut self, now: u64, way: &Way) -> Backlog {
        let session = self
            .along(way)
            .and_then(|(host, shared, ends)| Some((host.session.as_mut()?, shared, ends)));
        session
            .map(|(session, shared, ends)| session.backlog(now, shared, ends))
            .unwrap_or_default()
    }

    fn look_up(&mut self, now: u64, fabric: &mut Fabric, asker: EndpointId, query: Query) -> bool {
        if query.lid().is_none() {
            let fits = |entry: &&Entry| match query {
                // Daemons may share a machine, and then its address names neither.
                Query::Host(ip) => {
                    [*entry, &self.membership.own].map(|it| it.ips().any(|it| it == ip))
                        == [true, false]
                }
                _ => Query::named(&entry.name) == query,
            };
            let mut entries =
                self.hosts.values().map(|host| &host.entry).chain([&self.membership.own]);
            let Some(lid) = entries.find(fits).and_then(|entry| entry.lid) else { return false };
            let found = Found::of_host(lid, query);
            fabric.directory.abroad.remember(query, &[found]);
            fabric.answer_look_up(asker, Some(vec![found]));
            return true;
        }
        let host = query.lid().and_then(|lid| self.stir(lid));
        host.is_some_and(|(host, shared)| host.ask(now, shared.timeout, asker, query))
    }

    fn name_changed(&mut self, fabric: &Fabric, name: &Name) {
        self.show_name(fabric, name);
    }

    fn block_claimed(&mut self, fabric: &Fabric, block: u32) {
        self.show(fabric, Query::Block { lid: self.shared.own.lid, block });
    }

    fn endpoint_ended(&mut self, now: u64, fabric: &mut Fabric, id: EndpointId) {
        self.show_holdings(fabric, id);
        self.shared.owners.remove(&id);
        self.tell_hosts(|host, _| {
            host.session.as_mut().is_some_and(|it| it.endpoint_ended(now, id))
        });
    }

    fn review(&mut self, now: u64, fabric: &mut Fabric, moved: &[Seat]) {
        for id in
            moved.iter().filter_map(|seat| EndpointId::new(seat.id)).filter(|id| !id.is_proxy())
        {
            self.introduce(fabric, id);
            self.tell_hosts(|host, shared| {
                host.session.as_mut().is_some_and(|it| it.reintroduce(shared, id))
            });
            self.show_holdings(fabric, id);
        }
        if let Some(cluster) = &fabric.governor.config().cluster {
            self.shared.timeout = cluster.timeout_ms * MILLISECOND;
            self.hosts.values_mut().for_each(|host| host.due = now);
            self.due = now;
            if let Err(error) = self.shared.carrier.reload(cluster) {
                log!("the trunks keep the certificates that they have: {error:#}");
            }
        }
        self.update_hosts(now, fabric);
    }

    fn describe(&self, _: u64, snapshot: &mut Snapshot) {
        snapshot.sections.extend(self.sections());
    }
}

impl Drop for Trunks {
    fn drop(&mut self) {
        for session in self.hosts.values_mut().filter_map(|host| host.session.as_mut()) {
            session.trunk.say(&Message::Bye);
            let _ = session.trunk.flush();
        }
    }
}

//! Destinations that the daemon itself serves: processes on other hosts, and devices on a wire.
//!
//! Each is a proxy: an id and a seat in a tenant, without a process. An endpoint takes it for a peer
//! that is reached through the relay. Its frames leave by an [exit](exit) and arrive by an
//! [entry](entry), and policy judges them at both. A [`Gateway`] does the carrying.

mod entry;
mod exit;
mod introduce;
mod shares;
mod vigil;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;

use cordage_link::EndpointId;
use cordage_link::abroad::{Found, PROXIES, Query};
use cordage_link::calls::{Backlog, Reply};
use cordage_link::ethernet::Path;
use cordage_link::names::Name;
use cordage_link::status::Snapshot;
use cordage_policy::{Crossing, Identity, Passage, Seat};
use cordage_ring::Bytes;
use cordage_transport::frame::Header;

pub(crate) use self::entry::Arrived;
use self::{entry::Entries, exit::Exits, vigil::Vigil};
use crate::fabric::{Fabric, Refusal};

/// Proxies leave a quarter of the seats to this host's own processes.
const MAX_PROXIES: usize = PROXIES * 3 / 4;

/// The way from a local endpoint to a proxy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Way {
    pub(crate) from: EndpointId,
    pub(crate) to: EndpointId,
    /// The proxy's [`Origin::key`].
    pub(crate) key: u64,
}

/// Whether a gateway can take a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Free,
    /// The frame stays in the outbox, where it stops its sender's timers. It is offered again at each turn.
    Full,
    /// The frame is dropped.
    Lost,
}

/// What carries frames to and from proxies. No call may wait.
pub(crate) trait Gateway {
    /// Readable when it has something to do.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Sends what it has gathered, receives, and runs its timers. Returns whether any frame moved, or
    /// room was made for one.
    fn turn(&mut self, now: u64, fabric: &mut Fabric) -> bool;

    /// When it needs a turn at the latest.
    fn deadline(&self) -> Option<u64>;

    /// Learns of a new way, before its first frame.
    fn open_way(&mut self, _fabric: &Fabric, _way: &Way) {}

    /// Whether it can take a frame with `len` bytes of payload now.
    fn room(&mut self, now: u64, way: &Way, len: usize) -> Room;

    /// Takes a frame for which it has room, or without a header a management datagram.
    fn send(&mut self, now: u64, way: &Way, header: Option<&Header>, bytes: Bytes<'_>);

    /// Whether it can take a [run](Gateway::send_run) now.
    fn takes_run(&mut self, _way: &Way) -> bool {
        false
    }

    /// Takes several frames of bulk, which it may send from where they are with one call.
    fn send_run(&mut self, now: u64, way: &Way, frames: &[(Header, Bytes<'_>)]) {
        frames.iter().for_each(|(header, bytes)| self.send(now, way, Some(header), *bytes));
    }

    /// What it has on its way in either direction. A requester asks when its timeout has run out.
    fn backlog(&mut self, _now: u64, _way: &Way) -> Backlog {
        Backlog::default()
    }

    /// Whether the query is one for it. If so it will [answer](Fabric::answer_look_up), now or soon.
    fn look_up(&mut self, _now: u64, _: &mut Fabric, _asker: EndpointId, _: Query) -> bool {
        false
    }

    /// Opens a path for an endpoint, if it is the gateway of that endpoint's device.
    fn open_path(
        &mut self,
        _now: u64,
        _: &mut Fabric,
        _: EndpointId,
        _: Path,
    ) -> Option<Result<Reply, Refusal>> {
        None
    }

    /// A name has been put in this host's table, or taken out.
    fn name_changed(&mut self, _fabric: &Fabric, _name: &Name) {}

    /// A local endpoint has been given a block of queue pair numbers.
    fn block_claimed(&mut self, _fabric: &Fabric, _block: u32) {}

    /// A local endpoint has ended, and all its frames have been sent.
    fn endpoint_ended(&mut self, _now: u64, _fabric: &mut Fabric, _id: EndpointId) {}

    /// A config has been put in force, by which these endpoints have another tenant.
    fn review(&mut self, _now: u64, _fabric: &mut Fabric, _moved: &[Seat]) {}

    /// Adds itself to a snapshot.
    fn describe(&self, _now: u64, _snapshot: &mut Snapshot) {}
}

/// Whom a proxy stands for.
pub(crate) struct Origin<'a> {
    /// The gateway's index, and whatever it knows the proxy by.
    pub(crate) gateway: usize,
    pub(crate) key: u64,
    pub(crate) tenant: &'a str,
    /// The name that `reach` knows its host by.
    pub(crate) host: &'a str,
    /// The source that its frames name.
    pub(crate) lid: u16,
}

struct Proxy {
    gateway: usize,
    key: u64,
    seat: Seat,
    host: Box<str>,
    /// The user and the process that it stands for, if it is a process.
    process: Option<(u32, u32)>,
}

/// What policy needs to know of one direction between an endpoint and a proxy.
#[derive(Clone, Copy)]
struct Terms {
    crossing: Crossing,
    passage: Passage,
}

#[derive(Default)]
pub(crate) struct Gateways {
    /// Empty while they are being called.
    served: Vec<Box<dyn Gateway>>,
    proxies: BTreeMap<EndpointId, Proxy>,
    last_proxy: u32,
    exits: Exits,
    entries: Entries,
    vigil: Vigil,
    /// The proxies that hold the names which were last looked up, the latest first.
    sought: VecDeque<EndpointId>,
    /// The replies that endpoints are waiting for.
    pub(crate) answers: Vec<(EndpointId, Reply)>,
}

impl Gateways {
    /// The index that the next gateway gets.
    pub(crate) fn next_index(&self) -> usize {
        self.served.len()
    }

    pub(crate) fn add(&mut self, gateway: Box<dyn Gateway>) {
        self.served.push(gateway);
    }

    /// Whether an endpoint may have frames for a proxy in its outbox.
    pub(crate) fn has_frames_of(&self, id: EndpointId) -> bool {
        self.exits.has_frames_of(id)
    }

    pub(crate) fn describe(&self, now: u64, snapshot: &mut Snapshot) {
        self.served.iter().for_each(|gateway| gateway.describe(now, snapshot));
    }
}

impl Fabric {
    /// Makes a proxy. Its id is never used again.
    pub(crate) fn open_proxy(
        &mut self,
        now: u64,
        origin: Origin<'_>,
    ) -> Result<EndpointId, Refusal> {
        let gateways = &mut self.gateways;
        if gateways.proxies.len() >= MAX_PROXIES {
            let why =
                format!("this host has met {MAX_PROXIES} peers on others, which is the limit");
            return Err(Refusal(libc::ENOMEM, why));
        }
        let id = loop {
            gateways.last_proxy = gateways.last_proxy.wrapping_add(1);
            let id = EndpointId::proxy(gateways.last_proxy);
            if self.directory.abroad.open(id, origin.lid) {
                break id;
            }
        };
        let identity = Identity::Remote(origin.tenant.into());
        let seat = self.governor.admit(now, &identity, id.get(), origin.lid);
        let seat = seat.inspect_err(|_| self.directory.abroad.close(id))?;
        let Origin { gateway, key, host, .. } = origin;
        gateways.proxies.insert(id, Proxy { gateway, key, seat, host: host.into(), process: None });
        self.has_newcomer = true;
        Ok(id)
    }

    pub(crate) fn set_process(&mut self, id: EndpointId, user: u32, process: u32) {
        self.gateways.proxies.entry(id).and_modify(|proxy| proxy.process = Some((user, process)));
    }

    /// Ends a proxy. To those who have met it, that is the end of a process.
    pub(crate) fn close_proxy(&mut self, now: u64, id: EndpointId) {
        let Some(proxy) = self.gateways.proxies.remove(&id) else { return };
        self.directory.abroad.close(id);
        self.governor.release(now, proxy.seat);
        self.gateways.exits.close(|_, to| to == id);
        self.gateways.entries.close(|from, _| from == id);
        self.members.values_mut().for_each(|member| member.forget(id));
    }

    /// The terms from one to the other of an endpoint and a proxy.
    fn terms(&self, from: EndpointId, to: EndpointId) -> Option<Terms> {
        let (local, remote) = if from.is_proxy() { (to, from) } else { (from, to) };
        let (seat, proxy) = (self.members.get(&local)?.seat, self.gateways.proxies.get(&remote)?);
        let (leaving, arriving) = self.governor.passages(seat, proxy.seat, &proxy.host).ok()?;
        Some(match from.is_proxy() {
            true => Terms { crossing: proxy.seat.to(seat), passage: arriving },
            false => Terms { crossing: seat.to(proxy.seat), passage: leaving },
        })
    }

    fn each_gateway(&mut self, mut call: impl FnMut(&mut dyn Gateway, &mut Self)) {
        let mut served = std::mem::take(&mut self.gateways.served);
        served.iter_mut().for_each(|gateway| call(&mut **gateway, self));
        self.gateways.served = served;
    }

    /// Gives the exits and the gateways a turn. Returns whether anything moved.
    #[inline]
    pub(crate) fn turn_gateways(&mut self, now: u64) -> bool {
        if self.gateways.served.is_empty() {
            return false;
        }
        let mut moved = self.visit_exits(now);
        self.each_gateway(|gateway, fabric| moved |= gateway.turn(now, fabric));
        self.tend_entries(now) | moved
    }

    /// When the gateways need a turn at the latest.
    pub(crate) fn gateways_due(&self, now: u64) -> Option<u64> {
        let Gateways { served, exits, entries, .. } = &self.gateways;
        let own = [exits.deadline(now), entries.deadline()].into_iter().flatten();
        served.iter().filter_map(|gateway| gateway.deadline()).chain(own).min()
    }

    /// Starts a look-up. Its reply will be among the [answers](Gateways::answers).
    pub(crate) fn look_up(&mut self, now: u64, asker: EndpointId, query: Query) {
        let mut taken = false;
        self.each_gateway(|gateway, fabric| {
            taken = taken || gateway.look_up(now, fabric, asker, query);
        });
        if !taken {
            self.answer_look_up(asker, None);
        }
    }

    pub(crate) fn open_path(
        &mut self,
        now: u64,
        id: EndpointId,
        path: Path,
    ) -> Result<Reply, Refusal> {
        let mut answer = None;
        self.each_gateway(|gateway, fabric| {
            answer = answer.take().or_else(|| gateway.open_path(now, fabric, id, path));
        });
        answer
            .unwrap_or_else(|| Err(Refusal(libc::ENODEV, "the process has no RoCE device".into())))
    }

    /// `None` says that the host is unknown or out of reach.
    pub(crate) fn answer_look_up(&mut self, asker: EndpointId, found: Option<Vec<Found>>) {
        self.gateways.answers.push((asker, found.map_or(Reply::Gone, Reply::Found)));
    }

    /// What this host holds of the frames from a proxy to an endpoint, and of those the other way.
    pub(crate) fn backlog_here(&mut self, proxy: EndpointId, id: EndpointId) -> Backlog {
        let seats = [
            self.members.get(&id).map(|member| member.seat),
            self.gateways.proxies.get(&proxy).map(|proxy| proxy.seat),
        ];
        let counters =
            seats.into_iter().flatten().map(|it| &self.authority.counters[it.slot as usize]);
        let (leaving, paced) = self.gateways.exits.progress(id, proxy);
        Backlog {
            ways: [self.gateways.entries.progress(proxy, id), leaving],
            throttled: counters
                .map(|it| it.throttled.load(Ordering::Relaxed))
                .fold(paced, u64::wrapping_add),
        }
    }

    /// What is on its way between an endpoint and a proxy, anywhere.
    pub(crate) fn backlog_abroad(&mut self, now: u64, from: EndpointId, to: EndpointId) -> Backlog {
        let Some(&Proxy { gateway, key, .. }) = self.gateways.proxies.get(&to) else {
            return Backlog::default();
        };
        let here = self.backlog_here(to, from);
        let mut backlog = self.gateways.served[gateway].backlog(now, &Way { from, to, key });
        backlog.throttled = backlog.throttled.wrapping_add(here.throttled);
        if !backlog.ways[0].holding {
            backlog.ways[0] = here.ways[1];
        }
        backlog
    }

    pub(crate) fn announce_name(&mut self, name: &Name) {
        self.each_gateway(|gateway, fabric| gateway.name_changed(fabric, name));
    }

    pub(crate) fn announce_block(&mut self, block: u32) {
        self.each_gateway(|gateway, fabric| gateway.block_claimed(fabric, block));
    }

    /// Has an endpoint's exits looked at once more, now that it has left.
    pub(crate) fn flush_exits(&mut self, id: EndpointId) {
        self.gateways.exits.stir(id);
    }

    /// Forgets an endpoint that has ended.
    pub(crate) fn announce_end(&mut self, now: u64, id: EndpointId) {
        self.gateways.exits.close(|from, _| from == id);
        self.gateways.entries.close(|_, to| to == id);
        self.each_gateway(|gateway, fabric| gateway.endpoint_ended(now, fabric, id));
    }

    /// Brings the gateways into line with a new config.
    pub(crate) fn review_gateways(&mut self, now: u64, moved: &[Seat]) {
        self.review_exits();
        self.review_entries();
        self.withdraw_introductions();
        self.each_gateway(|gateway, fabric| gateway.review(now, fabric, moved));
    }
}

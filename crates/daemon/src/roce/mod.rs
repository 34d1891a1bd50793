//! The port of `cordage_roce0`: a gateway whose proxies are peers on a RoCEv2 network.
//!
//! Queue pairs and connection managers stay in their own processes. The port cuts their frames into
//! packets, joins packets into frames, finds whose they are, and keeps the pace.

mod figures;
mod paths;
mod receive;
mod send;
mod socket;
mod switchboard;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use cordage_link::EndpointId;
use cordage_link::calls::{Backlog, Progress, Reply};
use cordage_link::ethernet::{self, Ethernet, Path};
use cordage_link::status::Snapshot;
use cordage_policy::Seat;
use cordage_policy::config::Roce;
use cordage_ring::Bytes;
use cordage_roce::{Pacer, Train, UDP_PORT};
use cordage_transport::frame::Header;
use rustix::event::epoll::{self, EventData, EventFlags};

use self::figures::Figures;
use self::paths::{Key, Paths};
use self::receive::Intake;
use self::socket::Socket;
use self::switchboard::Switchboard;
use crate::connection::Caller;
use crate::fabric::{Fabric, Refusal};
use crate::gateway::{Gateway, Room, Way};
use crate::log;

/// Unless the config says otherwise, a window is this part of a socket's buffer, on the guess that the
/// peer's is the same. The kernel counts twice what a small packet holds.
const BUFFER_PER_WINDOW: usize = 3;
const MAX_WINDOW: usize = 1 << 20;

pub(crate) struct Port {
    name: String,
    /// One for each GID that there has been. Its place here is its data in the poller.
    sockets: Vec<Socket>,
    poller: OwnedFd,
    paths: Paths,
    switchboard: Switchboard,
    pacer: Pacer,
    figures: Figures,

    /// The packets that are being gathered, their path, and whether their message goes on.
    train: Train,
    boarding: Option<Key>,
    expects_more: bool,
    /// An acknowledgement that is to board behind the requests of this turn. In front of one it would need
    /// a train of its own, since only a train's last packet may be shorter.
    trailing: Option<(Key, Header)>,
    /// Absent while it is in use.
    intake: Option<Box<Intake>>,
    /// Nothing arrived in the last turn.
    was_quiet: bool,
    /// The paths with trains that are unsent, and those with frames that are waiting.
    stuck: BTreeSet<Key>,
    held: BTreeSet<Key>,
    /// When a turn is needed: as asked for since the last one ended, and as of then.
    asked: Option<u64>,
    deadline: Option<u64>,
}

impl Port {
    /// Opens the sockets, and shows the device to the fabric.
    pub(crate) fn open(fabric: &mut Fabric, config: &Roce) -> Result<Self> {
        let interface = socket::find_interface(&config.interface)?;
        let mut paths = Paths::default();
        (paths.gateway, paths.interface) = (fabric.gateways.next_index(), interface.index);
        let mut port = Self {
            name: config.interface.clone(),
            sockets: Vec::new(),
            poller: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            paths,
            switchboard: Switchboard::new(interface.guid),
            pacer: Pacer::default(),
            figures: Figures::default(),
            train: Train::default(),
            boarding: None,
            expects_more: false,
            trailing: None,
            intake: None,
            was_quiet: true,
            stuck: BTreeSet::new(),
            held: BTreeSet::new(),
            asked: None,
            deadline: None,
        };
        port.pacer.set_limit(config.rate);
        port.configure(fabric, config, interface)?;
        Ok(port)
    }

    fn configure(&mut self, fabric: &mut Fabric, config: &Roce, mut now: Ethernet) -> Result<()> {
        for &address in &now.addresses {
            if self.sockets.iter().all(|socket| socket.address.ip() != address) {
                let socket = Socket::listen(address, now.index).with_context(|| {
                    format!("cannot take UDP port {UDP_PORT} of {address} for [roce]")
                })?;
                let data = EventData::new_u64(self.sockets.len() as u64);
                epoll::add(&self.poller, &socket, data, EventFlags::IN)?;
                self.sockets.push(socket);
            }
        }
        let buffer = self.sockets.iter().map(Socket::room).min().unwrap_or(0);
        let by_buffer = (buffer / BUFFER_PER_WINDOW).min(MAX_WINDOW) as u64;
        now.window = config.window.unwrap_or(by_buffer) as u32;
        fabric.ethernet = Some(now);
        Ok(())
    }

    fn wake_by(&mut self, time: u64) {
        self.asked = Some(self.asked.map_or(time, |asked| asked.min(time)));
    }
}

impl Fabric {
    /// The device, if there is one for a caller's tenant.
    pub(crate) fn ethernet_for_caller(&self, caller: &Caller) -> Option<&Ethernet> {
        self.ethernet_for(&self.governor.tenant_name(&caller.identity)?)
    }

    fn ethernet_for(&self, tenant: &str) -> Option<&Ethernet> {
        let config = self.governor.config().roce.as_ref();
        self.ethernet.as_ref().filter(|_| config.is_some_and(|config| config.admits(tenant)))
    }

    /// The same, for an endpoint that has opened it.
    fn ethernet_of(&self, id: EndpointId) -> Option<&Ethernet> {
        let member = self.members.get(&id).filter(|member| member.lid == ethernet::LID)?;
        self.ethernet_for(&self.governor.tenant_of(member.seat).ok()?.1.name)
    }
}

impl Gateway for Port {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn turn(&mut self, now: u64, fabric: &mut Fabric) -> bool {
        self.board_trailing(now);
        // The rest of a long message is in the outbox, and would fill the train.
        match std::mem::take(&mut self.expects_more) {
            true => self.wake_by(now),
            false => self.depart(now),
        }
        let mut moved = self.send_unsent(now);
        moved |= self.receive(now, fabric);
        self.look_for_listeners(now, fabric);
        moved |= self.deliver_waiting(now, fabric);
        self.deadline = self.asked.take();
        moved
    }

    fn deadline(&self) -> Option<u64> {
        self.deadline
    }

    fn room(&mut self, now: u64, way: &Way, _: usize) -> Room {
        self.room_for(now, way)
    }

    fn send(&mut self, now: u64, way: &Way, header: Option<&Header>, bytes: Bytes<'_>) {
        let Some((key, peer)) = self.paths.of(way) else { return };
        let remote = peer.path.remote;
        match header {
            Some(header) => self.send_frame(now, key, header, bytes),
            None => {
                self.board_trailing(now);
                self.send_management(now, key, remote, bytes);
            }
        }
    }

    fn backlog(&mut self, _: u64, way: &Way) -> Backlog {
        let mut backlog = Backlog::default();
        if let Some((_, peer)) = self.paths.of(way) {
            let holding = !peer.waiting.is_empty();
            backlog.ways[1] = Progress { holding, delivered: peer.queued, read: peer.taken };
        }
        backlog
    }

    fn open_path(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        id: EndpointId,
        path: Path,
    ) -> Option<Result<Reply, Refusal>> {
        let sound = fabric.ethernet_of(id)?.addresses.contains(&path.local)
            && path.local.is_ipv4() == path.remote.to_canonical().is_ipv4()
            && !(path.remote.is_multicast() || path.remote.is_unspecified() || path.hops == 0)
            && path.class & socket::CONGESTED == 0;
        Some(match sound {
            true => self.paths.ask(now, fabric, id, path).map(|(lid, id)| Reply::Path(lid, id)),
            false => {
                let Path { local, remote, .. } = path;
                Err(Refusal(
                    libc::EINVAL,
                    format!("the device has no path from {local} to {remote}"),
                ))
            }
        })
    }

    fn endpoint_ended(&mut self, now: u64, fabric: &mut Fabric, id: EndpointId) {
        self.board_trailing(now);
        self.depart(now);
        self.hang_up(id);
        self.paths.close(now, fabric, |key, _| key.0 == id);
    }

    fn review(&mut self, now: u64, fabric: &mut Fabric, moved: &[Seat]) {
        let Some(config) = fabric.governor.config().roce.clone() else { return };
        // It holds even if the interface has no address just now.
        self.pacer.set_limit(config.rate);
        let found = socket::find_interface(&self.name);
        if let Err(error) = found.and_then(|found| self.configure(fabric, &config, found)) {
            log!("the RoCE device keeps its addresses: {error:#}");
        }
        let has_lost = |id: &EndpointId| {
            fabric.ethernet_of(*id).is_none() || moved.iter().any(|seat| seat.id == id.get())
        };
        let losers: BTreeSet<_> = self.paths.all.keys().map(|key| key.0).filter(has_lost).collect();
        losers.into_iter().for_each(|id| self.endpoint_ended(now, fabric, id));
    }

    fn describe(&self, _: u64, snapshot: &mut Snapshot) {
        snapshot.sections.push(self.figures.section(&self.name));
    }
}

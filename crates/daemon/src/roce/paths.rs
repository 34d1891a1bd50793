//! Each endpoint's paths to its peers, and their proxies.

use std::collections::{BTreeMap, VecDeque};

use cordage_link::EndpointId;
use cordage_link::ethernet::Path;
use cordage_roce::Pacer;
use cordage_transport::frame::Header;

use super::socket::Socket;
use crate::fabric::{Fabric, Refusal};
use crate::gateway::Origin;

/// The paths that one tenant's endpoints may ask for.
const MAX_TENANT_PATHS: usize = 1024;
/// The paths that only peers have used, of which the one that has rested longest makes way.
const MAX_UNASKED: usize = 256;
/// The LIDs of an endpoint's paths, which are given out in turn.
const LIDS: std::ops::Range<u16> = 0x7000..0x8000;
/// The host that `reach` sees at the other end of every path. No host of a cluster can have the name.
const HOST: &str = "(roce)";

/// An endpoint, and the LID by which it knows a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(pub(super) EndpointId, pub(super) u16);

pub(super) struct Peer {
    pub(super) path: Path,
    pub(super) proxy: EndpointId,
    pub(super) socket: Socket,
    pub(super) pacer: Pacer,
    /// Trains that the socket has had no room for, each with the length of its packets.
    pub(super) unsent: VecDeque<(Box<[u8]>, usize)>,
    /// Frames that the endpoint has had no room or no rate for, and their bytes ever queued and taken.
    pub(super) waiting: VecDeque<(Option<Header>, Box<[u8]>)>,
    pub(super) queued: u64,
    pub(super) taken: u64,
    /// When the peer was last told of congestion.
    pub(super) notified: u64,
    /// When it was last heard from, unless the endpoint has asked for the path.
    unasked: Option<u64>,
}

#[derive(Default)]
pub(super) struct Paths {
    pub(super) gateway: usize,
    pub(super) interface: u32,
    pub(super) all: BTreeMap<Key, Peer>,
    lids: BTreeMap<(EndpointId, Path), u16>,
    last_lid: u16,
}

impl Paths {
    /// A path that an endpoint asks for.
    pub(super) fn ask(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        id: EndpointId,
        path: Path,
    ) -> Result<(u16, EndpointId), Refusal> {
        let known = self.lids.get(&(id, path)).map(|lid| Key(id, *lid));
        let tenant = |id| fabric.members.get(&id).and_then(|member| fabric.tenant(member));
        let counts = |(key, peer): &(&Key, &Peer)| {
            peer.unasked.is_none() && Some(**key) != known && tenant(key.0) == tenant(id)
        };
        if self.all.iter().filter(counts).count() >= MAX_TENANT_PATHS {
            let why = format!("a tenant's processes may have {MAX_TENANT_PATHS} RoCE peers in all");
            return Err(Refusal(libc::ENOMEM, why));
        }
        let key = known.map_or_else(|| self.open(now, fabric, id, path), Ok)?;
        let peer = self.all.get_mut(&key).expect("the two maps have the same paths");
        peer.unasked = None;
        Ok((key.1, peer.proxy))
    }

    /// The path by which a datagram or a request for a connection arrives.
    pub(super) fn hear(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        id: EndpointId,
        path: Path,
    ) -> Option<Key> {
        if let Some(key) = self.lids.get(&(id, path)).map(|lid| Key(id, *lid)) {
            self.all.get_mut(&key)?.unasked.iter_mut().for_each(|heard| *heard = now);
            return Some(key);
        }
        let unasked = || self.all.iter().filter_map(|(key, peer)| Some((peer.unasked?, *key)));
        if let Some((_, oldest)) = unasked().min().filter(|_| unasked().count() >= MAX_UNASKED) {
            self.close(now, fabric, |key, _| key == oldest);
        }
        self.open(now, fabric, id, path).ok()
    }

    fn open(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        id: EndpointId,
        path: Path,
    ) -> Result<Key, Refusal> {
        const _: () = assert!(MAX_TENANT_PATHS + MAX_UNASKED < (LIDS.end - LIDS.start) as usize);
        let ended = || Refusal(libc::EIO, "the endpoint has lost the device".into());
        let seat = fabric.ethernet_of(id).and(fabric.members.get(&id)).ok_or_else(ended)?.seat;
        let tenant = fabric.governor.tenant_of(seat)?.1.name.clone();
        let socket = Socket::for_path(&path, self.interface)?;
        let lid = loop {
            self.last_lid = (self.last_lid + 1) % LIDS.len() as u16;
            if !self.all.contains_key(&Key(id, LIDS.start + self.last_lid)) {
                break LIDS.start + self.last_lid;
            }
        };
        let key = u64::from(id.get()) << 16 | u64::from(lid);
        let origin = Origin { gateway: self.gateway, key, tenant: &tenant, host: HOST, lid };
        let peer = Peer {
            path,
            proxy: fabric.open_proxy(now, origin)?,
            socket,
            pacer: Pacer::default(),
            unsent: VecDeque::new(),
            waiting: VecDeque::new(),
            queued: 0,
            taken: 0,
            notified: 0,
            unasked: Some(now),
        };
        self.lids.insert((id, path), lid);
        self.all.insert(Key(id, lid), peer);
        Ok(Key(id, lid))
    }

    /// The path of a way, unless its proxy is another endpoint's.
    #[inline]
    pub(super) fn of(&mut self, way: &crate::gateway::Way) -> Option<(Key, &mut Peer)> {
        let key = Key(way.from, way.key as u16);
        Some((key, self.all.get_mut(&key).filter(|peer| peer.proxy == way.to)?))
    }

    pub(super) fn close(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        pick: impl Fn(Key, &Peer) -> bool,
    ) {
        let picked = self.all.iter().filter(|(key, peer)| pick(**key, peer));
        for key in picked.map(|(key, _)| *key).collect::<Vec<_>>() {
            let Some(peer) = self.all.remove(&key) else { continue };
            self.lids.remove(&(key.0, peer.path));
            fabric.close_proxy(now, peer.proxy);
        }
    }
}

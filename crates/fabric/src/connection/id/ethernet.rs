//! Ids on the RoCEv2 device, whose routes are made of IP addresses.

use std::net::{IpAddr, SocketAddr};

use cordage_cm::Route;
use cordage_link::EndpointId;
use cordage_link::ethernet::{Ethernet, HOPS, Path};
use cordage_transport::{Address, Gid, GlobalRoute};

use super::{Id, Phase};
use crate::Device;
use crate::connection::addresses::source_for;
use crate::connection::{Error, is_local, terms};

/// What a route without LIDs has in their place.
const PERMISSIVE_LID: u16 = 0xffff;

/// The address of the device from which packets for `destination` would leave, if they would by it.
pub fn source_on(interface: &Ethernet, mut destination: SocketAddr) -> Option<IpAddr> {
    destination.set_ip(destination.ip().to_canonical());
    if destination.ip().is_multicast() || destination.ip().is_unspecified() {
        return None;
    }
    let routed = source_for(destination).filter(|ip| interface.addresses.contains(ip));
    // A container's routes say nothing of the daemon's.
    let first =
        interface.addresses.iter().find(|own| own.is_ipv4() == destination.is_ipv4()).copied();
    let is_elsewhere = |own: &IpAddr| !is_local((*own, 0).into()) && !is_local(destination);
    routed.or_else(|| {
        first
            .filter(|own| !matches!(own, IpAddr::V6(it) if it.is_unicast_link_local()))
            .filter(is_elsewhere)
    })
}

impl Id {
    /// Moves an id that has no address yet, or only a wildcard, to another device.
    pub fn move_to(&mut self, device: &Device) -> Result<(), Error> {
        let unused = matches!(self.phase, Phase::Idle | Phase::Bound) && self.guid().is_none();
        self.require(unused, "the id is in use already")?;
        *self = self.copy_on(device)?;
        Ok(())
    }

    /// Has a listener report the requests that reach its address and port by another device too.
    pub fn listen_also(&mut self, device: &Device) -> Result<(), Error> {
        self.require(matches!(self.phase, Phase::Listening(_)), "the id is not listening")?;
        let mut twin = self.copy_on(device)?;
        twin.listen()?;
        self.twin = Some(Box::new(twin));
        Ok(())
    }

    /// Whether the address is that of another host of the cluster.
    pub fn has_trunk_to(&self, address: SocketAddr) -> bool {
        !is_local(address) && self.device.endpoint.host_at(address.ip()).is_some()
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// An id with the same options, address and port.
    fn copy_on(&self, device: &Device) -> Result<Self, Error> {
        let mut copy = Self::new(device, self.space, self.service, self.sink.clone());
        copy.set_traffic_class(self.route.path.traffic_class);
        (copy.ack_timeout, copy.reuse_address) = (self.ack_timeout, self.reuse_address);
        copy.family_only = self.family_only;
        self.local.map(|address| copy.bind(address)).transpose()?;
        Ok(copy)
    }

    /// Whether the id's device has the address.
    pub(super) fn has_address(&self, address: SocketAddr) -> bool {
        let interface = self.device.ethernet();
        interface.map_or_else(|| is_local(address), |it| it.index_of(address.ip()).is_some())
    }

    pub(super) fn resolve_on_wire(
        &mut self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<(), Error> {
        let given = source.map(|it| it.ip()).filter(|ip| !ip.is_unspecified());
        let own = given.or_else(|| source_on(self.device.ethernet()?, destination));
        let own = own.filter(|_| !destination.ip().is_multicast());
        let own = own.ok_or(Error::NoRoute(destination.ip()))?;
        let bound = match self.local {
            Some(bound) => bound,
            None => self.bind(source.unwrap_or((own, 0).into()))?,
        };
        (self.local, self.peer) = (Some((own, bound.port()).into()), Some(destination));
        self.phase = Phase::Resolved;
        if let Some(interface) = self.device.ethernet() {
            (self.route.mtu, self.route.path.hop_limit) = (interface.mtu() as u8, HOPS);
        }
        self.route_by_addresses();
        Ok(())
    }

    /// On the RoCEv2 device, makes the route's ends the id's addresses.
    pub(super) fn route_by_addresses(&mut self) {
        let ends = self.local.zip(self.peer).filter(|_| self.device.ethernet().is_some());
        if let (Some((local, peer)), path) = (ends, &mut self.route.path) {
            path.local_gid = Ethernet::gid_of(local.ip()).0;
            path.remote_gid = Ethernet::gid_of(peer.ip()).0;
            (path.local_lid, path.remote_lid) = (PERMISSIVE_LID, PERMISSIVE_LID);
            path.subnet_local = false;
        }
    }

    /// The proxy of the peer's connection manager, on the RoCEv2 device.
    pub(super) fn manager_on_wire(&self) -> Result<Option<EndpointId>, Error> {
        let endpoint = &self.device.endpoint;
        let Some((wire, (local, peer))) = endpoint.wire.as_ref().zip(self.local.zip(self.peer))
        else {
            return Ok(None);
        };
        let path = Path::plain(local.ip().to_canonical(), peer.ip().to_canonical());
        Ok(Some(endpoint.open_path(wire, path)?.1))
    }

    /// The address vector of a route.
    pub(super) fn address_on(&self, route: &Route) -> Address {
        let (address, path) = (terms::address(route), self.route.path);
        let Some(interface) = self.device.ethernet() else { return address };
        let source = interface.index_of(Ethernet::address_of(Gid(path.local_gid)));
        let global = GlobalRoute {
            gid: Gid(path.remote_gid),
            flow_label: path.flow_label,
            // An index that the table lacks is refused when the address is used.
            source_index: source.unwrap_or(u8::MAX),
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
        };
        Address { lid: 0, global: Some(global), ..address }
    }
}

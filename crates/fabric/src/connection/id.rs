//! The life of an `rdma_cm` identifier: binding, resolving, listening and connecting.

mod ethernet;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use cordage_cm::ip::{self, Header};
use cordage_cm::{ConnectionId, ListenerId, Offer, Reason, Route, Transport};
use cordage_transport::{Address, Attributes, Mask, Service, State};

pub use self::ethernet::source_on;
use super::addresses::{self, is_local};
use super::driver::{self, Driver, Machine, Sink};
use super::ports::{self, Claim, Space, Target};
use super::{Error, terms};
use crate::Device;
use cordage_link::names::Ticket;

/// The requests that may wait for a listener. The senders of further ones try again by themselves.
const BACKLOG: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    Bound,
    Listening(ListenerId),
    Resolved,
    Routed,
    Connection(ConnectionId),
}

/// A listener or one end of a connection, like `struct rdma_cm_id`. No call waits for a peer.
///
/// A client calls [`resolve`](Self::resolve), [`resolve_route`](Self::resolve_route),
/// [`connect`](Self::connect) and, on the reply, [`establish`](Self::establish). A server calls
/// [`listen`](Self::listen), then [`take`](Self::take) and [`accept`](Self::accept) for each request.
/// Both move their queue pair along with [`attributes`](Self::attributes). Dropping an id frees its
/// port, and rejects or disconnects.
pub struct Id {
    device: Device,
    sink: Sink,
    space: Space,
    service: Service,
    phase: Phase,
    local: Option<SocketAddr>,
    peer: Option<SocketAddr>,
    /// The LID of the host that it has resolved, if that is another.
    host: Option<u16>,
    /// Its hold on the port. A request shares its listener's.
    port: Option<Ticket>,
    route: Route,
    ack_timeout: Option<u8>,
    reuse_address: bool,
    family_only: Option<bool>,
    /// The same listener on another device.
    twin: Option<Box<Id>>,
}

crate::api::handle!(Id);

impl Id {
    /// An id for queue pairs of type `service`, whose events go to `sink`.
    pub fn new(device: &Device, space: Space, service: Service, sink: Sink) -> Self {
        Self {
            device: device.clone(),
            sink,
            space,
            service,
            phase: Phase::Idle,
            local: None,
            peer: None,
            host: None,
            port: None,
            route: terms::route(device.port()),
            ack_timeout: None,
            reuse_address: false,
            family_only: None,
            twin: None,
        }
    }

    /// Lets ids that all ask for it bind one address, as long as none of them listens.
    pub fn set_reuse_address(&mut self, reuse: bool) -> Result<(), Error> {
        let allowed =
            self.phase == Phase::Idle || reuse && !matches!(self.phase, Phase::Listening(_));
        self.require(allowed, "the id is bound already")?;
        self.reuse_address = reuse;
        Ok(())
    }

    /// Says whether a wildcard address leaves out the other family. By default IPv4's does, and IPv6's
    /// follows `net.ipv6.bindv6only`.
    pub fn set_family_only(&mut self, only: bool) -> Result<(), Error> {
        self.require(matches!(self.phase, Phase::Idle | Phase::Bound), "the id is in use already")?;
        self.family_only = Some(only);
        Ok(())
    }

    /// Sets the traffic class of the route. Only the RoCEv2 device acts on it.
    pub fn set_traffic_class(&mut self, class: u8) {
        self.route.path.traffic_class = class;
    }

    /// Sets the queue pair's acknowledgement timeout, to 4.096 µs times two to this power.
    pub fn set_ack_timeout(&mut self, exponent: u8) -> Result<(), Error> {
        self.require(self.service.is_reliable(), "only a reliable connection has a timeout")?;
        self.ack_timeout = Some(exponent);
        Ok(())
    }

    /// Takes an address of this host, or a wildcard, and a port. Port 0 picks one. Returns what it took.
    pub fn bind(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        self.require(self.phase == Phase::Idle, "the id is bound already")?;
        if !address.ip().is_unspecified() && !self.has_address(address) {
            return Err(Error::NotLocal(address.ip()));
        }
        self.claim_port(address)
    }

    /// Undoes [`bind`](Self::bind), if nothing has been done since.
    pub fn unbind(&mut self) {
        if self.phase == Phase::Bound {
            self.set_port(None);
            (self.phase, self.local) = (Phase::Idle, None);
        }
    }

    /// Starts to report requests, at an IPv4 wildcard and an ephemeral port if it is not bound.
    pub fn listen(&mut self) -> Result<(), Error> {
        if self.phase == Phase::Idle {
            self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let address = self
            .local
            .filter(|_| self.phase == Phase::Bound)
            .ok_or(Error::invalid("the id is in use already"))?;
        let claim = Claim { shared: false, listening: true, ..self.claim(address) };
        let service_id = ip::service_id(self.space as u16, address.port());
        // No request can be read until the lock is released, so none finds the port without its listener.
        let (ticket, listener) = self.drive(|state, _| {
            let ticket = claim.publish(&self.device.endpoint, self.port)?;
            let listener =
                state.machine.listen(service_id, claim.scope(), self.transport(), BACKLOG);
            state.listeners.insert(listener, self.sink.clone());
            Ok((ticket, listener))
        })?;
        self.set_port(Some(ticket));
        self.phase = Phase::Listening(listener);
        Ok(())
    }

    /// Makes an id for a request that this listener reported, and takes the addresses out of the
    /// offer's private data.
    pub fn take(
        &self,
        request: ConnectionId,
        offer: &mut Offer,
        sink: Sink,
    ) -> Result<Self, Error> {
        let is_ours = || self.drive(|state, _| Ok(state.machine.peer(request).is_some()));
        if let Some(twin) = self.twin.as_ref().filter(|_| !is_ours().unwrap_or(false)) {
            return twin.take(request, offer, sink);
        }
        let listening = self.local.filter(|_| matches!(self.phase, Phase::Listening(_)));
        let (own, (header, _)) = listening
            .zip(Header::parse(&offer.private_data))
            .ok_or(Error::invalid("not a request"))?;
        let service =
            if self.transport() == Transport::Xrc { Service::XrcReceive } else { self.service };
        let mut id = Self::new(&self.device, self.space, service, sink);
        let theirs = self.drive(|state, _| {
            state.machine.take(request)?;
            state.connections.insert(request, id.sink.clone());
            Ok(state.machine.peer(request).map(|(_, route)| *route))
        })?;
        offer.private_data.drain(..Header::LEN);
        let theirs = theirs.filter(|_| !self.is_datagram());
        id.route = theirs.map_or(id.route, |route| terms::starting_at(route, self.device.port()));
        id.local = Some(SocketAddr::new(header.destination, own.port()));
        (id.phase, id.peer) = (Phase::Connection(request), Some(header.source));
        id.route_by_addresses();
        Ok(id)
    }

    /// Chooses the destination, which is an address of a host or a multicast address, and binds to
    /// `source` or an ephemeral port if it is not bound. After [`Error::NoRoute`] it can be tried again.
    pub fn resolve(
        &mut self,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
    ) -> Result<(), Error> {
        self.require(matches!(self.phase, Phase::Idle | Phase::Bound), "the id is in use already")?;
        let source = self.local.or(source);
        let same_family = source.is_none_or(|source| source.is_ipv4() == destination.is_ipv4());
        self.require(same_family, "the addresses are of different families")?;
        if self.device.ethernet().is_some() {
            return self.resolve_on_wire(source, destination);
        }

        let loopback = addresses::loopback_like(destination.ip());
        if destination.ip().is_unspecified() {
            destination.set_ip(loopback);
        }
        let multicast = destination.ip().is_multicast();
        let mut own = if multicast { SocketAddr::new(loopback, 0) } else { destination };
        own.set_port(0);
        if !multicast && !is_local(destination) {
            let host = self.device.endpoint.host_at(destination.ip());
            let way = host.and_then(|lid| Some((lid, addresses::source_for(destination)?)));
            let (lid, source) = way.ok_or(Error::NoRoute(destination.ip()))?;
            (self.host, self.route) = (Some(lid), terms::towards(self.route, lid));
            own.set_ip(source);
        }
        let bound = match (self.local, source) {
            (Some(bound), _) => bound,
            (None, Some(source)) => self.bind(source)?,
            (None, None) => self.claim_port(own)?,
        };
        own.set_port(bound.port());
        self.local = Some(if bound.ip().is_unspecified() { own } else { bound });
        (self.phase, self.peer) = (Phase::Resolved, Some(destination));
        Ok(())
    }

    /// Settles the [`route`](Self::route).
    pub fn resolve_route(&mut self) -> Result<(), Error> {
        self.require(self.phase == Phase::Resolved, "the address is not freshly resolved")?;
        self.phase = Phase::Routed;
        Ok(())
    }

    /// Asks for a connection or, for datagrams, for the listener's queue pair. If nobody listens,
    /// the request waits a quarter of a second for somebody to, and is then rejected.
    pub fn connect(&mut self, mut offer: Offer) -> Result<(), Error> {
        let ends = self.local.zip(self.peer).filter(|_| self.phase == Phase::Routed);
        let (source, destination) =
            ends.ok_or(Error::invalid("the route is not freshly resolved"))?;
        let endpoint = &self.device.endpoint;
        endpoint.check()?;
        let on_wire = self.manager_on_wire()?;
        let target = Target { space: self.space, address: destination, host: self.host };
        let peer = match ports::listener(endpoint, target).ok().flatten() {
            _ if on_wire.is_some() => None,
            Some(listener) => endpoint.reach(listener)?,
            None => None,
        };
        self.route = peer.as_ref().map_or(self.route, |peer| terms::towards(self.route, peer.lid));
        let peer = peer.map(|peer| peer.id).or(on_wire);
        offer.private_data.splice(..0, Header { source, destination: destination.ip() }.encode());
        let service_id = ip::service_id(self.space as u16, destination.port());
        let connection = self.drive(|state, now| {
            let connection = match state.machine.connect(
                now,
                peer,
                service_id,
                self.transport(),
                self.route,
                &offer,
            ) {
                Err(cordage_cm::Error::PrivateData(limit)) => {
                    return Err(Error::PrivateData(limit - Header::LEN));
                }
                connection => connection?,
            };
            state.connections.insert(connection, self.sink.clone());
            state.farewells.note(connection, offer.qpn);
            if peer.is_none() {
                state.seek(now, connection, target);
            }
            Ok(connection)
        })?;
        self.phase = Phase::Connection(connection);
        Ok(())
    }

    /// Accepts the request.
    pub fn accept(&self, mut offer: Offer) -> Result<(), Error> {
        if offer.qkey == 0 {
            offer.qkey = terms::QKEY;
        }
        let connection = self.connection()?;
        self.drive(|state, now| {
            state.farewells.note(connection, offer.qpn);
            Ok(state.machine.accept(now, connection, &offer)?)
        })
    }

    /// Confirms the listener's reply, once the queue pair is ready.
    pub fn establish(&self) -> Result<(), Error> {
        self.on_connection(|machine, _, connection| machine.confirm(connection))
    }

    /// Establishes an accepted connection whose data has arrived ahead of the confirmation.
    pub fn notify(&self) -> Result<(), Error> {
        self.on_connection(|machine, _, connection| machine.notify(connection))
    }

    /// Refuses the request or the reply.
    pub fn reject(&self, reason: Reason, private_data: &[u8]) -> Result<(), Error> {
        self.on_connection(|machine, now, connection| {
            machine.reject(now, connection, reason, private_data)
        })
    }

    /// Ends the connection, or answers the peer's wish to.
    pub fn disconnect(&self) -> Result<(), Error> {
        self.on_connection(|machine, now, connection| machine.disconnect(now, connection))
    }

    /// What takes the queue pair to `state`. Once the peer has spoken, go through `Init` again: it grants
    /// the peer's rights.
    pub fn attributes(&self, state: State) -> Result<(Attributes, Mask), Error> {
        self.require(self.guid().is_some(), "the id has no address yet")?;
        let negotiated = match self.phase {
            Phase::Connection(connection) if !self.is_datagram() => {
                let negotiated =
                    self.drive(|state, _| Ok(state.machine.negotiated(connection).copied()))?;
                Some(negotiated.ok_or(Error::invalid("the connection is over"))?)
            }
            _ => None,
        };
        let (mut attributes, mask) = terms::attributes(state, self.service, negotiated.as_ref())?;
        if let Some(terms) = negotiated.filter(|_| mask.contains(Mask::ADDRESS)) {
            attributes.address = self.address_on(&terms.route);
        }
        attributes.timeout = self.ack_timeout.unwrap_or(attributes.timeout);
        Ok((attributes, mask))
    }

    /// The multicast group that stands for `address`, and its Q_Key. The unspecified address makes a
    /// new one, whose GID others can give as an IPv6 address. A queue pair receives from it once it
    /// [joins](crate::QueuePair::join).
    pub fn group(&self, address: IpAddr) -> Result<(Address, u32), Error> {
        let ready = self.guid().is_some() && matches!(self.phase, Phase::Bound | Phase::Resolved);
        self.require(ready && self.is_datagram(), "multicast needs a datagram id with an address")?;
        self.device.endpoint.check_infiniband("multicast on RoCE")?;
        let unique = Driver::of(&self.device.endpoint).unique();
        Ok((addresses::group(address, self.space == Space::Ipoib, unique), terms::QKEY))
    }

    /// Its port space.
    pub fn space(&self) -> Space {
        self.space
    }

    /// Whether it is for datagram queue pairs.
    pub fn is_datagram(&self) -> bool {
        self.service == Service::Ud
    }

    /// Its address and port, once it is bound.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.local
    }

    /// The peer's, once it has one.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// The device's GUID, once it has an address that is not a wildcard.
    pub fn guid(&self) -> Option<u64> {
        self.local.filter(|local| !local.ip().is_unspecified()).map(|_| self.device.port().guid)
    }

    /// Whether the route is settled.
    pub fn is_routed(&self) -> bool {
        matches!(self.phase, Phase::Routed | Phase::Connection(_))
    }

    /// The way to the peer.
    pub fn route(&self) -> Route {
        // Only a client, which has a port of its own, can have been redirected to a late listener.
        let (Phase::Connection(connection), Some(_)) = (self.phase, self.port) else {
            return self.route;
        };
        let current = self.drive(|state, _| Ok(state.machine.peer(connection).map(|it| *it.1)));
        current.ok().flatten().unwrap_or(self.route)
    }

    /// The peer's port, as the destination of datagrams.
    pub fn peer_port(&self) -> Address {
        self.address_on(&self.route())
    }

    fn require(&self, holds: bool, otherwise: &'static str) -> Result<(), Error> {
        self.device.endpoint.check()?;
        if holds { Ok(()) } else { Err(Error::invalid(otherwise)) }
    }

    fn transport(&self) -> Transport {
        match self.service {
            Service::Uc => Transport::Uc,
            Service::Ud => Transport::Ud,
            Service::XrcSend | Service::XrcReceive => Transport::Xrc,
            _ => Transport::Rc,
        }
    }

    fn claim(&self, address: SocketAddr) -> Claim {
        let by_default = || {
            address.is_ipv4() || address.ip().is_unspecified() && addresses::ipv6_only_by_default()
        };
        let family_only = self.family_only.unwrap_or_else(by_default);
        Claim {
            space: self.space,
            address,
            family_only,
            shared: self.reuse_address,
            listening: false,
        }
    }

    fn claim_port(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        let (endpoint, mut claim) = (&self.device.endpoint, self.claim(address));
        self.port = Some(match address.port() {
            0 => claim.publish_anywhere(endpoint, Driver::of(endpoint).unique())?,
            _ => claim.publish(endpoint, None)?,
        });
        (self.phase, self.local) = (Phase::Bound, Some(claim.address));
        Ok(claim.address)
    }

    fn set_port(&mut self, ticket: Option<Ticket>) {
        if let Some(old) =
            std::mem::replace(&mut self.port, ticket).filter(|_| !self.device.is_inherited())
        {
            self.device.endpoint.fabric.withdraw_name(old);
        }
    }

    fn drive<T>(
        &self,
        act: impl FnOnce(&mut driver::State, Duration) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let endpoint = &self.device.endpoint;
        endpoint.check()?;
        Driver::of(endpoint).with(endpoint, act)
    }

    fn connection(&self) -> Result<ConnectionId, Error> {
        match self.phase {
            Phase::Connection(connection) => Ok(connection),
            _ => Err(Error::invalid("the id has no connection")),
        }
    }

    fn on_connection(
        &self,
        act: impl FnOnce(&mut Machine, Duration, ConnectionId) -> Result<(), cordage_cm::Error>,
    ) -> Result<(), Error> {
        let connection = self.connection()?;
        self.drive(|state, now| Ok(act(&mut state.machine, now, connection)?))
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.set_port(None);
        // It fails only in a forked child, which must leave its parent's connections alone.
        let _ = self.drive(|state, now| {
            match self.phase {
                Phase::Listening(listener) => {
                    state.listeners.remove(&listener);
                    state.machine.unlisten(now, listener);
                }
                Phase::Connection(connection) => {
                    state.connections.remove(&connection);
                    state.farewells.forget(connection);
                    state.machine.release(now, connection);
                }
                _ => {}
            }
            Ok(())
        });
    }
}

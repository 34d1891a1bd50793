//! Who has which port, kept in the fabric's table of names under Linux's rules for sharing one.

use std::cell::Cell;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use cordage_cm::ip::Scope;

use super::Error;
use crate::endpoint::{Endpoint, Unreachable};
use crate::home::Fabric;
use cordage_link::EndpointId;
use cordage_link::names::port::{FAMILY_ONLY, IPV4, LISTENING, SHARED};
use cordage_link::names::{self, Holding, Name, Ticket, Unclaimed};

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// A set of ports, apart from the others and from the kernel's TCP and UDP ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u16)]
#[non_exhaustive]
pub enum Space {
    /// Datagrams, with the multicast groups of IP over InfiniBand.
    Ipoib = 0x002,
    /// Reliable connections.
    Tcp = 0x106,
    /// Datagrams.
    Udp = 0x111,
    /// Any type of queue pair.
    InfiniBand = 0x13f,
}

impl Space {
    /// The port space with this value in `rdma_cma.h`.
    pub fn from_code(code: u16) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::InfiniBand]
            .into_iter()
            .find(|space| *space as u16 == code)
    }

    fn number(self, port: u16) -> u32 {
        cordage_cm::ip::service_id(self as u16, port) as u32
    }
}

/// A port that an endpoint listens on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Listening {
    /// The endpoint's number.
    pub endpoint: u32,
    /// The port space.
    pub space: Space,
    /// The address and port.
    pub address: SocketAddr,
}

impl Fabric {
    /// The ports that are listened on, in order. An endpoint's stay until its end has been noticed.
    pub fn listeners(&self) -> Vec<Listening> {
        let listening = |held: Holding| {
            let Claim { space, address, listening, .. } = Claim::of(&held.name)?;
            listening.then_some(Listening { endpoint: held.holder.get(), space, address })
        };
        let held =
            [names::Space::Port, names::Space::RocePort].map(|it| self.directory.names.all(it));
        let mut all: Vec<_> = held.into_iter().flatten().filter_map(listening).collect();
        all.sort();
        all
    }
}

/// What an id holds, or wants to.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub space: Space,
    pub address: SocketAddr,
    /// Whether a wildcard leaves the other family out.
    pub family_only: bool,
    /// Whether others that say so too may have the same address.
    pub shared: bool,
    pub listening: bool,
}

impl Claim {
    fn name(&self, endpoint: &Endpoint) -> Name {
        let (ip, family) = match self.address.ip() {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), IPV4),
            IpAddr::V6(ip) => (ip, 0),
        };
        let flag = |set, bit| u16::from(set) * bit;
        let flags = family
            | flag(self.family_only, FAMILY_ONLY)
            | flag(self.shared, SHARED)
            | flag(self.listening, LISTENING);
        Name {
            space: if endpoint.wire.is_some() {
                names::Space::RocePort
            } else {
                names::Space::Port
            },
            number: self.space.number(self.address.port()),
            flags,
            address: ip.octets(),
        }
    }

    fn of(name: &Name) -> Option<Self> {
        let has = |bit| name.flags & bit != 0;
        let ip = Ipv6Addr::from(name.address);
        Some(Self {
            space: Space::from_code((name.number >> 16) as u16)?,
            address: SocketAddr::new(
                if has(IPV4) { ip.to_canonical() } else { ip.into() },
                name.number as u16,
            ),
            family_only: has(FAMILY_ONLY),
            shared: has(SHARED),
            listening: has(LISTENING),
        })
    }

    pub fn scope(&self) -> Scope {
        match self.address.ip() {
            ip if ip.is_unspecified() && !self.family_only => Scope::Any,
            ip => Scope::Only(ip),
        }
    }

    fn conflicts(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.address.ip(), other.address.ip());
        let apart = self.family_only && other.family_only && ours.is_ipv4() != theirs.is_ipv4();
        !(self.shared && other.shared || apart)
            && (ours.is_unspecified() || theirs.is_unspecified() || ours == theirs)
    }

    /// Publishes the claim. `replacing` is an earlier one of the same id, which it does not conflict with.
    pub fn publish(&self, endpoint: &Endpoint, replacing: Option<Ticket>) -> Result<Ticket, Error> {
        let wildcard = Cell::new(self.address.ip().is_unspecified());
        let conflicts = |held: &Holding| {
            let rival = Self::of(&held.name)
                .filter(|other| Some(held.ticket) != replacing && self.conflicts(other));
            rival
                .inspect(|other| {
                    wildcard.set(wildcard.get() || other.address.ip().is_unspecified())
                })
                .is_some()
        };
        endpoint.publish(&self.name(endpoint), conflicts).map_err(|refusal| match refusal {
            Unclaimed::Taken if wildcard.get() => Error::Overlaps(self.address),
            Unclaimed::Taken => Error::InUse(self.address),
            Unclaimed::Full => table_full(),
        })
    }

    /// Publishes the claim on a port that nobody has, trying them in turn from `start`.
    pub fn publish_anywhere(&mut self, endpoint: &Endpoint, start: u64) -> Result<Ticket, Error> {
        let start = (start % EPHEMERAL.len() as u64) as usize;
        for port in EPHEMERAL.skip(start).chain(EPHEMERAL.take(start)) {
            self.address.set_port(port);
            match endpoint.publish(&self.name(endpoint), |_| true) {
                Err(Unclaimed::Taken) => {}
                published => return published.map_err(|_| table_full()),
            }
        }
        Err(Error::NoPort)
    }
}

fn table_full() -> Error {
    crate::Error::full("the fabric's table of ports").into()
}

/// Where a request is going.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub space: Space,
    pub address: SocketAddr,
    /// The LID of the host that has the address, if that is another.
    pub host: Option<u16>,
}

/// The live endpoint that listens there.
pub(super) fn listener(endpoint: &Endpoint, to: Target) -> Result<Option<EndpointId>, Unreachable> {
    let hears = |name: &Name| {
        Claim::of(name)
            .is_some_and(|claim| claim.listening && claim.scope().covers(to.address.ip()))
    };
    let (space, number) = (names::Space::Port, to.space.number(to.address.port()));
    Ok(match to.host {
        Some(lid) => endpoint.find_at(lid, (space, number), hears)?.map(|(holder, _)| holder),
        None => (endpoint.fabric.directory.names.find(space, number))
            .find(|held| hears(&held.name) && endpoint.is_alive(held.holder))
            .map(|held| held.holder),
    })
}

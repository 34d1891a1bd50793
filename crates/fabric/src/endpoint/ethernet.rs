//! An endpoint on the RoCEv2 device, where a peer is an IP address and the daemon is the way to it.

use std::collections::HashMap;

use cordage_link::EndpointId;
use cordage_link::calls::{Reply, Request};
use cordage_link::ethernet::{Ethernet, HOPS, Path};
use cordage_transport::{Address, Attributes, Lock, Mask, Refusal};

use super::Endpoint;
use crate::error::{Error, Result};

/// The interface, and the paths that have been asked for.
pub(crate) struct Wire {
    pub(crate) interface: Ethernet,
    lids: Lock<HashMap<Path, u16>>,
    proxies: Lock<HashMap<u16, EndpointId>>,
}

impl Wire {
    pub(super) fn new(interface: Ethernet) -> Box<Self> {
        Box::new(Self { interface, lids: Lock::default(), proxies: Lock::default() })
    }

    /// The address at the end of the path with this LID.
    pub(crate) fn remote(&self, lid: u16) -> Option<std::net::IpAddr> {
        self.lids.lock().iter().find(|(_, other)| **other == lid).map(|(path, _)| path.remote)
    }

    /// The proxy at the end of the path with this LID.
    pub(crate) fn proxy(&self, lid: u16) -> Option<EndpointId> {
        self.proxies.lock().get(&lid).copied()
    }
}

impl Endpoint {
    /// Refuses, on the RoCEv2 device, what only InfiniBand's have.
    pub(crate) fn check_infiniband(&self, feature: &'static str) -> Result<()> {
        self.wire.as_ref().map_or(Ok(()), |_| Err(Refusal::Unsupported(feature).into()))
    }

    /// The LID and the proxy of a path, which the daemon opens on first use.
    pub(crate) fn open_path(&self, wire: &Wire, path: Path) -> Result<(u16, EndpointId)> {
        let known = wire.lids.lock().get(&path).copied();
        let known = known.and_then(|lid| Some((lid, wire.proxy(lid)?)));
        if let Some(known) = known.filter(|(_, proxy)| self.is_alive(*proxy)) {
            return Ok(known);
        }
        let answer = self.fabric.daemon().map(|daemon| daemon.call(&Request::Path(path)));
        let Some((Reply::Path(lid, proxy), _)) = answer.transpose()? else {
            return Err(Error::Version(self.fabric.path().into()));
        };
        wire.proxies.lock().insert(lid, proxy);
        wire.lids.lock().insert(path, lid);
        self.reach(proxy)?;
        Ok((lid, proxy))
    }

    /// Checks an address, and on the RoCEv2 device gives it the LID that stands for its GID.
    pub(crate) fn locate(&self, address: Address) -> Result<Address> {
        let Some(wire) = &self.wire else { return Ok(address.check().map(|()| address)?) };
        let global = address.global.ok_or(Error::invalid("on Ethernet an address needs a GID"))?;
        let local = wire.interface.addresses.get(usize::from(global.source_index));
        let path = Path {
            local: *local.ok_or(Error::invalid("the port has no GID at that index"))?,
            remote: Ethernet::address_of(global.gid),
            class: global.traffic_class & !3,
            hops: if global.hop_limit == 0 { HOPS } else { global.hop_limit },
        };
        if path.remote.is_multicast() {
            self.check_infiniband("multicast on RoCE")?;
        }
        Ok(Address { lid: self.open_path(wire, path)?.0, ..address })
    }

    /// A modification's attributes, checked against the wire if there is one and with its LID.
    pub(crate) fn fit_to_wire(&self, mut attributes: Attributes, mask: Mask) -> Result<Attributes> {
        let Some(wire) = &self.wire else { return Ok(attributes) };
        if mask.contains(Mask::MTU) && attributes.mtu > wire.interface.mtu() {
            return Err(Error::invalid("the path MTU is above the port's active MTU"));
        }
        if mask.contains(Mask::ADDRESS) {
            attributes.address = self.locate(attributes.address)?;
        }
        Ok(attributes)
    }
}

//! The RoCEv2 device, as the daemon describes it and as an endpoint asks for a peer on it.
//!
//! Frames name ports by LID, and Ethernet has none. So an endpoint on this device has LID 0, and the
//! daemon gives each of its [paths](Path) a LID that means something to that endpoint alone.

use std::net::{IpAddr, Ipv6Addr};

use cordage_transport::{Gid, Mtu};
use serde::{Deserialize, Serialize};

/// The device's index, after those of InfiniBand.
pub const DEVICE: u8 = crate::ports::MAX_DEVICES;
/// The LID of its endpoints.
pub const LID: u16 = 0;
/// The length of its table of GIDs.
pub const MAX_ADDRESSES: usize = 16;
/// The hop limit of a path that names none.
pub const HOPS: u8 = 64;

/// The network interface on which a daemon speaks RoCEv2.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ethernet {
    /// The interface's name.
    pub name: String,
    /// Its index, in the daemon's network namespace.
    pub index: u32,
    /// The device's GUID, which is made from the interface's MAC address.
    pub guid: u64,
    /// The table of GIDs: IPv4 addresses first, and link-local ones last.
    pub addresses: Vec<IpAddr>,
    /// The most bytes that a queue pair has on their way.
    pub window: u32,
    /// The longest IP packet.
    pub link_mtu: u32,
}

impl Ethernet {
    /// The headers and the CRC around a packet's payload, at their longest.
    pub const OVERHEAD: u32 = 40 + 8 + 12 + 16 + 4 + 4;

    #[doc(hidden)]
    pub fn new(name: &str, index: u32, [a, b, c, d, e, f]: [u8; 6], link_mtu: u32) -> Self {
        let guid = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
        Self { name: name.into(), index, guid, addresses: Vec::new(), window: 0, link_mtu }
    }

    /// The largest path MTU that the interface can carry.
    pub fn mtu(&self) -> Mtu {
        let mut falling = (1..=5).rev().filter_map(Mtu::from_code);
        falling.find(|mtu| mtu.bytes() + Self::OVERHEAD <= self.link_mtu).unwrap_or(Mtu::B256)
    }

    /// The GID that stands for an address.
    pub fn gid_of(address: IpAddr) -> Gid {
        Gid(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        })
    }

    /// The address that a GID stands for.
    pub fn address_of(gid: Gid) -> IpAddr {
        Ipv6Addr::from(gid.0).to_canonical()
    }

    /// Where an address is in the table of GIDs.
    pub fn index_of(&self, address: IpAddr) -> Option<u8> {
        self.addresses.iter().position(|own| *own == address.to_canonical()).map(|at| at as u8)
    }
}

/// What the IP header says of the packets from an endpoint to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Path {
    pub local: IpAddr,
    pub remote: IpAddr,
    /// The traffic class, without its two bits for congestion.
    pub class: u8,
    pub hops: u8,
}

impl Path {
    /// The path of connection messages, and the one by which datagrams arrive.
    pub fn plain(local: IpAddr, remote: IpAddr) -> Self {
        Self { local, remote, class: 0, hops: HOPS }
    }
}

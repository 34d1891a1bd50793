//! Ethernet frames: bytes as they arrive, and what has been checked of them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Offload, PortId, TenantId};

/// Two addresses and a type.
pub(crate) const HEADER: usize = 14;
pub(crate) const MAX_MTU: u32 = 9216;
/// The longest frame that is to be segmented: a tag, and the longest IPv6 packet.
pub(crate) const MAX_FRAME: usize = HEADER + 4 + 40 + 65_535;

const TAG: u16 = 0x8100;
const SERVICE_TAG: u16 = 0x88a8;
const VLAN_BITS: u16 = 0xfff;

/// An Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Mac(pub(crate) [u8; 6]);

impl Mac {
    pub(crate) fn is_group(self) -> bool {
        self.0[0] & 1 == 1
    }

    pub(crate) fn is_station(self) -> bool {
        !self.is_group() && self.0 != [0; 6]
    }

    /// Whether IEEE 802.1Q keeps it to one link, as it does for spanning trees, pauses and LLDP.
    pub(crate) fn is_link_local(self) -> bool {
        matches!(self.0, [1, 0x80, 0xc2, 0, 0, ..=0xf])
    }
}

impl FromStr for Mac {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let octet = |part: &str| {
            u8::from_str_radix(part, 16).ok().filter(|_| part.len() <= 2 && !part.starts_with('+'))
        };
        let octets: Option<Vec<u8>> = text.trim().split([':', '-']).map(octet).collect();
        let octets = octets.and_then(|octets| octets.try_into().ok());
        octets.map(Self).ok_or("an address is six octets, such as 52:54:00:12:34:56")
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

/// Why a frame is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Runt,
    Oversized,
    Malformed,
    BadDescriptor,
    Spoofed,
    Denied,
    Overflow,
    Filtered,
    Unserved,
}

/// What goes with a frame's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Meta {
    pub offload: Offload,
    /// Its tag's priority and VLAN.
    pub tci: u16,
    /// The port that it came in by.
    pub source: PortId,
    pub tenant: Option<TenantId>,
    /// In a chain, whether it is on its way to the chain's port.
    pub is_inbound: bool,
}

impl Meta {
    pub fn vlan(&self) -> u16 {
        self.tci & VLAN_BITS
    }

    /// The tag that it has on a port with this untagged VLAN.
    pub fn tag(&self, untagged: u16) -> Option<[u8; 4]> {
        (self.vlan() != untagged)
            .then(|| (u32::from(TAG) << 16 | u32::from(self.tci)).to_be_bytes())
    }
}

/// A frame as it arrives, in the switch's own memory.
pub(crate) struct Raw<'a> {
    /// A `virtio_net_hdr`.
    pub offload: [u8; Offload::LEN],
    /// A tag that has been taken out of the bytes already.
    pub tag: Option<[u8; 4]>,
    pub bytes: &'a mut [u8],
}

/// A frame that has been checked. Its bytes have no tag.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame<'a> {
    pub meta: Meta,
    pub bytes: &'a [u8],
}

pub(super) fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

impl<'a> Raw<'a> {
    /// Checks it for a port with this untagged VLAN and MTU.
    pub fn parse(self, untagged: u16, mtu: u32) -> Result<Frame<'a>, Reason> {
        let Self { offload, mut tag, mut bytes } = self;
        if bytes.len() > MAX_FRAME {
            return Err(Reason::Oversized);
        }
        let is_tagged = tag.is_none() && bytes.get(12..HEADER) == Some(&TAG.to_be_bytes());
        let removed = if is_tagged { 4 } else { 0 };
        // A virtual link has no collisions, so nothing pads its frames to 60 bytes.
        if bytes.len() <= HEADER + removed {
            return Err(Reason::Runt);
        }
        if is_tagged {
            tag = bytes[12..].first_chunk().copied();
            bytes.copy_within(..12, 4);
            bytes = &mut bytes[4..];
        }
        // A second tag would take the frame to another VLAN where the first is removed.
        if [TAG, SERVICE_TAG].contains(&word(bytes, 12))
            || tag.is_some_and(|it| word(&it, 0) != TAG)
        {
            return Err(Reason::Denied);
        }
        let tci = tag.map_or(0, |tag| word(&tag, 2));
        let tci = if tci & VLAN_BITS == 0 { tci | untagged } else { tci };
        let offload = Offload::accept(offload, removed, bytes).ok_or(Reason::Malformed)?;
        let frame = Frame { meta: Meta { offload, tci, ..Meta::default() }, bytes };
        if !frame.sender().is_station() || frame.meta.vlan() == VLAN_BITS {
            return Err(Reason::Malformed);
        }
        frame.fits(mtu).then_some(frame).ok_or(Reason::Oversized)
    }
}

impl Frame<'_> {
    pub fn destination(&self) -> Mac {
        Mac(*self.bytes.first_chunk().expect("it is no runt"))
    }

    pub fn sender(&self) -> Mac {
        Mac(*self.bytes[6..].first_chunk().expect("it is no runt"))
    }

    /// Whether it, or else each of its segments, is within an MTU.
    pub fn fits(&self, mtu: u32) -> bool {
        self.meta.offload.longest(self.bytes.len()) - HEADER <= mtu as usize
    }

    /// How many frames it makes on a wire, and their bytes.
    pub fn size(&self) -> (u64, u64) {
        self.meta.offload.on_wire(self.bytes.len())
    }
}

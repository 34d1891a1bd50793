//! Where a port is.

use crate::attributes::Refusal;

/// A port's or a multicast group's global identifier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// Whether it names a multicast group.
    pub fn is_multicast(self) -> bool {
        self.0[0] == 0xff
    }
}

/// The contents of a global route header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GlobalRoute {
    /// The destination.
    pub gid: Gid,
    /// The flow label, of 20 bits.
    pub flow_label: u32,
    /// The index of the source in the port's table of GIDs.
    pub source_index: u8,
    /// The hop limit.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

/// An address vector: the way to a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// The destination's local identifier.
    pub lid: u16,
    /// The service level, of 4 bits.
    pub service_level: u8,
    /// The global route, if a global route header is to be sent.
    pub global: Option<GlobalRoute>,
}

impl Address {
    /// The port with this local identifier.
    pub fn to(lid: u16) -> Self {
        Self { lid, ..Self::default() }
    }

    /// Checks the address against a port with one GID.
    pub fn check(&self) -> Result<(), Refusal> {
        match self.global {
            Some(global) if global.source_index != 0 => {
                Err(Refusal::Invalid("the port has no GID at that index"))
            }
            _ => Ok(()),
        }
    }
}

/// The length of a global route header, for which every datagram's receive buffer has room.
pub const GRH_LEN: usize = 40;

impl GlobalRoute {
    /// The header of a datagram of `len` bytes from `source` (clause 8.3).
    pub(crate) fn header(&self, source: Gid, len: u32, immediate: bool) -> [u8; GRH_LEN] {
        const IBA_TRANSPORT: u8 = 0x1b;
        const BTH_DETH_ICRC: u32 = 12 + 8 + 4;
        let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
        let rest = BTH_DETH_ICRC + 4 * u32::from(immediate) + len.next_multiple_of(4);
        let mut header = [0; GRH_LEN];
        header[..4].copy_from_slice(&first.to_be_bytes());
        header[4..6].copy_from_slice(&(rest as u16).to_be_bytes());
        header[6..8].copy_from_slice(&[IBA_TRANSPORT, self.hop_limit]);
        header[8..24].copy_from_slice(&source.0);
        header[24..].copy_from_slice(&self.gid.0);
        header
    }
}

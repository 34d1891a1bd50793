//! A device's addresses.

use cordage_link::ethernet::{self, Ethernet};
use cordage_transport::Gid;

/// The addresses of a device's one port, whose number is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its local identifier, which all processes that open the same device of a host share. It is
    /// zero on Ethernet.
    pub lid: u16,
    /// Its GUID: a locally administered prefix, and the LID. On Ethernet it is the interface's.
    pub guid: u64,
    /// Its first GID. Only on Ethernet are there [more](Ethernet::addresses).
    pub gid: Gid,
}

impl Port {
    /// The port of a process on an embedded fabric that has asked for no other host or device.
    pub const EMBEDDED: Self = Self::with_lid(cordage_link::ports::DEFAULT_LID);

    pub(crate) fn on(interface: &Ethernet) -> Self {
        let gid = interface.addresses.first().copied().map(Ethernet::gid_of).unwrap_or_default();
        Self { lid: ethernet::LID, guid: interface.guid, gid }
    }

    pub(crate) const fn with_lid(lid: u16) -> Self {
        let guid = 0x02c0_daff_fe00_0000 | lid as u64;
        Self { lid, guid, gid: Gid((0xfe80 << 112 | guid as u128).to_be_bytes()) }
    }
}

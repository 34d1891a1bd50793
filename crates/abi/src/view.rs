//! What the launcher and the stand-in agree on about the view of `/sys` and `/dev`.
//!
//! The launcher builds a directory tree beside the stand-in, whose hooks send paths there.

use crate::verbs::{IBV_PORT_CM_SUP, IBV_PORT_EXTENDED_SPEEDS_SUP, IBV_PORT_SYS_IMAGE_GUID_SUP};

/// The tree's name, in the directory that the stand-in is loaded from.
pub const ROOT: &str = "view";

/// The names of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceNames {
    /// What programs call it.
    pub name: &'static str,
    /// Its character special file. The kernel numbers its own from zero.
    pub file: &'static str,
}

/// The devices that a process can have, by index.
pub const DEVICES: [DeviceNames; 9] = [
    DeviceNames { name: "cordage0", file: "uverbs255" },
    DeviceNames { name: "cordage1", file: "uverbs254" },
    DeviceNames { name: "cordage2", file: "uverbs253" },
    DeviceNames { name: "cordage3", file: "uverbs252" },
    DeviceNames { name: "cordage4", file: "uverbs251" },
    DeviceNames { name: "cordage5", file: "uverbs250" },
    DeviceNames { name: "cordage6", file: "uverbs249" },
    DeviceNames { name: "cordage7", file: "uverbs248" },
    DeviceNames { name: "cordage_roce0", file: "uverbs247" },
];

/// The index of the one that speaks RoCEv2.
pub const ROCE: usize = 8;

/// The name of the device that every process has.
pub const DEVICE: &str = DEVICES[0].name;

/// The name of the connection manager's character special file.
pub const CM_FILE: &str = "rdma_cm";

/// The port counters, in `ports/1/counters`. The stand-in fills them in when they are opened.
pub const COUNTERS: [&str; 5] = [
    "port_xmit_data",
    "port_rcv_data",
    "port_xmit_packets",
    "port_rcv_packets",
    "port_xmit_discards",
];

/// The port's capabilities: a connection manager, a system image GUID and extended speeds.
pub const PORT_CAPABILITIES: u32 =
    IBV_PORT_CM_SUP | IBV_PORT_SYS_IMAGE_GUID_SUP | IBV_PORT_EXTENDED_SPEEDS_SUP;

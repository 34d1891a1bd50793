//! What the launcher and the stand-in agree on about the view of `/sys` and `/dev`.
//!
//! The launcher builds a directory tree beside the stand-in, whose hooks send paths there.

use crate::verbs::{IBV_PORT_CM_SUP, IBV_PORT_EXTENDED_SPEEDS_SUP, IBV_PORT_SYS_IMAGE_GUID_SUP};

/// The tree's name, in the directory that the stand-in is loaded from.
pub const ROOT: &str = "view";

/// The device's name.
pub const DEVICE: &str = "cordage0";

/// The name of the device's character special file. The kernel numbers its own from zero.
pub const DEVICE_FILE: &str = "uverbs255";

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

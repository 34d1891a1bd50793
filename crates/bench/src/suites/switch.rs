//! The Ethernet switch against a switch in user space, the kernel's bridge, and perfect fairness.

use crate::programs::switch::{
    equal_share, slowest_sender, through_bridge, through_cordage, through_vde,
};
use crate::row::Target::AtLeast;
use crate::{Row, Suite};

pub(super) const SUITE: Suite = Suite {
    name: "switch",
    rounds: 5,
    rows: &[
        Row {
            name: "switch_bw",
            title: "iperf3 between two namespaces",
            unit: "Gb/s",
            ours: through_cordage,
            peer: through_vde,
            peer_name: "vde_switch",
            target: AtLeast(5.0),
        },
        Row {
            name: "switch_bw_kernel",
            title: "iperf3 between two namespaces",
            unit: "Gb/s",
            ours: through_cordage,
            peer: through_bridge,
            peer_name: "a kernel bridge with veth",
            target: AtLeast(0.5),
        },
        Row {
            name: "switch_fair",
            title: "The slowest of 4 senders on a capped uplink",
            unit: "Gb/s",
            ours: slowest_sender,
            peer: equal_share,
            peer_name: "an equal share",
            target: AtLeast(0.9),
        },
    ],
};

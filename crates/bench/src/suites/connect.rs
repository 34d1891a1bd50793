//! Making connections, against TCP on loopback, and the key-value example against Redis.

use crate::programs::connect::{cm_connect, key_value, redis, timing};
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

const TCP: &str = "TCP on loopback";

pub(super) const SUITE: Suite = Suite {
    name: "connect",
    rounds: 5,
    rows: &[
        Row {
            name: "connect_warm",
            title: "Connecting to a known peer",
            unit: "us",
            ours: || timing("warm cordage 10000"),
            peer: || timing("warm tcp 10000"),
            peer_name: TCP,
            target: AtMost(0.01),
        },
        Row {
            name: "connect_cold",
            title: "First contact, to the first reply",
            unit: "us",
            ours: || timing("cold cordage 60"),
            peer: || timing("cold tcp 60"),
            peer_name: TCP,
            target: AtMost(0.5),
        },
        Row {
            name: "cm_connect",
            title: "rdma_cm connect and accept",
            unit: "us",
            ours: || cm_connect("rdma"),
            peer: || cm_connect("tcp"),
            peer_name: TCP,
            target: AtMost(0.5),
        },
        Row {
            name: "mesh_time",
            title: "240 processes, all to all",
            unit: "ms",
            ours: || timing("mesh cordage 240"),
            peer: || timing("mesh tcp 240"),
            peer_name: TCP,
            target: AtMost(0.25),
        },
        Row {
            name: "kv_rate",
            title: "YCSB C, two clients",
            unit: "k/s",
            ours: key_value,
            peer: redis,
            peer_name: "Redis on loopback",
            target: AtLeast(10.0),
        },
    ],
};

//! The Wave paper's RocksDB workload on one worker core, and the round trip of a call.

use crate::programs::sched::{get_p99, peak_rate, round_trip};
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

const SHINJUKU: fn() -> f64 = || get_p99("--policy shinjuku --pcie", 0.5);

pub(super) const SUITE: Suite = Suite {
    name: "sched",
    rounds: 5,
    rows: &[
        Row {
            name: "sched_p99",
            title: "GET p99 at half load, Shinjuku behind emulated PCIe",
            unit: "us",
            ours: SHINJUKU,
            peer: || get_p99("--policy fifo --pcie", 0.5),
            peer_name: "FIFO",
            target: AtMost(0.1),
        },
        Row {
            name: "sched_p99_linux",
            title: "GET p99 at half load, Shinjuku behind emulated PCIe",
            unit: "us",
            ours: SHINJUKU,
            peer: || get_p99("--linux", 0.5),
            peer_name: "a thread pool under Linux",
            target: AtMost(0.5),
        },
        Row {
            name: "offload_rate",
            title: "Peak rate of GETs, agent behind emulated PCIe",
            unit: "k/s",
            ours: || peak_rate("--pcie"),
            peer: || peak_rate(""),
            peer_name: "agent on the host",
            target: AtLeast(0.95),
        },
        Row {
            name: "prestage_rate",
            title: "Peak rate of GETs behind emulated PCIe, with prestaging",
            unit: "k/s",
            ours: || peak_rate("--pcie"),
            peer: || peak_rate("--pcie --prestage 0"),
            peer_name: "without prestaging",
            target: AtLeast(1.2),
        },
        Row {
            name: "rpc_lat",
            title: "Round trip of an empty call",
            unit: "us",
            ours: || round_trip(false),
            peer: || round_trip(true),
            peer_name: "the same over TCP",
            target: AtMost(0.1),
        },
    ],
};

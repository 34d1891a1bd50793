//! `cordage_roce0` between two network namespaces on a veth pair, against TCP on the same pair.

use crate::programs::roce::{iperf3, send_latency, ucx_latency, write_bandwidth};
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

/// It drops what the kernel takes for one datagram, which may be a train of packets.
const LOSS: &str = "udp dport 4791 numgen random mod 1000 == 0 drop";

pub(super) const SUITE: Suite = Suite {
    name: "roce",
    rounds: 5,
    rows: &[
        Row {
            name: "roce_write_bw",
            title: "WRITE bandwidth, 1 MiB",
            unit: "GB/s",
            ours: || write_bandwidth(None),
            peer: iperf3,
            peer_name: "iperf3, TCP",
            target: AtLeast(1.0),
        },
        Row {
            name: "roce_lat",
            title: "SEND latency, 8 B",
            unit: "us",
            ours: send_latency,
            peer: ucx_latency,
            peer_name: "UCX tag_lat, TCP",
            target: AtMost(2.0),
        },
        Row {
            name: "roce_loss_bw",
            title: "WRITE bandwidth at 0.1% loss",
            unit: "GB/s",
            ours: || write_bandwidth(Some(LOSS)),
            peer: || write_bandwidth(None),
            peer_name: "the same without loss",
            target: AtLeast(0.5),
        },
    ],
};

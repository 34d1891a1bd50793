//! What enforcement costs stock programs. Gate and relay run under rates that do not bind.

use cordage_testkit::Mode::{Direct, Gate, Relay};

use crate::programs::mpi::{Transport::Managed, hpcc_seconds};
use crate::programs::perftest::Perftest;
use crate::programs::{gate, ucx};
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

const SMALL: u64 = 8;
const LARGE: u64 = 64 << 10;

const ROUND_TRIPS: u64 = 200_000;
const SLOW_ROUND_TRIPS: u64 = 20_000;
const SMALL_MESSAGES: u64 = 4_000_000;
const LARGE_MESSAGES: u64 = 60_000;

const LATENCY: Perftest = Perftest::new("ib_send_lat");
const STREAM: Perftest = Perftest::new("ib_send_bw");

pub(super) const SUITE: Suite = Suite {
    name: "gate",
    rounds: 3,
    rows: &[
        Row {
            name: "gate_added_lat",
            title: "SEND latency over direct's, 8 B",
            unit: "us",
            ours: || {
                let latency = |mode| LATENCY.in_mode(mode).latency(SMALL, ROUND_TRIPS);
                latency(Gate) - latency(Direct)
            },
            peer: || gate::nanoseconds("syscall") / 1000.0,
            peer_name: "an empty system call",
            target: AtMost(3.0),
        },
        Row {
            name: "gate_rate",
            title: "SEND rate, 8 B",
            unit: "M/s",
            ours: || STREAM.in_mode(Gate).rate(SMALL, SMALL_MESSAGES).millions_per_second(),
            peer: || STREAM.in_mode(Direct).rate(SMALL, SMALL_MESSAGES).millions_per_second(),
            peer_name: "direct",
            target: AtLeast(0.3),
        },
        Row {
            name: "gate_bw",
            title: "SEND bandwidth, 64 KiB",
            unit: "GB/s",
            ours: || STREAM.in_mode(Gate).rate(LARGE, LARGE_MESSAGES).gigabytes_per_second(),
            peer: || STREAM.in_mode(Direct).rate(LARGE, LARGE_MESSAGES).gigabytes_per_second(),
            peer_name: "direct",
            target: AtLeast(0.7),
        },
        Row {
            name: "relay_lat",
            title: "Relayed SEND latency, 8 B",
            unit: "us",
            ours: || LATENCY.in_mode(Relay).latency(SMALL, SLOW_ROUND_TRIPS),
            peer: || ucx::latency(ucx::Transport::Tcp, SMALL, SLOW_ROUND_TRIPS),
            peer_name: "UCX tag_lat, TCP",
            target: AtMost(0.6),
        },
        Row {
            name: "gate_hpcc_time",
            title: "HPC Challenge, 2 ranks",
            unit: "s",
            ours: || hpcc_seconds(Managed(Gate)),
            peer: || hpcc_seconds(Managed(Direct)),
            peer_name: "direct",
            target: AtMost(1.05),
        },
    ],
};

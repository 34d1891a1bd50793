//! Unmodified TCP programs under `--sockets` against the same on the kernel's TCP.

use crate::programs::sockets::Carrier::{Cordage, Kernel};
use crate::programs::sockets::{
    connect, gigabits_per_second, latency, latency_between_hosts, nginx, redis,
};
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

pub(super) const SUITE: Suite = Suite {
    name: "sockets",
    rounds: 3,
    rows: &[
        Row {
            name: "sock_lat",
            title: "sockperf ping-pong, 16 B",
            unit: "us",
            ours: || latency(Cordage),
            peer: || latency(Kernel),
            peer_name: "kernel TCP",
            target: AtMost(0.05),
        },
        Row {
            name: "sock_bw",
            title: "iperf3",
            unit: "Gb/s",
            ours: || gigabits_per_second(Cordage),
            peer: || gigabits_per_second(Kernel),
            peer_name: "kernel TCP",
            target: AtLeast(4.0),
        },
        Row {
            name: "redis_1",
            title: "Redis GET, 1 client",
            unit: "k/s",
            ours: || redis(Cordage, 1, 200_000),
            peer: || redis(Kernel, 1, 20_000),
            peer_name: "kernel TCP",
            target: AtLeast(10.0),
        },
        Row {
            name: "redis_50",
            title: "Redis GET, 50 clients",
            unit: "k/s",
            ours: || redis(Cordage, 50, 400_000),
            peer: || redis(Kernel, 50, 100_000),
            peer_name: "kernel TCP",
            target: AtLeast(3.0),
        },
        Row {
            name: "nginx_rate",
            title: "nginx and wrk, keep-alive, 612 B",
            unit: "k/s",
            ours: || nginx(Cordage),
            peer: || nginx(Kernel),
            peer_name: "kernel TCP",
            target: AtLeast(1.8),
        },
        Row {
            name: "sock_connect",
            title: "Connect, one request, close",
            unit: "us",
            ours: || connect(Cordage),
            peer: || connect(Kernel),
            peer_name: "kernel TCP",
            target: AtMost(1.2),
        },
        Row {
            name: "sock_hosts_lat",
            title: "sockperf between two hosts, 16 B",
            unit: "us",
            ours: || latency_between_hosts(Cordage),
            peer: || latency_between_hosts(Kernel),
            peer_name: "kernel TCP",
            target: AtMost(1.0),
        },
    ],
};

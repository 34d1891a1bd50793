//! Cordage between two hosts against TCP between them.

use crate::programs::hosts::Hosts;
use crate::programs::hosts::Way::{self, Plain, Tcp, Tls};
use crate::row::Target::{self, AtLeast, AtMost};
use crate::{Row, Suite};

const LATENCY: Row = Row {
    name: "hosts_lat",
    title: "SEND latency, 8 B",
    unit: "us",
    ours: || latency(Plain),
    peer: || latency(Tcp),
    peer_name: "UCX tag_lat, TCP",
    target: AtMost(2.0),
};

const RATE: Row = Row {
    name: "hosts_rate",
    title: "SEND rate, 8 B",
    unit: "M/s",
    ours: || rate(Plain, 1_000_000),
    peer: || rate(Tcp, 60_000),
    peer_name: "UCX tag_bw, TCP",
    target: AtLeast(10.0),
};

const BANDWIDTH: Row = Row {
    name: "hosts_write_bw",
    title: "WRITE bandwidth, 1 MiB",
    unit: "GB/s",
    ours: || bandwidth(Plain),
    peer: || bandwidth(Tcp),
    peer_name: "iperf3",
    target: AtLeast(0.8),
};

const CONNECT: Row = Row {
    name: "hosts_connect",
    title: "A new process's first reply",
    unit: "us",
    ours: || Hosts::start(Plain).first_reply(),
    peer: || Hosts::start(Tcp).first_reply(),
    peer_name: "TCP",
    target: AtMost(0.7),
};

pub(super) const SUITE: Suite = Suite {
    name: "hosts",
    rounds: 3,
    rows: &[
        LATENCY,
        with_tls(LATENCY, "hosts_lat_tls", "SEND latency, TLS", || latency(Tls)),
        RATE,
        with_tls(RATE, "hosts_rate_tls", "SEND rate, TLS", || rate(Tls, 1_000_000)),
        BANDWIDTH,
        with_tls(BANDWIDTH, "hosts_write_bw_tls", "WRITE bandwidth, TLS", || bandwidth(Tls)),
        CONNECT,
        with_tls(CONNECT, "hosts_connect_tls", "First reply, TLS", || {
            Hosts::start(Tls).first_reply()
        }),
    ],
};

/// The same comparison, in which only our side is encrypted.
const fn with_tls(row: Row, name: &'static str, title: &'static str, ours: fn() -> f64) -> Row {
    Row { name, title, ours, target: Target::None, ..row }
}

fn latency(way: Way) -> f64 {
    Hosts::start(way).latency(8, 15_000)
}

fn rate(way: Way, messages: u64) -> f64 {
    Hosts::start(way).rate(8, messages).millions_per_second()
}

fn bandwidth(way: Way) -> f64 {
    Hosts::start(way).bandwidth(1 << 20, 2000).gigabytes_per_second()
}

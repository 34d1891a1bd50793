//! Stock perftest on cordage against `ucx_perftest`.

use crate::programs::ucx::Transport::{SharedMemory, Tcp};
use crate::programs::{perftest::Perftest, ucx};
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

const SMALL: u64 = 8;
const LARGE: u64 = 64 << 10;

const ROUND_TRIPS: u64 = 200_000;
const SMALL_MESSAGES: u64 = 4_000_000;
const LARGE_MESSAGES: u64 = 60_000;
/// For the rows in which one side takes microseconds a round trip.
const SLOW_ROUND_TRIPS: u64 = 20_000;

pub(super) const SEND_LAT: Row = Row {
    name: "send_lat",
    title: "SEND latency, 8 B",
    unit: "us",
    ours: || Perftest::new("ib_send_lat").latency(SMALL, ROUND_TRIPS),
    peer: || ucx::latency(SharedMemory, SMALL, ROUND_TRIPS),
    peer_name: "UCX tag_lat, shared memory",
    target: AtMost(1.5),
};
pub(super) const SEND_RATE: Row = Row {
    name: "send_rate",
    title: "SEND rate, 8 B",
    unit: "M/s",
    ours: || Perftest::new("ib_send_bw").rate(SMALL, SMALL_MESSAGES).millions_per_second(),
    peer: || ucx::rate(SharedMemory, SMALL, SMALL_MESSAGES).millions_per_second(),
    peer_name: "UCX tag_bw, shared memory",
    target: AtLeast(0.8),
};
pub(super) const SEND_BW: Row =
    bandwidth("send_bw", "SEND bandwidth, 64 KiB", || stream("ib_send_bw"), 2.0);

pub(super) const SUITE: Suite = Suite {
    name: "verbs",
    rounds: 5,
    rows: &[
        SEND_LAT,
        SEND_RATE,
        SEND_BW,
        bandwidth("write_bw", "WRITE bandwidth, 64 KiB", || stream("ib_write_bw"), 1.5),
        bandwidth("read_bw", "READ bandwidth, 64 KiB", || stream("ib_read_bw"), 1.5),
        Row {
            name: "write_lat",
            title: "WRITE latency, 8 B",
            unit: "us",
            ours: || Perftest::new("ib_write_lat").latency(SMALL, SLOW_ROUND_TRIPS),
            peer: || ucx::latency(Tcp, SMALL, SLOW_ROUND_TRIPS),
            peer_name: "UCX tag_lat, TCP",
            target: AtMost(0.33),
        },
    ],
};

const fn bandwidth(name: &'static str, title: &'static str, ours: fn() -> f64, least: f64) -> Row {
    Row {
        name,
        title,
        unit: "GB/s",
        ours,
        peer: || ucx::rate(SharedMemory, LARGE, LARGE_MESSAGES).gigabytes_per_second(),
        peer_name: "UCX tag_bw, shared memory",
        target: AtLeast(least),
    }
}

fn stream(program: &'static str) -> f64 {
    Perftest::new(program).rate(LARGE, LARGE_MESSAGES).gigabytes_per_second()
}

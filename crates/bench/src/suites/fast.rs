//! Stock perftest on cordage against the fastest that UCX does on shared memory.

use super::verbs::{SEND_BW, SEND_LAT, SEND_RATE};
use crate::programs::perftest::Perftest;
use crate::programs::ucx;
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

const ROUND_TRIPS: u64 = 200_000;
const HUGE: u64 = 1 << 20;
const HUGE_MESSAGES: u64 = 10_000;

pub(super) const SUITE: Suite = Suite {
    name: "fast",
    rounds: 7,
    rows: &[
        Row { target: AtMost(1.0), ..SEND_LAT },
        Row { target: AtLeast(1.5), ..SEND_RATE },
        Row { target: AtLeast(3.0), ..SEND_BW },
        Row {
            name: "remap_write_lat",
            title: "WRITE latency with --remap, 8 B",
            unit: "us",
            ours: || Perftest::new("ib_write_lat").remapped().latency(8, ROUND_TRIPS),
            peer: || ucx::put_latency(8, ROUND_TRIPS),
            peer_name: "UCX ucp_put_lat, shared memory",
            target: AtMost(1.5),
        },
        Row {
            name: "remap_write_bw",
            title: "WRITE bandwidth with --remap, 1 MiB",
            unit: "GB/s",
            ours: || stream("ib_write_bw"),
            peer: || ucx::one_sided("ucp_put_bw", HUGE, HUGE_MESSAGES).gigabytes_per_second(),
            peer_name: "UCX ucp_put_bw, shared memory",
            target: AtLeast(0.9),
        },
        Row {
            name: "remap_read_bw",
            title: "READ bandwidth with --remap, 1 MiB",
            unit: "GB/s",
            ours: || stream("ib_read_bw"),
            peer: || ucx::one_sided("ucp_get", HUGE, HUGE_MESSAGES).gigabytes_per_second(),
            peer_name: "UCX ucp_get, shared memory",
            target: AtLeast(0.9),
        },
    ],
};

fn stream(program: &'static str) -> f64 {
    Perftest::new(program).remapped().rate(HUGE, HUGE_MESSAGES).gigabytes_per_second()
}

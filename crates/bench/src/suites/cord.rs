//! The experiment of CoRD's section 2: what each of RDMA's three techniques is worth to perftest.
//!
//! Each row gives up one and keeps the rest. Bypass is given up for the gate, polling for events, and
//! an extra copy is made by the relay. Neither mode is a pure case: the gate copies once more than
//! `direct` too, and the relay needs a core for a third process. The rows have no targets.

use cordage_testkit::Mode::{Direct, Gate, Relay};

use crate::programs::perftest::Perftest;
use crate::row::Target;
use crate::{Row, Suite};

const SMALL: u64 = 8;
const LARGE: u64 = 64 << 10;

/// A way to run a program.
type Way = fn(Perftest) -> Perftest;

const ALL_THREE: Way = |program| program.in_mode(Direct);
const NO_BYPASS: Way = |program| program.in_mode(Gate);
const NO_POLLING: Way = |program| program.in_mode(Direct).on_events();
const EXTRA_COPY: Way = |program| program.in_mode(Relay);

fn small_latency(way: Way) -> f64 {
    way(Perftest::new("ib_send_lat")).latency(SMALL, 20_000)
}

fn large_latency(way: Way) -> f64 {
    way(Perftest::new("ib_send_lat")).latency(LARGE, 3000)
}

fn rate(way: Way) -> f64 {
    way(Perftest::new("ib_send_bw")).rate(SMALL, 1_000_000).millions_per_second()
}

fn bandwidth(way: Way) -> f64 {
    way(Perftest::new("ib_send_bw")).rate(LARGE, 20_000).gigabytes_per_second()
}

macro_rules! row {
    ($name:literal, $title:literal, $unit:literal, $measure:ident, $way:ident) => {
        Row {
            name: $name,
            title: $title,
            unit: $unit,
            ours: || $measure($way),
            peer: || $measure(ALL_THREE),
            peer_name: "direct, polling",
            target: Target::None,
        }
    };
}

pub(super) const SUITE: Suite = Suite {
    name: "cord",
    rounds: 3,
    rows: &[
        row!("bypass_lat", "No bypass: latency, 8 B", "us", small_latency, NO_BYPASS),
        row!("polling_lat", "No polling: latency, 8 B", "us", small_latency, NO_POLLING),
        row!("copy_lat", "Extra copy: latency, 8 B", "us", small_latency, EXTRA_COPY),
        row!("bypass_lat_64k", "No bypass: latency, 64 KiB", "us", large_latency, NO_BYPASS),
        row!("polling_lat_64k", "No polling: latency, 64 KiB", "us", large_latency, NO_POLLING),
        row!("copy_lat_64k", "Extra copy: latency, 64 KiB", "us", large_latency, EXTRA_COPY),
        row!("bypass_rate", "No bypass: rate, 8 B", "M/s", rate, NO_BYPASS),
        row!("polling_rate", "No polling: rate, 8 B", "M/s", rate, NO_POLLING),
        row!("copy_rate", "Extra copy: rate, 8 B", "M/s", rate, EXTRA_COPY),
        row!("bypass_bw", "No bypass: bandwidth, 64 KiB", "GB/s", bandwidth, NO_BYPASS),
        row!("polling_bw", "No polling: bandwidth, 64 KiB", "GB/s", bandwidth, NO_POLLING),
        row!("copy_bw", "Extra copy: bandwidth, 64 KiB", "GB/s", bandwidth, EXTRA_COPY),
    ],
};

//! Open MPI through UCX on cordage against Open MPI's own transports.

use crate::programs::mpi::Transport::{Cordage, Tcp, Vader};
use crate::programs::mpi::{hpcc_seconds, latency, ping_pong};
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

pub(super) const SUITE: Suite = Suite {
    name: "mpi",
    rounds: 3,
    rows: &[
        Row {
            name: "mpi_lat",
            title: "NetPIPE latency, 8 B",
            unit: "us",
            ours: || latency(Cordage, 8, 20_000),
            peer: || latency(Tcp, 8, 20_000),
            peer_name: "Open MPI, TCP",
            target: AtMost(0.1),
        },
        Row {
            name: "mpi_bw",
            title: "NetPIPE bandwidth, 1 MiB",
            unit: "GB/s",
            ours: || ping_pong(Cordage, 1 << 20, 1000).gigabytes_per_second(),
            peer: || ping_pong(Vader, 1 << 20, 1000).gigabytes_per_second(),
            peer_name: "Open MPI, vader",
            target: AtLeast(1.0),
        },
        Row {
            name: "hpcc_time",
            title: "HPC Challenge, 2 ranks",
            unit: "s",
            ours: || hpcc_seconds(Cordage),
            peer: || hpcc_seconds(Vader),
            peer_name: "Open MPI, vader",
            target: AtMost(1.1),
        },
    ],
};

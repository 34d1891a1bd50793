//! The task runtime against oneTBB and OpenMP, on two threads.

use crate::programs::tasks::{cholesky_milliseconds, our_rate, tbb_rate};
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

pub(super) const SUITE: Suite = Suite {
    name: "tasks",
    rounds: 11,
    rows: &[
        Row {
            name: "task_rate",
            title: "Empty independent tasks",
            unit: "M/s",
            ours: || our_rate("independent 2000000"),
            peer: || tbb_rate("independent 2000000"),
            peer_name: "oneTBB task_group",
            target: AtLeast(1.0),
        },
        Row {
            name: "graph_rate",
            title: "A wavefront of empty tasks, built and run",
            unit: "M/s",
            ours: || our_rate("wavefront 512"),
            peer: || tbb_rate("wavefront 512"),
            peer_name: "oneTBB flow graph",
            target: AtLeast(1.5),
        },
        Row {
            name: "cholesky_time",
            title: "Cholesky, 96 by 96 tiles of 16 by 16",
            unit: "ms",
            ours: || cholesky_milliseconds("cordage"),
            peer: || cholesky_milliseconds("openmp"),
            peer_name: "OpenMP tasks with depend",
            target: AtMost(1.0),
        },
    ],
};

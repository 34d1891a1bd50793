//! Programs with a hot tenth, against the same without tiering. It needs root.

use crate::programs::tier::{redis, rocksdb};
use crate::row::Target::{AtLeast, AtMost};
use crate::{Row, Suite};

const PLAIN: &str = "the same without tiering";

pub(super) const SUITE: Suite = Suite {
    name: "tier",
    rounds: 1,
    rows: &[
        Row {
            name: "tier_dram",
            title: "Redis's resident memory",
            unit: "MiB",
            ours: || redis(true).0,
            peer: || redis(false).0,
            peer_name: PLAIN,
            target: AtMost(0.25),
        },
        Row {
            name: "tier_rate",
            title: "Redis's GETs",
            unit: "k/s",
            ours: || redis(true).1,
            peer: || redis(false).1,
            peer_name: PLAIN,
            target: AtLeast(0.9),
        },
        Row {
            name: "rocksdb_dram",
            title: "RocksDB's resident memory",
            unit: "MiB",
            ours: || rocksdb(true, 1),
            peer: || rocksdb(false, 1),
            peer_name: PLAIN,
            target: AtMost(0.25),
        },
        Row {
            name: "rocksdb_moved",
            title: "The same after its hot set has moved",
            unit: "MiB",
            ours: || rocksdb(true, 2),
            peer: || rocksdb(false, 2),
            peer_name: PLAIN,
            target: AtMost(0.25),
        },
    ],
};

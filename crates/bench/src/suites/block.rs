//! Volumes against nbdkit's file plugin, through fio's nbd engine.

use crate::programs::disk::Disk::{Cached, Mirrored, Nbdkit, Striped};
use crate::programs::disk::{random_reads, random_writes, sequential_reads};
use crate::row::Target::AtLeast;
use crate::{Row, Suite};

pub(super) const SUITE: Suite = Suite {
    name: "block",
    rounds: 3,
    rows: &[
        Row {
            name: "block_read",
            title: "4 KiB random reads, 2 replicas",
            unit: "k/s",
            ours: || random_reads(Mirrored),
            peer: || random_reads(Nbdkit),
            peer_name: "nbdkit, file plugin",
            target: AtLeast(1.0),
        },
        Row {
            name: "block_write",
            title: "4 KiB random writes, 2 replicas",
            unit: "k/s",
            ours: || random_writes(Mirrored),
            peer: || random_writes(Nbdkit),
            peer_name: "nbdkit, file plugin",
            target: AtLeast(0.6),
        },
        Row {
            name: "block_seq",
            title: "1 MiB sequential reads, 2 stripes",
            unit: "GB/s",
            ours: || sequential_reads(Striped),
            peer: || sequential_reads(Nbdkit),
            peer_name: "nbdkit, file plugin",
            target: AtLeast(0.8),
        },
        Row {
            name: "block_cached",
            title: "4 KiB random reads, warm cache",
            unit: "k/s",
            ours: || random_reads(Cached),
            peer: || random_reads(Nbdkit),
            peer_name: "nbdkit, file plugin",
            target: AtLeast(0.9),
        },
    ],
};

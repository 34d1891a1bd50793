//! What each of the gate's optimisations is worth, without the verbs library around it.

use crate::programs::gate::nanoseconds;
use crate::row::Target::AtMost;
use crate::{Row, Suite};

/// A row that compares two of the program's measurements.
macro_rules! row {
    ($name:literal, $title:literal, $ours:literal, $peer:literal, $peer_name:literal, $most:literal) => {
        Row {
            name: $name,
            title: $title,
            unit: "ns",
            ours: || nanoseconds($ours),
            peer: || nanoseconds($peer),
            peer_name: $peer_name,
            target: AtMost($most),
        }
    };
}

pub(super) const SUITE: Suite = Suite {
    name: "gate-steps",
    rounds: 5,
    rows: &[
        row!("call", "One frame, 8 B", "cost:gate:1", "empty", "an empty program", 1.25),
        row!("page_ctx", "Mapped page", "cost:gate:1", "cost:from_context:1", "a context", 1.0),
        row!("page_user", "Mapped page", "cost:gate:1", "cost:from_user:1", "copy_from_user", 1.0),
        row!("no_alloc", "No allocation", "cost:gate:1", "cost:allocating:1", "a reservation", 1.0),
        row!(
            "dispatch",
            "Direct dispatch",
            "cost:gate:1",
            "cost:dispatching:1",
            "a tail call",
            1.0
        ),
        row!("no_lookup", "No handle lookup", "cost:gate:1", "cost:routing:1", "a route map", 1.0),
        row!("batch_4", "A frame in a batch of 4", "cost:gate:4", "cost:gate:1", "no batch", 0.4),
        row!(
            "batch_16",
            "A frame in a batch of 16",
            "cost:gate:16",
            "cost:gate:1",
            "no batch",
            0.15
        ),
        row!("staged", "64 KiB, staged", "bulk:gate", "bulk:by_reference", "by reference", 1.0),
        row!("bulk", "64 KiB to another core", "bulk:gate", "bulk:direct", "a plain ring", 1.43),
        Row {
            name: "added_lat",
            title: "Latency over a plain ring's, 8 B",
            unit: "ns",
            ours: || nanoseconds("latency:gate") - nanoseconds("latency:direct"),
            peer: || nanoseconds("syscall"),
            peer_name: "an empty system call",
            target: AtMost(3.0),
        },
    ],
};

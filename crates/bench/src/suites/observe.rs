//! What being watched costs.

use cordage_testkit::{Fabric, Terminal};

use crate::programs::perftest::Perftest;
use crate::row::Target::AtMost;
use crate::{Row, Suite};

/// Enough for each watcher to look several times.
const ROUND_TRIPS: u64 = 2_000_000;

pub(super) const SUITE: Suite = Suite {
    name: "observe",
    rounds: 13,
    rows: &[Row {
        name: "counters_lat",
        title: "SEND latency under top and a scraper, 8 B",
        unit: "us",
        ours: || latency(true),
        peer: || latency(false),
        peer_name: "unwatched",
        target: AtMost(1.05),
    }],
};

/// Both watchers look four times a second, which is more often than their defaults.
fn latency(watched: bool) -> f64 {
    let ports = Fabric::embedded();
    let port = ports.free_port();
    let fabric = Fabric::managed(&format!("[metrics]\nlisten = {port}"));
    let measure = || Perftest::new("ib_send_lat").latency_on(&fabric, 8, ROUND_TRIPS);
    if !watched {
        return measure();
    }
    let top = Terminal::open(&fabric, (120, 30), "cordage top --interval 250ms");
    let scrape = format!("while curl -sSf http://127.0.0.1:{port}/metrics; do sleep 0.25; done");
    let mut scraper = fabric.plain("sh").args(["-c", &scrape]).spawn();
    scraper.wait_for_output("cordage_build_info");
    top.wait_until("top drew", |screen| screen.contains("P99"));
    let latency = measure();
    let saw_both = |line: &str| line.starts_with("cordage_endpoints{") && line.ends_with(" 2");
    assert!(scraper.kill().stdout.lines().any(saw_both), "the scraper missed the run");
    top.wait_until("top was still running", |screen| screen.contains("P99"));
    latency
}

//! The examples of `cordage-rpc`: the RocksDB service, and `ping`.

use std::path::PathBuf;
use std::sync::LazyLock;

use cordage_testkit::Fabric;
use serde_json::Value;

static ROCKSDB: LazyLock<PathBuf> = LazyLock::new(|| super::example("rocksdb"));
static PING: LazyLock<PathBuf> = LazyLock::new(|| super::example("ping"));

fn measure(options: &str, figure: &str) -> f64 {
    let fabric = Fabric::embedded();
    let output = fabric.plain(fabric.stage(&*ROCKSDB)).arg("measure").words(options).succeed();
    let figures: Value = serde_json::from_str(&output.stdout).expect("the figures are JSON");
    assert_eq!(figures["errors"], 0, "calls failed: {output}");
    figures
        .pointer(figure)
        .and_then(Value::as_f64)
        .unwrap_or_else(|| panic!("no {figure} in {output}"))
}

/// The 99th percentile of a GET's latency among range scans, in microseconds.
pub(crate) fn get_p99(options: &str, load: f64) -> f64 {
    measure(&format!("{options} --load {load} --time 1500ms"), "/get/p99_us")
}

/// Thousands of GETs a second, with the server kept busy.
pub(crate) fn peak_rate(options: &str) -> f64 {
    measure(&format!("{options} --policy fifo --scans 0 --time 500ms"), "/rate") / 1e3
}

/// Microseconds, between two processes on a core each.
pub(crate) fn round_trip(tcp: bool) -> f64 {
    let fabric = Fabric::embedded();
    let address =
        format!("{}:127.0.0.1:{}", if tcp { "tcp" } else { "fabric" }, fabric.free_port());
    let (ping, (first, second)) = (fabric.plain(fabric.stage(&*PING)), super::two_cpus());
    let mut server = ping.clone().args(["serve", &address]).pin(first).spawn();
    server.wait_for_output("listening");
    super::numbers::<1>(&ping.args(["call", &address]).pin(second).succeed().stdout)[0]
}

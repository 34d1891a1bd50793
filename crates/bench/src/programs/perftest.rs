//! perftest on cordage, with its default settings.

use cordage_testkit::Fabric;

use super::{Rate, numbers, pinned_pair};

/// The median half round trip, in microseconds.
pub(crate) fn latency(program: &str, bytes: u64, iterations: u64) -> f64 {
    let [_bytes, _iterations, _min, _max, median, _mean, _deviation, _p99, _p999] =
        numbers(&run(program, bytes, iterations));
    median
}

/// The mean rate of a one-way stream.
pub(crate) fn rate(program: &str, bytes: u64, iterations: u64) -> Rate {
    let [_bytes, _iterations, _peak, _mean, millions] = numbers(&run(program, bytes, iterations));
    Rate { messages_per_second: millions * 1e6, message_bytes: bytes }
}

fn run(program: &str, bytes: u64, iterations: u64) -> String {
    let fabric = Fabric::new();
    let port = fabric.free_port();
    let options = format!("-d cordage0 -F -s {bytes} -n {iterations} -p {port}");
    let server = fabric.run(program).words(&options);
    pinned_pair(server.clone(), port, server.arg("127.0.0.1")).stdout
}

//! `ucx_perftest`, without cordage.

use cordage_testkit::Fabric;

use super::{Rate, numbers, pinned_pair};

/// What UCX may use.
#[derive(Clone, Copy)]
pub(crate) enum Transport {
    SharedMemory,
    Tcp,
}

/// The median half round trip, in microseconds.
pub(crate) fn latency(transport: Transport, bytes: u64, iterations: u64) -> f64 {
    let [_iterations, median, ..] = run(transport, "tag_lat", bytes, iterations);
    median
}

/// The mean rate of a one-way stream.
pub(crate) fn rate(transport: Transport, bytes: u64, iterations: u64) -> Rate {
    let [.., overall] = run(transport, "tag_bw", bytes, iterations);
    Rate { messages_per_second: overall, message_bytes: bytes }
}

/// The same two for one-sided tests, on shared memory that UCX has allocated.
pub(crate) fn put_latency(bytes: u64, iterations: u64) -> f64 {
    let [_iterations, median, ..] = run(Transport::SharedMemory, "ucp_put_lat", bytes, iterations);
    median
}

pub(crate) fn one_sided(test: &str, bytes: u64, iterations: u64) -> Rate {
    let [.., overall] = run(Transport::SharedMemory, test, bytes, iterations);
    Rate { messages_per_second: overall, message_bytes: bytes }
}

fn run(transport: Transport, test: &str, bytes: u64, iterations: u64) -> [f64; 8] {
    let fabric = Fabric::embedded();
    let port = fabric.free_port();
    let server = fabric.plain("ucx_perftest").words(&format!("-p {port}"));
    let server = match transport {
        Transport::SharedMemory => server.env("UCX_TLS", "posix,sysv,cma,self"),
        Transport::Tcp => server.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo"),
    };
    let options = format!("127.0.0.1 -f -w 200 -t {test} -s {bytes} -n {iterations}");
    numbers(&pinned_pair(server.clone(), port, server.words(&options)).stdout)
}

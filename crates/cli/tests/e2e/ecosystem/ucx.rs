//! UCX on its two plain verbs transports, with addresses exchanged by hand and through rdmacm.

use cordage_testkit::{Command, Fabric, PRIVATE_ADDRESS};

use super::on_a_fabric;

/// UCX sets up reliable connections over datagrams, so the first needs the second.
pub const RC: &str = "rc_verbs,ud_verbs";
pub const UD: &str = "ud_verbs";

const ITERATIONS: u64 = 50;

/// The sizes reach the inline, the copying and the rendezvous protocol.
const UCP_TESTS: [(&str, u64); 12] = [
    ("tag_lat", 8),
    ("tag_lat", 4000),
    ("tag_bw", 1 << 20),
    ("tag_sync_lat", 8),
    ("stream_bw", 100_000),
    ("ucp_am_lat", 8),
    ("ucp_am_bw", 1 << 20),
    ("ucp_put_lat", 8),
    ("ucp_put_bw", 65536),
    ("ucp_get", 65536),
    ("ucp_fadd", 8),
    ("ucp_cswap", 8),
];

/// Runs a batch of `ucx_perftest`'s tests, each given as its options and its message size.
fn perftest(fabric: &Fabric, program: Command, tests: &[(&str, u64)]) {
    let line =
        |(index, (test, bytes))| format!("test{index} -t {test} -s {bytes} -n {ITERATIONS} -w 5\n");
    let batch: String = tests.iter().copied().enumerate().map(line).collect();
    std::fs::write(fabric.scratch().join("batch"), batch).unwrap();

    let port = fabric.free_port();
    let server = program.words(&format!("-f -b batch -p {port}"));
    let (server, client) = server.clone().serve(port, server.arg("127.0.0.1"));
    for index in 0..tests.len() {
        let expected = [format!("test{index}"), ITERATIONS.to_string()];
        let reports = |line: &str| line.split_whitespace().take(2).eq(&expected);
        assert!(client.stdout.lines().any(reports), "no result for test{index} in {client}");
    }
    for side in [server, client] {
        assert!(!side.stdout.contains("UCX  ERROR"), "{side}");
    }
    let bytes: u64 = tests.iter().map(|(_, bytes)| bytes).sum();
    fabric.assert_carried(ITERATIONS * tests.len() as u64, ITERATIONS * bytes);
}

/// Tagged, stream, active-message, one-sided and atomic traffic over `transports`.
pub fn protocols(fabric: &Fabric, ucx_perftest: Command, transports: &str) {
    perftest(fabric, ucx_perftest.env("UCX_TLS", transports), &UCP_TESTS);
}

/// A client connects to a listener through rdmacm, and both check every byte.
pub fn client_and_server(fabric: &Fabric, io_demo: Command, transports: &str) {
    const LEAST_BYTES: u64 = 1000;
    let port = fabric.free_port();
    let io_demo = (io_demo.env("UCX_TLS", transports).env("UCX_SOCKADDR_TLS_PRIORITY", "rdmacm"))
        .words(&format!("-q -d {LEAST_BYTES}:300000 -p {port}"));
    let mut server = io_demo.clone().spawn();
    server.wait_for_output("started listener");
    let options = format!("-o read,write -w 4 -c 1 -i {ITERATIONS} {PRIVATE_ADDRESS}");
    let client = io_demo.words(&options).succeed();
    client.assert_contains("Client exit with status 'OK'");
    for side in [server.kill(), client] {
        assert!(!side.stdout.contains("ERROR"), "{side}");
    }
    fabric.assert_carried(2 * ITERATIONS, ITERATIONS * LEAST_BYTES);
}

/// UCX leaves out a device that displeases it, without a word.
pub fn assert_finds_the_device(ucx_info: Command) {
    let output = ucx_info.arg("-d").succeed();
    let words = output.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for transport in ["rc_verbs", "ud_verbs"] {
        let expected = format!("Transport: {transport} # Device: cordage0:1");
        assert!(words.contains(&expected), "no {expected:?} in {output}");
    }
    assert!(!words.contains("UCX ERROR") && !words.contains("UCX WARN"), "{output}");
}

#[test]
fn finds_the_device() {
    on_a_fabric(|fabric| assert_finds_the_device(fabric.run("ucx_info")));
}

#[test]
fn bare_transports() {
    let tests = [
        ("am_lat -d cordage0:1 -x rc_verbs", 8),
        ("am_bw -d cordage0:1 -x rc_verbs -D bcopy", 4096),
        ("put_lat -d cordage0:1 -x rc_verbs", 8),
        ("put_bw -d cordage0:1 -x rc_verbs -D zcopy", 1 << 20),
        ("get -d cordage0:1 -x rc_verbs -D zcopy", 1 << 20),
        ("fadd -d cordage0:1 -x rc_verbs", 8),
        ("am_lat -d cordage0:1 -x ud_verbs", 8),
        ("am_bw -d cordage0:1 -x ud_verbs -D bcopy", 2048),
    ];
    on_a_fabric(|fabric| perftest(fabric, fabric.run("ucx_perftest"), &tests));
}

#[test]
fn rc_verbs() {
    on_a_fabric(|fabric| protocols(fabric, fabric.run("ucx_perftest"), RC));
}

#[test]
fn ud_verbs() {
    on_a_fabric(|fabric| protocols(fabric, fabric.run("ucx_perftest"), UD));
}

#[test]
fn rc_verbs_through_rdmacm() {
    on_a_fabric(|fabric| client_and_server(fabric, fabric.run("io_demo"), RC));
}

#[test]
fn ud_verbs_through_rdmacm() {
    on_a_fabric(|fabric| client_and_server(fabric, fabric.run("io_demo"), UD));
}

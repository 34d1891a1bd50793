//! The examples, which check their own results.

use cordage_testkit::Fabric;

use crate::example;

#[test]
fn the_ofdm_receiver_recovers_every_bit() {
    let fabric = Fabric::embedded();
    let output =
        fabric.plain(fabric.stage(example("ofdm"))).words("40 trace.json graph.dot").succeed();
    output.assert_contains("40 frames, 1152000 bits, 0 wrong").assert_contains("1640 tasks");
    let trace = std::fs::read_to_string(fabric.scratch().join("trace.json")).unwrap();
    assert_eq!(trace.matches(r#""name":"fft""#).count(), 40 * 14);
}

#[test]
fn the_cholesky_factors_give_the_matrix_back() {
    let fabric = Fabric::embedded();
    let output = fabric.plain(fabric.stage(example("cholesky"))).arg("12").succeed();
    output.assert_contains("order 192, 364 tasks");
}

#[test]
fn blocks_are_sorted_in_another_process_by_one_sided_operations() {
    let fabric = Fabric::embedded();
    let offload = fabric.plain(fabric.stage(example("offload")));
    offload.clone().words("sort :7400").output().assert_contains("7400");
    let mut server = offload.clone().words("serve 7400").spawn();
    server.wait_for_output("serving");
    offload.words("sort :7400").succeed().assert_contains("64 blocks sorted remotely");
    // The server's own requests moved the blocks in and out.
    server.wait_until("it had counted them", |_| {
        fabric.status()["processes"][0]["traffic"]["bytes_sent"].as_u64() >= Some(1 << 20)
    });
}

//! qperf's RDMA tests.

use super::on_a_fabric;

fn qperf(options: &str, tests: &str) {
    on_a_fabric(|fabric| {
        let port = fabric.free_port();
        let qperf = fabric.run("qperf").words(&format!("--listen_port {port}"));
        let mut server = qperf.clone().spawn();
        server.wait_for_port(port);
        for test in tests.split_whitespace() {
            let before = fabric.total("messages_sent");
            // It runs each test for a time, and one second is the least.
            let client = qperf
                .clone()
                .words("127.0.0.1 --time 1 --timeout 50 --verbose_stat")
                .words(options);
            let client = client.arg(test).succeed();
            let measured = ["bw", "latency", "msg_rate"].map(|figure| format!(" {figure} "));
            assert!(measured.iter().any(|figure| client.stdout.contains(figure)), "{client}");
            assert!(!client.stdout.contains("errors") && client.stderr.is_empty(), "{client}");
            assert!(fabric.total("messages_sent") > before, "{test} sent nothing");
        }
        qperf.words("127.0.0.1 quit").succeed();
    });
}

#[test]
fn messages() {
    qperf("", "rc_lat rc_bi_bw uc_bw ud_lat");
}

#[test]
fn one_sided() {
    qperf("", "rc_rdma_read_bw rc_rdma_write_poll_lat uc_rdma_write_lat");
}

#[test]
fn verified_atomics() {
    qperf("", "ver_rc_compare_swap ver_rc_fetch_add");
}

#[test]
fn through_the_connection_manager() {
    qperf("--use_cm 1", "rc_lat rc_rdma_write_bw");
}

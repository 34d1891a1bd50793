use cordage_testkit::Fabric;

use crate::{assert_lines, case};

#[test]
fn calls_and_completions_are_printed() {
    let fabric = Fabric::new();
    let trace = case(&fabric, &["--trace"], "faultless").succeed().stderr;
    assert_lines(
        &trace,
        &[
            "cordage[*]: *.* ibv_open_device(cordage0) = cordage0",
            "ibv_reg_mr*(PD 1, at=0x*, len=4096, *access=LOCAL_WRITE|REMOTE_WRITE|*) = MR 0x",
            "ibv_create_qp(PD 1, {RC send_cq=CQ *max_send_wr=256 *}) = QP 0x",
            "ibv_modify_qp(QP 0x*, {qp_state=RTR path_mtu=4096 dest_qp_num=0x*dlid=1 *}) = 0",
            "ibv_post_recv(QP 0x*, {wr_id=1 [64 B at 0x* lkey=0x*]}) = 0",
            "ibv_post_send(QP 0x*, {wr_id=2 SEND_WITH_IMM [16 B at *] imm=0xabc SIGNALED}) = 0",
            "ibv_poll_cq(CQ *) -> {wr_id=1 on QP 0x* RECV from QP 0x* 16 B imm=0xabc SUCCESS}",
            "ibv_post_send(*{wr_id=3 RDMA_WRITE [*] remote=0x* rkey=0x",
            "ibv_destroy_qp(QP 0x*) = 0",
        ],
    );
    assert_eq!(trace.matches("ibv_poll_cq").count(), 3, "empty polls are left out:\n{trace}");
    assert_eq!(case(&fabric, &[], "faultless").succeed().stderr, "");
}

#[test]
fn the_extended_verbs_and_failures_go_to_a_file() {
    let fabric = Fabric::new();
    assert_eq!(case(&fabric, &["--trace=log"], "extended").succeed().stderr, "");
    assert_lines(
        &std::fs::read_to_string(fabric.scratch().join("log")).unwrap(),
        &[
            "ibv_wr_rdma_write(QP 0x*, wr_id=21, flags=SIGNALED, rkey=0x*, addr=0x*)",
            "ibv_start_poll(CQ *) -> {wr_id=21 on QP 0x* RDMA_WRITE 32 B SUCCESS}",
            "ibv_wr_complete(QP 0x*) = EINVAL",
        ],
    );
}

#[test]
fn a_log_that_cannot_be_written_stops_the_launch() {
    let fabric = Fabric::new();
    let unwritable = fabric.run_with(&["--explain=missing/log"], "true").output();
    unwritable.assert_contains("missing/log\": No such file");
    let mistyped = fabric.run("true").env("CORDAGE_TRACE", "maybe").output();
    mistyped.assert_contains("CORDAGE_TRACE must be on, off or");
    assert_eq!([unwritable.status.code(), mistyped.status.code()], [Some(125); 2]);
}

/// rping waits for events in threads, which it cancels.
#[test]
fn a_stock_program_works_while_it_is_watched() {
    let fabric = Fabric::new();
    let port = fabric.free_port();
    let rping = fabric.run_with(&["--trace", "--explain"], "rping");
    let rping = rping.words(&format!("-a 127.0.0.1 -p {port} -C 3 -V"));
    let mut server = rping.clone().arg("-s").spawn();
    server.wait_until("it listened", |server| server.stderr().contains("rdma_cm listen = 0"));
    rping.clone().arg("-s").output().assert_contains("rdma_cm bind_addr failed with EADDRINUSE: ");
    let client = rping.arg("-c").succeed();
    assert_lines(
        &client.stderr,
        &["rdma_cm connect = 0", "[thread *] ibv_get_cq_event(channel *) -> CQ"],
    );
    let failures: Vec<_> = client.stderr.lines().filter(|it| it.contains("failed with")).collect();
    assert!(failures.iter().all(|it| !it.contains("ibv_get_device_index")), "{failures:?}");
    assert_lines(&server.succeed().stderr, &["ibv_poll_cq(*RDMA_READ 64 B SUCCESS"]);
}

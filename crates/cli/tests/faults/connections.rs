//! Rules about connections, and partitions, with rping and udaddy.

use cordage_testkit::{Command, Fabric};

use crate::{fault, listening, rules};

fn ping(fabric: &Fabric, options: &str) -> Command {
    let options: Vec<_> = options.split_whitespace().collect();
    fabric.run_with(&options, "rping").words("-c -V -C 3 -a 127.0.0.1")
}

#[test]
fn a_listener_rejects_the_request_that_its_rule_picks() {
    let fabric = Fabric::embedded();
    let server = fabric.run_with(&["--fault", "reject:nth=2,reason=3"], "rping").words("-s -P");
    let _server = listening(&fabric, server);
    ping(&fabric, "").succeed();
    ping(&fabric, "").output().assert_contains("RDMA_CM_EVENT_REJECTED, error 3");
    ping(&fabric, "").succeed();
}

#[test]
fn a_question_about_datagrams_is_rejected_too() {
    let fabric = Fabric::embedded();
    let _server = listening(&fabric, fabric.run("udaddy"));
    let client = fabric.run_with(&["--fault", "reject"], "udaddy").words("-s 127.0.0.1");
    client.output().assert_contains("RDMA_CM_EVENT_UNREACHABLE").assert_contains("fired once");
}

#[test]
fn lost_and_late_messages_only_slow_a_connection_down() {
    let fabric = Fabric::embedded();
    let _server = listening(&fabric, fabric.run("rping").words("-s -P"));
    let output = ping(&fabric, "--fault drop:op=cm,nth=1 --fault delay:time=2ms").succeed();
    assert!(!output.assert_contains("nth=1) fired once").stderr.contains("never"), "{output}");
}

#[test]
fn the_managers_calls_fail() {
    let fabric = Fabric::embedded();
    let _server = listening(&fabric, fabric.run("rping").words("-s -P"));
    for call in ["rdma_create_id", "rdma_resolve_addr", "rdma_resolve_route", "rdma_connect"] {
        // After a failure to connect, rping waits for ever for a thread of its own.
        let mut client = ping(&fabric, &format!("--fault fail:call={call},errno=ENETDOWN")).spawn();
        client.wait_for_output(&format!("{call}: Network is down"));
    }
    for call in ["rdma_bind_addr", "rdma_listen"] {
        let server =
            fabric.run_with(&["--fault", &format!("fail:call={call},errno=EPERM")], "rping");
        server
            .words("-s -p 9")
            .output()
            .assert_contains(&format!("{call}: Operation not permitted"));
    }
}

#[test]
fn a_partition_holds_one_host_back_until_it_heals() {
    let fabric = Fabric::embedded();
    let _server = listening(&fabric, fabric.run_with(&["--host", "a"], "rping").words("-s -P"));
    fault(&fabric, "add partition:host=a,peer=b").succeed();
    let mut cut_off = ping(&fabric, "--host b").spawn();
    cut_off.wait_until("it has tried twice", |_| {
        rules(fault(&fabric, "list"))[0]["hits"].as_u64() >= Some(2)
    });
    assert_eq!(fabric.total("messages_sent"), 0);
    ping(&fabric, "--host c").succeed();
    fault(&fabric, "clear").succeed();
    cut_off.succeed();
}

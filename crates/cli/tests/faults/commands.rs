//! Giving rules, and hearing how they fared.

use cordage_testkit::{Fabric, Signal, wait_until};
use serde_json::json;

use crate::{fault, listening, rules};

#[test]
fn a_mistake_stops_the_launch_and_adds_nothing() {
    let fabric = Fabric::embedded();
    let output = fabric.run_with(&["--fault", "rnr", "--fault", "dorp"], "echo").output();
    output.assert_contains("\"dorp\" is no action (did you mean drop?); the choices are fail,");
    assert_eq!((output.status.code(), &*output.stdout), (Some(125), ""));
    let output = fault(&fabric, "add rnr complete:status=late").output();
    assert_eq!(output.assert_contains("the choices are retry-exceeded").status.code(), Some(1));
    fault(&fabric, "clear 9").output().assert_contains("there is no rule 9");
    fault(&fabric, "list --tenant a").output().assert_contains("it has no tenants");
    let many = fault(&fabric, "add").args(["rnr"; 129]).output();
    assert!(!many.assert_contains("128 rules").status.success());
    assert_eq!(fault(&fabric, "list").succeed().stdout, "no rules\n");
}

#[test]
fn a_rules_file_is_read_as_people_save_it() {
    let fabric = Fabric::embedded();
    let write = |bytes: &[u8]| std::fs::write(fabric.scratch().join("rules"), bytes).unwrap();
    let devinfo = fabric.run_with(&["--faults", "rules"], "ibv_devinfo");
    devinfo.clone().output().assert_contains("the rules file \"rules\": No such file");
    write(b"\xef\xbb\xbf# The cable\r\n\r\n Port_Down # is out\r\nCAP: bandwidth = 10 Gbit/s\r\n");
    devinfo
        .clone()
        .succeed()
        .assert_contains("PORT_DOWN")
        .assert_contains("(Port_Down) fired once");
    assert_eq!(fault(&fabric, "add --faults rules").succeed().stdout.lines().count(), 2);
    for (bytes, cause) in [
        (&b"rnr\nrnr:nht=2\n"[..], "line 2: in the rule \"rnr:nht=2\""),
        (b"\xff\xfer\0n\0r\0", "not UTF-8"),
        (b"# nothing\n", "holds no rule"),
        (&vec![b'\n'; 2 << 20], "larger than 1 MiB"),
    ] {
        write(bytes);
        assert_eq!(devinfo.clone().output().assert_contains(cause).status.code(), Some(125));
    }
}

#[test]
fn a_run_is_reported_once_for_all_its_processes() {
    let fabric = Fabric::embedded();
    let options = ["--fault", "fail:call=open_device,process=ibv_devinfo", "--fault", "kill-qp"];
    let script = "ibv_devinfo; ibv_devices; ibv_devinfo; exit 3";
    let output = fabric.run_with(&options, "sh").args(["-c", script]).output();
    let report: Vec<_> = output.stderr.lines().filter(|it| it.starts_with("cordage")).collect();
    let expected = [
        "cordage: fault rule 1 (fail:call=open_device,process=ibv_devinfo) fired 2 times",
        "cordage: warning: fault rule 2 (kill-qp) never fired: nothing matched it",
    ];
    assert_eq!((&report[..], output.status.code()), (&expected[..], Some(3)), "{output}");
    assert!(rules(fault(&fabric, "list")).is_empty());
}

#[test]
fn a_runs_rules_spare_others_and_are_reported_after_a_kill() {
    let fabric = Fabric::embedded();
    let options = ["--fault", "fail:call=rdma_listen,nth=99", "--fault", "port-down"];
    let server = listening(&fabric, fabric.run_with(&options, "rping").arg("-s"));
    fabric.run("ibv_devinfo").succeed().assert_contains("PORT_ACTIVE");
    let listed = json!({
        "id": 2, "tenant": null, "scope": "run", "rule": "port-down", "matches": 1, "hits": 1,
    });
    assert_eq!(rules(fault(&fabric, "list"))[1], listed);
    fault(&fabric, "clear 2")
        .succeed()
        .assert_contains("cleared rule 2 (port-down), which fired once");
    server.signal(Signal::KILL);
    wait_until("the rules are reported", || server.stderr().contains("(port-down) fired once"));
    assert!(server.stderr().contains("nth=99) never fired, though it matched"));
    wait_until("the rules are gone", || rules(fault(&fabric, "list")).is_empty());
}

#[test]
fn a_standing_rule_meets_later_processes_on_the_host_and_device_that_it_names() {
    let fabric = Fabric::embedded();
    fault(&fabric, "add port-down:host=b,device=cordage1").succeed();
    let states = |host| {
        let output = fabric.run_with(&["--host", host, "--devices", "2"], "ibv_devinfo").succeed();
        let lines = output.stdout.lines().filter(|line| line.contains("\tstate:"));
        lines.map(|line| line.contains("PORT_DOWN")).collect::<Vec<_>>()
    };
    assert_eq!([states("a"), states("b")], [[false, false], [false, true]]);
    fault(&fabric, "clear").succeed();
    assert_eq!(states("b"), [false, false]);
}

#[test]
fn shortcuts_stop_for_a_rule_and_for_a_capture_alone() {
    for (options, expected) in [
        (&["--fault", "rnr:host=elsewhere"], true),
        (&["--fault", "rnr"], false),
        (&["--capture", "reads"], false),
    ] {
        let fabric = Fabric::embedded();
        let port = fabric.free_port();
        let arguments = format!("-F -n 200 -p {port}");
        let client = fabric.run("ib_read_lat").words(&arguments).arg("127.0.0.1");
        fabric.run_with(options, "ib_read_lat").words(&arguments).serve(port, client);
        // Yama may forbid them altogether.
        let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        let possible = scope.map_or(true, |scope| scope.trim() == "0");
        assert_eq!(fabric.total("shortcut_operations") > 0, expected && possible, "{options:?}");
    }
}

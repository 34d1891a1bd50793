//! Captures, as Debian's tshark reads them.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;

use cordage_testkit::{Fabric, Signal, have_program, require, wait_until};

use crate::{decode, listening};

const OPCODE: &str = "infiniband.bth.opcode";
const ACKNOWLEDGE: &str = "17";

/// How many packets have each value in their first field.
fn census(packets: &[Vec<String>]) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    packets.iter().for_each(|packet| *counts.entry(&*packet[0]).or_default() += 1);
    counts
}

#[test]
fn both_ends_of_a_connection_share_a_file_and_no_packet_is_in_it_twice() {
    require!(have_program("tshark"), "the test needs tshark");
    let fabric = Fabric::embedded();
    let script = "rping -s -C 2 -S 9001 &
        until cordage status | grep -q listens; do sleep 0.05; done
        cordage run --host b -- rping -c -C 2 -S 9001 -a 127.0.0.1 && wait";
    fabric.run_with(&["--capture", "all"], "sh").args(["-c", script]).succeed();
    let file = fabric.scratch().join("all");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let fields = "infiniband.bth.psn infiniband.lrh.slid infiniband.mad.attributeid \
        infiniband.cm.req.localqpn infiniband.bth.destqp infiniband.reth.dmalen";
    let mut packets = decode(&file, &format!("{OPCODE} {fields}"));
    let messages: Vec<_> = packets.iter().map(|it| &*it[3]).filter(|it| !it.is_empty()).collect();
    for (attribute, what) in
        [("0x0010", "REQ"), ("0x0013", "REP"), ("0x0014", "RTU"), ("0x0015", "DREQ")]
    {
        assert!(messages.contains(&attribute), "no {what} in {messages:?}");
    }
    let client_qp = packets[0][4].clone();
    assert_eq!(packets[0][2], "32776");
    let read = packets.iter().find(|it| it[0] == "12").unwrap();
    assert_eq!((&read[5], &*read[6]), (&client_qp, "9001"));

    // Each round is four SENDs, and a READ and a WRITE of three packets each.
    packets.retain(|it| ![ACKNOWLEDGE, "100"].contains(&&*it[0]));
    let (all, retried) = (packets.len(), fabric.total("retries") + fabric.total("rnr_waits") > 0);
    packets.sort();
    packets.dedup();
    assert!(retried || packets.len() == all);
    let expected =
        [("4", 8), ("6", 2), ("7", 2), ("8", 2), ("12", 2), ("13", 2), ("14", 2), ("15", 2)];
    assert_eq!(census(&packets), expected.into());
}

#[test]
fn a_lost_frame_says_which_rule_lost_it() {
    require!(have_program("tshark"), "the test needs tshark");
    let fabric = Fabric::embedded();
    let port = fabric.free_port();
    let arguments = format!("-n 4 -s 100 -p {port}");
    let options = ["--capture", "lossy", "--fault", "drop:op=send,nth=2"];
    let client = fabric.run_with(&options, "ibv_rc_pingpong").words(&arguments).arg("127.0.0.1");
    fabric.run("ibv_rc_pingpong").words(&arguments).serve(port, client);
    let fields = format!("frame.comment {OPCODE} infiniband.bth.psn frame.packet_flags_direction");
    let packets = decode(&fabric.scratch().join("lossy"), &fields);
    assert_eq!(census(&packets)["lost: fault rule 1"], 1);
    let lost = packets.iter().position(|it| !it[0].is_empty()).unwrap();
    assert!(packets[lost + 1..].iter().any(|it| it[1..] == packets[lost][1..]), "{packets:?}");
    assert!(packets.iter().any(|it| it[3] != packets[lost][3]), "nothing arrived: {packets:?}");
}

#[test]
fn a_running_process_is_captured_until_it_ends() {
    require!(have_program("tshark"), "the test needs tshark");
    let fabric = Fabric::embedded();
    let server = listening(&fabric, fabric.run("udaddy").words("-C 5"));
    let _other = listening(&fabric, fabric.run("rping").words("-s -P -p 9"));
    let mut capture = fabric.cordage().words(&format!("capture --pid {} one", server.id())).spawn();
    capture.wait_for_output("capturing");
    fabric.run("rping").words("-c -C 2 -a 127.0.0.1 -p 9").succeed();
    fabric.run("udaddy").words("-C 5 -s 127.0.0.1").succeed();
    server.succeed();
    let output = capture.succeed();
    let packets = decode(&fabric.scratch().join("one"), "infiniband.mad.attributeid");
    output.assert_contains(&format!("captured {} packets", packets.len()));
    let counts = census(&packets);
    assert_eq!(
        (counts[""], Vec::from_iter(counts.into_keys())),
        (10, vec!["", "0x0017", "0x0018"])
    );
}

#[test]
fn a_stream_is_captured_by_count_by_filter_and_through_a_pipe() {
    require!(have_program("tshark"), "the test needs tshark");
    let fabric = Fabric::embedded();
    let _server = listening(&fabric, fabric.run("rping").arg("-s"));
    let _client =
        fabric.run_with(&["--fault", "delay:time=1ms"], "rping").words("-c -a 127.0.0.1").spawn();
    let pipeline = "cordage capture --count 20 --match op=read - | cat > reads";
    fabric.plain("sh").args(["-c", pipeline]).succeed().assert_contains("captured");
    let mut packets =
        decode(&fabric.scratch().join("reads"), &format!("{OPCODE} infiniband.bth.psn"));
    packets.retain(|it| it[0] != ACKNOWLEDGE);
    assert_eq!(Vec::from_iter(census(&packets).into_keys()), ["12"]);

    let mut capture = fabric.cordage().words("capture stopped").spawn();
    let size = || fabric.scratch().join("stopped").metadata().map_or(0, |it| it.len());
    capture.wait_until("it has written packets", |_| size() > 4096);
    capture.signal(Signal::INT);
    capture.succeed();
    assert!(census(&decode(&fabric.scratch().join("stopped"), OPCODE)).len() >= 5);
    fabric.cordage().words("capture --duration 10ms brief").succeed();
}

#[test]
fn traffic_outlives_a_capture_that_is_killed() {
    let fabric = Fabric::embedded();
    let _server = listening(&fabric, fabric.run("rping").words("-s -P"));
    let mut capture = fabric.cordage().words("capture killed").spawn();
    capture.wait_for_output("capturing");
    capture.kill();
    fabric.run("rping").words("-c -V -C 50 -a 127.0.0.1").succeed();
    let has_socket = || fabric.files().iter().any(|file| file.ends_with("1.tap"));
    assert!(has_socket());
    crate::fault(&fabric, "list").succeed();
    wait_until("its socket is removed", || !has_socket());
}

#[test]
fn what_cannot_be_captured_is_refused_with_the_cause() {
    let fabric = Fabric::embedded();
    for (words, cause) in [
        ("capture --pid 1 out", "no process that you may see has the id 1"),
        ("capture --match po=send out", "capture has no key \"po\""),
        ("capture --duration 5 out", "needs a unit of time"),
        ("capture missing/out", "cannot write the capture \"missing/out\""),
        ("run --capture missing/out true", "cannot write the capture \"missing/out\""),
        ("run --capture /dev/null true", "needs a regular file"),
    ] {
        assert!(!fabric.cordage().words(words).output().assert_contains(cause).status.success());
    }
    let gone = fabric.run_with(&["--capture", "out"], "sh").args(["-c", "rm out; ibv_devinfo"]);
    gone.succeed().assert_contains("is incomplete: No such file");
}

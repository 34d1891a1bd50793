//! Which way a connection goes, and what `cordage status` says of it.

use std::os::unix::fs::PermissionsExt;

use cordage_testkit::{Command, Fabric, Process, is_root, require, wait_until};
use serde_json::Value;

use crate::{PYTHON, assert_accelerated, ends, run, script, totals};

/// An echo server, and a client that has checked it and stays connected.
fn converse(
    fabric: &Fabric,
    [server, client]: [Command; 2],
    port: u16,
    rounds: u32,
) -> [Process; 2] {
    let echo = script(fabric, "echo.py");
    let mut server = server.arg(&echo).words(&format!("serve 127.0.0.1 {port}")).spawn();
    server.wait_for_port(port);
    let mut client = client.arg(&echo).words(&format!("hold 127.0.0.1 {port} {rounds}")).spawn();
    client.wait_for_output("echoed");
    [server, client]
}

#[track_caller]
pub fn assert_path(fabric: &Fabric, port: u16, count: usize, path: &str, reason: &str) {
    let ends = ends(fabric, port);
    let agrees =
        |end: &Value| end["path"] == path && end["reason"].as_str().unwrap().contains(reason);
    assert!(ends.len() == count && ends.iter().all(agrees), "{ends:#?}");
}

#[test]
fn asyncio_takes_a_channel_once_it_is_busy() {
    let fabric = Fabric::embedded();
    let both = || [run(&fabric, PYTHON), run(&fabric, PYTHON)];
    let (quiet, busy) = (fabric.free_port(), fabric.free_port());
    let _quiet = converse(&fabric, both(), quiet, 2);
    assert_path(&fabric, quiet, 2, "tcp", "too little traffic");
    assert_eq!(totals(&fabric), (0, 0));

    // On a crowded machine the ends leave bytes unread, and go by TCP for a while each time.
    let _busy = crate::fabric::converse(&fabric, both(), "127.0.0.1", busy);
    wait_until("both ends have read from the channel", || {
        let has_read = |end: &&Value| end["received_bytes"].as_u64() > Some(0);
        let ends = ends(&fabric, busy);
        ends.iter().filter(has_read).filter(|end| end["path"] == "channel").count() == 2
    });
    assert_accelerated(&fabric, 1, 1);
    wait_until("the text says so too", || {
        let (text, address) = (fabric.cordage().arg("status").succeed(), format!(":{busy} "));
        text.stdout.lines().any(|line| line.contains(&address) && line.contains("channel"))
    });
}

#[test]
fn a_plain_peer_gets_plain_tcp() {
    let fabric = Fabric::embedded();
    for plain in 0..2 {
        let (port, mut both) = (fabric.free_port(), [run(&fabric, PYTHON), run(&fabric, PYTHON)]);
        both[plain] = fabric.plain(PYTHON);
        let _running = converse(&fabric, both, port, 100);
        assert_path(&fabric, port, 1, "tcp", "not under cordage");
    }
    assert_eq!(totals(&fabric), (0, 0));
}

#[test]
fn another_user_gets_plain_tcp_and_cannot_open_a_channel() {
    require!(is_root(), "the test needs a second user");
    let (fabric, stranger) = (Fabric::embedded(), 60_901);
    let (port, home) = (fabric.free_port(), fabric.directory().join("sockets"));
    let own = fabric.scratch().join(format!("home-{stranger}/fabric"));
    // It has a fabric of its own, and then points the library at the first user's channels.
    let client = run(&fabric, "env").env("CORDAGE_FABRIC", own);
    let client = client.arg(format!("CORDAGE_SOCKETS_DIR={}", home.display())).arg(PYTHON);
    let both = [run(&fabric, PYTHON), fabric.as_user(stranger, client)];
    let _running = converse(&fabric, both, port, 100);
    assert_path(&fabric, port, 1, "tcp", "another user");
    assert_eq!(totals(&fabric), (0, 0));
    for entry in home.read_dir().unwrap() {
        let read =
            fabric.as_user(stranger, fabric.plain("cat").arg(entry.unwrap().path())).output();
        assert!(read.stderr.contains("Permission denied"), "{read}");
    }
}

#[test]
fn a_directory_that_others_can_write_and_a_bad_setting_are_refused() {
    let fabric = Fabric::embedded();
    let refused = run(&fabric, "true").env("CORDAGE_SOCKETS_AFTER", "soon").output();
    assert!(refused.stderr.contains("CORDAGE_SOCKETS_AFTER must be a number"), "{refused}");
    run(&fabric, "true").succeed();
    std::fs::set_permissions(fabric.directory().join("sockets"), PermissionsExt::from_mode(0o777))
        .unwrap();
    let refused = run(&fabric, "true").output();
    assert!(refused.stderr.contains("not a directory of this user's alone"), "{refused}");
}

#[test]
fn verbs_and_sockets_work_in_one_process() {
    let fabric = Fabric::embedded();
    let port = fabric.free_port();
    let pingpong = crate::eager(run(&fabric, "ib_send_lat")).words(&format!("-F -n 100 -p {port}"));
    pingpong.clone().serve(port, pingpong.arg("127.0.0.1"));
    fabric.assert_carried(200, 400);
    assert_accelerated(&fabric, 1, 0);
}

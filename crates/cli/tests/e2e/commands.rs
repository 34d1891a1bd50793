//! `cordage status` and `cordage doctor`, and what every command says about a bad fabric directory.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use cordage_testkit::{Command, Fabric, Setup, is_root, require};
use serde_json::{Value, json};

fn pingpong(fabric: &Fabric, options: &str) -> (Command, Command, u16) {
    let port = fabric.free_port();
    let server = fabric.run("ibv_rc_pingpong").words(&format!("-p {port} {options}"));
    (server.clone(), server.arg("127.0.0.1"), port)
}

#[test]
fn status_of_an_unused_fabric_is_empty() {
    let fabric = Fabric::new();
    let status = fabric.status();
    assert_eq!((&status["version"], &status["processes"]), (&json!(1), &json!([])));
    assert_eq!(status["fabric"].as_str(), fabric.directory().to_str());
    assert_eq!(fabric.total("messages_sent"), 0);
    fabric.cordage().arg("status").succeed().assert_contains("0 processes");
}

#[test]
fn status_shows_processes_queue_pairs_peers_and_traffic() {
    let fabric = Fabric::new();
    let (server, client, port) = pingpong(&fabric, "-e -n 2000000000");
    let mut server = server.spawn();
    server.wait_for_port(port);
    let client = client.spawn();
    let sent = |process: &Value| process["traffic"]["messages_sent"].as_u64() > Some(0);
    server.wait_until("both have sent", |_| {
        fabric.status()["processes"]
            .as_array()
            .is_some_and(|all| all.len() == 2 && all.iter().all(sent))
    });

    let processes = &fabric.status()["processes"];
    for (index, me, other) in [(0, &server, &client), (1, &client, &server)] {
        let (process, pair) = (&processes[index], &processes[index]["queue_pairs"][0]);
        assert_eq!(
            (&process["pid"], &process["name"]),
            (&json!(me.id()), &json!("ibv_rc_pingpong"))
        );
        assert_eq!((&pair["type"], &pair["state"]), (&json!("RC"), &json!("RTS")));
        assert_eq!(pair["peer"]["pid"], other.id());
        assert_eq!(pair["peer"]["queue_pair"], processes[1 - index]["queue_pairs"][0]["number"]);
    }
    let text = fabric.cordage().arg("status").succeed();
    text.assert_contains(&format!("ibv_rc_pingpong (pid {})", server.id())).assert_contains("RTS");

    server.kill();
    client.kill();
    assert_eq!(fabric.status()["processes"], json!([]));
    fabric.assert_carried(2, 2 * 4096);
}

#[test]
fn a_process_name_stays_text() {
    const NAME: &str = "a\"\x1b[2J\nb";
    let fabric = Fabric::new();
    let program = fabric.scratch().join(NAME);
    std::os::unix::fs::symlink("/usr/bin/ibv_rc_pingpong", &program).unwrap();
    let port = fabric.free_port();
    let mut server = fabric.run(program).words(&format!("-p {port}")).spawn();
    server.wait_for_port(port);
    assert_eq!(fabric.status()["processes"][0]["name"], NAME);
    let text = fabric.cordage().arg("status").succeed();
    assert!(!text.assert_contains("[2J\\nb").stdout.contains('\x1b'));
}

#[test]
fn port_counters_are_the_fabrics_totals_however_they_are_reached() {
    let fabric = Fabric::new();
    let (server, client, port) = pingpong(&fabric, "-n 10 -s 400");
    server.serve(port, client);
    let counters = "/sys/class/infiniband/cordage0/ports/1/counters";
    for (script, expected) in [
        (format!("cat {counters}/port_xmit_data"), "2000\n"),
        (format!("cd {counters}; cat port_rcv_packets"), "20\n"),
        (format!("sed -n p {counters}/port_xmit_packets"), "20\n"),
        (format!("grep -rh 2000 {counters}"), "2000\n2000\n"),
        ("echo mine >port_rcv_data; cat port_rcv_data".to_owned(), "mine\n"),
    ] {
        assert_eq!(fabric.run("sh").args(["-c", &script]).succeed().stdout, expected, "{script}");
    }
}

#[test]
fn doctor_passes_and_leaves_the_fabric_as_it_was() {
    let fabric = Fabric::new();
    fabric.cordage().arg("doctor").succeed().assert_contains("ok    self-test");
    assert_eq!(fabric.total("messages_sent"), 0);
    assert_eq!(fabric.files().len(), 1);
}

#[test]
fn doctor_notes_a_denied_shortcut() {
    let Some(fabric) = Setup::default().container().start() else { return };
    let output = fabric.cordage().arg("doctor").succeed();
    output.assert_contains("ok    self-test").assert_contains("process_vm_readv is denied");
}

#[track_caller]
fn assert_every_command_refuses(command: Command, message: &str) {
    for (arguments, status) in [("run -- true", 125), ("status", 1), ("doctor", 1)] {
        let output = command.clone().words(arguments).output();
        assert_eq!(output.assert_contains(message).status.code(), Some(status), "{output}");
    }
}

#[test]
fn an_unwritable_fabric_directory_is_refused() {
    let fabric = Fabric::new();
    fabric.plain("mkdir").arg(fabric.directory()).succeed();
    fs::set_permissions(fabric.directory(), fs::Permissions::from_mode(0o500)).unwrap();
    assert_every_command_refuses(fabric.cordage(), "make it writable");
}

#[test]
fn another_users_fabric_directory_is_refused() {
    require!(is_root(), "only root can make a directory for another user");
    let fabric = Fabric::new();
    fs::create_dir(fabric.directory()).unwrap();
    fs::set_permissions(fabric.directory(), fs::Permissions::from_mode(0o777)).unwrap();
    assert_every_command_refuses(fabric.cordage(), "belongs to another user");
}

#[test]
fn a_full_fabric_directory_is_refused() {
    let Some(fabric) = Setup::default().shm_bytes(4096).start() else { return };
    assert_every_command_refuses(fabric.cordage(), "--shm-size");
}

#[test]
fn bad_settings_are_named() {
    let fabric = Fabric::new();
    assert_every_command_refuses(
        fabric.cordage().env("CORDAGE_FABRIC", "/etc/passwd"),
        "/etc/passwd",
    );
    assert_every_command_refuses(fabric.cordage().env("CORDAGE_SHORTCUTS", "maybe"), "on or off");
    let output = fabric.cordage().words("status --jsn").output();
    assert_eq!(output.assert_contains("--json").status.code(), Some(2));
}

//! `cordage daemon` and `cordage policy` as commands, and what the others say under a daemon.

use cordage_testkit::{CProgram, Fabric, Mode, Setup, Signal, is_root, require};
use serde_json::json;

const MODES: [Mode; 3] = [Mode::Direct, Mode::Gate, Mode::Relay];
static REOPEN: CProgram = CProgram::new("reopen", &["crates/cli/tests/c/reopen.c"]);

#[test]
fn check_needs_no_daemon_and_names_a_bad_line() {
    let fabric = Fabric::embedded();
    let check = fabric.policy("check").arg(fabric.config_file());
    fabric.write_config("[tenant.a]\nusers = 1\nrate = '2 Gbit/s'\n");
    check.clone().succeed().assert_contains("valid: 1 tenant");
    fabric.write_config("[tenant.a]\nusers = 1\nrate = 'fast'\n");
    assert_eq!(check.output().assert_contains("line 3").status.code(), Some(1));
}

#[test]
fn what_needs_a_daemon_says_so() {
    let fabric = Fabric::embedded();
    let output = fabric.run_with(&["--mode", "relay"], "true").output();
    assert_eq!(output.assert_contains("needs a daemon").status.code(), Some(125));
    let output = fabric.policy("show").output();
    assert_eq!(output.assert_contains("no daemon answers").status.code(), Some(1));
}

#[test]
fn a_command_is_for_one_tenant_or_one_process() {
    let fabric = Fabric::managed("[tenant.a]\nusers = 1\n");
    for words in ["suspend", "suspend --tenant a --pid 1"] {
        assert_eq!(fabric.policy(words).output().status.code(), Some(2));
    }
    for (command, state) in
        [("suspend", "suspended"), ("cut-off", "cut off"), ("resume", "running")]
    {
        let command = fabric.policy(command).env_remove("CORDAGE_FABRIC");
        command.words("--tenant a --fabric").arg(fabric.directory()).succeed();
        assert_eq!(fabric.tenant("a")["state"], state);
    }
}

#[test]
fn a_tenant_is_no_operator() {
    require!(is_root(), "only root can run programs as another user");
    let fabric = Fabric::managed("");
    let output = fabric.cordage().words("policy reload").output();
    assert_eq!(output.assert_contains("only root").status.code(), Some(1));
}

#[test]
fn doctor_tests_the_daemon_in_each_mode() {
    for mode in MODES {
        let Some(fabric) = Setup::default().start_in(mode) else { continue };
        let output = fabric.cordage().arg("doctor").succeed();
        output.assert_contains("managed by a daemon").assert_contains("ok    self-test");
        output.assert_contains(&format!("mode          {}", mode.name()));
        fabric.assert_carried(4, 128 << 10);
    }
}

#[test]
fn status_shows_modes_tenants_and_gates() {
    for mode in MODES {
        let Some(fabric) = Setup::default().start_in(mode) else { continue };
        let port = fabric.free_port();
        let pingpong = fabric.run("ibv_rc_pingpong").words(&format!("-e -n 2000000000 -p {port}"));
        let mut server = pingpong.clone().spawn();
        server.wait_for_port(port);
        let _client = pingpong.arg("127.0.0.1").spawn();
        let way = if mode == Mode::Gate { "gate" } else { "dedicated" };
        server.wait_until("its link was promoted", |_| {
            fabric.status()["processes"][0]["links"][0][way] == true
        });

        let process = &fabric.status()["processes"][0];
        let shown = ["pid", "mode", "tenant", "registered_bytes"].map(|field| &process[field]);
        assert_eq!(json!(shown), json!([server.id(), mode.name(), "test", 4096]));
        assert_eq!(process["links"][0]["gate"], mode == Mode::Gate);
        assert_eq!(fabric.tenant("test")["account"]["bytes"] == 0, mode == Mode::Direct);
        let text = fabric.cordage().arg("status").succeed();
        text.assert_contains(&format!("tenant test, mode {}, 4.0 KiB registered", mode.name()));
    }
}

#[test]
fn the_device_fails_with_its_daemon_and_opens_again_under_the_next() {
    let fabric = Fabric::managed("");
    let mut program = fabric.run(fabric.stage(REOPEN.path())).spawn();
    program.wait_for_output("opened");
    fabric.kill_daemon();
    program.wait_for_output("failed");
    fabric.start_daemon();
    program.signal(Signal::USR1);
    program.succeed();
}

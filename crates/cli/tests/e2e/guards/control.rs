//! Reloads, the operator's commands, the daemon's privileges and its death.

use std::time::{Duration, Instant};

use cordage_fabric::{AsyncEvent, Mode, Options, Status};
use cordage_link::calls::{Command, Reply, Request, Subject};
use cordage_testkit::{is_root, require, wait_until};
use cordage_transport::frame::Op;

use super::flow::{End, Flow, Verb};
use super::rogue::Rogue;
use super::site::Site;

in_both_modes!(
    a_reload_reaches_running_connections,
    a_tenant_is_suspended_resumed_and_cut_off,
    a_process_is_suspended_resumed_and_cut_off,
    clients_of_a_killed_daemon_get_a_clean_error,
);

const LEN: usize = 16 << 10;
/// The time that a reload may take to reach a connection.
const PROMPT: Duration = Duration::from_millis(100);
/// Longer than all the retries of a connection.
const PATIENCE: Duration = Duration::from_millis(700);
/// A flow of [`LEN`] all but stands still under the first, and runs under the second.
const SLOW: &str = "[tenant.a]\nrate = '100 kbit/s'";
const FAST: &str = "[tenant.a]\nrate = '10 MB/s'";

/// How much `count` grows in a while.
fn growth(during: Duration, count: impl Fn() -> u64) -> u64 {
    let before = count();
    std::thread::sleep(during);
    count() - before
}

fn a_reload_reaches_running_connections(mode: Mode) {
    let Some(site) = Site::start(mode, FAST) else { return };
    let flow = Flow::start(&site.join("a"), &site.join("a"), Verb::Send, LEN);
    flow.advance(20);
    site.await_gates("a", 1);
    site.reload(SLOW);
    let start = Instant::now();
    let passed = growth(5 * PROMPT, || site.account("a").bytes) as f64;
    assert!(passed <= 12_500.0 * start.elapsed().as_secs_f64() + 2.0 * LEN as f64, "{passed}");
    site.reload(FAST);
    flow.advance(200);
    assert_eq!(flow.finish() * LEN as u64, site.account("a").bytes);
}

#[test]
fn a_reload_reaches_connections_that_were_direct() {
    let Some(site) = Site::start(Mode::Direct, "[tenant.a]") else { return };
    // Here the process has to act, and a busy machine may not run it in time. Then it is tried again.
    wait_until("a reload takes hold in time", || {
        let (one, two) = (site.join("a"), site.join("a"));
        let flows =
            [Verb::Send, Verb::Write, Verb::Read].map(|verb| Flow::hasty(&one, &two, verb, LEN));
        flows.iter().for_each(|flow| flow.advance(100));
        let before = site.account("a").bytes;
        site.reload(SLOW);
        std::thread::sleep(PROMPT);
        let late = growth(5 * PROMPT, || flows.iter().map(Flow::completed).sum());
        site.reload("[tenant.a]");
        flows.iter().for_each(|flow| flow.advance(100));
        flows.into_iter().for_each(|flow| _ = flow.finish());
        assert!(site.account("a").bytes >= before + 100 * LEN as u64, "it is still direct");
        late <= 2
    });
}

#[test]
fn a_bad_config_names_its_line_and_changes_nothing() {
    let Some(site) = Site::start(Mode::Relay, FAST) else { return };
    let flow = Flow::start(&site.join("a"), &site.join("a"), Verb::Write, LEN);
    let shown = site.fabric.policy("show").succeed().stdout;
    // Each tenant's socket takes a line.
    site.rewrite(&format!("{SLOW}\n[tenant.b]\nrate = 'brisk'"));
    for command in
        [site.fabric.policy("check").arg(site.fabric.config_file()), site.fabric.policy("reload")]
    {
        assert!(!command.output().assert_contains("line 6").status.success());
    }
    assert_eq!(site.fabric.policy("show").succeed().stdout, shown);
    assert!(!site.directory("b").exists());
    flow.advance(200);
    flow.finish();
}

#[test]
fn a_socket_that_is_in_use_is_not_taken_over() {
    let Some(site) = Site::start(Mode::Relay, "[tenant.a]") else { return };
    let alias = site.fabric.scratch().join("alias");
    std::os::unix::fs::symlink(".", &alias).unwrap();
    for directory in [site.fabric.directory(), &alias.join("a")] {
        let socket = directory.join("daemon.sock");
        site.fabric.write_config(&format!("[tenant.a]\nsocket = {socket:?}"));
        let reload = site.fabric.policy("reload").output();
        assert!(!reload.assert_contains("is in use").status.success());
        site.join("a");
    }
}

fn a_tenant_is_suspended_resumed_and_cut_off(mode: Mode) {
    let config = format!("{FAST}\n[tenant.b]\nrate = '1 MB/s'");
    let Some(site) = Site::start(mode, &config) else { return };
    let device = site.join("a");
    let mut flow = Flow::hasty(&device, &site.join("a"), Verb::Write, LEN);
    let bystander = Flow::start(&site.join("b"), &site.join("b"), Verb::Write, LEN);
    site.await_gates("a", 1);

    site.fabric.policy("suspend --tenant a").succeed();
    bystander.advance(10);
    assert_eq!(growth(PATIENCE, || site.account("a").bytes), 0);
    site.fabric.policy("resume --tenant a").succeed();
    flow.advance(100);

    site.fabric.policy("cut-off --tenant a").succeed();
    assert_ne!(flow.end(), Status::Success);
    wait_until("the device fails", || device.has_failed());
    assert!(site.open("a", None).err().unwrap().to_string().contains("cut off"));
    site.fabric.policy("resume --tenant a").succeed();
    Flow::start(&site.join("a"), &site.join("a"), Verb::Write, LEN).advance(1);
    bystander.finish();
}

fn a_process_is_suspended_resumed_and_cut_off(mode: Mode) {
    require!(is_root(), "only root can run programs as another user");
    let Some(site) = Site::start(mode, &format!("{FAST}\nusers = ['nobody']")) else { return };
    let port = site.fabric.free_port();
    let program = site.fabric.run_with(&["--mode", mode.name()], "ib_send_bw");
    let program = program.words(&format!("-F --events -s {LEN} -n 1000000 -p {port}"));
    let mut server = program.clone().spawn();
    server.wait_for_port(port);
    let client = program.arg("127.0.0.1").spawn();
    // The two programs are the first endpoints.
    let received = || site.snapshot().endpoints[0].traffic.messages_received;
    wait_until("the client sends", || received() > 0);
    site.await_gates("a", 1);
    let pid = site.snapshot().endpoints[1].pid;
    let sibling = Flow::start(&site.join("a"), &site.join("a"), Verb::Write, LEN);

    site.fabric.policy(&format!("suspend --pid {pid}")).succeed();
    wait_until("what had passed has been read", || growth(PATIENCE, received) == 0);
    sibling.advance(100);
    let before = received();
    site.fabric.policy(&format!("resume --pid {pid}")).succeed();
    wait_until("the client goes on", || received() > before + 200);

    site.fabric.policy(&format!("cut-off --pid {pid}")).succeed();
    assert!(!client.output().status.success());
    sibling.advance(100);
    sibling.finish();
}

#[test]
fn only_operators_command_and_a_tenant_sees_only_itself() {
    let config = "[tenant.a]\nusers = ['nobody']\n[tenant.b]";
    let Some(site) = Site::start(Mode::Relay, config) else { return };
    let _devices = [site.join("a"), site.join("b"), site.join("b")];

    // A tenant's own socket makes nobody an operator, not even root.
    let client = Rogue::connect(&site, "b");
    let cut_off = Request::Command(Command::CutOff, Subject::Tenant("a".into()));
    for request in [cut_off, Request::Reload, Request::ShowPolicy { json: false }] {
        assert!(matches!(client.call(&request).0, Reply::Refused(libc::EACCES, _)));
    }
    let seen = cordage_fabric::Fabric::open(&Options::in_directory(site.directory("b")));
    let seen = seen.unwrap().snapshot().unwrap();
    assert_eq!((seen.tenants.len(), &*seen.tenants[0].name, seen.endpoints.len()), (1, "b", 2));

    require!(is_root(), "only root can run programs as another user");
    for words in ["suspend --tenant b", "cut-off --tenant b", "resume --pid 1", "reload", "show"] {
        let output = site.fabric.cordage().arg("policy").words(words).output();
        assert!(!output.assert_contains("only root").status.success());
    }
    let seen = site.fabric.cordage().words("status --json").succeed().stdout;
    let seen: serde_json::Value = serde_json::from_str(&seen).unwrap();
    assert_eq!(seen["tenants"][0]["name"], "a");
    assert_eq!(
        [&seen["tenants"], &seen["processes"]].map(|it| it.as_array().unwrap().len()),
        [1, 1]
    );
    assert_eq!(site.snapshot().endpoints.len(), 3);
}

#[test]
fn the_daemon_keeps_only_what_gates_need() {
    const PERFMON_AND_BPF: &str = "000000c000000000";
    const NONE: &str = "0000000000000000";
    require!(is_root(), "only root has privileges to drop");
    let Some(site) = Site::start(Mode::Gate, &format!("[daemon]\nuser = 1\n{FAST}")) else {
        return;
    };
    let flow = Flow::start(&site.join("a"), &site.join("a"), Verb::Write, LEN);
    site.await_gates("a", 1);
    let pid = site.fabric.with_daemon(|daemon| daemon.id());
    for thread in std::fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
        let status = std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        assert_eq!(["Uid:", "Groups:", "NoNewPrivs:"].map(field), ["1\t1\t1\t1", "", "1"]);
        assert!(field("Gid:").split('\t').all(|group| group != "0"));
        assert_eq!(["CapEff:", "CapPrm:", "CapBnd:"].map(field), [PERFMON_AND_BPF; 3]);
        assert_eq!(["CapInh:", "CapAmb:"].map(field), [NONE; 2]);
    }
    flow.finish();
}

fn clients_of_a_killed_daemon_get_a_clean_error(mode: Mode) {
    let Some(site) = Site::start(mode, FAST) else { return };
    let (device, options) = (site.join("a"), Options::in_directory(site.directory("a")));
    let mut flow = Flow::start(&device, &site.join("a"), Verb::Write, LEN);
    flow.advance(20);
    site.await_gates("a", 1);
    site.fabric.kill_daemon();
    assert_ne!(flow.end(), Status::Success);
    wait_until("the device fails", || {
        !device.events().remove(|event| matches!(event, AsyncEvent::DeviceFailed)).is_empty()
    });
    let error = cordage_fabric::Device::open(&options).err().unwrap().to_string();
    assert!(error.contains("is not running"), "{error}");
    site.fabric.start_daemon();
    assert!(device.reopen().is_err());
    Flow::start(&site.join("a"), &site.join("a"), Verb::Write, LEN).advance(20);
}

#[test]
fn a_killed_daemons_gate_passes_nothing_once_the_next_admits_anybody() {
    let Some(site) = Site::start(Mode::Gate, "[tenant.a]") else { return };
    let (target, rogue) = (End::new(&site.join("a"), 8), Rogue::join(&site, "a"));
    let mut link = rogue.busy_link(&target);
    let header = rogue.header(Op::Write, &target, 8);
    link.deliver(&header, &[0; 8]);

    site.fabric.kill_daemon();
    site.fabric.start_daemon();
    let _first = site.join("a");
    link.send(&header, &[0; 8]);
    assert!(!link.is_taken());
}

#[test]
fn a_user_in_thousands_of_groups_is_served() {
    require!(is_root(), "joining groups takes root");
    let Some(site) = Site::start(Mode::Relay, "") else { return };
    let groups: Vec<_> = (1..=3000).map(|group| group.to_string()).collect();
    let setpriv = site.fabric.plain("setpriv").privileged().args(["--groups", &groups.join(",")]);
    setpriv.arg(env!("CARGO_BIN_EXE_cordage")).arg("status").succeed().assert_contains("Managed");
}

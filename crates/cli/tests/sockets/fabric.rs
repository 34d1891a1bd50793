//! Connections between tenants and between hosts, which go through daemons.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cordage_testkit::{
    Cluster, Command, Fabric, Process, Setup, Signal, have_program, is_root, require, wait_until,
};

use crate::{CASES, PYTHON, eager, ends, run, script};

const USERS: [u32; 2] = [60_911, 60_912];

/// Where the users of a managed fabric keep their channels.
fn homes(fabric: &Fabric) -> Vec<PathBuf> {
    let Ok(folder) = fabric.directory().metadata() else { return Vec::new() };
    let prefix = format!("/dev/shm/cordage-sockets-{:x}-{:x}-", folder.dev(), folder.ino());
    let paths = Path::new("/dev/shm").read_dir().unwrap().flatten().map(|entry| entry.path());
    paths.filter(|path| path.to_string_lossy().starts_with(&prefix)).collect()
}

/// Removes them, which otherwise waits until those users next run something.
struct Tidy<'a>(&'a Fabric);

impl Drop for Tidy<'_> {
    fn drop(&mut self) {
        homes(self.0).into_iter().for_each(|home| _ = std::fs::remove_dir_all(home));
    }
}

/// An echo server, and a client that checks it for ever.
pub fn converse(
    fabric: &Fabric,
    [server, client]: [Command; 2],
    host: &str,
    port: u16,
) -> [Process; 2] {
    let echo = script(fabric, "echo.py");
    let mut server = server.arg(&echo).words(&format!("serve {host} {port}")).spawn();
    server.wait_for_port(port);
    [server, client.arg(&echo).words(&format!("repeat {host} {port} 20")).spawn()]
}

fn await_rounds(client: &mut Process) {
    let before = client.stdout().len();
    client.wait_until("it has echoed more", |client| client.stdout().len() > before + 20);
}

fn await_fabric(fabric: &Fabric, port: u16, count: usize) {
    wait_until("bytes have crossed the fabric both ways", || {
        let ends = ends(fabric, port);
        let busy = |end: &serde_json::Value, name: &str| end[name].as_u64() > Some(600_000);
        let crossed = |end| busy(end, "sent_bytes") && busy(end, "received_bytes");
        ends.len() == count && ends.iter().all(|end| end["path"] == "fabric" && crossed(end))
    });
}

fn tenants(reach: [&str; 2]) -> String {
    let tenant = |name, index: usize| {
        format!("[tenant.{name}]\nusers = [{}]\nreach = [{}]\n", USERS[index], reach[index])
    };
    tenant("a", 0) + &tenant("b", 1)
}

#[test]
fn tenants_are_accounted_and_go_on_by_tcp_or_fail_loudly_without_the_daemon() {
    require!(is_root(), "the test needs two users");
    let fabric = Fabric::managed(&tenants(["'a', 'b'"; 2]));
    let (_tidy, port) = (Tidy(&fabric), fabric.free_port());
    let both = USERS.map(|user| fabric.as_user(user, run(&fabric, PYTHON)));
    let [_server, mut client] = converse(&fabric, both, "127.0.0.1", port);
    await_fabric(&fabric, port, 2);
    await_rounds(&mut client);
    for name in ["a", "b"] {
        assert!(fabric.tenant(name)["account"]["bytes"].as_u64() > Some(600_000));
    }

    fabric.kill_daemon();
    let before = client.stdout().len();
    wait_until("the client has gone on, or has been told", || {
        client.stdout().len() > before + 20 || client.stderr().contains("Error")
    });
    assert!(!client.stderr().contains("AssertionError"), "{}", client.stderr());
}

#[test]
fn tenants_that_do_not_reach_each_other_get_tcp() {
    require!(is_root(), "the test needs two users");
    let fabric = Fabric::managed(&tenants(["'a'", "'b'"]));
    let (_tidy, port) = (Tidy(&fabric), fabric.free_port());
    let both = USERS.map(|user| fabric.as_user(user, run(&fabric, PYTHON)));
    let [_server, mut client] = converse(&fabric, both, "127.0.0.1", port);
    wait_until("status names the policy", || {
        ends(&fabric, port).iter().any(|end| end["reason"].as_str().unwrap().contains("daemon"))
    });
    await_rounds(&mut client);
    assert_eq!(crate::totals(&fabric), (0, 0));
}

#[test]
fn a_tenant_with_a_rate_is_held_to_it_and_loses_nothing() {
    require!(is_root(), "the test needs a second user");
    let limit = "rate = '40 Mbit/s'\nburst = '16 KiB'";
    let fabric = Fabric::managed(&format!("[tenant.a]\nusers = [{}]\n{limit}\n", USERS[0]));
    let (_tidy, port) = (Tidy(&fabric), fabric.free_port());
    // They are one user's, and yet must not share memory.
    let both = [USERS[0]; 2].map(|user| fabric.as_user(user, run(&fabric, PYTHON)));
    let [_server, mut client] = converse(&fabric, both, "127.0.0.1", port);
    await_fabric(&fabric, port, 2);
    let account = |name: &str| fabric.tenant("a")["account"][name].as_u64();
    wait_until("the rate has held bytes back", || account("throttled") > Some(0));
    await_rounds(&mut client);
    wait_until("the account has the bytes", || account("bytes") > Some(1_200_000));
}

#[test]
fn a_home_goes_once_its_fabric_and_its_programs_have() {
    require!(is_root(), "the test needs a user whose homes no other test sweeps");
    let (user, next) = (60_913, Fabric::embedded());
    let sweep = || next.as_user(user, run(&next, "true")).env("CORDAGE_FABRIC", "fabric").succeed();
    let fabric = Fabric::managed("");
    fabric.as_user(user, run(&fabric, "true")).succeed();
    let [home] = &homes(&fabric)[..] else { panic!("{:?}", homes(&fabric)) };
    sweep();
    assert!(home.exists(), "its fabric is still there");

    let script = "import socket, time; socket.socket(); print('open', flush=True); time.sleep(600)";
    let mut holder = fabric.as_user(user, run(&fabric, PYTHON)).args(["-c", script]).spawn();
    holder.wait_for_output("open");
    drop(fabric);
    sweep();
    assert!(home.exists(), "a program still uses it");
    holder.kill();
    // Whoever reads a process's entries in `/proc` keeps its mappings for that long.
    wait_until("the home has gone", || {
        sweep();
        !home.exists()
    });
}

#[test]
fn a_daemon_that_is_stopped_removes_the_home_of_its_own_user() {
    let fabric = Fabric::embedded();
    let mut daemon = fabric.cordage().arg("daemon").spawn();
    daemon.wait_until("it serves", |daemon| daemon.stderr().contains("serving"));
    run(&fabric, "true").succeed();
    assert_eq!(homes(&fabric).len(), 1);
    daemon.signal(Signal::TERM);
    daemon.succeed();
    // Another test's program may be the one that is removing it.
    wait_until("the home has gone", || homes(&fabric).is_empty());
}

#[test]
fn hosts_converse_over_their_trunk() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    let port = cluster[0].free_port();
    let both = [0, 1].map(|host| run(&cluster[host], PYTHON));
    let [_server, mut client] = converse(&cluster[0], both, &cluster.address(0), port);
    await_fabric(&cluster[1], port, 1);
    await_rounds(&mut client);
    cluster[1].assert_carried(2, 600_000);
    cluster[1].cordage().arg("status").succeed().assert_contains("(LID 1)");
}

#[test]
fn a_reader_learns_of_a_reset_that_a_cut_link_has_lost() {
    require!(have_program("nft"), "nft is not installed");
    let Some(cluster) = Cluster::start(2, "") else { return };
    let port = cluster[0].free_port();
    let start = |host: usize, role| {
        let command = run(&cluster[host], PYTHON).arg(script(&cluster[host], "unanswered.py"));
        command.words(&format!("{role} {} {port}", cluster.address(0))).spawn()
    };
    let mut server = start(0, "serve");
    server.wait_for_port(port);
    let client = start(1, "ask");
    await_fabric(&cluster[1], port, 1);
    client.signal(Signal::USR1);
    server.wait_for_output("asked");

    cluster.filter(1, "drop");
    server.signal(Signal::USR1);
    server.wait_for_output("answered");
    cluster[0].kill_daemon();
    // On a crowded machine the answer may have gone by TCP, and is then only late.
    wait_until("the answer is in TCP, or the server has given up", || {
        let queued = cluster[0].plain("ss").words(&format!("-Htn sport = {port}")).succeed().stdout;
        server.has_ended() || queued.split_whitespace().nth(2).is_some_and(|len| len != "0")
    });
    let was_reset = server.has_ended();
    cluster.filter(1, "");
    let ending = client.succeed().stdout;
    assert_eq!(ending, if was_reset { "ended by ConnectionResetError\n" } else { "ended\n" });
}

/// A tenant that may not use `direct` sends even its own connections through the daemon.
#[test]
fn the_cases_hold_through_the_daemon() {
    let setup = Setup::default().shm_bytes(256 << 20);
    let Some(fabric) = setup.start_in(cordage_testkit::Mode::Relay) else { return };
    let cases = "every_name sendfile_keeps sizes_around shutdown_behind close_and_exit a_sleeper_wakes \
        two_threads a_signal_interrupts_or carries_on another_process_is raw_system a_one_shot prefork";
    let command = eager(run(&fabric, fabric.stage(CASES.path()))).env("SETTLE", "1");
    cases.split_whitespace().for_each(|case| _ = command.clone().arg(case).succeed());
    // On a crowded machine, a case can be over before its path has been set up.
    wait_until("the cases' bytes have crossed the fabric", || {
        command.clone().arg("a_sleeper_wakes").succeed();
        crate::totals(&fabric).1 >= 100_000
    });
    fabric.assert_carried(10, 100_000);
}

#[test]
fn a_ring_that_shrinks_does_not_wipe_out_the_bytes_that_follow() {
    let setup = Setup::default().shm_bytes(64 << 20);
    let Some(fabric) = setup.start_in(cordage_testkit::Mode::Relay) else { return };
    eager(run(&fabric, PYTHON)).arg(script(&fabric, "stopped.py")).succeed();
}

#[test]
fn the_daemon_vouches_only_for_a_socket_of_the_caller() {
    require!(is_root(), "the test needs a second user");
    let fabric = Fabric::managed("");
    let options = cordage_fabric::Options::in_directory(fabric.directory());
    let device = cordage_fabric::Device::open(&options).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (near, far) = (socket.local_addr().unwrap(), socket.peer_addr().unwrap());
    let cookie = rustix::net::sockopt::socket_cookie(&socket).unwrap();
    let refusal = |ends, cookie| device.claim_socket(ends, cookie, 7).err().map(|it| it.errno());
    assert_eq!(refusal((near, far), cookie + 1), Some(libc::EACCES));
    assert_eq!(refusal((far, near), cookie), Some(libc::EACCES));

    let claim = device.claim_socket((near, far), cookie, 7).unwrap();
    assert_eq!(device.find_socket((far, near)), Some((device.port().lid, 7)));
    drop(claim);
    assert_eq!(device.find_socket((far, near)), None);

    std::os::unix::fs::fchown(&socket, Some(USERS[0]), None).unwrap();
    assert_eq!(refusal((near, far), cookie), Some(libc::EACCES));
}

#[test]
fn a_forked_child_is_refused_its_parents_daemon() {
    let fabric = Fabric::managed("");
    let options = cordage_fabric::Options::in_directory(fabric.directory());
    let opened = cordage_fabric::Fabric::open(&options).unwrap();
    // SAFETY: the child makes one call, which returns before it takes a lock or allocates.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_refused = matches!(opened.snapshot(), Err(cordage_fabric::Error::Inherited));
        // SAFETY: it ends the child, and has no conditions.
        unsafe { libc::_exit(if is_refused { 7 } else { 1 }) };
    }
    let child = rustix::process::Pid::from_raw(child);
    let ended = rustix::process::waitpid(child, rustix::process::WaitOptions::empty()).unwrap();
    assert_eq!(ended.unwrap().1.exit_status(), Some(7));
    opened.snapshot().unwrap();
}

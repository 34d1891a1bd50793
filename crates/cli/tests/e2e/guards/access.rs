//! Reach, quotas, modes and the operator's function.

use cordage_fabric::{
    Access, CompletionQueueOptions, Device, Mode, Operation, Options, QueuePairOptions, Service,
    Status,
};
use cordage_testkit::{Command, is_root, repository, require, wait_until};

use super::flow::{End, Flow, Verb};
use super::site::Site;

in_both_modes!(
    a_tenant_reaches_itself_alone,
    reach_has_a_direction_and_operations,
    the_operators_function_sees_every_frame,
);

/// The status of one request on a new connection. One that fails must have moved nothing.
fn attempt(from: &Device, to: &Device, len: usize, operation: fn(&End) -> Operation) -> Status {
    let (near, far) = End::connected(from, to, len);
    let (ours, theirs) = (vec![1; len], vec![2; len]);
    near.memory.write(0, &ours);
    far.memory.write(0, &theirs);
    far.pair.post_receive(0, &[far.memory.piece(0..len)]).unwrap();
    near.post(operation(&far), 0..len);
    let status = near.next();
    let untouched = (near.bytes(0..len), far.bytes(0..len)) == (ours, theirs);
    assert_eq!(untouched, status != Status::Success, "{status:?}");
    status
}

fn write(far: &End) -> Operation {
    Operation::Write(far.memory.remote(0))
}

fn read(far: &End) -> Operation {
    Operation::Read(far.memory.remote(0))
}

fn add(far: &End) -> Operation {
    Operation::FetchAdd(far.memory.remote(0), 1)
}

fn a_tenant_reaches_itself_alone(mode: Mode) {
    let Some(site) = Site::start(mode, "[tenant.a]\n[tenant.b]") else { return };
    let a = site.join("a");
    let user = Device::open(&Options::in_directory(site.fabric.directory())).unwrap();
    assert_eq!(attempt(&a, &site.join("a"), 8, write), Status::Success);
    assert_eq!(attempt(&a, &site.join("b"), 8, write), Status::RetryExceeded);
    assert_eq!(attempt(&user, &a, 8, read), Status::RetryExceeded);
    assert!(site.account("a").denied > 0);
}

fn reach_has_a_direction_and_operations(mode: Mode) {
    let config =
        "[tenant.a]\nreach = [{ tenant = 'b', operations = ['send', 'read'] }]\n[tenant.b]";
    let Some(site) = Site::start(mode, config) else { return };
    let (a, b) = (site.join("a"), site.join("b"));
    let flows = [Verb::Send, Verb::Read].map(|verb| Flow::start(&a, &b, verb, 4096));
    site.await_gates("a", 1);
    site.await_gates("b", 1);
    assert_eq!(attempt(&a, &b, 8, write), Status::RetryExceeded);
    assert_eq!(attempt(&a, &b, 8, add), Status::RetryExceeded);
    assert_eq!(attempt(&b, &a, 8, read), Status::RetryExceeded);
    assert!(flows.map(Flow::finish).iter().all(|count| *count > 0));
}

fn the_operators_function_sees_every_frame(mode: Mode) {
    let tenants = "[tenant.a]\nreach = 'b'\n[tenant.b]";
    // The relay runs the function in the kernel too.
    let Some(mut site) = Site::start(Mode::Gate, tenants) else { return };
    site.mode = mode;
    let object = site.fabric.scratch().join("policy.o");
    Command::host("clang")
        .words("-target bpf -mcpu=v3 -O2 -g -ffreestanding -I crates/gate/include -c")
        .arg(repository().join("examples/policy-function/small_writes.c"))
        .arg("-o")
        .arg(&object)
        .succeed();
    let (a, b) = (site.join("a"), site.join("b"));
    let small = Flow::start(&a, &b, Verb::Write, 4096);
    site.await_gates("b", 1);
    assert_eq!(attempt(&a, &b, 4097, write), Status::Success);

    site.reload(&format!("[daemon]\nbpf_policy = {object:?}\n{tenants}"));
    site.await_gates("b", 1);
    assert_eq!(attempt(&a, &b, 4097, write), Status::RetryExceeded);
    small.advance(100);
    small.finish();
}

#[track_caller]
fn assert_refused<T>(result: cordage_fabric::Result<T>, why: &str) {
    let error = result.err().expect("it is refused").to_string();
    assert!(error.contains(why), "{error}");
}

#[test]
fn quotas_hold_for_the_whole_tenant() {
    let config =
        "[tenant.a]\nmax_endpoints = 2\nmax_queue_pairs = 3\nmax_memory = '1 MiB'\n[tenant.b]";
    let Some(site) = Site::start(Mode::Relay, config) else { return };
    let (one, two) = (site.join("a"), site.join("a"));
    assert_refused(site.open("a", None), "2 endpoints");

    let held = [End::new(&one, 512 << 10), End::new(&one, 256 << 10), End::new(&two, 128 << 10)];
    let domain = two.protection_domain().unwrap();
    let queue = two.completion_queue(&CompletionQueueOptions::new(1)).unwrap();
    let pair = || domain.queue_pair(&QueuePairOptions::new(Service::Rc, &queue));
    assert_refused(pair(), "3 queue pairs");
    assert_refused(domain.register((128 << 10) + 1, Access::empty()), "1048576 bytes");
    domain.register(128 << 10, Access::empty()).unwrap();
    End::new(&site.join("b"), 2 << 20);

    drop((held, one));
    wait_until("an endpoint's place is free", || site.open("a", None).is_ok());
    pair().unwrap();
    domain.register(1 << 20, Access::empty()).unwrap();
}

#[test]
fn the_fastest_allowed_mode_is_chosen_and_another_is_refused_with_the_reason() {
    let config =
        "[tenant.free]\n[tenant.limited]\nrate = '1 Gbit/s'\n[tenant.slow]\nmodes = 'relay'";
    let Some(site) = Site::start(Mode::Gate, config) else { return };
    let _devices = ["free", "limited", "slow"].map(|name| site.open(name, None).unwrap());
    let modes: Vec<_> = site.snapshot().endpoints.iter().map(|endpoint| endpoint.mode).collect();
    assert_eq!(modes, [Mode::Direct, Mode::Gate, Mode::Relay]);
    assert_refused(site.open("limited", Some(Mode::Direct)), "it has a rate to enforce");
    assert_refused(site.open("slow", Some(Mode::Gate)), "`modes`");
}

#[test]
fn a_process_that_is_denied_bpf_falls_back_to_the_relay() {
    let config = "[tenant.a]\nusers = ['nobody']\nrate = '1 Gbit/s'";
    require!(is_root(), "only root can run programs as another user");
    let Some(site) = Site::start(Mode::Gate, config) else { return };
    let refused = site.fabric.run_with(&["--mode", "gate"], "ibv_devinfo").deny_bpf().output();
    assert!(!refused.assert_contains("cannot call bpf()").status.success());

    let port = site.fabric.free_port();
    let pingpong =
        site.fabric.run("ibv_rc_pingpong").deny_bpf().words(&format!("-e -n 50 -p {port}"));
    let mut server = pingpong.clone().spawn();
    server.wait_for_port(port);
    assert_eq!(site.snapshot().endpoints[0].mode, Mode::Relay);
    pingpong.arg("127.0.0.1").succeed();
    server.succeed();
    assert_eq!(site.account("a").bytes, 100 * 4096);
}

#[test]
fn a_user_whom_the_policy_refuses_is_shown_nothing() {
    require!(is_root(), "only root can run programs as another user");
    let config = "[daemon]\nother_users = 'refuse'\n[tenant.a]";
    let Some(site) = Site::start(Mode::Relay, config) else { return };
    for command in [site.fabric.run("ibv_devinfo"), site.fabric.cordage().arg("status")] {
        assert!(!command.output().assert_contains("no tenant names this client").status.success());
    }
}

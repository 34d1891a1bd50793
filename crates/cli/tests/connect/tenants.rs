//! Ports and names under a daemon.

use std::sync::Arc;
use std::time::Duration;

use cordage_fabric::dial::{BindOptions, Event};
use cordage_fabric::*;
use cordage_testkit::Fabric;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(50));
const LEN: usize = 100_000;

struct Tenant {
    domain: ProtectionDomain,
    queue: CompletionQueue,
    memory: Arc<Region>,
}

impl Tenant {
    fn options(&self) -> QueuePairOptions<'_> {
        QueuePairOptions::new(Service::Rc, &self.queue)
    }

    fn post(&self, pair: &QueuePair, operation: Operation, len: usize) {
        pair.post_send(&SendRequest::new(0, operation, &[self.memory.piece(0..len)])).unwrap();
    }

    fn status(&self) -> Status {
        self.queue.wait(PATIENCE).unwrap().unwrap().status
    }
}

/// `client` may SEND to `server` and READ from it. Nothing else is allowed between tenants.
fn site() -> (Fabric, [Tenant; 3]) {
    let fabric = Fabric::embedded();
    let reach = "reach = [{ tenant = 'server', operations = ['send', 'read'] }]";
    let tenants = [("server", ""), ("client", reach), ("stranger", "")];
    let section = |(name, more)| {
        let socket = fabric.scratch().join(name).join("daemon.sock");
        format!("[tenant.{name}]\nsocket = {socket:?}\n{more}\n")
    };
    fabric.write_config(&tenants.map(section).concat());
    fabric.start_daemon();
    let tenants = tenants.map(|(name, _)| {
        let device = Device::open(&Options::in_directory(fabric.scratch().join(name))).unwrap();
        let domain = device.protection_domain().unwrap();
        let queue = device.completion_queue(&CompletionQueueOptions::new(8)).unwrap();
        let memory = Arc::new(domain.register(LEN, Access::LOCAL_WRITE).unwrap());
        Tenant { domain, queue, memory }
    });
    (fabric, tenants)
}

#[test]
fn a_port_is_its_tenants_and_only_those_in_reach_can_call_it() {
    let (_fabric, [server, client, stranger]) = site();
    let bound = server.domain.bind(80, &BindOptions::default()).unwrap();
    let taken = stranger.domain.bind(80, &BindOptions::default()).unwrap_err();
    assert_eq!(taken.errno(), libc::EADDRINUSE);
    let refusal = stranger.domain.connect("", 80, &stranger.options()).unwrap_err();
    assert_eq!(refusal.errno(), libc::EACCES, "{refusal}");

    // The server may not READ from the client, so even a long message is sent whole.
    bound.post_receive(0, &[server.memory.piece(0..LEN)]).unwrap();
    let pair = client.domain.connect("", 80, &client.options()).unwrap();
    client.post(&pair, Operation::Send, LEN);
    let Some(Event::Message(caller, got)) = bound.wait(PATIENCE).unwrap() else { panic!() };
    assert_eq!((got.len as usize, client.status()), (LEN, Status::Success));
    assert_eq!(caller.identity().tenant.as_deref(), Some("client"));
    assert_eq!(caller.identity().user, Some(rustix::process::geteuid().as_raw()));
}

#[test]
fn a_published_region_gives_no_more_than_policy_does() {
    let (_fabric, [server, client, stranger]) = site();
    let _publication = server.memory.publish("table", Access::REMOTE).unwrap();
    let taken = client.memory.publish("table", Access::REMOTE).unwrap_err();
    assert_eq!(taken.errno(), libc::EADDRINUSE);
    let refusal = stranger.domain.look_up("", "table", &stranger.options()).unwrap_err();
    assert_eq!(refusal.errno(), libc::EACCES, "{refusal}");

    let found = client.domain.look_up("", "table", &client.options()).unwrap();
    client.post(found.queue_pair(), Operation::Read(found.at(0)), LEN);
    assert_eq!(client.status(), Status::Success);
    client.post(found.queue_pair(), Operation::Write(found.at(0)), 8);
    assert_eq!(client.status(), Status::RetryExceeded);
}

#[test]
fn status_shows_the_pool_and_its_budget() {
    let fabric = Fabric::embedded();
    let program = fabric.stage(cordage_testkit::example("key-value"));
    let node = fabric.plain(program).words("node table 1");
    node.clone().env("CORDAGE_POOL", "lots").output().assert_contains("CORDAGE_POOL must be");
    let mut node = node.env("CORDAGE_POOL", "1.2 MiB").spawn();
    node.wait_for_output("serving");
    let process = &fabric.status()["processes"][0];
    assert_eq!(
        (&process["pool"]["budget_bytes"], &process["dormant"]),
        (&(1 << 20).into(), &1.into())
    );
    fabric.cordage().arg("status").succeed().assert_contains("pool: 0 B of 1.0 MiB in rings");
}

//! Requests that go through an agent.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cordage_agent::{Agent, HostOptions};
use cordage_rpc::*;
use cordage_sched::policy::{Fifo, Shinjuku};
use cordage_sched::{
    Account, Dispatcher, Policy, Scheduler, SchedulerOptions, Task, allowed_cores,
};
use cordage_testkit::wait_until;

use crate::{Site, address};

const HOUR: Duration = Duration::from_secs(3600);
const WHO: u32 = 0;
const HOLD: u32 = 1;
const RELEASE: u32 = 2;
const FAIL: u32 = 3;
const PANIC: u32 = 4;

fn handler() -> impl Fn(&Request) -> Result<Vec<u8>, String> + Send + Sync {
    let released = AtomicBool::new(false);
    move |request| {
        match request.method {
            WHO => {}
            HOLD => {
                while !released.load(SeqCst) {
                    std::hint::spin_loop()
                }
            }
            RELEASE => released.store(true, SeqCst),
            FAIL => return Err("as asked".into()),
            _ => panic!("on purpose"),
        }
        Ok(format!("{:?}", std::thread::current().id()).into())
    }
}

/// Errors come back, and a request from TCP gets past one from the fabric that waits for it.
fn exercise(site: &Site, addresses: &[Address]) {
    let [mut fabric, mut tcp] = [0, 1].map(|transport| site.client(&[addresses[transport]]));
    let held = fabric.send(Request::new(HOLD, []).objective(HOUR)).unwrap();
    assert_eq!(fabric.call(Request::new(FAIL, [])), Err(Error::Application("as asked".into())));
    assert!(matches!(tcp.call(Request::new(PANIC, [])), Err(Error::Failed(_))));
    tcp.call(Request::new(RELEASE, [])).unwrap();
    assert!(matches!(fabric.wait(None), Some((id, Ok(_))) if id == held));
}

#[test]
fn steering_picks_a_free_worker_keeps_keys_apart_and_falls_back() {
    let (site, mut options) = (Site::new(), HostOptions::default());
    options.watchdog = HOUR;
    // A port on the test's own fabric, which no other test can have.
    let (spare, device) = (address("127.0.0.1:7001"), site.device());
    let fallback = move || Server::bind(Some(&device), &ServerOptions::new([spare]));
    let workers = Workers::start(&options, &[allowed_cores()[0]; 2], fallback, handler()).unwrap();
    let host = workers.listen(&site.device(), ([127, 0, 0, 1], 0).into()).unwrap();
    let server = site.server(64);
    let (addresses, mut agent) =
        (server.addresses(), Agent::connect(&site.device(), host, "").unwrap());
    let agent = std::thread::spawn(move || agent.run(&mut Steering::new(server)));
    exercise(&site, &addresses);

    let mut client = site.client(&[addresses[0], spare]);
    let who = [0, 1, 2, 3].map(|key| client.call(Request::new(WHO, []).key(key)).unwrap());
    assert!(who[0] == who[2] && who[1] == who[3] && who[0] != who[1]);

    workers.host().kill_agent();
    agent.join().unwrap();
    wait_until("the fallback serves", || client.call(Request::new(WHO, [])).is_ok());
}

/// Shinjuku, which notes the objectives that it is told.
struct Noting(Shinjuku, Arc<Mutex<Vec<Option<Duration>>>>);

impl Policy for Noting {
    fn push(&mut self, task: Task) {
        self.1.lock().unwrap().push(task.account.objective);
        self.0.push(task);
    }

    fn pop(&mut self, now: Instant) -> Option<Task> {
        self.0.pop(now)
    }

    fn slice(&self, running: &Account) -> Option<Duration> {
        self.0.slice(running)
    }
}

#[test]
fn a_scheduled_request_is_preempted_and_keeps_its_objective() {
    let (site, mut options) = (Site::new(), SchedulerOptions::default());
    options.host.watchdog = HOUR;
    let scheduler = Scheduler::new(&options, Fifo::default).unwrap();
    let host = scheduler.listen(&site.options(), ([127, 0, 0, 1], 0).into()).unwrap();
    let (server, noted) = (site.server(64), Arc::default());
    let (addresses, mut agent) =
        (server.addresses(), Agent::connect(&site.device(), host, "").unwrap());
    let dispatcher = Dispatcher::new(Noting(Shinjuku::default(), Arc::clone(&noted))).prestage(2);
    std::thread::spawn(move || agent.run(&mut Scheduled::new(server, dispatcher)));

    let unserved = site.client(&addresses).call(Request::default()).unwrap_err();
    assert!(unserved.to_string().contains("serves no requests"), "{unserved}");
    serve_on(&scheduler, handler());
    exercise(&site, &addresses);
    // Once as it came, and again from the host when it had been preempted.
    assert!(
        noted.lock().unwrap().iter().filter(|&&objective| objective == Some(HOUR)).count() >= 2
    );
}

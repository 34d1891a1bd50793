//! Agents that are refused, replaced, or fail.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use cordage_agent::*;
use cordage_testkit::wait_until;

use crate::site::{Each, Numbers, Site, next, take};

/// Applies a transaction for each of the resources below `count`, and none twice.
fn drain(queue: &Queue<Numbers>, count: u64) {
    let mut done = BTreeSet::new();
    while done.len() < count as usize {
        let transaction = take(queue);
        assert!(done.insert(transaction.decision));
        let mut queue = queue.lock();
        queue.retract(transaction.decision);
        queue.finish(transaction.ticket, Outcome::Applied(0)).unwrap();
    }
}

#[test]
fn a_hung_agent_is_dismissed_and_the_fallback_does_its_work() {
    let site = Site::new(|options| options.watchdog = Duration::from_millis(20));
    let queue = site.host.create_queue(QueueKind::InPlace);
    // On a busy machine it may be dismissed even before the call returns.
    let _hung = Agent::<Numbers>::connect(&site.device(), site.address, "");
    (0..50).for_each(|resource| _ = queue.lock().publish(resource, 0).unwrap());
    drain(&queue, 50);
    assert_eq!(site.dismissal(), Dismissal::Hung);
}

#[test]
fn an_agent_that_answers_but_never_decides_is_dismissed() {
    let site = Site::new(|options| options.watchdog = Duration::from_millis(200));
    let queue = site.host.create_queue(QueueKind::InPlace);
    queue.lock().expect_decision(true);
    // One that a busy machine made look hung is tried again.
    wait_until("an agent stalls", || {
        if let Ok(mut agent) = Agent::connect(&site.device(), site.address, "") {
            while next(&mut agent).is_ok() {}
        }
        site.dismissal() == Dismissal::Stalled
    });
}

#[test]
fn nonsense_costs_an_agent_its_place_and_leaves_another_host_alone() {
    let other = Site::new(|_| {});
    let foreign = [(); 3].map(|()| other.host.create_queue(QueueKind::InPlace));
    let stamp = [(); 9].map(|()| foreign[2].lock().publish(1, 0).unwrap())[8];
    let _neighbour = other.agent();
    type Talk<'a> = &'a dyn Fn(&mut Agent<Numbers>, QueueId);
    let cases: [(&str, Talk); 3] = [
        ("a queue that does not exist", &|agent, _| _ = agent.create(foreign[2].id(), &[], &1)),
        ("a version that was never published", &|agent, own| _ = agent.create(own, &[stamp], &1)),
        ("more transactions than a queue holds", &|agent, own| {
            (0..=MAX_STAGED).for_each(|_| _ = agent.create(own, &[], &1))
        }),
    ];
    for (what, talk) in cases {
        let site = Site::new(|_| {});
        let queue = site.host.create_queue(QueueKind::InPlace);
        queue.lock().publish(0, 0).unwrap();
        let (mut agent, _) = site.agent();
        talk(&mut agent, queue.id());
        let talker = std::thread::spawn(move || next(&mut agent).err().unwrap());
        drain(&queue, 1);
        let why = Dismissal::Nonsense(what.into());
        assert_eq!(site.dismissal(), why);
        assert!(matches!(talker.join().unwrap(), Error::Dismissed(told) if told == why));
    }
    assert!(other.host.status().attached && foreign[2].lock().poll().is_none());
}

#[test]
fn an_upgraded_agent_is_told_everything_and_its_predecessor_is_ignored() {
    let site = Site::new(|_| {});
    let queue = site.host.create_queue(QueueKind::BatchedAsync);
    let (mut old, _) = site.agent();
    let published: Vec<_> = (0..60_000).map(|n| queue.lock().publish(n, n).unwrap()).collect();
    old.create(queue.id(), &[], &1).unwrap();
    old.commit(queue.id(), Wake::Yes).unwrap();
    assert!(queue.wait_for_wake(None));
    let (_new, stamps) = site.agent();
    assert!(stamps == published);
    assert!(queue.lock().poll().is_none());
    assert_eq!(site.dismissal(), Dismissal::Replaced);
}

#[test]
fn a_wrong_secret_or_protocol_is_refused_by_name() {
    struct Other;
    impl Protocol for Other {
        const NAME: &'static str = "numbers/2";
        type State = ();
        type Message = ();
        type Decision = ();
        type Reply = ();
    }
    let site = Site::new(|options| options.secret = "sesame".into());
    let device = site.device();
    let _right = Agent::<Numbers>::connect(&device, site.address, "sesame").unwrap();
    let error = Agent::<Numbers>::connect(&device, site.address, "sesam").err().unwrap();
    assert!(error.to_string().contains("the secret is wrong"), "{error}");
    let error = Agent::<Other>::connect(&device, site.address, "sesame").err().unwrap();
    assert!(error.to_string().contains("numbers/1"), "{error}");
    assert_eq!((site.host.status().attachments, site.host.status().dismissals), (1, 0));
}

#[test]
fn a_started_agent_works_until_it_dies_or_is_killed() {
    const NAME: &str = "watchdog::a_started_agent_works_until_it_dies_or_is_killed";
    if std::env::var_os("CORDAGE_AGENT_ADDRESS").is_some() {
        Agent::from_env().unwrap().run(&mut Each::default());
        // Only a kill ends it in time.
        return std::thread::sleep(Duration::from_secs(90));
    }
    let site = Site::new(|_| {});
    let queue = site.host.create_queue(QueueKind::InPlace);
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", NAME]).env("CORDAGE_FABRIC", site.directory.path());
    command.stdout(std::process::Stdio::null());
    for why in [Dismissal::Gone, Dismissal::Stopped] {
        let id = site.host.start_agent(&mut command).unwrap();
        wait_until("it attaches", || site.host.status().attached);
        queue.lock().publish(0, 0).unwrap();
        drain(&queue, 1);
        (0..200).for_each(|resource| _ = queue.lock().publish(resource, 0).unwrap());
        let pid = rustix::process::Pid::from_raw(id as i32).unwrap();
        match why {
            Dismissal::Gone => {
                rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap()
            }
            _ => site.host.kill_agent(),
        }
        drain(&queue, 200);
        wait_until("it is dismissed and reaped", || {
            queue.lock().prefetch();
            !site.host.status().attached && rustix::process::test_kill_process(pid).is_err()
        });
        assert_eq!(site.host.status().last_dismissal, Some(why));
    }
}

#[test]
fn an_agent_that_is_behind_still_hears_that_its_host_has_stopped() {
    let site = Site::new(|_| {});
    let (mut agent, _) = site.agent();
    let queue = site.host.create_queue(QueueKind::InPlace);
    // More than the pipe has on its way at once.
    (0..300).for_each(|_| queue.lock().send("x".repeat(4000)).unwrap());
    let end = std::thread::spawn(move || agent.run(&mut Each::default()));
    drop((queue, site.host));
    assert!(matches!(end.join().unwrap(), Error::Dismissed(Dismissal::Stopped)));
}

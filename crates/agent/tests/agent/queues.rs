//! Messages, transactions and outcomes.

use std::time::{Duration, Instant};

use cordage_agent::*;

use crate::site::{Numbers, PATIENCE, Site, next, take};

fn outcome(agent: &mut Agent<Numbers>) -> (TransactionId, Outcome<u64>) {
    loop {
        if let Event::Outcome { transaction, outcome, .. } = next(agent).unwrap() {
            return (transaction, outcome);
        }
    }
}

#[test]
fn every_kind_of_queue_carries_both_ways_in_order() {
    for kind in [QueueKind::InPlace, QueueKind::BatchedAsync, QueueKind::BatchedSync] {
        let site = Site::new(|_| {});
        let queue = site.host.create_queue(QueueKind::InPlace);
        let (mut agent, _) = site.agent();
        queue.set_kind(kind);
        queue.associate(3);
        let id = queue.id();
        // More than the receive buffers hold, and some larger than one of them.
        let text = |n: u64| "x".repeat((n * n % 9000) as usize);
        let remote = std::thread::spawn(move || {
            next(&mut agent).unwrap();
            let told = next(&mut agent).unwrap();
            assert!(matches!(told, Event::Queue { kind: k, core: Some(3), .. } if k == kind));
            for n in 0..400 {
                let event = next(&mut agent).unwrap();
                assert!(matches!(event, Event::Message { message, .. } if message == text(n)));
            }
            let ids: Vec<_> = (0..400).map(|n| agent.create(id, &[], &n).unwrap()).collect();
            agent.commit(id, Wake::No).unwrap();
            for (n, id) in (0..).zip(ids) {
                assert_eq!(outcome(&mut agent), (id, Outcome::Applied(n * 2)));
            }
        });
        (0..400).for_each(|n| queue.lock().send(text(n)).unwrap());
        queue.flush();
        for n in 0..400 {
            let transaction = take(&queue);
            assert_eq!(transaction.decision, n);
            queue.lock().finish(transaction.ticket, Outcome::Applied(n * 2)).unwrap();
        }
        queue.flush();
        remote.join().unwrap();
    }
}

#[test]
fn a_prestaged_transaction_fails_cleanly_once_its_state_has_changed() {
    let site = Site::new(|_| {});
    let queue = site.host.create_queue(QueueKind::InPlace);
    (1..=3).for_each(|resource| _ = queue.lock().publish(resource, 0).unwrap());
    let (mut agent, stamps) = site.agent();
    let mut create = |stamp: &Stamp| agent.create(queue.id(), &[*stamp], &stamp.resource).unwrap();
    let ids: Vec<_> = stamps.iter().map(&mut create).collect();
    agent.commit(queue.id(), Wake::No).unwrap();
    assert!(queue.wait(PATIENCE));
    queue.lock().publish(1, 5).unwrap();
    queue.lock().retract(2);
    assert_eq!(take(&queue).decision, 3);
    assert_eq!(outcome(&mut agent), (ids[0], Outcome::Stale));
    assert_eq!(outcome(&mut agent), (ids[1], Outcome::Stale));
    assert_eq!((site.host.status().stale, site.host.status().attached), (2, true));
}

#[test]
fn only_a_commit_shows_a_transaction_and_only_a_wake_up_interrupts() {
    let site = Site::new(|_| {});
    let [first, second] = [(); 2].map(|()| site.host.create_queue(QueueKind::InPlace));
    let (mut agent, _) = site.agent();
    agent.create(first.id(), &[], &1).unwrap();
    agent.create(second.id(), &[], &2).unwrap();
    agent.commit(second.id(), Wake::No).unwrap();
    assert!(second.wait(PATIENCE));
    assert!(first.lock().poll().is_none());
    assert!(!second.wait_for_wake(Some(Duration::from_millis(5))));
    std::thread::scope(|scope| {
        let sleeper = scope.spawn(|| first.wait_for_wake(PATIENCE));
        agent.commit(first.id(), Wake::Yes).unwrap();
        assert!(sleeper.join().unwrap());
    });
    second.interrupt();
    assert!(!second.wait_for_wake(None));
}

#[test]
fn a_destroyed_queue_takes_its_resources_and_fails_its_transactions() {
    let site = Site::new(|_| {});
    let [doomed, kept] = [(); 2].map(|()| site.host.create_queue(QueueKind::InPlace));
    doomed.lock().publish(9, 0).unwrap();
    let (mut agent, _) = site.agent();
    let id = doomed.id();
    drop(doomed);
    assert!(matches!(next(&mut agent), Ok(Event::Retracted(9))));
    assert!(matches!(next(&mut agent), Ok(Event::QueueDestroyed(queue)) if queue == id));
    let late = agent.create(id, &[], &0).unwrap();
    agent.create(kept.id(), &[], &1).unwrap();
    agent.commit(kept.id(), Wake::No).unwrap();
    assert_eq!(take(&kept).decision, 1);
    assert_eq!(outcome(&mut agent), (late, Outcome::Stale));
}

#[test]
fn nothing_is_seen_before_its_emulated_delay() {
    let delay = Duration::from_millis(30);
    let site = Site::new(|options| options.delay = Delay::uniform(delay));
    let queue = site.host.create_queue(QueueKind::InPlace);
    let (mut agent, _) = site.agent();
    let start = Instant::now();
    queue.lock().send("there".into()).unwrap();
    next(&mut agent).unwrap();
    agent.create(queue.id(), &[], &1).unwrap();
    agent.commit(queue.id(), Wake::No).unwrap();
    assert_eq!(take(&queue).decision, 1);
    assert!(start.elapsed() >= 2 * delay);
}

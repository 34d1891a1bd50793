//! Between an ordinary producer and an ordinary consumer.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use cordage_policy::tables::RECHECK_NS;
use cordage_ring::gate::{DELIVERY_BYTES, MAX_PAYLOAD, Outcome};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};

use super::*;

fn is_ringing(receiver: &Receiver, seconds: i64) -> bool {
    let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
    poll(&mut [PollFd::new(receiver, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

#[test]
fn records_of_every_size_arrive_in_order_over_many_laps() {
    let loader = loader!();
    let mut rig = Rig::new(&loader);
    let mut random = SmallRng::seed_from_u64(1);
    let mut noise = vec![0; 2 * MAX_PAYLOAD];
    random.fill(&mut noise[..]);
    let (mut expected, mut fulls) = (VecDeque::new(), 0);
    for psn in 0..12_000 {
        let len = match random.random_range(0..8) {
            0 => MAX_PAYLOAD,
            1 => random.random_range(0..=MAX_PAYLOAD),
            _ => random.random_range(0..300),
        };
        let payload = &noise[random.random_range(0..MAX_PAYLOAD)..];
        let (tag, header) = (random.random_range(FRAME..=MANAGEMENT), header(Op::Write, psn));
        let [sent, arrives] = [header, stamped(header)].map(|header| match tag {
            MANAGEMENT => (tag, payload[..256].to_vec()),
            _ => frame(tag, header, &payload[..len]),
        });
        expected.push_back(arrives);
        while !push(&mut rig.producer, &sent) {
            if rig.sender.call() == Outcome::Full {
                fulls += 1;
                for _ in 0..random.random_range(1..50) {
                    let Some(record) = rig.pop() else { break };
                    assert!(Some(record) == expected.pop_front());
                }
                assert!(rig.consumer.take_waiter());
            }
        }
    }
    for record in expected {
        assert!(rig.link.is_holding());
        let _ = rig.sender.call();
        assert!(rig.pop() == Some(record));
    }
    assert_eq!((rig.sender.call(), rig.pop(), rig.link.is_holding()), (Outcome::Sent, None, false));
    assert!(fulls > 100 && rig.link.delivered() > 50 * DELIVERY_BYTES as u64);
}

#[test]
fn an_old_payload_does_not_pass_for_a_record() {
    let loader = loader!();
    let mut rig = Rig::new(&loader);
    // This lands on the second line, and is what a record there starts with in the second lap.
    let forged = ((DELIVERY_BYTES as u64 + 64) / 64) << 32 | 1 << 31 | 56;
    rig.stage(&frame(ALIGNED_FRAME, header(Op::Send, 0), forged.as_bytes()));
    while rig.link.delivered() <= DELIVERY_BYTES as u64 {
        assert_eq!(rig.sender.call(), Outcome::Sent);
        assert!(rig.pop().is_some());
        assert_eq!(rig.pop(), None);
        rig.stage_send(0);
    }
}

#[test]
fn a_batch_is_bounded() {
    let loader = loader!();
    let mut rig = Rig::new(&loader);
    (0..65).for_each(|psn| {
        rig.stage(&frame(FRAME, header(Op::Send, psn), &[0; 8][..psn as usize % 2]))
    });
    assert_eq!((rig.sender.call(), rig.link.delivered()), (Outcome::More, 64 * 64));
    assert_eq!((rig.sender.call(), rig.link.delivered()), (Outcome::Sent, 65 * 64));
}

#[test]
fn the_bell_rings_once_a_nap() {
    let loader = loader!();
    let mut rig = Rig::new(&loader);
    let send = |rig: &mut Rig| {
        rig.stage_send(0);
        assert_eq!(rig.sender.call(), Outcome::Sent);
        let rang = is_ringing(&rig.receiver, 0);
        rig.receiver.silence();
        rang
    };
    assert!(!send(&mut rig));
    // More naps than the bell's buffer has room for.
    for _ in 0..1000 {
        rig.receiver.attention().nap();
        assert_eq!([send(&mut rig), send(&mut rig)], [true, false]);
    }
    rig.receiver.attention().nap();
    rig.receiver.attention().attend();
    assert!(!send(&mut rig));
}

#[test]
fn concurrent_callers_deliver_each_record_once_to_a_sleeping_receiver() {
    const RECORDS: u32 = 30_000;
    let loader = loader!();
    let Rig { link: _link, sender, mut producer, receiver, mut consumer } = Rig::new(&loader);
    let record = |header: Header| frame(FRAME, header, &[header.psn as u8; 100]);
    let (done, deadline) = (AtomicBool::new(false), Instant::now() + Duration::from_secs(60));
    let call = || {
        assert!(matches!(sender.call(), Outcome::Sent | Outcome::More | Outcome::Full));
        assert!(Instant::now() < deadline);
    };
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    call();
                }
            });
        }
        scope.spawn(|| {
            for psn in 0..RECORDS {
                while !push(&mut producer, &record(header(Op::Send, psn))) {
                    call();
                }
            }
        });
        for psn in 0..RECORDS {
            let arrived = loop {
                receiver.silence();
                receiver.attention().nap();
                match pop(&mut consumer) {
                    Some(arrived) => break arrived,
                    None => assert!(is_ringing(&receiver, 60)),
                }
            };
            assert_eq!(arrived, record(stamped(header(Op::Send, psn))));
        }
        done.store(true, Relaxed);
    });
    assert_eq!(loader.tables().counters[0].messages.load(Relaxed), u64::from(RECORDS));
}

#[test]
fn demotion_passes_once_and_closes_the_link() {
    let loader = loader!();
    let mut rig = Rig::new(&loader);
    rig.stage_send(0);
    rig.stage(&(DEMOTE, b"free".into()));
    rig.stage(&(DEMOTE, b"ride".into()));
    assert!(!rig.link.is_closed());
    assert_eq!([rig.sender.call(), rig.sender.call()], [Outcome::Closed; 2]);
    assert!(rig.link.is_closed() && !rig.link.is_broken() && rig.link.is_holding());
    assert_eq!(rig.pop().unwrap().0, FRAME);
    assert_eq!([rig.pop(), rig.pop()], [Some((DEMOTE, vec![0; 4])), None]);
    assert!(!rig.link.is_holding());
}

#[test]
fn a_dropped_link_is_revoked_and_gives_back_what_was_not_sent() {
    let loader = loader!();
    let mut rig = Rig::new(&loader);
    rig.stage_send(0);
    assert_eq!(rig.sender.call(), Outcome::Sent);
    rig.stage(&(MANAGEMENT, vec![5; 256]));
    let Rig { link, sender, mut consumer, .. } = rig;
    drop(link);
    assert_eq!(sender.call(), Outcome::Closed);
    assert!(pop(&mut consumer).is_some() && pop(&mut consumer).is_none());
    let mut unsent = sender.into_unsent();
    assert_eq!([pop(&mut unsent), pop(&mut unsent)], [Some((MANAGEMENT, vec![5; 256])), None]);
}

#[test]
fn frames_wait_when_the_lease_runs_out_on_the_real_clock() {
    let loader = loader!();
    let mut rig = Rig::new(&loader);
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_nanos() as u64;
    let held = Outcome::Wait(Duration::from_nanos(RECHECK_NS));
    rig.stage_send(0);
    loader.tables().valid_until.store(now(), Relaxed);
    assert_eq!((rig.sender.call(), rig.pop(), rig.link.is_holding()), (held, None, true));
    loader.tables().valid_until.store(now() + 60_000_000_000, Relaxed);
    assert_eq!(rig.sender.call(), Outcome::Sent);
    assert!(rig.pop().is_some());

    // The program and the tables outlive their loader, but not its lease.
    rig.stage_send(1);
    let end = now() + 1_000_000;
    loader.tables().valid_until.store(end, Relaxed);
    drop(loader);
    cordage_testkit::wait_until("the lease ends", || now() >= end);
    assert_eq!((rig.sender.call(), rig.pop()), (held, None));
}

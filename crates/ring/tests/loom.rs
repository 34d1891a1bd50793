//! Every interleaving of the lock-free protocols.
#![cfg(loom)]

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use cordage_ring::{Attention, Bias, Consumer, Control, Lease, Producer, Renewal, Ring, Ringer};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

/// A ring with room for two empty records.
fn ring() -> (Producer, Consumer) {
    let data: Vec<_> = (0..16).map(|_| AtomicU64::new(0)).collect();
    let memory = Arc::new((Control::default(), data));
    let end = || Ring::new(memory.clone(), |(control, data)| (control, data));
    (end().producer(), end().consumer())
}

fn push(producer: &mut Producer, tag: u8, fill: impl FnOnce()) -> bool {
    let fill = |_: cordage_ring::Space<'_>| {
        fill();
        Ok::<_, Infallible>(())
    };
    producer.push(tag, 0, fill).unwrap().is_some()
}

fn pop(consumer: &mut Consumer) -> bool {
    consumer.pop(|_, _| ()).unwrap().is_some()
}

/// Stands for the two records' payloads, so that loom sees any race on them.
struct Payloads([UnsafeCell<u8>; 2]);
// SAFETY: the ring orders the accesses, which is what the test checks.
unsafe impl Sync for Payloads {}

#[test]
fn payloads_are_neither_read_early_nor_overwritten_early() {
    loom::model(|| {
        let (mut producer, mut consumer) = ring();
        let payloads = Arc::new(Payloads([UnsafeCell::new(9), UnsafeCell::new(9)]));
        let written = payloads.clone();
        let sender = thread::spawn(move || {
            for n in 0..3u8 {
                // SAFETY: loom checks the access.
                let fill = || written.0[usize::from(n % 2)].with_mut(|cell| unsafe { *cell = n });
                while !push(&mut producer, n, fill) {
                    thread::yield_now();
                }
            }
        });
        for n in 0..3u8 {
            // SAFETY: loom checks the access.
            let read = || payloads.0[usize::from(n % 2)].with(|cell| unsafe { *cell });
            loop {
                match consumer.pop(|tag, _| (tag, read())).unwrap() {
                    Some(record) => break assert_eq!(record, (n, n)),
                    None => thread::yield_now(),
                }
            }
        }
        sender.join().unwrap();
    });
}

#[test]
fn a_record_is_seen_or_the_bell_is_rung() {
    loom::model(|| {
        let (mut producer, mut consumer) = ring();
        let attention = Arc::new(Attention::default());
        let theirs = attention.clone();
        let sender = thread::spawn(move || {
            assert!(push(&mut producer, 0, || ()));
            Ringer::default().must_ring(&theirs)
        });
        attention.nap();
        let seen = pop(&mut consumer);
        assert!(sender.join().unwrap() || seen);
    });
}

#[test]
fn room_is_seen_or_the_producer_is_woken() {
    loom::model(|| {
        let (mut producer, mut consumer) = ring();
        while push(&mut producer, 0, || ()) {}
        let receiver = thread::spawn(move || pop(&mut consumer) && consumer.take_waiter());
        producer.await_room();
        let pushed = push(&mut producer, 0, || ());
        assert!(receiver.join().unwrap() || pushed);
    });
}

#[test]
fn an_ended_lease_leaves_doorbells_on() {
    loom::model(|| {
        let shared = Arc::new((Lease::default(), Attention::default()));
        shared.0.renew();
        let theirs = shared.clone();
        let progress = thread::spawn(move || {
            theirs.1.attend();
            if theirs.0.review() == Renewal::Ended {
                theirs.1.nap();
            }
        });
        shared.0.end();
        shared.1.nap();
        progress.join().unwrap();
        assert!(!shared.1.is_attended());
    });
}

#[test]
fn a_favoured_thread_and_another_are_never_inside_together() {
    loom::model(|| {
        let shared =
            Arc::new((Bias::default(), Payloads([UnsafeCell::new(0), UnsafeCell::new(0)])));
        // SAFETY: loom checks the access.
        let touch = |payloads: &Payloads| payloads.0[0].with_mut(|count| unsafe { *count += 1 });
        (0..3).for_each(|_| shared.0.note_turn(1));
        assert!(!shared.0.enter(2) && shared.0.enter(1) && !shared.0.enter(1));
        shared.0.inside.store(0, Release);
        let theirs = shared.clone();
        let favoured = thread::spawn(move || {
            if theirs.0.enter(1) {
                touch(&theirs.1);
                theirs.0.inside.store(0, Release);
            }
        });
        if !shared.0.shut() {
            touch(&shared.1);
        }
        favoured.join().unwrap();
        (0..9).for_each(|_| shared.0.note_turn(2));
        assert!(!shared.0.enter(1) && !shared.0.enter(2));
    });
}

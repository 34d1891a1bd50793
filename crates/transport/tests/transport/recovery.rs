//! Retries, timers, and acknowledgements that are hard to deliver.

use std::time::Duration;

use cordage_transport::Operation::{FetchAdd, Read, Send, Write};
use cordage_transport::Status::*;
use cordage_transport::frame::Op;
use cordage_transport::*;

use crate::host::Frame;
use crate::memory::{NO_KEY, at, sge};
use crate::pair::{MINUTE, Pair, Setup, TIMEOUT};

/// Picks the first frame of a kind.
pub fn first(op: Op) -> impl FnMut(&Frame) -> bool {
    let mut seen = false;
    move |frame| frame.header.op() == Some(op) && !std::mem::replace(&mut seen, true)
}

/// A pair whose second end has taken a SEND and not yet acknowledged it.
fn owing() -> Pair {
    let pair = Setup::default().connect();
    pair.b.post_receive(1, &[]);
    pair.a.post(1, Send, &[]);
    pair.b.accept(&pair.a.take_frame().unwrap());
    assert_eq!((pair.b.owed.get(), pair.b.in_flight()), (Owed::Soon, 0));
    pair
}

#[test]
fn a_silent_peer_gets_each_retry_a_timeout_apart() {
    for retries in 0..=7 {
        let pair = Setup::default().with(|attributes| attributes.retries = retries).connect();
        let tries = u32::from(retries) + 1;
        pair.a.post(1, Send, &[]);
        pair.run_losing(TIMEOUT * tries - Duration::from_nanos(1), |_| true);
        assert_eq!(pair.a.sent(), []);
        pair.run_losing(TIMEOUT * 2, |_| true);
        assert_eq!(pair.a.sent(), [(1, RetryExceeded)]);
        assert_eq!(pair.a.host.frames_sent.get(), tries.into());
        assert_eq!(pair.a.count(Counter::Retries), retries.into());
    }
}

#[test]
fn progress_restores_the_retries() {
    let pair = Setup::default().with(|attributes| attributes.retries = 1).connect();
    for id in 0..5 {
        pair.a.post(id, Write(at(0)), &[]);
        pair.run_losing(MINUTE, first(Op::Write));
        assert_eq!(pair.a.sent(), [(id, Success)]);
    }
}

#[test]
fn timeout_zero_waits_for_ever_but_not_for_a_dead_peer() {
    let pair = Setup::default().with(|attributes| attributes.timeout = 0).connect();
    pair.a.post(1, Send, &[]);
    pair.run_losing(MINUTE, |_| true);
    assert_eq!((pair.a.sent(), pair.a.host.frames_sent.get()), (vec![], 1));
    pair.b.host.own.dead.set(true);
    pair.stall(Duration::from_millis(200));
    assert_eq!(pair.a.sent(), [(1, RetryExceeded)]);
}

#[test]
fn timers_pause_while_the_peer_is_stopped_or_the_link_is_full() {
    for room in [0, 1, 100] {
        let pair = Setup::default().with(|attributes| attributes.retries = 0).connect();
        pair.a.host.room.set(room);
        pair.a.post(1, Write(at(0)), &[sge(0, 10_000)]);
        pair.stall(MINUTE);
        pair.a.host.room.set(100);
        pair.a.resume(true);
        // A tick between the peer's taking the frames and its answer is no timeout either.
        while let Some(frame) = pair.a.take_frame() {
            pair.b.accept(&frame);
        }
        assert!(pair.jump(Duration::MAX));
        pair.settle();
        assert_eq!(pair.a.sent(), [(1, Success)], "room for {room}");
    }
}

#[test]
fn a_gap_is_repaired_without_waiting_for_a_timeout() {
    for (operation, lost) in [(Write(at(0)), Op::Write), (Read(at(0)), Op::Response)] {
        let pair = Setup::default().connect();
        pair.a.post(1, operation, &[sge(0, 20_000)]);
        pair.settle_losing(&mut first(lost));
        assert_eq!((pair.a.sent(), pair.a.count(Counter::Retries)), (vec![(1, Success)], 1));
        assert!(pair.a.bytes(0, 20_000) == pair.b.bytes(0, 20_000));
    }
}

#[test]
fn one_lost_response_costs_one_retry() {
    let pair = Setup::default().connect();
    for id in 0..24 {
        let operation = [Read(at(0)), FetchAdd(at(8), 1), Write(at(16))][id as usize % 3];
        pair.a.post(id, operation, &[sge(0, 8)]);
    }
    pair.settle_losing(&mut first(Op::Response));
    assert_eq!(pair.a.sent(), (0..24).map(|id| (id, Success)).collect::<Vec<_>>());
    assert_eq!((pair.a.count(Counter::Retries), pair.b.count(Counter::Served)), (1, 24));
}

#[test]
fn a_missing_receive_gets_each_retry_after_the_wait_asked_for() {
    for retries in 0..7 {
        let pair = Setup::default().with(|attributes| attributes.rnr_retries = retries).connect();
        pair.b.modify(State::Rts, Mask::RNR_TIMER, |attributes| attributes.rnr_timer = 0).unwrap();
        pair.a.post(1, Send, &[]);
        pair.settle();
        while pair.a.state() == State::Rts {
            assert!(pair.jump(MINUTE));
            pair.settle();
        }
        assert_eq!(pair.a.sent(), [(1, RnrRetryExceeded)]);
        assert_eq!(pair.now(), Duration::from_micros(655_360) * retries.into());
        assert_eq!(pair.a.host.frames_sent.get(), u64::from(retries) + 1);
        assert_eq!(pair.b.state(), State::Rts);
    }
}

#[test]
fn seven_rnr_retries_never_run_out_and_block_nothing_else() {
    let pair = Setup::default().with(|attributes| attributes.retries = 0).connect();
    pair.a.post(1, Operation::WriteWithImmediate(at(0), 5), &[sge(0, 10_000)]);
    pair.run(Duration::from_secs(1));
    pair.b.post(2, Read(at(0)), &[sge(20_000, 8)]);
    pair.settle();
    assert_eq!((pair.a.sent(), pair.b.sent()), (vec![], vec![(2, Success)]));
    assert!(pair.a.count(Counter::RnrWaits) > 1000);
    pair.b.post_receive(3, &[]);
    pair.run(MINUTE);
    assert_eq!((pair.a.sent(), pair.b.received()), (vec![(1, Success)], vec![(3, Success)]));
}

#[test]
fn a_reply_carries_the_acknowledgement() {
    let pair = owing();
    pair.b.post(2, Write(at(0)), &[]);
    pair.b.acknowledge();
    assert_eq!(pair.b.in_flight(), 1);
    pair.a.accept(&pair.b.take_frame().unwrap());
    assert_eq!(pair.a.sent(), [(1, Success)]);
}

#[test]
fn an_owed_acknowledgement_survives_a_full_link_and_teardown() {
    for state in [State::Rts, State::Error, State::Reset] {
        let pair = owing();
        pair.b.host.room.set(0);
        pair.b.acknowledge();
        pair.b.enter(state);
        pair.b.host.room.set(1);
        pair.settle();
        assert_eq!(pair.a.sent(), [(1, Success)], "{state:?}");
    }
}

#[test]
fn so_does_an_owed_nak() {
    for state in [State::Error, State::Reset] {
        let pair = Setup::default().connect();
        pair.b.host.room.set(0);
        pair.a.post(1, Write(Remote { addr: 0, key: NO_KEY }), &[sge(0, 1)]);
        pair.settle();
        pair.b.enter(state);
        pair.b.host.room.set(1);
        pair.settle();
        assert_eq!(pair.a.sent(), [(1, RemoteAccess)], "{state:?}");
    }
}

#[test]
fn a_published_acknowledgement_outlives_its_process() {
    let pair = owing();
    pair.a.host.sees_published_acks.set(true);
    pair.a.post(2, Send, &[]);
    pair.b.host.own.dead.set(true);
    pair.stall(MINUTE);
    assert_eq!(pair.a.sent(), [(1, Success), (2, RetryExceeded)]);
}

#[test]
fn a_chase_finds_the_published_acknowledgement_or_reports_a_stall() {
    for published in [false, true] {
        let (pair, mut stalled) = (owing(), false);
        pair.a.host.sees_published_acks.set(published);
        pair.a.qp.chase(&pair.a.host, |_| stalled = true);
        assert_eq!((pair.a.poll_send().is_some(), stalled), (published, !published));
    }
}

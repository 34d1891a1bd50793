//! The state machine, and what each state does with requests.

use cordage_transport::Operation::{FetchAdd, Read, Send, Write};
use cordage_transport::State::*;
use cordage_transport::Status::{Flushed, LocalProtection, Success};
use cordage_transport::*;

use crate::memory::{NO_KEY, at, sge};
use crate::pair::{MINUTE, Pair, Setup};

const SERVICES: [Service; 3] = [Service::Rc, Service::Uc, Service::Ud];
const STATES: [State; 7] = [Reset, Init, Rtr, Rts, Sqd, Sqe, Error];

/// A pair whose first end is in `state`, if it can get there, and whose second is ready to send.
fn pair_in(service: Service, state: State) -> Option<Pair> {
    let pair = Setup::of(service).create();
    pair.a.raise_to(state);
    pair.b.raise_to(Rts);
    match state {
        Sqd | Error => pair.a.enter(state),
        Sqe => pair.a.post(0, Send, &[Sge { key: NO_KEY, ..sge(0, 1) }]),
        _ => {}
    }
    pair.a.sent();
    assert_eq!(pair.a.state() != state, state == Sqe && service.is_reliable());
    (pair.a.state() == state).then_some(pair)
}

#[test]
fn only_the_specified_transitions_exist() {
    let legal: [&[State]; 7] = [
        &[Reset, Init],
        &[Reset, Init, Rtr, Error],
        &[Reset, Rts, Error],
        &[Reset, Rts, Sqd, Error],
        &[Reset, Rts, Sqd, Error],
        &[Reset, Rts, Error],
        &[Reset, Error],
    ];
    for service in SERVICES {
        for (from, legal) in STATES.into_iter().zip(legal) {
            for to in STATES {
                let Some(Pair { a, .. }) = pair_in(service, from) else { continue };
                let mask = if to as u8 == from as u8 + 1 { a.required(to) } else { Mask::empty() };
                let expected = match legal.contains(&to) {
                    true => (Ok(()), to),
                    false => (Err(Refusal::Transition(from, to)), from),
                };
                assert_eq!((a.modify(to, mask, |_| ()), a.state()), expected, "{service:?}");
            }
        }
    }
}

#[test]
fn a_step_needs_its_attributes_and_takes_no_strangers() {
    for service in SERVICES {
        let Pair { a, .. } = Setup::of(service).create();
        for (state, stranger) in [(Init, Mask::MTU), (Rtr, Mask::SEND_PSN), (Rts, Mask::PEER_QP)] {
            let (before, mask) = (a.qp.query(), a.required(state));
            for bit in mask {
                assert_eq!(a.modify(state, mask - bit, |_| ()), Err(Refusal::Missing(bit)));
            }
            assert_eq!(
                a.modify(state, mask | stranger, |_| ()),
                Err(Refusal::Unexpected(stranger))
            );
            assert_eq!(a.qp.query(), before);
            a.raise_to(state);
        }
    }
}

#[test]
fn a_value_out_of_range_changes_nothing() {
    type Change = fn(&mut Attributes);
    let changes: [(State, Change); 8] = [
        (Init, |attributes| attributes.port = 2),
        (Init, |attributes| attributes.pkey_index = 1),
        (Rtr, |attributes| attributes.rnr_timer = 32),
        (Rtr, |attributes| attributes.max_peer_reads = MAX_READS + 1),
        (Rts, |attributes| attributes.timeout = 32),
        (Rts, |attributes| attributes.retries = 8),
        (Rts, |attributes| attributes.rnr_retries = 8),
        (Rts, |attributes| attributes.max_reads = MAX_READS + 1),
    ];
    for (state, change) in changes {
        let Pair { a, .. } = pair_in(Service::Rc, STATES[state as usize - 1]).unwrap();
        let before = a.qp.query();
        assert!(matches!(a.modify(state, a.required(state), change), Err(Refusal::Invalid(_))));
        assert_eq!(a.qp.query(), before);
    }
}

#[test]
fn each_state_refuses_holds_flushes_or_carries_out_requests() {
    for service in SERVICES {
        for state in STATES {
            let Some(pair) = pair_in(service, state) else { continue };
            let receive = pair.a.qp.post_receive(&pair.a.host, 1, &[sge(0, 40)]);
            let send = pair.a.submit(pair.a.request(2, Send, &[]));
            pair.b.post_receive(3, &[sge(0, 40)]);
            pair.b.post(4, Send, &[]);
            pair.settle();
            let refused = Err(Refusal::State(state));
            let expected = match state {
                Reset => (refused, None, refused, None),
                Init => (Ok(()), None, refused, None),
                Rtr => (Ok(()), Some((1, Success)), refused, None),
                Rts => (Ok(()), Some((1, Success)), Ok(()), Some((2, Success))),
                Sqd => (Ok(()), Some((1, Success)), Ok(()), None),
                Sqe => (Ok(()), Some((1, Success)), Ok(()), Some((2, Flushed))),
                Error => (Ok(()), Some((1, Flushed)), Ok(()), Some((2, Flushed))),
            };
            let actual = (receive, pair.a.received().pop(), send, pair.a.sent().pop());
            assert_eq!(actual, expected, "{service:?} in {state:?}");
            let established = state == Rtr && service != Service::Ud;
            assert_eq!(pair.a.events(), Vec::from_iter(established.then_some(Event::Established)));
        }
    }
}

#[test]
fn a_malformed_request_is_refused_alone_and_a_batch_as_a_whole() {
    let Pair { a, .. } = Setup::default().connect();
    let inline = |operation, parts| SendRequest {
        payload: Payload::Inline(parts),
        ..a.request(1, operation, &[])
    };
    let (five, short) = ([sge(0, 1); 5], [sge(0, 7)]);
    for request in [
        a.request(1, Send, &five),
        a.request(1, FetchAdd(at(0), 1), &short),
        inline(Send, &[&[0; 512], &[0]]),
        inline(Read(at(0)), &[]),
        SendRequest { target: Target::Xrc(1), ..a.request(1, Send, &[]) },
    ] {
        assert!(matches!(a.submit(request), Err(Refusal::Invalid(_))), "{request:?}");
        assert!(a.qp.post_batch(&a.host, [a.request(0, Send, &[]), request].into_iter()).is_err());
    }
    let batch = |count| a.qp.post_batch(&a.host, (0..count).map(|id| a.request(id, Send, &[])));
    assert!(matches!(batch(33), Err(Refusal::Full(_))));
    assert_eq!((a.state(), a.in_flight()), (Rts, 0));
    assert_eq!((batch(32), a.in_flight()), (Ok(()), 32));

    for (service, operation) in [(Service::Uc, Read(at(0))), (Service::Ud, Write(at(0)))] {
        let Pair { a, .. } = Setup::of(service).connect();
        assert!(matches!(a.submit(a.request(1, operation, &[])), Err(Refusal::Invalid(_))));
    }
}

#[test]
fn a_drain_finishes_what_has_started_and_holds_the_rest() {
    let pair = Setup::default().connect();
    pair.a.host.room.set(1);
    pair.a.post(1, Write(at(0)), &[sge(0, 10_000)]);
    pair.a.post(2, Write(at(0)), &[]);
    pair.a
        .modify(Sqd, Mask::NOTIFY_DRAINED, |attributes| attributes.notify_drained = true)
        .unwrap();
    assert_eq!((pair.a.qp.query().draining, pair.a.events()), (true, vec![]));
    pair.run(MINUTE);
    assert_eq!((pair.a.qp.query().draining, pair.a.events()), (false, vec![Event::Drained]));
    assert_eq!(pair.a.sent(), [(1, Success)]);
    pair.a.enter(Rts);
    pair.settle();
    pair.a.enter(Sqd);
    assert_eq!((pair.a.sent(), pair.a.events()), (vec![(2, Success)], vec![]));
}

#[test]
fn an_unreliable_connection_recovers_from_an_error_in_mid_message() {
    let pair = Setup::of(Service::Uc).connect();
    pair.b.post_receive(1, &[sge(0, 20_000)]);
    pair.a.post(1, Send, &[sge(0, 10_000), Sge { key: NO_KEY, ..sge(0, 1) }]);
    pair.a.post(2, Send, &[]);
    assert_eq!((pair.a.sent(), pair.a.state()), (vec![(1, LocalProtection), (2, Flushed)], Sqe));
    pair.a.enter(Rts);
    pair.a.post(3, Send, &[sge(7, 5000)]);
    pair.settle();
    assert_eq!((pair.a.sent(), pair.b.received()), (vec![(3, Success)], vec![(1, Success)]));
    assert!(pair.b.bytes(0, 5000) == pair.a.bytes(7, 5000));
}

#[test]
fn a_flush_reports_every_request_once_and_in_order() {
    let pair = Setup::default().connect();
    let (b, list) = (&pair.b, [sge(0, 10_000)]);
    let post = |id| {
        b.post_receive(id, &list);
        b.submit(SendRequest { flags: SendFlags::empty(), ..b.request(id, Send, &list) }).unwrap();
    };
    b.host.room.set(4);
    (0..4).for_each(post);
    // The first receive is half filled, and the sends are sent, half sent and not started.
    pair.a.post(0, Send, &list);
    b.accept(&pair.a.take_frame().unwrap());
    b.enter(Error);
    post(4);
    pair.run(MINUTE);
    let flushed: Vec<_> = (0..5).map(|id| (id, Flushed)).collect();
    assert_eq!((b.sent(), b.received()), (flushed.clone(), flushed));
}

#[test]
fn an_error_takes_nothing_more_from_a_shared_receive_queue() {
    let pair = Setup { shared_receives: true, ..Setup::default() }.connect();
    (0..2).for_each(|id| pair.b.post_receive(id, &[sge(0, 10_000)]));
    pair.a.post(0, Send, &[sge(0, 10_000)]);
    pair.b.accept(&pair.a.take_frame().unwrap());
    pair.b.enter(Error);
    pair.b.enter(Error);
    assert_eq!(
        (pair.b.received(), pair.b.events()),
        (vec![(0, Flushed)], vec![Event::LastReceive])
    );
    assert_eq!(pair.b.host.shared.borrow().waiting(), 1);
}

#[test]
fn a_reset_forgets_everything() {
    let pair = Setup::default().connect();
    pair.a.post_receive(1, &[]);
    (0..32).for_each(|id| pair.a.post(id, Send, &[]));
    pair.settle();
    for end in pair.ends() {
        end.enter(Reset);
        assert_eq!(end.qp.query(), Attributes::default());
        end.raise_to(Rts);
    }
    pair.a.post_receive(2, &[]);
    pair.b.post(3, Send, &[]);
    pair.a.post(4, Write(at(0)), &[]);
    pair.run(MINUTE);
    assert_eq!((pair.a.sent(), pair.a.received()), (vec![(4, Success)], vec![(2, Success)]));
}

//! Each error status, and what it does to both ends.

use cordage_transport::Operation::{FetchAdd, Read, Send, Write};
use cordage_transport::Status::*;
use cordage_transport::*;

use crate::memory::{DOMAIN, HOLLOW, KEY, NO_KEY, at, sge};
use crate::pair::{MINUTE, Pair, Setup};

const OTHER: u32 = 0x300;

/// Posts a request between two sound ones, and checks that it alone fails, with `status`.
#[track_caller]
fn fails(pair: &Pair, operation: Operation, list: &[Sge], status: Status) {
    let before = pair.b.arena().bytes.clone();
    pair.a.post_receive(9, &[]);
    pair.a.post(1, Read(at(0)), &[sge(0, 8)]);
    pair.a
        .submit(SendRequest { flags: SendFlags::empty(), ..pair.a.request(2, operation, list) })
        .unwrap();
    pair.a.post(3, Write(at(0)), &[sge(100, 8)]);
    pair.settle();
    assert_eq!(pair.a.sent(), [(1, Success), (2, status), (3, Flushed)], "{operation:?}");
    assert_eq!((pair.a.state(), pair.a.received()), (State::Error, vec![(9, Flushed)]));
    assert!(pair.b.arena().bytes == before, "{operation:?} changed the memory");
    assert_eq!(pair.a.count(Counter::BytesPushed) + pair.b.count(Counter::BytesAccepted), 0);
}

#[test]
fn local_errors_wait_their_turn_and_leave_the_peer_alone() {
    let (huge, access) = (Sge { addr: 0, len: MAX_MESSAGE, key: HOLLOW }, Access::REMOTE);
    let bind = Bind { window: 0x500, tag: 1, region: NO_KEY, addr: 0, len: 1, access };
    let cases: [(_, &[Sge], _); 6] = [
        (Send, &[Sge { key: NO_KEY, ..sge(0, 1) }], LocalProtection),
        (Write(at(0)), &[sge(0, 8), sge(65_535, 2)], LocalProtection),
        (Send, &[huge, sge(0, 1)], LocalLength),
        (Read(at(0)), &[huge, huge], LocalLength),
        (Operation::Bind(bind), &[], WindowBind),
        (Operation::Invalidate(KEY), &[], WindowBind),
    ];
    for (operation, list, status) in cases {
        let pair = Setup::default().connect();
        fails(&pair, operation, list, status);
        assert_eq!((pair.b.state(), pair.b.events()), (State::Rts, vec![]));
    }
}

#[test]
fn a_fetch_needs_a_writable_buffer() {
    for operation in [Read(at(0)), FetchAdd(at(0), 1)] {
        let pair = Setup::default().connect();
        pair.a.arena().register(OTHER, 0..8, Access::empty());
        pair.a.post(1, operation, &[Sge { key: OTHER, ..sge(0, 8) }]);
        pair.settle();
        assert_eq!(pair.a.sent(), [(1, LocalProtection)]);
    }
}

#[test]
fn a_wrong_key_range_right_or_domain_is_an_access_error() {
    type Make = fn(Remote) -> Operation;
    let operations: [(Make, _, _); 4] = [
        (Write, 10_000, Access::REMOTE_WRITE),
        (Read, 10_000, Access::REMOTE_READ),
        (|at| FetchAdd(at, 1), 8, Access::REMOTE_ATOMIC),
        (|at| Operation::AtomicWrite(at, 1), 8, Access::REMOTE_WRITE),
    ];
    for (make, len, need) in operations {
        let (all, end) = (Access::all(), 8 + u64::from(len));
        for (key, addr, end, access, domain) in [
            (NO_KEY, 8, end, all, DOMAIN),
            (OTHER, 0, end, all, DOMAIN),
            (OTHER, 8, end - 1, all, DOMAIN),
            (OTHER, u64::MAX - 7, end, all, DOMAIN),
            (OTHER, 8, end, all - need, DOMAIN),
            (OTHER, 8, end, all, DOMAIN + 1),
        ] {
            let pair = Setup::default().connect();
            pair.b.arena().register(OTHER, 8..end, access).domain = domain;
            fails(&pair, make(Remote { addr, key }), &[sge(0, len)], RemoteAccess);
            assert_eq!((pair.b.state(), pair.b.events()), (State::Error, vec![Event::AccessError]));
        }
    }
}

#[test]
fn a_request_that_the_peer_does_not_accept_is_invalid() {
    let only_reads = Setup::default().with(|attributes| attributes.access = Access::REMOTE_READ);
    for (setup, operation) in [
        (only_reads, Write(at(0))),
        (only_reads, FetchAdd(at(0), 1)),
        (Setup::default(), FetchAdd(at(4), 1)),
    ] {
        let pair = setup.connect();
        fails(&pair, operation, &[sge(0, 8)], RemoteInvalidRequest);
        assert_eq!((pair.b.state(), pair.b.events()), (State::Error, vec![Event::RequestError]));
    }
}

#[test]
fn ends_with_different_mtus_exchange_only_single_packets() {
    let mut pair = Setup::default().create();
    pair.b.attributes.mtu = Mtu::B256;
    pair.ends().into_iter().for_each(|end| end.raise_to(State::Rts));
    fails(&pair, Write(at(0)), &[sge(0, 257)], RemoteInvalidRequest);
}

#[test]
fn more_reads_than_the_peer_allows_are_invalid() {
    let pair = Setup::default().with(|attributes| attributes.max_peer_reads = 2).connect();
    pair.b.host.room.set(0);
    (1..=3).for_each(|id| pair.a.post(id, Read(at(0)), &[sge(0, 8)]));
    pair.settle();
    pair.b.host.room.set(1);
    pair.settle();
    assert_eq!(pair.a.sent(), [(1, Success), (2, Success), (3, RemoteInvalidRequest)]);
}

#[test]
fn a_faulty_receive_fails_at_both_ends() {
    for (operation, len, buffer, theirs, ours) in [
        (Send, 9, sge(0, 8), LocalLength, RemoteInvalidRequest),
        (Send, 8, Sge { key: NO_KEY, ..sge(0, 8) }, LocalProtection, RemoteOperation),
        (Operation::SendWithInvalidate(KEY), 0, sge(0, 8), LocalAccess, RemoteAccess),
        (Operation::WriteWithImmediate(at(1 << 16), 0), 8, sge(0, 8), LocalAccess, RemoteAccess),
    ] {
        let pair = Setup::default().connect();
        pair.b.post_receive(1, &[buffer]);
        pair.b.post_receive(2, &[sge(0, 100)]);
        fails(&pair, operation, &[sge(0, len)], ours);
        assert_eq!(pair.b.received(), [(1, theirs), (2, Flushed)]);
        assert_eq!((pair.b.state(), pair.b.events()), (State::Error, vec![]));
    }
}

#[test]
fn a_region_that_goes_away_fails_the_transfer_in_progress() {
    for operation in [Read(at(0)), Write(at(0))] {
        let pair = Setup::default().connect();
        pair.b.host.room.set(1);
        pair.a.post(1, operation, &[sge(0, 20_000)]);
        pair.b.accept(&pair.a.take_frame().unwrap());
        pair.b.arena().regions.remove(&KEY);
        pair.settle();
        assert_eq!((pair.a.sent(), pair.b.state()), (vec![(1, RemoteAccess)], State::Error));
    }
}

#[test]
fn a_response_of_the_wrong_length_is_bad() {
    let pair = Setup::default().connect();
    pair.a.post(1, Read(at(0)), &[sge(0, 8)]);
    pair.b.accept(&pair.a.take_frame().unwrap());
    let mut response = pair.b.take_frame().unwrap();
    response.payload.push(0);
    pair.a.accept(&response);
    assert_eq!(pair.a.sent(), [(1, BadResponse)]);
}

#[test]
fn an_overrun_completion_queue_is_fatal() {
    for side in 0..2 {
        let pair = Setup::default().connect();
        let end = pair.ends()[side];
        end.host.completion_room.set(1);
        for id in 1..=3 {
            pair.b.post_receive(id, &[]);
            pair.a.post(id, Send, &[]);
        }
        pair.run(MINUTE);
        assert_eq!((end.state(), end.events()), (State::Error, vec![Event::Fatal]));
    }
}

#[test]
fn an_unknown_shared_receive_queue_is_invalid() {
    let pair = Setup::of(Service::XrcSend).connect();
    pair.a.submit(SendRequest { target: Target::Xrc(1), ..pair.a.request(1, Send, &[]) }).unwrap();
    pair.settle();
    assert_eq!(pair.a.sent(), [(1, RemoteInvalidRequest)]);
}

//! What a queue pair does otherwise when its frames become packets.

use cordage_transport::frame::{Flags, Op};
use cordage_transport::*;

use crate::memory::KEY;
use crate::pair::{MINUTE, Pair, Setup};

const WINDOW: u32 = 64 << 10;
const START: Remote = Remote { addr: 0, key: KEY };

pub fn on_wire(setup: &Setup, window: u32) -> Pair {
    let pair = setup.create();
    for end in pair.ends() {
        end.host.wire.set(Some((window, setup.attributes.mtu)));
        end.raise_to(State::Rts);
    }
    pair
}

fn large() -> (Pair, [Sge; 1]) {
    let setup = Setup { memory: 4 << 20, ..Setup::default() };
    (on_wire(&setup, WINDOW), [Sge { addr: 0, len: 4 << 20, key: KEY }])
}

/// Carries all that is on its way, and its answers. Returns the packets of each direction.
fn round_trip(pair: &Pair) -> [usize; 2] {
    [(&pair.a, &pair.b), (&pair.b, &pair.a)].map(|(from, to)| {
        from.acknowledge();
        let packets: Vec<_> = std::iter::from_fn(|| from.take_frame()).collect();
        packets.iter().for_each(|packet| to.accept(packet));
        packets.len()
    })
}

#[test]
fn the_window_opens_to_its_limit_and_halves_at_a_loss() {
    let (pair, list) = large();
    pair.a.post(1, Operation::Write(START), &list);
    let flights: Vec<_> = (0..40).map(|_| round_trip(&pair)[0]).collect();
    assert_eq!((flights[0], flights.iter().max(), flights[39]), (16, Some(&64), 64));
    pair.a.take_frame();
    round_trip(&pair);
    assert_eq!(round_trip(&pair)[0], 32);
    pair.run(MINUTE);
    assert_eq!(pair.a.sent(), [(1, Status::Success)]);
}

#[test]
fn a_read_is_asked_for_in_pieces_that_fit_the_window() {
    let (pair, list) = large();
    pair.a.post(1, Operation::Read(START), &list);
    assert_eq!((0..40).map(|_| round_trip(&pair)).max(), Some([4, 64]));
    pair.run(MINUTE);
    assert_eq!(pair.a.sent(), [(1, Status::Success)]);
    assert!(pair.a.arena().bytes == pair.b.arena().bytes);
}

#[test]
fn every_message_asks_for_an_acknowledgement_which_counts_them() {
    let pair = on_wire(&Setup::default(), WINDOW);
    for id in 1..=3 {
        pair.b.post_receive(id, &[]);
        let request = pair.a.request(id, Operation::Send, &[]);
        pair.a.submit(SendRequest { flags: SendFlags::empty(), ..request }).unwrap();
        let packet = pair.a.take_frame().unwrap();
        assert!(packet.header.flags.contains(Flags::ACK_REQUEST));
        pair.b.accept(&packet);
    }
    // A request in the other direction has no room for it.
    pair.b.post(1, Operation::Send, &[]);
    pair.b.take_frame();
    pair.b.acknowledge();
    let answer = pair.b.take_frame().unwrap().header;
    assert_eq!((answer.op(), answer.total), (Some(Op::Ack), 3));
}

#[test]
fn an_atomic_write_is_answered_by_an_empty_response() {
    let pair = on_wire(&Setup::default(), WINDOW);
    pair.a.post(1, Operation::AtomicWrite(START, 7), &[]);
    pair.b.accept(&pair.a.take_frame().unwrap());
    let answer = pair.b.take_frame().unwrap();
    assert_eq!((answer.header.op(), answer.payload.len()), (Some(Op::Response), 0));
    pair.a.accept(&answer);
    assert_eq!(pair.a.sent(), [(1, Status::Success)]);
    assert_eq!(pair.b.bytes(0, 8), 7u64.to_ne_bytes());
}

#[test]
fn a_send_that_outgrows_its_receive_fails_both() {
    let pair = on_wire(&Setup::default(), WINDOW);
    pair.b.post_receive(1, &[Sge { addr: 0, len: 2048, key: KEY }]);
    pair.a.post(2, Operation::Send, &[Sge { addr: 0, len: 2049, key: KEY }]);
    pair.settle();
    assert_eq!(pair.b.received(), [(1, Status::LocalLength)]);
    assert_eq!(pair.a.sent(), [(2, Status::RemoteInvalidRequest)]);
}

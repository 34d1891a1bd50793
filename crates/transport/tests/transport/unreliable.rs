//! Unreliable connections and datagrams.

use cordage_transport::Status::{LocalLength, Success};
use cordage_transport::*;
use rand::Rng;
use rand::rngs::SmallRng;

use crate::for_seeds;
use crate::memory::{NO_KEY, at, sge};
use crate::model::length;
use crate::pair::{LIDS, MINUTE, NUMBERS, QKEY, Setup};
use crate::simulation::{change_link, random_setup};

/// Exactly the messages that lost no frame arrive: whole, in order and in consecutive receives.
fn lose_frames(random: &mut SmallRng, service: Service, most: u32, header: u32) {
    const MESSAGES: u32 = 30;
    const ROOM: u32 = 20_000;
    let mut setup = random_setup(random, service);
    (setup.memory, setup.capacity.sends) = ((MESSAGES * ROOM) as usize, MESSAGES);
    let pair = setup.connect();
    change_link(random, &pair.a);
    let lens: Vec<_> = (0..MESSAGES).map(|_| length(random, most)).collect();
    for (id, len) in (0..MESSAGES).zip(&lens) {
        pair.b.post_receive(id.into(), &[sge((id * ROOM).into(), ROOM)]);
        pair.a.post(id.into(), Operation::SendWithImmediate(id), &[sge(id.into(), *len)]);
    }
    let mut intact: Vec<_> = (0..MESSAGES).collect();
    pair.run_losing(MINUTE, |frame| {
        let lost = random.random_ratio(1, 6);
        intact.retain(|id| !lost || *id != frame.header.immediate);
        lost
    });
    for (slot, id) in intact.into_iter().enumerate() {
        let ((done, _), len) = (pair.b.poll_receive().unwrap(), lens[id as usize]);
        assert_eq!(
            (done.id, done.status, done.immediate, done.len),
            (slot as u64, Success, id, header + len)
        );
        let data = pair.b.bytes(slot * ROOM as usize + header as usize, len as usize);
        assert!(data == pair.a.bytes(id as usize, len as usize), "message {id} is damaged");
    }
    assert_eq!(pair.b.received(), []);
    assert_eq!(pair.a.sent(), (0..MESSAGES).map(|id| (id.into(), Success)).collect::<Vec<_>>());
    assert_eq!(pair.b.host.frames_sent.get(), 0);
}

#[test]
fn a_connection_drops_only_the_messages_that_lost_a_frame() {
    for_seeds(200, |random| lose_frames(random, Service::Uc, 20_000, 0));
}

#[test]
fn datagrams_arrive_whole_or_not_at_all() {
    for_seeds(100, |random| lose_frames(random, Service::Ud, 4096, 40));
}

#[test]
fn a_connection_drops_what_it_cannot_carry_out_and_goes_on() {
    let pair = Setup::of(Service::Uc).connect();
    let before = pair.b.bytes(0, 10_000);
    pair.a.post(1, Operation::Send, &[sge(0, 10_000)]);
    pair.a.post(2, Operation::Write(Remote { addr: 0, key: NO_KEY }), &[sge(0, 10_000)]);
    pair.settle();
    assert_eq!((pair.b.count(Counter::Drops), pair.b.bytes(0, 10_000)), (6, before));
    pair.a.post(3, Operation::Write(at(0)), &[sge(0, 10_000)]);
    pair.settle();
    assert_eq!(pair.a.sent(), [(1, Success), (2, Success), (3, Success)]);
    assert_eq!((pair.b.state(), pair.b.bytes(0, 10_000)), (State::Rts, pair.a.bytes(0, 10_000)));
}

#[test]
fn a_tick_leaves_an_unreliable_request_alone() {
    for service in [Service::Uc, Service::Ud] {
        let pair = Setup::of(service).connect();
        pair.a.host.room.set(0);
        pair.a.post(1, Operation::Send, &[]);
        pair.b.host.own.dead.set(true);
        pair.a.tick();
        pair.a.host.room.set(1);
        pair.settle();
        assert_eq!(pair.a.sent(), [(1, Success)]);
    }
}

#[test]
fn a_datagram_needs_the_queue_key_or_a_controlled_one() {
    let pair = Setup::of(Service::Ud).connect();
    for (qkey, arrives) in [(QKEY, true), (1 << 31, true), (QKEY + 1, false)] {
        pair.b.post_receive(1, &[sge(0, 40)]);
        let target = Target::Datagram { address: Address::to(LIDS[1]), qp: NUMBERS[1], qkey };
        pair.a.submit(SendRequest { target, ..pair.a.request(1, Operation::Send, &[]) }).unwrap();
        pair.settle();
        assert_eq!(pair.b.poll_receive().is_some(), arrives, "{qkey:#x}");
    }
    assert_eq!(pair.b.count(Counter::Drops), 1);
}

#[test]
fn a_global_datagram_starts_with_its_route_header() {
    let pair = Setup::of(Service::Ud).connect();
    let (gid, flow_label) = (pair.b.host.gid, 0x12345);
    let global =
        GlobalRoute { gid, flow_label, source_index: 0, hop_limit: 9, traffic_class: 0xab };
    let address = Address { lid: LIDS[1], service_level: 5, global: Some(global) };
    let (list, target) = ([sge(0, 4096)], Target::Datagram { address, qp: NUMBERS[1], qkey: QKEY });
    pair.b.post_receive(1, &[sge(0, 4136)]);
    pair.a.submit(SendRequest { target, ..pair.a.request(1, Operation::Send, &list) }).unwrap();
    pair.settle();
    let (done, _) = pair.b.poll_receive().unwrap();
    assert_eq!((done.len, done.flags, done.service_level), (4136, CompletionFlags::GLOBAL, 5));
    assert_eq!((done.source_lid, done.source_qp), (LIDS[0], NUMBERS[0]));
    assert_eq!(pair.b.bytes(0, 8), [0x6a, 0xb1, 0x23, 0x45, 0x10, 0x18, 0x1b, 9]);
    assert_eq!(pair.b.bytes(8, 32), [pair.a.host.gid.0, gid.0].concat());
    assert_eq!(pair.b.bytes(40, 4096), pair.a.bytes(0, 4096));
}

#[test]
fn a_datagram_has_to_fit_the_mtu_and_the_receive() {
    let pair = Setup::of(Service::Ud).connect();
    pair.b.post_receive(1, &[sge(0, 47)]);
    pair.a.post(1, Operation::Send, &[sge(0, 8)]);
    pair.a.post(2, Operation::Send, &[sge(0, 4097)]);
    pair.settle();
    assert_eq!(pair.a.sent(), [(1, Success), (2, LocalLength)]);
    assert_eq!(pair.b.received(), [(1, LocalLength)]);
}

//! What a network does: loss, repetition, reordering, congestion and other people's packets.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cordage_fabric::*;
use cordage_roce::{Envelope, Kind, Packet, Place, Train, Transport, UDP_PORT};
use cordage_testkit::wait_until;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::site::count;
use crate::wire::{ADDRESSES, End, Wire};

const IP_AND_UDP: usize = 28;

fn fill(end: &End, seed: u64) {
    let mut bytes = vec![0; 1 << 20];
    SmallRng::seed_from_u64(seed).fill(&mut bytes[..]);
    end.memory.write(0, &bytes);
}

fn write_a_mebibyte(pair: &QueuePair, from: &End, to: &End) {
    let (operation, list) =
        (Operation::Write(to.memory.remote(0)), [from.memory.piece(0..1 << 20)]);
    pair.post_send(&SendRequest::new(0, operation, &list)).unwrap();
    from.completions(1);
    assert!(to.bytes(0..1 << 20) == from.bytes(0..1 << 20));
}

#[test]
fn data_arrives_once_whole_and_in_order_across_the_wrap() {
    let (mut random, mut late) = (SmallRng::seed_from_u64(5), [None, None]);
    let carry = move |from: usize, packet: Vec<u8>| match random.random_range(0..20) {
        0 => vec![],
        1 => vec![packet.clone(), packet],
        2 => late[from].replace(packet).into_iter().collect(),
        _ => [packet].into_iter().chain(late[from].take()).collect(),
    };
    let Some(wire) = Wire::start("", carry) else { return };
    let (a, b) = (wire.end(0), wire.end(1));
    fill(&a, 1);
    fill(&b, 2);

    // Each round has its own parts of the first three mebibytes: the source, and two destinations.
    const ROUNDS: usize = 4;
    let (mut pairs, mut parts, mut at) = (Vec::new(), Vec::new(), 0);
    for code in 1..=5 {
        let mtu = Mtu::from_code(code).unwrap();
        let [ours, theirs] = a.connect(&b, mtu, (1 << 24) - 20);
        let counter = b.memory.remote((3 << 20) + 8 * code as usize);
        for round in 0..ROUNDS {
            let part = at..at + (3 + round) * mtu.bytes() as usize + 5;
            let moved = |by: usize| part.start + (by << 20)..part.end + (by << 20);
            let result = (3 << 20) + 8 * parts.len();
            theirs.post_receive(round as u64, &[b.memory.piece(moved(1))]).unwrap();
            for (operation, range) in [
                (Operation::SendWithImmediate(round as u32), part.clone()),
                (Operation::Write(b.memory.remote(moved(2).start)), part.clone()),
                (Operation::Read(b.memory.remote(part.start)), moved(1)),
                (Operation::FetchAdd(counter, 1), result..result + 8),
            ] {
                ours.post_send(&SendRequest::new(0, operation, &[a.memory.piece(range)])).unwrap();
            }
            at = part.end;
            parts.push(round as u64);
        }
        pairs.push([ours, theirs]);
    }
    a.completions(4 * parts.len());
    let received = b.completions(parts.len());
    assert!(received.iter().all(|it| it.id == u64::from(it.immediate)));
    for (copy, source) in [
        (b.bytes(1 << 20..2 << 20), &a),
        (b.bytes(2 << 20..3 << 20), &a),
        (a.bytes(1 << 20..2 << 20), &b),
    ] {
        assert!(copy[..at] == source.bytes(0..at));
    }
    let results = a.bytes(3 << 20..(3 << 20) + 8 * parts.len());
    assert_eq!(
        results.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it)).collect::<Vec<_>>(),
        parts
    );
    assert!(pairs.iter().all(|[_, theirs]| theirs.query().unwrap().receive_psn < 100));
    assert!(b.queue.poll().unwrap().is_none() && wire.hosts[0].total("retries") > 0);
}

#[test]
fn the_window_bounds_what_is_on_the_wire_and_crcs_are_whole() {
    let most = Arc::new(AtomicU64::new(0));
    let (seen, mut acknowledged) = (most.clone(), 0);
    let carry = move |from: usize, bytes: Vec<u8>| {
        let word = |at| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let source = (ADDRESSES[from], word(20)).into();
        let (envelope, mut id) =
            (Envelope { source, destination: ADDRESSES[1 - from].into() }, word(4));
        let (packet, _) = envelope.open(&mut id, &bytes[IP_AND_UDP..]).unwrap();
        assert_eq!(id, word(4), "a card would find the CRC wrong");
        match packet.kind {
            Kind::Acknowledge => acknowledged = packet.psn + 1,
            _ => _ = seen.fetch_max((packet.psn + 1).saturating_sub(acknowledged).into(), Relaxed),
        }
        vec![bytes]
    };
    let Some(wire) = Wire::start("window = '64 KiB'\nrate = '1 Gbit/s'", carry) else { return };
    let (a, b) = (wire.end(0), wire.end(1));
    fill(&a, 1);
    let [ours, _theirs] = a.connect(&b, Mtu::B4096, 0);
    write_a_mebibyte(&ours, &a, &b);
    // The frame that fills the window is sent whole.
    assert!((8..16 + 8).contains(&most.load(Relaxed)), "{most:?}");
}

#[test]
fn a_congestion_mark_is_answered_and_the_sender_told() {
    let carry = |from: usize, mut bytes: Vec<u8>| {
        if from == 0 {
            assert_eq!(bytes[1] & 3, 2, "a switch would drop it instead");
            // One more in the header's first word is one less in its checksum.
            let checksum = u16::from_be_bytes([bytes[10], bytes[11]]);
            bytes[10..12].copy_from_slice(&checksum.checked_sub(1).unwrap_or(0xfffe).to_be_bytes());
            bytes[1] |= 1;
        }
        vec![bytes]
    };
    let Some(wire) = Wire::start("", carry) else { return };
    let (a, b) = (wire.end(0), wire.end(1));
    fill(&a, 1);
    let [ours, _theirs] = a.connect(&b, Mtu::B4096, 0);
    write_a_mebibyte(&ours, &a, &b);
    assert!(count(&wire.hosts[1], "congestion_marks") >= 256);
    assert!(count(&wire.hosts[0], "notifications_received") > 0);
    assert!(count(&wire.hosts[0], "paced") > 0);
}

#[test]
fn bad_and_stray_packets_are_counted_and_harm_nothing() {
    let Some(wire) = Wire::start("", |_, bytes| vec![bytes]) else { return };
    let (a, b, host) = (wire.end(0), wire.end(1), &wire.hosts[1]);
    fill(&a, 1);
    let [ours, theirs] = a.connect(&b, Mtu::B1024, 0);
    let to = Ipv4Addr::from(ADDRESSES[1]);
    let [peer, stranger] = [0, 1].map(|side| wire.socket(side));
    let seal = |from: &std::net::UdpSocket, packet: &Packet, payload: &[u8]| {
        Train::single(
            &Envelope { source: from.local_addr().unwrap(), destination: to.into() },
            packet,
            payload,
        )
    };
    let write = Packet::new(Transport::Rc, Kind::Write(Place::Only), theirs.number(), 0);
    let mut damaged = seal(&peer, &write, &[1; 64]);
    damaged[40] ^= 1;
    for (from, bytes, counter) in [
        (&peer, vec![], "malformed"),
        (&peer, vec![0; 11], "malformed"),
        (&peer, vec![0x1f; 64], "malformed"),
        (
            &peer,
            seal(&peer, &Packet { kind: Kind::Write(Place::Middle), ..write }, &[0; 256]),
            "malformed",
        ),
        (&peer, seal(&peer, &Packet::management(0), &[7; 256]), "malformed"),
        (&peer, damaged, "bad_crc"),
        (&peer, seal(&peer, &Packet { qp: 0x12_3456, ..write }, &[]), "stray"),
        (&peer, seal(&peer, &Packet { partition: 0x8001, ..write }, &[]), "stray"),
        (&peer, seal(&peer, &Packet { transport: Transport::Uc, ..write }, &[]), "stray"),
        (&stranger, seal(&stranger, &write, &[]), "stray"),
    ] {
        let before = count(host, counter);
        from.send_to(&bytes, (to, UDP_PORT)).unwrap();
        wait_until(&format!("{bytes:?} was {counter}"), || count(host, counter) == before + 1);
    }

    // Connection messages of every kind, with random contents.
    let mut random = SmallRng::seed_from_u64(9);
    for _ in 0..10 {
        let before = count(host, "received_packets");
        for _ in 0..50 {
            let mut message = [0; 256];
            let end = random.random_range(20..=256);
            random.fill(&mut message[20..end]);
            message[..4].copy_from_slice(&[1, 7, 2, 3]);
            message[17] = random.random_range(0x10..=0x19);
            peer.send_to(&seal(&peer, &Packet::management(0), &message), (to, UDP_PORT)).unwrap();
        }
        wait_until("they were read", || count(host, "received_packets") >= before + 50);
    }
    write_a_mebibyte(&ours, &a, &b);
}

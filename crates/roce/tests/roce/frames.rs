//! From frames to packets and back.

use cordage_fuzz::fuzz;
use cordage_roce::{Assembler, Ends, Envelope, Packet, Segments, Train};
use cordage_transport::frame::{self, Flags, Header, MASK_24, Op};
use cordage_transport::{Mtu, Service};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::captures::captured;

const MOST: usize = 32 << 10;

fn envelope() -> Envelope {
    Envelope { source: "192.0.2.1:4791".parse().unwrap(), destination: [192, 0, 2, 2].into() }
}

/// A frame's UDP payloads, each with its place in its train.
fn send(header: &Header, payload: &[u8]) -> Vec<(u16, Vec<u8>)> {
    let (mut train, mut sent) = (Train::default(), Vec::new());
    let mut depart = |train: &mut Train| {
        sent.extend((0..).zip(train.bytes().chunks(train.segment().max(1)).map(<[u8]>::to_vec)));
        train.clear();
    };
    for (packet, payload) in Segments::new(header, payload.into()) {
        while !train.push(&envelope(), &packet, payload) {
            depart(&mut train);
        }
    }
    depart(&mut train);
    sent
}

#[test]
fn a_message_comes_back_as_the_frame_that_it_was() {
    let mut random = SmallRng::seed_from_u64(1);
    for _ in 0..300 {
        let mtu = Mtu::from_code(random.random_range(1..=5)).unwrap();
        let mut payload = vec![0; random.random_range(0..=MOST) >> random.random_range(0..12)];
        random.fill(&mut payload[..]);
        let mut header = Header {
            version: frame::VERSION,
            kind: (Service::Rc as u8) << 4 | Op::Send as u8,
            flags: Flags::FIRST | Flags::LAST | Flags::ACK_REQUEST | Flags::IMMEDIATE,
            detail: mtu as u8,
            source_qp: 5,
            qp: 6,
            psn: MASK_24 - random.random_range(0..20),
            immediate: random.random(),
            total: payload.len() as u32,
            ..Header::default()
        };
        match random.random_range(0..3) {
            0 => header.flags ^= Flags::IMMEDIATE | Flags::INVALIDATE | Flags::SOLICITED,
            1 => (header.kind, header.key, header.addr) = (header.kind + 1, 7, random.random()),
            _ => {}
        }
        let (mut assembler, ends) =
            (Assembler::new(MOST), Ends { peer_qp: 5, mtu, ..Ends::default() });
        for (index, (id, bytes)) in send(&header, &payload).into_iter().enumerate() {
            let mut solved = 0;
            let (packet, payload) = envelope().open(&mut solved, &bytes).unwrap();
            assert_eq!((solved, assembler.extend(&packet, payload)), (id, index > 0));
            if index == 0 {
                assembler.begin(&packet, payload, &ends).unwrap();
            }
        }
        assert_eq!(assembler.take(), Some((header, &payload[..])));
    }
}

#[test]
fn any_frame_has_sound_packets_or_none() {
    let (mut random, mut packets) = (SmallRng::seed_from_u64(2), 0);
    for _ in 0..20_000 {
        let header = Header {
            version: frame::VERSION,
            kind: random.random_range(0x20..0x50),
            flags: Flags::from_bits_retain(random.random()),
            detail: random.random_range(0..7),
            qp: random.random(),
            psn: random.random(),
            ..Header::default()
        };
        let len = [0, 3, 8, 16, 256, 257, 4136, 4200][random.random_range(0..8)];
        for (packet, payload) in Segments::new(&header, vec![0; len][..].into()) {
            let headers = packet.encode(payload.len());
            let bytes = [&headers, &vec![0; payload.len()][..], headers.pad()].concat();
            assert!(Packet::parse(&bytes).is_ok(), "{header:?} gave {packet:?}");
            packets += 1;
        }
    }
    assert!(packets > 1000);
}

#[test]
fn fuzz_packets_are_refused_or_keep_their_meaning() {
    let seeds = captured();
    fuzz(3000, |mutator| {
        let (mut assembler, mut is_taken) = (Assembler::new(MOST), false);
        // A run of them, so that some go on with a message.
        for (envelope, _, sound) in seeds.iter().skip(mutator.random_range(0..seeds.len())).take(8)
        {
            let bytes = if mutator.one_in(3) { sound.to_vec() } else { mutator.mutated(sound) };
            let opened = envelope.open(&mut 0, &bytes);
            let Ok((packet, payload)) = Packet::parse(&bytes[..bytes.len().saturating_sub(4)])
            else {
                assert!(opened.is_err());
                continue;
            };
            let headers = packet.encode(payload.len());
            let again = [&headers, payload, headers.pad()].concat();
            assert_eq!(Packet::parse(&again), Ok((packet, payload)));
            let ends = Ends { mtu: Mtu::B1024, route: Some([0; 40]), ..Ends::default() };
            is_taken = assembler.extend(&packet, payload)
                || assembler.begin(&packet, payload, &ends).is_ok();
            if let Some((header, payload)) = mutator.one_in(2).then(|| assembler.take()).flatten() {
                assert!(header.op().is_some() && payload.len() <= MOST);
            }
        }
        is_taken
    });
}

#[test]
fn a_capture_shows_an_offer_as_an_empty_send() {
    let header = Header {
        version: frame::VERSION,
        kind: (Service::Rc as u8) << 4 | Op::Send as u8,
        flags: Flags::FIRST | Flags::LAST,
        detail: frame::OFFER,
        ..Header::default()
    };
    let mut opcodes = Vec::new();
    cordage_roce::infiniband::frame(&header, [][..].into(), |packet| opcodes.push(packet[8]));
    assert_eq!(opcodes, [4]);
}

//! `rping.pcap` is rping between two Soft-RoCE hosts, from connect to disconnect.

use std::time::Duration;

use cordage_cm::wire::{Datagram, Message, ParseError};
use cordage_cm::{Event, Transport, ip};
use cordage_fuzz::fuzz;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{Node, SERVICE, config, offer};

/// Each packet from its base transport header on.
fn packets() -> Vec<&'static [u8]> {
    let mut rest = &include_bytes!("rping.pcap")[24..];
    let mut packets = Vec::new();
    while !rest.is_empty() {
        let len = u32::from_le_bytes(rest[8..12].try_into().unwrap()) as usize;
        packets.push(&rest[16 + 42..16 + len]);
        rest = &rest[16 + len..];
    }
    packets
}

fn number(bytes: &[u8]) -> u32 {
    u32::from_be_bytes([0, bytes[0], bytes[1], bytes[2]])
}

/// REQ, REP, RTU, DREQ and DREP.
fn datagrams() -> [&'static [u8]; 5] {
    let to_qp1 = packets().into_iter().filter(|packet| number(&packet[5..]) == 1);
    to_qp1.map(|packet| &packet[20..276]).collect::<Vec<_>>().try_into().unwrap()
}

#[test]
fn linux_messages_encode_to_the_same_bytes() {
    for bytes in datagrams() {
        assert_eq!(Datagram::parse(bytes).unwrap().encode(), bytes);
    }
}

#[test]
fn linux_request_has_the_fields_that_rping_asked_for() {
    let Message::Request(request) = Datagram::parse(datagrams()[0]).unwrap().message else {
        panic!()
    };
    assert_eq!(request.service_id, ip::service_id(0x106, 7174));
    assert_eq!(
        (request.responder_resources, request.initiator_depth, request.retry_count),
        (1, 1, 7)
    );
    assert_eq!((request.remote_response_timeout, request.max_retries), (20, 15));
    assert_eq!((request.mtu, request.pkey, request.primary.hop_limit), (3, 0xffff, 64));
    let (header, rest) = ip::Header::parse(&request.private_data).unwrap();
    assert_eq!(header.source, "192.0.2.1:53531".parse().unwrap());
    assert_eq!(header.destination.to_string(), "192.0.2.2");
    assert_eq!((&header.encode()[..], rest.len()), (&request.private_data[..36], 56));
}

#[test]
fn a_linux_client_is_served_with_the_sequence_numbers_that_linux_used() {
    let [request, reply, ready, disconnect, disconnected] = datagrams();
    let now = Duration::ZERO;
    let mut server = Node::new(config(1));
    server.listen(SERVICE, ip::Scope::Any, Transport::Rc, 1);
    server.receive(now, 0, request).unwrap();
    let (id, _) = server.poll_event().unwrap();
    server.take(id).unwrap();

    // Linux's server began sending at the request's starting PSN.
    let from_server = |packet: &&[u8]| packet[0] == 0x0c;
    let first_read = packets().into_iter().find(from_server).unwrap();
    assert_eq!(server.negotiated(id).unwrap().send_psn, number(&first_read[9..]));

    server.accept(now, id, &offer(0x18, &[])).unwrap();
    let ours = server.poll_transmit().unwrap().1;
    assert_eq!((&ours[..24], &ours[28..40]), (&reply[..24], &reply[28..40]));
    for theirs in [ready, disconnect] {
        server.receive(now, 0, &[&theirs[..28], &ours[24..28], &theirs[32..]].concat()).unwrap();
    }
    assert_eq!(server.poll_event(), Some((id, Event::Established)));
    assert_eq!(server.poll_event(), Some((id, Event::Disconnected { timed_out: false })));
    server.disconnect(now, id).unwrap();
    assert_eq!(
        server.poll_transmit().unwrap().1[..],
        [&disconnected[..24], &ours[24..28], &disconnected[28..]].concat()
    );
}

#[test]
fn other_bytes_are_refused_by_name() {
    let mut bytes = datagrams()[0].to_vec();
    assert_eq!(Datagram::parse(&bytes[..255]), Err(ParseError::Length(255)));
    bytes[17] = 0x19;
    assert_eq!(Datagram::parse(&bytes), Err(ParseError::Attribute(0x19)));
    bytes[1] = 3;
    assert_eq!(Datagram::parse(&bytes), Err(ParseError::Class([1, 3, 2, 3])));
}

#[test]
fn random_bodies_survive_encoding_and_leave_no_state() {
    let mut random = SmallRng::seed_from_u64(1);
    let mut node = Node::new(config(1));
    for _ in 0..5000 {
        let mut bytes = datagrams()[0].to_vec();
        random.fill(&mut bytes[20..]);
        bytes[17] = random.random_range(0x10..=0x18);
        let datagram = Datagram::parse(&bytes).unwrap();
        assert_eq!(Datagram::parse(&datagram.encode()), Ok(datagram));
        node.receive(Duration::ZERO, 0, &bytes).unwrap();
    }
    assert_eq!((node.connections(), node.poll_event()), (0, None));
}

#[test]
fn fuzz_a_damaged_exchange_leaves_nothing_behind() {
    let datagrams = datagrams();
    fuzz(2000, |mutator| {
        let (mut server, mut now) = (Node::new(config(1)), Duration::ZERO);
        server.listen(SERVICE, ip::Scope::Any, Transport::Rc, 2);
        let (mut taken, mut own_id) = (Vec::new(), [0; 4]);
        for step in [0, 0, 2, 1, 2, 3, 4, 0] {
            let mut bytes = datagrams[step].to_vec();
            if step != 0 {
                bytes[28..32].copy_from_slice(&own_id);
            }
            match mutator.pick(&[0, 1, 2, 3, 3, 3]) {
                0 => bytes = mutator.mutated(&bytes),
                1 => {
                    bytes[17] =
                        *mutator.pick(&[0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x17, 0x18])
                }
                2 => {}
                _ => mutator.overwrite(&mut bytes[24..]),
            }
            assert_eq!(server.receive(now, 0, &bytes).is_ok(), Datagram::parse(&bytes).is_ok());
            while let Some((id, event)) = server.poll_event() {
                if matches!(event, Event::Requested { .. }) && server.take(id).is_ok() {
                    let _ = server.accept(now, id, &offer(0x18, &[]));
                    taken.push(id);
                }
            }
            while let Some((_, sent)) = server.poll_transmit() {
                assert!(Datagram::parse(&sent).is_ok());
                own_id = if sent[17] == 0x13 { *sent[24..].first_chunk().unwrap() } else { own_id };
            }
            now += Duration::from_millis(*mutator.pick(&[0, 1, 5000]));
            server.tick(now, |_| false);
        }
        taken.iter().for_each(|id| server.release(now, *id));
        for _ in 0..1000 {
            let Some(time) = server.deadline() else { break };
            server.tick(time, |_| false);
        }
        assert_eq!((server.connections(), server.deadline()), (0, None));
        !taken.is_empty()
    });
}

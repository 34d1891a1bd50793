//! `captures/` holds packets between two Soft-RoCE hosts.

use std::net::{IpAddr, SocketAddr};

use cordage_roce::infiniband::{self, Route};
use cordage_roce::{Envelope, Kind, Malformed, Packet, Place};

const FILES: [&[u8]; 8] = [
    include_bytes!("../../../cm/tests/cm/rping.pcap"),
    include_bytes!("captures/rc-atomic.pcap"),
    include_bytes!("captures/rc-read.pcap"),
    include_bytes!("captures/rc-send.pcap"),
    include_bytes!("captures/rc-send-ipv6.pcap"),
    include_bytes!("captures/rc-write-imm.pcap"),
    include_bytes!("captures/ud-send.pcap"),
    include_bytes!("captures/ud-send-ipv6.pcap"),
];

/// Each packet's envelope, IPv4 identification and UDP payload.
pub fn captured() -> Vec<(Envelope, u16, &'static [u8])> {
    fn at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
        *bytes[offset..].first_chunk().unwrap()
    }
    let mut packets = Vec::new();
    for file in FILES {
        let mut rest = &file[24..];
        while !rest.is_empty() {
            let (record, next) = rest.split_at(16 + u32::from_le_bytes(at(rest, 8)) as usize);
            let ip = &record[16 + 14..];
            let (source, destination, id, udp): (IpAddr, _, _, _) = match ip[0] >> 4 {
                4 => (at::<4>(ip, 12).into(), at::<4>(ip, 16).into(), at(ip, 4), &ip[20..]),
                _ => (at::<16>(ip, 8).into(), at::<16>(ip, 24).into(), [0; 2], &ip[40..]),
            };
            let source = SocketAddr::new(source, u16::from_be_bytes(at(udp, 0)));
            packets.push((Envelope { source, destination }, u16::from_be_bytes(id), &udp[8..]));
            rest = next;
        }
    }
    packets
}

#[test]
fn every_packet_encodes_to_the_same_bytes() {
    assert!(captured().len() > 40);
    for (envelope, id, bytes) in captured() {
        let mut solved = 0;
        let (packet, payload) = envelope.open(&mut solved, bytes).unwrap();
        assert_eq!(solved, id);
        let headers = packet.encode(payload.len());
        let icrc = envelope.icrc(id, &headers, payload);
        assert_eq!([&headers, payload, headers.pad(), &icrc].concat(), bytes, "{packet:?}");
    }
}

#[test]
fn atomics_have_their_operands_and_results() {
    let packets: Vec<_> =
        captured().iter().map(|(from, _, bytes)| from.open(&mut 0, bytes).unwrap().0).collect();
    let at = packets.iter().position(|packet| packet.kind == Kind::FetchAdd).unwrap();
    let seen: Vec<_> = packets[at..at + 4].iter().map(|it| (it.psn, it.word, it.compare)).collect();
    assert_eq!(seen, [(0x100, 3, 0), (0x100, 5, 0), (0x101, 0x42, 8), (0x101, 8, 0)]);
}

#[test]
fn a_changed_bit_of_payload_fails_the_crc() {
    for (envelope, id, bytes) in captured().into_iter().filter(|(.., bytes)| bytes.len() > 100) {
        let mut bytes = bytes.to_vec();
        bytes[64] ^= 4;
        assert_eq!(envelope.open(&mut { id }, &bytes), Err(Malformed::Checksum));
    }
}

#[test]
fn an_infiniband_packet_says_how_long_it_is() {
    let route = Route { source_lid: 1, lid: 0x203, service_level: 5, global: None };
    let bytes = infiniband::encode(&route, &Packet::management(7), b"hello"[..].into());
    assert_eq!(bytes[..8], [0, 0x52, 2, 3, 0, 10, 0, 1]);
    let (packet, payload) = Packet::parse(&bytes[8..bytes.len() - 6]).unwrap();
    assert_eq!((packet.kind, packet.psn, payload), (Kind::Send(Place::Only), 7, &b"hello"[..]));
}

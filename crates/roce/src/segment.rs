//! Cutting a frame into the packets that it stands for.

use cordage_ring::Bytes;
use cordage_transport::frame::{Flags, GRH_LEN, Header, MASK_24, Op};
use cordage_transport::{Mtu, Service};

use crate::opcode::{Kind, Place, Transport};
use crate::packet::Packet;

/// A frame's packets, each with its payload. A frame that makes no sense has none.
#[derive(Clone, Debug)]
pub struct Segments<'a> {
    /// What the packets have in common, with the next one's sequence number.
    next: Option<Packet>,
    /// The operation, if it may take several packets.
    stream: Option<Op>,
    flags: Flags,
    mtu: usize,
    rest: Bytes<'a>,
    route: Option<[u8; GRH_LEN]>,
}

impl<'a> Segments<'a> {
    /// The packets of a frame, without the [acknowledgement that it carries](Self::carried_ack).
    pub fn new(header: &Header, payload: Bytes<'a>) -> Self {
        let mut segments = Self {
            next: None,
            stream: None,
            flags: header.flags,
            mtu: Mtu::B4096.bytes() as usize,
            rest: payload,
            route: None,
        };
        segments.next = segments.begin(header);
        segments
    }

    /// The packet for the acknowledgement that a request carries. Most repeat the one before.
    pub fn carried_ack(header: &Header) -> Option<Packet> {
        let carries = header.op()?.is_request() && header.flags.contains(Flags::ACK);
        let psn = header.ack.wrapping_sub(1);
        carries.then(|| Packet::new(Transport::Rc, Kind::Acknowledge, header.qp & MASK_24, psn))
    }

    /// A datagram's global route header, which is no part of its packet's payload.
    pub fn global_route(&self) -> Option<&[u8; GRH_LEN]> {
        self.route.as_ref()
    }

    fn begin(&mut self, header: &Header) -> Option<Packet> {
        let (op, transport) = (header.op()?, Service::from_code(header.service().into())?.into());
        let (qp, msn) = (header.qp & MASK_24, header.total & MASK_24);
        let packet = |kind, psn| Packet { msn, ..Packet::new(transport, kind, qp, psn) };
        let request = |kind| Packet {
            ack_request: matches!(transport, Transport::Rc | Transport::Xrc),
            queue: if transport == Transport::Ud { header.source_qp } else { header.srq },
            key: header.key,
            addr: header.addr,
            total: header.total,
            immediate: match header.flags.contains(Flags::INVALIDATE) {
                true => header.immediate.to_be_bytes(),
                // Verbs leave its byte order to the program.
                false => header.immediate.to_ne_bytes(),
            },
            ..packet(kind, header.psn)
        };
        let (payload, nothing) = (self.rest, self.rest.split(0).0);
        self.rest = nothing;
        Some(match (op, transport) {
            (Op::Send, Transport::Ud) => {
                (self.stream, self.rest) = (Some(op), payload);
                self.flags = (self.flags | Flags::FIRST | Flags::LAST) - Flags::INVALIDATE;
                if header.flags.contains(Flags::GLOBAL) {
                    let (route, rest) = payload.take()?;
                    (self.route, self.rest) = (Some(route), rest);
                }
                (self.rest.len() <= self.mtu).then(|| request(Kind::default()))?
            }
            (_, Transport::Ud) => return None,
            (Op::Send | Op::Write, _) => {
                self.stream(op, header, payload, request(Kind::default()))?
            }
            (_, Transport::Uc) => return None,
            (Op::Response, _) if header.flags.contains(Flags::WORD) => {
                Packet { word: payload.take()?.0, ..packet(Kind::AtomicAcknowledge, header.psn) }
            }
            (Op::Response, _) => {
                self.stream(op, header, payload, packet(Kind::default(), header.psn))?
            }
            (Op::Read, _) => request(Kind::Read),
            (Op::CompareSwap, _) => {
                let [compare, word] = payload.take::<[u64; 2]>()?.0;
                Packet { compare, word, ..request(Kind::CompareSwap) }
            }
            (Op::FetchAdd, _) => Packet { word: payload.take()?.0, ..request(Kind::FetchAdd) },
            (Op::AtomicWrite, _) => {
                self.rest = payload.split(8).0;
                (self.rest.len() == 8).then(|| request(Kind::AtomicWrite))?
            }
            // A packet names the last sequence number that it acknowledges, and a frame the next.
            (Op::Ack, _) => packet(Kind::Acknowledge, header.ack.wrapping_sub(1)),
            (Op::Nak, _) => {
                Packet { syndrome: header.detail, ..packet(Kind::Acknowledge, header.ack) }
            }
        })
    }

    fn stream(&mut self, op: Op, header: &Header, all: Bytes<'a>, first: Packet) -> Option<Packet> {
        self.mtu = Mtu::from_code(header.detail.into())?.bytes() as usize;
        (self.stream, self.rest) = (Some(op), all);
        if first.transport == Transport::Uc {
            self.flags -= Flags::INVALIDATE;
        }
        let sound = match header.flags.contains(Flags::LAST) {
            true => !all.is_empty() || header.flags.contains(Flags::FIRST),
            false => !all.is_empty() && all.len().is_multiple_of(self.mtu),
        };
        sound.then_some(first)
    }
}

impl<'a> Iterator for Segments<'a> {
    type Item = (Packet, Bytes<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let mut packet = self.next.take()?;
        let (payload, rest) = self.rest.split(self.mtu);
        let Some(op) = self.stream else { return Some((packet, payload)) };
        if !rest.is_empty() {
            self.next = Some(Packet { psn: (packet.psn + 1) & MASK_24, ..packet });
        }
        let last = rest.is_empty() && self.flags.contains(Flags::LAST);
        let place = Place::new(self.flags.contains(Flags::FIRST), last);
        let ends_with = |flag| last && self.flags.contains(flag);
        packet.kind = match op {
            Op::Send if ends_with(Flags::INVALIDATE) => Kind::SendInvalidate(place),
            Op::Send if ends_with(Flags::IMMEDIATE) => Kind::SendImmediate(place),
            Op::Send => Kind::Send(place),
            Op::Write if ends_with(Flags::IMMEDIATE) => Kind::WriteImmediate(place),
            Op::Write => Kind::Write(place),
            _ => Kind::Response(place),
        };
        packet.solicited = ends_with(Flags::SOLICITED);
        packet.ack_request &= rest.is_empty() && self.flags.contains(Flags::ACK_REQUEST);
        (self.rest, self.flags) = (rest, self.flags - Flags::FIRST);
        Some((packet, payload))
    }
}

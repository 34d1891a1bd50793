//! Turning packets back into frames, and joining those that follow each other.

use cordage_transport::frame::{self, Flags, GRH_LEN, Header, MASK_24, Op, UNKNOWN_TOTAL};
use cordage_transport::{Mtu, Service};

use crate::opcode::{Kind, Transport};
use crate::packet::{Malformed, Packet};

/// What a frame says and its packets do not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ends {
    /// What stands for the sender's port.
    pub source_lid: u16,
    /// What stands for the receiver's.
    pub lid: u16,
    /// The queue pair that the receiver is connected to.
    pub peer_qp: u32,
    /// The receiver's MTU.
    pub mtu: Mtu,
    /// What a datagram's receiver is to find before it.
    pub route: Option<[u8; GRH_LEN]>,
}

/// One frame in the making.
#[derive(Debug)]
pub struct Assembler {
    header: Option<Header>,
    payload: Vec<u8>,
    most: usize,
    /// The MTU and sequence number of a packet that would continue the frame.
    next: Option<(usize, u32)>,
}

fn operation(packet: &Packet) -> Option<(Service, Op)> {
    let service = match packet.transport {
        Transport::Rc => Service::Rc,
        Transport::Uc => Service::Uc,
        Transport::Ud => Service::Ud,
        Transport::Xrc | Transport::Congestion => return None,
    };
    let op = match packet.kind {
        Kind::Send(_) | Kind::SendImmediate(_) | Kind::SendInvalidate(_) => Op::Send,
        Kind::Write(_) | Kind::WriteImmediate(_) => Op::Write,
        Kind::Read => Op::Read,
        Kind::CompareSwap => Op::CompareSwap,
        Kind::FetchAdd => Op::FetchAdd,
        Kind::AtomicWrite => Op::AtomicWrite,
        Kind::Response(_) | Kind::AtomicAcknowledge => Op::Response,
        Kind::Acknowledge if packet.syndrome >> 5 == 0 => Op::Ack,
        Kind::Acknowledge => Op::Nak,
        Kind::Notification => return None,
    };
    Some((service, op))
}

fn kind_byte((service, op): (Service, Op)) -> u8 {
    (service as u8) << 4 | op as u8
}

impl Assembler {
    /// For frames of at most `most` bytes.
    pub fn new(most: usize) -> Self {
        Self { header: None, payload: Vec::with_capacity(most), most, next: None }
    }

    /// Starts a frame, in place of any that has not been [taken](Self::take).
    pub fn begin(&mut self, packet: &Packet, payload: &[u8], ends: &Ends) -> Result<(), Malformed> {
        (self.header, self.next) = (None, None);
        let (service, op) = operation(packet).ok_or(Malformed::Opcode(packet.opcode()))?;
        let (place, mtu) = (packet.kind.place(), ends.mtu.bytes() as usize);
        let mut header = Header {
            version: frame::VERSION,
            kind: kind_byte((service, op)),
            flags: if place.is_first() { Flags::FIRST } else { Flags::empty() },
            detail: ends.mtu as u8,
            source_lid: ends.source_lid,
            lid: ends.lid,
            source_qp: ends.peer_qp,
            qp: packet.qp,
            psn: packet.psn,
            key: packet.key,
            total: packet.total,
            addr: packet.addr,
            ..Header::default()
        };
        self.payload.clear();
        let mut words = |words: &[u64]| {
            self.payload.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
            header.total = 8;
        };
        match op {
            Op::CompareSwap => words(&[packet.compare, packet.word]),
            Op::FetchAdd => words(&[packet.word, 0]),
            Op::Response if packet.kind == Kind::AtomicAcknowledge => {
                words(&[packet.word]);
                header.flags |= Flags::WORD;
            }
            Op::Ack => (header.ack, header.total) = ((packet.psn + 1) & MASK_24, packet.msn),
            Op::Nak => (header.ack, header.detail) = (packet.psn, packet.syndrome),
            Op::Send => header.total = UNKNOWN_TOTAL,
            _ => {}
        }
        if service == Service::Ud {
            (header.source_qp, header.detail) = (packet.queue, 0);
            header.flags.set(Flags::GLOBAL, ends.route.is_some());
            self.payload.extend(ends.route.iter().flatten());
        } else if !fits(packet, payload, mtu) {
            if !(place.is_first() && op.is_request()) {
                return Err(Malformed::Length(payload.len()));
            }
            // The ends disagree on the MTU, and the responder is to say so.
            header.detail = 0;
        }
        self.header = Some(header);
        self.append(packet, payload, mtu);
        if op == Op::AtomicWrite {
            self.payload.extend([0; 8]);
        }
        Ok(())
    }

    /// Adds a packet of the same sender, if it is the next of the frame's message and there is room.
    #[inline]
    pub fn extend(&mut self, packet: &Packet, payload: &[u8]) -> bool {
        let (Some(header), Some((mtu, psn))) = (&self.header, self.next) else { return false };
        let follows = (packet.qp, packet.psn) == (header.qp, psn)
            && operation(packet).map(kind_byte) == Some(header.kind)
            && !packet.kind.place().is_first()
            && fits(packet, payload, mtu)
            && self.payload.len() + payload.len() <= self.most;
        if follows {
            self.append(packet, payload, mtu);
        }
        follows
    }

    #[inline]
    fn append(&mut self, packet: &Packet, payload: &[u8], mtu: usize) {
        let Some(header) = &mut self.header else { return };
        let last = packet.kind.place().is_last();
        self.payload.extend_from_slice(payload);
        self.next = (!last && payload.len() == mtu).then_some((mtu, (packet.psn + 1) & MASK_24));
        if packet.ack_request {
            header.flags |= Flags::ACK_REQUEST;
        }
        if !last {
            return;
        }
        header.flags |= Flags::LAST;
        header.flags.set(Flags::SOLICITED, packet.solicited);
        if header.op() == Some(Op::Send) && header.flags.contains(Flags::FIRST) {
            let route = if header.flags.contains(Flags::GLOBAL) { GRH_LEN } else { 0 };
            header.total = (self.payload.len() - route) as u32;
        }
        if let Kind::SendInvalidate(_) = packet.kind {
            header.flags |= Flags::INVALIDATE;
            header.immediate = u32::from_be_bytes(packet.immediate);
        } else if packet.kind.has_immediate() {
            header.flags |= Flags::IMMEDIATE;
            header.immediate = u32::from_ne_bytes(packet.immediate);
        }
    }

    /// Ends the frame, if there is one.
    #[inline]
    pub fn take(&mut self) -> Option<(Header, &[u8])> {
        Some((self.header.take()?, &self.payload))
    }
}

fn fits(packet: &Packet, payload: &[u8], mtu: usize) -> bool {
    payload.len() == mtu || payload.len() < mtu && packet.kind.place().is_last()
}

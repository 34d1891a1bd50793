//! A packet's transport headers, from the base transport header to the payload (clauses 9.2 and 9.3).

use std::fmt;
use std::ops::Deref;

use cordage_transport::Mtu;
use cordage_transport::frame::MASK_24;

use crate::opcode::{self, Kind, Place, Transport};

/// The length of the base transport header.
pub(crate) const BTH_LEN: usize = 12;
/// The syndrome of an ACK that does not count credits.
pub(crate) const ACK: u8 = 0x1f;
/// The queue pair of connection managers, and its queue key.
pub(crate) const MANAGEMENT_QP: u32 = 1;
pub(crate) const MANAGEMENT_KEY: u32 = 0x8001_0000;
/// Full membership of the default partition.
const DEFAULT_PARTITION: u16 = 0xffff;
/// The reserved bytes of a congestion notification.
const NOTIFICATION_LEN: usize = 16;

/// The fields of a packet's transport headers. Those that its opcode does not call for are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    /// The transport service.
    pub transport: Transport,
    /// The operation.
    pub kind: Kind,
    /// The completion is a solicited one.
    pub solicited: bool,
    /// The sender's path has migrated, or has no alternative.
    pub migrated: bool,
    /// InfiniBand's two congestion bits: forward, and backward.
    pub congestion: (bool, bool),
    /// The partition key.
    pub partition: u16,
    /// The receiver's queue pair.
    pub qp: u32,
    /// The requester wants an acknowledgement.
    pub ack_request: bool,
    /// The sequence number.
    pub psn: u32,
    /// A datagram's sender, or an XRC request's shared receive queue.
    pub queue: u32,
    /// The remote key, or a datagram's queue key.
    pub key: u32,
    /// The remote address.
    pub addr: u64,
    /// The length of the whole WRITE or READ.
    pub total: u32,
    /// The word to store or add, or an atomic's old word.
    pub word: u64,
    /// The word to compare with.
    pub compare: u64,
    /// Whether it is an ACK or a NAK, and which.
    pub syndrome: u8,
    /// How many messages the responder has completed.
    pub msn: u32,
    /// The immediate value, or the key to invalidate.
    pub immediate: [u8; 4],
}

/// Why bytes are no packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Malformed {
    /// They end within the headers or the pad.
    Truncated,
    /// The opcode is reserved, or belongs to something that is not supported.
    Opcode(u8),
    /// The transport header's version is not 0.
    Version,
    /// The operation cannot have a payload of this length.
    Length(usize),
    /// The invariant CRC is wrong.
    Checksum,
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated => f.write_str("the packet is cut short"),
            Self::Opcode(opcode) => write!(f, "opcode {opcode:#04x} is not supported"),
            Self::Version => f.write_str("the transport header's version is not 0"),
            Self::Length(len) => write!(f, "the operation cannot carry {len} bytes"),
            Self::Checksum => f.write_str("the invariant CRC is wrong"),
        }
    }
}

impl std::error::Error for Malformed {}

/// A packet's encoded transport headers.
#[derive(Clone, Copy, Debug)]
pub struct Headers {
    bytes: [u8; Self::MAX],
    len: usize,
}

impl Headers {
    /// The length of the longest: an atomic's, on XRC.
    pub const MAX: usize = BTH_LEN + 4 + 28;

    #[inline]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) -> &mut Self {
        self.bytes[self.len..][..N].copy_from_slice(&bytes);
        self.len += N;
        self
    }

    /// A byte, and a number of 24 bits.
    #[inline]
    fn put_24(&mut self, byte: u8, number: u32) -> &mut Self {
        self.put((u32::from(byte) << 24 | number & MASK_24).to_be_bytes())
    }

    /// The zeros that follow the payload.
    #[inline]
    pub fn pad(&self) -> &'static [u8] {
        &[0; 3][..usize::from(self.bytes[1] >> 4 & 3)]
    }
}

impl Deref for Headers {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }

    fn word(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_be_bytes)
    }

    fn long(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_be_bytes)
    }

    /// A byte, and a number of 24 bits.
    fn take_24(&mut self) -> Result<(u8, u32), Malformed> {
        self.word().map(|word| ((word >> 24) as u8, word & MASK_24))
    }
}

impl Packet {
    /// A packet in the default partition.
    pub fn new(transport: Transport, kind: Kind, qp: u32, psn: u32) -> Self {
        let (partition, syndrome) = (DEFAULT_PARTITION, if kind.has_syndrome() { ACK } else { 0 });
        Self { transport, kind, partition, qp, psn: psn & MASK_24, syndrome, ..Self::default() }
    }

    /// The packet that carries a connection manager's datagram.
    pub fn management(psn: u32) -> Self {
        let packet = Self::new(Transport::Ud, Kind::Send(Place::Only), MANAGEMENT_QP, psn);
        Self { queue: MANAGEMENT_QP, key: MANAGEMENT_KEY, ..packet }
    }

    /// The packet that tells the sender at `qp` of congestion.
    pub fn notification(qp: u32) -> Self {
        let packet = Self::new(Transport::Congestion, Kind::Notification, qp, 0);
        Self { congestion: (false, true), ..packet }
    }

    /// Whether it is for a connection manager.
    pub fn is_management(&self) -> bool {
        (self.transport, self.qp, self.key) == (Transport::Ud, MANAGEMENT_QP, MANAGEMENT_KEY)
    }

    /// Whether it is in the default partition, as a full or a limited member.
    pub fn is_in_default_partition(&self) -> bool {
        self.partition | 0x8000 == DEFAULT_PARTITION
    }

    /// Its first byte.
    #[inline]
    pub fn opcode(&self) -> u8 {
        self.transport as u8 | self.kind.code()
    }

    fn has_queue(&self) -> bool {
        self.transport == Transport::Ud
            || self.transport == Transport::Xrc && self.kind.is_request()
    }

    /// Its headers, for a payload of `len` bytes.
    #[inline]
    pub fn encode(&self, len: usize) -> Headers {
        let (kind, bit) = (self.kind, |set, at: u8| u8::from(set) << at);
        let pad = (len.wrapping_neg() % 4) as u8;
        let mut out = Headers { bytes: [0; Headers::MAX], len: 0 };
        out.put([self.opcode()])
            .put([bit(self.solicited, 7) | bit(self.migrated, 6) | pad << 4])
            .put(self.partition.to_be_bytes())
            .put_24(bit(self.congestion.0, 7) | bit(self.congestion.1, 6), self.qp)
            .put_24(bit(self.ack_request, 7), self.psn);
        if self.transport == Transport::Ud {
            out.put(self.key.to_be_bytes());
        }
        if self.has_queue() {
            out.put_24(0, self.queue);
        }
        if kind.has_range() || kind.has_operands() {
            out.put(self.addr.to_be_bytes()).put(self.key.to_be_bytes());
        }
        if kind.has_range() {
            out.put(self.total.to_be_bytes());
        }
        if kind.has_syndrome() {
            out.put_24(self.syndrome, self.msn);
        }
        if kind.has_operands() || kind == Kind::AtomicAcknowledge {
            out.put(self.word.to_be_bytes());
        }
        if kind.has_operands() {
            out.put(self.compare.to_be_bytes());
        }
        if kind.has_immediate() {
            out.put(self.immediate);
        }
        if kind == Kind::Notification {
            out.put([0; NOTIFICATION_LEN]);
        }
        out
    }

    /// Reads the bytes from the base transport header to the pad, and returns the payload too.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let mut from = Reader(bytes);
        let [opcode, bits, high, low] = from.take()?;
        let ((congestion, qp), (ack, psn)) = (from.take_24()?, from.take_24()?);
        let (transport, kind) = opcode::decode(opcode).ok_or(Malformed::Opcode(opcode))?;
        if bits & 0xf != 0 {
            return Err(Malformed::Version);
        }
        let mut packet = Self {
            solicited: bits & 0x80 != 0,
            migrated: bits & 0x40 != 0,
            congestion: (congestion & 0x80 != 0, congestion & 0x40 != 0),
            partition: u16::from_be_bytes([high, low]),
            ack_request: ack & 0x80 != 0,
            ..Self::new(transport, kind, qp, psn)
        };
        packet.read_extensions(&mut from)?;
        let len = from.0.len().checked_sub(usize::from(bits >> 4 & 3));
        let payload = &from.0[..len.ok_or(Malformed::Truncated)?];
        match bytes.len().is_multiple_of(4) && packet.can_carry(payload.len()) {
            true => Ok((packet, payload)),
            false => Err(Malformed::Length(payload.len())),
        }
    }

    #[inline]
    fn read_extensions(&mut self, from: &mut Reader<'_>) -> Result<(), Malformed> {
        let kind = self.kind;
        if self.transport == Transport::Ud {
            self.key = from.word()?;
        }
        if self.has_queue() {
            self.queue = from.take_24()?.1;
        }
        if kind.has_range() {
            (self.addr, self.key, self.total) = (from.long()?, from.word()?, from.word()?);
        }
        if kind.has_operands() {
            (self.addr, self.key) = (from.long()?, from.word()?);
            (self.word, self.compare) = (from.long()?, from.long()?);
        }
        if kind.has_syndrome() {
            (self.syndrome, self.msn) = from.take_24()?;
        }
        if kind.has_immediate() {
            self.immediate = from.take()?;
        }
        match kind {
            Kind::AtomicAcknowledge => self.word = from.long()?,
            Kind::Notification => _ = from.take::<NOTIFICATION_LEN>()?,
            _ => {}
        }
        Ok(())
    }

    /// Whether some path's MTU allows a payload of this length (clause 9.8.3.2.2).
    fn can_carry(&self, len: usize) -> bool {
        use Kind::*;
        let (least, most) = (Mtu::B256.bytes() as usize, Mtu::B4096.bytes() as usize);
        match (self.kind, self.kind.place()) {
            (Read | Acknowledge | AtomicAcknowledge | CompareSwap | FetchAdd, _) => len == 0,
            (Notification, _) => len == 0,
            (AtomicWrite, _) => len == 8,
            (_, Place::First | Place::Middle) => {
                len.is_power_of_two() && (least..=most).contains(&len)
            }
            (_, Place::Last) => (1..=most).contains(&len),
            (_, Place::Only) => len <= most,
        }
    }
}

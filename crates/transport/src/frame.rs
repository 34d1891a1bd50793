//! The header of a frame: the unit that links carry.
//!
//! A frame stands for a run of InfiniBand packets of one message. It takes one sequence number for
//! each MTU of payload, and all but a message's last frame hold a whole number of MTUs.

use bitflags::bitflags;
use cordage_ring::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use crate::address::GRH_LEN;
use crate::attributes::Mtu;

/// The version of this layout and of its meaning. A frame of another version is dropped.
pub const VERSION: u8 = 1;
/// Sequence numbers and queue pair numbers have 24 bits.
pub const MASK_24: u32 = (1 << 24) - 1;
/// The queue pair number of every multicast group.
pub const MULTICAST_QP: u32 = MASK_24;
/// The payload that every link can carry in one frame: the largest datagram.
pub const BASE_PAYLOAD: usize = Mtu::B4096.bytes() as usize + GRH_LEN;
/// The [`Header::total`] of a SEND that came from a wire, whose packets do not say how long it is.
pub const UNKNOWN_TOTAL: u32 = u32::MAX;
/// The most sequence numbers that may be unacknowledged: half of all (clause 9.7.1).
pub(crate) const WINDOW: u32 = 1 << 23;
const _: () = assert!(crate::MAX_MESSAGE / Mtu::B256.bytes() <= WINDOW);

/// Set in [`Header::srq`] when that is a connection's [token](crate::Terms::token).
pub const TOKEN: u32 = 1 << 31;
/// The [`Header::detail`] of a SEND that is only offered. The peer is to READ it with [`offer_key`].
pub const OFFER: u8 = 0xfe;
/// The [`Header::detail`] of a NAK that ends a connection with a token.
pub const HANG_UP: u8 = 0xff;

/// The key to the message that is on offer at a sequence number. No region has such a key.
pub const fn offer_key(psn: u32) -> u32 {
    !MASK_24 | psn
}

/// Whether it is an [`offer_key`].
#[inline]
pub const fn is_offer_key(key: u32) -> bool {
    key >= offer_key(0)
}

/// How far `psn` is ahead of `base`; negative if it is behind.
#[inline]
pub(crate) fn distance(psn: u32, base: u32) -> i32 {
    (psn.wrapping_sub(base) << 8) as i32 >> 8
}

/// What a frame asks for or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Op {
    /// Part of a SEND.
    Send,
    /// Part of a WRITE.
    Write,
    /// A READ request.
    Read,
    /// The payload is the word to compare and the word to store.
    CompareSwap,
    /// The payload is the word to add, and a word of zeros.
    FetchAdd,
    /// The payload is the word to store, and a word of zeros.
    AtomicWrite,
    /// Part of a READ's data, or an atomic's old word.
    Response,
    /// Nothing but [`Header::ack`].
    Ack,
    /// The request at [`Header::ack`] was refused; [`Header::detail`] is a [`Syndrome`].
    Nak,
}

impl Op {
    /// Whether it travels from a requester to a responder.
    #[inline]
    pub fn is_request(self) -> bool {
        (self as u8) < Self::Response as u8
    }
}

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// There is no receive; try again after the time with this code.
    NotReady(u8),
    /// An earlier frame is missing.
    Sequence,
    /// The operation, its length or its alignment is not acceptable.
    InvalidRequest,
    /// The key, range or right is wrong.
    Access,
    /// The responder's own buffer is faulty.
    Operation,
}

impl Syndrome {
    /// The byte of InfiniBand's acknowledge header (clause 9.7.5.2).
    pub fn encode(self) -> u8 {
        match self {
            Self::NotReady(timer) => 0x20 | timer & 0x1f,
            Self::Sequence => 0x60,
            Self::InvalidRequest => 0x61,
            Self::Access => 0x62,
            Self::Operation => 0x63,
        }
    }

    /// The reverse of [`Syndrome::encode`].
    pub fn decode(byte: u8) -> Option<Self> {
        Some(match byte {
            0x20..0x40 => Self::NotReady(byte & 0x1f),
            0x60 => Self::Sequence,
            0x61 => Self::InvalidRequest,
            0x62 => Self::Access,
            0x63 => Self::Operation,
            _ => return None,
        })
    }
}

/// A frame's flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Flags(u8);

bitflags! {
    impl Flags: u8 {
        /// The first frame of a message.
        const FIRST = 1;
        /// The last frame of a message.
        const LAST = 1 << 1;
        /// [`Header::immediate`] is for the receiver's completion.
        const IMMEDIATE = 1 << 2;
        /// [`Header::immediate`] is a key to invalidate.
        const INVALIDATE = 1 << 3;
        /// The completion is a solicited one.
        const SOLICITED = 1 << 4;
        /// The requester is waiting for an acknowledgement.
        const ACK_REQUEST = 1 << 5;
        /// A request whose [`Header::ack`] is valid.
        const ACK = 1 << 6;
        /// A datagram whose payload starts with a global route header.
        const GLOBAL = 1 << 7;
        /// A response that holds an atomic's old word.
        const WORD = 1 << 7;
    }
}

/// A frame's header, in the machine's byte order. With a ring's word and eight bytes of payload it
/// fills one cache line.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Header {
    /// [`VERSION`].
    pub version: u8,
    /// The sender's [`Service`](crate::Service) in the high four bits, and the [`Op`] in the low.
    pub kind: u8,
    /// The flags.
    pub flags: Flags,
    /// A connected sender's MTU code, a datagram's service level, or a NAK's syndrome.
    pub detail: u8,
    /// The sender's port.
    pub source_lid: u16,
    /// The receiver's port.
    pub lid: u16,
    /// The sender's queue pair.
    pub source_qp: u32,
    /// The receiver's queue pair.
    pub qp: u32,
    /// The frame's first sequence number.
    pub psn: u32,
    /// The first sequence number of the other direction that is not acknowledged.
    pub ack: u32,
    /// See [`Flags::IMMEDIATE`] and [`Flags::INVALIDATE`].
    pub immediate: u32,
    /// The remote key, or a datagram's queue key.
    pub key: u32,
    /// The whole message's length. In an answer, how many messages the responder has carried out.
    pub total: u32,
    /// An XRC request's shared receive queue, or a [`TOKEN`].
    pub srq: u32,
    /// The remote address of the message's first byte.
    pub addr: u64,
}

const _: () = assert!(size_of::<Header>() == 48);

impl Header {
    /// Its bytes. A header that is built in memory a field at a time, and then copied in wide pieces,
    /// stalls the processor; these are put together in registers.
    #[inline(always)]
    pub fn words(self) -> [u64; 6] {
        const _: () = assert!(cfg!(target_endian = "little"));
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let front = u32::from_le_bytes([self.version, self.kind, self.flags.bits(), self.detail]);
        [
            pair(front, u32::from(self.source_lid) | u32::from(self.lid) << 16),
            pair(self.source_qp, self.qp),
            pair(self.psn, self.ack),
            pair(self.immediate, self.key),
            pair(self.total, self.srq),
            self.addr,
        ]
    }

    /// The operation, unless it or the version is unknown.
    #[inline]
    pub fn op(&self) -> Option<Op> {
        use Op::*;
        const ALL: &[Op] =
            &[Send, Write, Read, CompareSwap, FetchAdd, AtomicWrite, Response, Ack, Nak];
        ALL.get(usize::from(self.kind & 0xf)).copied().filter(|_| self.version == VERSION)
    }

    /// The value of the sender's [`Service`](crate::Service).
    #[inline]
    pub fn service(&self) -> u8 {
        self.kind >> 4
    }
}

/// Frames that wait to be read, in order.
pub trait Frames {
    /// A copy of the first one's header, and its payload. `None` if there is none, or if it needs care.
    fn first(&mut self) -> Option<(Header, Bytes<'_>)>;

    /// Drops the one that [`Frames::first`] has just given.
    fn skip(&mut self);
}

impl Frames for Option<(&Header, Bytes<'_>)> {
    #[inline(always)]
    fn first(&mut self) -> Option<(Header, Bytes<'_>)> {
        self.map(|(header, payload)| (*header, payload))
    }

    #[inline(always)]
    fn skip(&mut self) {
        *self = None;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_headers_words_are_its_bytes() {
        let bytes: [u8; 48] = std::array::from_fn(|at| at as u8);
        let header: super::Header = zerocopy::transmute!(bytes);
        assert_eq!(zerocopy::IntoBytes::as_bytes(&header.words()), bytes);
    }
}

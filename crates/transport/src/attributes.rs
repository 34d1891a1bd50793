//! A queue pair's attributes. Values are those of `verbs.h`.

use std::fmt;

use bitflags::bitflags;
use serde::{Deserialize, Serialize};

use crate::address::Address;
use crate::request::Access;

/// A queue pair's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u8)]
#[non_exhaustive]
pub enum Service {
    /// Reliable connection.
    Rc = 2,
    /// Unreliable connection.
    Uc = 3,
    /// Unreliable datagram.
    Ud = 4,
    /// The sending end of an extended reliable connection.
    XrcSend = 9,
    /// The receiving end of an extended reliable connection.
    XrcReceive = 10,
}

impl Service {
    /// The type with this value in `verbs.h`.
    pub fn from_code(code: u32) -> Option<Self> {
        let all = [Self::Rc, Self::Uc, Self::Ud, Self::XrcSend, Self::XrcReceive];
        all.into_iter().find(|service| *service as u32 == code)
    }

    /// Whether requests are acknowledged and retransmitted.
    #[inline]
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }

    /// The type at the other end.
    #[inline]
    pub fn counterpart(self) -> Self {
        match self {
            Self::XrcSend => Self::XrcReceive,
            Self::XrcReceive => Self::XrcSend,
            other => other,
        }
    }
}

/// A queue pair's state (clause 10.3).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u8)]
pub enum State {
    /// New, or emptied.
    #[default]
    Reset,
    /// It takes receives but handles no traffic.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// Send queue drain: it finishes the requests that have started and starts no other.
    Sqd,
    /// Send queue error: an unreliable queue pair flushes its sends and still receives.
    Sqe,
    /// It flushes everything.
    Error,
}

impl State {
    /// The state with this value in `verbs.h`.
    pub fn from_code(code: u32) -> Option<Self> {
        let all =
            [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Error];
        all.get(code as usize).copied()
    }

    /// Whether incoming requests are carried out.
    #[inline]
    pub fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }
}

/// The bytes that one sequence number covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Mtu {
    /// 256 bytes.
    B256 = 1,
    /// 512 bytes.
    B512,
    /// 1,024 bytes.
    B1024,
    /// 2,048 bytes.
    B2048,
    /// 4,096 bytes.
    #[default]
    B4096,
}

impl Mtu {
    /// The MTU with this value in `verbs.h`.
    pub fn from_code(code: u32) -> Option<Self> {
        let all = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];
        all.get((code as usize).wrapping_sub(1)).copied()
    }

    /// The size in bytes.
    #[inline]
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// The sequence numbers that `len` bytes take. An empty message takes one.
    #[inline]
    pub(crate) fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> (7 + self as u32)) + 1
    }
}

/// The sizes of a queue pair's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Send requests posted and not yet known, from a polled completion, to have finished.
    pub sends: u32,
    /// Receives posted and not yet used.
    pub receives: u32,
    /// Pieces in a send request's list.
    pub send_pieces: u32,
    /// Pieces in a receive's list.
    pub receive_pieces: u32,
    /// Bytes in an inline payload.
    pub inline: u32,
}

bitflags! {
    /// Which [`Attributes`] a modification sets.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Mask: u32 {
        /// [`Attributes::state`].
        const STATE = 1;
        /// [`Attributes::current_state`].
        const CURRENT_STATE = 1 << 1;
        /// [`Attributes::notify_drained`].
        const NOTIFY_DRAINED = 1 << 2;
        /// [`Attributes::access`].
        const ACCESS = 1 << 3;
        /// [`Attributes::pkey_index`].
        const PKEY_INDEX = 1 << 4;
        /// [`Attributes::port`].
        const PORT = 1 << 5;
        /// [`Attributes::qkey`].
        const QKEY = 1 << 6;
        /// [`Attributes::address`].
        const ADDRESS = 1 << 7;
        /// [`Attributes::mtu`].
        const MTU = 1 << 8;
        /// [`Attributes::timeout`].
        const TIMEOUT = 1 << 9;
        /// [`Attributes::retries`].
        const RETRIES = 1 << 10;
        /// [`Attributes::rnr_retries`].
        const RNR_RETRIES = 1 << 11;
        /// [`Attributes::receive_psn`].
        const RECEIVE_PSN = 1 << 12;
        /// [`Attributes::max_reads`].
        const MAX_READS = 1 << 13;
        /// An alternate path, which is not supported.
        const ALTERNATE_PATH = 1 << 14;
        /// [`Attributes::rnr_timer`].
        const RNR_TIMER = 1 << 15;
        /// [`Attributes::send_psn`].
        const SEND_PSN = 1 << 16;
        /// [`Attributes::max_peer_reads`].
        const MAX_PEER_READS = 1 << 17;
        /// The migration state. Without an alternate path it is always "migrated".
        const MIGRATION = 1 << 18;
        /// [`Attributes::peer_qp`].
        const PEER_QP = 1 << 20;
    }
}

/// What can be set and queried on a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// The state.
    pub state: State,
    /// In a modification, the state that the caller believes it is in.
    pub current_state: State,
    /// Whether [`Event::Drained`](crate::Event::Drained) is wanted.
    pub notify_drained: bool,
    /// In a query, whether the send queue is still draining.
    pub draining: bool,
    /// The one-sided operations that the peer may use.
    pub access: Access,
    /// The partition's index: 0.
    pub pkey_index: u16,
    /// The port's number: 1.
    pub port: u8,
    /// The key that incoming datagrams must carry.
    pub qkey: u32,
    /// The peer's port.
    pub address: Address,
    /// The peer's queue pair number.
    pub peer_qp: u32,
    /// The path's MTU.
    pub mtu: Mtu,
    /// How long to wait for an acknowledgement: 4.096 µs times two to this power, or for ever if 0.
    pub timeout: u8,
    /// How often to retransmit without an answer, 0 to 7.
    pub retries: u8,
    /// How often to retry when the peer has no receive, 0 to 6, or 7 for ever.
    pub rnr_retries: u8,
    /// The code for how long the peer is to wait then, 0 (the longest) to 31.
    pub rnr_timer: u8,
    /// The next sequence number expected.
    pub receive_psn: u32,
    /// The next sequence number to send.
    pub send_psn: u32,
    /// How many READs and atomics may be outstanding.
    pub max_reads: u8,
    /// How many of the peer's may be.
    pub max_peer_reads: u8,
}

/// Why a call was refused. Nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// An argument is wrong, in the way given (EINVAL).
    Invalid(&'static str),
    /// The call is not allowed in this state (EINVAL).
    State(State),
    /// There is no transition between these states (EINVAL).
    Transition(State, State),
    /// The transition needs these attributes too (EINVAL).
    Missing(Mask),
    /// The transition does not take these attributes (EINVAL).
    Unexpected(Mask),
    /// The thing named is full, or the limit named has been reached (ENOMEM).
    Full(&'static str),
    /// The feature named is not supported (EOPNOTSUPP).
    Unsupported(&'static str),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(why) => f.write_str(why),
            Self::State(state) => write!(f, "not allowed in state {state:?}"),
            Self::Transition(from, to) => write!(f, "no transition from {from:?} to {to:?}"),
            Self::Missing(mask) => write!(f, "the transition also needs {}", mask.0),
            Self::Unexpected(mask) => write!(f, "the transition does not take {}", mask.0),
            Self::Full(what) => write!(f, "no room in {what}"),
            Self::Unsupported(what) => write!(f, "{what} is not supported"),
        }
    }
}

impl std::error::Error for Refusal {}

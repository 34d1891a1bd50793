//! What a [`Manager`](crate::Manager) is told and what it reports.

use std::fmt;
use std::time::Duration;

use crate::wire::{ParseError, Path};

/// A manager's identity, patience and limits. Timeouts given as `u8` are exponents: 4.096 µs × 2ⁿ.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The local device.
    pub guid: u64,
    /// Decides connection IDs and starting sequence numbers. It should differ from run to run.
    pub seed: u64,
    /// How long to wait for an answer before a retry is counted.
    pub response_timeout: u8,
    /// How many retries are counted before giving up, at most 15.
    pub max_retries: u8,
    /// The wait before the first repeat. It doubles up to the response timeout and only then do repeats
    /// count, so a short one makes a full backlog cheap without making the manager impatient.
    pub first_repeat: Duration,
    /// How long a peer is asked to wait while the application makes up its mind.
    pub service_timeout: u8,
    /// The most connections that the application may hold.
    pub max_connections: usize,
    /// The most connections remembered after their release. The oldest are forgotten first.
    pub max_lingering: usize,
}

impl Config {
    /// Linux's timeouts, for the device `guid`.
    pub fn new(guid: u64, seed: u64) -> Self {
        Self {
            guid,
            seed,
            response_timeout: 20,
            max_retries: 15,
            first_repeat: Duration::MAX,
            service_timeout: 24,
            max_connections: 1 << 20,
            max_lingering: 512,
        }
    }
}

/// A connection, or a question about a datagram service: the local communication ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(crate) u32);

/// A listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId {
    pub(crate) service_id: u64,
    pub(crate) serial: u64,
}

/// The kind of queue pair being connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Extended reliable connection: the requester sends and the listener receives.
    Xrc,
    /// Unreliable datagrams: a question and its answer, with no connection.
    Ud,
}

/// How to reach the peer, seen from this side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// Addresses and timing.
    pub path: Path,
    /// The path MTU, coded as in verbs.
    pub mtu: u8,
    /// The partition.
    pub pkey: u16,
}

/// What one side says about itself when it requests or accepts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// Its queue pair.
    pub qpn: u32,
    /// The Q_Key of a datagram service.
    pub qkey: u32,
    /// How many READs and atomics it serves at once.
    pub responder_resources: u8,
    /// How many READs and atomics it issues at once.
    pub initiator_depth: u8,
    /// The retry count of both queue pairs, at most 7. Only the requester has a say.
    pub retry_count: u8,
    /// The RNR retry count of the other side's queue pair, at most 7.
    pub rnr_retry_count: u8,
    /// Whether it has end-to-end flow control.
    pub flow_control: bool,
    /// Whether its queue pair uses a shared receive queue.
    pub srq: bool,
    /// Whose enhanced connection options these are, or 0.
    pub vendor: u32,
    /// The enhanced connection options.
    pub vendor_options: u32,
    /// For the other application, which gets it padded with zeroes to the message's capacity.
    pub private_data: Vec<u8>,
}

/// What the local queue pair's attributes should be, as far as is known yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Negotiated {
    /// The kind of queue pair.
    pub transport: Transport,
    /// Whether this side made the request.
    pub active: bool,
    /// The way to the peer.
    pub route: Route,
    /// The peer's queue pair, once the peer has named it.
    pub remote_qpn: Option<u32>,
    /// The first sequence number to send.
    pub send_psn: u32,
    /// The first sequence number to expect.
    pub receive_psn: u32,
    /// How many READs and atomics to serve at once.
    pub responder_resources: u8,
    /// How many READs and atomics to issue at once.
    pub initiator_depth: u8,
    /// The retry count.
    pub retry_count: u8,
    /// The RNR retry count.
    pub rnr_retry_count: u8,
}

/// Why a connection was rejected (clause 12.6.7.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reason(pub u16);

impl Reason {
    /// The peer has no room for another connection.
    pub const NO_RESOURCES: Self = Self(3);
    /// The peer stopped waiting.
    pub const TIMEOUT: Self = Self(4);
    /// The peer knows no such connection.
    pub const INVALID_ID: Self = Self(6);
    /// Nobody listens there.
    pub const INVALID_SERVICE: Self = Self(8);
    /// The listener wants another kind of queue pair.
    pub const INVALID_TRANSPORT: Self = Self(9);
    /// The path MTU is none of the five sizes.
    pub const INVALID_MTU: Self = Self(26);
    /// The application said no, or went away.
    pub const CONSUMER: Self = Self(28);
    /// The application does not support the enhanced connection options.
    pub const VENDOR_OPTION: Self = Self(35);
}

/// The verdict on a question about a datagram service (clause 12.11.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceStatus(pub u8);

impl ServiceStatus {
    /// The answer names a queue pair.
    pub const VALID: Self = Self(0);
    /// Nobody listens there.
    pub const UNSUPPORTED: Self = Self(1);
    /// The application said no, or went away.
    pub const REJECTED: Self = Self(2);
    /// The peer has no room.
    pub const NO_QUEUE_PAIR: Self = Self(3);
}

/// Something that happened to a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A new connection asks to be accepted. It fills a place in the backlog until it is taken.
    Requested {
        /// Who was asked.
        listener: ListenerId,
        /// The requester's terms. The private data begins with an [`ip::Header`](crate::ip::Header).
        offer: Offer,
    },
    /// The listener accepted. Ready the queue pair, then confirm.
    Replied(Offer),
    /// The requester confirmed.
    Established,
    /// The peer refused or abandoned the connection.
    Rejected {
        /// Why.
        reason: Reason,
        /// From the other application.
        private_data: Vec<u8>,
    },
    /// A question about a datagram service was answered.
    Resolved {
        /// The verdict.
        status: ServiceStatus,
        /// The queue pair, its Q_Key and private data.
        offer: Offer,
    },
    /// A request or reply was never answered.
    Unreachable,
    /// An established connection is over. Reported once.
    Disconnected {
        /// Whether this side asked and the peer never answered.
        timed_out: bool,
    },
    /// The connection's last packets have left the network, so its queue pair may be used again.
    TimewaitOver,
}

/// Why a call was refused. Nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The connection is unknown, or its state does not allow the call.
    State,
    /// The connection is established already.
    Established,
    /// The message holds only this many bytes of private data.
    PrivateData(usize),
    /// [`Config::max_connections`] is reached.
    Full,
    /// A datagram could not be read.
    Malformed(ParseError),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::State => f.write_str("the connection's state does not allow this"),
            Self::Established => f.write_str("the connection is established already"),
            Self::PrivateData(limit) => {
                write!(f, "the message holds at most {limit} bytes of private data")
            }
            Self::Full => f.write_str("too many connections"),
            Self::Malformed(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

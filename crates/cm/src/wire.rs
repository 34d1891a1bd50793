//! The connection messages (clauses 12.6 and 12.11), each a 256-byte management datagram.
//!
//! `local` and `remote` are seen from a message's sender. Timeouts are exponents: 4.096 µs × 2ⁿ.

use std::fmt;

use crate::bits::{Field, record};

/// The length of every management datagram.
pub const DATAGRAM_LEN: usize = 256;
const HEADER_LEN: usize = 24;
const BODY_LEN: usize = DATAGRAM_LEN - HEADER_LEN;
/// Base version 1, the communication management class, class version 2, method Send.
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];

record! {
    /// The way between two ports.
    Path[44] {
        /// The requester's LID.
        local_lid: u16 = (0, 0, 16),
        /// The listener's LID.
        remote_lid: u16 = (2, 0, 16),
        /// The requester's GID.
        local_gid: [u8; 16] = (4, 0, 128),
        /// The listener's GID.
        remote_gid: [u8; 16] = (20, 0, 128),
        /// The flow label of the global route header.
        flow_label: u32 = (36, 0, 20),
        /// The static rate, coded as in verbs.
        rate: u8 = (39, 2, 6),
        /// The traffic class of the global route header.
        traffic_class: u8 = (40, 0, 8),
        /// The hop limit of the global route header.
        hop_limit: u8 = (41, 0, 8),
        /// The service level.
        service_level: u8 = (42, 0, 4),
        /// Whether both ports are in one subnet.
        subnet_local: bool = (42, 4, 1),
        /// How long a queue pair waits for an acknowledgement.
        ack_timeout: u8 = (43, 0, 5),
    }
}

record! {
    /// REQ: asks for a connection.
    Request[BODY_LEN] {
        /// The sender's name for the connection.
        local_id: u32 = (0, 0, 32),
        /// Whose enhanced connection options the datagram's modifier holds.
        vendor: u32 = (5, 0, 24),
        /// The service to connect to.
        service_id: u64 = (8, 0, 64),
        /// The sender's device.
        guid: u64 = (16, 0, 64),
        /// The sender's Q_Key, for reliable datagrams.
        qkey: u32 = (28, 0, 32),
        /// The sender's queue pair.
        qpn: u32 = (32, 0, 24),
        /// How many READs and atomics the sender serves at once.
        responder_resources: u8 = (35, 0, 8),
        /// How many READs and atomics the sender issues at once.
        initiator_depth: u8 = (39, 0, 8),
        /// How long the receiver may take to answer.
        remote_response_timeout: u8 = (43, 0, 5),
        /// 0 for RC, 1 for UC, 3 to consult `extended_transport`.
        transport: u8 = (43, 5, 2),
        /// Whether the sender has end-to-end flow control.
        flow_control: bool = (43, 7, 1),
        /// The first sequence number that the sender expects.
        starting_psn: u32 = (44, 0, 24),
        /// How long the sender may take to answer.
        local_response_timeout: u8 = (47, 0, 5),
        /// The retry count of both queue pairs.
        retry_count: u8 = (47, 5, 3),
        /// The partition.
        pkey: u16 = (48, 0, 16),
        /// The path MTU, coded as in verbs.
        mtu: u8 = (50, 0, 4),
        /// The RNR retry count for the receiver's queue pair.
        rnr_retry_count: u8 = (50, 5, 3),
        /// How often either side may repeat a connection message.
        max_retries: u8 = (51, 0, 4),
        /// Whether the sender's queue pair uses a shared receive queue.
        srq: bool = (51, 4, 1),
        /// 1 for XRC.
        extended_transport: u8 = (51, 5, 3),
        /// The path to use.
        primary: Path = (52, 0, 352),
        /// The path to fail over to, or zeroes.
        alternate: Path = (96, 0, 352),
        /// For the listener.
        private_data: [u8; 92] = (140, 0, 736),
    }
}

record! {
    /// MRA: a request or reply has arrived, and its answer will take a while.
    Receipt[BODY_LEN] {
        /// The sender's name for the connection.
        local_id: u32 = (0, 0, 32),
        /// The receiver's name for the connection.
        remote_id: u32 = (4, 0, 32),
        /// 0 for a request, 1 for a reply.
        subject: u8 = (8, 0, 2),
        /// How long the answer may take.
        service_timeout: u8 = (9, 0, 5),
        /// For the peer.
        private_data: [u8; 222] = (10, 0, 1776),
    }
}

record! {
    /// REJ: refuses or abandons a connection.
    Reject[BODY_LEN] {
        /// The sender's name for the connection, or 0.
        local_id: u32 = (0, 0, 32),
        /// The receiver's name for the connection, or 0 if the sender never learnt it.
        remote_id: u32 = (4, 0, 32),
        /// 0 for a request, 1 for a reply, 2 for neither.
        subject: u8 = (8, 0, 2),
        /// How many bytes of `info` count.
        info_len: u8 = (9, 0, 7),
        /// See [`Reason`](crate::Reason).
        reason: u16 = (10, 0, 16),
        /// Detail that depends on the reason.
        info: [u8; 72] = (12, 0, 576),
        /// For the peer.
        private_data: [u8; 148] = (84, 0, 1184),
    }
}

record! {
    /// REP: accepts a request.
    Reply[BODY_LEN] {
        /// The sender's name for the connection.
        local_id: u32 = (0, 0, 32),
        /// The receiver's name for the connection.
        remote_id: u32 = (4, 0, 32),
        /// The sender's Q_Key, for reliable datagrams.
        qkey: u32 = (8, 0, 32),
        /// The sender's queue pair.
        qpn: u32 = (12, 0, 24),
        /// The top byte of the vendor of the enhanced connection options.
        vendor_high: u8 = (15, 0, 8),
        /// Its middle byte.
        vendor_middle: u8 = (19, 0, 8),
        /// The first sequence number that the sender expects.
        starting_psn: u32 = (20, 0, 24),
        /// The vendor's low byte.
        vendor_low: u8 = (23, 0, 8),
        /// How many READs and atomics the sender serves at once.
        responder_resources: u8 = (24, 0, 8),
        /// How many READs and atomics the sender issues at once.
        initiator_depth: u8 = (25, 0, 8),
        /// How long the sender's device may take to acknowledge.
        ack_delay: u8 = (26, 0, 5),
        /// 0 if the alternate path, where there is one, is accepted; 1 if failover is unsupported.
        failover: u8 = (26, 5, 2),
        /// Whether the sender has end-to-end flow control.
        flow_control: bool = (26, 7, 1),
        /// The RNR retry count for the receiver's queue pair.
        rnr_retry_count: u8 = (27, 0, 3),
        /// Whether the sender's queue pair uses a shared receive queue.
        srq: bool = (27, 3, 1),
        /// The sender's device.
        guid: u64 = (28, 0, 64),
        /// For the requester.
        private_data: [u8; 196] = (36, 0, 1568),
    }
}

record! {
    /// RTU, which confirms a reply, or DREP, which confirms a disconnect.
    Confirm[BODY_LEN] {
        /// The sender's name for the connection.
        local_id: u32 = (0, 0, 32),
        /// The receiver's name for the connection.
        remote_id: u32 = (4, 0, 32),
        /// For the peer.
        private_data: [u8; 224] = (8, 0, 1792),
    }
}

record! {
    /// DREQ: ends a connection.
    Disconnect[BODY_LEN] {
        /// The sender's name for the connection.
        local_id: u32 = (0, 0, 32),
        /// The receiver's name for the connection.
        remote_id: u32 = (4, 0, 32),
        /// The receiver's queue pair.
        remote_qpn: u32 = (8, 0, 24),
        /// For the peer.
        private_data: [u8; 220] = (12, 0, 1760),
    }
}

record! {
    /// SIDR_REQ: asks which datagram queue pair offers a service.
    ServiceRequest[BODY_LEN] {
        /// The sender's name for the question.
        request_id: u32 = (0, 0, 32),
        /// The partition.
        pkey: u16 = (4, 0, 16),
        /// The service.
        service_id: u64 = (8, 0, 64),
        /// For the listener.
        private_data: [u8; 216] = (16, 0, 1728),
    }
}

record! {
    /// SIDR_REP: names the datagram queue pair of a service.
    ServiceReply[BODY_LEN] {
        /// Copied from the request.
        request_id: u32 = (0, 0, 32),
        /// See [`ServiceStatus`](crate::ServiceStatus).
        status: u8 = (4, 0, 8),
        /// How many bytes of `info` count.
        info_len: u8 = (5, 0, 8),
        /// The top bytes of the vendor of the enhanced connection options.
        vendor_high: u16 = (6, 0, 16),
        /// The queue pair.
        qpn: u32 = (8, 0, 24),
        /// The vendor's low byte.
        vendor_low: u8 = (11, 0, 8),
        /// Copied from the request.
        service_id: u64 = (12, 0, 64),
        /// The queue pair's Q_Key.
        qkey: u32 = (20, 0, 32),
        /// Detail that depends on the status.
        info: [u8; 72] = (24, 0, 576),
        /// For the requester.
        private_data: [u8; 136] = (96, 0, 1088),
    }
}

macro_rules! messages {
    ($($(#[$doc:meta])* $attribute:literal => $variant:ident($body:ty),)*) => {
        /// What a datagram says.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Message {
            $($(#[$doc])* $variant($body),)*
        }

        impl Message {
            fn parse(attribute: u16, body: &[u8]) -> Result<Self, ParseError> {
                match attribute {
                    $($attribute => Ok(Self::$variant(Field::get(body, 0, 0))),)*
                    _ => Err(ParseError::Attribute(attribute)),
                }
            }

            /// Writes the body and returns the attribute that names it.
            fn encode(&self, bytes: &mut [u8]) -> u16 {
                match self {
                    $(Self::$variant(body) => {
                        body.put(bytes, 0, 0);
                        $attribute
                    })*
                }
            }
        }
    };
}

messages! {
    /// REQ.
    0x10 => Request(Request),
    /// MRA.
    0x11 => Receipt(Receipt),
    /// REJ.
    0x12 => Reject(Reject),
    /// REP.
    0x13 => Reply(Reply),
    /// RTU.
    0x14 => Ready(Confirm),
    /// DREQ.
    0x15 => Disconnect(Disconnect),
    /// DREP.
    0x16 => Disconnected(Confirm),
    /// SIDR_REQ.
    0x17 => ServiceRequest(ServiceRequest),
    /// SIDR_REP.
    0x18 => ServiceReply(ServiceReply),
}

/// A message and the fields of the management header that vary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// Chosen by whoever begins an exchange, and echoed in the answers.
    pub transaction: u64,
    /// The enhanced connection options of a request or reply.
    pub modifier: u32,
    /// The message.
    pub message: Message,
}

impl Datagram {
    /// Reads a datagram. Reserved and reliable-datagram fields are ignored.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        if bytes.len() != DATAGRAM_LEN {
            return Err(ParseError::Length(bytes.len()));
        }
        let preamble = Field::get(bytes, 0, 32);
        if preamble != PREAMBLE {
            return Err(ParseError::Class(preamble));
        }
        Ok(Self {
            transaction: Field::get(&bytes[8..], 0, 64),
            modifier: Field::get(&bytes[20..], 0, 32),
            message: Message::parse(Field::get(&bytes[16..], 0, 16), &bytes[HEADER_LEN..])?,
        })
    }

    /// The bytes to send.
    pub fn encode(&self) -> [u8; DATAGRAM_LEN] {
        let mut bytes = [0; DATAGRAM_LEN];
        let attribute = self.message.encode(&mut bytes[HEADER_LEN..]);
        PREAMBLE.put(&mut bytes, 0, 32);
        self.transaction.put(&mut bytes[8..], 0, 64);
        attribute.put(&mut bytes[16..], 0, 16);
        self.modifier.put(&mut bytes[20..], 0, 32);
        bytes
    }
}

/// Why some bytes are not a connection message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParseError {
    /// They have this length.
    Length(usize),
    /// They begin with this base version, class, class version and method.
    Class([u8; 4]),
    /// They hold a message of this unknown kind.
    Attribute(u16),
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Length(len) => {
                write!(f, "a management datagram has {DATAGRAM_LEN} bytes, not {len}")
            }
            Self::Class(found) => {
                write!(f, "a connection message begins with {PREAMBLE:?}, not {found:?}")
            }
            Self::Attribute(attribute) => {
                write!(f, "unsupported connection message {attribute:#x}")
            }
        }
    }
}

impl std::error::Error for ParseError {}

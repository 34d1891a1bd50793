//! The first byte of a packet, and the headers that it calls for (clause 9.2.1).

use cordage_transport::Service;

/// The transport service: an opcode's high three bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Transport {
    /// Reliable connection.
    #[default]
    Rc = 0x00,
    /// Unreliable connection.
    Uc = 0x20,
    /// Unreliable datagram.
    Ud = 0x60,
    /// Congestion notification.
    Congestion = 0x80,
    /// Extended reliable connection.
    Xrc = 0xa0,
}

impl From<Service> for Transport {
    fn from(service: Service) -> Self {
        match service {
            Service::Rc => Self::Rc,
            Service::Uc => Self::Uc,
            Service::Ud => Self::Ud,
            _ => Self::Xrc,
        }
    }
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The first of several.
    First,
    /// Neither the first nor the last.
    Middle,
    /// The last of several.
    Last,
    /// The whole message.
    Only,
}

impl Place {
    /// The place of a packet that does or does not begin and end its message.
    pub fn new(first: bool, last: bool) -> Self {
        match (first, last) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    /// Whether it begins a message.
    pub fn is_first(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    /// Whether it ends a message.
    pub fn is_last(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// What a packet asks for or answers: an opcode's low five bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Part of a SEND.
    Send(Place),
    /// The end of a SEND with an immediate value.
    SendImmediate(Place),
    /// The end of a SEND with a key to invalidate.
    SendInvalidate(Place),
    /// Part of a WRITE.
    Write(Place),
    /// The end of a WRITE with an immediate value.
    WriteImmediate(Place),
    /// A READ request.
    Read,
    /// Part of a READ's data.
    Response(Place),
    /// An ACK or a NAK.
    #[default]
    Acknowledge,
    /// An atomic's old word.
    AtomicAcknowledge,
    /// Compare and swap.
    CompareSwap,
    /// Fetch and add.
    FetchAdd,
    /// A WRITE of one word at once.
    AtomicWrite,
    /// A congestion notification (annex A17.9.3).
    Notification,
}

/// Lists each kind once, for both directions.
macro_rules! codes {
    ($($code:literal => $kind:ident $(($place:ident))?,)*) => {
        impl Kind {
            /// Its five bits. A value at the end of a message that does not end there is left out.
            pub(crate) fn code(self) -> u8 {
                match self {
                    $(Self::$kind $((Place::$place))? => $code,)*
                    Self::SendImmediate(place) | Self::SendInvalidate(place) => Self::Send(place).code(),
                    Self::WriteImmediate(place) => Self::Write(place).code(),
                    Self::Notification => 1,
                }
            }

            fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$kind $((Place::$place))?),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    0x00 => Send(First),
    0x01 => Send(Middle),
    0x02 => Send(Last),
    0x03 => SendImmediate(Last),
    0x04 => Send(Only),
    0x05 => SendImmediate(Only),
    0x06 => Write(First),
    0x07 => Write(Middle),
    0x08 => Write(Last),
    0x09 => WriteImmediate(Last),
    0x0a => Write(Only),
    0x0b => WriteImmediate(Only),
    0x0c => Read,
    0x0d => Response(First),
    0x0e => Response(Middle),
    0x0f => Response(Last),
    0x10 => Response(Only),
    0x11 => Acknowledge,
    0x12 => AtomicAcknowledge,
    0x13 => CompareSwap,
    0x14 => FetchAdd,
    0x16 => SendInvalidate(Last),
    0x17 => SendInvalidate(Only),
    0x1d => AtomicWrite,
}

/// An opcode's meaning, if its transport has such an operation.
pub(crate) fn decode(opcode: u8) -> Option<(Transport, Kind)> {
    let code = opcode & 0x1f;
    let transport = match (opcode >> 5, code) {
        (0, _) => Transport::Rc,
        (1, ..=0x0b) => Transport::Uc,
        (3, 4 | 5) => Transport::Ud,
        (4, 1) => return Some((Transport::Congestion, Kind::Notification)),
        (5, _) => Transport::Xrc,
        _ => return None,
    };
    Some((transport, Kind::from_code(code)?))
}

impl Kind {
    /// Its place in its message.
    pub fn place(self) -> Place {
        match self {
            Self::Send(place)
            | Self::SendImmediate(place)
            | Self::SendInvalidate(place)
            | Self::Write(place)
            | Self::WriteImmediate(place)
            | Self::Response(place) => place,
            _ => Place::Only,
        }
    }

    /// Whether it travels from a requester to a responder.
    pub fn is_request(self) -> bool {
        use Kind::*;
        !matches!(self, Response(_) | Acknowledge | AtomicAcknowledge | Notification)
    }

    /// Whether it has an RDMA extended transport header.
    pub(crate) fn has_range(self) -> bool {
        match self {
            Self::Write(place) | Self::WriteImmediate(place) => place.is_first(),
            _ => matches!(self, Self::Read | Self::AtomicWrite),
        }
    }

    /// Whether it has an atomic extended transport header.
    pub(crate) fn has_operands(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether it has an ACK extended transport header.
    pub(crate) fn has_syndrome(self) -> bool {
        match self {
            Self::Response(place) => place != Place::Middle,
            _ => matches!(self, Self::Acknowledge | Self::AtomicAcknowledge),
        }
    }

    /// Whether it has an immediate value or a key to invalidate.
    pub(crate) fn has_immediate(self) -> bool {
        use Kind::*;
        matches!(self, SendImmediate(_) | SendInvalidate(_) | WriteImmediate(_))
            && self.place().is_last()
    }
}

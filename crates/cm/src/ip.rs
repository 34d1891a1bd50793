//! IP addressing (annex A11): a port is a service, and a request's private data begins with addresses.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::bits::Field;

/// The service that stands for `port` in the port space numbered `space`.
pub fn service_id(space: u16, port: u16) -> u64 {
    u64::from(space) << 16 | u64::from(port)
}

/// The addresses at the start of a request's private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The requester.
    pub source: SocketAddr,
    /// The listener, whose port is in the service ID.
    pub destination: IpAddr,
}

impl Header {
    /// How much of the private data the header takes.
    pub const LEN: usize = 36;

    /// Splits private data into the header and the application's part.
    pub fn parse(private_data: &[u8]) -> Option<(Self, &[u8])> {
        let (bytes, rest) = private_data.split_at_checked(Self::LEN)?;
        let address = |at: usize| match (bytes[0], bytes[1] >> 4) {
            (0, 4) => Some(IpAddr::from(<[u8; 4]>::get(&bytes[at + 12..], 0, 32))),
            (0, 6) => Some(IpAddr::from(<[u8; 16]>::get(&bytes[at..], 0, 128))),
            _ => None,
        };
        let source = SocketAddr::new(address(4)?, Field::get(&bytes[2..], 0, 16));
        Some((Self { source, destination: address(20)? }, rest))
    }

    /// The header's bytes. If only one address is IPv6, the other is mapped.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let narrow = self.source.is_ipv4() && self.destination.is_ipv4();
        let widen = if narrow { Ipv4Addr::to_ipv6_compatible } else { Ipv4Addr::to_ipv6_mapped };
        let mut bytes = [0; Self::LEN];
        bytes[1] = if narrow { 0x40 } else { 0x60 };
        self.source.port().put(&mut bytes[2..], 0, 16);
        for (at, address) in [(4, self.source.ip()), (20, self.destination)] {
            let wide = match address {
                IpAddr::V4(address) => widen(&address),
                IpAddr::V6(address) => address,
            };
            wide.octets().put(&mut bytes[at..], 0, 128);
        }
        bytes
    }
}

/// The destinations that a listener answers for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every address of both families.
    Any,
    /// This address, or every address of its family if it is unspecified.
    Only(IpAddr),
}

impl Scope {
    /// Whether a request for `destination` is meant for this listener.
    pub fn covers(self, destination: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Only(own) => {
                own == destination || own.is_unspecified() && own.is_ipv4() == destination.is_ipv4()
            }
        }
    }
}

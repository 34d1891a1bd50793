//! Socket addresses as the commands carry them.

use std::ffi::c_int;
use std::net::{SocketAddr, SocketAddrV6};

use libc::{AF_IB, AF_INET, AF_INET6, AF_UNSPEC};

/// What the bytes of a `struct sockaddr` hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Given {
    Nothing,
    Ip(SocketAddr),
    /// A GID and a service ID, which only the kernel's devices answer to.
    InfiniBand,
}

impl Given {
    /// `bytes` is at least as long as a `sockaddr_in6`.
    pub fn parse(bytes: &[u8]) -> Result<Self, c_int> {
        fn at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[offset + index])
        }
        let port = u16::from_be_bytes(at(bytes, 2));
        match c_int::from(u16::from_ne_bytes(at(bytes, 0))) {
            AF_UNSPEC => Ok(Self::Nothing),
            AF_INET => Ok(Self::Ip((at::<4>(bytes, 4), port).into())),
            AF_INET6 => {
                let scope = u32::from_ne_bytes(at(bytes, 24));
                Ok(Self::Ip(SocketAddrV6::new(at::<16>(bytes, 8).into(), port, 0, scope).into()))
            }
            AF_IB => Ok(Self::InfiniBand),
            _ => Err(libc::EINVAL),
        }
    }

    pub fn ip(self) -> Result<SocketAddr, c_int> {
        match self {
            Self::Ip(address) => Ok(address),
            Self::InfiniBand => Err(libc::EAFNOSUPPORT),
            Self::Nothing => Err(libc::EINVAL),
        }
    }
}

/// Writes a `sockaddr_in` or `sockaddr_in6` into zeroed `bytes`, and returns its size.
pub fn put(address: Option<SocketAddr>, bytes: &mut [u8]) -> u16 {
    let Some(address) = address else { return 0 };
    let (family, size) = match address {
        SocketAddr::V4(address) => {
            bytes[4..8].copy_from_slice(&address.ip().octets());
            (AF_INET, size_of::<libc::sockaddr_in>())
        }
        SocketAddr::V6(address) => {
            bytes[8..24].copy_from_slice(&address.ip().octets());
            bytes[24..28].copy_from_slice(&address.scope_id().to_ne_bytes());
            (AF_INET6, size_of::<libc::sockaddr_in6>())
        }
    };
    bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
    size as u16
}

/// Writes a `sockaddr_ib` into zeroed `bytes`, and returns its size.
pub fn put_gid(gid: [u8; 16], pkey: u16, service_id: u64, bytes: &mut [u8]) -> u16 {
    bytes[..2].copy_from_slice(&(AF_IB as u16).to_ne_bytes());
    bytes[2..4].copy_from_slice(&pkey.to_be_bytes());
    bytes[8..24].copy_from_slice(&gid);
    bytes[24..32].copy_from_slice(&service_id.to_be_bytes());
    48
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_survive_with_their_scope() {
        for (text, size) in [("192.0.2.7:513", 16), ("[fe80::1%3]:7", 28)] {
            let (address, mut bytes) = (text.parse().unwrap(), [0; 28]);
            assert_eq!(put(Some(address), &mut bytes), size);
            assert_eq!(Given::parse(&bytes), Ok(Given::Ip(address)));
        }
        assert_eq!(Given::parse(&[0x7f; 28]), Err(libc::EINVAL));
    }
}

//! TCP sockets, as the kernel knows them and as the directory names them.

use std::hash::Hasher;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::names::{Name, Space};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const TCP_LISTEN: u8 = 10;

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Socket {
    /// A number that the kernel never gives another socket.
    pub cookie: u64,
    /// Who made or accepted it.
    pub user: u32,
    /// Whether some process has it open.
    pub is_open: bool,
}

/// The TCP sockets of the calling thread's network namespace. See `sock_diag(7)`.
pub struct Sockets(OwnedFd);

impl Sockets {
    pub fn open() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::DGRAM);
        Ok(Self(net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG))?))
    }

    /// The socket at `local` that is connected to `remote`.
    pub fn find(&self, local: SocketAddr, remote: SocketAddr) -> Option<Socket> {
        let mut request = [0; 72];
        let mut put =
            |at: usize, bytes: &[u8]| request[at..at + bytes.len()].copy_from_slice(bytes);
        put(0, &72u32.to_ne_bytes());
        put(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
        put(6, &NLM_F_REQUEST.to_ne_bytes());
        let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        put(16, &[family.as_raw() as u8, net::ipproto::TCP.as_raw().get() as u8]);
        put(20, &[0xff; 4]);
        for (port, address, end) in [(24, 28, local), (26, 44, remote)] {
            put(port, &end.port().to_be_bytes());
            match end.ip() {
                IpAddr::V4(ip) => put(address, &ip.octets()),
                IpAddr::V6(ip) => put(address, &ip.octets()),
            }
        }
        if let SocketAddr::V6(local) = local {
            put(60, &local.scope_id().to_ne_bytes());
        }
        put(64, &[0xff; 8]);
        (local.is_ipv4() == remote.is_ipv4()).then_some(())?;
        net::send(&self.0, &request, SendFlags::empty()).ok()?;

        let mut reply = [0; 512];
        let (len, _) = net::recv(&self.0, &mut reply, RecvFlags::DONTWAIT).ok()?;
        // Without such a connection, the kernel answers with the port's listener.
        if len < 88 || reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() || reply[17] == TCP_LISTEN {
            return None;
        }
        let word = |at: usize| reply[at..].first_chunk().map(|word| u32::from_ne_bytes(*word));
        let cookie = u64::from(word(64)?) << 32 | u64::from(word(60)?);
        Some(Socket { cookie, user: word(80)?, is_open: word(84)? != 0 })
    }
}

/// The name that says: the owner of the socket at `local`, connected to `remote`, has bound `port`. Only
/// a daemon that has asked the kernel puts it in the directory.
pub fn name(local: SocketAddr, remote: SocketAddr, port: u16) -> Name {
    let digest = |key| {
        // Unlike the default hasher's, its results are the same on every host.
        #[allow(deprecated)]
        let mut hasher = std::hash::SipHasher::new_with_keys(key, 0);
        hasher.write(format!("{} {}", local.ip(), remote.ip()).as_bytes());
        hasher.write(&[local.port().to_be_bytes(), remote.port().to_be_bytes()].concat());
        u128::from(hasher.finish())
    };
    let address = (digest(1) << 64 | digest(2)).to_be_bytes();
    Name { flags: port, ..Name::of_address(Space::Socket, address) }
}

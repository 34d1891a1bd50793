//! Which user is at the other end of a loopback connection, by the kernel's word.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr, TcpStream};

/// The user that owns the peer's socket, if that is in this network namespace.
pub(crate) fn user(stream: &TcpStream) -> Option<u32> {
    let ends = [stream.peer_addr().ok()?, stream.local_addr().ok()?].map(canonical);
    let search = |table| {
        let lines = BufReader::new(File::open(format!("/proc/self/net/{table}")).ok()?).lines();
        lines.map_while(Result::ok).find_map(|line| owner(&line, ends))
    };
    // A table that changes while it is read can skip a line.
    ["tcp", "tcp6"].into_iter().cycle().take(6).find_map(search)
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn owner(line: &str, ends: [SocketAddr; 2]) -> Option<u32> {
    let mut fields = line.split_whitespace().skip(1);
    if [address(fields.next()?)?, address(fields.next()?)?] != ends {
        return None;
    }
    let (user, inode) = (fields.nth(4)?, fields.nth(1)?);
    // A socket that has been closed is listed as root's.
    user.parse().ok().filter(|_| inode != "0")
}

/// The address is in hexadecimal words of the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let ip = ip.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some(canonical(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?)))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_peer_is_known_only_while_its_socket_is_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, _) = listener.accept().unwrap();
        assert_eq!(user(&server), Some(std::fs::metadata("/proc/self").unwrap().uid()));
        drop(client);
        assert_eq!(user(&server), None);
    }
}

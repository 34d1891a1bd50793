//! Ports that no other test uses.

use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Below Linux's ephemeral range, so that no outgoing connection takes a port before its server.
const PORTS: Range<u16> = 20_000..32_000;

/// A claim on a port that other test processes respect.
pub(crate) struct Reservation {
    pub(crate) port: u16,
    _claim: UnixListener,
}

pub(crate) fn reserve() -> Reservation {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let start = std::process::id() as usize * 101;
    let attempt = |_| {
        let turn = start + TURN.fetch_add(1, Ordering::Relaxed);
        let port = PORTS.start + (turn % PORTS.len()) as u16;
        let name = SocketAddr::from_abstract_name(format!("cordage-test-port-{port}")).ok()?;
        let claim = UnixListener::bind_addr(&name).ok()?;
        // Binding the port to try it would lend it to any child that another thread is starting.
        sockets_on(std::process::id(), port)
            .is_empty()
            .then_some(Reservation { port, _claim: claim })
    };
    PORTS.into_iter().find_map(attempt).expect("find a free port")
}

/// Whether a TCP socket listens on `port`, in the network of the process `pid`. Connecting to find
/// out would use up the server.
pub(crate) fn is_listening(pid: u32, port: u16) -> bool {
    const TCP_LISTEN: u8 = 10;
    sockets_on(pid, port).contains(&TCP_LISTEN)
}

/// The states of the TCP sockets whose local port is `port`.
fn sockets_on(pid: u32, port: u16) -> Vec<u8> {
    let suffix = format!(":{port:04X}");
    let state = |line: &str| {
        let mut fields = line.split_whitespace();
        let (local, state) = (fields.nth(1)?, fields.nth(1)?);
        u8::from_str_radix(state, 16).ok().filter(|_| local.ends_with(&suffix))
    };
    let tables =
        ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/{pid}/net/{name}")));
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(state).collect()
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;

    #[test]
    fn a_reserved_port_is_quiet_until_it_is_served() {
        let (first, second) = (reserve(), reserve());
        assert_ne!(first.port, second.port);
        assert!(!is_listening(std::process::id(), first.port));
        let _server = TcpListener::bind((Ipv4Addr::LOCALHOST, first.port)).unwrap();
        assert!(is_listening(std::process::id(), first.port));
        assert!(!is_listening(std::process::id(), second.port));
    }
}

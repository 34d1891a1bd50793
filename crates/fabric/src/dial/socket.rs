//! Finding the port of the process at the other end of a TCP connection.

use std::net::SocketAddr;

use cordage_link::calls::{Reply, Request};
use cordage_link::names::{Name, Ticket};
use cordage_link::tcp;

use crate::api::Device;
use crate::error::{Error, Result};

/// The daemon's word that a TCP socket's owner has a port. Dropping it withdraws it.
#[derive(Debug)]
pub struct SocketClaim {
    device: Device,
    ticket: Ticket,
}

impl Device {
    /// Lets the peer of a TCP connection [find](Self::find_socket) `port`. The daemon asks the kernel
    /// whether the socket with these addresses has this `SO_COOKIE` and is the caller's user's, and fails
    /// with `EACCES` if not. Without a daemon the error is `EOPNOTSUPP`.
    pub fn claim_socket(
        &self,
        (local, remote): (SocketAddr, SocketAddr),
        cookie: u64,
        port: u16,
    ) -> Result<SocketClaim> {
        let refusal =
            || Error::Daemon(libc::EOPNOTSUPP, "only a daemon vouches for sockets".into());
        let daemon = self.endpoint.fabric.daemon().ok_or_else(refusal)?;
        match daemon.call(&Request::ClaimSocket { local, remote, cookie, port })?.0 {
            Reply::Ticket(ticket) => Ok(SocketClaim { device: self.clone(), ticket }),
            _ => Err(refusal()),
        }
    }

    /// The LID and port that the other end of a connection has claimed, given this end's addresses. It is
    /// looked for on the host that has the remote address, or else on this one.
    pub fn find_socket(&self, (local, remote): (SocketAddr, SocketAddr)) -> Option<(u16, u16)> {
        let (endpoint, wanted) = (&self.endpoint, tcp::name(remote, local, 0));
        let is_it = |name: &Name| name.address == wanted.address;
        let directory = &endpoint.fabric.directory;
        let abroad = (local.ip() != remote.ip()).then(|| endpoint.host_at(remote.ip())).flatten();
        match abroad.filter(|lid| !directory.is_local(*lid)) {
            Some(lid) => {
                let (_, name) =
                    endpoint.find_at(lid, (wanted.space, wanted.number), is_it).ok()??;
                Some((lid, name.flags))
            }
            None => {
                let mut held = directory.names.find(wanted.space, wanted.number);
                held.find(|held| is_it(&held.name)).map(|held| (directory.lid(), held.name.flags))
            }
        }
    }
}

impl Drop for SocketClaim {
    fn drop(&mut self) {
        if self.device.endpoint.check().is_ok() {
            self.device.endpoint.fabric.withdraw_name(self.ticket);
        }
    }
}

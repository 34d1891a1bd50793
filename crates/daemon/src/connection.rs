//! A client's connection: who it is by the kernel's word, and its requests and replies.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use cordage_link::calls::{Reply, Request};
use cordage_link::{EndpointId, socket};
use cordage_policy::Identity;
use rustix::net::{self, RecvFlags};

/// Whose share of the daemon's time and connections a client uses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Payer {
    User(u32),
    Socket(PathBuf),
}

pub(crate) struct Caller {
    pub(crate) identity: Identity,
    pub(crate) payer: Payer,
    pub(crate) uid: u32,
    pub(crate) pid: u32,
    /// Its endpoint, once it has joined.
    pub(crate) endpoint: Option<EndpointId>,
}

/// A reply, and the descriptors that go with it.
pub(crate) type Answer = (Reply, Vec<OwnedFd>);

pub(crate) struct Connection {
    socket: OwnedFd,
    pub(crate) caller: Caller,
    /// The rest of a long reply.
    unsent: VecDeque<Vec<u8>>,
}

/// Reads a socket option that is an array of 32-bit numbers.
fn numbers(socket: BorrowedFd<'_>, option: libc::c_int, most: usize) -> io::Result<Vec<u32>> {
    let (mut values, mut len) = (vec![0u32; most], 4 * most as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, which the vector has.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            option,
            values.as_mut_ptr().cast(),
            &raw mut len,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    values.truncate(len as usize / 4);
    Ok(values)
}

impl Connection {
    /// `tenant_socket` is the socket that it came in by, unless that is the common one.
    pub(crate) fn new(socket: OwnedFd, tenant_socket: Option<PathBuf>) -> io::Result<Self> {
        // The PID is 0 if the client's namespace is not within the daemon's.
        let [pid, uid, gid] = numbers(socket.as_fd(), libc::SO_PEERCRED, 3)?[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let (identity, payer) = match tenant_socket {
            Some(path) => (Identity::Socket(path.clone()), Payer::Socket(path)),
            None => {
                let groups = |most| numbers(socket.as_fd(), libc::SO_PEERGROUPS, most);
                // The second is as many as Linux allows.
                let others = groups(1024).or_else(|_| groups(1 << 16))?;
                (
                    Identity::User { uid, groups: [gid].into_iter().chain(others).collect() },
                    Payer::User(uid),
                )
            }
        };
        Ok(Self {
            socket,
            caller: Caller { identity, payer, uid, pid, endpoint: None },
            unsent: VecDeque::new(),
        })
    }

    /// The next request, if one has come. Any error ends the connection.
    pub(crate) fn receive(&mut self) -> io::Result<Option<Request>> {
        let mut packet = [0; 1024];
        let len = match net::recv(&self.socket, &mut packet, RecvFlags::DONTWAIT) {
            Err(rustix::io::Errno::AGAIN) => return Ok(None),
            received => received?.0,
        };
        // Descriptors in unread replies count against a limit that all clients' replies share.
        if self.has_unread_reply() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        socket::decode(&packet[..len]).map(Some).inspect_err(|error| {
            if error.kind() == io::ErrorKind::Unsupported {
                // The version of any reply tells the client what is wrong.
                let _ = self.reply((Reply::Done, Vec::new()));
            }
        })
    }

    pub(crate) fn has_unread_reply(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the call writes one `int`.
        let result =
            unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        // A packet that has just been read may linger as a single byte.
        result == 0 && bytes > 1
    }

    pub(crate) fn reply(&mut self, (reply, fds): Answer) -> io::Result<()> {
        self.unsent = socket::encode(&reply)?.into();
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        socket::send(self.socket.as_fd(), &self.unsent.pop_front().unwrap_or_default(), &fds)?;
        self.flush()
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        while let Some(packet) = self.unsent.front() {
            match socket::send(self.socket.as_fd(), packet, &[]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                sent => sent?,
            }
            self.unsent.pop_front();
        }
        Ok(())
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(crate) fn hang_up(&self) {
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

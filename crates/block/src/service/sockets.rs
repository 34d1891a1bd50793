//! NBD's listeners and connections.

use std::cell::RefCell;
use std::io::{ErrorKind, IoSlice};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use crate::buffers;
use crate::export::{Export, Operation};
use crate::nbd::{Request, Session};

const MAX_CONNECTIONS: usize = 64;
/// A connection is not read while it has this many requests or bytes under way, or unsent.
const MAX_REQUESTS: usize = 256;
const MAX_BYTES: usize = 64 << 20;
const HANDSHAKE: Duration = Duration::from_secs(60);
const BUFFER: usize = 256 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Listener {
    socket: OwnedFd,
    /// A unix socket's path and inode.
    file: Option<(PathBuf, u64)>,
}

impl Listener {
    /// Only this user can connect. A socket that a dead server has left is replaced.
    pub fn unix(path: &Path) -> Result<Self> {
        if let Ok(found) = path.symlink_metadata() {
            ensure!(found.file_type().is_socket(), "it exists, and is not a socket");
            match UnixStream::connect(path) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    std::fs::remove_file(path)?
                }
                Err(error) => return Err(error.into()),
                Ok(_) => bail!("another process listens on it"),
            }
        }
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        let listener = Self { socket, file: Some((path.into(), path.metadata()?.ino())) };
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
        net::listen(&listener.socket, 128)?;
        Ok(listener)
    }

    pub fn tcp(address: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        Ok(Self { socket: listener.into(), file: None })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((path, inode)) = &self.file
            && path.symlink_metadata().is_ok_and(|found| found.ino() == *inode)
        {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// What a connection shares with its requests' tasks.
struct Shared {
    session: Session,
    requests: usize,
    bytes: usize,
}

struct Connection {
    socket: OwnedFd,
    shared: Rc<RefCell<Shared>>,
    buffer: Vec<u8>,
    /// What has been received, and not yet parsed.
    unparsed: std::ops::Range<usize>,
    /// How much of the first piece of output has been sent.
    sent: usize,
    /// Whether the socket has had no room for output, and whether it has failed.
    is_full: bool,
    is_broken: bool,
    since: Instant,
}

pub(super) struct Sockets {
    listeners: Vec<Listener>,
    connections: Vec<Connection>,
    export: Rc<Export>,
}

impl Sockets {
    pub fn new(listeners: Vec<Listener>, export: Rc<Export>) -> Self {
        Self { listeners, connections: Vec::new(), export }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listeners = self.listeners.iter().map(|one| PollFd::new(&one.socket, PollFlags::IN));
        listeners.chain(self.connections.iter().map(|one| PollFd::new(&one.socket, one.interest())))
    }

    /// Takes in requests, given what became of the [descriptors](Self::descriptors).
    pub fn receive(&mut self, events: &[PollFlags]) -> bool {
        let (listening, connected) = events.split_at(self.listeners.len());
        let mut worked = false;
        for (connection, &events) in self.connections.iter_mut().zip(connected) {
            worked |= connection.receive(events, &self.export);
        }
        for (listener, _) in
            self.listeners.iter().zip(listening).filter(|(_, events)| !events.is_empty())
        {
            let Ok(socket) = net::accept_with(&listener.socket, FLAGS) else { continue };
            if self.connections.len() < MAX_CONNECTIONS {
                self.connections.push(Connection::new(
                    socket,
                    listener.file.is_none(),
                    &self.export,
                ));
                worked = true;
            }
        }
        worked
    }

    /// Sends replies, and closes the connections that are over.
    pub fn send(&mut self) -> bool {
        let mut worked = false;
        self.connections.retain_mut(|connection| {
            worked |= connection.send();
            !connection.is_over()
        });
        worked
    }

    /// Takes no more requests.
    pub fn close(&mut self) {
        self.listeners.clear();
        self.connections.iter().for_each(|connection| connection.shared.borrow_mut().session.end());
    }

    pub fn is_idle(&self) -> bool {
        self.connections.iter().all(|connection| connection.shared.borrow().requests == 0)
    }
}

impl Connection {
    fn new(socket: OwnedFd, is_tcp: bool, export: &Export) -> Self {
        // Each of these is only a matter of speed, or of noticing a client that has vanished.
        let _ = match is_tcp {
            true => sockopt::set_tcp_nodelay(&socket, true)
                .and(sockopt::set_socket_keepalive(&socket, true)),
            false => sockopt::set_socket_send_buffer_size(&socket, 1 << 20),
        };
        let session = Session::new(&export.volume.record().name, export.volume.shape.size);
        Self {
            socket,
            shared: Rc::new(RefCell::new(Shared { session, requests: 0, bytes: 0 })),
            buffer: vec![0; BUFFER],
            unparsed: 0..0,
            sent: 0,
            is_full: false,
            is_broken: false,
            since: Instant::now(),
        }
    }

    fn has_room(&self) -> bool {
        let Shared { session, requests, bytes } = &*self.shared.borrow();
        let unsent = || if self.is_full { session.output.iter().map(Vec::len).sum() } else { 0 };
        !session.has_ended()
            && requests + session.output.len() / 2 < MAX_REQUESTS
            && bytes + unsent() < MAX_BYTES
    }

    fn interest(&self) -> PollFlags {
        let mut interest = PollFlags::empty();
        interest.set(PollFlags::IN, self.unparsed.is_empty() && self.has_room());
        interest.set(PollFlags::OUT, self.is_full);
        interest
    }

    fn receive(&mut self, events: PollFlags, export: &Rc<Export>) -> bool {
        if events.contains(PollFlags::IN) && self.unparsed.is_empty() {
            match rustix::io::read(&self.socket, &mut self.buffer[..]) {
                Ok(0) => self.shared.borrow_mut().session.end(),
                Ok(len) => self.unparsed = 0..len,
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => self.is_broken = true,
            }
        } else if events.intersects(PollFlags::HUP | PollFlags::ERR) {
            self.is_broken = true;
        }
        let before = self.unparsed.len();
        while !self.unparsed.is_empty() && self.has_room() {
            let mut input = &self.buffer[self.unparsed.clone()];
            let request = self.shared.borrow_mut().session.receive(&mut input);
            self.unparsed.start = self.unparsed.end - input.len();
            request.into_iter().for_each(|request| self.start(request, export.clone()));
        }
        self.is_full &= !events.contains(PollFlags::OUT);
        self.unparsed.len() < before
    }

    fn start(&self, Request { cookie, operation }: Request, export: Rc<Export>) {
        let bytes = match &operation {
            Operation::Read { len, .. } => *len as usize,
            Operation::Write { data, .. } => data.len(),
            Operation::Zero { .. } | Operation::Flush => 0,
        };
        let (shared, world) = (self.shared.clone(), export.volume.world.clone());
        shared.borrow_mut().requests += 1;
        shared.borrow_mut().bytes += bytes;
        world.tasks.spawn(async move {
            let outcome = export.perform(operation).await;
            let mut shared = shared.borrow_mut();
            shared.requests -= 1;
            shared.bytes -= bytes;
            shared.session.reply(cookie, outcome);
        });
    }

    fn send(&mut self) -> bool {
        let (output, mut worked) = (&mut self.shared.borrow_mut().session.output, false);
        while !output.is_empty() && !self.is_full && !self.is_broken {
            let mut slices: Vec<_> =
                output.iter().take(256).map(|piece| IoSlice::new(piece)).collect();
            slices[0].advance(self.sent);
            match net::sendmsg(&self.socket, &slices, &mut Default::default(), SendFlags::NOSIGNAL)
            {
                Ok(len) => self.sent += len,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => self.is_full = true,
                Err(_) => self.is_broken = true,
            }
            while let Some(len) = output.front().map(Vec::len).filter(|&len| len <= self.sent) {
                self.sent -= len;
                output.pop_front().into_iter().for_each(buffers::give_back);
                worked = true;
            }
        }
        worked
    }

    fn is_over(&self) -> bool {
        let Shared { session, requests, .. } = &*self.shared.borrow();
        self.is_broken
            || session.has_ended() && *requests == 0 && session.output.is_empty()
            || session.is_negotiating() && self.since.elapsed() > HANDSHAKE
    }
}

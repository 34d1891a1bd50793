//! A fabric that a daemon serves, as its client sees it.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordage_link::calls::{Mode, Reply, Request, SOCKET, Wish};
use cordage_link::directory::Directory;
use cordage_link::inbox::Inbox;
use cordage_link::{Door, EndpointId, socket};
use cordage_ring::fork::ParentOnly;
use cordage_ring::{Bell, Segment, gate};
use cordage_transport::Lock;
use rustix::net::{self, SocketFlags};

use super::{Joined, Met, failure};
use crate::error::{Error, Result};
use crate::options::Options;

/// A connection to the daemon. An endpoint lives as long as its connection.
pub(crate) struct Daemon {
    path: PathBuf,
    socket: ParentOnly,
    /// Held from a request to its reply.
    turn: Lock<()>,
}

fn wish(options: &Options) -> Wish {
    // A filter that kills for `bpf()` must not meet it in a process that has asked for the relay.
    let probe = || gate::probe().err().map(|error| error.to_string());
    let no_gate = if options.mode == Some(Mode::Relay) { Some(String::new()) } else { probe() };
    Wish { mode: options.mode, no_gate, host: options.host.clone(), device: options.device }
}

impl Daemon {
    pub(super) fn connect(
        path: &Path,
        folder: BorrowedFd<'_>,
    ) -> Result<(Self, Segment<Directory>)> {
        let socket = ParentOnly::new(socket::new(SocketFlags::empty())?);
        let daemon = Self { path: path.into(), socket, turn: Lock::default() };
        let address = socket::address(path, folder, SOCKET.as_ref())?;
        rustix::io::retry_on_intr(|| net::connect(&daemon, &address))
            .map_err(|e| daemon.failure(e.into()))?;
        let [file] = daemon.descriptors(daemon.call(&Request::Directory)?.1)?;
        let directory = Segment::open_read_only(file.as_fd()).map_err(|e| failure(path, e))?;
        Ok((daemon, directory))
    }

    fn failure(&self, error: io::Error) -> Error {
        let why = match error.kind() {
            ErrorKind::ConnectionRefused => "is not running; start `cordage daemon` again",
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                "has ended, or has cut this process off"
            }
            ErrorKind::PermissionDenied => "has a socket that this user may not use",
            _ => return failure(&self.path, error),
        };
        Error::Daemon(libc::EIO, format!("the daemon of the fabric {:?} {why}", self.path))
    }

    /// Makes a request. A refusal is an error.
    pub(crate) fn call(&self, request: &Request) -> Result<(Reply, Vec<OwnedFd>)> {
        if self.socket.is_inherited() {
            return Err(Error::Inherited);
        }
        let _turn = self.turn.lock();
        match socket::call(self.as_fd(), request).map_err(|error| self.failure(error))? {
            (Reply::Refused(errno, why), _) => Err(Error::Daemon(errno, why)),
            answer => Ok(answer),
        }
    }

    /// Has the daemon ring an endpoint's doorbell.
    pub(crate) fn nudge(&self, id: EndpointId) {
        // It is a hint, for which nobody waits in line.
        if let Some(_turn) = self.turn.try_lock() {
            socket::hint(self.as_fd(), &Request::Nudge(id));
        }
    }

    pub(crate) fn descriptors<const N: usize>(&self, fds: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
        fds.try_into().map_err(|_| Error::Version(self.path.clone()))
    }

    fn map(&self, file: &OwnedFd) -> Result<Arc<Segment<Inbox>>> {
        Ok(Arc::new(Segment::open(file.as_fd()).map_err(|e| failure(&self.path, e))?))
    }

    pub(super) fn check(&self, options: &Options) -> Result<Mode> {
        match self.call(&Request::Check(wish(options)))?.0 {
            Reply::Joined { mode, .. } => Ok(mode),
            _ => Err(Error::Version(self.path.clone())),
        }
    }

    pub(super) fn join(&self, options: &Options) -> Result<Joined> {
        let (Reply::Joined { id, mode, lid }, fds) = self.call(&Request::Join(wish(options)))?
        else {
            return Err(Error::Version(self.path.clone()));
        };
        let [inbox, outbox, heard, rung, daemons] = self.descriptors(fds)?;
        Ok(Joined {
            id,
            mode,
            lid,
            door: Door::new(self.map(&inbox)?, Bell::socket(rung)),
            bell: Some(Bell::socket(heard)),
            outbox: Some(Door::new(self.map(&outbox)?, Bell::counter(daemons))),
            lifeline: None,
        })
    }

    pub(super) fn meet(&self, id: EndpointId) -> Result<Met> {
        Ok(match self.call(&Request::Meet(id))? {
            (Reply::Met(lid), fds) if fds.is_empty() => Met::Distant(lid),
            (Reply::Met(lid), fds) => {
                let [inbox, bell] = self.descriptors(fds)?;
                Met::Neighbour(lid, Door::new(self.map(&inbox)?, Bell::socket(bell)), None)
            }
            _ => Met::Gone,
        })
    }

    /// The inbox of an endpoint that has shared it.
    pub(crate) fn shared_inbox(&self, id: EndpointId) -> Result<Arc<Segment<Inbox>>> {
        let [inbox] = self.descriptors(self.call(&Request::MapInbox(id))?.1)?;
        self.map(&inbox)
    }
}

impl AsFd for Daemon {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

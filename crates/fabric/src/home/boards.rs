//! Where a fabric keeps its boards of fault rules, and the sockets of its captures.
//!
//! An embedded fabric has the file `board` from the first rule on, and `ID.tap` for each capture.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_link::board::{Answer, Board, Call};
use cordage_link::calls::{Reply, Request};
use cordage_link::{Door, MAGIC, socket};
use cordage_ring::{Bell, Segment};
use rustix::fs::{self, OFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::embedded::Folder;
use super::{Fabric, Home, failure};
use crate::error::{Error, Result};

/// A board, and the id by which its rules know this process.
pub(crate) struct Opened {
    pub(crate) board: Segment<Board>,
    pub(crate) file: OwnedFd,
    pub(crate) pid: u32,
}

fn tap_name(id: u64) -> String {
    format!("{id}.tap")
}

impl Fabric {
    fn ask(&self, tenant: Option<&str>, call: Call) -> Result<(Answer, Option<OwnedFd>)> {
        let request = Request::Board(tenant.map(str::to_owned), call);
        match self.daemon().map(|daemon| daemon.call(&request)).transpose()? {
            Some((Reply::Board(answer), mut fds)) => Ok((answer, fds.pop())),
            _ => Err(Error::Version(self.path.clone())),
        }
    }

    /// The tenants whose boards the caller may open. An embedded fabric has one board, and no tenant.
    pub(crate) fn board_tenants(&self) -> Result<Vec<Option<String>>> {
        match self.daemon().map(|_| self.ask(None, Call::Tenants)).transpose()? {
            Some((Answer::Tenants(names), _)) => Ok(names.into_iter().map(Some).collect()),
            _ => Ok(vec![None]),
        }
    }

    /// A tenant's board, or else the caller's own; `None` if there is none and it is not to be made.
    pub(crate) fn open_board(&self, tenant: Option<&str>, create: bool) -> Result<Option<Opened>> {
        let (file, pid) = match &self.home {
            Home::Embedded(_) if tenant.is_some() => {
                let why = format!("no daemon serves {:?}, so it has no tenants", self.path);
                return Err(Error::Daemon(libc::ENOENT, why));
            }
            Home::Embedded(folder) => {
                let flags = if create { OFlags::CREATE } else { OFlags::empty() };
                match folder.open_file("board", flags) {
                    Err(error) if !create && error.errno() == libc::ENOENT => return Ok(None),
                    file => (file?, std::process::id()),
                }
            }
            Home::Managed(_) => match self.ask(tenant, Call::Open { create })? {
                (Answer::Board(pid), Some(file)) => (file, pid),
                _ => return Ok(None),
            },
        };
        // Whoever finds the file unfinished finishes it.
        let fresh = fs::fstat(&file)?.st_size == 0;
        let map = if fresh { Segment::<Board>::create } else { Segment::open };
        let board = map(file.as_fd()).map_err(|e| failure(&self.path, e))?;
        board.reserve(file.as_fd(), &*board).map_err(|e| failure(&self.path, e))?;
        match board.magic.compare_exchange(0, MAGIC, Ordering::SeqCst, Ordering::SeqCst) {
            Ok(_) | Err(MAGIC) => Ok(Some(Opened { board, file, pid })),
            Err(_) => Err(Error::Version(self.path.clone())),
        }
    }

    /// Rouses the endpoints that have not seen a generation of the board, and returns their processes.
    pub(crate) fn rouse(&self, tenant: Option<&str>, generation: u64) -> Result<Vec<u32>> {
        match &self.home {
            Home::Embedded(folder) => folder.rouse(generation),
            Home::Managed(_) => match self.ask(tenant, Call::Rouse(generation))?.0 {
                Answer::Behind(processes) => Ok(processes),
                _ => Err(Error::Version(self.path.clone())),
            },
        }
    }

    /// One end of a capture's socket. The one that `listens` comes first.
    pub(crate) fn tap(&self, tenant: Option<&str>, id: u64, listens: bool) -> Result<OwnedFd> {
        let Home::Embedded(folder) = &self.home else {
            let (_, fd) =
                self.ask(tenant, if listens { Call::Listen(id) } else { Call::Tap(id) })?;
            return fd.ok_or(Error::invalid("the capture has ended"));
        };
        let fd =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let address = socket::address(&self.path, folder.fd.as_fd(), tap_name(id).as_ref())?;
        let joined = if listens { net::bind(&fd, &address) } else { net::connect(&fd, &address) };
        joined.map(|()| fd).map_err(|e| failure(&self.path, e))
    }

    pub(crate) fn remove_tap(&self, id: u64) {
        if let Some(folder) = self.folder() {
            folder.unlink(&tap_name(id));
        }
    }
}

impl Folder {
    fn rouse(&self, generation: u64) -> Result<Vec<u32>> {
        let mut behind = Vec::new();
        for id in self.list("inbox")? {
            let inbox = self.map_inbox(id)?.filter(|inbox| !inbox.head.pulse.has_stopped());
            let bell = Bell::open(self.fd.as_fd(), &super::embedded::file(id, "bell"));
            if let (Some(inbox), Ok(bell)) = (inbox, bell) {
                let pid = inbox.head.pid.load(Ordering::Relaxed);
                behind.extend(Door::new(Arc::new(inbox), bell).rouse(generation).then_some(pid));
            }
        }
        Ok(behind)
    }
}

//! The pager's end of its connection to a program's mover, which is `mover.c`.
//!
//! A take must have a known place among the changes to the mappings. The kernel refuses to move a page
//! while a change is unread, so the pager reads none while a take is out. To read sooner, it takes the
//! request back out of the pipe; whoever reads it has it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use zerocopy::{FromBytes, IntoBytes};

use crate::kernel::faults::Faults;
use crate::{BATCH, BATCH_PAGES, PAGE};

pub const TOKEN: usize = 32;
const TAKE: u64 = 0;
const UNSHARE: u64 = 1;

type Request = [u64; 2 + BATCH_PAGES];

/// What came of a take. A mask has a bit for each page that was asked for.
pub struct Taken {
    pub moved: u64,
    /// Those that a fork has shared, or that a device has pinned.
    pub shared: u64,
    /// It has too many threads to keep track of, and moves nothing.
    pub overflowed: bool,
    /// The moved pages, in order.
    pub bytes: Vec<u8>,
}

impl Taken {
    /// `None` until the bytes are one whole answer.
    fn parse(reply: &[u8]) -> Option<Self> {
        let ([moved, shared, overflowed], bytes) = <[u64; 3]>::read_from_prefix(reply).ok()?;
        let is_whole = bytes.len() as u64 == u64::from(moved.count_ones()) * PAGE;
        is_whole.then(|| Self { moved, shared, overflowed: overflowed != 0, bytes: bytes.into() })
    }
}

pub struct Mover {
    pub pid: u32,
    process: OwnedFd,
    pub maps: File,
    pub pagemap: File,
    /// Its own memory, and the place that it moves pages to.
    pub own: [Range<u64>; 2],
    socket: UnixStream,
    /// Both ends.
    requests: (OwnedFd, OwnedFd),
    reply: Vec<u8>,
}

fn send(socket: &UnixStream, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    Ok(net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

impl Mover {
    /// Greets a process that has connected. `None` if it is not one of the program's.
    pub fn greet(
        mut socket: UnixStream,
        token: &str,
        device: Option<&File>,
    ) -> Result<Option<(Self, Faults)>> {
        let mut given = [0; TOKEN];
        socket.set_read_timeout(Some(Duration::from_secs(30)))?;
        if socket.read_exact(&mut given).is_err() || given != token.as_bytes() {
            return Ok(None);
        }
        let pid = net::sockopt::socket_peercred(&socket)?.pid;
        let Ok(process) = pidfd_open(pid, PidfdFlags::empty()) else { return Ok(None) };
        let (mut hello, mut room) =
            ([0u64; 4], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))]);
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let into = &mut [IoSliceMut::new(hello.as_mut_bytes())];
        let heard = send(&socket, device.map(File::as_fd))
            .and_then(|()| Ok(net::recvmsg(&socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)?));
        if !heard.is_ok_and(|heard| heard.bytes == size_of::<[u64; 4]>()) {
            return Ok(None);
        }
        let ([error, start, len, staging], pid) = (hello, pid.as_raw_nonzero().get() as u32);
        let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else {
            let why = io::Error::from_raw_os_error(error as i32);
            bail!(
                "process {pid} is not tiered: it cannot make a userfaultfd, or read /proc: {why}"
            );
        };
        let mut next = || fds.next().context("a process is not tiered: out of descriptors");
        let (faults, maps, pagemap) = (Faults(next()?), next()?.into(), next()?.into());
        let own = [start..start.saturating_add(len), staging..staging.saturating_add(BATCH)];
        let ready =
            faults.enable().and_then(|()| own.iter().try_for_each(|it| faults.register(it)));
        ensure!(ready.is_ok(), "process {pid} is not tiered: its userfaultfd gave {ready:?}");
        let requests = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        if send(&socket, Some(requests.0.as_fd())).is_err() {
            return Ok(None);
        }
        socket.set_nonblocking(true)?;
        let reply = Vec::new();
        Ok(Some((Self { pid, process, maps, pagemap, own, socket, requests, reply }, faults)))
    }

    pub fn kill(&self) {
        let _ = pidfd_send_signal(&self.process, Signal::KILL);
    }

    fn ask(&self, kind: u64, pages: &[u64]) {
        let mut request: Request = [0; _];
        (request[0], request[1]) = (kind, pages.len() as u64);
        request[2..][..pages.len()].copy_from_slice(pages);
        // The pipe is empty, and this end keeps it open.
        let _ = rustix::io::write(&self.requests.1, request.as_bytes());
    }

    /// Asks for at most a batch's worth of pages. If they are `shared`, it first makes them its own.
    pub fn take(&self, pages: &[u64], shared: bool) {
        if shared {
            self.ask(UNSHARE, pages);
        }
        self.ask(TAKE, pages);
    }

    /// Takes the request back; false if the mover has it.
    pub fn recall(&self) -> bool {
        let mut requests: [Request; 2] = [[0; _]; _];
        rustix::io::read(&self.requests.0, requests.as_mut_bytes()).is_ok()
    }

    /// The answer, once all of it has come. It is an error if the process has ended or executed another.
    pub fn answer(&mut self) -> io::Result<Option<Taken>> {
        match (&self.socket).take(2 * BATCH).read_to_end(&mut self.reply) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
        Ok(Taken::parse(&self.reply).inspect(|_| self.reply.clear()))
    }
}

impl AsFd for Mover {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_an_answer_has_a_page_for_each_that_it_has_moved() {
        let sound = [[0b101u64, 0b10, 0].as_bytes(), &[7; 2 * PAGE as usize]].concat();
        cordage_fuzz::fuzz(2000, |mutator| {
            let Some(taken) = Taken::parse(&mutator.mutated(&sound)) else { return false };
            assert_eq!(taken.bytes.len(), taken.moved.count_ones() as usize * PAGE as usize);
            true
        });
    }
}

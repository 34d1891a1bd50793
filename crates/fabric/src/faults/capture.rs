//! Recording an endpoint's frames: in the file of `--capture`, and for each `cordage capture`.
//!
//! A frame's packets are written in one call, before the frame is handed to its link. So a file is
//! whole whenever its writers are killed, and an answer never comes before its question.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, UNIX_EPOCH};

use cordage_fault::{Rule, Site};
use cordage_link::record::DATAGRAM_LEN;
use cordage_link::{EndpointId, clock};
use cordage_ring::Bytes;
use cordage_roce::infiniband::{self, Route};
use cordage_roce::{Packet, Segments};
use cordage_transport::frame::Header;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use super::armed::{Hosts, Score};
use super::board::lock_byte;
use super::{connections, frames, pcapng};
use crate::endpoint::{Endpoint, Task};

/// How long traffic waits for a reader that has fallen behind. After that, what does not fit is left
/// out and counted, until the reader takes something again.
const PATIENCE: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
/// How many peers are remembered as writing to the same file, or as not doing so.
const MAX_FELLOWS: usize = 4096;

/// What passes between two endpoints.
#[derive(Clone, Copy)]
pub(super) enum Parcel<'a> {
    Frame(&'a Header, Bytes<'a>),
    /// The peer's LID, and a connection message.
    Datagram(u16, &'a [u8; DATAGRAM_LEN]),
}

/// What a rule, with this id, had to do with a parcel.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Note {
    None,
    Lost(u64),
    Made(u64),
}

/// One frame, as `cordage capture` is sent it.
#[derive(Clone, Copy, Debug)]
pub struct Offer<'a> {
    /// The endpoint and the queue pair that sent the frame.
    pub sender: (u32, u32),
    /// Whether it is the sender who offers it.
    pub is_departure: bool,
    /// Whether this is only the arrival of a frame, which its sender may have offered already.
    pub is_echo: bool,
    /// Its packets, as blocks of pcapng.
    pub blocks: &'a [u8],
}

impl<'a> Offer<'a> {
    const VERSION: u8 = 1;
    /// The most bytes in a message.
    pub const MAX_LEN: usize = 128 << 10;

    /// Reads a message. Its blocks have yet to be [checked](super::count_packets).
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (&[Self::VERSION, flags], rest) = message.split_first_chunk()? else { return None };
        let (endpoint, rest) = rest.split_first_chunk()?;
        let (qp, blocks) = rest.split_first_chunk()?;
        let sender = (u32::from_le_bytes(*endpoint), u32::from_le_bytes(*qp));
        Some(Self { sender, is_departure: flags & 1 != 0, is_echo: flags & 2 != 0, blocks })
    }

    fn encode(&self) -> Vec<u8> {
        let (endpoint, qp) = (self.sender.0.to_le_bytes(), self.sender.1.to_le_bytes());
        let flags = u8::from(self.is_departure) | u8::from(self.is_echo) << 1;
        [&[Self::VERSION, flags][..], &endpoint, &qp, self.blocks].concat()
    }
}

/// A file that several endpoints may add to. Each locks the byte that has its own number, and a frame
/// from one that has done so is not written a second time when it arrives.
struct File {
    fd: OwnedFd,
    fellows: HashMap<EndpointId, bool>,
}

impl File {
    fn is_written_by(&mut self, id: EndpointId) -> bool {
        if self.fellows.len() >= MAX_FELLOWS {
            self.fellows.retain(|_, is_fellow| *is_fellow);
        }
        let is_locked = || !lock_byte(&self.fd, libc::F_OFD_GETLK, libc::F_WRLCK, id.get().into());
        *self.fellows.entry(id).or_insert_with(is_locked)
    }
}

struct Listener {
    filter: Rule,
    score: Score,
    socket: OwnedFd,
    stalled: bool,
}

impl Listener {
    /// False if the reader has gone.
    fn send(&mut self, message: &[u8]) -> bool {
        let sent = loop {
            match net::send(&self.socket, message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) if !self.stalled => {
                    let mut fds = [PollFd::new(&self.socket, PollFlags::OUT)];
                    self.stalled = poll(&mut fds, Some(&PATIENCE)) == Ok(0);
                }
                sent => break sent,
            }
        };
        self.stalled &= sent.is_err();
        let is_heard = matches!(sent, Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM));
        if is_heard {
            self.score.add(sent.is_ok());
        }
        is_heard
    }
}

#[derive(Default)]
pub(super) struct Taps {
    file: Option<File>,
    listeners: Vec<Listener>,
    site: Site,
    hosts: Hosts,
    /// The last acknowledgement of each queue pair, by direction. Most requests only repeat it.
    acknowledged: HashMap<(u32, bool), u32>,
    datagrams: u32,
}

impl Taps {
    pub(super) fn forget(&mut self, qp: u32) {
        self.acknowledged.remove(&(qp, false));
        self.acknowledged.remove(&(qp, true));
    }

    /// Shows `emit` the parcel's packets. `lid` is the local port's.
    fn cut(&mut self, parcel: Parcel<'_>, lid: u16, inbound: bool, mut emit: impl FnMut(&[u8])) {
        match parcel {
            Parcel::Frame(header, payload) => {
                let key = (if inbound { header.qp } else { header.source_qp }, inbound);
                let carried = Segments::carried_ack(header);
                if carried.is_some() || header.op() == Some(cordage_transport::frame::Op::Ack) {
                    // The first is no news either: it is where the connection starts.
                    let before = self.acknowledged.insert(key, header.ack);
                    if let Some(packet) =
                        carried.filter(|_| before.is_some_and(|it| it != header.ack))
                    {
                        emit(&infiniband::encode(&header.into(), &packet, (&[][..]).into()));
                    }
                }
                infiniband::frame(header, payload, emit);
            }
            Parcel::Datagram(peer, bytes) => {
                let (source_lid, lid) = if inbound { (peer, lid) } else { (lid, peer) };
                let route = Route { source_lid, lid, ..Route::default() };
                self.datagrams = self.datagrams.wrapping_add(1);
                emit(&infiniband::encode(
                    &route,
                    &Packet::management(self.datagrams),
                    bytes[..].into(),
                ));
            }
        }
    }
}

/// The user has asked for the capture, and would otherwise take it for complete.
fn complain(error: io::Error) {
    let path = std::env::var_os(super::CAPTURE).unwrap_or_default();
    let _ = writeln!(io::stderr(), "cordage: the capture {path:?} is incomplete: {error}");
}

impl Endpoint {
    pub(super) fn start_file_capture(&self) {
        let Some(path) = std::env::var_os(super::CAPTURE).filter(|path| !path.is_empty()) else {
            return;
        };
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK;
        match rustix::fs::open(&path, flags, Mode::empty()) {
            Ok(fd) => {
                lock_byte(&fd, libc::F_OFD_SETLK, libc::F_WRLCK, self.id.get().into());
                self.faults.taps.lock().file = Some(File { fd, fellows: [(self.id, true)].into() });
            }
            Err(errno) => complain(errno.into()),
        }
    }

    pub(super) fn set_captures(&self, site: &Site, wanted: impl Iterator<Item = (Score, Rule)>) {
        let is_known = |id| self.faults.taps.lock().listeners.iter().any(|it| it.score.id == id);
        let (mut ids, mut fresh) = (Vec::new(), Vec::new());
        for (score, filter) in wanted {
            ids.push(score.id);
            // One that cannot be reached has ended.
            if !is_known(score.id)
                && let Ok(socket) = self.fabric.tap(None, score.id, false)
            {
                fresh.push(Listener { filter, score, socket, stalled: false });
            }
        }
        let mut taps = self.faults.taps.lock();
        if taps.file.is_none() && taps.listeners.is_empty() {
            *taps = Taps::default();
        }
        taps.listeners.retain(|listener| ids.contains(&listener.score.id));
        taps.listeners.extend(fresh);
        taps.site = site.clone();
    }

    pub(super) fn is_capturing(&self) -> bool {
        let taps = self.faults.taps.lock();
        taps.file.is_some() || !taps.listeners.is_empty()
    }

    /// Records a parcel that is leaving, or that has come `from` an endpoint.
    pub(super) fn record(&self, from: Option<EndpointId>, parcel: Parcel<'_>, note: Note) {
        let (mut taps, inbound) = (self.faults.taps.lock(), from.is_some());
        let (source, is_echo) = (from.unwrap_or(self.id), inbound && note == Note::None);
        let for_file = taps.file.as_mut().is_some_and(|it| !(is_echo && it.is_written_by(source)));
        if !for_file && taps.listeners.is_empty() {
            return;
        }
        let comment = match note {
            Note::None => String::new(),
            Note::Lost(0) => "lost: the device has failed".into(),
            Note::Lost(id) => format!("lost: fault rule {id}"),
            Note::Made(id) => format!("made by fault rule {id}"),
        };
        let (time, mut blocks) = (UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO), Vec::new());
        taps.cut(parcel, self.port.lid, inbound, |packet| {
            pcapng::put_packet(&mut blocks, time, inbound, &comment, packet);
        });

        let Taps { file, listeners, site, hosts, .. } = &mut *taps;
        let before = usize::from(file.is_some()) + listeners.len();
        if let Some(File { fd, .. }) = file.as_ref().filter(|_| for_file) {
            let written = rustix::io::retry_on_intr(|| rustix::io::write(fd, &blocks));
            if written != Ok(blocks.len()) {
                complain(written.err().unwrap_or(Errno::NOSPC).into());
                *file = None;
            }
        }
        let (event, qp) = match parcel {
            Parcel::Frame(header, _) => (frames::event_of(header, inbound), header.source_qp),
            Parcel::Datagram(lid, _) => (connections::event_of(lid, inbound), 1),
        };
        let offer =
            Offer { sender: (source.get(), qp), is_departure: !inbound, is_echo, blocks: &blocks };
        let occasion = hosts.resolve(self, event);
        listeners.retain_mut(|it| !it.filter.matches(site, &occasion) || it.send(&offer.encode()));
        if usize::from(file.is_some()) + listeners.len() < before {
            self.tick_by(Task::Faults, clock::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_an_offer_is_refused_or_holds_whole_packets() {
        let mut blocks = Vec::new();
        for (comment, len) in [("", 26), ("lost", 33)] {
            pcapng::put_packet(
                &mut blocks,
                std::time::Duration::ZERO,
                true,
                comment,
                &vec![7; len],
            );
        }
        let sound =
            Offer { sender: (1, 2), is_departure: true, is_echo: false, blocks: &blocks }.encode();
        cordage_fuzz::fuzz(3000, |mutator| {
            let message = mutator.mutated(&sound);
            let Some(Offer { blocks, .. }) = Offer::parse(&message) else { return false };
            let Some(count) = pcapng::count_packets(blocks) else { return false };
            assert_eq!(pcapng::count_packets(&blocks.repeat(2)), Some(2 * count));
            true
        });
    }
}

//! The least of a vhost-user monitor and its guest's driver, which can also get things wrong.

use std::fs::File;
use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use cordage_testkit::wait_until;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

pub const RECEIVE: usize = 0;
pub const TRANSMIT: usize = 1;
pub const MEMORY: u64 = 16 << 20;
const RING: u16 = 64;
const BUFFER: u64 = 96 << 10;
/// Only `VIRTIO_F_VERSION_1`, so the switch does every offload for it.
const FEATURES: u64 = 1 << 32;

/// Where a ring's descriptors, available ring and used ring are.
fn places(ring: usize) -> [u64; 3] {
    [1, 2, 3].map(|part| (ring as u64 * 4 + part) << 12)
}

fn buffer(ring: usize, index: u16) -> u64 {
    (1 + ring as u64 * u64::from(RING) + u64::from(index % RING)) * BUFFER
}

pub struct Monitor {
    pub socket: UnixStream,
    pub memory: File,
    kicks: [File; 2],
    offered: [u16; 2],
    taken: u16,
}

impl Monitor {
    pub fn connect(path: &Path) -> Self {
        let kicks = [(); 2].map(|()| eventfd(0, EventfdFlags::CLOEXEC).unwrap().into());
        let (socket, memory) = (UnixStream::connect(path).unwrap(), tempfile::tempfile().unwrap());
        memory.set_len(MEMORY).unwrap();
        let mut this = Self { socket, memory, kicks, offered: [0; 2], taken: 0 };
        this.tell(2, &[FEATURES], None);
        this.tell(5, &[1, 0, MEMORY, 0, 0], Some(this.memory.as_fd()));
        this.start();
        this
    }

    fn tell(&self, request: u32, words: &[u64], fd: Option<BorrowedFd<'_>>) {
        let mut bytes = [request, 1, 8 * words.len() as u32].map(u32::to_ne_bytes).concat();
        bytes.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        sendmsg(&self.socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::empty()).unwrap();
    }

    fn ask(&self, request: u32, words: &[u64]) {
        self.tell(request, words, None);
        (&self.socket).read_exact(&mut [0; 20]).unwrap();
    }

    fn start(&mut self) {
        self.memory.write_all_at(&[0; 8 << 12], 0).unwrap();
        (self.offered, self.taken) = ([0; 2], 0);
        for ring in [RECEIVE, TRANSMIT] {
            let (index, [table, available, used]) = (ring as u64, places(ring));
            self.tell(8, &[index | u64::from(RING) << 32], None);
            self.tell(10, &[index], None);
            self.tell(9, &[index, table, used, available, 0], None);
            self.tell(12, &[index], Some(self.kicks[ring].as_fd()));
        }
        self.ask(1, &[]);
    }

    /// Stops the rings and starts them afresh, as a guest's reboot does.
    pub fn reboot(&mut self) {
        [0, 1].into_iter().for_each(|ring| self.ask(11, &[ring]));
        self.start();
    }

    pub fn kick(&self, ring: usize) {
        (&self.kicks[ring]).write_all(&1u64.to_ne_bytes()).unwrap();
    }

    pub fn set_available(&self, ring: usize, index: u16) {
        self.memory.write_all_at(&index.to_le_bytes(), places(ring)[1] + 2).unwrap();
        self.kick(ring);
    }

    /// Offers one descriptor, whose `next` is itself.
    pub fn offer(&mut self, ring: usize, address: u64, len: u32, flags: u16) {
        let ([table, available, _], at) = (places(ring), self.offered[ring] % RING);
        let rest = u64::from(len) | u64::from(flags) << 32 | u64::from(at) << 48;
        let descriptor = [address, rest].map(u64::to_le_bytes).concat();
        self.memory.write_all_at(&descriptor, table + 16 * u64::from(at)).unwrap();
        self.memory.write_all_at(&at.to_le_bytes(), available + 4 + 2 * u64::from(at)).unwrap();
        self.offered[ring] += 1;
        self.set_available(ring, self.offered[ring]);
    }

    pub fn send(&mut self, header: [u8; 12], frame: &[u8]) {
        let (place, bytes) = (buffer(TRANSMIT, self.offered[TRANSMIT]), [&header, frame].concat());
        self.memory.write_all_at(&bytes, place).unwrap();
        self.offer(TRANSMIT, place, bytes.len() as u32, 0);
    }

    fn read<const N: usize>(&self, place: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.memory.read_exact_at(&mut bytes, place).unwrap();
        bytes
    }

    /// Offers a buffer, and waits for its frame.
    pub fn receive(&mut self) -> Vec<u8> {
        let (used, place) = (places(RECEIVE)[2], buffer(RECEIVE, self.taken));
        self.offer(RECEIVE, place, 2048, 2);
        wait_until("a frame had come", || self.read(used + 2) != self.taken.to_le_bytes());
        let len = u32::from_le_bytes(self.read(used + 8 + 8 * u64::from(self.taken % RING)));
        self.taken += 1;
        self.read::<2048>(place)[12..len as usize].into()
    }
}

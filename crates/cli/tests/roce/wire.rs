//! Two hosts whose packets pass through the test, one at a time and with their IP headers.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use cordage_fabric::*;
use cordage_testkit::{Cluster, Process, wait_until};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::site::{ip, serve};

pub const ADDRESSES: [[u8; 4]; 2] = [[198, 51, 100, 1], [198, 51, 100, 2]];

pub struct Wire {
    stop: Arc<AtomicBool>,
    carrier: Option<JoinHandle<()>>,
    daemons: Vec<Process>,
    pub hosts: Cluster,
}

/// Runs `make` on a thread in the network of a process.
fn beside<T: Send>(process: &Process, make: impl FnOnce() -> T + Send) -> T {
    let network = File::open(format!("/proc/{}/ns/net", process.id())).unwrap();
    let enter = || move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network));
    std::thread::scope(|scope| scope.spawn(|| enter().map(|()| make()).unwrap()).join().unwrap())
}

fn open_tunnel() -> File {
    let file = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
    // SAFETY: zeros are a valid request, and the call reads no more than one.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..4].copy_from_slice(&b"wire".map(|byte| byte as _));
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request)
    };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
    file
}

impl Wire {
    /// `carry` is given each IPv4 packet with its sender's index, and returns what arrives in its place.
    pub fn start(
        config: &str,
        mut carry: impl FnMut(usize, Vec<u8>) -> Vec<Vec<u8>> + Send + 'static,
    ) -> Option<Self> {
        let hosts = Cluster::network(2)?;
        let daemons = Vec::from([0, 1].map(|side| {
            let make = "tuntap add wire mode tun\nlink set wire mtu 4200 txqueuelen 10000 up";
            ip(&hosts[side], &format!("{make}\naddress add 198.51.100.{}/24 dev wire", side + 1));
            serve(&hosts[side], "wire", config)
        }));
        let ends = [0, 1].map(|side| beside(&daemons[side], open_tunnel));
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let carrier = std::thread::spawn(move || {
            let mut buffer = [0; 4200];
            while !stopped.load(Ordering::Relaxed) {
                let mut fds = ends.each_ref().map(|end| PollFd::new(end, PollFlags::IN));
                let _ = rustix::event::poll(
                    &mut fds,
                    Some(&Timespec { tv_sec: 0, tv_nsec: 20_000_000 }),
                );
                for from in (0..2).filter(|from| fds[*from].revents().contains(PollFlags::IN)) {
                    let len = (&ends[from]).read(&mut buffer).unwrap();
                    let is_udp = buffer[0] == 0x45 && buffer[9] == 17;
                    let packets =
                        if is_udp { carry(from, buffer[..len].to_vec()) } else { Vec::new() };
                    for packet in packets {
                        (&ends[1 - from]).write_all(&packet).unwrap();
                    }
                }
            }
        });
        Some(Self { stop, carrier: Some(carrier), daemons, hosts })
    }

    /// A UDP socket of a host.
    pub fn socket(&self, side: usize) -> std::net::UdpSocket {
        let address = (std::net::Ipv4Addr::from(ADDRESSES[side]), 0);
        beside(&self.daemons[side], || std::net::UdpSocket::bind(address).unwrap())
    }

    /// Opens a host's device in this process.
    pub fn end(&self, side: usize) -> End {
        let (daemon, directory) = (self.daemons[side].id(), self.hosts[side].directory().display());
        let mut options = Options::in_directory(format!("/proc/{daemon}/root{directory}"));
        options.device = Options::ROCE;
        let domain = Device::open(&options).unwrap().protection_domain().unwrap();
        let queue = domain.device().completion_queue(&CompletionQueueOptions::new(4095)).unwrap();
        let memory = domain.register(4 << 20, Access::LOCAL_WRITE | Access::REMOTE).unwrap();
        End { side, domain, queue, memory }
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let carried = self.carrier.take().map(JoinHandle::join);
        assert!(std::thread::panicking() || matches!(carried, Some(Ok(()))));
    }
}

pub struct End {
    side: usize,
    domain: ProtectionDomain,
    pub queue: CompletionQueue,
    pub memory: Region,
}

impl End {
    /// Two queue pairs that are ready to send, from this sequence number.
    pub fn connect(&self, other: &Self, mtu: Mtu, psn: u32) -> [QueuePair; 2] {
        let make =
            |end: &Self| end.domain.queue_pair(&QueuePairOptions::new(Service::Rc, &end.queue));
        let pairs = [self, other].map(|end| make(end).unwrap());
        for (pair, (peer, side)) in
            pairs.iter().zip([(&pairs[1], other.side), (&pairs[0], self.side)])
        {
            let global =
                GlobalRoute { gid: Ethernet::gid_of(ADDRESSES[side].into()), ..Default::default() };
            let mut to = Attributes::default();
            (to.port, to.access, to.mtu, to.address.global) =
                (1, Access::REMOTE, mtu, Some(global));
            (to.peer_qp, to.send_psn, to.receive_psn) = (peer.number(), psn, psn);
            (to.timeout, to.retries, to.rnr_retries, to.max_reads, to.max_peer_reads) =
                (16, 7, 7, 4, 4);
            let path = Mask::ADDRESS | Mask::MTU | Mask::PEER_QP | Mask::RECEIVE_PSN;
            let retries = Mask::TIMEOUT | Mask::RETRIES | Mask::RNR_RETRIES;
            for (state, mask) in [
                (State::Init, Mask::ACCESS | Mask::PKEY_INDEX | Mask::PORT),
                (State::Rtr, path | Mask::MAX_PEER_READS | Mask::RNR_TIMER),
                (State::Rts, retries | Mask::SEND_PSN | Mask::MAX_READS),
            ] {
                to.state = state;
                pair.modify(&to, mask | Mask::STATE).unwrap();
            }
        }
        pairs
    }

    /// The next completions, which are all successes.
    #[track_caller]
    pub fn completions(&self, count: usize) -> Vec<Completion> {
        let mut all = Vec::new();
        wait_until(&format!("{count} requests completed"), || {
            self.queue.poll_with(count - all.len(), |completion| all.push(*completion)).unwrap();
            assert_eq!(all.iter().find(|it| it.status != Status::Success), None);
            all.len() == count
        });
        all
    }

    pub fn bytes(&self, range: std::ops::Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.memory.read(range.start, &mut bytes);
        bytes
    }
}

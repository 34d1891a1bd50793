//! Which way each connection goes, and why, for `cordage status`.
//!
//! Programs record nothing for this, so a short connection costs them nothing. The processes under
//! `--sockets` are those that map the totals, and `/proc` says which connections they have.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use cordage_ring::{Segment, Shared};
use rustix::fs::{MemfdFlags, Mode, OFlags};

use crate::Reason;
use crate::home::TOTALS;
use crate::layout::{Front, Lane, Layout, MAGIC, Totals};

/// How a connection's bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Through memory that both ends map.
    Channel,
    /// By RDMA WRITE, through the daemon.
    Fabric,
    /// By the kernel's TCP.
    Tcp(Reason),
}

/// One end of a connection.
#[derive(Clone, Debug)]
pub struct Connection {
    /// The lowest process that has it.
    pub pid: u32,
    /// That process's name.
    pub name: String,
    /// Its own address.
    pub local: SocketAddr,
    /// Its peer's.
    pub remote: SocketAddr,
    /// How its bytes travel now.
    pub way: Way,
    /// The bytes that it has sent past TCP.
    pub sent: u64,
    /// The bytes that it has received past TCP.
    pub received: u64,
}

/// What the programs under `--sockets` are doing and have done.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The ends that are open.
    pub connections: Vec<Connection>,
    /// The connections that both ends have ever agreed to accelerate.
    pub accelerated: u64,
    /// The bytes that ever went past TCP.
    pub bytes: u64,
    /// How many channels were given up, by [`Reason::name`].
    pub returned: BTreeMap<&'static str, u64>,
}

/// What a channel says of one of its ends.
struct Joined {
    way: Option<Way>,
    sent: u64,
    received: u64,
}

/// A line of `/proc/net/tcp`.
#[derive(Clone, Copy)]
struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    user: u32,
    inode: u64,
}

/// A network namespace's connections, by inode number and by their addresses.
#[derive(Default)]
struct Network {
    by_inode: HashMap<u64, Socket>,
    by_ends: HashMap<(SocketAddr, SocketAddr), Socket>,
}

pub(crate) fn bytes_read(lane: &Lane) -> u64 {
    lane.cursors.tail().saturating_sub(lane.cursors.recalled())
}

/// A private copy of the first `len` bytes of a file, whose owner could shrink it under a mapping.
fn read<T: Shared>(path: &Path, len: usize) -> Option<(Segment<T>, fs::Metadata)> {
    let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    let status =
        file.metadata().ok().filter(|it| it.is_file() && it.len() == size_of::<T>() as u64)?;
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, 0).ok()?;
    let copy = File::from(rustix::fs::memfd_create("survey", MemfdFlags::CLOEXEC).ok()?);
    let segment = Segment::create(copy.as_fd()).ok()?;
    copy.write_all_at(&bytes, 0).ok().map(|()| (segment, status))
}

impl Survey {
    /// What there is in these [homes](crate::Home). `None` if this user can see nothing there.
    pub fn of(homes: &[PathBuf]) -> Option<Self> {
        let mut survey = Self::default();
        (homes.iter().filter_map(|home| survey.add(home)).count() != 0).then_some(survey)
    }

    fn add(&mut self, home: &Path) -> Option<()> {
        let (totals, status) = read::<Totals>(&home.join(TOTALS), size_of::<Totals>())?;
        if totals.magic.load(Relaxed) != MAGIC {
            return None;
        }
        self.accelerated = self.accelerated.wrapping_add(totals.paired.load(Relaxed));
        self.bytes = self.bytes.wrapping_add(totals.bytes.load(Relaxed));
        for (reason, count) in Reason::ALL.iter().zip(&totals.retired) {
            if count.load(Relaxed) != 0 {
                let sum = self.returned.entry(reason.name()).or_default();
                *sum = sum.wrapping_add(count.load(Relaxed));
            }
        }
        let joined = self.read_channels(home);
        let members = members(&status);
        let held: HashSet<u64> = members.iter().flat_map(|(_, inodes)| inodes).copied().collect();
        let (mut networks, mut seen) = (HashMap::new(), HashSet::new());
        for (pid, inodes) in members {
            let network = fs::read_link(format!("/proc/{pid}/ns/net")).unwrap_or_default();
            let network = networks.entry(network).or_insert_with(|| Network::of(pid));
            let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
            let name = String::from_utf8_lossy(&name).trim_end().to_owned();
            for socket in inodes.iter().filter_map(|inode| network.by_inode.get(inode)) {
                if !seen.insert(socket.inode) {
                    continue;
                }
                let reason = match network.by_ends.get(&(socket.remote, socket.local)) {
                    None => Reason::Elsewhere,
                    // It has not been accepted yet, or it has been closed.
                    Some(peer) if peer.inode == 0 => Reason::Quiet,
                    Some(peer) if peer.user != socket.user => Reason::OtherUser,
                    Some(peer) if held.contains(&peer.inode) => Reason::Quiet,
                    Some(_) => Reason::PlainPeer,
                };
                let joined = joined.get(&socket.inode);
                self.connections.push(Connection {
                    pid,
                    name: name.clone(),
                    local: socket.local,
                    remote: socket.remote,
                    way: joined.and_then(|joined| joined.way).unwrap_or(Way::Tcp(reason)),
                    sent: joined.map_or(0, |joined| joined.sent),
                    received: joined.map_or(0, |joined| joined.received),
                });
            }
        }
        Some(())
    }

    /// The ends that have joined channels, by inode number.
    fn read_channels(&mut self, home: &Path) -> HashMap<u64, Joined> {
        let (mut ends, mut seen) = (HashMap::new(), HashSet::new());
        for entry in home.read_dir().into_iter().flatten().flatten() {
            // A channel has a name for each end.
            if seen.contains(&entry.ino()) {
                continue;
            }
            let Some((layout, status)) = read::<Layout>(&entry.path(), size_of::<Front>()) else {
                continue;
            };
            let new = seen.insert(status.ino());
            let (head, lanes) = (&layout.front.head, &layout.front.lanes);
            if !new || head.magic.load(Relaxed) != MAGIC || head.counted.load(Relaxed) != 0 {
                continue;
            }
            let shunned = |lane: &Lane| {
                lane.terms.neglected.load(Relaxed) != 0 || lane.reader.countdown.load(Relaxed) != 0
            };
            let way = match Reason::from_number(head.retired.load(Relaxed)) {
                Some(reason) => Some(Way::Tcp(reason)),
                None if head.paired.load(Relaxed) == 0 => None,
                None if lanes.iter().all(shunned) => Some(Way::Tcp(Reason::Unread)),
                None if head.distant.load(Relaxed) != 0 => Some(Way::Fabric),
                None => Some(Way::Channel),
            };
            let read = [0, 1].map(|end| bytes_read(&lanes[end]));
            self.bytes = self.bytes.wrapping_add(read[0]).wrapping_add(read[1]);
            for end in [0, 1] {
                let joined = Joined { way, sent: read[end], received: read[1 - end] };
                ends.insert(head.inodes[end].load(Relaxed), joined);
            }
        }
        ends
    }
}

/// The other processes that map the totals, each with the inode numbers of its sockets.
fn members(totals: &fs::Metadata) -> Vec<(u32, Vec<u64>)> {
    let (major, minor) = (rustix::fs::major(totals.dev()), rustix::fs::minor(totals.dev()));
    let mapping = format!(" {major:02x}:{minor:02x} {} ", totals.ino());
    let entries = Path::new("/proc").read_dir().into_iter().flatten().flatten();
    let mut pids: Vec<u32> =
        entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    pids.sort_unstable();
    let member = |pid: u32| {
        let maps = fs::read(format!("/proc/{pid}/maps")).ok()?;
        (pid != std::process::id() && String::from_utf8_lossy(&maps).contains(&mapping))
            .then_some(())?;
        let inode = |entry: fs::DirEntry| {
            let target = fs::read_link(entry.path()).ok()?;
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?;
        Some((pid, descriptors.flatten().filter_map(inode).collect()))
    };
    pids.into_iter().filter_map(member).collect()
}

impl Network {
    fn of(pid: u32) -> Self {
        let mut network = Self::default();
        for table in ["tcp", "tcp6"] {
            let table = fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
            for socket in table.lines().filter_map(Socket::parse) {
                network.by_inode.insert(socket.inode, socket);
                network.by_ends.insert((socket.local, socket.remote), socket);
            }
        }
        network
    }
}

impl Socket {
    /// `None` for the heading and for listeners.
    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.split_whitespace().take(10).collect();
        let [_, local, remote, _, _, _, _, user, _, inode] = fields[..] else { return None };
        let (local, remote) = (address(local)?, address(remote)?);
        let socket = Self { local, remote, user: user.parse().ok()?, inode: inode.parse().ok()? };
        (remote.port() != 0).then_some(socket)
    }
}

/// The kernel prints an address as 32-bit words in its own byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(ip) => IpAddr::from(ip),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

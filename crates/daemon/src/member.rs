//! An endpoint, as the daemon holds it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_link::calls::Mode;
use cordage_link::directory::BLOCK;
use cordage_link::inbox::{Inbox, Record};
use cordage_link::names::{Name, Ticket};
use cordage_link::{Door, EndpointId};
use cordage_policy::Seat;
use cordage_ring::{Bell, Segment, Shared};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType};

use crate::connection::Caller;
use crate::route::Route;

/// The ends of other endpoints that are kept for one that does not ask for its news.
const MAX_NEWS: usize = 1 << 16;

pub(crate) struct Member {
    pub(crate) id: EndpointId,
    pub(crate) seat: Seat,
    pub(crate) lid: u16,
    pub(crate) uid: u32,
    pub(crate) pid: u32,
    /// The control group that it is counted in.
    pub(crate) cgroup: String,
    pub(crate) mode: Mode,
    /// Whether it is willing and able to call a gate.
    pub(crate) takes_gates: bool,

    pub(crate) door: Arc<Door>,
    pub(crate) inbox_file: OwnedFd,
    /// Its outbox, whose doorbell is the daemon's.
    pub(crate) outbox: Door,
    /// By destination.
    pub(crate) routes: HashMap<EndpointId, Route>,
    /// The routes that are looked at on every pass while it is warm, marked or not.
    pub(crate) busy: Vec<EndpointId>,
    /// While the relay is watching its outbox: when it last sent something.
    pub(crate) warm: Option<u64>,
    /// When it last used a rate that others may be waiting for.
    pub(crate) last_turn: u64,
    /// The gates into it that have been announced and not yet fetched.
    pub(crate) gates_in: VecDeque<(EndpointId, Vec<OwnedFd>)>,

    /// The endpoints whose end it is to be told of, and those that have ended.
    pub(crate) met: HashSet<EndpointId>,
    pub(crate) ended: Vec<EndpointId>,
    pub(crate) relayed_bytes: u64,
    pub(crate) blocks: usize,
    pub(crate) names: HashMap<Ticket, Name>,
    pub(crate) shares_inbox: bool,
    /// Its connection has ended, and its last frames are delivered until this time at the latest.
    pub(crate) leaving: Option<u64>,
}

/// Makes a segment whose size nobody can change, so that no client can cause SIGBUS in another process.
pub(crate) fn sealed<T: Shared>(name: &str, extra: SealFlags) -> io::Result<(Segment<T>, OwnedFd)> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let segment = Segment::create(file.as_fd())?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | extra)?;
    Ok((segment, file))
}

impl Member {
    /// Returns it with the descriptors for its process.
    pub(crate) fn new(
        (id, seat, lid): (EndpointId, Seat, u16),
        caller: &Caller,
        mode: Mode,
        takes_gates: bool,
    ) -> io::Result<(Self, Vec<OwnedFd>)> {
        let (inbox, inbox_file) = sealed::<Inbox>("cordage-inbox", SealFlags::empty())?;
        let (outbox, outbox_file) = sealed::<Inbox>("cordage-outbox", SealFlags::empty())?;
        outbox.head.attention.nap();
        // The daemon only ever sends on the one and watches the other for edges, so nothing that a client
        // does to the descriptors that it shares can make the daemon wait.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (heard, rung) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::shutdown(&rung, Shutdown::Read)?;
        let daemons = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let fds = vec![
            inbox_file.try_clone()?,
            outbox_file,
            heard,
            rung.try_clone()?,
            daemons.try_clone()?,
        ];
        let member = Self {
            id,
            seat,
            lid,
            uid: caller.uid,
            pid: caller.pid,
            cgroup: cordage_link::cgroup::OTHER.into(),
            mode,
            takes_gates,
            door: Arc::new(Door::new(Arc::new(inbox), Bell::socket(rung))),
            inbox_file,
            outbox: Door::new(Arc::new(outbox), Bell::counter(daemons)),
            routes: HashMap::new(),
            busy: Vec::new(),
            warm: None,
            last_turn: 0,
            gates_in: VecDeque::new(),
            met: HashSet::new(),
            ended: Vec::new(),
            relayed_bytes: 0,
            blocks: 0,
            names: HashMap::new(),
            shares_inbox: false,
            leaving: None,
        };
        Ok((member, fds))
    }

    /// Its records, as far as it has numbers for them.
    pub(crate) fn records(&self) -> &[Record] {
        let records = self.door.inbox.records();
        &records[..records.len().min(self.blocks * BLOCK as usize)]
    }

    /// Has it ask for the news.
    pub(crate) fn alert(&self) {
        self.door.inbox.head.news.store(1, Ordering::SeqCst);
        self.door.ring();
    }

    /// Forgets an endpoint that has ended, and says so if the two had met.
    pub(crate) fn forget(&mut self, other: EndpointId) {
        self.routes.remove(&other);
        if self.met.remove(&other) && self.ended.len() < MAX_NEWS {
            self.ended.push(other);
            self.alert();
        }
    }

    /// Has the relay look at a route, marked or not.
    pub(crate) fn keep_busy(&mut self, to: EndpointId) {
        if !self.busy.contains(&to) {
            self.busy.push(to);
        }
    }
}

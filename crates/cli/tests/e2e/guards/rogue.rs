//! A client that skips the library, and so keeps none of its rules.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use cordage_fabric::{Mode, Mtu, Service};
use cordage_link::calls::{Reply, Request, SOCKET, Wish};
use cordage_link::directory::{BLOCK, Directory};
use cordage_link::inbox::{self, Inbox};
use cordage_link::outbound::{Outbound, Pushed, copy_of};
use cordage_link::{Door, EndpointId, ports::DEFAULT_LID as LID, socket};
use cordage_ring::{Bell, Segment, Shared, gate};
use cordage_testkit::wait_until;
use cordage_transport::frame::{self, Flags, Header, Op};
use rand::RngCore;
use rustix::net::{SocketAddrUnix, SocketFlags};

use super::flow::End;
use super::site::Site;

/// A connection to the daemon.
pub struct Client(pub OwnedFd);

impl Client {
    #[track_caller]
    pub fn call(&self, request: &Request) -> (Reply, Vec<OwnedFd>) {
        socket::call(self.0.as_fd(), request).unwrap()
    }
}

pub struct Rogue {
    pub client: Client,
    pub id: EndpointId,
    /// A queue pair number that is its own.
    pub number: u32,
    pub directory_file: OwnedFd,
    pub inbox_file: OwnedFd,
    pub inbox: Segment<Inbox>,
    pub outbox: Arc<Door>,
    directory: Segment<Directory>,
    mode: Mode,
}

impl Rogue {
    pub fn connect(site: &Site, tenant: &str) -> Client {
        let socket = socket::new(SocketFlags::empty()).unwrap();
        let address = SocketAddrUnix::new(site.directory(tenant).join(SOCKET)).unwrap();
        rustix::net::connect(&socket, &address).unwrap();
        Client(socket)
    }

    pub fn join(site: &Site, tenant: &str) -> Self {
        let client = Self::connect(site, tenant);
        let directory_file = client.call(&Request::Directory).1.remove(0);
        let wish = Wish { mode: Some(site.mode), no_gate: None, host: None, device: 0 };
        let (Reply::Joined { id, mode, .. }, fds) = client.call(&Request::Join(wish)) else {
            panic!("{tenant} may not join");
        };
        let [inbox_file, outbox, _, _, bell] = fds.try_into().unwrap();
        let Reply::Block(block) = client.call(&Request::ClaimBlock).0 else { panic!("no block") };
        let outbox = Arc::new(Segment::open(outbox.as_fd()).unwrap());
        Self {
            client,
            id,
            number: block * BLOCK,
            directory: Segment::open_read_only(directory_file.as_fd()).unwrap(),
            inbox: Segment::open(inbox_file.as_fd()).unwrap(),
            outbox: Arc::new(Door::new(outbox, Bell::counter(bell))),
            directory_file,
            inbox_file,
            mode,
        }
    }

    pub fn owner(&self, end: &End) -> EndpointId {
        self.directory.owner(end.pair.number()).unwrap()
    }

    /// A correct first message to a queue pair and its memory.
    pub fn header(&self, op: Op, to: &End, len: u32) -> Header {
        let remote = to.memory.remote(0);
        Header {
            version: frame::VERSION,
            kind: (Service::Rc as u8) << 4 | op as u8,
            flags: Flags::FIRST | Flags::LAST | Flags::ACK_REQUEST,
            detail: Mtu::B4096 as u8,
            source_lid: LID,
            lid: LID,
            source_qp: self.number,
            qp: to.pair.number(),
            key: remote.key,
            addr: remote.addr,
            total: len,
            ..Header::default()
        }
    }

    /// A lane to the endpoint that has a queue pair.
    pub fn link(&self, to: &End) -> Link {
        let mut outbound = Outbound::default();
        outbound
            .set_lane(self.outbox.clone(), self.outbox.inbox.claim_lane(self.owner(to)).unwrap());
        Link { outbound, staging: None }
    }

    /// The same, moved on to a gate or to the relay's dedicated ring.
    pub fn busy_link(&self, to: &End) -> Link {
        let (mut link, peer) = (self.link(to), self.owner(to));
        link.deliver(&Header { qp: 0, ..self.header(Op::Ack, to, 0) }, &[]);
        let (reply, fds) = self.client.call(&Request::Promote(peer));
        assert!(matches!(reply, Reply::Done), "{reply:?}");
        if self.mode == Mode::Gate {
            let [program, staging] = fds.try_into().unwrap();
            link.outbound.set_gate(gate::Sender::new(program, staging.as_fd()).unwrap());
            link.staging = Some(Segment::open_array(staging.as_fd()).unwrap());
        } else {
            let owners = &self.outbox.inbox.head.dedicated_owners;
            link.outbound.set_dedicated(inbox::claim(owners, peer).unwrap());
        }
        link.deliver(&Header { qp: 0, ..self.header(Op::Ack, to, 0) }, &[]);
        link
    }
}

pub struct Link {
    pub outbound: Outbound,
    /// Its gate's ring.
    pub staging: Option<Segment<gate::Staging>>,
}

impl Link {
    /// Whether there was room for the frame.
    pub fn send(&mut self, header: &Header, payload: &[u8]) -> bool {
        let pushed = self.outbound.push_frame(header, payload.len(), copy_of(payload.into()));
        self.outbound.notify();
        pushed == Pushed::Done
    }

    /// Whether the relay or the gate has passed or dropped all that was sent.
    pub fn is_taken(&mut self) -> bool {
        self.outbound.notify();
        self.outbound.is_drained()
    }

    #[track_caller]
    pub fn deliver(&mut self, header: &Header, payload: &[u8]) {
        wait_until("there is room", || self.send(header, payload));
        wait_until("the frame is taken", || self.is_taken());
    }
}

/// Overwrites every byte of a segment.
pub fn scribble<T: Shared>(segment: &Segment<T>, random: &mut impl RngCore) {
    let mut noise = vec![0; 60 << 10];
    random.fill_bytes(&mut noise);
    let start = std::ptr::from_ref::<T>(segment).cast::<u8>().cast_mut();
    for offset in (0..size_of::<T>()).step_by(noise.len()) {
        let len = noise.len().min(size_of::<T>() - offset);
        // SAFETY: the range is in a writable mapping of atomics, which no other thread here uses.
        unsafe { start.add(offset).copy_from_nonoverlapping(noise.as_ptr(), len) };
    }
}

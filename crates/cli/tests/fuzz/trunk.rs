//! A host that has a trunk to the daemon, and through it calls a port of one of its processes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use cordage_fabric::dial::{BindOptions, Bound, Event};
use cordage_fabric::{Access, Device, Mtu, Options, Region, Service};
use cordage_fuzz::{Mutator, Rng, fuzz};
use cordage_link::abroad::Found;
use cordage_link::calls::{Reply, Request, SOCKET};
use cordage_link::directory::{BLOCK, Directory};
use cordage_link::names::Space;
use cordage_link::record::DATAGRAM_LEN;
use cordage_link::{EndpointId, socket};
use cordage_ring::Segment;
use cordage_testkit::{Fabric, wait_until};
use cordage_transport::frame::{self, Flags, Header, MASK_24, Op};
use cordage_trunk::catalog::Span;
use cordage_trunk::message::{Identity, Message, Owner, Purpose, VERSION};
use rustix::fd::AsFd;
use rustix::net::{SocketAddrUnix, SocketFlags};
use zerocopy::IntoBytes;

use crate::assert_is_well;

/// The test's host dials, so it has the lower LID.
const FAR: u16 = 1;
const NEAR: u16 = 2;
const RECEIVES: u64 = 64;
const RECEIVE: usize = 256;

enum Record {
    Message(Message),
    Frame(Header, Vec<u8>),
    /// Of another kind, and its body.
    Flow(u32, Vec<u8>),
}

struct Scene {
    bound: Bound,
    buffers: Region,
    open: Region,
    /// The port's endpoint, its number and its stamp.
    listing: (EndpointId, u32, u64),
    port: u16,
    fabric: Fabric,
}

impl Scene {
    fn new() -> Self {
        let fabric = Fabric::embedded();
        let (port, unused) = (fabric.free_port(), fabric.free_port());
        fabric.write_config(&format!(
            "[cluster]\nname = 'near'\nsecurity = 'plain'\ntimeout = '60 s'\n\
             [host.far]\nlid = {FAR}\naddress = '127.0.0.1:{unused}'\n\
             [host.near]\nlid = {NEAR}\naddress = '127.0.0.2:{port}'\n\
             [tenant.test]\nusers = [{}]\n",
            rustix::process::geteuid().as_raw()
        ));
        fabric.start_daemon();
        let device = Device::open(&Options::in_directory(fabric.directory())).unwrap();
        let (domain, mut options) = (device.protection_domain().unwrap(), BindOptions::default());
        options.receive_size = RECEIVE as u32;
        let bound = domain.bind(0, &options).unwrap();
        let buffers = domain.register(RECEIVES as usize * RECEIVE, Access::LOCAL_WRITE).unwrap();
        let open = domain.register(4096, Access::LOCAL_WRITE | Access::REMOTE).unwrap();

        let client = socket::new(SocketFlags::empty()).unwrap();
        let address = SocketAddrUnix::new(fabric.directory().join(SOCKET)).unwrap();
        rustix::net::connect(&client, &address).unwrap();
        let (Reply::Done, files) = socket::call(client.as_fd(), &Request::Directory).unwrap()
        else {
            panic!("there is no directory");
        };
        let directory = Segment::<Directory>::open_read_only(files[0].as_fd()).unwrap();
        let held = directory.names.all(Space::Dial).next().unwrap();
        let packed = u128::from_le_bytes(held.name.address);
        let listing = (held.holder, (packed >> 64) as u32, packed as u64);
        let scene = Self { bound, buffers, open, listing, port, fabric };
        (0..RECEIVES).for_each(|id| scene.post_receive(id));
        scene
    }

    fn post_receive(&self, id: u64) {
        let start = id as usize * RECEIVE;
        self.bound.post_receive(id, &[self.buffers.piece(start..start + RECEIVE)]).unwrap();
    }

    /// All that a host has to say, from its greeting to its farewell. The first frame SENDs `run`.
    fn conversation(&self, run: u64) -> Vec<Record> {
        let ((to, qp, stamp), from) = (self.listing, EndpointId::new(7).unwrap());
        let remote = self.open.remote(0);
        let frame = |step: u32, op: Op, total: u32, payload: &[u8]| {
            let header = Header {
                version: frame::VERSION,
                kind: (Service::Rc as u8) << 4 | op as u8,
                flags: Flags::FIRST | Flags::LAST | Flags::ACK_REQUEST,
                detail: if op == Op::Send && total > 8 { frame::OFFER } else { Mtu::B4096 as u8 },
                source_lid: FAR,
                lid: NEAR,
                source_qp: BLOCK,
                qp,
                psn: (stamp as u32).wrapping_add(step) & MASK_24,
                srq: frame::TOKEN | u32::from((stamp >> 24) as u16) << 15,
                key: remote.key,
                addr: remote.addr,
                total,
                ..Header::default()
            };
            Record::Frame(header, payload.into())
        };
        let identity = Identity { name: "far".into(), lid: FAR, incarnation: run };
        let owner = Owner { tenant: "test".into(), user: 1, process: 2 };
        let mut records = vec![
            Record::Message(Message::Hello(identity, Purpose::Trunk { session: run })),
            Record::Message(Message::Introduce(from, owner)),
            frame(0, Op::Send, 8, &run.to_le_bytes()),
            frame(1, Op::Write, 100, &[1; 100]),
            frame(2, Op::Read, 100, &[]),
            frame(3, Op::FetchAdd, 8, &[1; 16]),
            frame(4, Op::Send, 100_000, &[]),
            Record::Flow(
                1,
                [&[1, 7, 2, 3][..], &[0; 13], &[0x10], &[0; DATAGRAM_LEN - 18]].concat(),
            ),
            Record::Flow(2, Vec::new()),
        ];
        let messages = [
            Message::Ping(1),
            Message::Pong(1),
            Message::Recall(vec![to, from]),
            Message::Read(Span { offset: 0, len: 100 }),
            Message::Data(0, vec![1; 100]),
            Message::Written(0),
            Message::Group(5, vec![Found::of(from.get())]),
            Message::Credit { from: to, to: from, bytes: 100 },
            Message::Probed { from: to, to: from, backlog: Default::default() },
            Message::Moved { from, to, serial: 1 },
            Message::Abandoned(1),
            Message::Ended(from),
            Message::Bye,
        ];
        records.extend(messages.map(Record::Message));
        records
    }

    fn say(&self, records: &[Record]) -> TcpStream {
        let mut bytes = [&b"cordage"[..], &[VERSION]].concat();
        for record in records {
            let (kind, body) = match record {
                Record::Message(message) => (3, postcard::to_stdvec(message).unwrap()),
                Record::Frame(header, payload) => (0, [header.as_bytes(), payload].concat()),
                Record::Flow(kind, body) => (*kind, body.clone()),
            };
            let prefix = [kind << 24 | body.len() as u32, 7, self.listing.0.get()];
            bytes.extend([prefix.map(u32::to_le_bytes).as_flattened(), &body].concat());
        }
        let mut stream = TcpStream::connect(("127.0.0.2", self.port)).unwrap();
        // The daemon may hang up at any point.
        let _ = stream.write_all(&bytes);
        stream
    }

    /// Takes the port's events, and says whether one of them was the first message of a run.
    fn has_heard(&self, run: u64) -> bool {
        let mut has_heard = false;
        while let Some(event) = self.bound.pop().unwrap() {
            if let Event::Message(_, completion) | Event::Completed(_, completion) = event {
                let mut bytes = [0; 8];
                self.buffers.read(completion.id as usize * RECEIVE, &mut bytes);
                has_heard |= bytes == run.to_le_bytes();
                self.post_receive(completion.id);
            }
        }
        has_heard
    }
}

fn hang_up(mut stream: TcpStream) {
    let _ = stream.shutdown(Shutdown::Write).and_then(|()| stream.read_to_end(&mut Vec::new()));
}

fn damage(mutator: &mut Mutator, record: &mut Record) {
    match record {
        Record::Message(message) => *message = mutator.value(message),
        Record::Frame(header, _) if !mutator.one_in(4) => mutator.overwrite(header.as_mut_bytes()),
        Record::Frame(_, bytes) | Record::Flow(_, bytes) => *bytes = mutator.mutated(bytes),
    }
}

#[test]
fn fuzz_after_any_conversation_the_host_is_heard_again() {
    let (scene, mut run) = (Scene::new(), 1 << 40);
    fuzz(100, |mutator| {
        run += 2;
        let mut records = scene.conversation(run);
        for _ in 0..mutator.random_range(1..8) {
            let [one, other] = [(); 2].map(|()| mutator.random_range(0..records.len()));
            match mutator.one_in(4) {
                true => records.swap(one.max(1), other.max(1)),
                false => damage(mutator, &mut records[one]),
            }
        }
        hang_up(scene.say(&records));
        let stream = scene.say(&scene.conversation(run + 1)[..3]);
        wait_until("a sound message was heard", || {
            assert_is_well(&scene.fabric);
            scene.has_heard(run + 1)
        });
        hang_up(stream);
    });
}

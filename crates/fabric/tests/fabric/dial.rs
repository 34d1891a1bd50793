//! Ports, their callers, and published regions.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use cordage_fabric::dial::{BindOptions, Bound, Caller, Event};
use cordage_fabric::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::node::{EVERYTHING, Net, Node, pattern, until};

const SIZE: usize = 4096;

struct Server {
    node: Node,
    bound: Bound,
}

impl Server {
    fn new(net: &Net, receives: u64) -> Self {
        let node = net.node();
        let bound = node.domain.bind(0, &BindOptions::default()).unwrap();
        let server = Self { node, bound };
        (0..receives).for_each(|id| server.post(id));
        server
    }

    fn post(&self, id: u64) {
        let at = id as usize * SIZE;
        self.bound.post_receive(id, &[self.node.memory.piece(at..at + SIZE)]).unwrap();
    }

    #[track_caller]
    fn next(&self) -> Event {
        self.bound.wait(Some(Duration::from_secs(30))).unwrap().expect("an event")
    }

    #[track_caller]
    fn message(&self) -> (Caller, Vec<u8>) {
        let event = self.next();
        let Event::Message(caller, got) = event else { panic!("{event:?}") };
        let bytes = self.node.bytes(got.id as usize * SIZE, got.len as usize);
        self.post(got.id);
        (caller, bytes)
    }
}

fn options(node: &Node) -> QueuePairOptions<'_> {
    QueuePairOptions::new(Service::Rc, &node.queue)
}

fn call(node: &Node, server: &Server) -> QueuePair {
    node.domain.connect("", server.bound.port(), &options(node)).unwrap()
}

fn say(pair: &QueuePair, bytes: &[u8], flags: SendFlags) -> Result<()> {
    let request = SendRequest::new(0, Operation::Send, &[]);
    pair.post_send(&SendRequest { payload: Payload::Inline(&[bytes]), flags, ..request })
}

#[test]
fn each_caller_gets_its_own_reply() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 4), net.node());
    let pairs: Vec<_> = (0..50).map(|_| call(&client, &server)).collect();
    assert_eq!(net.snapshot().totals, Default::default(), "connecting sends nothing");
    for (id, pair) in pairs.iter().enumerate() {
        pair.post_receive(id as u64, &[client.memory.piece(id..id + 1)]).unwrap();
        say(pair, &[id as u8], SendFlags::empty()).unwrap();
    }
    for _ in &pairs {
        let (caller, bytes) = server.message();
        assert_eq!(caller.identity().process, Some(std::process::id()));
        say(&caller, &[bytes[0] + 100], SendFlags::empty()).unwrap();
    }
    for _ in &pairs {
        let reply = client.next();
        assert_eq!((reply.status, reply.qp), (Status::Success, pairs[reply.id as usize].number()));
        assert_eq!(client.bytes(reply.id as usize, 1), [reply.id as u8 + 100]);
    }
}

#[test]
fn one_sided_requests_follow_at_once_and_leave_nothing_behind() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 0), net.node());
    let word = server.node.memory.remote(64);
    for round in 0..600u64 {
        let pair = call(&client, &server);
        assert_eq!(client.run(&pair, Operation::FetchAdd(word, 1), 8), Status::Success);
        assert_eq!(client.bytes(0, 8), round.to_ne_bytes());
    }
    let pairs = || net.snapshot().endpoints.iter().map(|it| it.queue_pairs.len()).sum::<usize>();
    until("the port's queue pairs to go", || (pairs() == 0).then_some(()));
    assert!(server.bound.pop().unwrap().is_none());
}

#[test]
fn messages_of_every_size_arrive_in_order() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 4), net.node());
    let pair = call(&client, &server);
    let sizes = [3 << 20, 0, SIZE, SIZE + 1, 1, 100_000, 70_001, 9];
    client.memory.write(0, &pattern(1, 4 << 20));
    for (id, len) in sizes.into_iter().enumerate() {
        let list =
            [client.memory.piece(id..id + len / 2), client.memory.piece(id + len / 2..id + len)];
        let send = Operation::SendWithImmediate(id as u32);
        pair.post_send(&SendRequest::new(id as u64, send, &list)).unwrap();
    }
    for (id, len) in sizes.into_iter().enumerate() {
        let mut event = server.next();
        if let Event::Large(_, large) = event {
            assert_eq!(large.len() as usize, len);
            assert!(client.queue.poll().unwrap().is_none(), "the buffer is still needed");
            let into = server.node.memory.piece(100 * SIZE..100 * SIZE + len + 7);
            server.bound.fetch(large, 100, &[into]).unwrap();
            event = server.next();
        }
        let Event::Message(_, got) = event else { panic!("{event:?}") };
        assert_eq!((got.len as usize, got.immediate, got.id == 100), (len, id as u32, len > SIZE));
        assert!(server.node.bytes(got.id as usize * SIZE, len) == client.bytes(id, len));
        let sent = client.next();
        assert_eq!((sent.id, sent.status), (id as u64, Status::Success));
    }
    let totals = net.snapshot().totals;
    let bytes = sizes.iter().sum::<usize>() as u64;
    assert_eq!((totals.bytes_sent, totals.bytes_received), (bytes, bytes));
}

#[test]
fn a_large_message_goes_straight_into_a_receive_that_holds_it() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 0), net.node());
    server.bound.post_receive(9, &[server.node.memory.piece(0..1 << 20)]).unwrap();
    let (pair, bytes) = (call(&client, &server), pattern(2, 500_000));
    client.memory.write(0, &bytes);
    let list = [client.memory.piece(0..bytes.len())];
    pair.post_send(&SendRequest::new(0, Operation::Send, &list)).unwrap();
    assert!(matches!(server.next(), Event::Message(_, got) if (got.id, got.len) == (9, 500_000)));
    assert!(server.node.bytes(0, bytes.len()) == bytes);
    assert_eq!(client.next().status, Status::Success);

    pair.post_send(&SendRequest::new(0, Operation::Send, &list)).unwrap();
    assert!(matches!(server.next(), Event::Large(..)));
    assert_eq!(client.next().status, Status::Flushed, "dropping it has hung up");
}

#[test]
fn either_side_learns_that_the_other_has_gone() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 4), net.node());
    let [dropped, kicked, orphaned] = [(); 3].map(|()| call(&client, &server));
    let [first, second, _] = [&dropped, &kicked, &orphaned].map(|pair| {
        pair.post_receive(0, &[]).unwrap();
        say(pair, b"hello", SendFlags::empty()).unwrap();
        server.message().0
    });
    drop(dropped);
    assert!(matches!(server.next(), Event::Closed(it) if it.number() == first.number()));
    second.hang_up();
    assert!(matches!(server.next(), Event::Closed(it) if it.number() == second.number()));
    let flushed = client.next();
    assert_eq!((flushed.status, flushed.qp), (Status::Flushed, kicked.number()));
    assert!(orphaned.is_connected() && !kicked.is_connected() && !first.is_connected());
    drop(server.bound);
    assert_eq!(client.next().qp, orphaned.number());
}

#[test]
fn the_descriptor_wakes_a_sleeper() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 1), net.node());
    let readable = |tv_sec| {
        let fds = &mut [PollFd::from_borrowed_fd(server.bound.as_fd(), PollFlags::IN)];
        poll(fds, Some(&Timespec { tv_sec, tv_nsec: 0 })).unwrap() == 1
    };
    let pair = call(&client, &server);
    for _ in 0..3 {
        server.bound.arm().unwrap();
        assert!(!readable(0));
        say(&pair, b"wake up", SendFlags::empty()).unwrap();
        assert!(readable(30));
        assert_eq!(server.message().1, b"wake up");
    }
}

#[test]
fn mistakes_are_named() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 0), net.node());
    let refusal = client.domain.connect("", 7, &options(&client)).unwrap_err();
    assert_eq!(refusal.to_string(), "nobody has bound port 7 on this host");
    assert_eq!(refusal.errno(), libc::ECONNREFUSED);
    let port = server.bound.port();
    let connect =
        |host| client.domain.connect(host, port, &options(&client)).map_err(|e| e.errno());
    assert_eq!(connect("nowhere").unwrap_err(), libc::EHOSTUNREACH);
    for host in ["localhost", " LocalHost\r", "127.0.0.1", "1"] {
        assert!(connect(host).is_ok(), "{host:?}");
    }
    let bind = || client.domain.bind(port, &BindOptions::default());
    assert_eq!(bind().unwrap_err().errno(), libc::EADDRINUSE);
    let small = [server.node.memory.piece(0..SIZE - 1)];
    assert_eq!(server.bound.post_receive(0, &small).unwrap_err().errno(), libc::EINVAL);
    drop(server);
    bind().unwrap();
}

#[test]
fn each_virtual_host_has_ports_of_its_own() {
    let net = Net::new();
    let client = net.node();
    let ports = ["left", "right"].map(|name| {
        let mut options = net.options();
        options.host = Some(name.parse().unwrap());
        let domain = Device::open(&options).unwrap().protection_domain().unwrap();
        let memory = domain.register(8, EVERYTHING).unwrap();
        memory.write(0, name.as_bytes());
        (name, memory, domain.bind(80, &BindOptions::default()).unwrap())
    });
    for (name, memory, _) in &ports {
        let pair = client.domain.connect(name, 80, &options(&client)).unwrap();
        assert_eq!(client.run(&pair, Operation::Read(memory.remote(0)), 8), Status::Success);
        assert_eq!(client.bytes(0, name.len()), name.as_bytes());
    }
    assert!(client.domain.connect("", 80, &options(&client)).is_err());
}

#[test]
fn a_connection_made_before_a_port_closed_reaches_no_later_holder_of_its_number() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 0), net.node());
    let (stale, port) = (call(&client, &server), server.bound.port());
    let Server { node, bound } = server;
    drop(bound);
    // Enough ports come and go for every free number to be used again, and then all are taken.
    let bind = |port| node.domain.bind(port, &BindOptions::default()).unwrap();
    (0..511).for_each(|_| drop(bind(port)));
    let _successor = bind(port);
    assert_eq!(
        client.run(&stale, Operation::FetchAdd(node.memory.remote(0), 1), 8),
        Status::Flushed
    );
    assert_eq!(node.bytes(0, 8), [0; 8]);
}

#[test]
fn a_published_region_is_found_used_and_withdrawn() {
    let net = Net::new();
    let (owner, worker) = (net.node(), net.node());
    let name = "ünïcode/".repeat(6);
    let look_up = |name: &str| worker.domain.look_up("", name, &options(&worker));
    let region = Arc::new(owner.domain.register(1000, Access::LOCAL_WRITE).unwrap());
    region.write(0, &pattern(3, 1000));
    let publication = region.publish(&name, Access::REMOTE_READ).unwrap();
    assert_eq!(region.publish(&name, Access::REMOTE).unwrap_err().errno(), libc::EADDRINUSE);
    assert_eq!(region.publish(&"x".repeat(65), Access::REMOTE).unwrap_err().errno(), libc::EINVAL);
    assert_eq!(look_up("ünïcode/").unwrap_err().errno(), libc::ENOENT);

    let found = look_up(&name).unwrap();
    assert_eq!((found.len(), found.access()), (1000, Access::REMOTE_READ));
    assert_eq!(worker.run(found.queue_pair(), Operation::Read(found.at(10)), 990), Status::Success);
    assert_eq!(worker.bytes(0, 990), pattern(3, 1000)[10..]);
    let beyond = [
        Operation::Write(found.at(0)),
        Operation::Read(found.at(993)),
        Operation::Read(owner.memory.remote(0)),
    ];
    for operation in beyond {
        let visit = look_up(&name).unwrap();
        assert_eq!(worker.run(visit.queue_pair(), operation, 8), Status::RemoteAccess);
    }

    let unused = look_up(&name).unwrap();
    drop(publication);
    let _successor = region.publish(&name, Access::REMOTE).unwrap();
    for stale in [found, unused] {
        assert_eq!(
            worker.run(stale.queue_pair(), Operation::Read(stale.at(0)), 8),
            Status::Flushed
        );
    }
    assert_eq!(look_up(&name).unwrap().access(), Access::REMOTE);
}

#[test]
fn a_bad_neighbour_on_the_link_harms_only_itself() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 64), net.node());
    let [good, malformed, unsignalled, deaf] = [(); 4].map(|()| call(&client, &server));

    let nowhere = Remote { addr: 0, key: 0xff00_0001 };
    assert_eq!(client.run(&malformed, Operation::Read(nowhere), 8), Status::RemoteAccess);

    // It fills its own send queue, and as many of the port's receives as one caller may.
    let refusal = (0..).find_map(|_| say(&unsignalled, b"flood", SendFlags::empty()).err());
    assert_eq!(refusal.unwrap().errno(), libc::ENOMEM);
    for pair in [&deaf, &good] {
        say(pair, b"room for me", SendFlags::SIGNALED).unwrap();
        assert_eq!(client.next().status, Status::Success);
    }

    // The replies to one that posts no receive pile up, and the other's passes them.
    let mut callers = (0..).map(|_| server.message()).filter(|(_, bytes)| bytes != b"flood");
    let (to_deaf, to_good) = (callers.next().unwrap().0, callers.next().unwrap().0);
    let refusal = (0..).find_map(|_| say(&to_deaf, b"anybody?", SendFlags::SIGNALED).err());
    assert_eq!(refusal.unwrap().errno(), libc::ENOMEM);
    good.post_receive(5, &[client.memory.piece(0..8)]).unwrap();
    say(&to_good, b"answer", SendFlags::empty()).unwrap();
    assert_eq!((client.next().id, client.bytes(0, 6)), (5, b"answer".to_vec()));
}

#[test]
fn the_connection_past_the_limit_is_refused() {
    let net = Net::new();
    let (server, client) = (Server::new(&net, 1), net.node());
    let mut pairs: Vec<_> = (0..limits::MAX_QUEUE_PAIRS).map(|_| call(&client, &server)).collect();
    let refusal = client.domain.connect("", server.bound.port(), &options(&client)).unwrap_err();
    assert_eq!(refusal.errno(), libc::ENOMEM);
    pairs.swap_remove(0);
    say(&call(&client, &server), b"again", SendFlags::empty()).unwrap();
    assert_eq!(server.message().1, b"again");
}

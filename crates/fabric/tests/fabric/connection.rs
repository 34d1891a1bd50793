//! Connecting by address and port.

use std::thread;
use std::time::{Duration, Instant};

use cordage_fabric::connection::{Connection, Error, Listener, Reason, Space};
use cordage_fabric::*;

use crate::node::{Net, Node};

#[test]
fn a_connection_carries_reads_until_its_peer_drops_it() {
    let net = Net::new();
    let (client, server) = (net.node(), net.node());
    let (near, far) = (client.pair(Service::Rc), server.pair(Service::Rc));
    let listener = Listener::bind(&server.device, "[::]:7000".parse().unwrap()).unwrap();
    let listed = Fabric::open(&net.options()).unwrap().listeners();
    assert_eq!(
        (listed.len(), listed[0].space, listed[0].address),
        (1, Space::Tcp, listener.address())
    );
    server.memory.write(0, b"remote");

    let serving = thread::spawn(move || {
        let request = listener.request()?;
        assert!(request.private_data().starts_with(b"hello\0"));
        request.accept(&far, b"welcome")?.wait_for_end()
    });
    let connection =
        Connection::connect(&client.device, &near, "127.0.0.1:7000".parse().unwrap(), b"hello")
            .unwrap();
    assert!(connection.private_data().starts_with(b"welcome\0"));
    assert_eq!(client.run(&near, Operation::Read(server.memory.remote(0)), 6), Status::Success);
    assert_eq!(client.bytes(0, 6), b"remote");
    drop(connection);
    serving.join().unwrap().unwrap();
    assert_eq!(Fabric::open(&net.options()).unwrap().listeners(), []);
}

#[test]
fn a_disconnect_waits_a_while_for_the_completions_before_it_to_be_polled() {
    let net = Net::new();
    let (client, server) = (net.node(), net.node());
    let (near, far) = (client.pair(Service::Rc), server.pair(Service::Rc));
    let listener = Listener::bind(&server.device, "127.0.0.1:7000".parse().unwrap()).unwrap();
    let (ours, theirs) = thread::scope(|scope| {
        let far = &far;
        let accepting = scope.spawn(move || listener.request()?.accept(far, b""));
        let ours =
            Connection::connect(&client.device, &near, "127.0.0.1:7000".parse().unwrap(), b"");
        (ours.unwrap(), accepting.join().unwrap().unwrap())
    });
    far.post_receive(7, &[]).unwrap();
    assert_eq!(client.run(&near, Operation::Send, 0), Status::Success);
    let start = Instant::now();
    drop(ours);
    theirs.wait_for_end().unwrap();
    assert!(start.elapsed() >= Duration::from_millis(50));
    assert_eq!(server.next().id, 7);
}

#[test]
fn failures_name_their_cause() {
    let net = Net::new();
    let (client, server) = (net.node(), net.node());
    let connect = |address: &str, data: &[u8]| {
        Connection::connect(
            &client.device,
            &client.pair(Service::Rc),
            address.parse().unwrap(),
            data,
        )
        .unwrap_err()
    };
    let bind = |node: &Node, address: &str| Listener::bind(&node.device, address.parse().unwrap());
    let listener = bind(&server, "127.0.0.1:7000").unwrap();
    let taken = bind(&client, "127.0.0.1:7000").unwrap_err();
    for (error, text) in [
        (taken, "127.0.0.1:7000 is in use"),
        (connect("127.0.0.2:7000", b""), "nobody listens on that address and port"),
        (
            connect("255.255.255.255:7000", b""),
            "no host of the fabric has the address 255.255.255.255",
        ),
        (connect("127.0.0.1:7000", &[0; 57]), "the message holds at most 56 bytes of private data"),
    ] {
        assert_eq!(error.to_string(), text);
    }

    let serving = thread::spawn(move || listener.request()?.reject(b"busy"));
    assert!(
        matches!(connect("127.0.0.1:7000", b""), Error::Rejected(Reason::CONSUMER, data) if data.starts_with(b"busy"))
    );
    serving.join().unwrap().unwrap();
}

#[test]
fn idle_waits_end_when_the_device_is_killed() {
    let net = Net::new();
    let server = net.node();
    let listener = Listener::bind(&server.device, "127.0.0.1:7000".parse().unwrap()).unwrap();
    let bound = server.domain.bind(0, &dial::BindOptions::default()).unwrap();
    let waits = [
        thread::spawn(move || listener.request().is_err()),
        thread::spawn(move || bound.wait(None).is_err()),
    ];
    let fabric = Fabric::open(&net.options()).unwrap();
    let mut board = faults::Board::own(&fabric).unwrap();
    board.add(&["kill-device:after=200ms".parse().unwrap()], 0).unwrap();
    board.publish(Duration::from_secs(30)).unwrap();
    crate::node::until("both had ended", || {
        waits.iter().all(|wait| wait.is_finished()).then_some(())
    });
    assert_eq!(waits.map(|wait| wait.join().unwrap()), [true; 2]);
}

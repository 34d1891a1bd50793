//! A client and a server.

use std::io::{Read, Write};
use std::time::Duration;

use cordage_rpc::*;

use crate::{Site, address};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

/// Runs `test` for each transport, with a server that only the test polls.
fn for_both(capacity: usize, test: impl Fn(Server, Client)) {
    for transport in 0..2 {
        let site = Site::new();
        let mut server = site.server(capacity);
        let address = server.addresses()[transport];
        let client = std::thread::scope(|scope| {
            let connecting = scope.spawn(|| site.client(&[address]));
            while !connecting.is_finished() {
                assert!(server.wait(Some(Duration::from_millis(1))).is_none());
            }
            connecting.join().unwrap()
        });
        test(server, client);
    }
}

#[test]
fn payloads_of_every_size_return_and_a_larger_one_is_refused() {
    for_both(8, |mut server, mut client| {
        let sizes = [0, 1, 255, 257, 4160, 70_000, MAX_PAYLOAD];
        let caller = std::thread::spawn(move || {
            for size in sizes {
                let payload: Vec<u8> = (0..size).map(|n| (n % 251) as u8).collect();
                assert!(client.call(Request::new(0, payload.clone())) == Ok(payload));
            }
            assert_eq!(
                client.call(Request::new(0, vec![0; MAX_PAYLOAD + 1])),
                Err(Error::TooLarge)
            );
            assert_eq!(client.call(Request::new(1, [])), Err(Error::TooLarge));
        });
        while !caller.is_finished() {
            if let Some((token, request)) = server.wait(Some(Duration::from_millis(20))) {
                let reply =
                    if request.method == 0 { request.payload } else { vec![0; MAX_PAYLOAD + 1] };
                server.answer(token, Ok(reply));
            }
        }
        caller.join().unwrap();
    });
}

#[test]
fn a_deadline_ends_a_call_once_and_keeps_it_from_starting() {
    for_both(8, |mut server, mut client| {
        let late = client.call(Request::new(1, []).timeout(Duration::ZERO));
        assert_eq!(late, Err(Error::DeadlineExceeded));
        let unanswered = client.call(Request::new(2, []).timeout(Duration::from_millis(20)));
        assert_eq!(unanswered, Err(Error::DeadlineExceeded));
        let last = client.send(Request::new(3, []).timeout(Duration::from_secs(3600))).unwrap();
        loop {
            let (token, request) = server.wait(PATIENCE).unwrap();
            assert!(request.method != 1 && request.deadline.is_some());
            server.answer(token, Ok(vec![request.method as u8]));
            if request.method == 3 {
                break;
            }
        }
        assert_eq!(client.wait(PATIENCE), Some((last, Ok(vec![3]))));
        assert_eq!(client.wait(None), None);
    });
}

#[test]
fn a_full_server_and_a_full_window_push_back() {
    for_both(2, |mut server, mut client| {
        let ids = [(); 3].map(|()| client.send(Request::default()).unwrap());
        let [first, _second] = [(); 2].map(|()| server.wait(PATIENCE).unwrap().0);
        let refused =
            std::iter::repeat_with(|| (assert!(server.poll().is_none()), client.poll()).1);
        assert_eq!(refused.flatten().next(), Some((ids[2], Err(Error::Overloaded))));
        server.answer(first, Err(Error::Application("no".into())));
        assert_eq!(client.wait(PATIENCE), Some((ids[0], Err(Error::Application("no".into())))));
        (1..WINDOW).for_each(|_| _ = client.send(Request::default()).unwrap());
        assert_eq!(client.send(Request::default()), Err(Error::WindowFull));
        drop(server);
        let ends: Vec<_> = std::iter::from_fn(|| client.wait(PATIENCE)).collect();
        assert_eq!(ends.len(), WINDOW);
        assert!(ends.iter().all(|(_, end)| *end == Err(Error::Disconnected)));
    });
}

#[test]
fn a_client_that_speaks_something_else_is_hung_up_on_and_others_go_on() {
    for_both(8, |mut server, mut client| {
        let Address::Tcp(at) = server.addresses()[1] else { unreachable!() };
        let stranger = std::thread::spawn(move || {
            let mut stream = std::net::TcpStream::connect(at).unwrap();
            stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
            stream.read(&mut [0; 8]).unwrap_or(0)
        });
        while !stranger.is_finished() {
            assert!(server.wait(Some(Duration::from_millis(1))).is_none());
        }
        assert_eq!(stranger.join().unwrap(), 0);
        client.send(Request::new(4, [])).unwrap();
        assert_eq!(server.wait(PATIENCE).unwrap().1.method, 4);
    });
}

#[test]
fn a_port_without_a_listener_is_named() {
    let error = Client::connect(Some(&Site::new().device()), &[address("127.0.0.1:9")]);
    assert!(error.err().unwrap().to_string().contains("127.0.0.1:9"));
}

#[test]
fn an_idle_clients_next_call_goes_to_the_second_address() {
    let site = Site::new();
    let (mut first, mut second) = (site.server(8), site.server(8));
    let mut client = site.client(&[first.addresses()[1], second.addresses()[1]]);
    let mut call = |server: &mut Server| {
        let id = client.send(Request::new(0, [])).unwrap();
        let (token, _) = server.wait(PATIENCE).expect("the call arrives");
        server.answer(token, Ok(vec![7]));
        server.poll();
        assert_eq!(client.wait(PATIENCE), Some((id, Ok(vec![7]))));
    };
    call(&mut first);
    drop(first);
    call(&mut second);
}

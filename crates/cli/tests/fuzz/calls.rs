//! A process that calls the daemon.

use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};

use cordage_fuzz::{blank, fuzz};
use cordage_link::abroad::Query;
use cordage_link::board::Call;
use cordage_link::calls::{Quota, Reply, Request, SOCKET};
use cordage_link::directory::BLOCK;
use cordage_link::names::{Name, Space};
use cordage_link::{EndpointId, socket};
use cordage_testkit::Fabric;
use rustix::net::{SocketAddrUnix, SocketFlags};

use crate::assert_is_well;

fn call(client: &OwnedFd, request: Request) -> Reply {
    socket::call(client.as_fd(), &request).unwrap().0
}

/// A member, its id and its first queue pair number.
fn join(fabric: &Fabric) -> (OwnedFd, EndpointId, u32) {
    let client = socket::new(SocketFlags::empty()).unwrap();
    let address = SocketAddrUnix::new(fabric.directory().join(SOCKET)).unwrap();
    rustix::net::connect(&client, &address).unwrap();
    match [Request::Join(blank()), Request::ClaimBlock].map(|request| call(&client, request)) {
        [Reply::Joined { id, .. }, Reply::Block(block)] => (client, id, block * BLOCK),
        replies => panic!("{replies:?}"),
    }
}

#[test]
fn fuzz_every_call_is_answered_or_ends_its_connection() {
    let fabric = Fabric::managed("");
    let (bystander, peer, number) = join(&fabric);
    let (name, address) = (Name::of_address(Space::Port, [1; 16]), "127.0.0.1:1".parse().unwrap());
    fuzz(200, |mutator| {
        let (client, own, _) = join(&fabric);
        let Reply::Ticket(ticket) = call(&client, Request::InsertName(name)) else { panic!() };
        let other = *mutator.pick(&[peer, peer, own, EndpointId::proxy(1)]);
        let by_id = [Request::Meet, Request::Identify, Request::Promote, Request::TakeGate];
        let mut requests = vec![
            mutator.pick(&by_id)(other),
            mutator.pick(&[Request::IsHeld, Request::MapInbox, Request::Nudge, Request::IsAlive])(
                other,
            ),
            Request::Check(blank()),
            Request::Path(blank()),
            Request::InsertName(name),
            Request::WithdrawName(ticket),
            Request::CheckQuota(Quota::QueuePairs),
            Request::Spend([1, 1000]),
            Request::Inspect(number),
            Request::LookUp(Query::number(2, number)),
            Request::Board(
                None,
                *mutator.pick(&[
                    Call::Open { create: true },
                    Call::Rouse(1),
                    Call::Tap(1),
                    Call::Listen(1),
                ]),
            ),
            Request::ClaimSocket { local: address, remote: address, cookie: 1, port: 1 },
        ];
        requests = (0..16).map(|_| mutator.pick(&requests).clone()).collect();
        for request in requests {
            let outcome = match mutator.value(&request) {
                // The test's user is an operator, who may well stop everybody.
                Request::Command(..) => continue,
                request @ Request::Nudge(_) => socket::tell(client.as_fd(), &request),
                request => socket::call(client.as_fd(), &request).map(drop),
            };
            if let Err(error) = outcome {
                assert!(matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe));
                break;
            }
        }
        let is_answered = socket::call(bystander.as_fd(), &Request::Status).is_ok();
        assert_is_well(&fabric);
        assert!(is_answered);
    });
}

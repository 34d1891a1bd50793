//! A link's way from mailbox to lane to ring and back, within a budget.

use std::time::Duration;

use cordage_fabric::dial::{BindOptions, Event};
use cordage_fabric::*;

use crate::node::{Net, Node, until};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));
const RING: u64 = 512 << 10;

fn call(node: &Node, port: u16) -> QueuePair {
    node.domain.connect("", port, &QueuePairOptions::new(Service::Rc, &node.queue)).unwrap()
}

#[test]
fn a_short_exchange_takes_no_lane_and_a_long_one_stays_in_order() {
    let net = Net::new();
    let (server, client) = (net.node(), net.node());
    let bound = server.domain.bind(0, &BindOptions::default()).unwrap();
    (0..200).for_each(|id| bound.post_receive(id, &[server.memory.piece(0..4096)]).unwrap());
    let pair = call(&client, bound.port());
    let exchange = |numbers: std::ops::Range<u32>| {
        for number in numbers.clone() {
            let send = SendRequest::new(0, Operation::SendWithImmediate(number), &[]);
            pair.post_send(&SendRequest { flags: SendFlags::empty(), ..send }).unwrap();
        }
        for number in numbers {
            let event = bound.wait(PATIENCE).unwrap();
            assert!(matches!(event, Some(Event::Message(_, got)) if got.immediate == number));
        }
        net.snapshot().endpoints[0].links.len()
    };
    assert_eq!(exchange(0..1), 0);
    assert_eq!(exchange(1..100), 1);
    assert_eq!(net.snapshot().totals.drops, 0);
}

#[test]
fn a_busy_link_takes_the_only_ring_from_a_quiet_one_under_traffic() {
    let net = Net::new();
    let mut options = net.options();
    options.pool = RING + 1;
    let domain = Device::open(&options).unwrap().protection_domain().unwrap();
    let memory = domain.register(4096, Access::LOCAL_WRITE).unwrap();
    let bound = domain.bind(0, &BindOptions::default()).unwrap();
    (0..64).for_each(|id| bound.post_receive(id, &[memory.piece(0..4096)]).unwrap());
    let senders = [net.node(), net.node()];
    let pairs = senders.each_ref().map(|node| call(node, bound.port()));

    let mut sent = [0, 0];
    let mut send = |who: usize, count: u32, len: usize| {
        let numbers = sent[who]..sent[who] + count;
        sent[who] = numbers.end;
        for number in numbers.clone() {
            let (send, list) =
                (Operation::SendWithImmediate(number), senders[who].memory.piece(0..len));
            pairs[who].post_send(&SendRequest::new(0, send, &[list])).unwrap();
        }
        for number in numbers {
            let Some(Event::Message(_, got)) = bound.wait(PATIENCE).unwrap() else { panic!() };
            assert_eq!((got.immediate, got.len as usize), (number, len));
            assert_eq!(senders[who].next().status, Status::Success);
            bound.post_receive(got.id, &[memory.piece(0..4096)]).unwrap();
        }
    };
    let has_ring = |who: usize| {
        let endpoints = net.snapshot().endpoints;
        let (pool, links) = (endpoints[0].pool, &endpoints[0].links);
        assert!(pool.budget_bytes == RING && pool.ring_bytes <= RING, "{pool:?}");
        links.iter().any(|link| link.dedicated && link.from == endpoints[1 + who].id).then_some(())
    };
    for (busy, quiet) in [(0, 1), (1, 0), (0, 1)] {
        until("the busy link's promotion", || {
            send(busy, 32, 4096);
            send(quiet, 1, 0);
            // Often enough that the quiet link is never silent for a whole period.
            std::thread::sleep(Duration::from_millis(20));
            has_ring(busy)
        });
    }
    let snapshot = net.snapshot();
    assert!(snapshot.endpoints[0].pool.promotions >= 3);
    assert_eq!(snapshot.totals.drops, 0);
}

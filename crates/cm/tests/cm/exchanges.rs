//! Two managers and a script.

use std::time::Duration;

use cordage_cm::ip::Scope;
use cordage_cm::{
    Config, ConnectionId, Error, Event, ListenerId, Reason, ServiceStatus, Transport,
};

use crate::{LOCALHOST, Node, SERVICE, addressed, config, connect, offer, route};

const ZERO: Duration = Duration::ZERO;
const DISCONNECTED: Event = Event::Disconnected { timed_out: false };

/// The client is peer 0 and the server peer 1.
struct Pair {
    client: Node,
    server: Node,
    listener: ListenerId,
}

impl Pair {
    fn with(server: Config, scope: Scope, transport: Transport) -> Self {
        let mut server = Node::new(server);
        let listener = server.listen(SERVICE, scope, transport, 1);
        Self { client: Node::new(config(0)), server, listener }
    }

    fn new() -> Self {
        Self::with(config(1), Scope::Any, Transport::Rc)
    }

    fn deliver(&mut self) {
        loop {
            if let Some((_, bytes)) = self.client.poll_transmit() {
                self.server.receive(ZERO, 0, &bytes).unwrap();
            } else if let Some((_, bytes)) = self.server.poll_transmit() {
                self.client.receive(ZERO, 1, &bytes).unwrap();
            } else {
                return;
            }
        }
    }

    fn requested(&mut self, transport: Transport) -> (ConnectionId, ConnectionId) {
        let active = connect(&mut self.client, ZERO, 1, transport, 10);
        self.deliver();
        let (passive, _) = self.server.poll_event().unwrap();
        self.server.take(passive).unwrap();
        (active, passive)
    }

    fn established(&mut self) -> (ConnectionId, ConnectionId) {
        let (active, passive) = self.requested(Transport::Rc);
        self.server.accept(ZERO, passive, &offer(20, &[])).unwrap();
        self.deliver();
        assert!(matches!(events(&mut self.client)[..], [Event::Replied(_)]));
        self.client.confirm(active).unwrap();
        self.deliver();
        assert_eq!(events(&mut self.server), [Event::Established]);
        (active, passive)
    }
}

fn events(node: &mut Node) -> Vec<Event> {
    std::iter::from_fn(|| node.poll_event()).map(|(_, event)| event).collect()
}

fn rejection(node: &mut Node) -> (Reason, Vec<u8>) {
    match &events(node)[..] {
        [Event::Rejected { reason, private_data }] => (*reason, private_data.clone()),
        other => panic!("{other:?}"),
    }
}

fn wake(node: &mut Node) -> Duration {
    let now = node.deadline().unwrap();
    node.tick(now, |_| false);
    now
}

#[test]
fn both_sides_agree_on_the_terms() {
    let mut pair = Pair::new();
    let mut asked = addressed(10, LOCALHOST, b"question");
    (asked.responder_resources, asked.initiator_depth, asked.retry_count, asked.rnr_retry_count) =
        (1, 2, 9, 3);
    let active = pair.client.connect(ZERO, 1, SERVICE, Transport::Rc, route(), &asked).unwrap();
    pair.deliver();
    let Some((passive, Event::Requested { offer: heard, .. })) = pair.server.poll_event() else {
        panic!()
    };
    assert_eq!((&heard.private_data[36..45], heard.private_data.len()), (&b"question\0"[..], 92));
    pair.server.take(passive).unwrap();
    let mut answer = offer(20, &[7; 196]);
    (answer.responder_resources, answer.rnr_retry_count, answer.vendor, answer.vendor_options) =
        (2, 5, 0xabcdef, 9);
    pair.server.accept(ZERO, passive, &answer).unwrap();
    pair.deliver();
    assert_eq!(events(&mut pair.client), [Event::Replied(answer)]);

    let (ours, theirs) =
        (pair.client.negotiated(active).unwrap(), pair.server.negotiated(passive).unwrap());
    assert_eq!((ours.send_psn, ours.receive_psn), (theirs.receive_psn, theirs.send_psn));
    assert_eq!(
        (ours.remote_qpn, ours.initiator_depth, ours.retry_count, ours.rnr_retry_count),
        (Some(20), 2, 7, 5)
    );
    assert_eq!((theirs.remote_qpn, theirs.retry_count, theirs.rnr_retry_count), (Some(10), 7, 3));
}

#[test]
fn too_much_private_data_changes_nothing() {
    let mut pair = Pair::new();
    let refused =
        pair.client.connect(ZERO, 1, SERVICE, Transport::Rc, route(), &offer(1, &[0; 93]));
    assert_eq!((refused, pair.client.connections()), (Err(Error::PrivateData(92)), 0));
    let (_, passive) = pair.requested(Transport::Rc);
    assert_eq!(
        pair.server.accept(ZERO, passive, &offer(1, &[0; 197])),
        Err(Error::PrivateData(196))
    );
    assert_eq!(
        pair.server.reject(ZERO, passive, Reason::CONSUMER, &[0; 149]),
        Err(Error::PrivateData(148))
    );
    assert_eq!(pair.server.accept(ZERO, passive, &offer(1, &[])), Ok(()));
}

#[test]
fn a_lost_rejection_is_repeated_with_its_private_data() {
    let mut pair = Pair::new();
    let (_, passive) = pair.requested(Transport::Rc);
    pair.server.reject(ZERO, passive, Reason::CONSUMER, &[5; 148]).unwrap();
    pair.server.release(ZERO, passive);
    pair.server.poll_transmit().unwrap();
    wake(&mut pair.client);
    pair.deliver();
    assert_eq!(rejection(&mut pair.client), (Reason::CONSUMER, vec![5; 148]));
    assert_eq!(events(&mut pair.server), []);
}

#[test]
fn requests_that_cannot_be_served_say_why() {
    let mut full = config(1);
    full.max_connections = 0;
    let only = |address: &str| Scope::Only(address.parse().unwrap());
    for (config, scope, transport, reason) in [
        (config(1), only("127.0.0.2"), Transport::Rc, Reason::INVALID_SERVICE),
        (config(1), only("::"), Transport::Rc, Reason::INVALID_SERVICE),
        (config(1), only("0.0.0.0"), Transport::Uc, Reason::INVALID_TRANSPORT),
        (full, Scope::Any, Transport::Rc, Reason::NO_RESOURCES),
    ] {
        let mut pair = Pair::with(config, scope, transport);
        connect(&mut pair.client, ZERO, 1, Transport::Rc, 10);
        pair.deliver();
        assert_eq!(rejection(&mut pair.client).0, reason);
    }
}

#[test]
fn a_full_backlog_delays_and_closing_it_rejects() {
    let mut pair = Pair::new();
    connect(&mut pair.client, ZERO, 1, Transport::Rc, 10);
    let second = connect(&mut pair.client, ZERO, 1, Transport::Rc, 11);
    pair.deliver();
    let (first, _) = pair.server.poll_event().unwrap();
    assert_eq!((pair.server.poll_event(), pair.client.poll_event()), (None, None));
    pair.server.take(first).unwrap();
    wake(&mut pair.client);
    pair.deliver();
    assert!(
        matches!(&events(&mut pair.server)[..], [Event::Requested { offer, .. }] if offer.qpn == 11)
    );
    pair.server.unlisten(ZERO, pair.listener);
    pair.deliver();
    assert!(
        matches!(pair.client.poll_event(), Some((id, Event::Rejected { reason: Reason::CONSUMER, .. })) if id == second)
    );
}

#[test]
fn silence_ends_after_the_retries_but_a_stalled_peer_costs_none() {
    let mut node = Node::new(config(0));
    connect(&mut node, ZERO, 1, Transport::Rc, 10);
    for _ in 0..100 {
        node.tick(node.deadline().unwrap(), |_| true);
    }
    for _ in 0..15 {
        wake(&mut node);
    }
    assert_eq!(
        (std::iter::from_fn(|| node.poll_transmit()).count(), node.poll_event()),
        (16, None)
    );
    wake(&mut node);
    assert_eq!((events(&mut node), node.deadline()), (vec![Event::Unreachable], None));
}

#[test]
fn a_request_can_be_redirected_until_it_is_answered() {
    let mut pair = Pair::new();
    let active = connect(&mut pair.client, ZERO, 9, Transport::Rc, 10);
    assert_eq!(pair.client.poll_transmit().unwrap().0, 9);
    pair.client.redirect(active, 1, Default::default()).unwrap();
    pair.server.unlisten(ZERO, pair.listener);
    pair.deliver();
    assert_eq!(rejection(&mut pair.client).0, Reason::INVALID_SERVICE);
    assert_eq!(pair.client.redirect(active, 2, Default::default()), Err(Error::State));
}

#[test]
fn a_slow_application_buys_time_with_a_receipt() {
    let mut pair = Pair::new();
    pair.requested(Transport::Rc);
    wake(&mut pair.client);
    pair.deliver();
    assert!(pair.client.deadline().unwrap() > Duration::from_secs(60));
    assert_eq!(events(&mut pair.server), []);
}

#[test]
fn early_data_stands_in_for_the_confirmation() {
    let mut pair = Pair::new();
    let (_, passive) = pair.requested(Transport::Rc);
    assert_eq!(pair.server.notify(passive), Err(Error::State));
    pair.server.accept(ZERO, passive, &offer(20, &[])).unwrap();
    assert_eq!(
        (pair.server.notify(passive), pair.server.notify(passive)),
        (Ok(()), Err(Error::Established))
    );
    assert_eq!(
        (events(&mut pair.server), pair.server.deadline()),
        (vec![Event::Established], None)
    );
}

#[test]
fn simultaneous_disconnects_are_reported_once_each() {
    let mut pair = Pair::new();
    let (active, passive) = pair.established();
    pair.client.disconnect(ZERO, active).unwrap();
    pair.server.disconnect(ZERO, passive).unwrap();
    pair.deliver();
    for node in [&mut pair.client, &mut pair.server] {
        assert!(wake(node) < Duration::from_secs(1));
        assert_eq!(events(node), [DISCONNECTED, Event::TimewaitOver]);
    }
}

#[test]
fn only_the_peer_can_end_a_connection_and_its_death_does() {
    let mut pair = Pair::new();
    let (active, _) = pair.established();
    pair.client.disconnect(ZERO, active).unwrap();
    pair.server.receive(ZERO, 2, &pair.client.poll_transmit().unwrap().1).unwrap();
    pair.server.peer_died(ZERO, &2);
    assert_eq!(events(&mut pair.server), []);
    pair.server.peer_died(ZERO, &0);
    assert_eq!(events(&mut pair.server), [DISCONNECTED]);
}

#[test]
fn reconnecting_at_once_is_never_refused_and_memory_is_bounded() {
    let mut pair = Pair::new();
    for _ in 0..2000 {
        let (active, passive) = pair.established();
        pair.client.release(ZERO, active);
        pair.server.release(ZERO, passive);
        pair.deliver();
    }
    assert_eq!((pair.client.connections(), pair.server.connections()), (512, 512));
}

#[test]
fn datagram_services_are_resolved_refused_or_missing() {
    let mut pair = Pair::with(config(1), Scope::Any, Transport::Ud);
    let (_, passive) = pair.requested(Transport::Ud);
    let mut answer = offer(20, &[3; 136]);
    answer.qkey = 0x0123_4567;
    pair.server.accept(ZERO, passive, &answer).unwrap();
    pair.deliver();
    assert_eq!(
        events(&mut pair.client),
        [Event::Resolved { status: ServiceStatus::VALID, offer: answer }]
    );

    let (_, passive) = pair.requested(Transport::Ud);
    pair.server.release(ZERO, passive);
    pair.server.unlisten(ZERO, pair.listener);
    pair.deliver();
    connect(&mut pair.client, ZERO, 1, Transport::Ud, 0);
    pair.deliver();
    let expected = [ServiceStatus::REJECTED, ServiceStatus::UNSUPPORTED];
    assert_eq!(
        events(&mut pair.client),
        expected.map(|status| Event::Resolved { status, offer: offer(0, &[0; 136]) })
    );
}

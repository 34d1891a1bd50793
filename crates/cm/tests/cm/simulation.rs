//! Applications that act at random, over links that lose, repeat and reorder. A failure names its seed.

use std::collections::BTreeMap;
use std::time::Duration;

use cordage_cm::ip::Scope;
use cordage_cm::{ConnectionId, Event, Reason, Transport};
use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;
use rand::{Rng, SeedableRng};

use crate::{Node, SERVICE, config, connect, offer};

const NODES: usize = 3;

/// What an application believes about a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Connecting,
    Asked,
    Accepted,
    Replied,
    Up,
    Leaving,
    Over,
}

struct World {
    seed: u64,
    random: SmallRng,
    now: Duration,
    loss: f64,
    nodes: Vec<Node>,
    /// By arrival time and a serial number: sender, receiver and bytes.
    in_flight: BTreeMap<(Duration, u32), (usize, usize, [u8; 256])>,
    /// Each side's phase, and the requester's queue pair. The listener's is one higher.
    held: BTreeMap<(usize, ConnectionId), (Phase, u32)>,
    serial: u32,
    established: usize,
}

impl World {
    fn new(seed: u64, loss: f64) -> Self {
        let node = |index| {
            let mut config = config(seed * 8 + index as u64);
            config.first_repeat = Duration::from_millis(20);
            config.max_lingering = 16;
            let mut node = Node::new(config);
            node.listen(SERVICE, Scope::Any, Transport::Rc, 2);
            node
        };
        Self {
            seed,
            random: SmallRng::seed_from_u64(seed),
            now: Duration::ZERO,
            loss,
            nodes: (0..NODES).map(node).collect(),
            in_flight: BTreeMap::new(),
            held: BTreeMap::new(),
            serial: 0,
            established: 0,
        }
    }

    fn connect(&mut self) {
        let (from, to) = (self.random.random_range(0..NODES), self.random.random_range(0..NODES));
        self.serial += 2;
        let id = connect(&mut self.nodes[from], self.now, to, Transport::Rc, self.serial);
        self.held.insert((from, id), (Phase::Connecting, self.serial));
    }

    /// Makes the call that takes a connection towards being established, if there is one.
    fn advance(&mut self, key @ (index, id): (usize, ConnectionId)) {
        let (phase, qpn) = self.held.get_mut(&key).unwrap();
        let (result, next) = match phase {
            Phase::Asked => {
                (self.nodes[index].accept(self.now, id, &offer(*qpn + 1, &[])), Phase::Accepted)
            }
            Phase::Replied => (self.nodes[index].confirm(id), Phase::Up),
            _ => return,
        };
        assert_eq!(result, Ok(()), "seed {}", self.seed);
        *phase = next;
    }

    fn act(&mut self) {
        let chosen = self.held.keys().copied().choose(&mut self.random);
        let Some(key @ (index, id)) = chosen.filter(|_| self.random.random_bool(0.9)) else {
            return self.connect();
        };
        let (node, phase) = (&mut self.nodes[index], &mut self.held.get_mut(&key).unwrap().0);
        match (*phase, self.random.random_range(0..12)) {
            (Phase::Over, 0..6) | (_, 0) => {
                node.release(self.now, id);
                self.held.remove(&key);
            }
            (Phase::Asked | Phase::Replied, 1) => {
                node.reject(self.now, id, Reason::CONSUMER, b"no").unwrap();
                *phase = Phase::Over;
            }
            (Phase::Up, 1..5) => {
                node.disconnect(self.now, id).unwrap();
                *phase = Phase::Leaving;
            }
            _ => self.advance(key),
        }
    }

    /// Puts datagrams on the links, and checks that each event may follow what came before it.
    fn collect(&mut self) {
        for (index, node) in self.nodes.iter_mut().enumerate() {
            while let Some((to, bytes)) = node.poll_transmit() {
                for _ in 0..1 + usize::from(self.random.random_bool(self.loss)) {
                    if !self.random.random_bool(self.loss) {
                        self.serial += 2;
                        let arrival =
                            self.now + Duration::from_micros(self.random.random_range(1..30_000));
                        self.in_flight.insert((arrival, self.serial), (index, to, bytes));
                    }
                }
            }
            while let Some((id, event)) = node.poll_event() {
                let before = self.held.get(&(index, id)).copied();
                let after = match (before, &event) {
                    (None, Event::Requested { offer, .. }) => {
                        node.take(id).unwrap();
                        (Phase::Asked, offer.qpn)
                    }
                    (Some((Phase::Connecting, qpn)), Event::Replied(offer))
                        if offer.qpn == qpn + 1 =>
                    {
                        (Phase::Replied, qpn)
                    }
                    (Some((Phase::Accepted, qpn)), Event::Established) => {
                        self.established += 1;
                        (Phase::Up, qpn)
                    }
                    (Some((Phase::Connecting | Phase::Accepted, qpn)), Event::Unreachable)
                    | (Some((Phase::Up | Phase::Leaving, qpn)), Event::Disconnected { .. })
                    | (Some((Phase::Over, qpn)), Event::TimewaitOver) => (Phase::Over, qpn),
                    (Some((phase, qpn)), Event::Rejected { .. }) if phase != Phase::Over => {
                        (Phase::Over, qpn)
                    }
                    _ => panic!("seed {}: {event:?} after {before:?}", self.seed),
                };
                self.held.insert((index, id), after);
            }
        }
    }

    /// Jumps to the next arrival or deadline, if there is one by `limit`.
    fn step(&mut self, limit: Duration) -> bool {
        self.collect();
        let arrival = self.in_flight.keys().next().map(|key| key.0);
        let next = self.nodes.iter().filter_map(Node::deadline).chain(arrival).min();
        let Some(next) = next.filter(|&next| next <= limit) else { return false };
        self.now = next;
        if arrival == Some(next) {
            let (_, (from, to, bytes)) = self.in_flight.pop_first().unwrap();
            self.nodes[to].receive(next, from, &bytes).unwrap();
        }
        self.nodes.iter_mut().for_each(|node| node.tick(next, |_| false));
        self.collect();
        true
    }

    /// Runs until nothing is left to happen, accepting and confirming whatever asks for it.
    fn settle(&mut self) {
        loop {
            self.collect();
            self.held
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|key| self.advance(key));
            if !self.step(Duration::MAX) {
                return;
            }
        }
    }
}

#[test]
fn every_connection_is_made_exactly_once_despite_loss() {
    for seed in 0..100 {
        let mut world = World::new(seed, 0.25);
        (0..20).for_each(|_| world.connect());
        world.settle();
        assert_eq!((world.established, world.held.len()), (20, 40), "seed {seed}");
        assert!(world.held.values().all(|&(phase, _)| phase == Phase::Up), "seed {seed}");
    }
}

#[test]
fn random_applications_see_orderly_events_and_leave_nothing() {
    let mut established = 0;
    for seed in 0..150 {
        let mut world = World::new(seed, (seed % 5) as f64 * 0.15);
        for _ in 0..400 {
            world.act();
            let until = world.now + Duration::from_millis(world.random.random_range(0..20));
            while world.step(until) {}
            world.now = until;
            assert!(
                world.nodes.iter().map(Node::connections).sum::<usize>()
                    <= world.held.len() + NODES * 16
            );
        }
        world.loss = 0.0;
        world.settle();
        for ((index, id), (phase, _)) in std::mem::take(&mut world.held) {
            assert!(matches!(phase, Phase::Up | Phase::Over), "seed {seed}: stuck in {phase:?}");
            world.nodes[index].release(world.now, id);
        }
        world.settle();
        assert!(world.nodes.iter().all(|node| node.connections() == 0), "seed {seed}");
        established += world.established;
    }
    assert!(established > 1000, "{established}");
}

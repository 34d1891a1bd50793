//! Random requests in both directions, over links that lose, repeat and reorder frames.

use std::time::Duration;

use cordage_transport::frame::{BASE_PAYLOAD, MASK_24};
use cordage_transport::{Counter, Mtu, Service, State};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

use crate::for_seeds;
use crate::model::{Flow, Image, MEMORY, REQUESTS};
use crate::pair::{End, MINUTE, Pair, Setup};
use crate::wire::on_wire;

/// How often each thing goes wrong.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss: f64,
    pub repeat: f64,
    pub reorder: f64,
    /// That time passes while frames are on their way.
    pub delay: f64,
}

impl Faults {
    pub fn random(random: &mut SmallRng) -> Self {
        let [loss, repeat, reorder, delay] =
            [(); 4].map(|()| *[0.0, 0.01, 0.1, 0.3].choose(random).unwrap());
        Self { loss, repeat, reorder, delay }
    }

    /// Moves one frame, or fails to.
    pub fn carry(&self, random: &mut SmallRng, from: &End, to: &End) {
        let mut link = from.host.link.borrow_mut();
        let overtakes = link.len() > 1 && random.random_bool(self.reorder);
        let index = if overtakes { random.random_range(1..link.len()) } else { 0 };
        let Some(frame) = link.remove(index) else { return };
        if random.random_bool(self.repeat) {
            let place = random.random_range(0..=link.len());
            link.insert(place, frame.clone());
        }
        if !random.random_bool(self.loss) {
            to.accept(&frame);
            if frame.serial % 2 == 0 {
                to.accept_run(&mut link);
            }
        }
    }
}

pub fn random_setup(random: &mut SmallRng, service: Service) -> Setup {
    let mut setup = Setup::of(service).with(|attributes| {
        attributes.mtu = Mtu::from_code(random.random_range(1..=5)).unwrap();
        attributes.timeout = random.random_range(1..18);
        attributes.rnr_timer = random.random_range(0..32);
        attributes.max_reads = *[1, 2, 16, 128].choose(random).unwrap();
        attributes.max_peer_reads = attributes.max_reads;
    });
    setup.psns = [(); 2].map(|()| match random.random_range(0..3) {
        0 => random.random(),
        1 => MASK_24 / 2 - random.random_range(0..100),
        _ => MASK_24 - random.random_range(0..100),
    });
    setup.capacity.sends = *[1, 3, 16, 64].choose(random).unwrap();
    (setup.shared_receives, setup.signal_all) = (random.random(), random.random_ratio(1, 8));
    setup
}

pub fn change_link(random: &mut SmallRng, end: &End) {
    end.host.room.set(*[1, 2, 8, 1000].choose(random).unwrap());
    end.host.frame_size.set(*[BASE_PAYLOAD as u32, 5000, 9000, 1 << 16].choose(random).unwrap());
}

struct Simulation {
    pair: Pair,
    flows: [Flow; 2],
    images: [Image; 2],
    /// How likely each end is to post a receive when it could.
    eagerness: [f64; 2],
}

impl Simulation {
    fn new(random: &mut SmallRng, service: Service) -> Self {
        let pair = Setup { memory: MEMORY, ..random_setup(random, service) }.connect();
        Self::of(random, service, pair)
    }

    fn on_wire(random: &mut SmallRng) -> Self {
        let setup = Setup { memory: MEMORY, ..random_setup(random, Service::Rc) };
        let pair = on_wire(&setup, *[0, 20_000, 1 << 20].choose(random).unwrap());
        let simulation = Self::of(random, Service::Rc, pair);
        for end in simulation.pair.ends() {
            end.host.sees_published_acks.set(false);
            end.host.takes_shortcuts.set(false);
        }
        simulation
    }

    fn of(random: &mut SmallRng, service: Service, pair: Pair) -> Self {
        let [mut a, mut b] = pair.ends().map(Image::of);
        let forth = Flow::plan(random, &mut a, &mut b, &pair.b);
        let back = match service {
            Service::Rc if random.random_ratio(3, 4) => Flow::plan(random, &mut b, &mut a, &pair.a),
            _ => Flow::default(),
        };
        for end in pair.ends() {
            change_link(random, end);
            end.host.sees_published_acks.set(random.random());
            end.host.takes_shortcuts.set(random.random_ratio(1, 4));
        }
        let eagerness = [(); 2].map(|()| *[0.1, 1.0].choose(random).unwrap());
        Self { pair, flows: [forth, back], images: [a, b], eagerness }
    }

    fn step(&mut self, random: &mut SmallRng, faults: Faults) {
        let side = random.random_range(0..2);
        let (from, to) = (self.pair.ends()[side], self.pair.ends()[1 - side]);
        let flow = &mut self.flows[side];
        match random.random_range(0..20) {
            0..2 => (0..random.random_range(1..8)).for_each(|_| flow.post(from)),
            2..4 if random.random_bool(self.eagerness[side]) => flow.post_receive(to),
            4..6 => flow.poll(from, to),
            6 => from.acknowledge(),
            7..10 => from.resume(random.random()),
            10 => match random.random_range(0..8) {
                0 => change_link(random, from),
                1 => from.qp.chase(&from.host, |_| ()),
                2 => from.tick(),
                3 if from.state() == State::Rts => from.enter(State::Sqd),
                _ => from.enter(State::Rts),
            },
            11 => {
                // A host sends what it owes before its peer's timer can run out.
                for end in self.pair.ends() {
                    end.acknowledge();
                    end.resume(false);
                }
                if from.in_flight() + to.in_flight() == 0 || random.random_bool(faults.delay) {
                    self.pair.jump(Duration::MAX);
                }
            }
            _ => faults.carry(random, from, to),
        }
    }

    /// Runs until every request has completed. The faults stop after a while.
    fn run(&mut self, random: &mut SmallRng, faults: Faults) {
        let stormy = random.random_range(500..8000);
        // Each end's count of requests, and its count of retries when that last changed.
        let mut marks = [(0, 0); 2];
        for step in 0..stormy + 100_000 {
            if self.flows.iter().all(Flow::is_over) {
                return self.check_end();
            }
            // They also pause for an end that has used half its retries, which is right to give up.
            let mut calm = step >= stormy;
            for (end, mark) in self.pair.ends().into_iter().zip(&mut marks) {
                let now = (end.count(Counter::Requests), end.count(Counter::Retries));
                if now.0 != mark.0 {
                    *mark = now;
                }
                calm |= now.1 - mark.1 >= 4;
            }
            self.step(random, if calm { Faults::default() } else { faults });
        }
        panic!("the requests never complete");
    }

    fn check_end(&self) {
        self.pair.run(MINUTE);
        for (end, image) in self.pair.ends().into_iter().zip(&self.images) {
            assert_eq!((end.sent(), end.received(), end.events()), (vec![], vec![], vec![]));
            assert!(end.arena().bytes == image.bytes, "the memory differs from the model's");
            assert_eq!(end.host.next_tick.get(), None, "an idle queue pair still ticks");
            // On a wire, each piece of a READ is served by itself.
            assert!(end.count(Counter::Served) <= REQUESTS || end.host.wire.get().is_some());
        }
        let (a, b) = (self.pair.a.qp.query(), self.pair.b.qp.query());
        assert_eq!((a.send_psn, b.send_psn), (b.receive_psn, a.receive_psn));
    }
}

#[test]
fn a_reliable_connection_hides_every_fault() {
    for_seeds(600, |random| {
        let faults = Faults::random(random);
        Simulation::new(random, Service::Rc).run(random, faults);
    });
}

#[test]
fn an_extended_connection_does_too() {
    for_seeds(100, |random| {
        let faults = Faults::random(random);
        Simulation::new(random, Service::XrcSend).run(random, faults);
    });
}

#[test]
fn sound_links_cause_no_retry() {
    for_seeds(200, |random| {
        let mut simulation = Simulation::new(random, Service::Rc);
        simulation.run(random, Faults::default());
        assert_eq!(simulation.pair.ends().map(|end| end.count(Counter::Retries)), [0, 0]);
    });
}

#[test]
fn a_wire_hides_the_loss_repetition_and_reordering_of_packets() {
    for_seeds(150, |random| {
        let steady = Faults { loss: 0.05, repeat: 0.05, reorder: 0.05, delay: 0.0 };
        let faults = if random.random() { steady } else { Faults::random(random) };
        Simulation::on_wire(random).run(random, faults);
    });
}

//! A governor with a pretend clock, and senders to drive it.

use cordage_policy::governor::{TenantAccount, Traffic};
use cordage_policy::{Config, ConfigError, Frame, Governor, Identity, Name, Seat, Tables, Verdict};
use cordage_transport::Service;
use cordage_transport::frame::{Flags, Header, Op, VERSION};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub const MS: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MS;
pub const DAY: u64 = 86_400 * SECOND;

pub fn parse(text: &str) -> Result<Config, ConfigError> {
    Config::parse(text, |name| match name {
        Name::User("nobody") => Some(65534),
        Name::User("cordage") => Some(900),
        Name::User("storage") => Some(901),
        Name::Group("research") => Some(50),
        _ => None,
    })
}

pub fn user(uid: u32) -> Identity {
    Identity::User { uid, groups: vec![uid] }
}

/// A whole message from the first queue pair of an endpoint.
pub fn header(from: Seat, op: Op, total: u32) -> Header {
    Header {
        version: VERSION,
        kind: (Service::Rc as u8) << 4 | op as u8,
        flags: Flags::FIRST | Flags::LAST,
        source_lid: 1,
        source_qp: from.id << 10,
        total,
        ..Header::default()
    }
}

pub struct World {
    pub governor: Governor<Box<Tables>>,
    pub now: u64,
    last_id: u32,
}

impl World {
    pub fn new(config: &str) -> Self {
        // Shortly before the buckets' time wraps, so that simulations run across that.
        let now = (1 << 52) - 300 * MS;
        let mut world = Self { governor: Governor::new(Tables::boxed()), now, last_id: 0 };
        world.governor.apply(now, parse(config).unwrap()).unwrap();
        world.governor.renew(now, now + DAY);
        world
    }

    pub fn reload(&mut self, config: &str) -> cordage_policy::governor::Applied {
        self.governor.apply(self.now, parse(config).unwrap()).unwrap()
    }

    pub fn try_join(&mut self, identity: &Identity) -> Result<Seat, cordage_policy::Refusal> {
        self.last_id += 1;
        let seat = self.governor.admit(self.now, identity, self.last_id, 1)?;
        self.governor.grant_block(seat, seat.id).unwrap();
        Ok(seat)
    }

    pub fn join(&mut self, uid: u32) -> Seat {
        self.try_join(&user(uid)).unwrap()
    }

    pub fn offer(&self, from: Seat, to: Seat, header: &Header, payload: u32) -> Verdict {
        self.governor.tables().admit(self.now, &from.to(to), &Frame::Transport { header, payload })
    }

    pub fn send(&self, from: Seat, to: Seat, op: Op, payload: u32) -> Verdict {
        self.offer(from, to, &header(from, op, payload), payload)
    }

    /// How many of these frames pass in this instant, up to a million.
    pub fn flood(&self, from: Seat, to: Seat, header: &Header, payload: u32) -> usize {
        (0..1_000_000)
            .take_while(|_| self.offer(from, to, header, payload) == Verdict::Pass)
            .count()
    }

    pub fn account(&self, name: &str) -> TenantAccount {
        self.governor.accounts().into_iter().find(|account| account.name == name).unwrap()
    }

    pub fn traffic(&self, name: &str) -> Traffic {
        self.account(name).traffic
    }

    /// Runs senders and the daemon's rebalancing, and returns each sender's bits a second.
    pub fn run(&mut self, senders: &mut [Sender], duration: u64) -> Vec<f64> {
        let mut random = SmallRng::seed_from_u64(duration);
        let (end, mut bytes) = (self.now + duration, vec![0_u64; senders.len()]);
        let mut rebalance = Some(self.now);
        senders.iter_mut().for_each(|it| (it.wake, it.offered) = (self.now, self.now));
        loop {
            let next = senders.iter().enumerate().map(|(index, it)| (it.wake, index)).min();
            let (wake, index) = next.unwrap_or((end, 0));
            if let Some(time) = rebalance.filter(|time| *time <= wake.min(end)) {
                self.now = time;
                rebalance = self.governor.rebalance(time);
                continue;
            }
            self.now = wake.min(end);
            if wake >= end {
                return bytes.iter().map(|bytes| *bytes as f64 * 8e9 / duration as f64).collect();
            }
            let sender = &mut senders[index];
            match self.send(sender.seat, sender.seat, Op::Write, sender.size) {
                Verdict::Pass => {
                    bytes[index] += u64::from(sender.size);
                    sender.offered += sender.gap
                        * sender.clump
                        * u64::from(
                            (bytes[index] / u64::from(sender.size)).is_multiple_of(sender.clump),
                        );
                    sender.wake = sender.offered.max(self.now);
                }
                Verdict::Wait(until) => {
                    assert!(until > self.now);
                    sender.waits += 1;
                    sender.wake = until + random.random_range(0..=sender.lateness);
                }
                Verdict::Drop(reason) => panic!("dropped: {reason:?}"),
            }
        }
    }
}

pub struct Sender {
    seat: Seat,
    size: u32,
    /// The mean time between frames, and how many come together.
    gap: u64,
    pub clump: u64,
    /// The most that it oversleeps.
    pub lateness: u64,
    pub waits: u64,
    offered: u64,
    wake: u64,
}

impl Sender {
    pub fn greedy(seat: Seat, size: u32) -> Self {
        Self { seat, size, gap: 0, clump: 1, lateness: 2 * MS, waits: 0, offered: 0, wake: 0 }
    }

    pub fn paced(seat: Seat, size: u32, bits_per_second: f64) -> Self {
        Self { gap: (f64::from(size) * 8e9 / bits_per_second) as u64, ..Self::greedy(seat, size) }
    }
}

#[track_caller]
pub fn assert_near(got: f64, wanted: f64, percent: f64) {
    assert!(
        (got / wanted - 1.0).abs() * 100.0 <= percent,
        "{got} is not {wanted} within {percent}%"
    );
}

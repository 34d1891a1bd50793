//! Which faults come when. It depends on the seed alone.

use std::fmt;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::cast::{HOSTS, MORTAL, RANKS, STEADY};

/// One episode in this many has a partition that outlasts the minute after which a host is given up.
const LONG_PARTITIONS: usize = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill(&'static str),
    KillRank(usize),
    Stop(&'static str),
    KillDaemon(usize),
    StopDaemon(usize),
    Network(usize, Damage),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// Nothing gets in or out.
    Cut,
    /// Nothing gets in.
    Deaf,
    /// Each connection between daemons is reset.
    Reset,
    /// One arriving packet in twenty is lost.
    Loss,
}

/// What may explain that a program has ended, or that a connection has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Death(&'static str),
    Daemon(usize),
    Network(usize),
}

impl Fault {
    pub fn cause(self) -> Option<Cause> {
        match self {
            Self::Kill(name) => Some(Cause::Death(name)),
            Self::KillRank(_) => Some(Cause::Death("mpi")),
            Self::Stop(_) => None,
            Self::KillDaemon(host) | Self::StopDaemon(host) => Some(Cause::Daemon(host)),
            Self::Network(host, _) => Some(Cause::Network(host)),
        }
    }

    /// Its heading in the summary.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Kill(_) | Self::KillRank(_) => "processes killed",
            Self::KillDaemon(_) => "daemons killed",
            Self::Stop(_) | Self::StopDaemon(_) => "processes or daemons stopped",
            Self::Network(..) => "links damaged",
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Kill(name) => write!(f, "kill {name}"),
            Self::KillRank(rank) => write!(f, "kill process {rank} of mpi"),
            Self::Stop(name) => write!(f, "stop {name}"),
            Self::KillDaemon(host) => write!(f, "kill the daemon of h{}", host + 1),
            Self::StopDaemon(host) => write!(f, "stop the daemon of h{}", host + 1),
            Self::Network(host, damage) => {
                write!(f, "damage the link of h{}: {damage:?}", host + 1)
            }
        }
    }
}

/// A fault's start or its end, at a time since the episode's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub time: Duration,
    pub fault: Fault,
    pub begins: bool,
}

pub struct Schedule {
    random: SmallRng,
    /// Kinds of fault are dealt like cards, so that a short run has them all.
    deck: Vec<u8>,
    episodes: usize,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        Self { random: SmallRng::seed_from_u64(seed), deck: Vec::new(), episodes: 0 }
    }

    /// The next episode's steps, in order.
    pub fn episode(&mut self) -> Vec<Step> {
        self.episodes += 1;
        let mut steps: Vec<Step> = Vec::new();
        let mut add = |fault: Fault, start: u64, len: u64| {
            let clashes = |step: &Step| step.fault.cause() == fault.cause();
            if !steps.iter().any(clashes) {
                let step = |ms, begins| Step { time: Duration::from_millis(ms), fault, begins };
                steps.extend([step(start, true), step(start + len, false)]);
            }
        };
        if self.episodes.is_multiple_of(LONG_PARTITIONS) {
            add(Fault::Network(self.random.random_range(0..HOSTS), Damage::Cut), 0, 70_000);
        }
        for _ in 0..self.random.random_range(1..=3) {
            // Some outlast the timeouts of trunks and stores, and a few the retries of queue pairs.
            let longest = *[100, 500, 500, 1500, 1500, 1500, 5000, 12_000]
                .choose(&mut self.random)
                .expect("there are some");
            let (start, len) =
                (self.random.random_range(0..1000), self.random.random_range(0..longest));
            add(self.fault(), start, len);
        }
        steps.sort_by_key(|step| step.time);
        steps
    }

    fn fault(&mut self) -> Fault {
        let random = &mut self.random;
        if self.deck.is_empty() {
            self.deck.extend(0..10);
            self.deck.shuffle(random);
        }
        let host = random.random_range(0..HOSTS);
        let mortal = *MORTAL.choose(random).expect("there are some");
        let steady = *STEADY.choose(random).expect("there are some");
        match self.deck.pop().expect("it has been filled") {
            0 if random.random_ratio(1, 2) => Fault::KillRank(random.random_range(0..RANKS)),
            0..=3 => Fault::Kill(mortal),
            4 | 5 => Fault::KillDaemon(random.random_range(1..HOSTS)),
            6 => Fault::Network(host, Damage::Cut),
            7 => Fault::Network(host, Damage::Reset),
            8 => Fault::Network(host, [Damage::Deaf, Damage::Loss][random.random_range(0..2)]),
            _ => [Fault::StopDaemon(host), Fault::Stop(mortal), Fault::Stop(steady)]
                [random.random_range(0..3)],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_repeats_and_spares_what_is_measured() {
        let steps = |seed| {
            let mut schedule = Schedule::new(seed);
            (0..1000).flat_map(|_| schedule.episode()).collect::<Vec<_>>()
        };
        assert_eq!(steps(1), steps(1));
        assert_ne!(steps(1), steps(2));
        let mut active = Vec::new();
        for Step { fault, begins, .. } in steps(1) {
            assert!(fault != Fault::KillDaemon(0) && !STEADY.map(Fault::Kill).contains(&fault));
            assert_eq!(begins, !active.contains(&fault));
            if begins { active.push(fault) } else { active.retain(|other| *other != fault) }
        }
        assert!(active.is_empty());
    }
}

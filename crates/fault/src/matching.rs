//! Which occasions a rule matches, and which of those it picks.

use std::time::Duration;

use crate::rule::{Action, Device, Direction, Op, Rule};

/// The kernel keeps this much of a process's name.
const NAME_LEN: usize = 15;

/// A port, and the host that it belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// What the host is called, in lower case.
    pub names: Vec<String>,
    /// The port's LID, or zero if it has none.
    pub lid: u16,
}

impl Host {
    fn is_in(&self, list: &[String]) -> bool {
        list.iter()
            .any(|item| self.names.contains(item) || self.lid != 0 && item.parse() == Ok(self.lid))
    }
}

/// One device of one process.
#[derive(Clone, Debug, Default)]
pub struct Site {
    /// The process's name.
    pub process: String,
    /// The process's id.
    pub pid: u32,
    /// The device's port.
    pub host: Host,
    /// The device's index among its host's.
    pub device: u8,
    /// Its name instead, if it is a real device.
    pub card: Option<String>,
}

/// The point at which rules are asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind<'a> {
    /// The function with this name, which is one of [`CALLS`](crate::CALLS), has been called.
    Call(&'a str),
    /// A request is being posted, or a receive taken. It may set off a change of state.
    Work,
    /// The same request or receive, whose status is now decided.
    Completion,
    /// A message needs a receive.
    Arrival,
    /// A frame is leaving or has arrived.
    Frame,
    /// A frame with payload wants to leave.
    Payload,
    /// A request for a connection is leaving or has arrived.
    Connection,
}

/// Something that happens at a [`Site`].
#[derive(Clone, Copy, Debug)]
pub struct Occasion<'a> {
    /// What it is.
    pub kind: Kind<'a>,
    /// Its operation.
    pub op: Option<Op>,
    /// The local queue pair.
    pub qp: Option<u32>,
    /// The other end.
    pub peer: Option<&'a Host>,
    /// Whether it comes from the peer.
    pub inbound: bool,
    /// Whether it is a frame that has been here before.
    pub repeat: bool,
}

impl<'a> Occasion<'a> {
    /// An outbound one, for the first time, with no queue pair and no peer.
    pub fn new(kind: Kind<'a>, op: Option<Op>) -> Self {
        Self { kind, op, qp: None, peer: None, inbound: false, repeat: false }
    }
}

/// What one process has counted for one rule.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// The occasions that the program itself caused, and those that depend on timing.
    counted: u64,
    incidental: u64,
    picked: u64,
}

/// The `index`th number of the SplitMix64 sequence that starts from a scrambled `seed`.
fn draw(seed: u64, index: u64) -> u64 {
    let mix = |word: u64| {
        let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    };
    mix(mix(seed).wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

fn allows<T: PartialEq>(list: &[T], item: Option<T>) -> bool {
    list.is_empty() || item.is_some_and(|item| list.contains(&item))
}

impl Rule {
    /// Whether it can ever match at a site.
    pub fn concerns(&self, site: &Site) -> bool {
        let is_named = |name: &String| {
            name.bytes().take(NAME_LEN).eq(site.process.bytes()) || name.parse() == Ok(site.pid)
        };
        let device = match &site.card {
            Some(name) => Device::Card(crate::words::fold(name)),
            None => Device::Own(site.device),
        };
        let is_here = self.hosts.is_empty() || site.host.is_in(&self.hosts);
        let is_across = self.peers.is_empty() || site.host.is_in(&self.peers);
        (self.processes.is_empty() || self.processes.iter().any(is_named))
            && allows(&self.pids, Some(site.pid))
            && allows(&self.devices, Some(device))
            && (site.card.is_none() || self.action.reaches_cards())
            && (is_here || self.action == Action::Partition && is_across)
    }

    /// Whether it matches an occasion at a site that it [concerns](Self::concerns).
    pub fn matches(&self, site: &Site, occasion: &Occasion<'_>) -> bool {
        let directed = match self.direction {
            Direction::Both => true,
            direction => occasion.inbound == (direction == Direction::In),
        };
        let kind = match (self.action, occasion.kind) {
            (Action::Fail(_), Kind::Call(name)) => self.calls.contains(&name),
            (Action::Complete(_), Kind::Completion) => {
                occasion.op != Some(Op::Receive) || !self.ops.is_empty()
            }
            (Action::Drop | Action::Delay { .. }, Kind::Frame)
            | (Action::Reject(_) | Action::TimeOut(_), Kind::Connection) => directed,
            (Action::Cap(_), Kind::Payload) | (Action::NotReady, Kind::Arrival) => true,
            (Action::Capture, Kind::Frame) => true,
            (_, Kind::Work) => self.has_trigger(),
            _ => false,
        };
        let peer = match (self.action, occasion.peer) {
            (Action::Partition, peer) => peer.is_some_and(|peer| self.separates(site, peer)),
            (_, peer) => self.peers.is_empty() || peer.is_some_and(|peer| peer.is_in(&self.peers)),
        };
        kind && peer && allows(&self.ops, occasion.op) && self.covers(occasion.qp)
    }

    /// The hosts that it names.
    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.hosts.iter().chain(&self.peers).map(String::as_str)
    }

    /// Whether it is a rule about this queue pair.
    pub fn covers(&self, qp: Option<u32>) -> bool {
        allows(&self.qps, qp)
    }

    /// Whether it is a rule about connections to this port.
    pub fn reaches(&self, peer: &Host) -> bool {
        self.peers.is_empty() || peer.is_in(&self.peers)
    }

    /// For a partition: whether it lies between a site and a port. A side that is not given is
    /// everybody else.
    pub fn separates(&self, site: &Site, peer: &Host) -> bool {
        let (here, near, far) = (&site.host, &self.hosts, &self.peers);
        match near.is_empty() || far.is_empty() {
            true => [near, far].iter().any(|side| here.is_in(side) != peer.is_in(side)),
            false => here.is_in(near) && peer.is_in(far) || here.is_in(far) && peer.is_in(near),
        }
    }

    /// Counts an occasion that it [matches](Self::matches), and says whether it fires on this one.
    ///
    /// Retransmissions and acknowledgements depend on timing, so they are numbered apart and never
    /// shift the choice among the others. `nth` and `every` pick none of them, but for an open range
    /// that has been reached.
    pub fn picks(&self, tally: &mut Tally, occasion: &Occasion<'_>) -> bool {
        let incidental = occasion.repeat || occasion.op == Some(Op::Ack) && self.ops.is_empty();
        let (in_turn, index) = if incidental {
            tally.incidental += 1;
            let open = |nth: &std::ops::RangeInclusive<u64>| {
                *nth.end() == u64::MAX && nth.contains(&tally.counted)
            };
            (self.every.is_none() && self.nth.as_ref().is_none_or(open), !tally.incidental)
        } else {
            tally.counted += 1;
            let in_turn = self.nth.as_ref().is_none_or(|nth| nth.contains(&tally.counted))
                && self.every.is_none_or(|every| tally.counted.is_multiple_of(every));
            (in_turn, tally.counted)
        };
        let picked = in_turn
            && self.rate.is_none_or(|rate| draw(self.seed, index) >> 32 < rate)
            && self.count.is_none_or(|most| tally.picked < most);
        tally.picked += u64::from(picked);
        picked
    }

    /// How long to hold the frame that it has just picked; zero unless it is a delay.
    pub fn delay(&self, tally: &Tally) -> Duration {
        let Action::Delay { time, jitter } = self.action else { return Duration::ZERO };
        time + jitter.mul_f64((draw(!self.seed, tally.picked) >> 11) as f64 / (1u64 << 53) as f64)
    }
}

//! What rules have put off: delayed frames, queue pairs that wait for a cap, and connection requests.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_link::clock;
use cordage_link::record::DATAGRAM_LEN;
use cordage_transport::frame::Header;

use super::connections::Recent;
use super::frames::{Flow, Mark, Verdict};
use crate::endpoint::{Endpoint, Peer, Task};
use crate::engine::Turn;

/// While this much is held, senders wait. Each item counts as its payload and a little more.
const MAX_HELD: usize = 32 << 20;
const OVERHEAD: usize = 1024;
/// A closing endpoint waits this long at most for its frames to be due.
const LINGER: Duration = Duration::from_secs(1);

pub(super) enum Held {
    Frame(Arc<Peer>, Header, Box<[u8]>),
    /// A frame for a group, or for nobody.
    Unrouted(Header, Box<[u8]>),
    Datagram(Arc<Peer>, Box<[u8; DATAGRAM_LEN]>),
    /// The answer that the rule with this id gives in a peer's name.
    Answer(u64, Arc<Peer>, Box<[u8; DATAGRAM_LEN]>),
    /// The connection request with this number has waited long enough.
    TimeOut(u32),
}

impl Held {
    fn weight(&self) -> usize {
        match self {
            Self::Frame(_, _, payload) | Self::Unrouted(_, payload) => OVERHEAD + payload.len(),
            _ => OVERHEAD,
        }
    }
}

/// When something is due, and a serial number that keeps the order.
type Place = (Duration, u64);

#[derive(Default)]
pub(super) struct Traffic {
    pub(super) marks: HashMap<Flow, Mark>,
    pub(super) recent: Recent,

    /// Each with its line, in which nothing overtakes: its queue pair, or zero for none.
    held: BTreeMap<Place, (u32, Held)>,
    last_in_line: HashMap<u32, Place>,
    serial: u64,
    weight: usize,

    /// The queue pairs that were told to wait, and when they get another turn.
    pub(super) waiting: BTreeSet<u32>,
    pub(super) resume_at: Option<Duration>,
    /// They are having it now.
    pub(super) serving: bool,
    rounds: usize,
}

impl Traffic {
    pub(super) fn is_idle(&self) -> bool {
        self.held.is_empty() && self.waiting.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.weight >= MAX_HELD
    }

    pub(super) fn next(&self) -> Option<Duration> {
        self.held.keys().next().map(|(due, _)| *due).into_iter().chain(self.resume_at).min()
    }

    /// A frame cannot pass while an earlier one of its line is held.
    pub(super) fn behind_held(&self, line: u32, verdict: Verdict) -> Verdict {
        match verdict {
            Verdict::Pass if self.last_in_line.contains_key(&line) => Verdict::Hold(Duration::ZERO),
            verdict => verdict,
        }
    }

    fn pop(&mut self, now: Duration) -> Option<Held> {
        let first = self.held.first_entry().filter(|first| first.key().0 <= now)?;
        let (place, (line, held)) = first.remove_entry();
        self.weight -= held.weight();
        if self.last_in_line.get(&line) == Some(&place) {
            self.last_in_line.remove(&line);
        }
        Some(held)
    }
}

impl Endpoint {
    pub(super) fn hold(&self, line: u32, delay: Duration, held: Held) {
        let mut traffic = self.faults.traffic.lock();
        // Only what cannot be told to wait gets this far, such as a flood's acknowledgements.
        if traffic.weight >= 2 * MAX_HELD {
            return;
        }
        let earliest = traffic.last_in_line.get(&line).map_or(Duration::ZERO, |place| place.0);
        traffic.serial += 1;
        let place = (earliest.max(clock::now() + delay), traffic.serial);
        if line != 0 {
            traffic.last_in_line.insert(line, place);
        }
        traffic.weight += held.weight();
        traffic.held.insert(place, (line, held));
        self.tick_by(Task::Faults, place.0);
    }

    /// Sends what is due by `now`, and gives the waiting queue pairs a turn.
    pub(super) fn release_held(&self, now: Duration) {
        loop {
            // A frame is sent under the lock, so that the next of its line cannot get ahead of it.
            let mut traffic = self.faults.traffic.lock();
            match traffic.pop(now) {
                None => break,
                Some(Held::Frame(peer, header, payload)) => {
                    self.send_frame_eventually(&peer, &header, &payload);
                }
                Some(Held::Unrouted(header, payload)) => {
                    if let Some(pair) = self.pair(header.source_qp) {
                        Turn::new(self, &pair).send_once(&header, &payload);
                    }
                }
                Some(Held::Datagram(peer, datagram)) => self.send_datagram(&peer, &datagram),
                Some(Held::Answer(id, peer, datagram)) => {
                    drop(traffic);
                    self.take_answer(id, &peer, &datagram);
                }
                Some(Held::TimeOut(request)) => {
                    drop(traffic);
                    self.manager.get().inspect(|manager| manager.time_out(self, request));
                }
            }
        }
        let mut traffic = self.faults.traffic.lock();
        let mut waiting = Vec::from_iter(std::mem::take(&mut traffic.waiting));
        (traffic.resume_at, traffic.serving, traffic.rounds) = (None, true, traffic.rounds + 1);
        let first = traffic.rounds % waiting.len().max(1);
        drop(traffic);
        waiting.rotate_left(first);
        for pair in waiting.into_iter().filter_map(|number| self.pair(number)) {
            let requests_first = pair.requests_first.fetch_not(Ordering::Relaxed);
            pair.machine.resume(&Turn::new(self, &pair), requests_first);
        }
        self.faults.traffic.lock().serving = false;
    }

    /// For an endpoint that is closing: frames that are on their way still arrive.
    pub(crate) fn drain_held(&self) {
        let last = self.faults.traffic.lock().last_in_line.values().map(|place| place.0).max();
        if let Some(last) = last {
            std::thread::sleep(last.saturating_sub(clock::now()).min(LINGER));
            self.release_held(last);
        }
    }
}

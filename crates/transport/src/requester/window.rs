//! How far a requester runs ahead on a wire, which drops what it has no room for.
//!
//! The window halves at each loss and grows with what is acknowledged. A READ is asked for in pieces,
//! since nothing else would hold back its responses.

use std::collections::VecDeque;
use std::ops::Range;

use crate::attributes::Mtu;

/// The least that a loss leaves, in packets.
const LEAST: u64 = 8;
/// The window grows by one packet for this many that are acknowledged.
const GROWTH: u64 = 16;

#[derive(Debug)]
pub(super) struct Window {
    /// The largest size and the present one, in packets.
    most: u64,
    size: u64,
    /// The acknowledged sequence number up to which it has grown.
    grown: u64,
    /// Where the READ and atomic requests on their way end.
    fetches: VecDeque<u64>,
}

impl Window {
    /// A window of at most `bytes`, for a requester that starts at `psn`.
    pub(super) fn new(bytes: u32, mtu: Mtu, psn: u64) -> Self {
        // A small packet takes as much of a socket's buffer as one of a kilobyte.
        let most = u64::from(bytes / mtu.max(Mtu::B1024).bytes()).max(LEAST);
        Self { most, size: (most / 4).max(LEAST), grown: psn, fetches: VecDeque::new() }
    }

    /// Whether more may be sent while `flying` is not acknowledged. A READ or an atomic gives the limit
    /// on those.
    pub(super) fn has_room(&mut self, flying: Range<u64>, max_fetches: Option<u8>) -> bool {
        let earned = (flying.start - self.grown) / GROWTH;
        self.grown += earned * GROWTH;
        self.size = self.most.min(self.size + earned);
        while self.fetches.front().is_some_and(|end| *end <= flying.start) {
            self.fetches.pop_front();
        }
        flying.end - flying.start < self.size
            && max_fetches.is_none_or(|most| self.fetches.len() < most.into())
    }

    /// Where the piece ends that holds `next`, of a READ with these sequence numbers. A responder knows
    /// a repeated request by its end, so the pieces never move.
    pub(super) fn piece_end(&self, read: Range<u64>, next: u64) -> u64 {
        let piece = self.most / 4;
        read.end.min(next + piece - (next - read.start) % piece)
    }

    pub(super) fn note_fetch(&mut self, end: u64) {
        self.fetches.push_back(end);
    }

    /// How many packets may pass without asking for an acknowledgement.
    pub(super) fn ack_interval(&self) -> u64 {
        self.size / 4
    }

    /// Notes that the requester has gone back to its first unacknowledged packet.
    pub(super) fn rewind(&mut self) {
        self.fetches.clear();
    }

    pub(super) fn note_loss(&mut self) {
        self.size = (self.size / 2).max(LEAST);
    }
}

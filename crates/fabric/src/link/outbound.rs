//! The sending side of a link: its rings, and the queue pairs that wait for room in them.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_ring::{Corrupt, Producer, Space};
use cordage_transport::Denied;
use cordage_transport::frame::{BASE_PAYLOAD, Header};

use super::peer::Peer;
use super::{DEDICATED_PAYLOAD, GAP, SMALL_PAYLOAD, tag};
use crate::clock;

/// A lane is busy when this many frames, each 256 bytes counting as one, pass within [`BUSY_WITHIN`].
const BUSY: usize = 64;
const BUSY_WITHIN: Duration = Duration::from_secs(1);
/// The most records that are kept for a full ring. More are lost, as any frame may be.
const MAX_KEPT: usize = 1 << 16;

/// What became of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pushed {
    Done,
    /// There is no room. The peer will ring when there is.
    Full,
    /// Its payload could not be read.
    Denied,
    /// There is no usable ring.
    Lost,
}

struct Dedicated {
    slot: usize,
    producer: Producer,
    /// The marker that leads to it is in the lane.
    in_use: bool,
}

#[derive(Default)]
pub(crate) struct Outbound {
    lane: Option<(usize, Producer)>,
    dedicated: Option<Dedicated>,
    /// The bytes written to dedicated rings that have since been given up.
    written_before: u64,
    /// Records that must go out even if their sender is gone by then. They go first.
    kept: VecDeque<(u8, Box<[u8]>)>,
    /// The queue pairs that have something to send, in the order in which they will be served.
    pub(crate) waiting: VecDeque<u32>,
    heat: usize,
    warm_since: Duration,
    /// The lane is busy, and a dedicated ring should be made.
    pub(crate) wants_dedicated: bool,
    /// What had been written, and what had been read, when the progress thread last looked.
    pub(crate) seen: (u64, u64),
    /// It has stopped reading, so datagrams for it are dropped and those for others get through.
    pub(crate) deaf: bool,
}

impl Outbound {
    pub(crate) fn set_lane(&mut self, lane: usize, producer: Producer) {
        self.lane = Some((lane, producer));
    }

    pub(crate) fn set_dedicated(&mut self, slot: usize, producer: Producer) {
        self.dedicated = Some(Dedicated { slot, producer, in_use: false });
        self.wants_dedicated = false;
    }

    /// Asks for no dedicated ring before `time`.
    pub(crate) fn stay_on_lane(&mut self, time: Duration) {
        (self.warm_since, self.wants_dedicated) = (time, false);
    }

    pub(crate) fn has_dedicated(&self) -> bool {
        self.dedicated.is_some()
    }

    pub(crate) fn has_backlog(&self) -> bool {
        !(self.kept.is_empty() && self.waiting.is_empty())
    }

    pub(crate) fn frame_size(&self) -> u32 {
        (if self.dedicated.is_some() { DEDICATED_PAYLOAD } else { BASE_PAYLOAD }) as u32
    }

    /// The bytes ever written, and how many of them the peer has read.
    pub(crate) fn progress(&self) -> (u64, u64) {
        let rings = self
            .lane
            .iter()
            .map(|(_, lane)| lane)
            .chain(self.dedicated.iter().map(|d| &d.producer));
        rings.fold((self.written_before, self.written_before), |(written, read), ring| {
            (written + ring.written(), read + ring.written() - ring.unread().unwrap_or(0))
        })
    }

    /// Appends a frame. The caller then [notifies](Peer::notify) the peer, whatever the outcome.
    #[inline(always)]
    pub(crate) fn push_frame(
        &mut self,
        peer: &Peer,
        header: &Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Pushed {
        if !self.kept.is_empty() && !self.flush_kept(peer) {
            return Pushed::Full;
        }
        let (tag, gap) =
            if len > SMALL_PAYLOAD { (tag::ALIGNED_FRAME, GAP) } else { (tag::FRAME, 0) };
        self.push(peer, tag, size_of::<Header>() + gap + len, |space| {
            fill(space.put(*header).split(gap).1)
        })
    }

    #[inline(always)]
    fn push(
        &mut self,
        peer: &Peer,
        tag: u8,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Pushed {
        let on_lane = !self.dedicated.as_ref().is_some_and(|dedicated| dedicated.in_use);
        if on_lane && let Some(refusal) = self.prepare_lane(peer, len) {
            return refusal;
        }
        let (producer, lane) = match (&mut self.dedicated, &mut self.lane) {
            (Some(dedicated), _) => (&mut dedicated.producer, None),
            (None, Some((lane, producer))) => (producer, Some(*lane)),
            (None, None) => return Pushed::Lost,
        };
        let pushed = producer.push(tag, len, fill);
        if let Some(lane) = lane {
            peer.inbox.head.marks.add(lane);
        }
        match pushed {
            Ok(Some(Ok(()))) => Pushed::Done,
            Ok(Some(Err(Denied))) => Pushed::Denied,
            Ok(None) => Pushed::Full,
            Err(Corrupt) => self.break_off(),
        }
    }

    /// Takes the lane's temperature, and moves to the dedicated ring if one is ready.
    #[inline(never)]
    fn prepare_lane(&mut self, peer: &Peer, len: usize) -> Option<Pushed> {
        let (Some(dedicated), Some((lane, producer))) = (&mut self.dedicated, &mut self.lane)
        else {
            self.heat += 1 + len / 256;
            if self.heat >= BUSY {
                let now = clock::now();
                self.wants_dedicated |=
                    (self.warm_since..self.warm_since + BUSY_WITHIN).contains(&now);
                (self.heat, self.warm_since) = (0, self.warm_since.max(now));
            }
            // A frame that was cut for a ring that has just been given up is cut again.
            return (len > 64 + BASE_PAYLOAD).then_some(Pushed::Full);
        };
        let marker = push_word(producer, tag::PROMOTE, dedicated.slot as u32);
        peer.inbox.head.marks.add(*lane);
        match marker {
            Ok(pushed) => {
                dedicated.in_use = pushed;
                (!pushed).then_some(Pushed::Full)
            }
            Err(Corrupt) => Some(self.break_off()),
        }
    }

    /// Stops using rings that the peer has damaged.
    #[cold]
    fn break_off(&mut self) -> Pushed {
        self.written_before = self.progress().0;
        (self.lane, self.dedicated) = (None, None);
        Pushed::Lost
    }

    /// Asks the peer to ring when it has made room. The caller then tries once more.
    pub(crate) fn await_room(&self) {
        match (&self.dedicated, &self.lane) {
            (Some(Dedicated { producer, in_use: true, .. }), _) | (_, Some((_, producer))) => {
                producer.await_room();
            }
            _ => {}
        }
    }

    /// Appends a record now, or keeps it until there is room.
    pub(crate) fn push_or_keep(&mut self, peer: &Peer, tag: u8, bytes: &[u8]) {
        let sent = self.flush_kept(peer) && self.push_bytes(peer, tag, bytes);
        if !sent && self.kept.len() < MAX_KEPT {
            self.kept.push_back((tag, bytes.into()));
        }
    }

    fn push_bytes(&mut self, peer: &Peer, tag: u8, bytes: &[u8]) -> bool {
        let fill = |space: Space<'_>| {
            space.fill(bytes.into());
            Ok(())
        };
        self.push(peer, tag, bytes.len(), fill) != Pushed::Full
    }

    /// Appends the records that were kept; false if some still are.
    #[cold]
    pub(crate) fn flush_kept(&mut self, peer: &Peer) -> bool {
        while let Some((tag, bytes)) = self.kept.pop_front() {
            if !self.push_bytes(peer, tag, &bytes) {
                self.kept.push_front((tag, bytes));
                return false;
            }
        }
        true
    }

    pub(crate) fn has_kept(&self) -> bool {
        !self.kept.is_empty()
    }

    /// Gives up the dedicated ring, which must be empty, and goes back to the lane.
    pub(crate) fn demote(&mut self, peer: &Peer) {
        let Some(Dedicated { slot, mut producer, in_use }) = self.dedicated.take() else { return };
        if !in_use {
            return peer.inbox.head.dedicated_owners[slot].store(0, Ordering::Release);
        }
        if push_word(&mut producer, tag::DEMOTE, 0) != Ok(true) {
            self.break_off();
        }
        self.written_before += producer.written();
        self.heat = 0;
    }

    /// Forgets a peer that has ended, and returns the queue pairs that were waiting for it.
    pub(crate) fn abandon(&mut self) -> VecDeque<u32> {
        self.break_off();
        self.kept.clear();
        std::mem::take(&mut self.waiting)
    }
}

fn push_word(producer: &mut Producer, tag: u8, word: u32) -> Result<bool, Corrupt> {
    let fill = |space: Space<'_>| {
        space.put(word);
        Ok::<_, Infallible>(())
    };
    Ok(producer.push(tag, size_of_val(&word), fill)?.is_some())
}

//! Reading the inbound links, and timing the acknowledgements.
//!
//! A frame is never left in its ring: its queue pair accepts it, or drops it and says so.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use cordage_ring::{BiasedLock, Bytes};
use cordage_transport::Owed;
use cordage_transport::frame::{BASE_PAYLOAD, Flags, Op};

use super::recipient::Recipient;
use super::slip::Slip;
use super::{Endpoint, Peer};
use crate::management::DATAGRAM_LEN;
use crate::table::Table;
use cordage_link::EndpointId;
use cordage_link::bitmap::ones;
use cordage_link::inbound::{Arrival, Inbound, Step};
use cordage_link::inbox::{DEDICATED, GATES, LANE_BYTES, LANES};

/// The frames that a poll reads from one dedicated ring before it returns to the application.
const POLL_BATCH: u32 = 16;
/// The frames read from one link in any other case: all that a lane holds.
const FULL_BATCH: u32 = 2 * LANE_BYTES as u32 / 64;
/// A frame with no more payload than this costs less to copy than to hand over.
const SMALL_PAYLOAD: usize = 256;
/// A frame with much payload counts as this many.
const BULK_WEIGHT: u32 = 8;
/// An acknowledgement that nobody waits for is sent after this many polls of an empty link.
const PATIENCE: u32 = 64;

/// How thoroughly to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// For an application that will be back: skip what another thread is reading, and return soon.
    Poll,
    /// For a thread that may sleep next: leave no frame unread and no acknowledgement unsent, or
    /// else ring the doorbell.
    Thorough,
}

/// What was read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Found {
    pub(crate) frames: u32,
    /// Some of it is the kind of work that goes on without the application: one-sided, or bulk.
    pub(crate) unattended: bool,
}

struct Reader {
    link: Inbound,
    /// `None` if the source could not be reached, or had ended already.
    peer: Option<Arc<Peer>>,
    recipient: Recipient,
    /// How many times in a row the link has been found empty.
    empty: u32,
    slip: Slip,
}

pub(super) struct Readers {
    /// A reader is large, and a first frame waits for its chunk's pages.
    by_lane: Table<BiasedLock<Option<Reader>>, 8>,
    /// The dedicated rings in use, and the lane of each. They are looked at on every poll.
    active: AtomicU32,
    lane_of: [AtomicU32; DEDICATED + GATES],
    /// Those that were last found empty, with nothing owed. A poll looks at them without their lock.
    quiet: [AtomicBool; DEDICATED],
}

impl Readers {
    pub(super) fn new() -> Self {
        Self {
            by_lane: Table::new(LANES),
            active: 0.into(),
            lane_of: Default::default(),
            quiet: Default::default(),
        }
    }
}

impl Endpoint {
    /// Reads the links that have something to read.
    #[inline(always)]
    pub(crate) fn receive(&self, pace: Pace) -> Found {
        let mut found = Found::default();
        for slot in ones(self.readers.active.load(Ordering::Acquire)) {
            if pace == Pace::Poll && self.is_quiet(slot) {
                continue;
            }
            self.read_link(
                self.readers.lane_of[slot].load(Ordering::Relaxed) as usize,
                pace,
                false,
                &mut found,
            );
        }
        self.receive_mail(pace, &mut found);
        let marks = &self.inbox.head.marks;
        if !marks.is_empty() {
            marks.take(|lane| self.read_link(lane, pace, true, &mut found));
        }
        found
    }

    /// A ring that is being freed has no memory to look at, and looking would give it some. That costs a
    /// page, and only in a race with another thread.
    #[inline(always)]
    fn is_quiet(&self, slot: usize) -> bool {
        self.readers.quiet.get(slot).is_some_and(|quiet| quiet.load(Ordering::Relaxed))
            && !self.inbox.head.dedicated_controls[slot]
                .may_have_record(&self.inbox.dedicated[slot].0)
    }

    #[inline(never)]
    fn read_link(&self, lane: usize, pace: Pace, marked: bool, found: &mut Found) {
        let slot = self.readers.by_lane.slot(lane);
        let reader = if pace == Pace::Poll { slot.try_lock() } else { Some(slot.lock()) };
        let unfinished = match reader.map(|reader| self.open_reader(reader, lane)) {
            Some(mut reader) => {
                reader.as_mut().is_some_and(|reader| self.read(reader, lane, pace, marked, found))
            }
            None => marked,
        };
        if unfinished {
            self.inbox.head.marks.add(lane);
            self.door.notify();
        }
    }

    #[inline]
    fn open_reader<G: std::ops::DerefMut<Target = Option<Reader>>>(
        &self,
        mut reader: G,
        lane: usize,
    ) -> G {
        if reader.is_none() {
            *reader = self.meet_sender(lane);
        }
        reader
    }

    #[cold]
    fn meet_sender(&self, lane: usize) -> Option<Reader> {
        let source = EndpointId::new(self.inbox.head.lane_owners[lane].load(Ordering::Acquire))?;
        // Its letters came first.
        self.receive_mail(Pace::Thorough, &mut Found::default());
        let peer = self.peer(source);
        if let Ok(None) = peer {
            self.mourn();
        }
        let link = Inbound::new(&self.inbox, lane, source);
        Some(Reader {
            link,
            peer: peer.ok().flatten(),
            recipient: Recipient::default(),
            empty: 0,
            slip: Slip::default(),
        })
    }

    /// Reads a batch. True if more may be left that no later poll would come across by itself.
    #[inline(always)]
    fn read(
        &self,
        reader: &mut Reader,
        lane: usize,
        pace: Pace,
        marked: bool,
        found: &mut Found,
    ) -> bool {
        let Reader { link, peer, recipient, empty, slip } = reader;
        if recipient.owed == Owed::Soon {
            recipient.acknowledge(self);
        }
        // The first frame after a pause is likely to be alone, and to be waited for. Looking for a
        // second would cost a cache miss.
        let polled = pace == Pace::Poll && !marked;
        slip.note_spoken(self.spoken.load(Ordering::Relaxed));
        let streams = polled && slip.is_stream();
        if streams {
            if slip.is_paused() {
                return false;
            }
            link.prefetch();
        }
        let mut budget = match *empty {
            _ if !polled => FULL_BATCH,
            _ if streams => POLL_BATCH,
            0 => POLL_BATCH,
            _ => 1,
        };
        let (source, mut frames, mut bulk) = (link.owner, 0, false);
        while budget > 0 {
            if recipient.sends {
                let (count, owed) = match budget {
                    1 => recipient.take_run::<1>(self, link),
                    _ => recipient.take_run::<{ POLL_BATCH as usize }>(self, link),
                };
                if count > 0 {
                    slip.note_small(count, owed == Owed::Soon);
                    (frames, budget) = (frames + count, budget.saturating_sub(count));
                    continue;
                }
            }
            let step = link.step(
                &self.inbox,
                #[inline(always)]
                |arrival| {
                    match arrival {
                        Arrival::Frame(header, payload) => {
                            recipient.deliver(self, source, header, payload);
                            bulk = payload.len() > BASE_PAYLOAD;
                            let small = payload.len() <= SMALL_PAYLOAD;
                            recipient.sends = small && header.op() == Some(Op::Send);
                            match small {
                                true => {
                                    slip.note_small(1, header.flags.contains(Flags::ACK_REQUEST))
                                }
                                false => slip.note_large(),
                            }
                            found.unattended |= bulk
                                || header.op().is_some_and(|op| op != Op::Send && op.is_request());
                        }
                        Arrival::Management(bytes) => self.deliver_datagram(source, bytes),
                    }
                    true
                },
            );
            match step {
                Step::Empty | Step::Held => break,
                Step::Delivered => frames += 1,
                Step::Promoted(slot) => self.watch_dedicated(slot, lane),
                Step::Demoted(slot) => self.free_dedicated(slot),
                Step::Gated => {
                    // Without its ring the gate's frames are lost, until the sender is on the lane again.
                    if let Some((slot, consumer)) = self.open_gate(source) {
                        link.enter_gate(slot, consumer);
                        self.watch_dedicated(slot, lane);
                    }
                }
                Step::Ungated => {}
            }
            budget = budget.saturating_sub(if bulk { BULK_WEIGHT } else { 1 });
            if bulk {
                self.wake_sender(link, peer.as_deref());
                if recipient.owed == Owed::Soon {
                    recipient.acknowledge(self);
                }
            }
        }
        self.wake_sender(link, peer.as_deref());
        if polled && budget > 0 {
            slip.note_empty(frames == 0 && *empty > 0);
        } else if streams {
            // They arrive while the application deals with this batch.
            link.prefetch();
        }
        found.frames += frames;
        *empty = if frames == 0 { empty.saturating_add(1) } else { 0 };

        if recipient.owed != Owed::Nothing {
            // It can wait for a reply to carry it while both sides poll: our progress thread sends it
            // if the lease lapses, and the peer fetches it if that takes too long.
            let can_wait =
                polled && link.dedicated().is_some() && self.inbox.head.attention.is_attended();
            let may_wait = match recipient.owed {
                Owed::Soon => {
                    frames == 1
                        && !streams
                        && peer.as_ref().is_some_and(|peer| peer.may_be_attended())
                }
                _ => *empty < PATIENCE,
            };
            if !(can_wait && may_wait) {
                recipient.acknowledge(self);
            }
        }
        if let Some(quiet) = link.dedicated().and_then(|slot| self.readers.quiet.get(slot)) {
            quiet.store(
                frames == 0 && recipient.owed == Owed::Nothing && !slip.is_stream(),
                Ordering::Relaxed,
            );
        }
        budget == 0 && !(polled && link.dedicated().is_some())
    }

    /// Wakes whoever is waiting for the room that has just been made: the peer, or the daemon for it.
    #[inline(always)]
    fn wake_sender(&self, link: &mut Inbound, peer: Option<&Peer>) {
        if link.take_waiter() && link.dedicated().is_none_or(|slot| slot < DEDICATED) {
            let neighbour = peer.and_then(|peer| peer.neighbour.get());
            neighbour.into_iter().chain(&self.outbox).for_each(|door| door.notify());
        }
    }

    #[cold]
    fn deliver_datagram(&self, source: EndpointId, bytes: Bytes<'_>) {
        if let (Some(manager), Some((datagram, _))) =
            (self.manager.get(), bytes.take::<[u8; DATAGRAM_LEN]>())
            && (!self.faults.is_on() || self.admit_datagram(source, &datagram))
        {
            manager.datagram(self, source, &datagram);
        }
    }

    #[cold]
    fn watch_dedicated(&self, slot: usize, lane: usize) {
        self.readers.lane_of[slot].store(lane as u32, Ordering::Relaxed);
        self.readers.active.fetch_or(1 << slot, Ordering::SeqCst);
        // A thread that went to sleep a moment ago did not know of this ring.
        self.door.notify();
    }

    #[cold]
    fn free_dedicated(&self, slot: usize) {
        self.readers.active.fetch_and(!(1 << slot), Ordering::SeqCst);
        if slot < DEDICATED { self.door.free_dedicated(slot) } else { self.close_gate(slot) }
    }

    /// Reads what is left from a sender that has ended, and frees its rings.
    pub(super) fn close_lane(&self, lane: usize, source: EndpointId) {
        let mut slot = self.readers.by_lane.slot(lane).lock();
        if let Some(mut reader) = slot.take() {
            while self.read(&mut reader, lane, Pace::Thorough, true, &mut Found::default()) {}
            if let Some(dedicated) = reader.link.dedicated() {
                self.free_dedicated(dedicated);
            }
        } else if self.fabric.reserve(self.id, &self.inbox, &self.inbox.lanes[lane]).is_err() {
            // The sender died before the lane had memory, and touching it now could raise SIGBUS.
            return self.inbox.head.lane_owners[lane].store(0, Ordering::Release);
        }
        self.door.free_lane(lane, source);
    }
}

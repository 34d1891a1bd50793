//! The receiving side of a link.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_ring::{Bytes, Consumer, Corrupt, Segment};
use cordage_transport::frame::Header;

use super::peer::Peer;
use super::{GAP, tag};
use crate::shared::EndpointId;
use crate::shared::inbox::{self, Inbox};

/// A record, checked as far as a link can check it.
pub(crate) enum Arrival<'a> {
    Frame(Header, Bytes<'a>),
    Management(Bytes<'a>),
}

/// What reading a link led to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Empty,
    Delivered,
    /// It has moved to this dedicated ring.
    Promoted(usize),
    /// It has left this dedicated ring, which can be freed.
    Demoted(usize),
}

pub(crate) struct Inbound {
    pub(crate) source: EndpointId,
    /// `None` if the source could not be reached, or had ended already.
    pub(crate) peer: Option<Arc<Peer>>,
    /// `None` once the source has written something impossible.
    lane: Option<Consumer>,
    dedicated: Option<(usize, Consumer)>,
    /// How much of the ring in use had been released when the sender was last considered.
    released: u64,
}

impl Inbound {
    pub(crate) fn new(source: EndpointId, peer: Option<Arc<Peer>>, lane: Consumer) -> Self {
        Self { source, peer, lane: Some(lane), dedicated: None, released: 0 }
    }

    #[inline]
    pub(crate) fn dedicated(&self) -> Option<usize> {
        self.dedicated.as_ref().map(|(slot, _)| *slot)
    }

    #[inline]
    fn consumer(&mut self) -> Option<&mut Consumer> {
        match &mut self.dedicated {
            Some((_, consumer)) => Some(consumer),
            None => self.lane.as_mut(),
        }
    }

    /// Reads one record, and passes it to `deliver` unless it is the link's own.
    #[inline(always)]
    pub(crate) fn step(
        &mut self,
        inbox: &Arc<Segment<Inbox>>,
        deliver: impl FnOnce(Arrival<'_>),
    ) -> Step {
        let Some(consumer) = self.consumer() else { return Step::Empty };
        let popped = consumer.pop(|tag, bytes| {
            deliver(match (tag, bytes.take::<Header>()) {
                (tag::FRAME | tag::ALIGNED_FRAME, Some((header, rest))) => {
                    Arrival::Frame(header, rest.split(usize::from(tag) * GAP).1)
                }
                (tag::MANAGEMENT, _) => Arrival::Management(bytes),
                _ => return Some((tag, bytes.take::<u32>().map(|(word, _)| word as usize))),
            });
            None
        });
        match popped {
            Ok(None) => Step::Empty,
            Ok(Some(None)) => Step::Delivered,
            Ok(Some(Some((tag, word)))) => self.follow_marker(inbox, tag, word),
            Err(Corrupt) => self.break_off(),
        }
    }

    #[cold]
    fn follow_marker(&mut self, inbox: &Arc<Segment<Inbox>>, tag: u8, word: Option<usize>) -> Step {
        self.wake_sender();
        let owners = &inbox.head.dedicated_owners;
        let claimed = |slot: &usize| {
            owners
                .get(*slot)
                .is_some_and(|owner| owner.load(Ordering::Acquire) == self.source.get())
        };
        match (tag, word.filter(claimed), self.dedicated()) {
            (tag::PROMOTE, Some(slot), None) => {
                self.dedicated = Some((slot, inbox::dedicated_ring(inbox, slot).consumer()));
                self.released = 0;
                Step::Promoted(slot)
            }
            (tag::DEMOTE, _, Some(slot)) => {
                self.dedicated = None;
                self.released = self.lane.as_ref().map_or(0, Consumer::released);
                Step::Demoted(slot)
            }
            _ => self.break_off(),
        }
    }

    /// Stops reading a link that its sender has damaged. No other link is affected.
    #[cold]
    fn break_off(&mut self) -> Step {
        self.lane = None;
        self.dedicated.take().map_or(Step::Empty, |(slot, _)| Step::Demoted(slot))
    }

    /// Wakes the sender if it is waiting for the room that has just been made.
    #[inline]
    pub(crate) fn wake_sender(&mut self) {
        let before = self.released;
        let Some(consumer) = self.consumer().filter(|consumer| consumer.released() != before)
        else {
            return;
        };
        let (released, waiting) = (consumer.released(), consumer.take_waiter());
        self.released = released;
        if waiting && let Some(peer) = &self.peer {
            peer.notify();
        }
    }
}

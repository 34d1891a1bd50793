//! The receiving side of a link.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_ring::{Bytes, Consumer, Corrupt, Segment};
use cordage_transport::frame::{Frames, Header};

use crate::EndpointId;
use crate::inbox::{self, DEDICATED, Inbox};
use crate::record::{DATAGRAM_LEN, GAP, tag};

/// A record, checked as far as a link can check it.
pub enum Arrival<'a> {
    Frame(&'a Header, Bytes<'a>),
    Management(Bytes<'a>),
}

/// What reading a link led to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Empty,
    Delivered,
    /// The record was not taken, and stays first.
    Held,
    /// It has moved to this dedicated ring.
    Promoted(usize),
    /// It has left this dedicated ring or gate, which can be freed.
    Demoted(usize),
    /// What follows comes through a gate, whose ring is to be given to [`Inbound::enter_gate`].
    Gated,
    /// The sender has given up its gate.
    Ungated,
}

pub struct Inbound {
    /// Whose lane it is.
    pub owner: EndpointId,
    /// `None` once the sender has written something impossible.
    lane: Option<Consumer>,
    /// A gate's ring has a number from [`DEDICATED`] on.
    dedicated: Option<(usize, Consumer)>,
    /// How much of the ring in use had been released when the sender was last considered.
    released: u64,
    /// The sender was waiting for room in a ring that has since been left.
    left_waiting: bool,
}

/// The frames that are next in a dedicated ring, up to any other record.
pub struct Run<'a> {
    consumer: &'a mut Consumer,
    /// That of the record that was last looked at.
    len: usize,
}

impl Frames for Run<'_> {
    #[inline(always)]
    fn first(&mut self) -> Option<(Header, Bytes<'_>)> {
        let (tag, bytes) = self.consumer.peek()?;
        self.len = bytes.len();
        frame(tag, bytes)
    }

    #[inline(always)]
    fn skip(&mut self) {
        self.consumer.skip(self.len);
    }
}

/// A record's header and payload, if it is a frame.
#[inline(always)]
pub(crate) fn frame(tag: u8, bytes: Bytes<'_>) -> Option<(Header, Bytes<'_>)> {
    let (header, rest) = bytes.take::<Header>()?;
    match tag {
        tag::FRAME => Some((header, rest)),
        tag::ALIGNED_FRAME => Some((header, rest.split(GAP).1)),
        _ => None,
    }
}

impl Inbound {
    pub fn new(inbox: &Arc<Segment<Inbox>>, lane: usize, owner: EndpointId) -> Self {
        let lane = Some(inbox::lane_ring(inbox, lane).consumer());
        Self { owner, lane, dedicated: None, released: 0, left_waiting: false }
    }

    #[inline]
    pub fn dedicated(&self) -> Option<usize> {
        self.dedicated.as_ref().map(|(slot, _)| *slot)
    }

    #[inline]
    fn consumer(&mut self) -> Option<&mut Consumer> {
        match &mut self.dedicated {
            Some((_, consumer)) => Some(consumer),
            None => self.lane.as_mut(),
        }
    }

    /// Starts fetching the lines that come next.
    #[inline]
    pub fn prefetch(&mut self) {
        self.consumer().into_iter().for_each(|consumer| consumer.prefetch());
    }

    /// Whether there is a record to read in the ring in use.
    pub fn has_record(&mut self) -> bool {
        self.consumer().is_some_and(|consumer| consumer.has_record())
    }

    /// The frames that are next in a dedicated ring, up to any other record. None of them is taken.
    pub fn frames_ahead(&self) -> impl Iterator<Item = (Header, Bytes<'_>)> {
        let records = self.dedicated.iter().flat_map(|(_, consumer)| consumer.ahead());
        records.map_while(|(tag, bytes)| frame(tag, bytes))
    }

    /// The same, to be taken one by one.
    #[inline(always)]
    pub fn run(&mut self) -> Option<Run<'_>> {
        self.dedicated.as_mut().map(|(_, consumer)| Run { consumer, len: 0 })
    }

    /// Reads one record. Unless it is the link's own, `deliver` gets it and says whether it took it.
    #[inline(always)]
    pub fn step(
        &mut self,
        inbox: &Arc<Segment<Inbox>>,
        deliver: impl FnOnce(Arrival<'_>) -> bool,
    ) -> Step {
        let Some(consumer) = self.consumer() else { return Step::Empty };
        let popped = consumer.pop_if(
            #[inline(always)]
            |tag, bytes| {
                let front = bytes.take::<Header>();
                let taken = deliver(match (tag, &front) {
                    (tag::FRAME | tag::ALIGNED_FRAME, Some((header, rest))) => {
                        Arrival::Frame(header, rest.split(usize::from(tag) * GAP).1)
                    }
                    (tag::MANAGEMENT, _) if bytes.len() == DATAGRAM_LEN => {
                        Arrival::Management(bytes)
                    }
                    _ => {
                        return (
                            Err((tag, bytes.take::<u32>().map(|(word, _)| word as usize))),
                            true,
                        );
                    }
                });
                (Ok(if taken { Step::Delivered } else { Step::Held }), taken)
            },
        );
        match popped {
            Ok(None) if self.dedicated().is_some_and(|slot| slot >= DEDICATED) => self.check_gate(),
            Ok(None) => Step::Empty,
            Ok(Some(Ok(step))) => step,
            Ok(Some(Err((tag, word)))) => self.follow_marker(inbox, tag, word),
            Err(Corrupt) => self.break_off(),
        }
    }

    /// A gate can be revoked, and then carries no marker. So it is over once the lane is used again.
    fn check_gate(&mut self) -> Step {
        match self.lane.as_ref().is_some_and(Consumer::has_record) && !self.has_record() {
            true => self.leave_dedicated(),
            false => Step::Empty,
        }
    }

    #[cold]
    fn follow_marker(&mut self, inbox: &Arc<Segment<Inbox>>, tag: u8, word: Option<usize>) -> Step {
        self.left_waiting = self.take_waiter();
        let owners = &inbox.head.dedicated_owners;
        let claimed = |slot: &usize| {
            owners.get(*slot).is_some_and(|owner| owner.load(Ordering::Acquire) == self.owner.get())
        };
        match (tag, word.filter(claimed), self.dedicated()) {
            (tag::PROMOTE, Some(slot), None) => {
                (self.dedicated, self.released) =
                    (Some((slot, inbox::dedicated_ring(inbox, slot).consumer())), 0);
                Step::Promoted(slot)
            }
            (tag::GATE, _, None) => Step::Gated,
            (tag::DEMOTE, _, None) => Step::Ungated,
            (tag::DEMOTE, _, Some(_)) => self.leave_dedicated(),
            _ => self.break_off(),
        }
    }

    /// Goes on in a gate's ring, under a number from [`DEDICATED`] on.
    pub fn enter_gate(&mut self, slot: usize, consumer: Consumer) {
        (self.dedicated, self.released) = (Some((slot, consumer)), 0);
    }

    fn leave_dedicated(&mut self) -> Step {
        self.released = self.lane.as_ref().map_or(0, Consumer::released);
        self.dedicated.take().map_or(Step::Empty, |(slot, _)| Step::Demoted(slot))
    }

    /// Stops reading a link that its sender has damaged. No other link is affected.
    #[cold]
    fn break_off(&mut self) -> Step {
        self.lane = None;
        self.leave_dedicated()
    }

    /// Whether the sender is waiting for the room that has just been made, and must be woken.
    #[inline]
    pub fn take_waiter(&mut self) -> bool {
        // Whoever waits for a large ring has left far more than this to be read, so a look now and then
        // will find it.
        const STRIDE: u64 = 16 << 10;
        let near = |(_, consumer): &(usize, Consumer)| consumer.released() < self.released + STRIDE;
        (self.left_waiting || !self.dedicated.as_ref().is_some_and(near)) && self.look_for_waiter()
    }

    #[inline(never)]
    fn look_for_waiter(&mut self) -> bool {
        let (before, left_waiting) = (self.released, std::mem::take(&mut self.left_waiting));
        let Some(consumer) = self.consumer().filter(|consumer| consumer.released() != before)
        else {
            return left_waiting;
        };
        let (released, waiting) = (consumer.released(), consumer.take_waiter());
        self.released = released;
        waiting || left_waiting
    }
}

//! What a queue pair needs from the endpoint that it lives in.

use std::time::Duration;

use cordage_ring::{Bytes, Space};

use crate::address::Gid;
use crate::attributes::{Attributes, Mtu};
use crate::completion::{Completion, Event, Status};
use crate::frame::{Header, TOKEN};
use crate::mishap::Mishap;
use crate::receive_queue::Receive;
use crate::request::{Access, Bind, Remote, SendRequest, Sge};

/// A key, range or right is wrong, or the memory is not there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denied;

/// A change to one aligned word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Stores the second value if the word equals the first.
    CompareSwap(u64, u64),
    /// Adds, with wrap-around.
    Add(u64),
    /// Stores.
    Swap(u64),
}

/// Registered memory, as one queue pair sees it. Each call checks that `key` belongs to the protection
/// domain `domain`, covers the range and gives the rights in `need`.
pub trait Memory {
    /// Only checks.
    fn check(&self, domain: u32, at: Remote, len: u32, need: Access) -> Result<(), Denied>;

    /// Fills `into` from memory.
    fn read(&self, domain: u32, at: Remote, need: Access, into: Space<'_>) -> Result<(), Denied>;

    /// Copies `from` to memory. Its last byte becomes visible after all others, and after earlier writes.
    fn write(&self, domain: u32, at: Remote, need: Access, from: Bytes<'_>) -> Result<(), Denied>;

    /// Changes a word and returns its old value.
    fn atomic(&self, domain: u32, at: Remote, need: Access, atomic: Atomic) -> Result<u64, Denied>;

    /// Binds a window.
    fn bind(&self, domain: u32, bind: &Bind) -> Result<(), Denied>;

    /// Invalidates a window of type 2.
    fn invalidate(&self, domain: u32, key: u32) -> Result<(), Denied>;
}

/// Where a frame goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// The port.
    pub lid: u16,
    /// The queue pair.
    pub qp: u32,
    /// An XRC request's shared receive queue, which may be another process's; otherwise 0.
    pub srq: u32,
}

impl From<&Header> for Destination {
    #[inline]
    fn from(header: &Header) -> Self {
        let srq = if header.srq < TOKEN { header.srq } else { 0 };
        Self { lid: header.lid, qp: header.qp, srq }
    }
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It was handed to the link, which may still lose it.
    Done,
    /// Not now. The host will call [`QueuePair::transmit`](crate::QueuePair::transmit) later.
    Later,
    /// Its payload could not be read.
    Denied,
}

/// What the host knows of the frames sent before a [mark](Host::mark).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// A live peer has yet to look at them, so they are not lost.
    Pending,
    /// They have arrived or been lost.
    Over,
    /// The peer is gone, and everything that it sent has been received.
    Gone,
}

/// A WRITE or READ that the host may carry out without the link.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// The peer.
    pub to: Destination,
    /// The sequence number that the peer must be expecting, and the MTU that it must agree with.
    pub psn: u32,
    /// See [`Transfer::psn`].
    pub mtu: Mtu,
    /// The peer's memory.
    pub remote: Remote,
    /// [`Access::REMOTE_WRITE`] or [`Access::REMOTE_READ`].
    pub need: Access,
    /// The number of bytes, at least one.
    pub len: u32,
    /// The local memory, unless the payload is inline.
    pub list: &'a [Sge],
    /// The payload, if it is inline.
    pub inline: &'a [u8],
    /// Only a plain copy will do. If the host declines, it is asked again without this.
    pub plain: bool,
}

/// A queue pair's counts. The first five are raised under the requester's lock, the next three under
/// the responder's, and the last by anybody.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Requests that succeeded.
    Requests,
    /// Their bytes, sent or written.
    BytesPushed,
    /// Their bytes, read.
    BytesPulled,
    /// Retransmissions after a loss or a timeout.
    Retries,
    /// Waits for the peer to post a receive.
    RnrWaits,
    /// The peer's requests that were carried out.
    Served,
    /// Their bytes, received or written.
    BytesAccepted,
    /// Their bytes, read.
    BytesReturned,
    /// Frames that were dropped.
    Drops,
}

impl Counter {
    /// The number of counters.
    pub const COUNT: usize = Self::Drops as usize + 1;
}

/// One queue pair's endpoint. Its methods are called with the queue pair's locks held, and must not
/// call back into it.
pub trait Host: Memory {
    /// What the host remembers of a machine's way to its peer. A reset or a new address forgets it.
    type Route: Default;

    /// The most payload that a frame to `to` can hold; at least
    /// [`BASE_PAYLOAD`](crate::frame::BASE_PAYLOAD).
    fn frame_size(&self, route: &mut Self::Route, to: Destination) -> u32;

    /// If frames become packets on a wire, the most bytes that a requester may have on their way.
    ///
    /// The peer may then be any card, so nothing is done that its packets cannot say, or that the
    /// standard leaves to its choice.
    fn wire_window(&self) -> Option<u32> {
        None
    }

    /// Sends a frame whose `len` bytes of payload `fill` writes.
    fn send(
        &self,
        route: &mut Self::Route,
        header: &Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Sent;

    /// The same, if it takes nothing but a copy. Otherwise the host is asked again, by [`Host::send`].
    fn send_at_once(
        &self,
        route: &mut Self::Route,
        header: Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> bool {
        self.send(route, &header, len, fill) == Sent::Done
    }

    /// Passes a response to a READ of an offered message on to
    /// [`QueuePair::send_offered`](crate::QueuePair::send_offered), if the host makes offers.
    fn send_offered(&self, _route: &mut Self::Route, _header: &Header, _: (Remote, usize)) -> Sent {
        Sent::Denied
    }

    /// Sends a frame without payload whenever there is room, even after the queue pair is gone.
    fn send_eventually(&self, route: &mut Self::Route, header: &Header);

    /// Whether frames to `to` take the same link as the last one did, and so stay in order with it.
    fn keeps_order(&self, route: &Self::Route, to: Destination) -> bool;

    /// Tries to carry out a transfer at once. If it says no, the link is used.
    fn shortcut(&self, route: &mut Self::Route, transfer: &Transfer<'_>) -> bool;

    /// Notes which frames have been sent so far.
    fn mark(&self, route: &mut Self::Route);

    /// What became of the marked frames.
    fn delivery(&self, route: &Self::Route) -> Delivery;

    /// Whether something between the two ends is holding frames back, in either direction. It is asked
    /// only when a timeout has run out.
    /// `awaited` is the oldest unacknowledged sequence number, which tells one wait from the next.
    fn is_held(&self, _route: &mut Self::Route, _awaited: u64) -> bool {
        false
    }

    /// The error with which a request that is being posted is to end, without being carried out. Only
    /// [`QueuePair::post_batch`](crate::QueuePair::post_batch) is sure to ask.
    #[inline(always)]
    fn doom_request(&self, _request: &SendRequest<'_>) -> Option<Status> {
        None
    }

    /// Whether a message is to find no receive. Only
    /// [`QueuePair::receive_other`](crate::QueuePair::receive_other) is sure to ask this, and the next.
    #[inline(always)]
    fn withhold_receive(&self, _header: &Header) -> bool {
        false
    }

    /// The error with which the receive that a message has taken is to end.
    #[inline(always)]
    fn doom_receive(&self, _header: &Header) -> Option<Status> {
        None
    }

    /// Shows the peer the acknowledgement that is due, in case this process never gets to send it.
    fn publish_ack(&self, psn: u32);

    /// What the peer has [published](Host::publish_ack), if it can be seen.
    fn published_ack(&self, route: &Self::Route, to: Destination) -> Option<u32>;

    /// Asks for a call of [`QueuePair::tick`](crate::QueuePair::tick) within `delay`. The ticks then
    /// go on until one returns `None`.
    fn tick_within(&self, delay: Duration);

    /// The same for the first of a run of ticks, which a host that loses no frame may put off.
    fn start_ticks(&self, period: Duration) {
        self.tick_within(period);
    }

    /// The time, on the clock that ticks use. It is asked for only when the peer is not ready, and for
    /// a sample of the requests.
    fn now(&self) -> Duration;

    /// The protection domain of the XRC shared receive queue `srq`, if this queue pair may use it.
    fn xrc_domain(&self, srq: u32) -> Option<u32>;

    /// Takes the next receive from the shared receive queue, which for XRC is the one numbered `srq`.
    fn take_shared(&self, srq: u32, into: &mut Receive) -> bool;

    /// Queues a send completion; false if the completion queue has overrun. Once it has been polled,
    /// [`Host::reaped`] returns `finished`.
    fn complete_send(&self, completion: Completion, finished: u32) -> bool;

    /// How many send requests the application knows to have finished, with wrap-around.
    fn reaped(&self) -> u32;

    /// Queues a receive completion, for XRC on the queue of `srq`; false if it has overrun.
    fn complete_receive(&self, completion: Completion, srq: u32, solicited: bool) -> bool;

    /// The same for several that succeeded, and were not solicited. Returns how many there was room for.
    fn complete_receives(&self, completions: impl Iterator<Item = Completion>) -> usize {
        completions.take_while(|completion| self.complete_receive(*completion, 0, false)).count()
    }

    /// Reports an event.
    fn event(&self, event: Event);

    /// Reports what has gone wrong, before the peer or the application can learn of it.
    fn mishap(&self, _route: &Self::Route, _mishap: Mishap<'_>) {}

    /// Reports new attributes or a new state. A reset discards the queue pair's unpolled completions
    /// and returns [`Host::reaped`] to zero.
    fn changed(&self, attributes: &Attributes);

    /// Adds to a counter.
    fn count(&self, counter: Counter, amount: u64);

    /// Reports how long a request took from its post to its completion. It stands for `requests` of them.
    fn note_latency(&self, _time: Duration, _requests: u32) {}

    /// The port's GID.
    fn gid(&self) -> Gid;
}

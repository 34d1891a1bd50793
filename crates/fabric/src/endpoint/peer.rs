//! Another endpoint, as this one reaches it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cordage_link::inbox::Inbox;
use cordage_link::mailbox::Mailbox;
use cordage_link::outbound::Outbound;
use cordage_link::{Door, EndpointId, clock};
use cordage_ring::{BiasedLock, Segment, Watch};
use cordage_transport::Lock;
use rustix::process::Pid;

use crate::dial::Acquaintance;
use crate::memory::mappable::Mapped;

/// A lane is busy when this many frames, each 256 bytes counting as one, pass within [`BUSY_WITHIN`].
const BUSY: usize = 64;
const BUSY_WITHIN: Duration = Duration::from_secs(1);

/// The link to a peer, and those who use it.
#[derive(Default)]
pub(crate) struct Sending {
    pub(crate) link: Outbound,
    /// The lane that has been claimed for it, behind the link's door.
    pub(super) lane: Option<usize>,
    /// The queue pairs that have something to send, in the order in which they will be served.
    pub(crate) waiting: VecDeque<u32>,
    heat: usize,
    warm_since: Duration,
    /// The lane is busy, and a dedicated ring or a gate should be made.
    pub(super) wants_dedicated: bool,
    /// What had been written, and what had been read, when the progress thread last looked.
    pub(super) seen: (u64, u64),
    /// The bytes a second that it carried between the last two looks.
    pub(super) rate: u64,
    /// It has stopped reading, so datagrams for it are dropped and those for others get through.
    pub(crate) deaf: bool,
    /// Nothing more is pushed until the peer has read the link, which then moves to the daemon.
    pub(crate) closing: bool,
    /// For a gate: the frames pushed since the application last polled, and those not yet sent. For a
    /// ring, `batched` says that a fence is owed.
    pub(super) burst: u32,
    pub(super) batched: u32,
}

impl Sending {
    /// Appends a small record, or keeps it until there is room and the link is open.
    pub(super) fn push_or_keep(&mut self, tag: u8, bytes: &[u8]) {
        match self.closing {
            true => self.link.keep(tag, bytes),
            false => self.link.push_or_keep(tag, bytes),
        }
    }

    /// Notes a frame on the lane, and returns whether that has made the lane busy.
    pub(super) fn warm(&mut self, len: usize) -> bool {
        self.heat += 1 + len / 256;
        if self.heat < BUSY || self.wants_dedicated {
            return false;
        }
        let now = clock::now();
        self.wants_dedicated = (self.warm_since..self.warm_since + BUSY_WITHIN).contains(&now);
        (self.heat, self.warm_since) = (0, self.warm_since.max(now));
        self.wants_dedicated
    }

    /// Asks for no dedicated ring before `time`.
    pub(super) fn stay_on_lane(&mut self, time: Duration) {
        (self.warm_since, self.wants_dedicated) = (time, false);
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.link.has_kept() || self.link.retry_at().is_some() || !self.waiting.is_empty()
    }
}

pub(crate) struct Peer {
    pub(crate) id: EndpointId,
    pub(crate) lid: u16,
    /// Its place in this endpoint's table of peers.
    pub(super) slot: usize,
    /// Its inbox and doorbell, if policy lets this endpoint have them.
    pub(crate) neighbour: OnceLock<Arc<Door>>,
    /// Its mailbox, if it was known by that first.
    pub(crate) mailbox: Option<Mailbox>,
    pub(super) met: Duration,
    pub(crate) sending: BiasedLock<Sending>,
    /// Its lifeline. `None` under a daemon, if it is this endpoint itself, or once it has ended.
    pub(super) watch: Lock<Option<Watch>>,
    /// Whether its pulse says when it has ended. Under a daemon, frames may be on their way even then.
    by_pulse: bool,
    /// The daemon has said that it has ended.
    pub(super) ended: AtomicBool,
    /// It has ended, and everything that it sent has been received.
    gone: AtomicBool,
    /// Our lane in its own inbox, if we have had one.
    pub(crate) direct_lane: OnceLock<usize>,
    /// Its process, if a trial has shown that this one may copy to and from it.
    pub(crate) process: OnceLock<Option<Pid>>,
    pub(crate) mapped: BiasedLock<Mapped>,
    /// Until this time it counts as not polling, whatever its lease says; zero for never.
    pub(crate) passive_until: AtomicU64,
    /// Its inbox, if it is no neighbour but has shared that for its XRC targets.
    pub(crate) shared_inbox: OnceLock<Arc<Segment<Inbox>>>,
    pub(crate) acquaintance: Lock<Option<Acquaintance>>,
}

impl Peer {
    pub(super) fn new(
        id: EndpointId,
        lid: u16,
        slot: usize,
        neighbour: Option<Arc<Door>>,
        watch: Option<Watch>,
    ) -> Self {
        Self {
            id,
            lid,
            slot,
            neighbour: neighbour.map_or_else(OnceLock::new, OnceLock::from),
            mailbox: None,
            met: clock::now(),
            sending: BiasedLock::default(),
            by_pulse: watch.is_some(),
            watch: Lock::new(watch),
            ended: false.into(),
            gone: false.into(),
            direct_lane: OnceLock::new(),
            process: OnceLock::new(),
            mapped: BiasedLock::default(),
            passive_until: 0.into(),
            shared_inbox: OnceLock::new(),
            acquaintance: Lock::default(),
        }
    }

    /// Whether its application is polling, or may be for all that can be seen from here.
    #[inline]
    pub(crate) fn may_be_attended(&self) -> bool {
        self.neighbour.get().is_none_or(|door| door.is_attended())
    }

    #[inline]
    pub(crate) fn has_stopped(&self) -> bool {
        let pulse_stopped = |door: &Arc<Door>| self.by_pulse && door.inbox.head.pulse.has_stopped();
        self.ended.load(Ordering::Acquire)
            || self.neighbour.get().is_some_and(pulse_stopped)
            || self.mailbox.as_ref().is_some_and(Mailbox::has_stopped)
    }

    #[inline]
    pub(crate) fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Acquire)
    }

    pub(super) fn set_gone(&self) {
        self.gone.store(true, Ordering::Release);
    }
}

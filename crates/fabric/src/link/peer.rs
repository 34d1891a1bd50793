//! Another endpoint, as this one reaches it.

use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cordage_ring::{Bell, Ringer, Segment, Watch};
use cordage_transport::Lock;
use rustix::process::Pid;

use super::outbound::Outbound;
use crate::shared::EndpointId;
use crate::shared::inbox::Inbox;

pub(crate) struct Peer {
    pub(crate) id: EndpointId,
    /// Its place in this endpoint's table of peers.
    pub(crate) slot: usize,
    pub(crate) inbox: Arc<Segment<Inbox>>,
    pub(crate) outbound: Lock<Outbound>,
    bell: Bell,
    ringer: Ringer,
    /// `None` if the peer is this endpoint itself, or once it has ended.
    pub(crate) watch: Lock<Option<Watch>>,
    /// It has ended, and everything that it sent has been received.
    gone: AtomicBool,
    /// Our lane in its inbox, once we have one.
    pub(crate) lane: OnceLock<usize>,
    /// Its process, if a trial has shown that this one may copy to and from it.
    pub(crate) process: OnceLock<Option<Pid>>,
    /// Until this time it counts as not polling, whatever its lease says; zero for never.
    pub(crate) passive_until: AtomicU64,
}

impl Peer {
    pub(crate) fn new(
        id: EndpointId,
        slot: usize,
        inbox: Arc<Segment<Inbox>>,
        bell: Bell,
        watch: Option<Watch>,
    ) -> Self {
        Self {
            id,
            slot,
            inbox,
            outbound: Lock::default(),
            bell,
            ringer: Ringer::default(),
            watch: Lock::new(watch),
            gone: false.into(),
            lane: OnceLock::new(),
            process: OnceLock::new(),
            passive_until: 0.into(),
        }
    }

    /// Wakes it if it is asleep, after something has been published for it.
    #[inline]
    pub(crate) fn notify(&self) {
        if self.ringer.must_ring(&self.inbox.head.attention) {
            self.bell.ring();
        }
    }

    /// Wakes its progress thread even if its application holds the lease.
    pub(crate) fn nudge(&self) {
        self.bell.ring();
    }

    #[inline]
    pub(crate) fn is_attended(&self) -> bool {
        self.inbox.head.attention.is_attended()
    }

    #[inline]
    pub(crate) fn has_stopped(&self) -> bool {
        self.inbox.head.pulse.has_stopped()
    }

    #[inline]
    pub(crate) fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Acquire)
    }

    pub(crate) fn set_gone(&self) {
        self.gone.store(true, Ordering::Release);
    }
}

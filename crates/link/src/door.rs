//! An inbox and its reader's doorbell.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_ring::{Bell, Ringer, Segment};

use crate::EndpointId;
use crate::inbox::Inbox;

/// The way in to somebody who reads an inbox: an endpoint, or the daemon.
pub struct Door {
    pub inbox: Arc<Segment<Inbox>>,
    bell: Bell,
    ringer: Ringer,
}

impl Door {
    pub fn new(inbox: Arc<Segment<Inbox>>, bell: Bell) -> Self {
        Self { inbox, bell, ringer: Ringer::default() }
    }

    /// Wakes the reader if it is asleep, after something has been published for it.
    #[inline(always)]
    pub fn notify(&self) {
        if self.ringer.must_ring(&self.inbox.head.attention) {
            self.bell.ring();
        }
    }

    /// The same without waiting for what was published to become visible. The caller owes a
    /// [`Door::notify`].
    #[inline(always)]
    pub fn hint(&self) {
        if self.ringer.sees_nap(&self.inbox.head.attention) {
            self.bell.ring();
        }
    }

    /// Wakes the reader whatever it says of itself.
    pub fn ring(&self) {
        self.bell.ring();
    }

    /// Makes a dedicated ring that nobody uses any more free to claim.
    pub fn free_dedicated(&self, slot: usize) {
        self.inbox.discard(&self.inbox.dedicated[slot].0);
        self.inbox.head.dedicated_controls[slot].reset();
        self.inbox.head.pool.note_demotion();
        self.inbox.head.dedicated_owners[slot].store(0, Ordering::Release);
    }

    /// The same for a lane that has had memory, and for its owner's dedicated rings.
    pub fn free_lane(&self, lane: usize, owner: EndpointId) {
        let head = &self.inbox.head;
        let owned =
            |slot: &usize| head.dedicated_owners[*slot].load(Ordering::Acquire) == owner.get();
        (0..head.dedicated_owners.len()).filter(owned).for_each(|slot| self.free_dedicated(slot));
        self.inbox.lanes[lane].control.reset();
        self.inbox.discard(&self.inbox.lanes[lane].data);
        head.copying[lane].store(0, Ordering::Release);
        head.lane_owners[lane].store(0, Ordering::Release);
    }

    pub fn bell(&self) -> &Bell {
        &self.bell
    }

    #[inline]
    pub fn is_attended(&self) -> bool {
        self.inbox.head.attention.is_attended()
    }
}

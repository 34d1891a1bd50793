//! An inbox's dedicated rings as a pool: how many may be in use, and who gets one when all are.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::EndpointId;
use crate::inbox::{self, DEDICATED, DEDICATED_BYTES, Inbox, LANE_BYTES};

/// The budget that allows every ring.
pub const MAX_BUDGET: u64 = (DEDICATED * DEDICATED_BYTES) as u64;
/// A link gives up its ring for one that carries this many times as much on its lane.
const MARGIN: u64 = 4;

#[repr(C)]
pub struct Pool {
    /// How many of the rings the budget rules out.
    withheld: AtomicU32,
    promotions: AtomicU64,
    demotions: AtomicU64,
    /// The bytes a second of the busiest link that has found no ring free, until one gives way.
    bid: AtomicU64,
}

impl Pool {
    pub fn set_budget(&self, bytes: u64) {
        let withheld = (MAX_BUDGET - bytes.min(MAX_BUDGET)).div_ceil(DEDICATED_BYTES as u64);
        self.withheld.store(withheld as u32, Ordering::Relaxed);
    }

    fn rings(&self) -> usize {
        DEDICATED.saturating_sub(self.withheld.load(Ordering::Relaxed) as usize)
    }

    /// Says that a link with this rate wants a ring.
    pub fn bid(&self, rate: u64) {
        self.bid.fetch_max(rate, Ordering::Relaxed);
    }

    /// Whether a link with this rate is to give up its ring. One bid moves one link.
    pub fn gives_way(&self, rate: u64) -> bool {
        let outbids = |bid: u64| (bid / MARGIN > rate).then_some(0);
        self.bid.fetch_update(Ordering::Relaxed, Ordering::Relaxed, outbids).is_ok()
    }

    pub(crate) fn note_demotion(&self) {
        self.demotions.fetch_add(1, Ordering::Relaxed);
    }
}

impl Inbox {
    /// Claims a dedicated ring, if the budget allows one more.
    pub fn claim_dedicated(&self, owner: EndpointId) -> Option<usize> {
        let pool = &self.head.pool;
        let slot = inbox::claim(&self.head.dedicated_owners[..pool.rings()], owner)?;
        pool.promotions.fetch_add(1, Ordering::Relaxed);
        pool.bid.store(0, Ordering::Relaxed);
        Some(slot)
    }
}

/// The memory of the links into an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolStatus {
    /// The most that its dedicated rings may take.
    pub budget_bytes: u64,
    /// What they take now.
    pub ring_bytes: u64,
    /// What its lanes take.
    pub lane_bytes: u64,
    /// The times that a link was given a dedicated ring.
    pub promotions: u64,
    /// The times that one that had been used was freed.
    pub demotions: u64,
}

impl PoolStatus {
    pub(crate) fn of(inbox: &Inbox) -> Self {
        let (pool, owners) = (&inbox.head.pool, inbox.head.dedicated_owners.iter());
        let rings = owners.filter(|owner| owner.load(Ordering::Relaxed) != 0).count();
        Self {
            budget_bytes: (pool.rings() * DEDICATED_BYTES) as u64,
            ring_bytes: (rings * DEDICATED_BYTES) as u64,
            lane_bytes: (inbox.senders().count() * LANE_BYTES) as u64,
            promotions: pool.promotions.load(Ordering::Relaxed),
            demotions: pool.demotions.load(Ordering::Relaxed),
        }
    }
}

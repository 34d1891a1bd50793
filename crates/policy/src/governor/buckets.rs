//! Setting a bucket while frames are being charged to it.

use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::config::Rate;
use crate::tables::{Bucket, COST_SHIFT, TICK_SHIFT};

/// No debt or lease is longer, so times in a bucket never come near their wrap.
pub(super) const DAY_NS: u64 = 86_400 * 1_000_000_000;

impl Bucket {
    /// Sets the rate, of which `scale` make one unit that frames are charged in.
    ///
    /// The bucket stays as full as it was, in proportion, and what was drawn beyond the burst is owed
    /// at the new rate. So a change neither refills it nor turns a fast rate's burst into a long stall.
    pub(super) fn set(&self, now: u64, rate: Option<Rate>, scale: u64) {
        let Some(rate) = rate else { return self.cost.store(0, Release) };
        let second = 1_000_000_000_u128 << (TICK_SHIFT + COST_SHIFT);
        let cost = (second * u128::from(scale)).div_ceil(rate.per_second.into());
        let tolerance = (cost * u128::from(rate.burst)) >> COST_SHIFT;

        let tick = now << TICK_SHIFT;
        let old_cost = u128::from(self.cost.load(Relaxed));
        if old_cost == 0 {
            self.due.store(tick, Relaxed);
        } else if let Ok(debt) = u128::try_from(self.debt(tick)) {
            let old_tolerance = u128::from(self.tolerance.load(Relaxed));
            let within = debt.min(old_tolerance);
            let new = within * tolerance / old_tolerance.max(1) + (debt - within) * cost / old_cost;
            let new = new.min((DAY_NS << TICK_SHIFT).into());
            self.due.fetch_add(new.wrapping_sub(debt) as u64, Relaxed);
        }
        self.tolerance.store(tolerance as u64, Relaxed);
        self.cost.store(cost as u64, Release);
    }

    fn debt(&self, tick: u64) -> i64 {
        self.due.load(Relaxed).wrapping_sub(tick) as i64
    }

    /// Brings an idle bucket's time forward before the wrap can make it look like a debt. The last
    /// call was `lapse` ago.
    pub(super) fn catch_up(&self, now: u64, lapse: u64) {
        let (tick, due) = (now << TICK_SHIFT, self.due.load(Relaxed));
        if lapse > 2 * DAY_NS || (due.wrapping_sub(tick) as i64) < -((DAY_NS << TICK_SHIFT) as i64)
        {
            // If this fails, a frame has just done the same.
            let _ = self.due.compare_exchange(due, tick, Relaxed, Relaxed);
        }
    }
}

//! Charging a tenant for what its processes say that they have posted to real devices.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

use super::buckets::DAY_NS;
use super::{Governor, Refusal, Seat, State};
use crate::tables::{Bucket, COST_SHIFT, RECHECK_NS, TICK_SHIFT, Tables};

/// A process may post this much of a rate before it reports again.
const ADVANCE_NS: u64 = 1_000_000;

impl Bucket {
    /// Charges any amount. The debt stops at a day, so that no claim can make it wrap into credit.
    fn charge_claim(&self, tick: u64, units: u64) {
        let ticks = (u128::from(self.cost.load(Relaxed)) * u128::from(units)) >> COST_SHIFT;
        if ticks > 0 {
            let _ = self.due.fetch_update(Relaxed, Relaxed, |due| {
                let debt = (due.wrapping_sub(tick) as i64).max(0) as u128;
                Some(tick.wrapping_add((debt + ticks).min((DAY_NS << TICK_SHIFT).into()) as u64))
            });
        }
    }

    fn advance(&self) -> u64 {
        let ticks = ADVANCE_NS << (TICK_SHIFT + COST_SHIFT);
        ticks.checked_div(self.cost.load(Relaxed)).map_or(u64::MAX, |units| units.max(1))
    }
}

impl<T: Deref<Target = Tables>> Governor<T> {
    /// Charges an endpoint's tenant for messages and bytes that have been posted. Returns the
    /// nanoseconds to wait before asking again, or else zero and how many more of each may follow.
    pub fn spend(&self, now: u64, seat: Seat, used: [u64; 2]) -> Result<(u64, [u64; 2]), Refusal> {
        let limits = &self.tables.limits[self.endpoint(seat)?.tenant];
        let (buckets, tick) = ([&limits.messages, &limits.bytes], now << TICK_SHIFT);
        buckets.iter().zip(used).for_each(|(bucket, units)| bucket.charge_claim(tick, units));
        if self.state(seat)? != State::Running {
            return Ok((RECHECK_NS, [0; 2]));
        }
        let delay = buckets[0].delay(tick, 1).max(buckets[1].delay(tick, 1));
        if delay == 0 {
            return Ok((0, buckets.map(Bucket::advance)));
        }
        self.tables.counters[seat.slot as usize].throttled.fetch_add(1, Relaxed);
        Ok((delay.min(RECHECK_NS), [0; 2]))
    }
}

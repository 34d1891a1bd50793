//! Weighted shares of a capped device.
//!
//! What tenants are measured to want is met by water-filling, the latency class first. A tenant that
//! wants less than its weight's worth is lent out, but keeps the right to that much, so it can start at
//! once. Until the next measurement the device is then overdrawn, and the periods that follow repay it.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

use super::Governor;
use crate::config::{BURST_NS, MIN_RATE, Priority, Rate};
use crate::tables::{TENANTS, Tables};

/// The time between measurements.
const PERIOD_NS: u64 = 10_000_000;
/// The same while nothing is sent.
const QUIET_PERIOD_NS: u64 = 50_000_000;
/// An overdraft is repaid at the pace that would clear it in this time.
const REPAYMENT_SECONDS: f64 = 0.04;
/// How far a tenant may grow in a period without having to wait.
const HEADROOM: f64 = 1.25;
/// The part of the device that the latency class cannot take from the others.
const RESERVE: f64 = 0.05;

#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    /// The tenant's count of bytes at the last measurement.
    bytes: u64,
    /// Bits a second. Infinite if it had to wait for its share.
    rate: f64,
}

#[derive(Default)]
pub(super) struct Device {
    /// When demand was last measured, while tenants compete.
    measured: Option<u64>,
    /// The bits sent beyond the cap. Negative if tenants waited while some of the cap went unused.
    overdraft: f64,
}

struct Claim {
    index: usize,
    weight: f64,
    demand: f64,
}

/// The rate for a weight of one at which the claims use up the budget; infinite if all are met.
fn water_level(claims: &mut [Claim], mut budget: f64) -> f64 {
    claims.sort_by(|a, b| (a.demand / a.weight).total_cmp(&(b.demand / b.weight)));
    let mut weights: f64 = claims.iter().map(|claim| claim.weight).sum();
    for claim in claims {
        if claim.demand / claim.weight > budget / weights {
            return budget / weights;
        }
        budget -= claim.demand;
        weights -= claim.weight;
    }
    f64::INFINITY
}

impl<T: Deref<Target = Tables>> Governor<T> {
    /// Measures demand and divides the device anew. Returns when to call again; calling sooner is
    /// harmless. `None` means that nobody competes, until the next `admit` or `apply`.
    pub fn rebalance(&mut self, now: u64) -> Option<u64> {
        let (cap, last) = (self.config.device.rate? as f64, self.device.measured?);
        if now < last + PERIOD_NS {
            return Some(last + PERIOD_NS);
        }
        let seconds = (now - last) as f64 / 1e9;
        let (bits, waited) = self.measure(seconds);
        let least = if waited { -cap * PERIOD_NS as f64 / 1e9 } else { 0.0 };
        self.device.overdraft = (self.device.overdraft + bits - cap * seconds).clamp(least, cap);
        self.device.measured = Some(now);
        self.divide(now);
        Some(now + if bits == 0.0 && !waited { QUIET_PERIOD_NS } else { PERIOD_NS })
    }

    /// Notes each tenant's demand. Returns the bits sent by all, and whether any waited for its share.
    fn measure(&mut self, seconds: f64) -> (f64, bool) {
        let mut counts = [0_u64; TENANTS];
        for (&slot, endpoint) in &self.endpoints {
            let bytes = self.tables.counters[slot as usize].bytes.load(Relaxed);
            counts[endpoint.tenant] += bytes.wrapping_sub(endpoint.baseline.bytes);
        }
        let (mut total, mut any_waited) = (0.0, false);
        for (index, tenant) in self.tenants.iter_mut().enumerate() {
            let Some(tenant) = tenant else { continue };
            let bytes = tenant.retired.bytes.wrapping_add(counts[index]);
            let bits = bytes.wrapping_sub(tenant.demand.bytes) as f64 * 8.0;
            let waited = self.tables.limits[index].share.waited.swap(0, Relaxed) != 0;
            let rate = if waited { f64::INFINITY } else { bits / seconds };
            tenant.demand = Demand { bytes, rate };
            total += bits;
            any_waited |= waited;
        }
        (total, any_waited)
    }

    /// Sets the share of every tenant that has endpoints, by the last measurement.
    pub(super) fn divide(&mut self, now: u64) {
        let Some(cap) = self.config.device.rate else {
            self.device = Device::default();
            return self.tables.limits.iter().for_each(|limits| limits.share.set(now, None, 8));
        };
        if self.each_tenant().filter(|(_, tenant)| tenant.endpoints > 0).count() < 2 {
            self.device = Device::default();
        } else if self.device.measured.is_none() {
            // What was sent before the competition began is not held against it.
            self.measure(f64::INFINITY);
            self.device.measured = Some(now);
        }
        let capacity =
            (cap as f64 - self.device.overdraft / REPAYMENT_SECONDS).max(cap as f64 / 10.0);
        let (mut first, mut rest) = (self.claims(Priority::Latency), self.claims(Priority::Normal));
        let reserve = capacity * RESERVE;
        let wanted: f64 = rest.iter().map(|claim| claim.demand).sum();
        let taken = self.allot(now, &mut first, capacity - wanted.min(reserve));
        self.allot(now, &mut rest, (capacity - taken).max(reserve));
    }

    fn claims(&self, class: Priority) -> Vec<Claim> {
        let members =
            self.each_tenant().filter(|(_, it)| it.endpoints > 0 && it.policy.priority == class);
        let claims = members.map(|(index, tenant)| {
            let limit = tenant.policy.rate.map_or(f64::INFINITY, |rate| rate.per_second as f64);
            Claim {
                index,
                weight: tenant.policy.weight.into(),
                demand: tenant.demand.rate.min(limit),
            }
        });
        claims.collect()
    }

    /// Divides a budget within a class, and returns how much of it is expected to be used.
    fn allot(&self, now: u64, claims: &mut [Claim], budget: f64) -> f64 {
        let level = water_level(claims, budget);
        let weights: f64 = claims.iter().map(|claim| claim.weight).sum();
        let used: f64 = claims.iter().map(|claim| claim.demand.min(level * claim.weight)).sum();
        for claim in claims {
            let part = claim.weight / weights;
            let wish = (claim.demand * HEADROOM + (budget - used) * part).max(budget * part);
            let per_second = (wish.min(level * claim.weight).min(budget) as u64).max(MIN_RATE);
            let burst = per_second.div_ceil(8 * (1_000_000_000 / BURST_NS));
            self.tables.limits[claim.index].share.set(now, Some(Rate { per_second, burst }), 8);
        }
        used
    }
}

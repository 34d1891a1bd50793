//! Whose frames leave the host next.
//!
//! Within a class this is start-time fair queueing: each tenant has a virtual time, which its bytes
//! advance by less the greater its weight, and the earliest goes first. The latency class goes before
//! the other. With a rate for the way out, the queue forms here, where that order holds, and not in the
//! network.

use cordage_policy::tables::TENANTS;

use crate::MILLISECOND;

/// What the rate lets pass at once, so that a daemon that wakes late loses nothing.
const BURST: u64 = 4 * MILLISECOND;
/// The latency class leaves one part in this many of the rate to the others.
const RESERVE: u64 = 20;

/// A tenant's standing.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub(super) tenant: u8,
    pub(super) weight: u32,
    pub(super) urgent: bool,
}

pub(super) struct Shares {
    /// Bits a second.
    pub(super) rate: Option<u64>,
    /// When all that has left is paid for, and the same for the latency class alone.
    due: [u64; 2],
    /// By class: the virtual time of whoever was last at the front.
    clocks: [u128; 2],
    times: Vec<u128>,
}

impl Default for Shares {
    fn default() -> Self {
        Self { rate: None, due: [0; 2], clocks: [0; 2], times: vec![0; TENANTS] }
    }
}

impl Shares {
    /// Its place in the line. A tenant earns nothing while it is silent.
    pub(super) fn rank(&self, claim: Claim) -> (bool, u128) {
        let time = self.times[usize::from(claim.tenant)];
        (!claim.urgent, time.max(self.clocks[usize::from(claim.urgent)]))
    }

    /// Notes that it is the first in line that has something to send, and room for it.
    pub(super) fn lead(&mut self, claim: Claim, rank: (bool, u128)) {
        self.clocks[usize::from(claim.urgent)] = rank.1;
    }

    /// When the rate next lets a frame of its class leave.
    pub(super) fn allowed_at(&self, claim: Claim) -> u64 {
        self.due[usize::from(claim.urgent)].saturating_sub(BURST)
    }

    #[inline]
    pub(super) fn charge(&mut self, now: u64, claim: Claim, bytes: usize) {
        let cost = (bytes as u64) << 16;
        self.times[usize::from(claim.tenant)] =
            self.rank(claim).1 + u128::from(cost / u64::from(claim.weight));
        let Some(rate) = self.rate else { return };
        let nanos = (bytes as u64 * 8_000_000_000).div_ceil(rate);
        self.due[0] = self.due[0].max(now) + nanos;
        if claim.urgent {
            self.due[1] = self.due[1].max(now) + nanos * RESERVE / (RESERVE - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The megabytes that tenants get in a second at 800 Mbit/s. Each always has more, from its start on.
    fn compete(tenants: &[(u32, bool, u64)]) -> Vec<u64> {
        let mut shares = Shares { rate: Some(800_000_000), ..Shares::default() };
        let mut sent = vec![0; tenants.len()];
        for now in (0..1000 * MILLISECOND).step_by(50_000) {
            loop {
                let present = tenants.iter().enumerate().filter(|(_, it)| it.2 <= now);
                let claims = present.map(|(at, &(weight, urgent, _))| Claim {
                    tenant: at as u8,
                    weight,
                    urgent,
                });
                let allowed = claims.filter(|claim| shares.allowed_at(*claim) <= now);
                let Some(claim) = allowed.min_by_key(|claim| shares.rank(*claim)) else { break };
                shares.lead(claim, shares.rank(claim));
                shares.charge(now, claim, 10_000);
                sent[usize::from(claim.tenant)] += 10_000;
            }
        }
        sent.into_iter().map(|bytes: u64| (bytes + 500_000) / 1_000_000).collect()
    }

    #[test]
    fn the_rate_is_divided_by_weight_and_class_and_silence_earns_nothing() {
        assert_eq!(compete(&[(1, false, 0), (3, false, 0)]), [25, 75]);
        assert_eq!(compete(&[(1, false, 0), (1, false, 500 * MILLISECOND)]), [75, 25]);
        assert_eq!(compete(&[(100, false, 0), (1, true, 0)]), [5, 95]);
    }
}

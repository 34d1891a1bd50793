//! Histograms of the time from a request's post to its completion.
//!
//! Requesters time only some requests, and count each for all those that they skipped.

use std::ops::AddAssign;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The buckets' upper bounds in nanoseconds: ten a decade from 100 ns, and five from 1 ms to 10 s.
const BOUNDS: [u64; 61] = {
    const FINE: [u64; 10] = [100, 125, 150, 200, 250, 300, 400, 500, 600, 800];
    const COARSE: [u64; 5] = [100, 150, 250, 500, 750];
    let (mut bounds, mut index) = ([0; 61], 0);
    while index < bounds.len() {
        bounds[index] = match index.checked_sub(40) {
            None => FINE[index % 10] * 10u64.pow(index as u32 / 10),
            Some(beyond) => COARSE[beyond % 5] * 10u64.pow(4 + beyond as u32 / 5),
        };
        index += 1;
    }
    bounds
};
/// The last has no bound.
const BUCKETS: usize = BOUNDS.len() + 1;

fn bucket(nanos: u64) -> usize {
    BOUNDS.partition_point(|bound| *bound < nanos)
}

/// A queue pair's, whose counts wrap around. It shares no cache line with what every message writes.
#[repr(C, align(64))]
pub struct Recent([AtomicU32; BUCKETS]);

impl Recent {
    pub fn add(&self, nanos: u64, requests: u32) {
        self.0[bucket(nanos)].fetch_add(requests, Relaxed);
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|count| count.store(0, Relaxed));
    }

    pub fn read(&self) -> Latency {
        Latency::new(self.0.each_ref().map(|count| count.load(Relaxed).into()), 0)
    }
}

/// An endpoint's, or that of many.
#[repr(C, align(64))]
pub struct Lasting {
    counts: [AtomicU64; BUCKETS],
    micros: AtomicU64,
}

impl Lasting {
    pub fn add(&self, nanos: u64, requests: u32) {
        self.counts[bucket(nanos)].fetch_add(requests.into(), Relaxed);
        self.micros
            .fetch_add(nanos.saturating_mul(requests.into()).saturating_add(500) / 1000, Relaxed);
    }

    /// Moves `other`'s counts here.
    pub fn absorb(&self, other: &Self) {
        let pairs = self.counts.iter().zip(&other.counts).chain([(&self.micros, &other.micros)]);
        pairs.for_each(|(total, count)| _ = total.fetch_add(count.swap(0, Relaxed), Relaxed));
    }

    pub fn read(&self) -> Latency {
        let counts = self.counts.each_ref().map(|count| count.load(Relaxed));
        Latency::new(counts, self.micros.load(Relaxed))
    }
}

/// How long signalled requests on reliable queue pairs took from their post to their completion,
/// estimated from a sample of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latency {
    /// By bucket, without the empty ones at the end.
    counts: Vec<u64>,
    micros: u64,
}

impl Latency {
    fn new(counts: [u64; BUCKETS], micros: u64) -> Self {
        let len = counts.iter().rposition(|count| *count != 0).map_or(0, |last| last + 1);
        Self { counts: counts[..len].to_vec(), micros }
    }

    fn at(&self, bucket: usize) -> u64 {
        self.counts.get(bucket).copied().unwrap_or(0)
    }

    fn before(&self, end: usize) -> u64 {
        self.counts.iter().take(end).fold(0, |sum, count| sum.saturating_add(*count))
    }

    /// The number of requests.
    pub fn count(&self) -> u64 {
        self.before(BUCKETS)
    }

    /// Their times together. A queue pair does not keep this.
    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.micros)
    }

    /// How many took no longer than `time`. It is exact for 1, 2.5 and 5 in each decade from 100 ns to 10 s.
    pub fn within(&self, time: Duration) -> u64 {
        self.before(BOUNDS.partition_point(|bound| u128::from(*bound) <= time.as_nanos()))
    }

    /// The time within which `share` of them completed, if there were any.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let mut rank = share * self.count() as f64;
        let mut used = (0..BUCKETS).filter(|bucket| self.at(*bucket) != 0).peekable();
        while let Some(bucket) = used.next() {
            let count = self.at(bucket) as f64;
            if rank <= count || used.peek().is_none() {
                let low = bucket.checked_sub(1).map_or(0, |below| BOUNDS[below]);
                let width = BOUNDS.get(bucket).map_or(0, |high| high - low) as f64;
                return Some(Duration::from_nanos(low + (width * (rank / count).min(1.0)) as u64));
            }
            rank -= count;
        }
        None
    }

    /// The requests that have been added since an `earlier` reading.
    pub fn since(&self, earlier: &Self) -> Self {
        let added = |bucket| match (self.at(bucket), earlier.at(bucket)) {
            (now, then) if now >= then => now - then,
            // A queue pair's count has wrapped around. Any other fall is a new beginning.
            (now, then @ 0x8000_0000..=0xffff_ffff) => now + (1 << 32) - then,
            (now, _) => now,
        };
        Self::new(std::array::from_fn(added), self.micros.saturating_sub(earlier.micros))
    }
}

impl AddAssign<&Self> for Latency {
    fn add_assign(&mut self, other: &Self) {
        let counts = std::array::from_fn(|bucket| self.at(bucket).wrapping_add(other.at(bucket)));
        *self = Self::new(counts, self.micros.wrapping_add(other.micros));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(samples: impl IntoIterator<Item = (u64, u32)>) -> Latency {
        let shared = Lasting { counts: [const { AtomicU64::new(0) }; BUCKETS], micros: 0.into() };
        samples.into_iter().for_each(|(nanos, requests)| shared.add(nanos, requests));
        shared.read()
    }

    #[test]
    fn quantiles_of_an_even_spread_are_close() {
        assert!(BOUNDS.is_sorted() && BOUNDS[60] == 10_000_000_000);
        let latency = of((1..=10_000).map(|step| (step * 10, 1)));
        for share in [0.01, 0.5, 0.99, 1.0] {
            let found = latency.quantile(share).unwrap().as_nanos() as f64;
            assert!((found / (share * 1e5) - 1.0).abs() < 0.01, "{share}: {found}");
        }
        assert_eq!(latency.within(Duration::from_micros(25)), 2500);
        assert_eq!(Latency::default().quantile(0.5), None);
    }

    #[test]
    fn a_sample_counts_for_the_requests_that_it_stands_for() {
        let latency = of([(1000, 995), (u64::MAX, 5)]);
        assert!(latency.quantile(0.99).unwrap() <= Duration::from_micros(1));
        assert_eq!(latency.quantile(0.999), Some(Duration::from_secs(10)));
    }

    #[test]
    fn a_difference_survives_a_wrap() {
        let recent = Recent([const { AtomicU32::new(0) }; BUCKETS]);
        recent.add(500, u32::MAX - 2);
        let earlier = recent.read();
        recent.add(500, 10);
        assert_eq!(recent.read().since(&earlier).count(), 10);
    }
}

//! When a waiter spins, and for how long.

use std::time::Duration;

use crate::now;

/// Longer than a sleeping peer takes to wake and answer, or two sleepers would never both be awake.
const LONGEST: Duration = Duration::from_micros(150);
/// The time between two looks at the kernel, each of which also offers the core to others.
const STRIDE: Duration = Duration::from_micros(10);
/// A yield that takes this long has let another thread run.
const CROWDED: Duration = Duration::from_micros(2);
/// One that takes this long has given a whole time slice to a program that computes.
const SLOW: Duration = Duration::from_millis(1);
/// Two of those so close together are no accident, and stop spinning for a while.
const SLOW_WITHIN: Duration = Duration::from_millis(20);
const SLEEPY_FOR: Duration = Duration::from_millis(100);
/// Each spin in vain doubles the number of waits that go without, up to this.
const MOST_SKIPPED: u32 = 127;

/// What a thread has learned about whether spinning pays.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    skip: u32,
    penalty: u32,
    crowded: bool,
    last_slow: Duration,
    sleepy_until: Duration,
}

/// One wait's spin.
#[derive(Debug)]
pub struct Spin {
    patience: Patience,
    end: Duration,
    pause: Duration,
}

/// What a spinner does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Looks at its rings.
    Look,
    /// Calls [`Spin::give_way`], and looks at its sockets too.
    Pause,
    /// Goes to sleep.
    Over,
}

impl Patience {
    /// That of a thread that has not waited yet.
    pub const NEW: Self = Self {
        skip: 0,
        penalty: 0,
        crowded: false,
        last_slow: Duration::ZERO,
        sleepy_until: Duration::ZERO,
    };

    /// Watches for an answer that is expected within a stride, without a system call.
    #[inline]
    pub fn expect(&self, has_come: impl Fn() -> bool) -> bool {
        if !has_come() && !self.crowded && self.skip == 0 {
            let end = now() + STRIDE;
            while !has_come() && now() < end {
                std::hint::spin_loop();
            }
        }
        has_come()
    }

    /// Begins a spin of at most `limit`, if one is worth trying.
    #[inline]
    pub fn spin(&mut self, limit: Option<Duration>) -> Option<Spin> {
        if self.skip > 0 {
            self.skip -= 1;
            return None;
        }
        let start = now();
        (start >= self.sleepy_until).then(|| Spin {
            patience: *self,
            end: start + limit.map_or(LONGEST, |limit| limit.min(LONGEST)),
            pause: if self.crowded { start } else { start + STRIDE },
        })
    }
}

impl Spin {
    /// Lets a moment pass.
    #[inline]
    pub fn turn(&mut self) -> Turn {
        std::hint::spin_loop();
        match now() {
            time if time >= self.end => Turn::Over,
            time if time >= self.pause => Turn::Pause,
            _ => Turn::Look,
        }
    }

    /// Offers the core, since the peer may be waiting for it.
    pub fn give_way(&mut self) {
        let before = now();
        rustix::thread::sched_yield();
        let (after, patience) = (now(), &mut self.patience);
        patience.crowded = after > before + CROWDED;
        self.pause = if patience.crowded { after } else { after + STRIDE };
        if after > before + SLOW {
            if before < patience.last_slow + SLOW_WITHIN {
                patience.sleepy_until = after + SLEEPY_FOR;
            }
            patience.last_slow = after;
        }
    }

    /// Ends the spin, which has `paid` if what it waited for came.
    #[inline]
    pub fn finish(self, paid: bool) -> Patience {
        let penalty = self.patience.penalty;
        match paid {
            true => Patience { penalty: penalty / 4, ..self.patience },
            false => Patience {
                skip: penalty,
                penalty: (2 * penalty + 1).min(MOST_SKIPPED),
                ..self.patience
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spins(patience: &mut Patience, waits: usize, paid: bool) -> usize {
        let mut wait = || patience.spin(None).map(|spin| *patience = spin.finish(paid));
        (0..waits).filter_map(|_| wait()).count()
    }

    #[test]
    fn spinning_stops_while_it_is_in_vain_and_resumes_when_it_pays() {
        let mut patience = Patience::NEW;
        assert!(spins(&mut patience, 1000, false) < 16);
        assert!(spins(&mut patience, 1000, true) > 870);
    }
}

//! The rate towards one peer, and its reaction to congestion notifications, after DCQCN.
//!
//! A notification cuts the rate by up to half: the more of them there have lately been, the deeper.
//! Each quiet period then closes half the gap to the rate before the cut, and later ones raise that too.
//! Times are in nanoseconds.

/// Notifications within this time of a cut are about the same congestion.
pub const NOTIFICATION_GAP: u64 = 50_000;
/// The quiet period.
const PERIOD: u64 = 1_000_000;
/// The periods after a cut in which the rate only goes back, and in which it is held back at all.
const RECOVERY: u32 = 5;
const FORGOTTEN: u32 = 256;
/// How much each period and each notification weighs in the estimate of congestion.
const GAIN: f64 = 1.0 / 16.0;
/// The least rate, in bytes a nanosecond: 10 Mbit/s.
const FLOOR: f64 = 0.00125;
/// A sender may be this far ahead of its rate, or behind it after waking late.
const SLACK: u64 = 100_000;

#[derive(Clone, Copy, Debug)]
struct Reaction {
    /// Bytes a nanosecond: now, and before the last cut.
    rate: f64,
    target: f64,
    congestion: f64,
    cut_at: u64,
    periods: u32,
}

/// Decides when the next bytes may leave.
#[derive(Clone, Debug, Default)]
pub struct Pacer {
    /// The operator's limit, in bytes a nanosecond.
    limit: Option<f64>,
    reaction: Option<Reaction>,
    /// When what has been sent is paid for.
    due: u64,
    /// The number of the period of the last send, and the bytes sent in it and in the one before.
    period: u64,
    sent: [u64; 2],
}

impl Pacer {
    /// Sets the most bits a second.
    pub fn set_limit(&mut self, bits_per_second: Option<u64>) {
        self.limit = bits_per_second.map(|bits| bits as f64 / 8e9);
    }

    fn rate(&mut self, now: u64) -> Option<f64> {
        while let Some(it) = &mut self.reaction
            && now >= it.cut_at + u64::from(it.periods + 1) * PERIOD
        {
            it.periods += 1;
            it.congestion *= 1.0 - GAIN;
            if it.periods > RECOVERY {
                it.target *= 1.0 + GAIN;
            }
            it.rate = it.rate.midpoint(it.target);
            if it.periods == FORGOTTEN {
                self.reaction = None;
            }
        }
        self.reaction.map(|it| it.rate).into_iter().chain(self.limit).reduce(f64::min)
    }

    /// The time to wait for, unless more may be sent now.
    #[inline]
    pub fn wait(&self, now: u64) -> Option<u64> {
        (self.due > now + SLACK).then(|| self.due - SLACK)
    }

    /// Notes bytes that have left.
    #[inline]
    pub fn charge(&mut self, now: u64, bytes: usize) {
        self.move_on(now);
        self.sent[0] += bytes as u64;
        if let Some(rate) = self.rate(now) {
            self.due = self.due.max(now.saturating_sub(SLACK)) + (bytes as f64 / rate) as u64;
        }
    }

    #[inline]
    fn move_on(&mut self, now: u64) {
        match (now / PERIOD).saturating_sub(self.period) {
            0 => return,
            1 => self.sent = [0, self.sent[0]],
            _ => self.sent = [0; 2],
        }
        self.period = now / PERIOD;
    }

    /// Reacts to a congestion notification.
    pub fn slow_down(&mut self, now: u64) {
        if self.reaction.is_some_and(|it| now < it.cut_at + NOTIFICATION_GAP) {
            return;
        }
        // Without a limit nothing says how fast the link is, except what has just gone through it.
        self.move_on(now);
        let measured = (self.sent[0] + self.sent[1]) as f64 / (PERIOD + now % PERIOD) as f64;
        let allowed = self.rate(now);
        let recent = self.reaction.filter(|it| it.periods <= RECOVERY).and(allowed);
        let target = recent.unwrap_or(measured.min(allowed.unwrap_or(measured))).max(FLOOR);
        let congestion = self.reaction.map_or(1.0, |it| it.congestion * (1.0 - GAIN) + GAIN);
        let rate = (target * (1.0 - congestion / 2.0)).max(FLOOR);
        self.reaction = Some(Reaction { rate, target, congestion, cut_at: now, periods: 0 });
    }
}

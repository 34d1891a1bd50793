//! The requester's two timers, and its retry counts.
//!
//! Sending reads no clock. A tick notices whether anything was acknowledged since the last one, so a
//! timeout fires after one to two periods; clause 9.7.6.1.3 allows up to four.

use std::time::Duration;

use super::Requester;
use crate::attributes::Attributes;
use crate::completion::Status;
use crate::host::{Delivery, Host};
use crate::queue_pair::Common;

/// Shorter timeouts are raised to this, as hardware raises them to its own floor.
const MIN_TIMEOUT: Duration = Duration::from_millis(4);
/// Ticks come at least this often, whatever the timeout, so that a dead peer is noticed.
const MAX_TICK: Duration = Duration::from_millis(100);
/// The RNR retry count that never runs out.
const FOR_EVER: u8 = 7;

/// The wait that an RNR NAK's code asks for (clause 9.7.5.2.8): 10, 20, 30, 40, 60, 80, 120 µs and so
/// on, with code 0 after code 31.
fn rnr_delay(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { u32::from(code) };
    let tens = if code == 1 { 1 } else { (2 + (code & 1)) << (code / 2 - 1) };
    Duration::from_micros(10 * u64::from(tens))
}

#[derive(Debug, Default)]
pub(super) struct Timer {
    timeout_code: u8,
    max_retries: u8,
    max_rnr_retries: u8,
    retries: u8,
    rnr_retries: u8,
    /// Ticks are coming.
    watched: bool,
    /// Something was acknowledged since the last tick.
    progress: bool,
    /// The requester has gone back, and nothing has been acknowledged since.
    recovering: bool,
    /// The peer had not looked at the frames when the timeout last ran out.
    paused: bool,
    /// Whether `deadline` ends a wait for the receiver. Otherwise it is the timeout's.
    not_ready: bool,
    deadline: Option<Duration>,
    /// When a request was first found waiting for a peer that has ended.
    gone_since: Option<Duration>,
}

impl Timer {
    pub(super) fn configure(&mut self, attributes: &Attributes) {
        self.timeout_code = attributes.timeout;
        (self.max_retries, self.max_rnr_retries) = (attributes.retries, attributes.rnr_retries);
    }

    fn timeout(&self) -> Option<Duration> {
        let timeout = Duration::from_nanos(4096 << self.timeout_code).max(MIN_TIMEOUT);
        (self.timeout_code != 0).then_some(timeout)
    }

    /// The timeout, and the two limits on retries.
    pub(super) fn terms(&self) -> (Option<Duration>, u8, u8) {
        (self.timeout(), self.max_retries, self.max_rnr_retries)
    }

    fn period(&self) -> Duration {
        self.timeout().map_or(MAX_TICK, |timeout| timeout.min(MAX_TICK))
    }

    #[inline]
    pub(super) fn watch(&mut self, host: &impl Host) {
        if !self.watched {
            self.watched = true;
            host.start_ticks(self.period());
        }
    }

    #[inline]
    pub(super) fn note_progress(&mut self) {
        (self.retries, self.rnr_retries, self.progress, self.recovering) = (0, 0, true, false);
        // What was refused has been taken after all, as an offer is.
        self.not_ready = false;
    }

    #[inline]
    pub(super) fn awaits_receiver(&self) -> bool {
        self.not_ready
    }

    /// Whether this is the first sign of the present loss.
    pub(super) fn begin_recovery(&mut self) -> bool {
        !self.not_ready && !std::mem::replace(&mut self.recovering, true)
    }

    pub(super) fn spend_retry(&mut self) -> bool {
        self.deadline = None;
        self.retries += 1;
        self.retries <= self.max_retries
    }

    /// Whether a period has passed since the peer was found to have ended.
    ///
    /// Hardware cannot report a death sooner, and programs count on that: they finish with surplus
    /// requests outstanding, and would take the error along with their last good completions.
    fn gives_up_on_peer(&mut self, now: Duration) -> bool {
        let deadline = *self.gone_since.get_or_insert(now) + self.period();
        self.deadline = Some(deadline);
        now >= deadline
    }

    /// Starts the wait that an RNR NAK asks for; false if no RNR retry is left.
    pub(super) fn await_receiver(&mut self, host: &impl Host, code: u8) -> bool {
        if self.max_rnr_retries != FOR_EVER {
            if self.rnr_retries >= self.max_rnr_retries {
                return false;
            }
            self.rnr_retries += 1;
        }
        let delay = rnr_delay(code);
        // The peer answered, so whatever was lost before is no sign of a dead one.
        (self.retries, self.recovering) = (0, false);
        (self.not_ready, self.deadline) = (true, Some(host.now() + delay));
        host.tick_within(delay);
        true
    }
}

impl<R: Default> Requester<R> {
    pub(crate) fn tick(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        now: Duration,
    ) -> Option<Duration> {
        if self.acked < self.assigned && qp.config.service.is_reliable() {
            self.run_timers(qp, host, now);
        }
        let progress = std::mem::take(&mut self.timer.progress);
        let idle = self.acked == self.assigned;
        if idle {
            (self.timer.deadline, self.timer.not_ready) = (None, false);
            self.stopwatch.rest();
            self.resume(qp, host);
        }
        // A queue pair in use stays watched, so that its posts need not ask for ticks again.
        self.timer.watched = self.acked < self.assigned || progress && self.is_running();
        let next = now + self.timer.period();
        self.timer.watched.then(|| self.timer.deadline.map_or(next, |deadline| deadline.min(next)))
    }

    fn run_timers(&mut self, qp: &Common, host: &impl Host<Route = R>, now: Duration) {
        // Asked first, so that what a peer published just before it died is not missed.
        let delivery = host.delivery(&self.route);
        self.take_published_ack(qp, host);
        if self.acked == self.assigned {
            return;
        }
        if delivery == Delivery::Gone {
            if self.timer.gives_up_on_peer(now) {
                self.fail(qp, host, Status::RetryExceeded);
            }
            return;
        }
        self.timer.gone_since = None;
        let due = self.timer.deadline.is_some_and(|deadline| now >= deadline);
        if self.timer.not_ready {
            if !due {
                return;
            }
            self.timer.not_ready = false;
        } else if !self.timer.progress && self.timer.deadline.is_some() {
            if !due {
                return;
            }
            // A peer that was stopped gets one whole period to answer once it runs again.
            let pending = delivery == Delivery::Pending
                || self.next == self.acked
                || host.is_held(&mut self.route, self.acked);
            if !std::mem::replace(&mut self.timer.paused, pending) && !pending {
                self.retry(qp, host);
            }
        }
        self.resume(qp, host);
        host.mark(&mut self.route);
        self.timer.deadline = self.timer.timeout().map(|timeout| now + timeout);
    }

    fn take_published_ack(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        if self.acked < self.sent {
            let published = host.published_ack(&self.route, self.queue[0].destination(self.peer));
            if let Some(psn) = published.and_then(|psn| self.widen(psn)) {
                self.advance(qp, host, self.reach(psn));
            }
        }
    }

    pub(crate) fn chase(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        stalled: impl FnOnce(&R),
    ) {
        let before = self.acked;
        self.take_published_ack(qp, host);
        if self.acked != before {
            self.resume(qp, host);
        } else if self.acked < self.assigned && !self.timer.not_ready {
            stalled(&self.route);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_codes_mean_what_the_man_page_says() {
        let listed =
            [(1, 10), (2, 20), (3, 30), (5, 60), (12, 640), (13, 960), (31, 491_520), (0, 655_360)];
        for (code, micros) in listed {
            assert_eq!(super::rnr_delay(code).as_micros(), micros, "code {code}");
        }
    }
}

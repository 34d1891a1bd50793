//! Timing a sample of the signalled requests, from their post to their completion.
//!
//! A request that is not timed costs a count and two comparisons. A slow queue pair has every request
//! timed, one at a time, and a fast one about one in [`MAX_STRIDE`].

use std::time::Duration;

use crate::host::Host;

/// The time between samples that the stride aims at.
const SPACING: Duration = Duration::from_micros(200);
const MAX_STRIDE: u32 = 512;

#[derive(Debug, Default)]
pub(super) struct Stopwatch {
    /// The requests since the last that was timed, and how many are to go by.
    skipped: u32,
    stride: u32,
    /// What the count of finished requests will be after the one being timed, and how many it stands for.
    running: Option<(u32, u32)>,
    started: Duration,
}

impl Stopwatch {
    /// Notes the post of a request that will be the `ordinal`th to finish.
    #[inline(always)]
    pub(super) fn posted(&mut self, host: &impl Host, ordinal: u32) {
        self.skipped = self.skipped.wrapping_add(1);
        if self.skipped > self.stride && self.running.is_none() {
            self.start(host.now(), ordinal);
        }
    }

    /// Whether the next request is not one to time.
    #[inline(always)]
    pub(super) fn may_skip(&self) -> bool {
        self.skipped < self.stride
    }

    #[inline(always)]
    pub(super) fn skip(&mut self) {
        self.skipped += 1;
    }

    #[cold]
    fn start(&mut self, now: Duration, ordinal: u32) {
        let since = now.saturating_sub(self.started).as_nanos().max(1);
        let stride = (SPACING.as_nanos() * u128::from(self.skipped) / since).min(MAX_STRIDE.into());
        // An uneven stride does not fall into step with a program's own rhythm.
        self.stride = stride as u32 - now.subsec_nanos() / 16 % (stride as u32 / 2 + 1);
        (self.running, self.skipped, self.started) = (Some((ordinal, self.skipped)), 0, now);
    }

    /// Notes the end of the `ordinal`th request.
    #[inline(always)]
    pub(super) fn finished(&mut self, host: &impl Host, ordinal: u32, succeeded: bool) {
        if self.running.is_some_and(|(timed, _)| timed == ordinal) {
            self.stop(host, succeeded);
        }
    }

    #[cold]
    fn stop(&mut self, host: &impl Host, succeeded: bool) {
        if let Some((_, requests)) = self.running.take().filter(|_| succeeded) {
            host.note_latency(host.now().saturating_sub(self.started), requests);
        }
    }

    /// Has the next request timed, so that a long stride does not outlast its burst.
    pub(super) fn rest(&mut self) {
        self.stride = 0;
    }
}

//! Waiting for a completion without a channel.

use std::time::{Duration, Instant};

use cordage_transport::Completion;

use super::CompletionQueue;
use crate::error::Result;

/// How long a wait polls before it sleeps: long enough for a sleeping peer to wake and answer.
const SPIN: Duration = Duration::from_micros(200);

impl CompletionQueue {
    /// Takes the oldest completion, and waits for one if need be: for ever if `timeout` is `None`. It
    /// polls briefly, and then sleeps.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Completion>> {
        self.wait_for(timeout, || self.poll())
    }

    /// Tries `take` whenever the queue has something, until it gives something or the time is up.
    pub(crate) fn wait_for<T>(
        &self,
        timeout: Option<Duration>,
        take: impl Fn() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if let Some(taken) = take()? {
            return Ok(Some(taken));
        }
        let start = Instant::now();
        loop {
            // Polling on costs nothing that a clock would save.
            for _ in 0..8 {
                if let Some(taken) = take()? {
                    return Ok(Some(taken));
                }
            }
            let waited = start.elapsed();
            if timeout.is_some_and(|timeout| waited >= timeout) {
                return Ok(None);
            }
            let endpoint = &self.0.device.endpoint;
            if waited >= SPIN || endpoint.is_crowded_out() {
                let left = timeout.map(|all| all - waited);
                endpoint.check_usable()?;
                endpoint.sleep_on(&self.0.completions, left);
            }
        }
    }
}

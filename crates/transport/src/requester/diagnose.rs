//! Telling the host about a request that is in trouble.

use super::Requester;
use crate::completion::Status;
use crate::frame::MASK_24;
use crate::host::Host;
use crate::mishap::{Attempt, Mishap};

impl<R: Default> Requester<R> {
    /// Reports that the oldest request has failed, or without a status that it waits for a receive.
    #[cold]
    pub(super) fn report(&self, host: &impl Host<Route = R>, status: Option<Status>) {
        if self.queue.len() == 0 {
            return;
        }
        let (work, (timeout, retries, rnr_retries)) = (&self.queue[0], self.timer.terms());
        let attempt = &Attempt {
            id: work.id,
            operation: work.operation,
            opcode: work.opcode,
            len: work.len,
            list: if work.inline.is_empty() { work.list.pieces() } else { &[] },
            to: work.destination(self.peer),
            psn: self.acked as u32 & MASK_24,
            timeout,
            retries,
            rnr_retries,
        };
        let mishap = status.map_or(Mishap::NotReady(attempt), |it| Mishap::Failed(attempt, it));
        host.mishap(&self.route, mishap);
    }
}

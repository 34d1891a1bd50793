//! A shared receive queue's receives.

use std::sync::Arc;

use cordage_ring::BiasedLock;
use cordage_transport::{Receive, ReceiveQueue};

use super::completions::Completions;
use super::{AsyncEvent, Reporter};

#[derive(Debug)]
pub(crate) struct Posted {
    pub(crate) queue: ReceiveQueue,
    /// An event is raised when fewer receives than this are left; zero for none.
    pub(crate) limit: u32,
}

#[derive(Debug)]
pub(crate) struct SharedReceives {
    pub(crate) posted: BiasedLock<Posted>,
    pub(crate) domain: u32,
    pub(crate) events: Reporter<AsyncEvent>,
    /// For XRC, its XRC domain and where its completions go.
    pub(crate) xrc: Option<(u64, Arc<Completions>)>,
}

impl SharedReceives {
    #[inline]
    pub(crate) fn take(&self, into: &mut Receive) -> bool {
        let mut posted = self.posted.lock();
        let taken = posted.queue.take(into);
        if taken && posted.queue.waiting() < posted.limit {
            posted.limit = 0;
            self.events.report(AsyncEvent::Limit);
        }
        taken
    }
}

//! Shared receive queues.

use std::sync::Arc;

use cordage_ring::BiasedLock;
use cordage_transport::{ReceiveQueue, Sge};

use super::{AsyncEvent, CompletionQueue, Device, Hold, ProtectionDomain, XrcDomain, handle};
use crate::engine::shared_receives::{Posted, SharedReceives};
use crate::error::{Error, Result};
use crate::limits::{MAX_PIECES, MAX_REQUESTS};

/// Receives that several queue pairs draw on.
pub struct SharedReceiveQueue(pub(crate) Arc<Queue>);

handle!(SharedReceiveQueue, used by "a queue pair");

pub(crate) struct Queue {
    pub(crate) device: Device,
    pub(crate) receives: Arc<SharedReceives>,
    /// For XRC, its number and the index that stands for it.
    number: Option<(u32, usize)>,
    _holds: Vec<Hold>,
}

fn check_capacity(capacity: u32) -> Result<()> {
    match capacity {
        1..=MAX_REQUESTS => Ok(()),
        _ => Err(Error::invalid("a shared receive queue holds from 1 to 32,768 receives")),
    }
}

impl ProtectionDomain {
    /// Makes a queue for `capacity` receives of up to `pieces` pieces, whose events carry `tag`.
    ///
    /// With `xrc`, it serves the targets of that domain instead, and completes on that queue.
    pub fn shared_receive_queue(
        &self,
        capacity: u32,
        pieces: u32,
        tag: u64,
        xrc: Option<(&XrcDomain, &CompletionQueue)>,
    ) -> Result<SharedReceiveQueue> {
        let (device, domain) = (self.device(), self.0.id);
        device.endpoint.check()?;
        check_capacity(capacity)?;
        if pieces > MAX_PIECES {
            return Err(Error::invalid("a list has at most 32 pieces"));
        }
        let (mut holds, mut number): (Vec<Hold>, _) = (vec![self.0.clone()], None);
        if let Some((xrc_domain, completions)) = xrc {
            device.check_same(&xrc_domain.0.device)?;
            device.check_same(&completions.0.device)?;
            holds.extend([xrc_domain.0.clone() as Hold, completions.0.clone()]);
            number = Some(device.endpoint.new_number()?);
        }
        let receives = Arc::new(SharedReceives {
            posted: BiasedLock::new(Posted {
                queue: ReceiveQueue::new(capacity, pieces, domain),
                limit: 0,
            }),
            domain,
            events: device.reporter(tag),
            xrc: xrc.map(|(domain, queue)| (domain.0.id, queue.0.completions.clone())),
        });
        if let Some((number, _)) = number {
            device.endpoint.xrc.set_queue(number, Some(receives.clone()));
        }
        Ok(SharedReceiveQueue(Arc::new(Queue {
            device: device.clone(),
            receives,
            number,
            _holds: holds,
        })))
    }
}

impl SharedReceiveQueue {
    /// Queues a receive.
    #[inline]
    pub fn post(&self, id: u64, list: &[Sge]) -> Result<()> {
        self.0.device.endpoint.check()?;
        self.0.device.endpoint.enter("ibv_post_srq_recv", None)?;
        Ok(self.0.receives.posted.lock().queue.post(id, list)?)
    }

    /// For XRC, the number by which requests name it.
    pub fn number(&self) -> Option<u32> {
        self.0.number.map(|(number, _)| number)
    }

    /// How many receives it can hold, and its limit.
    pub fn query(&self) -> Result<(u32, u32)> {
        self.0.device.endpoint.check()?;
        let posted = self.0.receives.posted.lock();
        Ok((posted.queue.capacity(), posted.limit))
    }

    /// Changes its capacity, its limit or both. [`AsyncEvent::Limit`] is raised once, when a receive is
    /// taken and fewer than the limit are left.
    pub fn modify(&self, capacity: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.0.device.endpoint.check()?;
        let mut posted = self.0.receives.posted.lock();
        let (capacity, limit) =
            (capacity.unwrap_or(posted.queue.capacity()), limit.unwrap_or(posted.limit));
        check_capacity(capacity)?;
        if limit > capacity {
            return Err(Error::invalid("the limit is above the queue's size"));
        }
        posted.queue.resize(capacity)?;
        posted.limit = limit;
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.device.is_inherited() {
            return;
        }
        if let Some((number, index)) = self.number {
            self.device.endpoint.xrc.set_queue(number, None);
            self.device.endpoint.release_number(index);
        }
        self.receives.events.retract(|event, tag| *event == AsyncEvent::Limit(tag));
    }
}

//! Completion queues and channels.

use std::sync::{Arc, Weak};

use cordage_transport::Completion;

use super::{AsyncEvent, Device, Hold, handle};
use crate::engine::Reporter;
use crate::engine::completions::{Armed, Completions};
use crate::error::{Error, Result};
use crate::event_queue::EventQueue;
use crate::limits::MAX_COMPLETIONS;

/// Where armed completion queues announce a completion.
pub struct CompletionChannel(Arc<Channel>);

handle!(CompletionChannel, used by "a completion queue");

struct Channel {
    device: Device,
    events: Arc<EventQueue<u64>>,
}

impl CompletionChannel {
    /// The tags of the queues that have announced one. Its descriptor suits `poll` and `epoll`.
    pub fn events(&self) -> &EventQueue<u64> {
        &self.0.events
    }
}

/// What a completion queue is made with.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CompletionQueueOptions<'a> {
    /// How many completions it must hold. The size is rounded up to one below a power of two.
    pub capacity: u32,
    /// Where it announces a completion when it is armed.
    pub channel: Option<&'a CompletionChannel>,
    /// What its events carry.
    pub tag: u64,
    /// Whether completions have a [timestamp](Completion::timestamp).
    pub timestamps: bool,
    /// Whether a completion for a full queue takes the place of the oldest, instead of failing the queue.
    pub overwrite: bool,
}

impl CompletionQueueOptions<'_> {
    /// A plain queue for `capacity` completions.
    pub fn new(capacity: u32) -> Self {
        Self { capacity, ..Self::default() }
    }
}

/// A completion queue.
pub struct CompletionQueue(pub(crate) Arc<Queue>);

handle!(CompletionQueue, used by "a queue pair or a shared receive queue");

pub(crate) struct Queue {
    pub(crate) device: Device,
    pub(crate) completions: Arc<Completions>,
    _channel: Option<Hold>,
}

fn rounded(capacity: u32) -> Result<u32> {
    match capacity {
        1..=MAX_COMPLETIONS => Ok((capacity + 1).next_power_of_two() - 1),
        _ => Err(Error::invalid("a completion queue holds from 1 to 4,194,303 completions")),
    }
}

impl Device {
    /// Makes a completion channel.
    pub fn completion_channel(&self) -> Result<CompletionChannel> {
        self.endpoint.check()?;
        Ok(CompletionChannel(Arc::new(Channel {
            device: self.clone(),
            events: Arc::new(EventQueue::new()?),
        })))
    }

    /// Makes a completion queue.
    pub fn completion_queue(
        &self,
        options: &CompletionQueueOptions<'_>,
    ) -> Result<CompletionQueue> {
        let channel = options.channel.map(|channel| &channel.0);
        self.check_same(channel.map_or(self, |channel| &channel.device))?;
        let queue = channel.map_or(Weak::new(), |channel| Arc::downgrade(&channel.events));
        let completions = Completions::new(
            rounded(options.capacity)?,
            (options.timestamps, options.overwrite),
            Reporter { queue, tag: options.tag },
            self.reporter(options.tag),
        );
        let _channel = channel.map(|channel| channel.clone() as Hold);
        Ok(CompletionQueue(Arc::new(Queue {
            device: self.clone(),
            completions: Arc::new(completions),
            _channel,
        })))
    }
}

impl CompletionQueue {
    /// Makes progress, passes up to `max` completions to `each`, and returns how many. The queue is
    /// locked meanwhile, so `each` must not call the device.
    #[inline(always)]
    pub fn poll_with(&self, max: usize, mut each: impl FnMut(&Completion)) -> Result<usize> {
        let (endpoint, completions) = (&self.0.device.endpoint, &self.0.completions);
        endpoint.check()?;
        endpoint.enter("ibv_poll_cq", None)?;
        let mut yielded = false;
        loop {
            let mut traffic = completions.len() < max && endpoint.poll();
            let count = completions.pop(max, |completion| {
                traffic |= completion.is_receive();
                each(completion);
            });
            // A poll that only reaps its own shortcut says nothing of whether the caller will be back.
            if traffic {
                endpoint.note_busy();
            } else if count == 0 && !yielded && endpoint.note_idle() {
                // "Empty" must not be a time slice old: a program that next sees its peer disconnect
                // would give up on requests that have completed.
                yielded = true;
                continue;
            }
            return Ok(count);
        }
    }

    /// The same if `max` completions are there already, for a caller that keeps the rest out of its
    /// straight path. Zero has done nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_poll_with(&self, max: usize, mut each: impl FnMut(&Completion)) -> usize {
        let (endpoint, completions) = (&self.0.device.endpoint, &self.0.completions);
        if completions.len() < max || !endpoint.is_undisturbed() {
            return 0;
        }
        let mut traffic = false;
        let count = completions.pop(max, |completion| {
            traffic |= completion.is_receive();
            each(completion);
        });
        if traffic {
            endpoint.note_busy();
        }
        count
    }

    /// Makes progress, and takes the oldest completion if there is one.
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut first = None;
        self.poll_with(1, |completion| first = Some(*completion))?;
        Ok(first)
    }

    /// Has the next completion, or the next that is solicited or an error, announced on the channel.
    /// Those already in the queue are not, so poll after arming.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.0.device.endpoint.check()?;
        self.0.device.endpoint.enter("ibv_req_notify_cq", None)?;
        self.0.completions.arm(if solicited_only { Armed::Solicited } else { Armed::Any });
        self.0.device.endpoint.end_lease();
        Ok(())
    }

    /// How many completions it can hold.
    pub fn capacity(&self) -> u32 {
        self.0.completions.capacity()
    }

    /// Changes its size, to no fewer than the completions that it holds.
    pub fn resize(&self, capacity: u32) -> Result<()> {
        self.0.device.endpoint.check()?;
        // What hardware would have completed by now counts.
        self.0.device.endpoint.settle();
        self.0.completions.resize(capacity, rounded(capacity)?)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            self.completions.channel.retract(|event, tag| *event == tag);
            self.completions.events.retract(|event, tag| *event == AsyncEvent::Overrun(tag));
        }
    }
}

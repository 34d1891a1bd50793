//! The queues behind the public handles, and what joins the transport to links, keys and queues.

pub(crate) mod completions;
pub(crate) mod dial;
mod injection;
pub(crate) mod multicast;
mod pair;
pub(crate) mod remap;
mod route;
pub(crate) mod shared_receives;
pub(crate) mod shortcut;
mod turn;
pub(crate) mod xrc;

use std::sync::Weak;

use cordage_transport::Event;

pub(crate) use self::pair::{Pair, Queues};
pub(crate) use self::turn::Turn;
use crate::event_queue::EventQueue;

/// Something that no completion reports. Each carries the tag that its object was made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// It happened to a queue pair.
    QueuePair(u64, Event),
    /// A completion queue was full when a completion came. It takes no more.
    Overrun(u64),
    /// A shared receive queue has fewer receives than its limit, which is now disarmed.
    Limit(u64),
    /// The daemon has ended or has cut this process off, or a fault rule has killed the device. Every
    /// queue pair is in the error state, and the device can only be closed.
    DeviceFailed,
    /// A fault rule has taken the port down. No frame leaves or arrives.
    PortDown,
    /// The port is up again.
    PortUp,
}

/// Where an object's events go. The queue, and so its descriptor, lasts only as long as its handle.
#[derive(Debug)]
pub(crate) struct Reporter<T> {
    pub(crate) queue: Weak<EventQueue<T>>,
    pub(crate) tag: u64,
}

impl<T> Reporter<T> {
    pub(crate) fn report(&self, event: impl FnOnce(u64) -> T) {
        if let Some(queue) = self.queue.upgrade() {
            queue.push(event(self.tag));
        }
    }

    /// Takes back the events that have not been read.
    pub(crate) fn retract(&self, is_mine: impl Fn(&T, u64) -> bool) {
        if let Some(queue) = self.queue.upgrade() {
            queue.remove(|event| is_mine(event, self.tag));
        }
    }
}

//! A queue of ready nodes, in the order of a policy.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use arrayvec::ArrayVec;
use cordage_ring::Lock;

use crate::node::NodeRef;

/// The most nodes that are stolen at once.
const MAX_THEFT: usize = 128;

/// Which ready task runs next. A task that has started runs to its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Each thread takes its tasks in the order in which they became ready, and one that has none steals
    /// the older half of another's. It is the quickest.
    #[default]
    Fifo,
    /// The highest priority first.
    Priority,
    /// The earliest deadline first, then the highest priority. Tasks without a deadline come last.
    EarliestDeadline,
}

/// Whether it lacks a deadline, the deadline, the priority, and the order of arrival.
type Rank = (bool, Option<Instant>, Reverse<i32>, u64);

enum Order {
    Arrival(VecDeque<NodeRef>),
    Ranked { heap: BinaryHeap<Reverse<(Rank, NodeRef)>>, by_deadline: bool, arrivals: u64 },
}

impl Order {
    #[inline]
    fn len(&self) -> usize {
        match self {
            Self::Arrival(nodes) => nodes.len(),
            Self::Ranked { heap, .. } => heap.len(),
        }
    }

    #[inline]
    fn push(&mut self, node: NodeRef) {
        match self {
            Self::Arrival(nodes) => nodes.push_back(node),
            Self::Ranked { heap, by_deadline, arrivals } => {
                let properties = node.properties().unwrap_or_default();
                let deadline = properties.deadline.filter(|_| *by_deadline);
                *arrivals += 1;
                let rank = (deadline.is_none(), deadline, Reverse(properties.priority), *arrivals);
                heap.push(Reverse((rank, node)));
            }
        }
    }

    /// For the thread that will take the next ones too.
    #[inline]
    fn pop_and_prefetch(&mut self) -> Option<NodeRef> {
        if let Self::Arrival(nodes) = self {
            nodes.get(4).inspect(|ahead| ahead.prefetch());
        }
        self.pop()
    }

    #[inline]
    fn pop(&mut self) -> Option<NodeRef> {
        match self {
            Self::Arrival(nodes) => nodes.pop_front(),
            Self::Ranked { heap, .. } => heap.pop().map(|Reverse((_, node))| node),
        }
    }
}

#[repr(align(128))]
pub(crate) struct Queue {
    order: Lock<Order>,
    /// For a look that takes no lock.
    len: AtomicUsize,
}

impl Queue {
    /// The room is address space until it is used.
    pub(crate) fn new(policy: Policy, room: usize) -> Self {
        let by_deadline = policy == Policy::EarliestDeadline;
        let order = match policy {
            Policy::Fifo => Order::Arrival(VecDeque::with_capacity(room)),
            _ => Order::Ranked { heap: BinaryHeap::with_capacity(room), by_deadline, arrivals: 0 },
        };
        Self { order: Lock::new(order), len: 0.into() }
    }

    #[inline]
    fn change<T>(&self, change: impl FnOnce(&mut Order) -> T) -> T {
        let mut order = self.order.lock();
        let result = change(&mut order);
        self.len.store(order.len(), Ordering::Relaxed);
        result
    }

    #[inline]
    pub(crate) fn seems_empty(&self) -> bool {
        self.len.load(Ordering::Relaxed) == 0
    }

    /// The last look before sleeping.
    pub(crate) fn is_empty(&self) -> bool {
        self.order.lock().len() == 0
    }

    #[inline]
    pub(crate) fn push(&self, node: NodeRef) {
        self.change(|order| order.push(node));
    }

    #[inline]
    pub(crate) fn pop(&self) -> Option<NodeRef> {
        if self.seems_empty() { None } else { self.change(Order::pop_and_prefetch) }
    }

    /// Takes the older half of `other`, and returns the oldest. The rest go into this queue.
    pub(crate) fn steal(&self, other: &Self) -> Option<NodeRef> {
        let loot: ArrayVec<_, MAX_THEFT> = other.change(|order| {
            (0..order.len().div_ceil(2).min(MAX_THEFT)).map_while(|_| order.pop()).collect()
        });
        let (first, rest) = loot.split_first()?;
        if !rest.is_empty() {
            rest.iter().take(4).for_each(|node| node.prefetch());
            self.change(|order| rest.iter().for_each(|node| order.push(*node)));
        }
        Some(*first)
    }
}

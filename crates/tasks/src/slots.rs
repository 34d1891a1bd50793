//! The preallocated pool of nodes. Threads take and return them in batches.

use arrayvec::ArrayVec;
use cordage_ring::Lock;

use crate::error::{Error, Result};
use crate::node::{Node, NodeRef};
use crate::runtime::Apart;

const MAX_BATCH: usize = 32;

/// The free nodes that one thread has.
pub(crate) type Cache = ArrayVec<NodeRef, { 2 * MAX_BATCH }>;

pub(crate) struct Slots {
    _nodes: Vec<Node>,
    /// With whether a thread may be asleep until there is one.
    free: Apart<Lock<(Vec<NodeRef>, bool)>>,
    /// Small enough that the threads' caches hold at most a quarter of the pool.
    pub(crate) batch: usize,
}

impl Slots {
    pub(crate) fn new(capacity: usize, threads: usize) -> Result<Self> {
        let mut nodes = Vec::new();
        nodes.try_reserve_exact(capacity).map_err(|error| Error::invalid(error.to_string()))?;
        nodes.resize_with(capacity, || Node::new(false));
        // SAFETY: the vector is never touched again, and the runtime owns it.
        let free = nodes.iter().rev().map(|node| unsafe { node.share() }).collect();
        let batch = (capacity / (8 * threads)).clamp(1, MAX_BATCH);
        Ok(Self { _nodes: nodes, free: Apart(Lock::new((free, false))), batch })
    }

    /// Moves a batch into an empty cache, if there is any.
    pub(crate) fn fill(&self, cache: &mut Cache) {
        let free = &mut self.free.lock().0;
        cache.extend(free.drain(free.len().saturating_sub(self.batch)..));
    }

    /// Takes all but `keep` nodes from a cache. True if somebody is to be woken.
    pub(crate) fn drain(&self, cache: &mut Cache, keep: usize) -> bool {
        let mut free = self.free.lock();
        free.0.extend(cache.drain(keep..));
        std::mem::take(&mut free.1)
    }

    /// Has whoever next returns nodes wake the threads that are waiting.
    pub(crate) fn watch(&self) {
        self.free.lock().1 = true;
    }
}

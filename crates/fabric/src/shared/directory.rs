//! The fabric's tables, which are read without a call or a lock.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use cordage_ring::Shared;
use cordage_transport::frame::MASK_24;

use super::EndpointId;
use super::inbox::{COUNTS, Record};
use super::names::Names;

/// Queue pair numbers are handed out in blocks of this many.
pub(crate) const BLOCK: u32 = 1024;
const BLOCKS: usize = (MASK_24 / BLOCK) as usize + 1;

#[repr(C)]
pub(crate) struct Directory {
    pub(crate) magic: AtomicU64,
    last_endpoint: AtomicU32,
    last_block: AtomicU32,
    /// The counts of queue pairs that no longer exist.
    retired: [AtomicU64; COUNTS],
    /// Each block's endpoint. The first and the last block hold special numbers and stay free.
    owners: [AtomicU32; BLOCKS],
    pub(crate) names: Names,
}

// SAFETY: `repr(C)`, and atomics only.
unsafe impl Shared for Directory {}

impl std::fmt::Debug for Directory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Directory")
    }
}

impl Directory {
    pub(crate) fn next_endpoint(&self) -> EndpointId {
        loop {
            let next = self.last_endpoint.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
            if let Some(id) = EndpointId::new(next) {
                return id;
            }
        }
    }

    /// The endpoint that has a queue pair number.
    #[inline]
    pub(crate) fn owner(&self, number: u32) -> Option<EndpointId> {
        EndpointId::new(self.owners.get((number / BLOCK) as usize)?.load(Ordering::Acquire))
    }

    /// Claims the next free block. Taking them in rotation keeps a dead process's numbers unused for
    /// as long as possible.
    pub(crate) fn claim_block(&self, id: EndpointId) -> Option<u32> {
        let next = |_| 1 + self.last_block.fetch_add(1, Ordering::Relaxed) % (BLOCKS as u32 - 2);
        (0..2 * BLOCKS).map(next).find(|block| {
            let owner = &self.owners[*block as usize];
            owner.compare_exchange(0, id.get(), Ordering::AcqRel, Ordering::Relaxed).is_ok()
        })
    }

    pub(crate) fn release_blocks(&self, id: EndpointId) {
        for owner in self.owners.iter().filter(|owner| owner.load(Ordering::Relaxed) == id.get()) {
            let _ = owner.compare_exchange(id.get(), 0, Ordering::AcqRel, Ordering::Relaxed);
        }
    }

    /// Moves a record's counts to the fabric's totals.
    pub(crate) fn retire(&self, record: &Record) {
        for (total, count) in self.retired.iter().zip(&record.counts) {
            if count.load(Ordering::Relaxed) != 0 {
                total.fetch_add(count.swap(0, Ordering::Relaxed), Ordering::Relaxed);
            }
        }
    }

    pub(crate) fn retired(&self) -> &[AtomicU64; COUNTS] {
        &self.retired
    }
}

//! An endpoint's queue pair numbers, and the queue pairs that have them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_link::calls::Quota;
use cordage_transport::Lock;

use super::Endpoint;
use crate::engine::Pair;
use crate::error::{Error, Result};
use crate::limits::MAX_QUEUE_PAIRS;
use crate::table::Table;
use cordage_link::directory::BLOCK;

/// A freed number rests until this many others have been freed, so that its late frames are long gone.
const RESTING: usize = 512;
/// Records are given memory this many at a time.
const RECORD_BATCH: usize = 32;
const _: () = assert!((BLOCK as usize).is_multiple_of(RECORD_BATCH));

#[derive(Default)]
struct Allocator {
    used: usize,
    free: VecDeque<usize>,
}

pub(crate) struct Numbers {
    allocator: Lock<Allocator>,
    /// By the index of their records.
    pairs: Table<Lock<Option<Arc<Pair>>>>,
}

impl Numbers {
    pub(super) fn new() -> Self {
        Self { allocator: Lock::default(), pairs: Table::new(MAX_QUEUE_PAIRS as usize) }
    }

    pub(crate) fn set(&self, index: usize, pair: Option<Arc<Pair>>) {
        *self.pairs.slot(index).lock() = pair;
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = Arc<Pair>> {
        let used = self.allocator.lock().used;
        (0..used).filter_map(|index| self.pairs.get(index)?.lock().clone())
    }
}

impl Endpoint {
    /// An unused number, and the index of its record.
    pub(crate) fn new_number(&self) -> Result<(u32, usize)> {
        let (number, index) = self.reserve_number()?;
        self.prepare_record(index).inspect_err(|_| self.release_number(index))?;
        Ok((number, index))
    }

    /// The same, but the record has no memory until it is [prepared](Endpoint::prepare_record).
    #[inline]
    pub(crate) fn reserve_number(&self) -> Result<(u32, usize)> {
        self.charge(Quota::QueuePairs, 1)?;
        self.allocate_number().inspect_err(|_| self.refund(Quota::QueuePairs, 1))
    }

    pub(crate) fn release_number(&self, index: usize) {
        self.numbers.set(index, None);
        self.numbers.allocator.lock().free.push_back(index);
        self.refund(Quota::QueuePairs, 1);
    }

    fn allocate_number(&self) -> Result<(u32, usize)> {
        let mut allocator = self.numbers.allocator.lock();
        let index = if allocator.free.len() < RESTING && allocator.used < MAX_QUEUE_PAIRS as usize {
            // A daemon may have given the first block unasked.
            let place = &self.inbox.head.blocks[allocator.used / BLOCK as usize];
            if place.load(Ordering::Acquire) == 0 {
                place.store(self.fabric.claim_block(self.id)?, Ordering::Release);
            }
            allocator.used += 1;
            allocator.used - 1
        } else {
            allocator.free.pop_front().ok_or(Error::full("the table of queue pairs"))?
        };
        let block = self.inbox.head.blocks[index / BLOCK as usize].load(Ordering::Relaxed);
        Ok((block.wrapping_mul(BLOCK) + index as u32 % BLOCK, index))
    }

    /// Gives memory to the records up to this one.
    pub(crate) fn prepare_record(&self, index: usize) -> Result<()> {
        let count = &self.inbox.head.record_count;
        let ready = (count.load(Ordering::Acquire) as usize).next_multiple_of(RECORD_BATCH);
        if index >= ready {
            let records = &self.inbox.records[ready..(index + 1).next_multiple_of(RECORD_BATCH)];
            self.inbox.populate_or(records, |it| self.fabric.reserve(self.id, &self.inbox, it))?;
        }
        count.fetch_max(index as u32 + 1, Ordering::AcqRel);
        Ok(())
    }

    /// The queue pair with this number, be it this endpoint's or its stand-in for another's.
    pub(crate) fn pair(&self, number: u32) -> Option<Arc<Pair>> {
        match self.inbox.record_index(number) {
            Some(index) => self.numbers.pairs.get(index)?.lock().clone(),
            None => self.xrc.stand_in(number),
        }
    }
}

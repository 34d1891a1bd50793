//! Posted receives, of a queue pair or of a shared receive queue.

use crate::attributes::Refusal;
use crate::request::Sge;
use crate::scatter::List;
use crate::slots::Slots;

/// A posted receive.
#[derive(Debug, Default)]
pub struct Receive {
    pub(crate) id: u64,
    pub(crate) list: List,
    pub(crate) room: u32,
    pub(crate) domain: u32,
}

impl Receive {
    /// What it was posted with.
    pub fn id(&self) -> u64 {
        self.id
    }
}

/// A bounded queue of receives.
#[derive(Debug, Default)]
pub struct ReceiveQueue {
    slots: Slots<Receive>,
    capacity: u32,
    max_pieces: u32,
    domain: u32,
}

impl ReceiveQueue {
    /// A queue for `capacity` receives of up to `max_pieces` pieces in the protection domain `domain`.
    pub fn new(capacity: u32, max_pieces: u32, domain: u32) -> Self {
        Self { slots: Slots::default(), capacity, max_pieces, domain }
    }

    /// The number of receives waiting.
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.slots.len() as u32
    }

    /// The most receives that can wait.
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Changes the capacity.
    pub fn resize(&mut self, capacity: u32) -> Result<(), Refusal> {
        if capacity < self.waiting() {
            return Err(Refusal::Invalid("more receives are posted than the new size holds"));
        }
        self.capacity = capacity;
        Ok(())
    }

    /// Appends a receive.
    #[inline(always)]
    pub fn post(&mut self, id: u64, list: &[Sge]) -> Result<(), Refusal> {
        if self.waiting() >= self.capacity {
            return Err(Refusal::Full("the receive queue"));
        }
        if list.len() > self.max_pieces as usize {
            return Err(Refusal::Invalid("the list has more pieces than the queue was made for"));
        }
        let slot = self.slots.push();
        slot.room = slot.list.set(list).try_into().unwrap_or(u32::MAX);
        (slot.id, slot.domain) = (id, self.domain);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn oldest(&self) -> Option<&Receive> {
        (self.slots.len() > 0).then(|| &self.slots[0])
    }

    /// There must be one.
    #[inline(always)]
    pub(crate) fn drop_oldest(&mut self) {
        self.slots.skip(1);
    }

    /// The same as [`ReceiveQueue::take`], if the oldest receive holds `len` bytes.
    pub fn take_if(&mut self, len: u32, into: &mut Receive) -> bool {
        self.waiting() > 0 && self.slots[0].room >= len && self.take(into)
    }

    /// Moves the oldest receive to `into`; false if there is none.
    #[inline(always)]
    pub fn take(&mut self, into: &mut Receive) -> bool {
        let Some(slot) = self.slots.pop() else { return false };
        into.list.set(slot.list.pieces());
        (into.id, into.room, into.domain) = (slot.id, slot.room, slot.domain);
        true
    }
}

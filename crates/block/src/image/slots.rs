//! Which of an image's slots are free.

use std::collections::BTreeSet;

/// Hands out the lowest, which keeps the part of the file that is in use small.
pub(super) struct Slots {
    /// A bit for each free slot.
    words: Vec<u64>,
    with_any: BTreeSet<u32>,
    with_all: BTreeSet<u32>,
    free: usize,
}

impl Slots {
    pub fn new(words: u32) -> Self {
        Self {
            words: vec![u64::MAX; words as usize],
            with_any: (0..words).collect(),
            with_all: (0..words).collect(),
            free: words as usize * 64,
        }
    }

    pub fn free(&self) -> usize {
        self.free
    }

    /// Takes this slot, if it exists and is free.
    pub fn claim(&mut self, slot: u32) -> bool {
        let (index, bit) = (slot / 64, 1 << (slot % 64));
        let Some(word) = self.words.get_mut(index as usize).filter(|word| **word & bit != 0) else {
            return false;
        };
        if *word == u64::MAX {
            self.with_all.remove(&index);
        }
        *word &= !bit;
        if *word == 0 {
            self.with_any.remove(&index);
        }
        self.free -= 1;
        true
    }

    /// Takes a slot for a write that has `left` blocks to place, next to its `previous` one if possible.
    pub fn take(&mut self, previous: Option<u32>, left: usize) -> u32 {
        if let Some(next) = previous.map(|slot| slot + 1).filter(|&next| self.claim(next)) {
            return next;
        }
        let roomy = self.with_all.first().filter(|_| left >= 16);
        let index = *roomy.or(self.with_any.first()).expect("the caller has made room");
        let slot = index * 64 + self.words[index as usize].trailing_zeros();
        self.claim(slot);
        slot
    }

    pub fn release(&mut self, slot: u32) {
        let (index, bit) = (slot / 64, 1 << (slot % 64));
        let word = &mut self.words[index as usize];
        assert_eq!(*word & bit, 0, "slot {slot} was free already");
        if *word == 0 {
            self.with_any.insert(index);
        }
        *word |= bit;
        if *word == u64::MAX {
            self.with_all.insert(index);
        }
        self.free += 1;
    }
}

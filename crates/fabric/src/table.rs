//! An array that grows without moving, so that reading it takes no lock, and a map by number.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::OnceLock;

/// A map whose keys are numbers that the fabric hands out in turn, which one multiplication spreads.
pub(crate) type NumberMap<K, V> = HashMap<K, V, BuildHasherDefault<NumberHasher>>;

#[derive(Default)]
pub(crate) struct NumberHasher(u64);

impl Hasher for NumberHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u32((*byte).into()));
    }

    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.0 = (self.0 ^ u64::from(number)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// Slots that come into being, a chunk at a time, when they are first asked for.
#[derive(Debug)]
pub(crate) struct Table<T, const CHUNK: usize = 256>(Box<[OnceLock<Box<[T; CHUNK]>>]>);

impl<T: Default, const CHUNK: usize> Table<T, CHUNK> {
    pub(crate) fn new(len: usize) -> Self {
        Self((0..len.div_ceil(CHUNK)).map(|_| OnceLock::new()).collect())
    }

    /// The slot, if it exists yet. Any index may be given.
    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        Some(&self.0.get(index / CHUNK)?.get()?[index % CHUNK])
    }

    /// The slot, which must be within the table's length.
    #[inline(always)]
    pub(crate) fn slot(&self, index: usize) -> &T {
        let make = || Box::new(std::array::from_fn(|_| T::default()));
        &self.0[index / CHUNK].get_or_init(make)[index % CHUNK]
    }
}

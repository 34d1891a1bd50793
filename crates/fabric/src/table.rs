//! An array that grows without moving, so that reading it takes no lock.

use std::sync::OnceLock;

const CHUNK: usize = 256;

/// Slots that come into being, a chunk at a time, when they are first asked for.
#[derive(Debug)]
pub(crate) struct Table<T>(Box<[OnceLock<Box<[T; CHUNK]>>]>);

impl<T: Default> Table<T> {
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

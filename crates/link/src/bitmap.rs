//! A set of small numbers that any thread or process may add to, and that is cheap to find empty.

use std::sync::atomic::{AtomicU32, Ordering};

/// The numbers that a [`Bitmap`] can hold.
pub(crate) const BITS: usize = 32 * 32;

#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct Bitmap {
    /// Which words may have a bit set. It is set after the word and cleared before it.
    summary: AtomicU32,
    words: [AtomicU32; 32],
}

impl Bitmap {
    /// Adds a number. Whoever takes it sees what the caller wrote before.
    #[inline]
    pub fn add(&self, number: usize) {
        self.words[number / 32].fetch_or(1 << (number % 32), Ordering::AcqRel);
        self.summary.fetch_or(1 << (number / 32), Ordering::AcqRel);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.summary.load(Ordering::Relaxed) == 0
    }

    /// Removes the numbers, and passes each to `each`. Those added meanwhile may stay.
    pub fn take(&self, mut each: impl FnMut(usize)) {
        for word in ones(self.summary.swap(0, Ordering::AcqRel)) {
            ones(self.words[word].swap(0, Ordering::AcqRel)).for_each(|bit| each(word * 32 + bit));
        }
    }
}

/// The positions of the bits that are set.
#[inline]
pub fn ones(mut word: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(position)
    })
}

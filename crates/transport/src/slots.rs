//! A queue that reuses its elements, so that their buffers are allocated once.

use std::ops::{Index, IndexMut};

/// A ring of slots that doubles when full. It costs nothing until it is used.
#[derive(Debug, Default)]
pub struct Slots<T> {
    slots: Vec<T>,
    head: usize,
    len: usize,
}

impl<T: Default> Slots<T> {
    /// The number of slots in use.
    #[inline(always)]
    #[allow(clippy::len_without_is_empty, reason = "every user counts")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Appends a slot, still holding whatever it last held.
    #[inline(always)]
    pub fn push(&mut self) -> &mut T {
        if self.len == self.slots.len() {
            self.grow();
        }
        let last = self.len;
        self.len += 1;
        &mut self[last]
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.rotate_left(self.head);
        self.head = 0;
        self.slots.resize_with((2 * self.len).max(1), T::default);
    }

    /// Removes the first `count` slots, which must be in use.
    #[inline(always)]
    pub(crate) fn skip(&mut self, count: usize) {
        self.len -= count;
        self.head = (self.head + count) & self.slots.len().wrapping_sub(1);
    }

    /// Removes the first slot, and lends it until the queue is next used.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<&mut T> {
        self.len = self.len.checked_sub(1)?;
        let first = self.head;
        self.head = (first + 1) & (self.slots.len() - 1);
        Some(&mut self.slots[first])
    }
}

impl<T> Index<usize> for Slots<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        debug_assert!(index < self.len);
        &self.slots[(self.head + index) & (self.slots.len().wrapping_sub(1))]
    }
}

impl<T> IndexMut<usize> for Slots<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        debug_assert!(index < self.len);
        let mask = self.slots.len().wrapping_sub(1);
        &mut self.slots[(self.head + index) & mask]
    }
}

//! Buffers of a whole unit, kept for use again. Fresh ones would be faulted in and zeroed each time.

use std::cell::RefCell;

use crate::blocks::UNIT_BYTES;

const KEPT: usize = 64;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A buffer that may hold old data, so all of it has to be overwritten.
pub(crate) fn take(len: usize) -> Vec<u8> {
    let spare = (len as u64 == UNIT_BYTES).then(|| SPARE.with_borrow_mut(Vec::pop));
    spare.flatten().unwrap_or_else(|| vec![0; len])
}

pub(crate) fn give_back(buffer: Vec<u8>) {
    if buffer.len() as u64 == UNIT_BYTES {
        SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < KEPT).then_some(buffer)));
    }
}

//! Explaining failures in sentences, when `CORDAGE_EXPLAIN` asks for that.
//!
//! A responder that fails always leaves the cause in its record. A requester that is explaining reads
//! it there, or has the daemon do so, which answers only within a tenant.

mod causes;
mod log;
pub mod names;
mod requester;
mod scene;

use std::hash::{DefaultHasher, Hasher};

pub use self::log::{EXPLAIN, Log, TRACE};
pub(crate) use self::requester::Memo;
pub(crate) use self::scene::Scene;
use crate::memory::guarded;

/// Says that a completion queue has overrun.
#[cold]
pub(crate) fn overrun(capacity: usize) {
    if let Some(log) = Log::explanations() {
        log.tell(&format!(
            "a completion queue has overrun: it held {capacity} completions that had not been \
             polled, which is all that it can, and another came. It takes no more"
        ));
    }
}

/// A digest of the bytes at `address`, or `None` if they are not all mapped. A device must be open.
///
/// # Safety
/// Whatever is mapped in the range may be read.
pub unsafe fn digest(address: u64, len: usize) -> Option<u64> {
    let (mut hasher, mut chunk) = (DefaultHasher::new(), [0; 2048]);
    for offset in (0..len).step_by(chunk.len()) {
        let (from, len) = (address.wrapping_add(offset as u64), chunk.len().min(len - offset));
        // SAFETY: the caller's promise, and the chunk has room.
        unsafe { guarded::copy(chunk.as_mut_ptr(), from as *const u8, len) }.ok()?;
        hasher.write(&chunk[..len]);
    }
    Some(hasher.finish())
}

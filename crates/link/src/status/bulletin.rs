//! What a service shows of itself in its endpoint: bytes that only `cordage status` interprets.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering, fence};

pub const MAX_BULLETIN: usize = 32 << 10;

/// Two texts, of which one is read while the other is written.
#[repr(C, align(4096))]
pub struct Bulletin([Text; 2]);

#[repr(C)]
struct Text {
    len: AtomicU32,
    bytes: [AtomicU8; MAX_BULLETIN],
}

impl Bulletin {
    /// For one writer at a time. `edition` counts the postings.
    pub fn post(&self, edition: &AtomicU32, bytes: &[u8]) {
        let next = edition.load(Ordering::Relaxed).checked_add(1).unwrap_or(2);
        let text = &self.0[next as usize % 2];
        // A reader that sees any of these stores also sees that its edition is over.
        fence(Ordering::Release);
        text.bytes.iter().zip(bytes).for_each(|(to, byte)| to.store(*byte, Ordering::Relaxed));
        text.len.store(bytes.len() as u32, Ordering::Relaxed);
        edition.store(next, Ordering::Release);
    }

    /// It is empty, and has no memory, before the first posting.
    pub fn read(&self, edition: &AtomicU32) -> Vec<u8> {
        let attempt = |_| {
            let seen = edition.load(Ordering::Acquire);
            if seen == 0 {
                return Some(Vec::new());
            }
            let text = &self.0[seen as usize % 2];
            let bytes = text.bytes.iter().take(text.len.load(Ordering::Relaxed) as usize);
            let copy = bytes.map(|byte| byte.load(Ordering::Relaxed)).collect();
            fence(Ordering::Acquire);
            (edition.load(Ordering::Relaxed) == seen).then_some(copy)
        };
        (0..4).find_map(attempt).unwrap_or_default()
    }
}

//! Who some proxies are, as the daemon has written it in an endpoint's outbox to spare it the question.
//!
//! The daemon alone writes, and never reads back anything that it relies on. An introduction may be
//! replaced at any time, so one that is missing is asked for.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::EndpointId;
use crate::calls::Reply;

const PLACES: usize = 32;
const WORDS: usize = 15;

#[repr(C)]
struct Place {
    /// The proxy's id, and a count of the place's uses. Without an id it is free.
    word: AtomicU64,
    /// The encoded reply.
    reply: [AtomicU64; WORDS],
}

#[repr(C, align(4096))]
pub struct Introductions([Place; PLACES]);

impl Place {
    fn clear(&self) -> u64 {
        let uses = self.word.load(Ordering::Relaxed).wrapping_add(1) & u64::from(u32::MAX);
        self.word.store(uses, Ordering::Relaxed);
        fence(Ordering::Release);
        uses
    }
}

impl Introductions {
    /// Leaves the reply to [`Request::Identify`](crate::calls::Request::Identify).
    pub fn write(&self, id: EndpointId, reply: &Reply) {
        let (place, mut bytes) = (&self.0[id.get() as usize % PLACES], [0; 8 * WORDS]);
        let uses = place.clear();
        if postcard::to_slice(reply, &mut bytes).is_ok() {
            for (word, part) in place.reply.iter().zip(bytes.as_chunks().0) {
                word.store(u64::from_ne_bytes(*part), Ordering::Relaxed);
            }
            place.word.store(u64::from(id.get()) << 32 | uses, Ordering::Release);
        }
    }

    pub fn read(&self, id: EndpointId) -> Option<Reply> {
        let place = &self.0[id.get() as usize % PLACES];
        let word = place.word.load(Ordering::Acquire);
        let parts = place.reply.each_ref().map(|word| word.load(Ordering::Relaxed).to_ne_bytes());
        fence(Ordering::Acquire);
        let is_whole = word >> 32 == id.get().into() && place.word.load(Ordering::Relaxed) == word;
        is_whole.then(|| postcard::from_bytes(parts.as_flattened()).ok())?
    }

    pub fn clear(&self) {
        let used = self.0.iter().filter(|place| place.word.load(Ordering::Relaxed) >> 32 != 0);
        used.for_each(|place| _ = place.clear());
    }
}

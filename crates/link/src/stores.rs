//! Choosing how to write bulk into a ring.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as ones that bypass it. Between
//! cores that do not, each ordinary store first takes its line from the reader, and they are three times
//! slower. Threads and virtual CPUs move, so a link keeps timing both.

use std::time::Duration;

use crate::clock;

/// Smaller payloads are written the ordinary way, which gets them to the reader soonest.
pub const BULK: usize = 16 << 10;
/// Of this many frames, the first few are timed the way in use and the next few the other way.
const ROUND: u32 = 512;
const SAMPLES: u32 = 4;

/// What one writer has learned.
#[derive(Default)]
pub struct Stores {
    frames: u32,
    streaming: bool,
    /// This round's best time for a KiB, by ordinary and by streaming stores. The best is the one least
    /// touched by interrupts and page faults.
    best: [Duration; 2],
}

impl Stores {
    /// Runs `write`, telling it whether to stream its `len` bytes.
    #[inline]
    pub fn write<R>(&mut self, len: usize, write: impl FnOnce(bool) -> R) -> R {
        let place = self.frames;
        self.frames = (place + 1) % ROUND;
        let timed = place < 2 * SAMPLES;
        let streaming = self.streaming != (timed && place >= SAMPLES);
        let start = timed.then(clock::now);
        let result = write(streaming);
        if let Some(start) = start {
            self.note(place, streaming, (clock::now() - start) / (len >> 10) as u32);
        }
        result
    }

    fn note(&mut self, place: u32, streaming: bool, time: Duration) {
        let best = &mut self.best[usize::from(streaming)];
        *best = if place.is_multiple_of(SAMPLES) { time } else { time.min(*best) };
        if place == 2 * SAMPLES - 1 {
            // Streaming costs the reader more, and makes the ordinary stores that follow it look slow.
            self.streaming = self.best[1] * 5 < self.best[0] * 2;
        }
    }
}

//! Letting a stream of small frames get ahead of its reader.
//!
//! A reader that keeps up polls the very line that is written next, and then both sides pay for moving
//! that line with every frame. So a reader that catches up with a one-way stream looks away for a moment,
//! and afterwards fetches many lines at once. An exchange of requests and replies is never delayed.

use std::time::Duration;

use cordage_link::clock;

/// This many small frames in a row, while this endpoint sends nothing but acknowledgements, are a stream.
const STREAM: u32 = 16;
/// How long the reader looks away, which is the most that a stream's last frame is delayed.
const PAUSE: Duration = Duration::from_nanos(1200);

#[derive(Default)]
pub(super) struct Slip {
    /// How many frames the endpoint had sent when the run began.
    spoken: u32,
    run: u32,
    /// The last frame's sender may be waiting for its acknowledgement.
    awaited: bool,
    paused_until: Option<Duration>,
}

impl Slip {
    #[inline(always)]
    pub(super) fn note_small(&mut self, frames: u32, awaited: bool) {
        (self.run, self.awaited) = (self.run.saturating_add(frames), awaited);
    }

    #[inline(always)]
    pub(super) fn note_large(&mut self) {
        self.run = 0;
    }

    /// Ends the run if the endpoint has sent something since it began.
    #[inline(always)]
    pub(super) fn note_spoken(&mut self, spoken: u32) {
        if spoken != self.spoken {
            (self.spoken, self.run, self.paused_until) = (spoken, 0, None);
        }
    }

    #[inline(always)]
    pub(super) fn is_stream(&self) -> bool {
        self.run >= STREAM
    }

    /// Whether to leave the ring alone for now.
    #[inline(always)]
    pub(super) fn is_paused(&mut self) -> bool {
        self.paused_until = self.paused_until.filter(|until| clock::now() < *until);
        self.paused_until.is_some()
    }

    /// Notes that the ring has been found empty. If it was last time too, the stream has ended.
    #[inline(always)]
    pub(super) fn note_empty(&mut self, again: bool) {
        if again {
            self.run = 0;
        } else if self.is_stream() && !self.awaited {
            self.paused_until = Some(clock::now() + PAUSE);
        }
    }
}

//! Letting a stream of small frames get ahead of its reader.
//!
//! A reader that keeps up polls the very line that is written next, and then both sides pay for moving
//! that line with every frame. So a reader that catches up with a one-way stream looks away for a moment,
//! and afterwards fetches many lines at once. An exchange of requests and replies is never delayed.

use std::time::Duration;

use cordage_link::clock;

/// This many frames in a row, with none going the other way, are a stream.
const STREAM: u32 = 16;
/// How long the reader looks away, which is the most that a stream's last frame is delayed.
const PAUSE: Duration = Duration::from_nanos(1200);

#[derive(Default)]
pub(super) struct Slip {
    /// The acknowledgement on the last frame, and how many in a row have carried it.
    ack: u32,
    run: u32,
    paused_until: Option<Duration>,
}

impl Slip {
    #[inline(always)]
    pub(super) fn note_frame(&mut self, ack: u32, small: bool) {
        self.run = if small && ack == self.ack { self.run.saturating_add(1) } else { 0 };
        self.ack = ack;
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
        } else if self.is_stream() {
            self.paused_until = Some(clock::now() + PAUSE);
        }
    }
}

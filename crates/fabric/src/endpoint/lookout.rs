//! A thread that is about to wait for a connection event, and first looks out for it itself.
//!
//! Otherwise each of a connection's three messages wakes the progress thread, which wakes the program.

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use cordage_link::{Door, clock};

use super::{Endpoint, Pace};

/// Long enough for a sleeping peer to wake and answer.
const SPIN: Duration = Duration::from_micros(150);

impl Endpoint {
    /// Makes progress until `has_come` or for a short while, during which datagrams ring no doorbell.
    pub(crate) fn look_out(&self, has_come: impl Fn() -> bool) {
        let (start, courtesy) = (clock::now(), self.courtesy());
        if courtesy.is_sleepy(start) {
            return;
        }
        let lookouts = &self.inbox.head.lookouts.0;
        lookouts.fetch_add(1, Ordering::SeqCst);
        let mut polls = 0;
        while !has_come() {
            self.poll();
            polls += 1;
            if polls >= courtesy.patience() {
                let now = clock::now();
                if now > start + SPIN || courtesy.is_sleepy(now) {
                    break;
                }
                polls = 0;
                courtesy.give_way(now - start, !self.is_direct());
            }
        }
        lookouts.fetch_sub(1, Ordering::SeqCst);
        // A sender that has counted on this thread had pushed its datagram before.
        fence(Ordering::SeqCst);
        self.receive(Pace::Thorough);
        self.send_all();
    }
}

/// Whether a thread behind the door is sure to find what has just been pushed.
pub(super) fn is_posted(door: &Door) -> bool {
    fence(Ordering::SeqCst);
    door.inbox.head.lookouts.0.load(Ordering::Relaxed) != 0
}

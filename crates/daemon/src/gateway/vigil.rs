//! Keeping the core until the answer to what has just left arrives.
//!
//! A program that polls on the daemon's core has nothing to do until then. If the two went on yielding to
//! each other, the answer would wait for up to two switches more, each as dear as half a trip through the
//! kernel's network. On a slower network, or where the program that answers needs this very core, a wait
//! finds nothing, and each such wait halves how often it is tried.

use crate::fabric::Fabric;

/// The longest wait, in nanoseconds.
const PATIENCE: u64 = 80_000;
/// After this many waits in a row that were in vain, it tries one time in two to that power.
const MAX_MISSES: u32 = 8;

#[derive(Default)]
pub(super) struct Vigil {
    /// The last thing to happen was that a sender's few frames left, all of them.
    pub(super) is_due: bool,
    misses: u32,
    /// The chances to wait that are still to be let go.
    abstain: u32,
}

impl Fabric {
    /// Waits, if that is worth it, until some endpoint has something to do.
    pub(crate) fn keep_vigil(&mut self) {
        let vigil = &mut self.gateways.vigil;
        if !vigil.is_due || vigil.abstain > 0 {
            vigil.abstain -= u32::from(std::mem::take(&mut vigil.is_due));
            return;
        }
        let mut now = crate::now();
        let deadline = now + PATIENCE;
        while self.gateways.vigil.is_due && now < deadline && !self.relay(now) {
            self.turn_gateways(now);
            now = crate::now();
        }
        let vigil = &mut self.gateways.vigil;
        let is_miss = std::mem::take(&mut vigil.is_due);
        vigil.misses = if is_miss { MAX_MISSES.min(vigil.misses + 1) } else { 0 };
        vigil.abstain = (1 << vigil.misses) - 1;
    }
}

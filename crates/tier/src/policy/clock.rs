//! The clock policy, with a few chances in place of one.

use super::Judge;

/// A batch is cold when the hand has passed it this often without finding it used.
const CHANCES: u8 = 8;

/// Scans every batch as often as may be.
pub struct Clock;

impl Judge for Clock {
    /// The passes since it was last found used.
    type Belief = u8;

    fn learn(&mut self, passes: &mut u8, used: bool, _: f32) -> bool {
        *passes = if used { 0 } else { passes.saturating_add(1) };
        false
    }

    fn heat(&mut self, passes: &u8) -> Option<f32> {
        // It falls through the lower threshold at the last chance.
        Some(1.0 / (1.0 + 1.55 * f32::from(*passes) / f32::from(CHANCES)))
    }

    fn age(&mut self, _: &mut u8) {}
}

//! SOL: Thompson sampling of each batch's chance of being used.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand_distr::{Beta, Distribution};

use super::Judge;

/// The scans that it takes to judge a batch.
const EVIDENCE: f32 = 2.0;

/// The scans' worth of evidence that outlasts an epoch.
const MEMORY: f32 = 4.0;
/// What was thought less likely than this is a surprise.
const SURPRISE: f32 = 0.25;

/// A batch that does what a draw from its posterior predicts is scanned half as often, and one that
/// surprises as often as may be.
pub struct Sol(SmallRng);

/// The scans that found it used and unused, and whether the last found it used.
#[derive(Default)]
pub struct Counts(f32, f32, bool);

impl Sol {
    /// One whose draws follow from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    fn draw(&mut self, Counts(used, unused, _): &Counts) -> f32 {
        Beta::new(1.0 + used, 1.0 + unused).expect("both are positive").sample(&mut self.0)
    }
}

impl Judge for Sol {
    type Belief = Counts;

    fn learn(&mut self, counts: &mut Counts, used: bool, share: f32) -> bool {
        let chance = self.draw(counts);
        counts.2 = used;
        // A short look that finds nothing says less than a long one.
        match used {
            true => counts.0 += 1.0,
            false => counts.1 += share.sqrt(),
        }
        (if used { chance } else { 1.0 - chance }) > SURPRISE
    }

    fn heat(&mut self, counts: &Counts) -> Option<f32> {
        // No draw outweighs a use that has just been seen.
        let least = if counts.2 { 0.5 } else { 0.0 };
        (counts.0 + counts.1 >= EVIDENCE).then(|| self.draw(counts).max(least))
    }

    fn age(&mut self, counts: &mut Counts) {
        let kept = (MEMORY / (counts.0 + counts.1)).min(1.0);
        (counts.0, counts.1) = (counts.0 * kept, counts.1 * kept);
    }
}

//! A case is the random numbers that a test draws, so any test can be replayed and varied alike.

use std::fmt;
use std::str::FromStr;

use rand::Rng;

/// A case with more has a name that nobody would paste.
const MAX_CHANGES: usize = 24;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Case {
    seed: u32,
    changes: Vec<Change>,
    /// How many numbers its test has drawn.
    pub drawn: u32,
}

/// Another seed for the draws from `first` to `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Change {
    first: u32,
    last: u32,
    seed: u32,
}

impl Case {
    pub fn new(seed: u32) -> Self {
        Self { seed, changes: Vec::new(), drawn: 0 }
    }

    /// The next number, by the finalizer of SplitMix64.
    pub fn draw(&mut self) -> u64 {
        let covers = |change: &&Change| (change.first..=change.last).contains(&self.drawn);
        let seed = self.changes.iter().rfind(covers).map_or(self.seed, |change| change.seed);
        self.drawn += 1;
        let word =
            (u64::from(seed) << 32 | u64::from(self.drawn)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    }

    /// The same, but for one draw, a few, or all from some point on.
    pub fn varied(&self, random: &mut impl Rng) -> Self {
        let first = random.random_range(0..self.drawn.max(1));
        let last = first.saturating_add([0, 0, 3, u32::MAX][random.random_range(0..4)]);
        let mut changes = self.changes.clone();
        changes.retain(|change| change.first < first || change.last > last);
        changes.truncate(MAX_CHANGES - 1);
        changes.push(Change { first, last, seed: random.random() });
        Self { seed: self.seed, changes, drawn: 0 }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.seed)?;
        self.changes
            .iter()
            .try_for_each(|it| write!(f, ",{:x},{:x},{:x}", it.first, it.last, it.seed))
    }
}

impl FromStr for Case {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let numbers = text.split(',').map(|word| u32::from_str_radix(word, 16).map_err(drop));
        let numbers = numbers.collect::<Result<Vec<_>, _>>()?;
        let (changes, []) = numbers[1..].as_chunks() else { return Err(()) };
        let changes = changes.iter().map(|&[first, last, seed]| Change { first, last, seed });
        Ok(Self { changes: changes.collect(), ..Self::new(numbers[0]) })
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;

    #[test]
    fn a_variation_differs_only_where_it_says_and_is_replayed_by_its_name() {
        let draws = |case: &mut Case| [(); 50].map(|()| case.draw());
        let (mut random, mut case) = (SmallRng::seed_from_u64(1), Case::new(7));
        let mut before = draws(&mut case);
        for _ in 0..20 {
            case = case.varied(&mut random);
            assert_eq!(case.to_string().parse().as_ref(), Ok(&case));
            let (after, Change { first, last, .. }) =
                (draws(&mut case), case.changes[case.changes.len() - 1]);
            assert!(
                (0..50).all(|at| (first..=last).contains(&at)
                    != (before[at as usize] == after[at as usize]))
            );
            before = after;
        }
        assert_eq!(["", "1,2", "x"].map(str::parse::<Case>), [Err(()), Err(()), Err(())]);
    }
}

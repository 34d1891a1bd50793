//! Suites, rows and their outcomes.

use std::fmt;

/// Rows that are run together.
pub struct Suite {
    /// What `SUITE=` calls it.
    pub name: &'static str,
    /// How many rounds make it take about a minute.
    pub rounds: usize,
    pub(crate) rows: &'static [Row],
}

impl Suite {
    /// The rows with these names, or all rows if no name is given.
    pub fn select(&self, names: &[String]) -> Result<Vec<&'static Row>, String> {
        if names.is_empty() {
            return Ok(self.rows.iter().collect());
        }
        let find = |name: &String| {
            self.rows.iter().find(|row| row.name == name).ok_or_else(|| {
                let known: Vec<_> = self.rows.iter().map(|row| row.name).collect();
                format!("suite {} has no row {name:?}, only {}", self.name, known.join(", "))
            })
        };
        names.iter().map(find).collect()
    }
}

/// One comparison.
pub struct Row {
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    pub(crate) unit: &'static str,
    pub(crate) ours: fn() -> f64,
    pub(crate) peer: fn() -> f64,
    pub(crate) peer_name: &'static str,
    pub(crate) target: Target,
}

impl Row {
    /// Runs each side `rounds` times, changing which goes first.
    pub fn measure(&'static self, rounds: usize) -> Outcome {
        let (mut ours, mut peer) = (Vec::new(), Vec::new());
        for round in 0..rounds {
            let mut sides = [(self.ours, &mut ours), (self.peer, &mut peer)];
            sides.rotate_left(round % 2);
            for (measure, samples) in sides {
                let sample = measure();
                assert!(sample.is_finite() && sample > 0.0, "{} measured {sample}", self.name);
                samples.push(sample);
            }
        }
        Outcome { row: self, ours: Samples::new(ours), peer: Samples::new(peer) }
    }
}

/// A bound on our figure divided by the peer's.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The row is an experiment.
    None,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::AtMost(bound) => format!("at most {bound}"),
            Self::AtLeast(bound) => format!("at least {bound}"),
            Self::None => "none".to_owned(),
        })
    }
}

/// The figures of one side, in ascending order.
pub(crate) struct Samples(Vec<f64>);

impl Samples {
    fn new(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self(samples)
    }

    pub(crate) fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }

    pub(crate) fn range(&self) -> (f64, f64) {
        (self.0[0], self.0[self.0.len() - 1])
    }
}

/// What a row measured.
pub struct Outcome {
    pub(crate) row: &'static Row,
    pub(crate) ours: Samples,
    pub(crate) peer: Samples,
}

impl Outcome {
    pub(crate) fn ratio(&self) -> f64 {
        self.ours.median() / self.peer.median()
    }

    pub(crate) fn meets_target(&self) -> bool {
        match self.row.target {
            Target::AtMost(bound) => self.ratio() <= bound,
            Target::AtLeast(bound) => self.ratio() >= bound,
            Target::None => true,
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// A row whose ratio is 1.5.
    pub(crate) const fn row(target: Target) -> Row {
        let (name, title, unit, peer_name) = ("lat", "Latency", "us", "A & B");
        Row { name, title, unit, ours: || 0.3, peer: || 0.2, peer_name, target }
    }

    #[test]
    fn the_median_ignores_an_outlier() {
        assert_eq!(Samples::new(vec![900.0, 1.0, 2.0]).median(), 2.0);
        assert_eq!(Samples::new(vec![900.0, 1.0, 2.0, 4.0]).median(), 3.0);
    }

    #[test]
    fn a_verdict_follows_the_direction_of_its_target() {
        static ROWS: [Row; 4] = [
            row(Target::AtMost(2.0)),
            row(Target::AtMost(1.0)),
            row(Target::AtLeast(2.0)),
            row(Target::AtLeast(1.0)),
        ];
        let verdicts = ROWS.each_ref().map(|row| row.measure(3).meets_target());
        assert_eq!(verdicts, [true, false, false, true]);
    }
}

//! Outcomes as a table and as JSON.

use crate::Outcome;
use crate::row::{Samples, Target};

/// What goes above the table's [lines](line()).
pub fn heading(rounds: usize) -> String {
    let columns = ["row", "unit", "cordage", "peer", "ratio", "target", "verdict", "peer is"];
    format!("Medians of {rounds} interleaved runs, with their ranges\n{}", layout(columns))
}

/// A line of the table.
pub fn line(outcome: &Outcome) -> String {
    let spread = |samples: &Samples| {
        let (least, most) = samples.range();
        format!("{} ({}-{})", figure(samples.median()), figure(least), figure(most))
    };
    layout([
        outcome.row.name,
        outcome.row.unit,
        &spread(&outcome.ours),
        &spread(&outcome.peer),
        &figure(outcome.ratio()),
        &outcome.row.target.to_string(),
        match (outcome.row.target, outcome.meets_target()) {
            (Target::None, _) => "-",
            (_, true) => "met",
            (_, false) => "MISSED",
        },
        outcome.row.peer_name,
    ])
}

fn layout([name, unit, ours, peer, ratio, target, verdict, peer_name]: [&str; 8]) -> String {
    format!("{name:15} {unit:5} {ours:20} {peer:20} {ratio:7} {target:13} {verdict:8} {peer_name}")
}

/// A row as one line of JSON.
pub fn json(outcome: &Outcome) -> String {
    let row = serde_json::json!({
        "name": outcome.row.name,
        "unit": outcome.row.unit,
        "ours": outcome.ours.median(),
        "peer": outcome.peer.median(),
        "peer_name": outcome.row.peer_name,
    });
    row.to_string()
}

/// A positive value to three significant digits.
pub(crate) fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::row::{Row, Target, tests::row};

    static ROW: Row = row(Target::AtMost(1.2));

    #[test]
    fn json_has_the_fixed_fields() {
        let parsed: Value = serde_json::from_str(&super::json(&ROW.measure(1))).unwrap();
        let expected =
            json!({"name": "lat", "unit": "us", "ours": 0.3, "peer": 0.2, "peer_name": "A & B"});
        assert_eq!(parsed, expected);
    }

    #[test]
    fn a_line_shows_the_ratio_and_the_verdict() {
        let line = super::line(&ROW.measure(1));
        assert!(line.contains("1.50    at most 1.2   MISSED"), "{line}");
    }
}

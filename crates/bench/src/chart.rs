//! Outcomes as a bar chart for the docs.

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::Outcome;
use crate::report::figure;
use crate::row::Target;

const WIDTH: u32 = 760;
const PANEL_HEIGHT: u32 = 88;
const BAR_LEFT: i32 = 230;
const BAR_LENGTH: f64 = 420.0;
const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xb5);
const PEER: RGBColor = RGBColor(0xa8, 0xad, 0xb3);

/// An SVG image with a pair of bars for each outcome. Every pair has its own scale, from zero.
pub fn svg(outcomes: &[Outcome]) -> String {
    let mut svg = String::new();
    let size = (WIDTH, PANEL_HEIGHT * outcomes.len() as u32);
    draw(SVGBackend::with_string(&mut svg, size).into_drawing_area(), outcomes)
        .expect("drawing into a string cannot fail");
    svg
}

fn draw(
    image: DrawingArea<SVGBackend, Shift>,
    outcomes: &[Outcome],
) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
    image.fill(&WHITE)?;
    let plain = TextStyle::from(("sans-serif", 16));
    let bold = TextStyle::from(("sans-serif", 17, FontStyle::Bold));
    for (panel, outcome) in image.split_evenly((outcomes.len(), 1)).iter().zip(outcomes) {
        let row = outcome.row;
        let better = match row.target {
            Target::AtMost(_) => " (lower is better)",
            Target::AtLeast(_) => " (higher is better)",
            Target::None => "",
        };
        panel.draw_text(&format!("{}{better}", row.title), &bold, (12, 10))?;

        let (ours, peer) = (outcome.ours.median(), outcome.peer.median());
        let bars = [(32, "cordage", ours, OURS), (56, row.peer_name, peer, PEER)];
        for (top, name, value, colour) in bars {
            let right = BAR_LEFT + (BAR_LENGTH * value / ours.max(peer)).ceil() as i32;
            panel.draw_text(name, &plain, (12, top + 4))?;
            panel.draw(&Rectangle::new([(BAR_LEFT, top), (right, top + 19)], colour.filled()))?;
            let label = format!("{} {}", figure(value), row.unit);
            panel.draw_text(&label, &plain, (right + 8, top + 4))?;
        }
    }
    image.present()
}

#[cfg(test)]
mod tests {
    use crate::row::{Row, Target, tests::row};

    #[test]
    fn bars_are_to_scale_and_labelled() {
        static ROW: Row = row(Target::AtMost(1.0));
        let svg = super::svg(&[ROW.measure(1)]);
        for expected in [r#"width="420""#, r#"width="280""#, "0.300 us", "A &amp; B", "lower is"] {
            assert!(svg.contains(expected), "no {expected} in {svg}");
        }
    }
}

//! The chart of tail latency against load, for each scheduling policy and placement of the agent.

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::programs::sched::get_p99;

const LOADS: [f64; 5] = [0.1, 0.3, 0.5, 0.6, 0.7];

/// A name, the service's options, and a colour. A light colour is the dark one's policy on the host.
const CURVES: [(&str, &str, RGBColor); 7] = [
    ("FIFO, on the host", "--policy fifo", RGBColor(0xf0, 0xa8, 0x78)),
    ("FIFO, emulated PCIe", "--policy fifo --pcie", RGBColor(0xc2, 0x4e, 0x00)),
    ("Linux thread pool", "--linux", RGBColor(0x70, 0x75, 0x7b)),
    ("Shinjuku, on the host", "--policy shinjuku", RGBColor(0x8c, 0xbb, 0xe3)),
    ("Shinjuku, emulated PCIe", "--policy shinjuku --pcie", RGBColor(0x1f, 0x6f, 0xb5)),
    ("Multi-queue, on the host", "--policy multi-queue", RGBColor(0x8f, 0xd1, 0x9e)),
    ("Multi-queue, emulated PCIe", "--policy multi-queue --pcie", RGBColor(0x1b, 0x7f, 0x3b)),
];

/// Measures every point once, which takes about a minute, and returns an SVG image.
pub fn svg() -> String {
    let figures = CURVES.map(|(_, options, _)| LOADS.map(|load| get_p99(options, load)));
    let mut svg = String::new();
    draw(SVGBackend::with_string(&mut svg, (760, 400)).into_drawing_area(), &figures)
        .expect("drawing into a string cannot fail");
    svg
}

fn draw(
    image: DrawingArea<SVGBackend, Shift>,
    figures: &[[f64; LOADS.len()]],
) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
    image.fill(&WHITE)?;
    let (plot, legend) = image.split_horizontally(540);
    let (plain, highest) =
        (("sans-serif", 15), figures.as_flattened().iter().fold(1e5, |a, b| b.max(a)));
    let mut chart = ChartBuilder::on(&plot)
        .caption("GET p99 among range scans (lower is better)", ("sans-serif", 17, FontStyle::Bold))
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(76)
        .build_cartesian_2d(0.0..0.8, (10.0..highest).log_scale())?;
    let mut mesh = chart.configure_mesh();
    mesh.x_desc("offered load").y_desc("microseconds").label_style(plain).max_light_lines(0);
    mesh.y_label_formatter(&|micros| format!("{micros:.0}")).draw()?;
    for (((name, _, colour), figures), top) in CURVES.iter().zip(figures).zip((60..).step_by(26)) {
        let points = || LOADS.into_iter().zip(figures.iter().copied());
        chart.draw_series([PathElement::new(Vec::from_iter(points()), colour.stroke_width(2))])?;
        chart.draw_series(points().map(|point| Circle::new(point, 3, colour.filled())))?;
        legend.draw(&Rectangle::new([(0, top + 4), (18, top + 8)], colour.filled()))?;
        legend.draw_text(name, &plain.into(), (26, top))?;
    }
    image.present()
}

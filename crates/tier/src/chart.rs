//! A run's hot and cold bytes and its faults over time, as SVG.

use std::fmt::Write;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use cordage_units::show_size;

use crate::report::Paging;

/// With this many points, every other is dropped.
const POINTS: usize = 1024;
const LEFT: f64 = 90.0;
const WIDTH: f64 = 680.0;

#[derive(Clone, Copy)]
struct Point {
    seconds: f64,
    hot: u64,
    cold: u64,
    faults: u64,
}

pub struct Chart {
    file: File,
    start: Instant,
    points: Vec<Point>,
    /// The least seconds between two points.
    spacing: f64,
}

impl Chart {
    pub fn new(file: File) -> Self {
        Self { file, start: Instant::now(), points: Vec::new(), spacing: 0.1 }
    }

    /// Adds a point if one is due, and then draws the file anew.
    pub fn note(&mut self, &Paging { hot, cold, faults, .. }: &Paging) {
        let seconds = self.start.elapsed().as_secs_f64();
        if self.points.last().is_some_and(|last| seconds < last.seconds + self.spacing) {
            return;
        }
        if self.points.len() == POINTS {
            self.points = self.points.iter().step_by(2).copied().collect();
            self.spacing = 2.0 * seconds / POINTS as f64;
        }
        self.points.push(Point { seconds, hot, cold, faults });
        let svg = self.draw(seconds);
        // A chart is not worth stopping the program for.
        let _ = self
            .file
            .write_all_at(svg.as_bytes(), 0)
            .and_then(|()| self.file.set_len(svg.len() as u64));
    }

    fn draw(&self, end: f64) -> String {
        let mut svg = String::from(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 800 400' font-family='sans-serif' \
             font-size='13'>\n<rect width='800' height='400' fill='white'/>\n",
        );
        // An area over the line at `base`, which a value of `most` fills to `height`.
        let mut area = |values: &[f64], most: f64, (base, height): (f64, f64), colour| {
            let _ = write!(svg, "<polygon fill='{colour}' points='{LEFT},{base}");
            for (point, value) in self.points.iter().zip(values) {
                let (x, y) =
                    (LEFT + WIDTH * point.seconds / end, base - height * value / most.max(1.0));
                let _ = write!(svg, " {x:.1},{y:.1}");
            }
            let _ = writeln!(svg, " {},{base}'/>", LEFT + WIDTH);
        };
        let series = |of: fn(&Point) -> u64| -> Vec<_> {
            self.points.iter().map(|it| of(it) as f64).collect()
        };
        let peak = |values: &[f64]| values.iter().copied().fold(0.0, f64::max);
        let (all, hot) = (series(|it| it.hot + it.cold), series(|it| it.hot));
        let rate = |pair: &[Point]| {
            (pair[1].faults - pair[0].faults) as f64 / (pair[1].seconds - pair[0].seconds)
        };
        let rates: Vec<_> = [0.0].into_iter().chain(self.points.windows(2).map(rate)).collect();
        area(&all, peak(&all), (250.0, 210.0), "#9ecae1");
        area(&hot, peak(&all), (250.0, 210.0), "#e6550d");
        area(&rates, peak(&rates), (370.0, 80.0), "#555");
        let (bytes, faults) = (show_size(peak(&all) as u64), peak(&rates));
        let _ = write!(
            svg,
            "<path d='M90 40V250H770M90 290V370H770' fill='none' stroke='black'/>\n\
             <text x='90' y='26'><tspan fill='#e6550d'>Hot</tspan> and <tspan fill='#3182bd'>cold</tspan> memory</text>\n\
             <text x='90' y='280'>Faults a second</text>\n<text x='90' y='388'>0 s</text>\n\
             <g text-anchor='end'><text x='84' y='45'>{bytes}</text><text x='84' y='254'>0</text>\n\
             <text x='84' y='295'>{faults:.0}</text><text x='84' y='374'>0</text>\n\
             <text x='770' y='388'>{end:.1} s</text></g>\n</svg>\n"
        );
        svg
    }
}

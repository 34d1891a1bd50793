//! A run's hot and cold bytes and its faults over time, as SVG.

use std::fmt::Write;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{Builder, JoinHandle};
use std::time::Instant;

use crate::report::Paging;

/// With this many points, every other is dropped.
const POINTS: usize = 1024;
/// The least seconds between two points.
const SPACING: f64 = 0.1;
const LEFT: f64 = 90.0;
const WIDTH: f64 = 680.0;

#[derive(Clone, Copy)]
struct Point {
    seconds: f64,
    hot: u64,
    cold: u64,
    faults: u64,
}

/// Drawing and writing happen on a thread of its own, so that no fault waits for them. Dropping it
/// waits for the last drawing.
pub struct Chart {
    start: Instant,
    /// When the next point is due, in seconds.
    due: f64,
    painter: Option<(SyncSender<Point>, JoinHandle<()>)>,
}

impl Chart {
    pub fn start(file: File) -> std::io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(POINTS);
        let thread = Builder::new().name("chart".into()).spawn(move || paint(&file, &receiver))?;
        Ok(Self { start: Instant::now(), due: 0.0, painter: Some((sender, thread)) })
    }

    /// Adds a point if one is due. It never waits: a file that is stuck loses points.
    pub fn note(&mut self, &Paging { hot, cold, faults, .. }: &Paging) {
        let seconds = self.start.elapsed().as_secs_f64();
        if let Some((sender, _)) = self.painter.as_ref().filter(|_| seconds >= self.due) {
            self.due = seconds + SPACING.max(2.0 * seconds / POINTS as f64);
            let _ = sender.try_send(Point { seconds, hot, cold, faults });
        }
    }
}

impl Drop for Chart {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.painter.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn paint(file: &File, arrivals: &Receiver<Point>) {
    let mut run = Run { points: Vec::new() };
    while let Ok(first) = arrivals.recv() {
        [first].into_iter().chain(arrivals.try_iter()).for_each(|point| run.add(point));
        let svg = run.draw(run.points.last().unwrap_or(&first).seconds);
        // A chart is not worth stopping the program for.
        let _ = file.write_all_at(svg.as_bytes(), 0).and_then(|()| file.set_len(svg.len() as u64));
    }
}

struct Run {
    points: Vec<Point>,
}

impl Run {
    fn add(&mut self, point: Point) {
        if self.points.len() == POINTS {
            self.points = self.points.iter().step_by(2).copied().collect();
        }
        self.points.push(point);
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
        let (mebibytes, faults) = (peak(&all) / f64::from(1 << 20), peak(&rates));
        let _ = write!(
            svg,
            "<path d='M90 40V250H770M90 290V370H770' fill='none' stroke='black'/>\n\
             <text x='90' y='26'><tspan fill='#e6550d'>Hot</tspan> and <tspan fill='#3182bd'>cold</tspan> memory</text>\n\
             <text x='90' y='280'>Faults a second</text>\n<text x='90' y='388'>0 s</text>\n\
             <g text-anchor='end'><text x='84' y='45'>{mebibytes:.1} MiB</text><text x='84' y='254'>0</text>\n\
             <text x='84' y='295'>{faults:.0}</text><text x='84' y='374'>0</text>\n\
             <text x='770' y='388'>{end:.1} s</text></g>\n</svg>\n"
        );
        svg
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_point_is_in_the_file_once_the_chart_is_dropped() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut chart = Chart::start(file.reopen().unwrap()).unwrap();
        for step in 1..=500 {
            chart.due = 0.0;
            chart.note(&Paging { hot: step << 20, ..Paging::default() });
        }
        drop(chart);
        let svg = std::fs::read_to_string(file.path()).unwrap();
        assert!(svg.contains("500.0 MiB") && svg.ends_with("</svg>\n"), "{svg}");
    }
}

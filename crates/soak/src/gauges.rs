//! What must not grow.

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// With fewer samples, buffers are still being touched for the first time.
const WARM: usize = 100;

/// A figure, and how far it may rise in a long run and in a short one.
struct Gauge(&'static str, [u64; 2]);

const PROCESS: &[Gauge] = &[
    Gauge("private KiB", [1024, 16_384]),
    Gauge("shared KiB", [1024, 16_384]),
    Gauge("descriptors", [2, 32]),
    Gauge("mappings", [4, 64]),
    Gauge("threads", [1, 8]),
];
const DIRECTORY: &[Gauge] = &[Gauge("KiB", [512, 8192]), Gauge("files", [2, 32])];

struct Subject {
    name: String,
    gauges: &'static [Gauge],
    samples: Vec<Vec<u64>>,
}

#[derive(Default)]
pub struct Gauges(Vec<Subject>);

impl Gauges {
    pub fn measure_process(&mut self, name: &str, pid: u32) {
        let read =
            |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let status = read("status");
        let field = |name| status.split_once(name)?.1.split_whitespace().next()?.parse().ok();
        let [private, shared, swapped, threads] =
            ["RssAnon:", "RssShmem:", "VmSwap:", "Threads:"].map(|name| field(name).unwrap_or(0));
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
        let mappings = read("maps").lines().count();
        let sample = vec![private + swapped, shared, descriptors as u64, mappings as u64, threads];
        self.add(name, PROCESS, sample);
    }

    pub fn measure_directory(&mut self, name: &str, directory: &Path) {
        let (mut kib, mut files, mut pending) = (0, 0, vec![directory.to_owned()]);
        while let Some(directory) = pending.pop() {
            for entry in directory.read_dir().into_iter().flatten().flatten() {
                let Ok(metadata) = entry.metadata() else { continue };
                (kib, files) = (kib + metadata.blocks() / 2, files + 1);
                pending.extend(metadata.is_dir().then(|| entry.path()));
            }
        }
        self.add(name, DIRECTORY, vec![kib, files]);
    }

    fn add(&mut self, name: &str, gauges: &'static [Gauge], sample: Vec<u64>) {
        match self.0.iter_mut().find(|subject| subject.name == name) {
            Some(subject) => subject.samples.push(sample),
            None => self.0.push(Subject { name: name.into(), gauges, samples: vec![sample] }),
        }
    }

    pub fn latest(&self) -> String {
        let show = |it: &Subject| format!("{} {:?}", it.name, it.samples[it.samples.len() - 1]);
        self.0.iter().map(show).collect::<Vec<_>>().join(", ")
    }

    /// Each figure's median early and late in the run.
    pub fn table(&self) -> String {
        let (mut table, mut heading) = (String::new(), "");
        for subject in &self.0 {
            let mut row = |name: &str, cells: Vec<String>| {
                let _ = write!(table, "{name:16}");
                cells.iter().for_each(|cell| _ = write!(table, "{cell:>17}"));
                table.push('\n');
            };
            if std::mem::replace(&mut heading, subject.gauges[0].0) != heading {
                row("", subject.gauges.iter().map(|gauge| gauge.0.into()).collect());
            }
            row(
                &subject.name,
                subject.trends([50, 50]).map(|(_, from, to)| format!("{from} > {to}")).collect(),
            );
        }
        table
    }

    /// Fails with each figure that has grown. It takes four samples.
    pub fn judge(&self) -> Result<(), String> {
        let mut grown = Vec::new();
        for subject in &self.0 {
            // What is held for a peer that has just died comes and goes, whereas a leak raises the floor.
            for (Gauge(name, allowed), from, to) in subject.trends([90, 25]) {
                if to > from + allowed[usize::from(subject.samples.len() < WARM)] {
                    grown.push(format!("{}: {name} grew from {from} to {to}", subject.name));
                }
            }
        }
        if grown.is_empty() { Ok(()) } else { Err(grown.join("; ")) }
    }
}

impl Subject {
    /// Each figure in the run's second quarter and in its last, at these percentiles.
    fn trends(&self, percentiles: [usize; 2]) -> impl Iterator<Item = (&Gauge, u64, u64)> {
        let len = self.samples.len();
        self.gauges.iter().enumerate().map(move |(index, gauge)| {
            let quantile = |samples: &[Vec<u64>], percent: usize| {
                let mut values: Vec<_> = samples.iter().map(|sample| sample[index]).collect();
                values.sort_unstable();
                values.get(values.len() * percent / 100).copied().unwrap_or(0)
            };
            let (early, late) = (&self.samples[len / 4..len / 2], &self.samples[len * 3 / 4..]);
            (gauge, quantile(early, percentiles[0]), quantile(late, percentiles[1]))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(files: impl Fn(u64) -> u64) -> Result<(), String> {
        let mut gauges = Gauges::default();
        (0..600).for_each(|episode| gauges.add("h1", DIRECTORY, vec![0, files(episode)]));
        gauges.judge()
    }

    #[test]
    fn warming_up_and_spikes_pass_and_a_slow_leak_does_not() {
        assert_eq!(verdict(|episode| episode.min(140)), Ok(()));
        assert_eq!(verdict(|episode| if episode > 400 { episode % 2 * 50 } else { 0 }), Ok(()));
        assert_eq!(verdict(|episode| episode / 50), Err("h1: files grew from 5 to 9".into()));
    }
}

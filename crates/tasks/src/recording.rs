//! A record of the tasks that ran, as a trace for Perfetto and as a graph for Graphviz.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use cordage_ring::Lock;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Default)]
struct Entry {
    name: String,
    is_system: bool,
    parent: Option<u64>,
    barrier: u64,
    /// The tasks and barriers that it followed, and whether it needed each to succeed.
    after: BTreeMap<u64, bool>,
    /// Its thread, its start and its length. A system's is its generator's.
    ran: Option<(u32, Instant, Duration)>,
    ending: Option<Ending>,
    late: Option<Duration>,
}

/// The first tasks since [`Runtime::take_recording`](crate::Runtime::take_recording) was last called.
#[derive(Clone, Default)]
pub struct Recording {
    entries: BTreeMap<u64, Entry>,
    threads: Vec<String>,
    left_out: u64,
}

pub(crate) struct Recorder {
    limit: usize,
    recording: Lock<Recording>,
}

impl Recorder {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, recording: Lock::default() }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.recording.lock().entries.len() < self.limit
    }

    pub(crate) fn added(&self, serial: u64, parent: Option<u64>, barrier: u64) {
        let mut recording = self.recording.lock();
        match recording.entries.len() < self.limit {
            true => {
                _ = recording.entries.insert(serial, Entry { parent, barrier, ..Entry::default() })
            }
            false => recording.left_out += 1,
        }
    }

    pub(crate) fn forget(&self, serial: u64) {
        self.recording.lock().entries.remove(&serial);
    }

    fn change(&self, serial: u64, change: impl FnOnce(&mut Entry)) {
        self.recording.lock().entries.get_mut(&serial).map(change);
    }

    pub(crate) fn named(&self, serial: u64, name: String, is_system: bool) {
        self.change(serial, |entry| (entry.name, entry.is_system) = (name, is_system));
    }

    pub(crate) fn linked(&self, before: u64, serial: u64, needed: bool) {
        self.change(serial, |entry| *entry.after.entry(before).or_default() |= needed);
    }

    pub(crate) fn ran(&self, serial: u64, thread: u32, start: Instant, took: Duration) {
        self.change(serial, |entry| entry.ran = Some((thread, start, took)));
    }

    pub(crate) fn ended(&self, serial: u64, ending: Ending, late: Option<Duration>) {
        self.change(serial, |entry| (entry.ending, entry.late) = (Some(ending), late));
    }

    pub(crate) fn take(&self, threads: Vec<String>) -> Recording {
        Recording { threads, ..std::mem::take(&mut self.recording.lock()) }
    }
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

/// A string of the DOT language that Graphviz shows as it is.
fn quoted(text: &str) -> String {
    let shown = text.replace(char::is_control, " ").replace('&', "&amp;");
    format!("\"{}\"", shown.replace('\\', "\\\\").replace('"', "\\\""))
}

impl Recording {
    /// How many tasks were past the limit, and are missing.
    pub fn left_out(&self) -> u64 {
        self.left_out
    }

    /// Writes JSON in the trace event format, which Perfetto opens: a track for each thread, a slice for each
    /// task that ran, and an arrow for each result that it needed.
    pub fn write_trace(&self, out: impl Write) -> io::Result<()> {
        let ran = || self.entries.iter().filter_map(|(id, entry)| Some((id, entry, entry.ran?)));
        let origin = ran().map(|(_, _, (_, start, _))| start).min().unwrap_or_else(Instant::now);
        let at = |time: Instant| microseconds(time - origin);
        let mut events = Vec::new();
        for thread in ran().map(|(_, _, (thread, ..))| thread).collect::<BTreeSet<_>>() {
            let name = self.threads.get(thread as usize).map_or("caller", String::as_str);
            events.push(json!({
                "ph": "M", "pid": 1, "tid": thread + 1, "name": "thread_name", "args": {"name": name},
            }));
        }
        for (id, entry, (thread, start, took)) in ran() {
            events.push(json!({
                "ph": "X", "pid": 1, "tid": thread + 1, "ts": at(start), "dur": microseconds(took),
                "name": entry.name, "cat": if entry.is_system { "system" } else { "task" },
                "args": {
                    "task": id, "system": entry.parent, "failed": entry.ending == Some(Ending::Failed),
                    "late_us": entry.late.map(microseconds),
                },
            }));
            let needed = entry.after.iter().filter(|(_, needed)| **needed);
            for (from, began, _) in needed.filter_map(|(id, _)| self.entries.get(id)?.ran) {
                let arrow = events.len();
                events.extend([("s", from, began), ("f", thread, start)].map(|(end, thread, time)| {
                    json!({
                        "ph": end, "bp": "e", "pid": 1, "tid": thread + 1, "ts": at(time), "id": arrow,
                        "name": "result", "cat": "edge",
                    })
                }));
            }
        }
        Ok(serde_json::to_writer(out, &json!({"displayTimeUnit": "ns", "traceEvents": events}))?)
    }

    /// Writes the graph in Graphviz's DOT language. A system is a frame around its tasks, and a barrier a
    /// dot. A dashed edge only orders. Failed tasks are red, cancelled ones grey and late ones orange.
    pub fn write_dot(&self, mut out: impl Write) -> io::Result<()> {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for (id, entry) in &self.entries {
            let parent = entry.parent.filter(|parent| self.entries.contains_key(parent));
            members.entry(parent).or_default().push(*id);
        }
        writeln!(out, "digraph tasks {{\nnode [shape=box, style=filled, fillcolor=white];")?;
        self.write_members(&mut out, &members, None)?;

        let followed: BTreeSet<_> = self.entries.values().flat_map(|it| it.after.keys()).collect();
        let barriers: BTreeSet<_> =
            self.entries.values().map(|it| it.barrier).filter(|it| followed.contains(it)).collect();
        barriers
            .iter()
            .try_for_each(|id| writeln!(out, "n{id} [shape=point, fillcolor=black];"))?;
        for (id, entry) in &self.entries {
            let known = |id| self.entries.contains_key(id) || barriers.contains(id);
            for (before, needed) in entry.after.iter().filter(|(before, _)| known(before)) {
                writeln!(
                    out,
                    "n{before} -> n{id}{};",
                    if *needed { "" } else { " [style=dashed]" }
                )?;
            }
            if barriers.contains(&entry.barrier) {
                writeln!(out, "n{id} -> n{} [style=dashed];", entry.barrier)?;
            }
        }
        writeln!(out, "}}")?;
        out.flush()
    }

    fn write_members(
        &self,
        out: &mut impl Write,
        members: &BTreeMap<Option<u64>, Vec<u64>>,
        parent: Option<u64>,
    ) -> io::Result<()> {
        for id in members.get(&parent).into_iter().flatten() {
            let entry = &self.entries[id];
            let colour = match (entry.ending, entry.late) {
                (Some(Ending::Failed), _) => "red",
                (Some(Ending::Cancelled), _) => "grey",
                (_, Some(_)) => "orange",
                _ => "white",
            };
            let vertex = format!("n{id} [label={}, fillcolor={colour}];", quoted(&entry.name));
            if entry.is_system {
                writeln!(out, "subgraph cluster_{id} {{\n{vertex}")?;
                self.write_members(out, members, Some(*id))?;
                writeln!(out, "}}")?;
            } else {
                writeln!(out, "{vertex}")?;
            }
        }
        Ok(())
    }
}

//! What the soak knows of a workload's checks, and of its use of the fabric.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::Value;

use crate::schedule::Cause;

/// The first of them may have begun before the faults ended.
const ROUNDS: u64 = 3;
const BYTES: u64 = 64 << 10;

/// Where the status of the first host counts a workload's bytes.
pub enum Meter {
    Tenant(&'static str),
    Sockets { port: u16, peer: String, path: &'static str },
}

impl Meter {
    /// The count of each tenant or connection that is the workload's.
    fn read(&self, status: &Value) -> BTreeMap<String, u64> {
        let rows = |name: &str| status[name].as_array().into_iter().flatten();
        let number = |value: &Value| value.as_u64().unwrap_or(0);
        match self {
            Self::Tenant(name) => (rows("tenants").filter(|tenant| tenant["name"] == *name))
                .map(|tenant| (String::new(), number(&tenant["account"]["bytes"])))
                .collect(),
            Self::Sockets { port, peer, path } => (rows("sockets")
                .filter(|end| end["path"] == *path))
            .map(|end| {
                let [local, remote] = ["local", "remote"].map(|it| end[it].as_str().unwrap_or(""));
                let bytes = number(&end["sent_bytes"]).min(number(&end["received_bytes"]));
                (format!(" {local} >{remote} "), bytes)
            })
            .filter(|(ends, _)| {
                ends.contains(&format!(":{port} ")) && ends.contains(&format!(">{peer}:"))
            })
            .collect(),
        }
    }
}

/// Reads a journal, to which a workload appends `.` for each round that it has verified, `x` for a
/// connection that broke, and `!` and a sentence for wrong data. Unlike its output, that gets past a
/// link that is cut.
pub struct Witness {
    pub name: &'static str,
    pub rounds: u64,
    pub breaks: u64,
    journal: File,
    /// What may break its connection.
    excuses: Vec<Cause>,
    meter: Meter,
    /// The rounds and the counts when the faults ended, and whether the fabric has been used since.
    mark: (u64, BTreeMap<String, u64>),
    has_crossed: bool,
}

impl Witness {
    pub fn new(name: &'static str, journal: &Path, excuses: Vec<Cause>, meter: Meter) -> Self {
        let journal = File::create(journal).and_then(|file| {
            file.set_permissions(Permissions::from_mode(0o666))?;
            File::open(journal)
        });
        let (journal, mark) = (journal.expect("make a journal"), Default::default());
        Self { name, rounds: 0, breaks: 0, journal, excuses, meter, mark, has_crossed: false }
    }

    /// What has been appended since the last call.
    pub fn news(&mut self) -> String {
        let mut news = String::new();
        self.journal.read_to_string(&mut news).expect("read a journal");
        news
    }

    pub fn judge(&mut self, news: &str, causes: &[Cause]) -> Result<(), String> {
        if let Some((_, sentence)) = news.split_once('!') {
            return Err(format!("{} got wrong data: {sentence}", self.name));
        }
        self.rounds += news.matches('.').count() as u64;
        self.breaks += news.matches('x').count() as u64;
        if news.contains('x') && !self.excuses.iter().any(|excuse| causes.contains(excuse)) {
            return Err(format!("the connection of {} broke, and no fault explains it", self.name));
        }
        Ok(())
    }

    /// From now on, it has to show again that it works.
    pub fn mark(&mut self, status: &Value) {
        (self.mark, self.has_crossed) = ((self.rounds, self.meter.read(status)), false);
    }

    /// What it has yet to show.
    pub fn lacks(&mut self, status: &Value) -> Vec<String> {
        let (rounds, counts) = &self.mark;
        let has_risen = |(key, now): (&String, &u64)| *now >= counts.get(key).unwrap_or(&0) + BYTES;
        self.has_crossed |= self.meter.read(status).iter().any(has_risen);
        [
            (self.rounds >= rounds + ROUNDS, "makes no progress"),
            (self.has_crossed, "does not use the fabric"),
        ]
        .into_iter()
        .filter(|(is_shown, _)| !is_shown)
        .map(|(_, lack)| format!("{} {lack}", self.name))
        .collect()
    }
}

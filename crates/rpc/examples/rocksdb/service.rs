//! The Wave paper's workload: GETs of 10 µs and range scans of 10 ms.

use std::time::{Duration, Instant};

use anyhow::Result;
use cordage_rpc::Request;
use tempfile::TempDir;

use crate::store::Store;

pub const GET: u32 = 0;
pub const SCAN: u32 = 1;
pub const KEYS: u64 = 20_000;
pub const GET_TIME: Duration = Duration::from_micros(10);
pub const SCAN_TIME: Duration = Duration::from_millis(10);

pub fn value_of(key: u64) -> Vec<u8> {
    format!("value-{key:010}").into_bytes()
}

pub struct Service {
    store: Store,
    _directory: TempDir,
}

impl Service {
    /// Fills a temporary database.
    pub fn new() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let store = Store::open(directory.path())?;
        (0..KEYS).try_for_each(|key| store.put(&key.to_be_bytes(), &value_of(key)))?;
        Ok(Self { store, _directory: directory })
    }

    pub fn handle(&self, request: &Request) -> Result<Vec<u8>, String> {
        match request.method {
            GET => {
                let end = Instant::now() + GET_TIME;
                let value = self.store.get(&request.payload).map_err(|error| error.to_string())?;
                // The lookup is quicker than the workload's GET, so the rest is spent here.
                while Instant::now() < end {}
                value.ok_or_else(|| "no such key".into())
            }
            SCAN => {
                Ok(self.store.scan(&request.payload, until_worked(SCAN_TIME)).to_be_bytes().into())
            }
            other => Err(format!("no method {other}")),
        }
    }
}

/// Says yes, once a row, until the caller has worked for `time`. A fixed number of rows would not do,
/// since a shared machine's speed changes by half from one second to the next.
fn until_worked(time: Duration) -> impl FnMut() -> bool {
    const ROWS: u32 = 16;
    /// That many rows take this long only if they were interrupted. They then count as the last did,
    /// so that what a scheduler costs is not taken for work.
    const INTERRUPTED: Duration = Duration::from_micros(6);
    let (mut rows, mut last, mut usual, mut worked) =
        (0, Instant::now(), INTERRUPTED, Duration::ZERO);
    move || {
        rows += 1;
        if rows % ROWS == 0 {
            let before = std::mem::replace(&mut last, Instant::now());
            usual = Some(last - before).filter(|took| *took < INTERRUPTED).unwrap_or(usual);
            worked += usual;
        }
        worked < time
    }
}

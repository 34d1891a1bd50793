//! What `cordage block` shows. The field names are those of its JSON.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::blocks::UNIT_BYTES;
use crate::record::Record;

/// A volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// Its name.
    pub volume: String,
    /// Its size.
    pub size_bytes: u64,
    /// How many stripes it has.
    pub stripes: u8,
    /// How many copies each stripe has.
    pub replicas: u8,
    /// How it is.
    pub state: State,
    /// Whether it has a server.
    pub served: bool,
    /// Whether a write-back cache may hold writes that the stores lack.
    pub needs_cache: bool,
    /// Its stores.
    pub stores: Vec<StoreStatus>,
    /// The corrupt copies of blocks that this server has rewritten.
    pub repaired_blocks: u64,
    /// This server's latest scrub.
    pub scrub: Option<Scrub>,
    /// This server's cache.
    pub cache: Option<CacheStatus>,
}

impl Status {
    pub(crate) fn new(record: &Record, state: State, stores: Vec<StoreStatus>) -> Self {
        Self {
            volume: record.name.clone(),
            size_bytes: record.shape.size,
            stripes: record.shape.stripes,
            replicas: record.shape.replicas,
            state,
            served: false,
            needs_cache: record.cache.is_some(),
            stores,
            repaired_blocks: 0,
            scrub: None,
            cache: None,
        }
    }
}

/// How a volume is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Every store is current.
    Healthy,
    /// It can be used, but a store is not current.
    Degraded,
    /// It waits for a store.
    Unavailable,
}

/// One of a volume's stores.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreStatus {
    /// Its name.
    pub name: String,
    /// How it is.
    pub state: StoreState,
    /// Why it is away.
    pub reason: Option<String>,
    /// The store that leaves once this one is current.
    pub replaces: Option<String>,
    /// How much of its replica has been compared and copied.
    pub progress: Option<Progress>,
    /// The data that was copied to it after it last returned.
    pub copied_bytes: u64,
}

impl StoreStatus {
    pub(crate) fn new(name: &str, state: StoreState) -> Self {
        Self {
            name: name.into(),
            state,
            reason: None,
            replaces: None,
            progress: None,
            copied_bytes: 0,
        }
    }
}

/// How one of a volume's stores is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StoreState {
    /// It has every write.
    Current,
    /// It is being given what it has missed.
    Copying,
    /// It has missed writes, and nobody can give them to it now.
    Stale,
    /// It cannot be reached.
    Away,
    /// It has been replaced, and is about to go.
    Leaving,
}

/// How far long work has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// What is done.
    pub done_bytes: u64,
    /// What there is in all.
    pub total_bytes: u64,
}

impl Progress {
    pub(crate) fn after(self, units: usize) -> Self {
        Self { done_bytes: self.done_bytes + units as u64 * UNIT_BYTES, ..self }
    }
}

/// A check of every block on every current store.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Scrub {
    /// Whether it is still under way.
    pub running: bool,
    /// How far it has come.
    pub progress: Progress,
    /// The corrupt copies that it has rewritten.
    pub repaired_blocks: u64,
    /// The blocks that no replica has intact.
    pub lost_blocks: u64,
}

/// A server's cache.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CacheStatus {
    /// Its mode.
    pub mode: CacheMode,
    /// The percentage of it that may be dirty before writing back starts.
    pub dirty_threshold: u8,
    /// What it can hold.
    pub size_bytes: u64,
    /// What it holds.
    pub used_bytes: u64,
    /// What it holds that the stores may lack.
    pub dirty_bytes: u64,
    /// The blocks that were read from it.
    pub hits: u64,
    /// The blocks that were read from the stores.
    pub misses: u64,
}

/// What a cache does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CacheMode {
    /// It keeps what is read and written, and writes go to the stores at once.
    #[default]
    WriteThrough,
    /// Writes go to the stores later.
    WriteBack,
    /// Reads and writes go to the stores.
    PassThrough,
}

impl FromStr for CacheMode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_ascii_lowercase().replace(['-', '_', ' '], "") {
            "writethrough" => Ok(Self::WriteThrough),
            "writeback" => Ok(Self::WriteBack),
            "passthrough" => Ok(Self::PassThrough),
            _ => Err("the modes are write-through, write-back and pass-through"),
        }
    }
}

impl fmt::Display for CacheMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::WriteThrough => "write-through",
            Self::WriteBack => "write-back",
            Self::PassThrough => "pass-through",
        })
    }
}

/// Stores, and the caller's volumes on them.
#[derive(Clone, Debug, Serialize)]
pub struct Listing {
    /// The stores.
    pub stores: Vec<StoreListing>,
    /// The volumes, as the stores know them.
    pub volumes: Vec<Status>,
}

/// A store.
#[derive(Clone, Debug, Serialize)]
pub struct StoreListing {
    /// Its name.
    pub name: String,
    /// What its volumes can have together.
    pub size_bytes: u64,
    /// What no volume has.
    pub free_bytes: u64,
    /// Why it cannot be reached.
    pub reason: Option<String>,
}

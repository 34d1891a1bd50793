//! What a pager and its agent say to each other.

use std::time::Duration;

use anyhow::{Result, ensure};
use cordage_agent::Protocol;
use serde::{Deserialize, Serialize};

/// The resource that holds the settings. Every other is a batch.
pub const SETTINGS: u64 = 0;
/// Times are added to the clock's, which must not overflow.
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// The protocol.
pub struct Tiering;

impl Protocol for Tiering {
    const NAME: &'static str = "tier/1";
    type State = State;
    /// For each batch that has been scanned, whether it had been used since its last scan.
    type Message = Vec<(u64, bool)>;
    type Decision = Decision;
    type Reply = ();
}

/// How fast to learn, and how much memory to leave the program.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// A new batch's scan period.
    pub shortest: Duration,
    /// What it can stretch to.
    pub longest: Duration,
    /// The time between migrations.
    pub epoch: Duration,
    /// The most bytes that stay in memory, hot or not.
    pub budget: Option<u64>,
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.shortest >= Duration::from_millis(1),
            "the shortest scan period is under 1 ms"
        );
        ensure!(self.shortest <= self.longest, "the longest scan period is under the shortest");
        ensure!(self.shortest <= self.epoch, "the epoch is under the shortest scan period");
        ensure!(self.longest.max(self.epoch) <= YEAR, "a scan period or the epoch is over a year");
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum State {
    Settings(Settings),
    Batch(Pages),
}

/// Where a batch's pages are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pages {
    pub hot: u8,
    pub cold: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    /// Gives batches new scan periods.
    Pace(Vec<(u64, Duration)>),
    /// Moves the batch that guards it out of memory.
    Evict,
    /// Brings it back.
    Fetch,
}

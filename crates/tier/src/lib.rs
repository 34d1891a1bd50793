//! Keeps an unmodified program's cold pages in a file, or in memory that others lend.
//!
//! A *pager* process beside the program serves its page faults through userfaultfd. A *mover* thread in
//! the program takes pages out for it. An agent, or the pager's fallback, decides what to look at and
//! what to move. `docs/tier.md` is the manual.

mod chart;
mod guardian;
mod kernel;
mod launch;
mod lender;
mod mover;
mod pager;
mod policy;
mod protocol;
mod report;
mod shelf;

pub use self::launch::{LIBRARY, LIBRARY_NAME, Launch, VARIABLE};
pub use self::lender::Lender;
pub use self::policy::{Clock, Decider, Sol};
pub use self::protocol::{Settings, Tiering};
pub use self::report::sections;
pub use self::shelf::Place;

/// Addresses are in bytes. A page's is a multiple of this.
const PAGE: u64 = 4096;
/// The pages of a batch, which is the unit of every decision.
const BATCH_PAGES: usize = 64;
const BATCH: u64 = BATCH_PAGES as u64 * PAGE;

/// Tells the user, on the program's standard error.
fn say(news: impl std::fmt::Display) {
    let line = format!("cordage: {news}\n");
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}

/// The places of a mask's ones, lowest first.
fn ones(mask: u64) -> impl Iterator<Item = usize> {
    (0..64).filter(move |bit| mask >> bit & 1 != 0)
}

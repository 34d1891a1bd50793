//! The gate: a BPF program that applies policy to a link's frames on the sender's own core.
//!
//! A privileged process makes a [`Loader`], keeps its [tables](Loader::tables) up to date and makes a
//! [`Link`] for each direction between two endpoints. The endpoints need no privilege, only the link's
//! descriptors and [`cordage_ring::gate`]. `docs/gate.md` tells the rest.
//!
//! Without the feature `gate` the API is the same, and [`Loader::new`] fails.

#[cfg(not(feature = "gate"))]
mod absent;
#[cfg(feature = "gate")]
mod kernel;
mod link;
mod loader;
#[cfg(all(test, feature = "gate"))]
mod tests;

#[cfg(not(feature = "gate"))]
use absent as kernel;
pub use link::Link;
pub use loader::Loader;
/// The size of the largest object file that [`Loader::set_function`] takes.
pub const MAX_OBJECT_BYTES: usize = 4 << 20;

//! Shared segments, rings and doorbells: what two processes need to pass bytes and to wake each other.
//!
//! Whatever another process can write is hostile. Shared memory is therefore reached only through
//! atomics and through the [`Bytes`] and [`Space`] views, which copy and never lend a Rust reference.

mod attention;
mod bell;
mod bias;
pub mod fork;
#[cfg(not(loom))]
pub mod gate;
mod life;
#[cfg(not(loom))]
mod lock;
pub mod process;
mod ring;
mod segment;
mod shared_lock;
mod view;

pub use attention::{Attention, Lease, Renewal, Ringer};
pub use bell::Bell;
#[cfg(loom)]
pub use bias::Bias;
pub use bias::allow_bias;
pub use life::{Lifeline, Pulse, Watch};
#[cfg(not(loom))]
pub use lock::{BiasedLock, Guard, Lock};
pub use ring::{Consumer, Control, Corrupt, Producer, Ring, prefetch};
pub use segment::{Segment, Shared};
pub use shared_lock::{Held, SharedLock};
pub use view::{Bytes, Space};

/// The atomics of the lock-free modules, so that loom checks the code that ships.
mod sync {
    #[cfg(loom)]
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
    #[cfg(not(loom))]
    pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

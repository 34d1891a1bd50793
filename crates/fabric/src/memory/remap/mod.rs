//! Moving a program's own pages onto a memory file that peers can map, and back.
//!
//! The pages may be anywhere in the program's heap, and an allocator may be the caller. So nothing here
//! allocates while pages are being moved, in a fork handler, or in a hook.

mod areas;
mod extent;
mod fitness;
mod fork;
mod hooks;
mod others;

pub(crate) use self::extent::Extent;
pub use self::fork::watch_forks;
pub use self::hooks::before_madvise;
pub(crate) use self::hooks::{may_be_moved, restore_for_mremap};
pub(crate) use self::others::Parking;

/// A range of addresses.
pub(crate) type Span = std::ops::Range<usize>;

/// What two ranges share, if anything.
pub(crate) fn common(one: &Span, other: &Span) -> Option<Span> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|span| !span.is_empty())
}

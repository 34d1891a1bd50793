//! What has to happen before `madvise` and `mremap` for moved pages to behave as private ones.

use std::ffi::c_int;

use rustix::mm::{self, Advice};

use super::extent::Slot;
use super::others::Exclusive;
use super::{Span, common};

const MADV_DONTNEED_LOCKED: c_int = 24;

/// False if none of the pages has been moved. It takes no lock.
pub(crate) fn may_be_moved(span: &Span) -> bool {
    Slot::in_use().any(|slot| common(&slot.span(), span).is_some())
}

/// Returns the advice to give the kernel. A file keeps pages that are discarded, so they are removed from it.
///
/// # Safety
/// The caller is about to give this advice.
pub unsafe fn before_madvise(address: usize, len: usize, advice: c_int) -> c_int {
    let page = rustix::param::page_size();
    let end = address.checked_add(len).and_then(|end| end.checked_next_multiple_of(page));
    let span = address..end.unwrap_or(address);
    let discards = matches!(advice, libc::MADV_DONTNEED | MADV_DONTNEED_LOCKED | libc::MADV_FREE);
    if !(discards && address.is_multiple_of(page) && may_be_moved(&span)) {
        return advice;
    }
    let mut found = false;
    let is_known = Slot::each_area(|_, area| {
        if let Some(part) = area.within(&span) {
            found = true;
            // SAFETY: the program has given up their contents.
            let _ =
                unsafe { mm::madvise(part.span.start as _, part.span.len(), Advice::LinuxRemove) };
        }
    });
    for slot in Slot::in_use().filter(|_| !is_known) {
        found |= common(&slot.span(), &span).inspect(|part| slot.discard(part)).is_some();
    }
    // It is one way in which the lazy advice may be carried out, and a file refuses that.
    if found && advice == libc::MADV_FREE { libc::MADV_DONTNEED } else { advice }
}

/// Makes the moved pages of `span` private again, so that it is one mapping that can grow. False if that
/// fails, or would not be safe.
///
/// # Safety
/// No peer may have them mapped for use. If `is_leaving`, no other thread of the program may use them.
pub(crate) unsafe fn restore_for_mremap(span: &Span, is_leaving: bool) -> bool {
    let exclusive = Exclusive::take();
    let mut is_safe = None;
    let mut is_left = false;
    Slot::each_area(|slot, area| {
        let Some(part) = area.within(span) else { return };
        let halt = || if is_leaving { exclusive.halt_progress() } else { exclusive.halt_all() };
        // SAFETY: the caller's promise, and the threads that it does not cover are halted.
        is_left |=
            !(*is_safe.get_or_insert_with(halt) && unsafe { slot.restore(&exclusive, &part) });
    }) && !is_left
}

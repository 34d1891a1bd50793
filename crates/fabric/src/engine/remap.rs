//! Which registered memory is [moved](crate::memory::remap) to where peers can map it, and for how long.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use cordage_link::clock;
use cordage_ring::Lock;
use cordage_ring::fork::PerProcess;
use cordage_transport::Access;

use super::shortcut;
use crate::endpoint::Attachment;
use crate::memory::guarded;
use crate::memory::keys::Grant;
use crate::memory::mappable::Origin;
use crate::memory::remap::{self, Extent, Span, common};

/// A move is in vain unless the pages stay registered for this many times as long as it took.
const PAYBACK: u32 = 16;
/// After this many in a row that were in vain, moves get no rarer. Each one doubles the gap.
const MAX_MISSES: u32 = 8;
/// Finding that pages must stay takes time too. After this many in a row, it is done as rarely.
const MAX_REFUSALS: u32 = 32;
/// How often pages that could not be made private again are looked at, by calls that come anyway.
const SWEEP: Duration = Duration::from_millis(100);

static BOOK: PerProcess<Lock<Book>> = PerProcess::new();

struct Moved {
    extent: Extent,
    /// Some of it may have been made private again, so peers are not to use it.
    is_spoilt: bool,
    /// When it will have been worth it, until that has been judged.
    pays_at: Option<Duration>,
}

/// All the regions of all the process's endpoints that remap.
#[derive(Default)]
struct Book {
    /// By the endpoint's address and the key.
    regions: BTreeMap<(usize, u32), (Span, Arc<Attachment>)>,
    moved: Vec<Moved>,
    misses: u32,
    refusals: u32,
    /// The chances to move pages that are still to be let go.
    abstain: u32,
    swept: Duration,
}

/// Shows a new region to peers, having moved its whole pages if it can.
///
/// # Safety
/// As for [`register_raw`](crate::ProtectionDomain::register_raw). Peers have not been shown the key yet.
pub(crate) unsafe fn publish(endpoint: &Arc<Attachment>, key: u32, grant: &Grant) {
    let allocated = endpoint.allocations.holding(grant);
    if !endpoint.remaps {
        return shortcut::publish(endpoint, key, grant, allocated);
    }
    let span = grant.address as usize..(grant.address + grant.len) as usize;
    let is_wanted = allocated.is_none()
        && endpoint.is_direct()
        && grant.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_READ)
        && !grant.access.contains(Access::ON_DEMAND);
    let mut book = BOOK.get().lock();
    // SAFETY: the caller's promise.
    let origin = if is_wanted { unsafe { book.find_or_move(&span) } } else { allocated };
    book.regions.insert((Arc::as_ptr(endpoint).addr(), key), (span, endpoint.clone()));
    shortcut::publish(endpoint, key, grant, origin);
}

/// Makes the pages of a revoked key private again, unless another region has them.
pub(crate) fn forget(endpoint: &Arc<Attachment>, key: u32) {
    if endpoint.remaps {
        let mut book = BOOK.get().lock();
        let region = book.regions.remove(&(Arc::as_ptr(endpoint).addr(), key));
        book.sweep(&region.map_or(0..0, |(span, _)| span));
    }
}

/// Prepares for `mremap`. False if it has to fail, with ENOMEM.
///
/// # Safety
/// The caller is about to make this call.
pub unsafe fn before_mremap(address: usize, len: usize, new_len: usize, flags: c_int) -> bool {
    let pages = |len: usize| len.checked_next_multiple_of(rustix::param::page_size());
    let span = address..pages(len).map_or(address, |len| address.saturating_add(len));
    let only_shrinks = pages(new_len) <= pages(len) && flags & !libc::MREMAP_MAYMOVE == 0;
    if only_shrinks || !remap::may_be_moved(&span) {
        return true;
    }
    let book = &mut *BOOK.get().lock();
    for moved in book.moved.iter_mut().filter(|it| common(&it.extent.span(), &span).is_some()) {
        moved.is_spoilt = true;
        for (&(_, key), (span, endpoint)) in &book.regions {
            if common(span, &moved.extent.span()).is_some() {
                shortcut::withdraw(endpoint, key);
            }
        }
    }
    // SAFETY: no shortcut leads to the pages any more. Nobody uses memory that may move under them.
    unsafe { remap::restore_for_mremap(&span, flags & libc::MREMAP_MAYMOVE != 0) }
}

/// A region's whole pages, without the first if that begins a block which glibc has mapped. `realloc` goes
/// round the hook on `mremap`, but copies a block that is in two mappings.
///
/// # Safety
/// As for [`publish`].
unsafe fn movable_pages(span: &Span) -> Option<Span> {
    const IS_MMAPPED: usize = 2;
    let page = rustix::param::page_size();
    let pages = common(&(span.start.next_multiple_of(page)..span.end / page * page), span)?;
    let mut header = [0usize; 2];
    // SAFETY: the caller's promise, and the destination is as long as that.
    unsafe { guarded::copy(header.as_mut_ptr().cast(), pages.start as _, size_of_val(&header)) }
        .ok()?;
    let is_block = header[0] == 0 && header[1] > page && header[1] % page == IS_MMAPPED;
    common(&(pages.start + usize::from(is_block) * page..pages.end), span)
}

impl Book {
    /// # Safety
    /// As for [`publish`].
    unsafe fn find_or_move(&mut self, span: &Span) -> Option<Origin> {
        if let Some(moved) = self.moved.iter().find(|it| !it.is_spoilt && it.extent.serves(span)) {
            return Some(moved.extent.origin());
        }
        // SAFETY: the caller's promise.
        let pages = unsafe { movable_pages(span) }?;
        self.sweep(&pages);
        if self.abstain > 0 {
            self.abstain -= 1;
            return None;
        }
        // A peer could be writing there through the kernel, to pages that it has already found.
        if self.is_registered(&pages) {
            return None;
        }
        let start = clock::now();
        // SAFETY: the caller's promise, and no peer has a key to the pages.
        let Some(extent) = (unsafe { Extent::new(pages) }) else {
            self.refusals = self.refusals.saturating_add(1);
            self.abstain = if self.refusals > MAX_REFUSALS { MAX_REFUSALS } else { 0 };
            return None;
        };
        self.refusals = 0;
        let (origin, pays_at) = (extent.origin(), start + PAYBACK * (clock::now() - start));
        self.moved.push(Moved { extent, is_spoilt: false, pays_at: Some(pays_at) });
        Some(origin)
    }

    fn is_registered(&self, span: &Span) -> bool {
        self.regions.values().any(|(region, _)| common(region, span).is_some())
    }

    /// Retires what no region has: at once if it has some of `near`, and otherwise now and then.
    fn sweep(&mut self, near: &Span) {
        let now = clock::now();
        let is_due = now > self.swept + SWEEP;
        self.swept = if is_due { now } else { self.swept };
        let mut all = std::mem::take(&mut self.moved);
        all.retain_mut(|moved| {
            let span = moved.extent.span();
            if !(is_due || common(&span, near).is_some()) || self.is_registered(&span) {
                return true;
            }
            if let Some(pays_at) = moved.pays_at.take() {
                self.misses = if now < pays_at { MAX_MISSES.min(self.misses + 1) } else { 0 };
                self.abstain = (1u32 << self.misses >> 1).saturating_sub(1);
            }
            !moved.extent.retire()
        });
        self.moved = all;
    }
}

//! Device memory: bytes that the program reaches only by copying, or through a region.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::prelude::*;

/// How much each context has.
pub const SIZE: usize = 1 << 20;
/// Cards copy whole words, so programs that are to run on them must keep to this.
const WORD: u64 = 4;
/// Enough for atomics.
const MIN_ALIGN: usize = 64;

/// How many of a context's bytes are taken.
pub type Budget = Arc<AtomicUsize>;

pub struct Dm {
    memory: *mut u8,
    layout: Layout,
    budget: Budget,
}

impl Object for Dm {
    type C = ibv_dm;
}

impl Dm {
    /// Where a range is, if it is within the memory.
    pub fn locate(&self, offset: u64, len: usize) -> Option<*mut u8> {
        let offset = usize::try_from(offset).ok()?;
        (offset.checked_add(len)? <= self.layout.size()).then(|| self.memory.wrapping_add(offset))
    }

    fn locate_copy(&self, offset: u64, len: usize, host: *const c_void) -> Result<*mut u8> {
        let memory = self.locate(offset, len).ok_or(Errno(libc::EFAULT))?;
        require((offset | len as u64).is_multiple_of(WORD) && !host.is_null(), INVALID)
            .map(|()| memory)
    }
}

impl Drop for Dm {
    fn drop(&mut self) {
        self.budget.fetch_sub(self.layout.size(), Relaxed);
        if !self.memory.is_null() {
            // SAFETY: `create` allocated it with this layout, and its regions are gone.
            unsafe { dealloc(self.memory, self.layout) }
        }
    }
}

pub fn create(context: &Context, request: &ibv_alloc_dm_attr) -> Result<*mut ibv_dm> {
    let len = request.length;
    require(request.comp_mask == 0 && (1..=SIZE).contains(&len), INVALID)
        .because("the length is zero or above max_dm_size, or comp_mask is not zero")?;
    require(request.log_align_req <= SIZE.ilog2(), INVALID)
        .because("the alignment is above max_dm_size")?;
    let align = MIN_ALIGN.max(1 << request.log_align_req);
    let layout = Layout::from_size_align(len, align).map_err(|_| INVALID)?;
    let (draft, budget) = (Draft::new(context), context.device_memory.clone());
    let take = |taken: usize| Some(taken + len).filter(|&taken| taken <= SIZE);
    budget.fetch_update(Relaxed, Relaxed, take).map_err(|_| NO_MEMORY)?;
    // SAFETY: the layout is not empty.
    let dm = Dm { memory: unsafe { alloc_zeroed(layout) }, layout, budget };
    require(!dm.memory.is_null(), NO_MEMORY).because("there is not that much memory left")?;
    let c = ibv_dm {
        memcpy_to_dm: slot!((dm: *mut ibv_dm, offset: u64, from: *const c_void, len: usize)
            -> c_int, code, write),
        memcpy_from_dm: slot!((to: *mut c_void, dm: *mut ibv_dm, offset: u64, len: usize) -> c_int,
            code, read),
        handle: draft.number(),
        ..Default::default()
    };
    draft.finish(c, dm)
}

unsafe fn write(dm: Handle<Dm>, offset: u64, from: *const c_void, len: usize) -> Result<()> {
    // SAFETY: one range is checked, and the other is the caller's promise.
    dm.locate_copy(offset, len, from).map(|to| unsafe { to.copy_from(from.cast(), len) })
}

unsafe fn read(to: *mut c_void, dm: Handle<Dm>, offset: u64, len: usize) -> Result<()> {
    // SAFETY: as in `write`.
    dm.locate_copy(offset, len, to).map(|from| unsafe { from.copy_to(to.cast(), len) })
}

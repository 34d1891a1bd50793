//! Memory regions and windows.

use std::sync::{Arc, Mutex, MutexGuard};

use fabric::{Access, RawRegion, Window, WindowKind};

use super::device_memory::Dm;
use super::domain::Pd;
use super::post::pieces;
use super::prelude::*;
use crate::border::{lock, set_errno};

/// The second is cloned by each of its publications.
pub struct Mr(Mutex<Registration>, Arc<()>);

struct Registration {
    region: RawRegion,
    /// The address by which requests name the first byte.
    start: u64,
    access: Access,
    /// The hold on its domain, which re-registration can change.
    _domain: Arc<()>,
    on_device: bool,
}

pub struct Mw {
    _window: Window,
}

impl Mr {
    /// Lends out the region. It is neither replaced nor deregistered while the mark is held.
    pub fn lend<T>(&self, to: impl FnOnce(&RawRegion) -> T) -> (T, Arc<()>) {
        let registration = self.lock();
        (to(&registration.region), self.1.clone())
    }

    fn is_lent(&self) -> bool {
        Arc::strong_count(&self.1) > 1
    }

    fn lock(&self) -> MutexGuard<'_, Registration> {
        lock(&self.0)
    }
}

impl Object for Mr {
    type C = ibv_mr;

    fn is_busy(&self) -> bool {
        self.lock().region.is_in_use() || self.is_lent()
    }
}

impl Object for Mw {
    type C = ibv_mw;
}

/// Hints, such as relaxed ordering, are dropped; any other unknown right is refused.
pub fn access(flags: u32) -> Result<Access> {
    Access::from_bits(flags & !(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB))
        .ok_or(INVALID)
        .because("the access flags have a bit that the device does not know")
}

pub unsafe fn register(
    pd: Handle<Pd>,
    at: *mut c_void,
    len: usize,
    flags: u32,
) -> Result<*mut ibv_mr> {
    // SAFETY: the caller's promise.
    unsafe { register_as(pd, at, len, at as u64, flags) }
}

pub unsafe fn register_as(
    pd: Handle<Pd>,
    at: *mut c_void,
    len: usize,
    start: u64,
    flags: u32,
) -> Result<*mut ibv_mr> {
    let (draft, access) = (Draft::new(pd.context()), access(flags)?);
    // SAFETY: registering memory is the program's leave to use it.
    let region = unsafe { pd.domain.register_raw(at as u64, len as u64, start, access)? };
    let registration = Registration { region, start, access, _domain: pd.hold(), on_device: false };
    finish(draft, pd, at, len, registration)
}

/// Gives C a region that owns its memory.
pub fn adopt(
    pd: Handle<Pd>,
    region: RawRegion,
    at: *mut c_void,
    len: usize,
    access: Access,
) -> Result<*mut ibv_mr> {
    let start = at as u64;
    let registration = Registration { region, start, access, _domain: pd.hold(), on_device: false };
    finish(Draft::new(pd.context()), pd, at, len, registration)
}

pub fn register_device_memory(
    pd: Handle<Pd>,
    dm: Handle<Dm>,
    offset: u64,
    len: usize,
    flags: u32,
) -> Result<*mut ibv_mr> {
    let (mut draft, access) = (Draft::new(pd.context()), access(flags)?);
    require(access.contains(Access::ZERO_BASED) && !access.contains(Access::ON_DEMAND), INVALID)
        .because("device memory is registered zero-based, and not on demand")?;
    draft.uses(dm)?;
    let at = dm
        .locate(offset, len)
        .ok_or(INVALID)
        .because("the range is not within the device memory")?;
    // SAFETY: the range is in the device memory, which outlives the region and is only copied.
    let region = unsafe { pd.domain.register_raw(at as u64, len as u64, 0, access)? };
    let registration =
        Registration { region, start: 0, access, _domain: pd.hold(), on_device: true };
    finish(draft, pd, std::ptr::null_mut(), len, registration)
}

fn finish(
    draft: Draft<'_>,
    pd: Handle<Pd>,
    addr: *mut c_void,
    length: usize,
    registration: Registration,
) -> Result<*mut ibv_mr> {
    let (key, handle) = (registration.region.key(), draft.number());
    let c = ibv_mr { pd: pd.c(), addr, length, handle, lkey: key, rkey: key, ..Default::default() };
    draft.finish(c, Mr(Mutex::new(registration), Arc::default()))
}

/// Returns zero or an `ibv_rereg_mr_err_code`, with `errno`.
pub unsafe fn reregister(
    mr: Handle<Mr>,
    changes: u32,
    pd: *mut ibv_pd,
    at: *mut c_void,
    len: usize,
    flags: u32,
) -> Result<c_int> {
    const ALL: u32 =
        IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    let changed = |what| changes & what != 0;
    let moved = changed(IBV_REREG_MR_CHANGE_TRANSLATION);
    let mut old = mr.lock();
    // These failures are IBV_REREG_MR_ERR_INPUT, which is -1.
    only(changes, ALL, INVALID)?;
    require(!old.on_device && (!moved || (len > 0 && !at.is_null())), INVALID)
        .because("the new range is empty or null, or the region is device memory")?;
    require(flags == 0 || changed(IBV_REREG_MR_CHANGE_ACCESS), INVALID)
        .because("access flags need IBV_REREG_MR_CHANGE_ACCESS")?;

    // SAFETY: the caller's promise. The lock keeps other re-registrations off the C structure.
    let mut replace = || unsafe {
        let c = &mut *mr.c();
        let pd = Handle::<Pd>::from_c(if changed(IBV_REREG_MR_CHANGE_PD) { pd } else { c.pd })?;
        require(changes != 0 && std::ptr::eq(pd.context(), mr.context()), INVALID)
            .because("nothing is to change, or the protection domain is another context's")?;
        require(!old.region.is_in_use() && !mr.is_lent(), BUSY)
            .because("a window is still bound to it, or it is published")?;
        let (at, len, start) =
            if moved { (at, len, at as u64) } else { (c.addr, c.length, old.start) };
        let access = if changed(IBV_REREG_MR_CHANGE_ACCESS) { access(flags)? } else { old.access };
        old.region.replace(&pd.domain, at as u64, len as u64, start, access)?;
        (old.start, old.access, old._domain) = (start, access, pd.hold());
        (c.pd, c.addr, c.length) = (pd.c(), at, len);
        Ok(())
    };
    let Err(Errno(errno)) = replace() else { return Ok(0) };
    set_errno(errno);
    Ok(IBV_REREG_MR_ERR_CMD)
}

pub unsafe fn advise(
    pd: Handle<Pd>,
    advice: u32,
    flags: u32,
    list: *mut ibv_sge,
    len: u32,
) -> Result<()> {
    only(flags, IBV_ADVISE_MR_FLAG_FLUSH, INVALID)?;
    require(len > 0, INVALID).because("the list is empty")?;
    // SAFETY: the caller's promise.
    for &piece in unsafe { pieces(list, len as usize)? } {
        match advice {
            IBV_ADVISE_MR_ADVICE_PREFETCH => pd.domain.prefetch(piece, false)?,
            IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE => pd.domain.prefetch(piece, true)?,
            // The device sees whatever the processor does, so only the key is left to check.
            IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => {
                pd.domain.prefetch(fabric::Sge { len: 0, ..piece }, false)?;
            }
            _ => return Err(UNSUPPORTED).because("there is no such advice"),
        }
    }
    Ok(())
}

pub fn create_window(pd: Handle<Pd>, kind: u32) -> Result<*mut ibv_mw> {
    let draft = Draft::within(&pd);
    let window = pd.domain.window(match kind {
        IBV_MW_TYPE_1 => WindowKind::One,
        IBV_MW_TYPE_2 => WindowKind::Two,
        _ => return Err(INVALID).because("a window is of type 1 or 2"),
    })?;
    let (rkey, handle) = (window.key(), draft.number());
    let c = ibv_mw { pd: pd.c(), rkey, handle, r#type: kind, ..Default::default() };
    draft.finish(c, Mw { _window: window })
}

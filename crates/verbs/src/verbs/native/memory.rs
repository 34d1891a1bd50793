//! `cordage/memory.h`, and what the library that `--remap` preloads calls.

use super::{because, ours};
use crate::border::{catch, keeping_errno};
use crate::verbs::domain::Pd;
use crate::verbs::prelude::*;
use crate::verbs::region;

unsafe fn allocate(
    pd: *mut ibv_pd,
    len: usize,
    flags: u32,
    result: Out<'_, *mut ibv_mr>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let pd = unsafe { ours::<Pd, _>(pd)? };
    crate::verbs::faults::refuse(&pd.context().device, "ibv_reg_mr", None)
        .map_err(|Errno(errno)| because(errno, "a fault rule picked it"))?;
    let access =
        region::access(flags).map_err(|_| because(libc::EINVAL, "unknown access flags"))?;
    let (raw, at) = pd.domain.allocate_raw(len, access).map_err(super::explained)?;
    result.write(region::adopt(pd, raw, at.cast(), len, access)?);
    Ok(())
}

native! {
    fn cordage_alloc_mr(pd: *mut ibv_pd, len: usize, flags: u32, result: *mut *mut ibv_mr) = allocate;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cordage_before_madvise(address: usize, len: usize, advice: c_int) -> c_int {
    // SAFETY: the caller is the hook on `madvise`.
    catch(|| Ok(unsafe { fabric::before_madvise(address, len, advice) })).unwrap_or(advice)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cordage_before_mremap(
    address: usize,
    len: usize,
    new_len: usize,
    flags: c_int,
) -> bool {
    // SAFETY: the caller is the hook on `mremap`.
    let prepare = || Ok(unsafe { fabric::before_mremap(address, len, new_len, flags) });
    keeping_errno(|| crate::border::uncancellable(|| catch(prepare))) == Ok(true)
}

//! The verbs of rdma-core 59 and later for registering memory: `ibv_reg_mr_ex` and `ibv_alloc_buf`.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::domain::Pd;
use super::prelude::*;
use super::region;
use crate::border::lock;

/// `struct ibv_mr_init_attr`, which older headers lack. Callers may have fewer of the fields.
#[repr(C)]
pub struct RegionRequest {
    length: usize,
    access: u32,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
    fd: c_int,
    fd_offset: u64,
    dmah: *mut c_void,
    buf: *mut Opaque,
}

const HAS_IOVA: u64 = 1 << 0;
const HAS_ADDR: u64 = 1 << 1;
const HAS_BUF: u64 = 1 << 5;

/// `struct ibv_buf`. Its layout is private, so ours are known by address: their memory's.
pub enum Opaque {}

struct Buffer {
    len: usize,
    pd: usize,
}

fn buffers() -> MutexGuard<'static, BTreeMap<usize, Buffer>> {
    static BUFFERS: Mutex<BTreeMap<usize, Buffer>> = Mutex::new(BTreeMap::new());
    lock(&BUFFERS)
}

pub fn is_ours(buffer: *mut Opaque) -> bool {
    buffers().contains_key(&buffer.addr())
}

pub fn allocate(pd: Handle<Pd>, len: usize, buffer: Out<'_, *mut Opaque>) -> Result<*mut c_void> {
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping disturbs nothing.
    let memory = unsafe { mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE)? };
    buffers().insert(memory.addr(), Buffer { len, pd: pd.c().addr() });
    buffer.write(memory.cast());
    Ok(memory)
}

pub unsafe fn free(buffer: *mut Opaque) -> Result<()> {
    let Buffer { len, .. } =
        buffers().remove(&buffer.addr()).ok_or(INVALID).because("there is no such buffer")?;
    // SAFETY: `allocate` mapped it, and the program is done with it.
    unsafe { munmap(buffer.cast(), len) }.map_err(Errno::from)
}

/// It is ordinary memory, with no DMA-buf behind it.
pub fn export(_: *mut Opaque) -> Result<c_int> {
    Err(Errno(libc::ENODATA))
}

fn check(pd: Handle<Pd>, buffer: *mut Opaque, at: *mut c_void, len: usize) -> Result<()> {
    let end = at.addr().checked_sub(buffer.addr()).and_then(|offset| offset.checked_add(len));
    let fits =
        |buffer: &Buffer| buffer.pd == pd.c().addr() && end.is_some_and(|end| end <= buffer.len);
    require(buffers().get(&buffer.addr()).is_some_and(fits), INVALID)
        .because("the range is not within the buffer")
}

pub unsafe fn register(
    pd: Handle<Pd>,
    buffer: *mut Opaque,
    at: *mut c_void,
    len: usize,
    access: u32,
) -> Result<*mut ibv_mr> {
    check(pd, buffer, at, len)?;
    // SAFETY: the caller's promise.
    unsafe { region::register(pd, at, len, access) }
}

pub unsafe fn register_extended(
    pd: Handle<Pd>,
    request: *mut RegionRequest,
) -> Result<*mut ibv_mr> {
    require(!request.is_null(), INVALID)?;
    // SAFETY: the caller's promise; a field past the mask is read only if the mask has its bit.
    unsafe {
        let (mask, len) = ((*request).comp_mask, (*request).length);
        require(mask & !(HAS_IOVA | HAS_ADDR | HAS_BUF) == 0, UNSUPPORTED)
            .because("only plain memory can be registered")?;
        require(mask & HAS_ADDR != 0, INVALID).because("the request has no address")?;
        let at = (*request).addr;
        if mask & HAS_BUF != 0 {
            check(pd, (*request).buf, at, len)?;
        }
        let start = if mask & HAS_IOVA != 0 { (*request).iova } else { at as u64 };
        region::register_as(pd, at, len, start, (*request).access)
    }
}

//! The device list: cordage's devices, then the machine's own.

use std::ffi::c_char;
use std::ptr;

use cordage_abi::view::{DEVICES, DeviceNames};

use super::exports::stock;
use super::prelude::*;
use crate::border::keeping_errno;
use crate::hooks::{has_device, without_view};

type List = *mut *mut ibv_device;

#[repr(C)]
struct Listed {
    c: ibv_device,
    /// Vendors' libraries look here to see whether a device is theirs.
    _private: [usize; 32],
}

impl Listed {
    const fn new(DeviceNames { name, file }: DeviceNames) -> Self {
        let c = ibv_device {
            _ops: [0; 2],
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_string("", name),
            dev_name: c_string("", file),
            dev_path: c_string("/sys/class/infiniband_verbs/", file),
            ibdev_path: c_string("/sys/class/infiniband/", name),
        };
        Self { c, _private: [0; 32] }
    }
}

static OURS: [Listed; DEVICES.len()] = {
    let mut all = [const { Listed::new(DEVICES[0]) }; DEVICES.len()];
    let mut index = 1;
    while index < all.len() {
        all[index] = Listed::new(DEVICES[index]);
        index += 1;
    }
    all
};

pub const fn c_string<const N: usize>(first: &str, second: &str) -> [u8; N] {
    let mut text = [0; N];
    let (start, rest) = text.split_at_mut(first.len());
    start.copy_from_slice(first.as_bytes());
    rest.split_at_mut(second.len()).0.copy_from_slice(second.as_bytes());
    text
}

#[inline(always)]
pub fn is_ours(device: *const ibv_device) -> bool {
    device.addr().wrapping_sub(OURS.as_ptr().addr()) < size_of_val(&OURS)
}

/// Where one of our devices stands in [`DEVICES`].
pub fn position(device: &ibv_device) -> usize {
    (ptr::from_ref(device).addr() - OURS.as_ptr().addr()) / size_of::<Listed>()
}

/// The devices that this process has been given.
fn ours() -> Vec<*mut ibv_device> {
    let given = (0..DEVICES.len()).filter(|index| *index == 0 || has_device(DEVICES[*index].name));
    given.map(|index| (&raw const OURS[index].c).cast_mut()).collect()
}

/// The stock library's list, and its length. It would only complain about the view.
fn real_devices() -> (List, usize) {
    let mut count: c_int = 0;
    // SAFETY: the count is writable.
    let ask = || unsafe { stock::ibv_get_device_list(&raw mut count) };
    let list = keeping_errno(|| without_view(ask));
    list.filter(|list| !list.is_null()).map_or((ptr::null_mut(), 0), |list| (list, count as usize))
}

/// The list is one `malloc` block, as the stock library's is, because some programs `free` it.
pub fn list(count: Option<Out<'_, c_int>>) -> Result<List> {
    let (ours, (real, len)) = (ours(), real_devices());
    // SAFETY: the stock list is null or a `malloc` block of `len` devices, which are moved.
    let list = unsafe {
        let list: List = libc::calloc(ours.len() + len + 1, size_of::<*mut ibv_device>()).cast();
        if list.is_null() {
            free_list(real)?;
            return Err(NO_MEMORY);
        }
        list.copy_from(ours.as_ptr(), ours.len());
        list.add(ours.len()).copy_from(array(real, len)?.as_ptr(), len);
        libc::free(real.cast());
        list
    };
    if let Some(count) = count {
        count.write((ours.len() + len) as c_int);
    }
    Ok(list)
}

/// Takes our devices out, wherever they have been sorted to, and gives the stock library the rest.
pub unsafe fn free_list(list: List) -> Result<()> {
    require(!list.is_null(), INVALID)?;
    // SAFETY: the list is a `malloc` block that ends with a null pointer.
    unsafe {
        let mut kept = 0;
        for device in (0..).map(|index| *list.add(index)).take_while(|device| !device.is_null()) {
            list.add(kept).write(device);
            kept += usize::from(!is_ours(device));
        }
        list.add(kept).write(ptr::null_mut());
        if stock::ibv_free_device_list(list).is_none() {
            libc::free(list.cast());
        }
    }
    Ok(())
}

pub fn name(device: &ibv_device) -> Result<*mut c_char> {
    Ok(device.name.as_ptr().cast_mut().cast())
}

pub fn guid(device: &ibv_device) -> Result<u64> {
    Ok(crate::endpoint::port(position(device))?.guid.to_be())
}

/// The kernel has no index for it. librdmacm then goes by its GUID.
pub fn index(_: &ibv_device) -> Result<c_int> {
    Ok(-1)
}

/// Only real devices need preparing for `fork`, since cordage pins no memory.
fn for_real_devices<T>(ask: unsafe fn() -> Option<T>) -> Option<T> {
    let (list, len) = real_devices();
    // SAFETY: the list is null or the stock library's, and `ask` is a verb without arguments.
    unsafe {
        let _ = free_list(list);
        if len > 0 { ask() } else { None }
    }
}

pub fn fork_init() -> Result<()> {
    let errno = for_real_devices(stock::ibv_fork_init).unwrap_or(0);
    require(errno == 0, Errno(errno))
}

pub fn fork_status() -> Result<u32> {
    Ok(for_real_devices(stock::ibv_is_fork_initialized).unwrap_or(IBV_FORK_UNNEEDED))
}

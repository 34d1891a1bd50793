//! The verbs: each converts its arguments, calls [`cordage_fabric`], and converts the result.
//!
//! Programs arrive through [`exports`], or through the function tables of a context, an extended
//! queue pair or an extended completion queue. A function here is `unsafe` when it follows
//! pointers that the program gave; it asks that they be what the verb's man page says.

#[macro_use]
mod faults;

mod address;
mod attributes;
mod batch;
mod buffer;
mod completion;
mod context;
mod device;
mod device_memory;
mod domain;
mod events;
mod exports;
mod native;
mod object;
mod post;
mod query;
mod queue_pair;
mod region;
mod shared_receive;

pub use self::attributes::state_of;
pub use self::context::has_failed;
pub use self::exports::stock;
pub use self::faults::family;

/// What nearly every module here needs.
mod prelude {
    pub use std::ffi::{c_int, c_void};

    pub use cordage_abi::verbs::*;
    pub use cordage_fabric as fabric;

    pub use super::context::Context;
    pub use super::object::{Draft, Handle, Object};
    pub use crate::border::{
        BUSY, Errno, FromC, INVALID, NO_MEMORY, Out, Result, UNSUPPORTED, require,
    };
    pub use crate::watch::Because;

    /// Refuses a mask with bits outside `known`.
    #[inline]
    pub fn only(mask: u32, known: u32, otherwise: Errno) -> Result<()> {
        require(mask & !known == 0, otherwise)
            .because("a mask or a set of flags has a bit that the device does not know")
    }

    /// A C array, whose pointer may be anything when it is empty.
    #[inline]
    pub unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
        if len == 0 {
            return Ok(&[]);
        }
        require(!start.is_null() && len <= isize::MAX as usize / size_of::<T>(), INVALID)?;
        // SAFETY: the caller's promise.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// Fills in a structure that the caller's header makes `size` bytes long.
    pub unsafe fn write_sized<T>(to: *mut T, size: usize, value: &T) -> Result<()> {
        require(!to.is_null(), INVALID)?;
        // SAFETY: the caller has `size` bytes there.
        unsafe {
            to.cast::<u8>().write_bytes(0, size);
            to.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        }
        Ok(())
    }
}

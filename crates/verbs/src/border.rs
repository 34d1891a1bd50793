//! What every call from C needs: `errno`, and a stop for panics.

use std::ffi::c_int;

pub fn errno() -> c_int {
    // SAFETY: libc returns this thread's errno, which is always valid.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(value: c_int) {
    // SAFETY: as in `errno`.
    unsafe { *libc::__errno_location() = value }
}

/// Runs work of our own without the program seeing its effect on `errno`.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let saved = errno();
    let result = work();
    set_errno(saved);
    result
}

/// A C return type with a value that means "see `errno`".
pub trait Failure {
    const FAILURE: Self;
}

impl Failure for c_int {
    const FAILURE: Self = -1;
}

impl Failure for isize {
    const FAILURE: Self = -1;
}

impl<T> Failure for *mut T {
    const FAILURE: Self = std::ptr::null_mut();
}

/// Sets `errno` and returns -1 or null.
pub fn fail<T: Failure>(errno: c_int) -> T {
    set_errno(errno);
    T::FAILURE
}

//! Hooks on the calls that open and use file descriptors.

use std::ffi::{c_char, c_int, c_uint};

use libc::FILE;

use super::view::redirect;

hooks! {
    next;

    fn [open, open64](path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
        open_with(path, flags, |path| next(path, flags, mode))
    }

    fn [__open_2, __open64_2](path: *const c_char, flags: c_int) -> c_int {
        open_with(path, flags, |path| next(path, flags))
    }

    fn [openat, openat64](at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
        open_with(path, flags, |path| next(at, path, flags, mode))
    }

    fn [__openat_2, __openat64_2](at: c_int, path: *const c_char, flags: c_int) -> c_int {
        open_with(path, flags, |path| next(at, path, flags))
    }

    fn [fopen, fopen64](path: *const c_char, mode: *const c_char) -> *mut FILE {
        redirect(path, |path| next(path, mode))
    }

    fn [freopen, freopen64](path: *const c_char, mode: *const c_char, old: *mut FILE) -> *mut FILE {
        redirect(path, |path| next(path, mode, old))
    }
}

/// What every form of `open` does.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn open_with(
    path: *const c_char,
    _flags: c_int,
    open: impl FnOnce(*const c_char) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { redirect(path, open) }
}

//! Hooks on the calls that open and use file descriptors.

use std::ffi::{c_char, c_int, c_uint};

use libc::FILE;

use super::counters;
use super::view::{Place, place, redirect};
use crate::border::fail;
use crate::ucma;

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
        let file = redirect(path, |path| next(path, mode));
        if !file.is_null() {
            counters::refresh(path, libc::fileno(file));
        }
        file
    }

    fn [freopen, freopen64](path: *const c_char, mode: *const c_char, old: *mut FILE) -> *mut FILE {
        redirect(path, |path| next(path, mode, old))
    }

    fn [write](fd: c_int, bytes: *const u8, len: usize) -> isize {
        if (ucma::is_marked(fd) || ucma::is_garbage(fd)) && !bytes.is_null()
            && let Some(result) = ucma::write(fd, std::slice::from_raw_parts(bytes, len))
        {
            return result.map_or_else(fail, |written| written as isize);
        }
        next(fd, bytes, len)
    }

    fn [close](fd: c_int) -> c_int {
        if ucma::is_marked(fd) {
            ucma::close(fd);
        }
        next(fd)
    }

    fn [fstat, fstat64](fd: c_int, status: *mut libc::stat) -> c_int {
        disguised(next(fd, status), fd, status)
    }

    fn [__fxstat, __fxstat64](version: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
        disguised(next(version, fd, status), fd, status)
    }
}

/// What every form of `fstat` does with libc's `result`.
///
/// # Safety
/// If that is zero, libc has filled `status` in.
#[inline]
unsafe fn disguised(result: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
    if result == 0 && ucma::is_marked(fd) {
        // SAFETY: the caller's promise.
        ucma::disguise(fd, unsafe { &mut *status });
    }
    result
}

/// What every form of `open` does.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn open_with(
    path: *const c_char,
    flags: c_int,
    open: impl FnOnce(*const c_char) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let fd = match place(path) {
            Place::Elsewhere => open(path),
            Place::CmDevice => ucma::open(flags).unwrap_or_else(fail),
            _ => redirect(path, open),
        };
        counters::refresh(path, fd);
        fd
    }
}

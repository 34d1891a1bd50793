//! Hooks on the calls that only look at a path.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use super::view::redirect;

type Path = *const c_char;
/// An argument that is passed on untouched.
type Opaque = *mut c_void;

hooks! {
    next;

    fn [stat, stat64, lstat, lstat64, statfs, statfs64, statvfs, statvfs64]
        (path: Path, result: Opaque) -> c_int {
        redirect(path, |path| next(path, result))
    }

    fn [__xstat, __xstat64, __lxstat, __lxstat64]
        (version: c_int, path: Path, result: Opaque) -> c_int {
        redirect(path, |path| next(version, path, result))
    }

    fn [fstatat, fstatat64](at: c_int, path: Path, result: Opaque, flags: c_int) -> c_int {
        redirect(path, |path| next(at, path, result, flags))
    }

    fn [__fxstatat, __fxstatat64]
        (version: c_int, at: c_int, path: Path, result: Opaque, flags: c_int) -> c_int {
        redirect(path, |path| next(version, at, path, result, flags))
    }

    fn [statx](at: c_int, path: Path, flags: c_int, mask: c_uint, result: Opaque) -> c_int {
        redirect(path, |path| next(at, path, flags, mask, result))
    }

    fn [access, eaccess, euidaccess](path: Path, mode: c_int) -> c_int {
        redirect(path, |path| next(path, mode))
    }

    fn [faccessat](at: c_int, path: Path, mode: c_int, flags: c_int) -> c_int {
        redirect(path, |path| next(at, path, mode, flags))
    }

    fn [chdir](path: Path) -> c_int {
        redirect(path, |path| next(path))
    }

    fn [opendir, canonicalize_file_name](path: Path) -> Opaque {
        redirect(path, |path| next(path))
    }

    fn [scandir, scandir64](path: Path, list: Opaque, filter: Opaque, order: Opaque) -> c_int {
        redirect(path, |path| next(path, list, filter, order))
    }

    fn [scandirat, scandirat64]
        (at: c_int, path: Path, list: Opaque, filter: Opaque, order: Opaque) -> c_int {
        redirect(path, |path| next(at, path, list, filter, order))
    }

    fn [readlink, listxattr, llistxattr](path: Path, result: Opaque, size: usize) -> isize {
        redirect(path, |path| next(path, result, size))
    }

    fn [__readlink_chk](path: Path, result: Opaque, size: usize, room: usize) -> isize {
        redirect(path, |path| next(path, result, size, room))
    }

    fn [readlinkat](at: c_int, path: Path, result: Opaque, size: usize) -> isize {
        redirect(path, |path| next(at, path, result, size))
    }

    fn [__readlinkat_chk]
        (at: c_int, path: Path, result: Opaque, size: usize, room: usize) -> isize {
        redirect(path, |path| next(at, path, result, size, room))
    }

    fn [getxattr, lgetxattr](path: Path, name: Opaque, result: Opaque, size: usize) -> isize {
        redirect(path, |path| next(path, name, result, size))
    }

    fn [realpath](path: Path, result: Opaque) -> Opaque {
        redirect(path, |path| next(path, result))
    }

    fn [__realpath_chk](path: Path, result: Opaque, room: usize) -> Opaque {
        redirect(path, |path| next(path, result, room))
    }

    // glob calls libc's internal functions unless it is handed others.
    fn [glob, glob64](pattern: Path, flags: c_int, on_error: Opaque, result: *mut Glob) -> c_int {
        if flags & libc::GLOB_ALTDIRFUNC != 0 || result.is_null() || !may_match_view(pattern) {
            return next(pattern, flags, on_error, result);
        }
        (*result).functions = [
            libc::closedir as Opaque,
            libc::readdir as Opaque,
            opendir as Opaque,
            lstat as Opaque,
            stat as Opaque,
        ];
        let status = next(pattern, flags | libc::GLOB_ALTDIRFUNC, on_error, result);
        (*result).flags &= !libc::GLOB_ALTDIRFUNC;
        status
    }
}

/// glibc's `glob_t`, with the members that the `libc` crate keeps private.
#[repr(C)]
pub(super) struct Glob {
    count: usize,
    paths: Opaque,
    reserved: usize,
    flags: c_int,
    functions: [Opaque; 5],
}

const _: () = assert!(size_of::<Glob>() == size_of::<libc::glob_t>());

/// # Safety
/// `pattern` is null or a C string.
unsafe fn may_match_view(pattern: Path) -> bool {
    // SAFETY: the caller's promise.
    let text = (!pattern.is_null()).then(|| unsafe { CStr::from_ptr(pattern) }.to_bytes());
    text.is_some_and(|text| text.starts_with(b"/sys/class/") || text.starts_with(b"/dev/infini"))
}

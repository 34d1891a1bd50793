//! Errors, strings and arrays at the border.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use cordage_tasks::{Error, Result};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Span {
    pub(crate) data: *mut c_void,
    pub(crate) size: usize,
}

/// Something of the program's, which has said that the runtime's threads may use it.
#[derive(Clone, Copy)]
pub(crate) struct Foreign<T>(T);

// SAFETY: the header's contract.
unsafe impl<T> Send for Foreign<T> {}
// SAFETY: the header's contract.
unsafe impl<T> Sync for Foreign<T> {}

impl<T> Foreign<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value)
    }

    /// Through a method, a closure captures the wrapper and not what is inside.
    pub(crate) fn get(&self) -> &T {
        &self.0
    }
}

pub(crate) fn invalid(why: &str) -> Error {
    Error::Invalid(why.into())
}

pub(crate) fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| invalid("a pointer is null"))
}

/// Later releases can give these a meaning only if programs have left them alone.
pub(crate) fn unused(reserved: &[u64]) -> Result<()> {
    if reserved.iter().all(|word| *word == 0) {
        Ok(())
    } else {
        Err(invalid("a reserved field is not zero"))
    }
}

/// What a callback's return value means.
#[inline]
pub(crate) fn verdict(code: c_int) -> Result<(), String> {
    if code == 0 { Ok(()) } else { Err(format!("it returned {code}")) }
}

/// # Safety
/// `text` is null or a C string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|_| invalid("a string is not UTF-8"))
}

/// # Safety
/// `first` is null, or starts `count` values that last for `'a`.
#[inline]
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        // SAFETY: the caller's promise.
        _ => given((!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) })),
    }
}

#[cold]
fn refuse(errno: c_int, why: &str) -> c_int {
    let why = CString::new(why.replace('\0', " ")).unwrap_or_default();
    // It fails only while the thread is ending.
    let _ = LAST_ERROR.try_with(|last| last.replace(why));
    errno
}

/// Runs a call's body, which may neither fail silently nor unwind.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> c_int {
    let error = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) => error,
        Err(_) => return refuse(libc::EIO, "the runtime has a bug"),
    };
    let errno = match &error {
        Error::Failed(_) | Error::Abandoned(_) => libc::ECANCELED,
        Error::Cycle(_) => libc::EDEADLK,
        Error::Exhausted => libc::EAGAIN,
        Error::Fabric(error) => error.errno(),
        Error::System(error) => error.raw_os_error().unwrap_or(libc::EINVAL),
        _ => libc::EINVAL,
    };
    refuse(errno, &error.to_string())
}

#[unsafe(no_mangle)]
extern "C" fn cordage_tasks_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

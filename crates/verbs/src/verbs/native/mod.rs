//! libcordage: the calls of `include/cordage`, which verbs has no counterpart for.
//!
//! They live in the stand-in because they work on its objects. A new area is a header there and a
//! module here; the `cordage` package finds the names in the headers, and exports them.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};

use super::prelude::*;

/// Defines exports that return zero or an error number, each from its C signature and its function.
macro_rules! native {
    ($(fn $name:ident($($argument:ident: $type:ty),*) = $function:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            let call = || call!($function, $($argument),*);
            $crate::verbs::native::finish($crate::border::uncancellable(call))
        }
    )*};
}

pub(super) mod connect;
mod memory;

thread_local! {
    /// The last failure's reason, and whether it is that of the call under way.
    static REASON: RefCell<(CString, bool)> = RefCell::default();
}

/// Keeps the reason for an error that the call is about to return.
fn because(errno: c_int, reason: impl std::fmt::Display) -> Errno {
    let text = CString::new(reason.to_string()).unwrap_or_default();
    // A thread that is ending has nowhere to keep it.
    let _ = REASON.try_with(|reason| reason.replace((text, true)));
    Errno(errno)
}

fn explained(error: fabric::Error) -> Errno {
    because(error.errno(), error)
}

fn finish(result: Result<()>) -> c_int {
    if let Err(Errno(errno)) = result {
        let take = |reason: &RefCell<(CString, bool)>| std::mem::take(&mut reason.borrow_mut().1);
        if REASON.try_with(take) == Ok(false) {
            because(errno, std::io::Error::from_raw_os_error(errno));
            let _ = REASON.try_with(take);
        }
    }
    crate::border::returns::code(result)
}

#[unsafe(no_mangle)]
extern "C" fn cordage_error() -> *const c_char {
    REASON.try_with(|reason| reason.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

/// A C string, or an empty one for null.
unsafe fn text<'a>(string: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let string = if string.is_null() { c"" } else { unsafe { CStr::from_ptr(string) } };
    string.to_str().map_err(|_| because(libc::EINVAL, "a name must be UTF-8"))
}

/// An object that must be one of a cordage device's.
unsafe fn ours<T: Object, C>(object: *mut C) -> Result<Handle<T>> {
    // SAFETY: the caller has an object of some device, which begins with its context.
    unsafe {
        if !object.is_null() && !Context::is_ours(*object.cast()) {
            return Err(because(libc::EOPNOTSUPP, "the object is not a cordage device's"));
        }
        Handle::from_c(object)
    }
}

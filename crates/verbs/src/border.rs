//! What every call from C needs: `errno`, and a stop for panics.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cordage_ring::process::uncancellable;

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

/// For `signal`, whose `SIG_ERR` is -1.
impl Failure for usize {
    const FAILURE: Self = usize::MAX;
}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

pub const INVALID: Errno = Errno(libc::EINVAL);
pub const UNSUPPORTED: Errno = Errno(libc::EOPNOTSUPP);
pub const NO_MEMORY: Errno = Errno(libc::ENOMEM);
pub const BUSY: Errno = Errno(libc::EBUSY);

impl From<cordage_fabric::Error> for Errno {
    #[cold]
    fn from(error: cordage_fabric::Error) -> Self {
        crate::watch::note(&error);
        Self(error.errno())
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(error: rustix::io::Errno) -> Self {
        Self(error.raw_os_error())
    }
}

#[inline]
pub fn require(condition: bool, otherwise: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Runs `work`, and turns a panic into `EIO`.
#[inline(always)]
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Errno(libc::EIO)))
}

/// A panic that [`catch`] has stopped must not fail every later call.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The ways in which verbs report failure. Each verb's man page says which it uses.
pub mod returns {
    use super::{Errno, Failure, Result, c_int, fail, set_errno};

    /// Zero, or the error number.
    #[inline(always)]
    pub fn code(result: Result<()>) -> c_int {
        let Err(Errno(errno)) = result else { return 0 };
        set_errno(errno);
        errno
    }

    /// Zero, or -1 with `errno`.
    pub fn status(result: Result<()>) -> c_int {
        value(result.map(|()| 0))
    }

    /// A value, or -1 or null with `errno`.
    #[inline(always)]
    pub fn value<T: Failure>(result: Result<T>) -> T {
        result.unwrap_or_else(|Errno(errno)| fail(errno))
    }

    /// A count, or the negated error number.
    #[inline(always)]
    pub fn count<T: From<i16>>(result: Result<T>) -> T {
        result.unwrap_or_else(|Errno(errno)| T::from(-errno as i16))
    }

    /// No way at all.
    #[inline(always)]
    pub fn plain<T: Default>(result: Result<T>) -> T {
        result.unwrap_or_default()
    }
}

/// A parameter's Rust type, made from the C type `C`. A null pointer is `EINVAL`.
pub trait FromC<C>: Sized {
    /// # Safety
    /// A pointer is null, or valid for its type while the result is in use.
    unsafe fn from_c(value: C) -> Result<Self>;
}

/// A structure that the caller wants filled in.
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

macro_rules! from_c {
    ($($c:ty => $rust:ty, |$value:ident| $convert:expr;)*) => {$(
        impl<T> FromC<$c> for $rust {
            #[inline(always)]
            #[allow(unused_unsafe)]
            unsafe fn from_c($value: $c) -> Result<Self> {
                // SAFETY: the caller's promise.
                unsafe { $convert }.ok_or(INVALID)
            }
        }
    )*};
}

from_c! {
    T => T, |value| Some(value);
    *const T => &T, |pointer| pointer.as_ref();
    *mut T => &T, |pointer| pointer.as_ref();
    *mut T => &mut T, |pointer| pointer.as_mut();
    *mut T => Out<'_, T>, |pointer| pointer.cast::<MaybeUninit<T>>().as_mut();
    *mut T => Option<Out<'_, T>>, |pointer| Some(pointer.cast::<MaybeUninit<T>>().as_mut());
}

/// Converts C's arguments, calls a Rust function with them, and catches its panics.
macro_rules! call {
    ($function:expr, $($argument:ident),*) => {
        $crate::border::catch(#[inline(always)] || {
            // SAFETY: the program keeps the verb's contract, so its pointers are null or valid, in
            // the structures that it passes too. The conversions and the function ask no more.
            #[allow(unused_unsafe)]
            unsafe { $function($($crate::border::FromC::from_c($argument)?),*) }
        })
    };
}

/// A C function for a table of verbs, from its signature, its way of [returning](returns) failure,
/// and the Rust function that serves it.
macro_rules! slot {
    (($($argument:ident: $type:ty),*) $(-> $result:ty)?, $returns:ident, $function:expr) => {{
        unsafe extern "C" fn entry($($argument: $type),*) $(-> $result)? {
            $crate::border::returns::$returns(call!($function, $($argument),*))
        }
        Some(entry)
    }};
}

//! The functions that this library's exports hide: libc's, or the stand-in's hooks in front of those.

use std::ffi::{c_int, c_long, c_void};

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec};

/// Declares a module for each function, whose `call` calls the hidden one.
macro_rules! hidden {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[allow(non_snake_case)]
        pub(crate) mod $name {
            #[allow(unused_imports)]
            use super::*;

            /// Null if there is no such function.
            #[inline]
            pub(crate) fn address() -> *mut std::ffi::c_void {
                static NEXT: cordage_abi::next::Next =
                    cordage_abi::next::Next::new(concat!(stringify!($name), "\0"));
                NEXT.address()
            }

            /// # Safety
            /// As for the C function.
            #[inline]
            pub(crate) unsafe fn call($($parameter: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                // SAFETY: the function of this name has this signature, and the rest is the caller's.
                unsafe {
                    match std::mem::transmute::<*mut std::ffi::c_void, Option<Function>>(address()) {
                        Some(function) => function($($parameter),*),
                        None => crate::border::fail(libc::ENOSYS),
                    }
                }
            }
        }
    )*};
}

// The calls in which this library sleeps. They are libc's, so that a thread can be cancelled in them.
hidden! {
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    fn sendmsg(fd: c_int, message: *const libc::msghdr, flags: c_int) -> isize;
    fn ppoll(fds: *mut pollfd, count: nfds_t, time: *const timespec, mask: *const sigset_t) -> c_int;
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, other: *mut fd_set,
        time: *const timespec, mask: *const sigset_t) -> c_int;
    fn epoll_pwait(fd: c_int, events: *mut epoll_event, room: c_int, time: c_int,
        mask: *const sigset_t) -> c_int;
    fn epoll_pwait2(fd: c_int, events: *mut epoll_event, room: c_int, time: *const timespec,
        mask: *const sigset_t) -> c_int;
    fn pthread_testcancel() -> ();
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long;
}

/// Looks those up, so that no signal handler has to.
pub fn prepare() {
    let finders = [recv::address, sendmsg::address, ppoll::address, pselect::address];
    let more = [
        epoll_pwait::address,
        epoll_pwait2::address,
        pthread_testcancel::address,
        syscall::address,
    ];
    finders.into_iter().chain(more).for_each(|find| _ = find());
}

/// Makes a system call, past every hook and cancellation point.
///
/// # Safety
/// As for that call.
#[inline]
pub unsafe fn raw<const N: usize>(number: c_long, given: [usize; N]) -> rustix::io::Result<usize> {
    let mut all = [0; 6];
    all[..N].copy_from_slice(&given);
    let [a, b, c, d, e, f] = all;
    // SAFETY: the caller's promise.
    let result = unsafe { syscall::call(number, a, b, c, d, e, f) };
    usize::try_from(result).map_err(|_| crate::border::last_error())
}

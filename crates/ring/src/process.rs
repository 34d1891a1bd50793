//! What several of cordage's parts ask of the kernel for their own process.

use std::ffi::c_int;
use std::{mem, ptr};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

/// A number that nobody can guess.
pub fn random_word() -> rustix::io::Result<u64> {
    let mut bytes = [0; 8];
    // So few bytes are never cut short.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Allows as many descriptors as the hard limit does. A server that is refused runs out sooner, and
/// says so then.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// How many threads it has, if `/proc` says.
pub fn threads() -> Option<u32> {
    u32::try_from(rustix::fs::stat(c"/proc/self/task").ok()?.st_nlink).ok()?.checked_sub(2)
}

/// Puts off the thread's cancellation, which would abort the process if it unwound into Rust. Dropping
/// a descriptor is enough for that, since libc's `close` is a cancellation point.
pub fn uncancellable<T>(work: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
    }
    let mut previous = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous);
    let result = work();
    pthread_setcancelstate(previous, &mut 0);
    result
}

/// Whether the handlers of the chosen signals all have `SA_RESTART`. `None` if none has a handler.
pub fn restarts(chosen: impl Fn(c_int) -> bool) -> Option<bool> {
    let flags = (1..=libc::SIGRTMAX()).filter(|signal| chosen(*signal)).filter_map(|signal| {
        // SAFETY: all zeros is an action, and the call only fills it in.
        let action = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        };
        (action.sa_sigaction > libc::SIG_IGN).then_some(action.sa_flags & libc::SA_RESTART != 0)
    });
    flags.reduce(|all, this| all && this)
}

/// Whether a signal can end a sleep. Faults come only to a thread that runs.
pub fn can_interrupt(signal: c_int) -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    ![SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP].contains(&signal)
}

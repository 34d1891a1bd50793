//! Hooks that keep the fabric's fault handler in front of the program's, and out of its sight.

use std::ffi::c_int;

use cordage_fabric::fault;
use libc::{SA_NODEFER, SA_RESETHAND, SA_RESTART, SIG_ERR, SIGBUS, SIGSEGV, sighandler_t};

use crate::border::{Errno, fail};

type Action = libc::sigaction;

hooks! {
    next;

    fn [sigaction](signal: c_int, new: *const Action, old: *mut Action) -> c_int {
        if !is_fault(signal) {
            return next(signal, new, old);
        }
        match fault::sigaction(signal, new.as_ref()) {
            Ok(previous) if !old.is_null() => old.write(previous),
            Ok(_) => {}
            Err(error) => return fail(Errno::from(error).0),
        }
        0
    }

    fn [signal, bsd_signal, ssignal](number: c_int, handler: sighandler_t) -> sighandler_t {
        if !is_fault(number) || handler == SIG_ERR {
            return next(number, handler);
        }
        choose(number, handler, SA_RESTART)
    }

    fn [sysv_signal, __sysv_signal](number: c_int, handler: sighandler_t) -> sighandler_t {
        if !is_fault(number) || handler == SIG_ERR {
            return next(number, handler);
        }
        choose(number, handler, SA_RESETHAND | SA_NODEFER)
    }
}

fn is_fault(signal: c_int) -> bool {
    matches!(signal, SIGSEGV | SIGBUS)
}

/// # Safety
/// As for `signal`.
unsafe fn choose(signal: c_int, handler: sighandler_t, flags: c_int) -> sighandler_t {
    // SAFETY: all zeros is an action with an empty mask, and the handler is the caller's promise.
    let previous = unsafe {
        let action = Action { sa_sigaction: handler, sa_flags: flags, ..std::mem::zeroed() };
        fault::sigaction(signal, Some(&action))
    };
    previous.map_or_else(|error| fail(Errno::from(error).0), |action| action.sa_sigaction)
}

//! The handler that turns a fault in registered memory into a protection error.
//!
//! It is installed for SIGSEGV and SIGBUS when a device is opened, and passes every other fault on to
//! the action that the program had chosen. A program that chooses another afterwards should do so
//! through [`sigaction`]; the stand-in for libibverbs sees to that for C programs.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::{io, mem, ptr};

use super::guarded;

unsafe extern "C" {
    /// glibc's other name for `sigaction`, which a preloaded hook does not replace.
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
/// The flags that the kernel is given differently from how the program gave them.
const OUR_FLAGS: c_int = libc::SA_SIGINFO | libc::SA_RESETHAND | libc::SA_ONSTACK;

/// The program's handler and flags for each signal. Atomics, since handlers change them too.
static CHOSEN: [(AtomicUsize, AtomicI32); 2] =
    [const { (AtomicUsize::new(0), AtomicI32::new(0)) }; 2];
/// The process whose choices those are. A child of `vfork` shares them and must leave them alone.
static OWNER: AtomicI32 = AtomicI32::new(0);

fn chosen(signal: c_int) -> &'static (AtomicUsize, AtomicI32) {
    &CHOSEN[usize::from(signal == libc::SIGBUS)]
}

fn own_handler() -> usize {
    handle as *const () as usize
}

fn exchange(signal: c_int, new: Option<&libc::sigaction>) -> io::Result<libc::sigaction> {
    // SAFETY: all zeros is the default action, and both pointers are valid or null.
    unsafe {
        let mut old = mem::zeroed();
        match __sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &raw mut old) {
            0 => Ok(old),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Puts our handler in front of `action`, with its mask and its stack.
fn stand_before(signal: c_int, action: &libc::sigaction) -> io::Result<()> {
    let (handler, flags) = chosen(signal);
    flags.store(action.sa_flags, Ordering::Relaxed);
    handler.store(action.sa_sigaction, Ordering::Release);
    let mut ours = *action;
    ours.sa_flags = action.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO;
    if matches!(action.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN) {
        ours.sa_flags |= libc::SA_ONSTACK;
    }
    ours.sa_sigaction = own_handler();
    exchange(signal, Some(&ours)).map(drop)
}

pub(crate) fn install() -> io::Result<()> {
    OWNER.store(rustix::process::getpid().as_raw_nonzero().get(), Ordering::Relaxed);
    for signal in SIGNALS {
        let present = exchange(signal, None)?;
        if present.sa_sigaction != own_handler() {
            stand_before(signal, &present)?;
        }
    }
    Ok(())
}

/// `sigaction(2)`, as it would behave if our handler were not there: sets the action if `new` is given,
/// and returns the previous one. It is async-signal-safe.
///
/// # Safety
/// The handler in `new` must be fit to be called as one, as for `sigaction` itself.
pub unsafe fn sigaction(
    signal: c_int,
    new: Option<&libc::sigaction>,
) -> io::Result<libc::sigaction> {
    let mut old = exchange(signal, None)?;
    let guarded = old.sa_sigaction == own_handler();
    if guarded {
        let (handler, flags) = chosen(signal);
        old.sa_sigaction = handler.load(Ordering::Acquire);
        old.sa_flags = old.sa_flags & !OUR_FLAGS | flags.load(Ordering::Relaxed) & OUR_FLAGS;
    }
    let owner =
        || OWNER.load(Ordering::Relaxed) == rustix::process::getpid().as_raw_nonzero().get();
    match new {
        Some(new) if guarded && owner() => stand_before(signal, new)?,
        Some(new) => _ = exchange(signal, Some(new))?,
        None => {}
    }
    Ok(old)
}

/// # Safety
/// `context` must be a signal handler's third argument.
unsafe fn program_counter(context: *mut c_void) -> *mut usize {
    let context = context.cast::<libc::ucontext_t>();
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        return (&raw mut (*context).uc_mcontext.gregs[libc::REG_RIP as usize]).cast();
        #[cfg(target_arch = "aarch64")]
        return (&raw mut (*context).uc_mcontext.pc).cast();
    }
}

/// A program's handler may leave by `siglongjmp` or an exception, so nothing here needs dropping.
unsafe extern "C-unwind" fn handle(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    type Handler = unsafe extern "C-unwind" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the arguments are the kernel's. The chosen handler is the program's own, and one that
    // takes a single argument ignores the other two.
    unsafe {
        let (pc, is_fault) = (program_counter(context), (*info).si_code > 0);
        if let Some(exit) = guarded::recovery(*pc).filter(|_| is_fault) {
            *pc = exit;
            return;
        }
        let (handler, flags) = chosen(signal);
        match handler.load(Ordering::Acquire) {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                // A fault happens again on return, and then ends the process with a true core.
                let _ = exchange(signal, Some(&mem::zeroed()));
                if !is_fault {
                    libc::raise(signal);
                }
            }
            address => {
                if flags.load(Ordering::Relaxed) & libc::SA_RESETHAND != 0 {
                    handler.store(libc::SIG_DFL, Ordering::Release);
                }
                mem::transmute::<usize, Handler>(address)(signal, info, context);
            }
        }
    }
}

/// Runs `spawn` with every signal blocked but these two, so that a thread which it starts takes none
/// of the program's signals.
pub(crate) fn with_signals_blocked<R>(spawn: impl FnOnce() -> R) -> R {
    // SAFETY: the sets are initialised before use, and the caller's mask is put back.
    unsafe {
        let (mut blocked, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&raw mut blocked);
        SIGNALS.into_iter().for_each(|signal| _ = libc::sigdelset(&raw mut blocked, signal));
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const blocked, &raw mut before);
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
        result
    }
}

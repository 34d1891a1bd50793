//! Hands an ignored SIGPIPE on to the program.
//!
//! Rust ignores the signal before `main` and resets it to the default before `exec`, whatever the
//! parent chose.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn record() {
        WAS_IGNORED.store(ignore() == libc::SIG_IGN, Relaxed);
    }
    record
};

fn ignore() -> libc::sighandler_t {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }
}

pub fn inherit(command: &mut Command) {
    let restore = || {
        ignore();
        Ok(())
    };
    if WAS_IGNORED.load(Relaxed) {
        // SAFETY: `signal` is async-signal-safe.
        unsafe { command.pre_exec(restore) };
    }
}

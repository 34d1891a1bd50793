//! The end of a program that was started with fault rules. It waits while they are reported, so that
//! the report comes before whatever follows the program.

#![allow(non_snake_case, reason = "libc has named _Exit")]

use std::ffi::c_int;
use std::io::Read;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::OnceLock;
use std::time::Duration;

use cordage_fabric::faults::{farewell_address, runs};

use crate::border::uncancellable;

const PATIENCE: Duration = Duration::from_secs(10);

/// The runs that this process began, each with its id. A forked child has another.
static OWN_RUNS: OnceLock<Vec<(u32, SocketAddr)>> = OnceLock::new();

pub(super) fn find_runs() {
    let own = runs().into_iter().filter(|(_, first)| *first == std::process::id());
    let _ = OWN_RUNS
        .set(own.filter_map(|(run, pid)| Some((pid, farewell_address(run).ok()?))).collect());
}

/// It makes nothing but system calls, since a signal handler may call `_exit`.
extern "C" fn say_farewell() {
    let runs = OWN_RUNS.get().into_iter().flatten();
    for (_, address) in runs.filter(|(first, _)| *first == std::process::id()) {
        let _ = uncancellable(|| {
            let mut keeper = UnixStream::connect_addr(address)?;
            keeper.set_read_timeout(Some(PATIENCE))?;
            keeper.read_exact(&mut [0])
        });
    }
}

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = say_farewell;

// Some shells end without running exit handlers.
hooks! { next;
    fn [_exit, _Exit](status: c_int) -> c_int {
        say_farewell();
        next(status)
    }
}

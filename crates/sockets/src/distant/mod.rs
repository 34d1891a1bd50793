//! Connections to other tenants and hosts, whose bytes go by RDMA WRITE through the daemon.

mod link;
mod station;

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use cordage_fabric::Options;
use libc::pollfd;
use rustix::io::Result;

pub use self::link::Link;
use self::station::Station;
use crate::border::{checked, inside};
use crate::hidden;
use crate::wait::Sleep;

static STATION: AtomicPtr<Station> = AtomicPtr::new(std::ptr::null_mut());

#[inline]
fn running() -> Option<&'static Station> {
    // SAFETY: a station is never freed.
    unsafe { STATION.load(Acquire).as_ref() }
}

/// The process's station, which is started if need be. One thread at a time calls this.
pub fn station(options: &Options) -> Option<&'static Station> {
    let start = || Station::start(options.clone());
    running()
        .or_else(start)
        .inspect(|it| STATION.store(std::ptr::from_ref(*it).cast_mut(), Release))
}

#[inline]
pub fn is_running() -> bool {
    running().is_some()
}

/// The endpoint is the parent's alone.
pub fn in_child() {
    STATION.store(std::ptr::null_mut(), Release);
}

/// Follows what has come from far ends. It stops after `most` messages.
#[inline]
pub fn attend(most: usize) {
    if let Some(station) = running() {
        inside(|| station.attend(most));
    }
}

/// Sleeps until one of `fds` has an event or something comes from a far end, unless `is_ready`. False if
/// the time ran out.
pub fn sleep(mut fds: Vec<pollfd>, sleep: Sleep, is_ready: impl FnOnce() -> bool) -> Result<bool> {
    /// Leaves the station when the thread is cancelled too.
    struct Place(Option<station::Sleeper>);
    impl Drop for Place {
        fn drop(&mut self) {
            inside(|| self.0.take().map(drop));
        }
    }

    let place = Place(running().and_then(|station| inside(|| station.sleeper())?));
    if is_ready() {
        return Ok(true);
    }
    let bells = place.0.iter().flat_map(|sleeper| sleeper.descriptors());
    fds.extend(bells.map(|fd| readable(fd.as_raw_fd())));
    let (list, len) = (fds.as_mut_ptr(), fds.len() as _);
    // SAFETY: the list has that many entries, and the mask is the program's.
    let woken = sleep.with_time(|time| unsafe { hidden::ppoll::call(list, len, time, sleep.mask) });
    let woken = checked(woken as isize)?;
    drop(place);
    attend(1);
    Ok(woken != 0)
}

pub fn readable(fd: c_int) -> pollfd {
    pollfd { fd, events: libc::POLLIN, revents: 0 }
}

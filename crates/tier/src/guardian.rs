//! A process that outlives a pager which is killed.
//!
//! When a userfaultfd is closed, its missing pages read as zeroes. A mover keeps its own process's open,
//! and kills that, but a forked child has no mover. So the guardian shares the pager's table of
//! descriptors, and answers what faults are left with SIGBUS.

use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::kernel::faults::{Change, Faults, Probe};
use crate::say;

/// Starts it.
///
/// # Safety
/// This process has one thread.
pub unsafe fn start() -> Result<()> {
    let pager = pidfd_open(getpid(), PidfdFlags::empty())?;
    // SAFETY: it is a fork but for the descriptors, and no other thread holds a lock. The child closes
    // nothing while the parent lives.
    match unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES, 0, 0, 0, 0) } {
        0 => {
            let _ = rustix::thread::set_name(c"tier-guardian");
            while poll(&mut [PollFd::new(&pager, PollFlags::IN)], None) != Ok(1) {}
            guard(inherit());
            // SAFETY: it runs none of the pager's destructors.
            unsafe { libc::_exit(0) }
        }
        ..0 => return Err(std::io::Error::last_os_error().into()),
        _ => std::mem::forget(pager),
    }
    Ok(())
}

/// Takes the userfaultfds, and closes all else but standard error, so that the pager is seen to be gone.
fn inherit() -> Vec<Faults> {
    let names: Vec<_> =
        fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|it| it.path()).collect();
    let adopt = |path: &std::path::PathBuf| {
        let (target, number) =
            (fs::read_link(path).ok()?, path.file_name()?.to_str()?.parse().ok()?);
        // SAFETY: it is open, and its owner has ended.
        let fd = (number > libc::STDERR_FILENO).then(|| unsafe { OwnedFd::from_raw_fd(number) })?;
        Some((target.as_os_str() == "anon_inode:[userfaultfd]", fd))
    };
    let (kept, rest): (Vec<_>, Vec<_>) =
        names.iter().filter_map(adopt).partition(|(is_one, _)| *is_one);
    if !kept.is_empty() {
        say("the pager has died, and the cold pages with it; the program is stopped");
    }
    drop(rest);
    kept.into_iter().map(|(_, fd)| Faults(fd)).collect()
}

fn guard(all: Vec<Faults>) {
    let mut spaces: Vec<_> = all.into_iter().map(|faults| (faults, Vec::new())).collect();
    for (faults, _) in &spaces {
        // Whoever waits for a page that the pager had heard of asks again.
        faults.wake_all();
    }
    while !spaces.is_empty() {
        let mut changes = Vec::new();
        let mut fds: Vec<_> = spaces.iter().map(|(it, _)| PollFd::new(it, PollFlags::IN)).collect();
        let _ = poll(&mut fds, Some(&Timespec { tv_sec: 0, tv_nsec: 100_000_000 }));
        spaces.retain_mut(|(faults, needed)| {
            faults.read(needed, &mut changes);
            needed.retain(|page| match faults.poison(*page) {
                Err(Errno::AGAIN) => true,
                _ => {
                    faults.wake(*page);
                    false
                }
            });
            faults.state() != Probe::Ended
        });
        for change in changes {
            if let Change::Forked(child) = change {
                spaces.push((child, Vec::new()));
            }
        }
    }
}

//! One process: what it is doing, and stopping it in a way that ends with this process.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;
use std::{fs, io};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// From Linux's `asm-generic/fcntl.h`.
const F_SETSIG: libc::c_int = 10;

/// Reads a processor-time clock. It is async-signal-safe.
pub(crate) fn read_clock(clock: libc::clockid_t) -> Option<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    let read = unsafe { libc::clock_gettime(clock, &mut time) } == 0;
    read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// A pipe of which this process holds both ends. Each end asks for SIGCONT to be sent to the stopped
/// process when the other closes, so the kernel itself continues it however this process ends.
struct Lifeline(#[expect(dead_code, reason = "closing them is their use")] [OwnedFd; 2]);

impl Lifeline {
    fn new(pid: Pid) -> io::Result<Self> {
        let ends: [OwnedFd; 2] = pipe_with(PipeFlags::CLOEXEC)?.into();
        let settings = [
            (libc::F_SETOWN, pid.as_raw_nonzero().get()),
            (F_SETSIG, libc::SIGCONT),
            (libc::F_SETFL, libc::O_ASYNC),
        ];
        for (command, value) in settings {
            for end in &ends {
                // SAFETY: each of these commands takes an integer.
                if unsafe { libc::fcntl(end.as_raw_fd(), command, value) } < 0 {
                    return Err(io::Error::last_os_error());
                }
            }
        }
        Ok(Self(ends))
    }
}

/// A descendant of this process. Dropping it continues it.
pub(super) struct Member {
    pid: Pid,
    handle: OwnedFd,
    lifeline: Option<Lifeline>,
}

impl Member {
    /// Takes hold of a process, if it is still the child of one that `is_ours`.
    pub(super) fn adopt(pid: Pid, is_ours: impl Fn(Pid) -> bool) -> Option<Self> {
        let this = Self { pid, handle: pidfd_open(pid, PidfdFlags::empty()).ok()?, lifeline: None };
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let parent = Pid::from_raw(fields(&stat).nth(1)?.parse().ok()?)?;
        // If it has not ended by now, the handle and the file were of one process.
        (is_ours(parent) && !this.has_ended()).then_some(this)
    }

    pub(super) fn has_ended(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let handle = &mut [PollFd::new(&self.handle, PollFlags::IN)];
        poll(handle, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// The processor time of all its threads.
    pub(super) fn time(&self) -> Duration {
        // How Linux numbers a process's scheduling clock. `clock_getcpuclockid` gives the same.
        read_clock(!self.pid.as_raw_nonzero().get() << 3 | 2).unwrap_or_default()
    }

    /// Whether any of its threads runs or waits for a core.
    pub(super) fn is_runnable(&self) -> bool {
        of_threads(self.pid, "stat").any(|stat| fields(&stat).next() == Some("R"))
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.lifeline.is_some()
    }

    /// Stops it, if it can be made sure that it will be continued.
    pub(super) fn stop(&mut self) {
        if self.lifeline.is_none() && !self.has_ended() {
            self.lifeline = Lifeline::new(self.pid).ok();
        }
        if self.lifeline.is_some() {
            let _ = pidfd_send_signal(&self.handle, Signal::STOP);
        }
    }

    pub(super) fn resume(&mut self) {
        if let Some(_lifeline) = self.lifeline.take() {
            let _ = pidfd_send_signal(&self.handle, Signal::CONT);
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.resume();
    }
}

/// The fields of a `stat` file from the state on. The name before them may hold any bytes.
fn fields(stat: &[u8]) -> impl Iterator<Item = &str> {
    let rest = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    str::from_utf8(rest).unwrap_or_default().split_whitespace()
}

fn of_threads(pid: Pid, file: &str) -> impl Iterator<Item = Vec<u8>> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(move |thread| fs::read(thread.path().join(file)).ok())
}

pub(super) fn children(pid: Pid) -> Vec<Pid> {
    let lists: Vec<u8> = of_threads(pid, "children").flatten().collect();
    let numbers = str::from_utf8(&lists).unwrap_or_default().split_whitespace();
    numbers.filter_map(|number| Pid::from_raw(number.parse().ok()?)).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_pose_as_a_state() {
        let fields: Vec<_> = super::fields(b"12 (a) R 1 \xff) S 7 0").collect();
        assert_eq!(fields, ["S", "7", "0"]);
    }
}

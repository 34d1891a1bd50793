//! The processes: their loops, sockets and signals.

pub(crate) mod admin;
mod control;
mod driver;
mod ethernet;
pub(crate) mod server;
mod sockets;
pub(crate) mod store;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use cordage_ring::process::random_word;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, Timespec};

fn log(line: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("cordage: {line}\n").as_bytes());
}

/// Turns SIGTERM and SIGINT into a descriptor. Threads that start later inherit that.
fn stop_signals() -> Result<SignalFd> {
    // A limit on the size of files is to give an error, and not a core dump.
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

pub(crate) fn wait(descriptors: &mut [PollFd<'_>], timeout: Duration) -> Result<()> {
    match rustix::event::poll(descriptors, Some(&Timespec::try_from(timeout)?)) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// When a loop goes to sleep. Being woken by the fabric takes two threads, so it first looks for a while,
/// and yields between looks. Beside a program that computes, a yield costs a whole time slice; then it
/// sleeps at once, and tries yielding less and less often.
struct Pace {
    last_work: Instant,
    armed: bool,
    crowded_until: Instant,
    back_off: Duration,
}

impl Pace {
    const AWAKE: Duration = Duration::from_micros(100);
    const SLOW_YIELD: Duration = Duration::from_millis(2);
    const BACK_OFF: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(2));

    fn new() -> Self {
        let now = Instant::now();
        Self { last_work: now, armed: false, crowded_until: now, back_off: Self::BACK_OFF.0 }
    }

    fn note_work(&mut self) {
        (self.last_work, self.armed) = (Instant::now(), false);
    }

    /// Whether the loop may sleep after this turn. It makes one more turn after `arm`.
    fn may_sleep(&mut self, worked: bool, arm: impl FnOnce() -> Result<()>) -> Result<bool> {
        if worked {
            self.note_work();
            return Ok(false);
        }
        let now = Instant::now();
        if now < self.last_work + Self::AWAKE && now >= self.crowded_until {
            std::thread::yield_now();
            let (least, most) = Self::BACK_OFF;
            if now.elapsed() >= Self::SLOW_YIELD {
                self.crowded_until = Instant::now() + self.back_off;
                self.back_off = (self.back_off * 4).min(most);
            } else {
                self.back_off = (self.back_off - self.back_off / 16).max(least);
            }
        } else if std::mem::take(&mut self.armed) {
            return Ok(true);
        } else {
            arm()?;
            self.armed = true;
        }
        Ok(false)
    }
}

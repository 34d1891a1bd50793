//! The descriptors that wake the progress thread, besides its doorbell.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use cordage_link::EndpointId;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

/// What a descriptor tells of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// A peer has ended.
    Lifeline(EndpointId),
    /// The daemon has hung up.
    Daemon,
    /// A gate has delivered.
    Gate,
}

const DAEMON: u64 = 1 << 32;
const ALARM: u64 = u64::MAX;

/// An epoll set, and a timer in it.
pub(super) struct Watched(OwnedFd, OwnedFd);

impl Watched {
    pub(super) fn new() -> io::Result<Self> {
        let alarm = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let set = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&set, &alarm, EventData::new_u64(ALARM), EventFlags::IN | EventFlags::ET)?;
        Ok(Self(set, alarm))
    }

    /// Wakes the thread at a time, in place of any given before. That is far cheaper than waking it now
    /// to tell it.
    pub(super) fn wake_at(&self, time: Duration) -> bool {
        let set = |it_value| {
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            timerfd_settime(&self.1, TimerfdTimerFlags::ABSTIME, &once).is_ok()
        };
        time.try_into().is_ok_and(set)
    }

    pub(super) fn add(&self, fd: impl AsFd, source: Source) -> io::Result<()> {
        // Errors and hang-ups are reported without being asked for.
        let (data, flags) = match source {
            Source::Lifeline(id) => (id.get().into(), EventFlags::ONESHOT),
            Source::Daemon => (DAEMON, EventFlags::ONESHOT | EventFlags::RDHUP),
            Source::Gate => (0, EventFlags::IN),
        };
        Ok(epoll::add(&self.0, fd, EventData::new_u64(data), flags)?)
    }

    /// Closing a descriptor is not enough if a forked child has a copy.
    pub(super) fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Passes on what has happened, without waiting.
    pub(super) fn take(&self, mut each: impl FnMut(Source)) {
        let mut events = [std::mem::MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for event in events {
            each(match event.data.u64() {
                ALARM => continue,
                DAEMON => Source::Daemon,
                data => EndpointId::new(data as u32).map_or(Source::Gate, Source::Lifeline),
            });
        }
    }
}

impl AsFd for Watched {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

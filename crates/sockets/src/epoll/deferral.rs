//! Changes to a set that the kernel is not told of at once.
//!
//! Many programs take a connection out of their set, or ask for its writability, once for each request.
//! While the kernel watches at least what the program wants, and a ring can vouch for writability, such
//! a change is only noted. It is *settled*, by telling the kernel, before anybody could see the
//! difference: before a sleep or a close, when the kernel has an event for the connection, and when the
//! set goes where this library cannot follow.

use std::ffi::c_int;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use rustix::io::{Errno, Result};

use super::interests::{Interests, Link, READABLE, WRITABLE, linked};
use crate::hidden;

/// What the kernel reports whether it is asked to or not.
const ALWAYS: u32 = (libc::EPOLLERR | libc::EPOLLHUP) as u32;
/// The kernel may go on watching these, since they are level-triggered and seldom true.
const HARMLESS: u32 = READABLE | ALWAYS | (libc::EPOLLRDHUP | libc::EPOLLPRI) as u32;

/// How the kernel's entry for a connection differs from the program's.
#[derive(Clone, Copy)]
pub struct Deferred {
    /// The events that the kernel watches.
    told: u32,
    deleted: bool,
    /// The connection's traffic when it was last added.
    added_at: Option<u64>,
}

pub fn tell(epoll: c_int, operation: c_int, fd: c_int, mut event: epoll_event) -> Result<usize> {
    let arguments = [epoll as usize, operation as usize, fd as usize, &raw mut event as usize];
    // SAFETY: the one pointer is to the event.
    unsafe { hidden::raw(libc::SYS_epoll_ctl, arguments) }
}

impl Link {
    /// Whether the socket is known to be writable. Each write to the ring vouches for one report.
    #[inline]
    pub(super) fn is_writable(&self) -> bool {
        let channel = &self.connection.channel;
        channel.has_room() && channel.outgoing().head() != self.vouched
    }

    fn traffic(&self) -> u64 {
        let channel = &self.connection.channel;
        channel.outgoing().head().wrapping_add(channel.incoming().tail())
    }
}

impl Interests {
    /// Takes the place of an `epoll_ctl` that would succeed. If it returns false, the kernel is ready
    /// for the real call.
    pub fn defer(
        &mut self,
        epoll: c_int,
        operation: c_int,
        fd: c_int,
        event: Option<epoll_event>,
    ) -> bool {
        if self.note(operation, fd, event).is_some() {
            self.owed_to = Some(epoll);
            return true;
        }
        self.settle(fd);
        // The kernel's events for the two could not be told apart.
        if let Some(&twin) = event.and_then(|event| self.by_data.get(&{ event.u64 })) {
            self.settle(twin);
        }
        false
    }

    fn note(&mut self, operation: c_int, fd: c_int, event: Option<epoll_event>) -> Option<()> {
        let is_alone = !self.shared && self.sleepers == 0;
        let interest = self.by_fd.get_mut(fd as usize).filter(|_| is_alone)?.as_mut()?;
        let link = interest.link.as_mut().filter(|link| link.hot)?;
        let mut deferred = link.deferred.or_else(|| {
            let fits =
                interest.events & !HARMLESS == 0 && self.uses.get(&interest.data) == Some(&1);
            fits.then_some(Deferred { told: interest.events, deleted: false, added_at: None })
        })?;
        interest.events = match (operation, deferred.deleted) {
            (EPOLL_CTL_DEL, false) => 0,
            (EPOLL_CTL_MOD, false) | (EPOLL_CTL_ADD, true) => {
                let known = deferred.told | ALWAYS | if link.is_writable() { WRITABLE } else { 0 };
                event.filter(|it| it.u64 == interest.data && it.events & !known == 0)?.events
            }
            _ => return None,
        };
        deferred.deleted = operation == EPOLL_CTL_DEL;
        if operation == EPOLL_CTL_ADD {
            deferred.added_at = Some(link.traffic());
        }
        link.deferred = Some(deferred);
        Some(())
    }

    /// Whether any change may be deferred at present.
    pub fn is_owing(&self) -> bool {
        self.owed_to.is_some()
    }

    /// Makes the kernel's entry for a descriptor the program's.
    pub fn settle(&mut self, fd: c_int) {
        let Some((events, data, link)) = linked(&mut self.by_fd, fd) else { return };
        let Some((deferred, epoll)) = link.deferred.take().zip(self.owed_to) else { return };
        let event = epoll_event { events, u64: data };
        if deferred.deleted {
            let _ = tell(epoll, EPOLL_CTL_DEL, fd, event);
            return self.remove(fd);
        }
        let is_unused = deferred.added_at == Some(link.traffic());
        if tell(epoll, EPOLL_CTL_MOD, fd, event) == Err(Errno::NOENT) && is_unused {
            // The socket was closed unseen, and it is the number's new file that was added.
            let _ = tell(epoll, EPOLL_CTL_ADD, fd, event);
        }
        if events & READABLE == 0 {
            self.insert(fd, event, None);
        }
    }

    fn settle_where(&mut self, is_due: impl Fn(u32, &Link) -> bool) {
        let mut index = self.hot.len();
        // Settling may take a descriptor off the list, and put the last in its place.
        while self.is_owing() && index > 0 {
            index -= 1;
            let fd = self.hot[index];
            if linked(&mut self.by_fd, fd).is_some_and(|(events, _, link)| is_due(events, link)) {
                self.settle(fd);
            }
        }
    }

    pub fn settle_all(&mut self) {
        self.settle_where(|_, _| true);
        self.owed_to = None;
    }

    /// Before the kernel is asked: leaves to it the writability that no ring vouches for.
    pub fn settle_doubts(&mut self) {
        match self.shared {
            true => self.settle_all(),
            false => {
                self.settle_where(|events, link| events & WRITABLE != 0 && !link.is_writable())
            }
        }
    }

    /// Defers nothing more, since others can use the kernel's set. A child of `vfork` has other
    /// descriptors than its parent, so it leaves the settling to that.
    pub fn share(&mut self) {
        self.shared = true;
        if self.is_owing() && !crate::process::is_borrowed() {
            self.settle_all();
        }
    }

    /// What an event of the kernel's would have been, had it been told. `None` if there would be none.
    pub(super) fn restate(&mut self, fd: c_int, event: epoll_event) -> Option<epoll_event> {
        let (wanted, _, link) = linked(&mut self.by_fd, fd)?;
        let Some(deferred) = link.deferred else { return Some(event) };
        let events = if deferred.deleted { 0 } else { link.connection.socket(fd, 0).poll(wanted) };
        self.settle(fd);
        (events != 0).then_some(epoll_event { events, ..event })
    }
}

//! What a program has put in one epoll set, and the rings' side of it.
//!
//! A connection is *hot* while it is busy: each wait looks at its ring. Otherwise it is *parked*: its
//! writer takes the reader to be asleep, so new bytes make the kernel report it, which warms it again.
//! While any thread sleeps on the set, all are parked. So a wait costs nothing for idle connections.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cordage_stream::{Mark, Reason};
use libc::epoll_event;

use super::deferral::{Deferred, tell};
use crate::connection::Connection;

pub const READABLE: u32 = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
pub const WRITABLE: u32 = (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32;
const EDGE: u32 = libc::EPOLLET as u32;
const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;

/// A connection cools once rings have been looked at this many times since its own had something.
const COOL_AFTER: u64 = 1 << 20;
/// A sleep is worth this many looks, so a connection stays hot through a few.
const SLEEP_COST: u64 = COOL_AFTER / 16;

/// The array that `epoll_wait` fills.
pub struct Events {
    start: *mut epoll_event,
    len: usize,
    room: usize,
}

impl Events {
    /// # Safety
    /// There is room for `room` events at `start`, of which `len` are there.
    pub unsafe fn new(start: *mut epoll_event, len: usize, room: usize) -> Self {
        Self { start, len, room }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    fn get(&self, index: usize) -> epoll_event {
        assert!(index < self.len);
        // SAFETY: it is one of those that are there.
        unsafe { self.start.add(index).read() }
    }

    fn put(&mut self, index: usize, event: epoll_event) {
        assert!(index <= self.len && index < self.room);
        // SAFETY: there is room for it.
        unsafe { self.start.add(index).write(event) };
        self.len = self.len.max(index + 1);
    }
}

pub struct Interest {
    pub(super) events: u32,
    pub(super) data: u64,
    pub(super) link: Option<Link>,
}

/// The channel of a descriptor whose readability is of interest.
pub struct Link {
    pub(super) connection: Arc<Connection>,
    pub(super) hot: bool,
    /// Only a hot link has one, and only while nobody sleeps on the set.
    pub(super) deferred: Option<Deferred>,
    /// How far the outgoing ring had got when it last vouched for writability.
    pub(super) vouched: u64,
    parked: bool,
    /// For one-shot interests: false once it has been reported, or if that is not known.
    armed: bool,
    /// It was reported from the ring, and the kernel has been disarmed since.
    shot: bool,
    /// How far the ring had got at the last report.
    reported: Option<Mark>,
    /// The connection's count of dry reads then.
    dry_reads: u32,
    /// The clock when it last had something, and the number of the merge that last reported it.
    active: u64,
    merged: u64,
    /// What was due just before the kernel was asked, and for which merge.
    noted: Option<(u64, Mark)>,
}

impl Link {
    fn set_parked(&mut self, parked: bool) {
        let cursors = self.connection.channel.incoming();
        match (std::mem::replace(&mut self.parked, parked), parked) {
            (false, true) => cursors.sleep(),
            (true, false) => cursors.wake(),
            _ => {}
        }
    }

    /// How far the ring has got, if that calls for an event.
    #[inline]
    fn due(&self, events: u32) -> Option<Mark> {
        let is_new = |mark: &Mark| self.reported.is_none_or(|it| it.stream != mark.stream);
        let mark =
            (self.armed && events & READABLE != 0).then(|| self.connection.channel.mark())?;
        mark.filter(|it| events & EDGE == 0 || is_new(it))
    }

    /// What was due before this merge. If the ring is empty now, that has been recalled to the socket,
    /// perhaps just after the kernel looked.
    fn was_due(&self, merge: u64) -> Option<Mark> {
        self.noted.filter(|noted| noted.0 == merge).map(|noted| noted.1)
    }

    fn report(&mut self, mark: Option<Mark>) {
        (self.reported, self.dry_reads) = (mark, self.connection.dry_reads.load(SeqCst));
    }

    /// Whether the kernel's edge is only a recall, of bytes that have been reported already. A program
    /// that has looked for them in vain since must be told again.
    fn is_echo(&mut self, fd: c_int) -> bool {
        let is_waiting = self.dry_reads != self.connection.dry_reads.load(SeqCst);
        let Some(reported) = self.reported.filter(|_| !is_waiting) else { return false };
        let mark = self.connection.channel.last_mark();
        // The recall of one report's bytes may come in several pieces.
        mark.stream == reported.stream
            && mark.by_tcp != reported.by_tcp
            && self.connection.socket(fd, 0).received() == Some(mark.by_tcp)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.set_parked(false);
    }
}

#[derive(Default)]
pub struct Interests {
    pub(super) by_fd: Vec<Option<Interest>>,
    /// The descriptors that have links, by the program's word for them.
    pub(super) by_data: BTreeMap<u64, c_int>,
    /// How many descriptors, with links or without, have each word.
    pub(super) uses: BTreeMap<u64, u32>,
    /// Every descriptor whose link is hot.
    pub(super) hot: Vec<c_int>,
    pub(super) sleepers: u32,
    /// The set's descriptor, while changes may be deferred.
    pub(super) owed_to: Option<c_int>,
    pub(super) shared: bool,
    exposed: bool,
    /// The last merge had no room for all of the rings' events.
    starved: bool,
    clock: u64,
    merges: u64,
}

pub fn linked(by_fd: &mut [Option<Interest>], fd: c_int) -> Option<(u32, u64, &mut Link)> {
    let interest = by_fd.get_mut(fd as usize)?.as_mut()?;
    Some((interest.events, interest.data, interest.link.as_mut()?))
}

impl Interests {
    pub fn insert(&mut self, fd: c_int, event: epoll_event, connection: Option<Arc<Connection>>) {
        self.remove(fd);
        if self.by_fd.len() <= fd as usize {
            self.by_fd.resize_with(fd as usize + 1, || None);
        }
        self.by_fd[fd as usize] =
            Some(Interest { events: event.events, data: event.u64, link: None });
        *self.uses.entry(event.u64).or_default() += 1;
        if let Some(connection) = connection {
            self.link(fd, connection, true);
        }
    }

    pub fn adopt(&mut self, fd: c_int, connection: &Arc<Connection>) {
        self.link(fd, connection.clone(), false);
    }

    fn link(&mut self, fd: c_int, connection: Arc<Connection>, fresh: bool) {
        let Some(Some(interest)) = self.by_fd.get_mut(fd as usize) else { return };
        if interest.events & READABLE == 0 || interest.link.is_some() {
            return;
        }
        // The kernel's events could not be told from those of another descriptor with the same word.
        if self.exposed || self.by_data.contains_key(&{ interest.data }) {
            return connection.retire(fd, Reason::NestedEpoll);
        }
        if interest.events & (EDGE | ONE_SHOT) != 0 {
            // The kernel may have reported it before it had a channel.
            connection.stirred.store(true, SeqCst);
        }
        self.by_data.insert(interest.data, fd);
        let armed = fresh || interest.events & ONE_SHOT == 0;
        let link = interest.link.insert(Link {
            connection,
            hot: armed,
            deferred: None,
            vouched: 0,
            parked: false,
            armed,
            shot: false,
            reported: None,
            dry_reads: 0,
            active: self.clock,
            merged: 0,
            noted: None,
        });
        self.hot.extend(armed.then_some(fd));
        if self.sleepers != 0 && link.connection.link.is_some() {
            // The sleeper is not listening to the fabric.
            link.connection.link.as_ref().inspect(|link| link.dismiss(true));
        }
        if !armed || self.sleepers != 0 {
            link.set_parked(true);
            link.connection.channel.summon();
        }
    }

    /// Before a descriptor is closed.
    pub fn forget(&mut self, fd: c_int) {
        // The kernel keeps the entry while the socket has other descriptors.
        self.settle(fd);
        self.remove(fd);
    }

    pub fn remove(&mut self, fd: c_int) {
        let interest = self.by_fd.get_mut(fd as usize).and_then(Option::take);
        let Some(Interest { data, link, .. }) = interest else { return };
        if let Some(others @ 1..) = self.uses.remove(&data).map(|uses| uses - 1) {
            self.uses.insert(data, others);
        }
        if let Some(link) = link {
            self.by_data.remove(&data);
            if let Some(index) = self.hot.iter().rposition(|hot| link.hot && *hot == fd) {
                self.hot.swap_remove(index);
            }
        }
    }

    pub fn expose(&mut self) {
        self.share();
        if !std::mem::replace(&mut self.exposed, true) {
            for &fd in self.by_data.values() {
                linked(&mut self.by_fd, fd)
                    .inspect(|it| it.2.connection.retire(fd, Reason::NestedEpoll));
            }
        }
    }

    /// Makes every link hot. Those that are parked are `counted` as asleep unless this is a new child.
    pub fn reset(&mut self, counted: bool) {
        self.sleepers *= u32::from(counted);
        for &fd in self.by_data.values() {
            let Some((.., link)) = linked(&mut self.by_fd, fd) else { continue };
            link.parked &= counted;
            link.set_parked(false);
            link.active = self.clock;
            self.hot.extend((!std::mem::replace(&mut link.hot, true)).then_some(fd));
        }
        let is_distant = |fd: &c_int| {
            let link = self.by_fd[*fd as usize].as_ref().and_then(|it| it.link.as_ref());
            !counted && link.is_some_and(|link| link.connection.channel.is_distant())
        };
        let parents: Vec<_> = self.hot.iter().copied().filter(is_distant).collect();
        parents.into_iter().for_each(|fd| self.remove(fd));
    }

    pub fn is_plain(&self) -> bool {
        self.by_data.is_empty()
    }

    fn hot_links(&self) -> impl Iterator<Item = (u32, &Link)> {
        let interests = self.hot.iter().filter_map(|fd| self.by_fd[*fd as usize].as_ref());
        interests.filter_map(|interest| Some((interest.events, interest.link.as_ref()?)))
    }

    pub fn is_hopeful(&self) -> bool {
        self.sleepers == 0
            && self.hot_links().any(|(_, link)| link.connection.channel.may_receive())
    }

    pub fn has_distant(&self) -> bool {
        self.hot_links().any(|(_, link)| link.connection.link.is_some())
    }

    pub fn is_ready(&self) -> bool {
        self.hot_links().any(|(events, link)| link.due(events).is_some())
    }

    /// As [`Interests::is_ready`], before the kernel is asked for the next merge.
    pub fn note_ready(&mut self) -> bool {
        let mut any = false;
        for &fd in &self.hot {
            let Some((events, _, link)) = linked(&mut self.by_fd, fd) else { continue };
            link.noted = link.due(events).map(|mark| (self.merges + 1, mark));
            any |= link.noted.is_some();
        }
        any
    }

    /// Whether the rings should go before the kernel, this once.
    pub fn starved(&mut self) -> bool {
        std::mem::take(&mut self.starved)
    }

    /// Before a thread sleeps. False if it must not.
    pub fn park(&mut self) -> bool {
        self.settle_all();
        self.sleepers += 1;
        self.clock += SLEEP_COST;
        let mut may_sleep = true;
        for &fd in &self.hot {
            let Some((events, _, link)) = linked(&mut self.by_fd, fd) else { continue };
            link.set_parked(true);
            if link.due(events).is_some() {
                may_sleep = false;
            } else if link.armed {
                // More bytes behind those that have been reported would wake nobody.
                link.connection.channel.summon();
            }
        }
        may_sleep
    }

    pub fn unpark(&mut self) {
        self.sleepers = self.sleepers.saturating_sub(1);
        for &fd in &self.hot {
            if let Some((.., link)) = linked(&mut self.by_fd, fd) {
                link.set_parked(self.sleepers != 0);
            }
        }
    }

    /// Corrects the kernel's events for what the rings hold, and adds those of the rings alone.
    pub fn merge(&mut self, epoll: c_int, events: &mut Events) {
        if self.is_plain() {
            return;
        }
        self.merges += 1;
        self.clock += self.hot.len() as u64 + 1;
        let mut kept = 0;
        for index in 0..events.len {
            if let Some(event) = self.correct(events.get(index)) {
                events.put(kept, event);
                kept += 1;
            }
        }
        events.len = kept;

        let mut index = 0;
        while let Some(&fd) = self.hot.get(index) {
            index += 1;
            let Some((wanted, data, link)) = linked(&mut self.by_fd, fd) else { continue };
            let writable = link.deferred.is_some() && wanted & WRITABLE != 0 && link.is_writable();
            let mark = link.due(wanted).or_else(|| link.was_due(self.merges));
            if link.merged != self.merges && (writable || mark.is_some()) {
                if events.len == events.room {
                    // Those that were left out come first next time.
                    self.starved = kept != 0;
                    return self.hot.rotate_left(index - 1);
                }
                let mut found = mark.map_or(0, |_| fire(epoll, fd, wanted, data, link));
                if writable {
                    link.vouched = link.connection.channel.outgoing().head();
                    found |= wanted & WRITABLE;
                }
                link.active = self.clock;
                link.report(mark);
                events.put(events.len, epoll_event { events: found, u64: data });
            } else if self.clock > link.active + COOL_AFTER && link.deferred.is_some() {
                // It cools now, unless that takes it off the list.
                self.settle(fd);
                index -= 1;
            } else if self.clock > link.active + COOL_AFTER {
                link.set_parked(true);
                link.active = self.clock;
                // A distant writer does not see who is parked.
                if link.connection.channel.is_readable() || link.connection.link.is_some() {
                    link.set_parked(self.sleepers != 0);
                } else {
                    link.hot = false;
                    index -= 1;
                    self.hot.swap_remove(index);
                }
            }
        }
    }

    /// `None` if the program must not see this event of the kernel's.
    fn correct(&mut self, event: epoll_event) -> Option<epoll_event> {
        let Some(&fd) = self.by_data.get(&{ event.u64 }) else { return Some(event) };
        let mut event = self.restate(fd, event)?;
        let Some((wanted, _, link)) = linked(&mut self.by_fd, fd) else { return Some(event) };
        if wanted & (EDGE | ONE_SHOT) != 0 {
            link.connection.stirred.store(true, SeqCst);
        }
        if link.shot || (wanted & EDGE != 0 && event.events & !READABLE == 0 && link.is_echo(fd)) {
            return None;
        }
        link.report(link.connection.channel.mark().or_else(|| link.was_due(self.merges)));
        if link.reported.is_some() {
            event.events |= wanted & READABLE;
        }
        (link.active, link.merged, link.armed) = (self.clock, self.merges, wanted & ONE_SHOT == 0);
        self.hot.extend((!std::mem::replace(&mut link.hot, true)).then_some(fd));
        link.set_parked(self.sleepers != 0);
        Some(event)
    }
}

/// Reports a ring's bytes as the kernel would have, and returns the events.
#[inline]
fn fire(epoll: c_int, fd: c_int, wanted: u32, data: u64, link: &mut Link) -> u32 {
    let mut events = wanted & READABLE;
    if wanted & (EDGE | ONE_SHOT) == 0 {
        return events;
    }
    if wanted & WRITABLE != 0 {
        // An edge shows all that is true of the descriptor, new or not.
        events |= link.connection.socket(fd, 0).poll(wanted & WRITABLE) & WRITABLE;
    }
    if wanted & ONE_SHOT != 0 {
        (link.armed, link.shot) = (false, true);
        // If the call fails, `shot` hides what follows.
        let _ = tell(epoll, libc::EPOLL_CTL_MOD, fd, epoll_event { events: ONE_SHOT, u64: data });
    }
    events
}

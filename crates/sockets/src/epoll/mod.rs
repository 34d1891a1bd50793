//! epoll. The kernel's set is as the program made it, but for a few [deferred](deferral) changes, and
//! events from rings are added to what it reports.

mod deferral;
mod interests;

use std::ffi::c_int;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cordage_ring::{Guard, Lock};
use libc::epoll_event;
use rustix::io::Result;

use self::interests::{Events, Interests};
use crate::border::{SavedErrno, checked, inside};
use crate::connection::Connection;
use crate::wait::{self, Sleep, Spinner, Waiter};
use crate::{distant, hidden, process, table};

/// One of the kernel's sets, which may have several descriptors.
pub struct Set(Lock<Interests>);

static SETS: Lock<Vec<Weak<Set>>> = Lock::new(Vec::new());

fn each_set(mut action: impl FnMut(&mut Interests)) {
    SETS.lock().iter().filter_map(Weak::upgrade).for_each(|set| action(&mut set.0.lock()));
}

impl Set {
    fn open(fd: c_int) -> Arc<Self> {
        let set = Arc::new(Self(Lock::default()));
        let mut sets = SETS.lock();
        sets.retain(|set| set.strong_count() != 0);
        sets.push(Arc::downgrade(&set));
        drop(sets);
        table::open_set(fd, set.clone());
        set
    }

    /// Notes that somebody relies on the kernel's view of the set, so its connections must use TCP.
    pub fn expose(&self) {
        self.0.lock().expose();
    }
}

/// After `epoll_create`.
pub fn create(fd: c_int) -> c_int {
    if table::open(fd) >= 0 && process::is_active() {
        inside(|| Set::open(fd));
    }
    fd
}

/// `epoll_ctl`, which `next` makes as the program asked.
///
/// # Safety
/// As for that call.
#[inline]
pub unsafe fn control(
    (epoll, operation, fd): (c_int, c_int, c_int),
    event: *const epoll_event,
    next: impl Fn() -> c_int,
) -> c_int {
    if !process::is_active() {
        return next();
    }
    // SAFETY: the caller's promise.
    let event = || unsafe { (operation != libc::EPOLL_CTL_DEL).then(|| event.as_ref().copied())? };
    // The set stays locked through the call, so that no wait sees it half changed.
    let in_step = || {
        let set = table::set(epoll)?;
        let mut interests = set.0.lock();
        (table::is_connection(fd) || interests.is_owing()).then_some(())?;
        if interests.defer(epoll, operation, fd, event()) {
            return Some(Ok(0));
        }
        (!table::is_set(fd))
            .then(|| checked(next() as isize).inspect(|_| record(&mut interests, fd, event())))
    };
    if let Some(result) = inside(in_step).flatten() {
        return SavedErrno::new().finish(result) as c_int;
    }
    let result = next();
    if result == 0 {
        after_control(epoll, fd, event());
    }
    result
}

/// There is no `event` for a deletion.
fn record(interests: &mut Interests, fd: c_int, event: Option<epoll_event>) {
    table::watch(fd);
    match event {
        Some(event) => interests.insert(fd, event, table::connection(fd)),
        None => interests.remove(fd),
    }
}

fn after_control(epoll: c_int, fd: c_int, event: Option<epoll_event>) {
    inside(|| {
        // Others may be waiting on a set that was inherited or received.
        let inherited = || Some(Set::open(epoll)).inspect(|set| set.expose());
        let Some(set) = table::set(epoll).or_else(inherited) else { return };
        table::set(fd).inspect(|inner| inner.expose());
        record(&mut set.0.lock(), fd, event);
    });
}

/// Before a descriptor that may be a set is used past this library.
pub fn share(fd: c_int) {
    if table::is_set(fd) && process::is_active() {
        inside(|| table::set(fd).map(|set| set.0.lock().share()));
    }
}

/// The same for every set.
pub fn share_all() {
    each_set(Interests::share);
}

/// Before a descriptor that may be a set, or be in one, is closed or replaced.
pub fn settle(fd: c_int) {
    if process::is_active() && !process::is_borrowed() {
        match table::set(fd) {
            Some(set) => set.0.lock().settle_all(),
            None => each_set(|interests| interests.settle(fd)),
        }
    }
}

/// After a descriptor that is in a set has joined a channel.
pub fn adopt(fd: c_int, connection: &Arc<Connection>) {
    each_set(|interests| interests.adopt(fd, connection));
}

/// Before a descriptor that is in a set is closed.
pub fn forget(fd: c_int) {
    each_set(|interests| interests.forget(fd));
}

/// Before the process ends, so that other holders of its sockets are not taken to be asleep.
pub fn release() {
    each_set(|interests| interests.reset(true));
}

/// It is the parent that is counted as asleep.
pub fn in_child() {
    each_set(|interests| interests.reset(false));
}

/// Keeps every set still for a fork, which shares it.
pub fn lock_all() -> impl Sized {
    let list = SETS.lock();
    let sets: Vec<_> = list.iter().filter_map(Weak::upgrade).collect();
    // SAFETY: a tuple drops its fields in order, so each guard goes before the set that it borrows.
    let lock = |set: &Arc<Set>| unsafe { &*Arc::as_ptr(set) }.0.lock();
    let mut guards: Vec<Guard<'static, _>> = sets.iter().map(lock).collect();
    guards.iter_mut().for_each(|interests| interests.share());
    (guards, sets, list)
}

struct Wait {
    fd: c_int,
    set: Arc<Set>,
    events: *mut epoll_event,
    room: usize,
    /// The timeout is finer than milliseconds.
    exact: bool,
    hopeful: bool,
    parked: bool,
}

impl Wait {
    fn with<T: Default>(&self, action: impl FnOnce(&mut Interests) -> T) -> T {
        inside(|| action(&mut self.set.0.lock())).unwrap_or_default()
    }

    /// Adds the rings' events to the kernel's `found`.
    fn merge(&mut self, found: usize) -> usize {
        // SAFETY: the array is the program's, and the kernel has filled that many.
        let mut events = unsafe { Events::new(self.events, found, self.room) };
        let (fd, parked) = (self.fd, std::mem::take(&mut self.parked));
        self.hopeful = self.with(|interests| {
            if parked {
                interests.unpark();
            }
            interests.merge(fd, &mut events);
            interests.is_hopeful()
        });
        events.len()
    }

    /// A look that does not sleep. Changes may be deferred, so the set stays locked from the kernel's
    /// answer until that has been corrected.
    fn look_awake(&mut self) -> Result<usize> {
        let (fd, start, room) = (self.fd, self.events, self.room);
        // SAFETY: the array is the program's, and the call neither sleeps nor takes a mask.
        let ask = || unsafe { hidden::raw(libc::SYS_epoll_pwait, [fd as _, start as _, room]) };
        let look = || {
            let mut interests = self.set.0.lock();
            interests.settle_doubts();
            let had_some = interests.note_ready();
            let mut found = if interests.starved() && had_some { 0 } else { ask()? };
            loop {
                // SAFETY: the array is the program's, and the kernel has filled that many.
                let mut events = unsafe { Events::new(start, found, room) };
                let hid_some = found != 0 && interests.is_owing();
                interests.merge(fd, &mut events);
                if events.len() != 0 || !hid_some {
                    return Ok((events.len(), interests.is_hopeful()));
                }
                // Events that the program no longer wants may have crowded out others.
                interests.settle_all();
                found = ask()?;
            }
        };
        let (found, hopeful) = inside(look).unwrap_or(Ok((0, false)))?;
        self.hopeful = hopeful;
        Ok(found)
    }

    fn ask(&self, sleep: Sleep) -> Result<usize> {
        let (fd, events, room) = (self.fd, self.events, self.room as c_int);
        if self.exact {
            // SAFETY: the array and the mask are the program's arguments.
            let call =
                |time| unsafe { hidden::epoll_pwait2::call(fd, events, room, time, sleep.mask) };
            return checked(sleep.with_time(call) as isize);
        }
        let in_milliseconds = |time: Duration| time.as_nanos().div_ceil(1_000_000);
        let time =
            sleep.time.map_or(-1, |time| in_milliseconds(time).min(c_int::MAX as _) as c_int);
        // SAFETY: the array and the mask are the program's arguments.
        checked(unsafe { hidden::epoll_pwait::call(fd, events, room, time, sleep.mask) } as isize)
    }
}

impl Spinner for Wait {
    fn is_hopeful(&self) -> bool {
        self.hopeful
    }

    fn glance(&mut self) -> Result<usize> {
        Ok(self.merge(0))
    }

    fn look(&mut self, sleep: Sleep) -> Result<usize> {
        if !self.parked {
            return self.look_awake();
        }
        let (had_some, starved) =
            self.with(|interests| (interests.is_ready(), interests.starved()));
        let found = if starved && had_some { 0 } else { self.ask(sleep)? };
        match self.merge(found) {
            // A recall may have taken the bytes to the socket just after the kernel looked.
            0 if had_some => self.look_awake(),
            found => Ok(found),
        }
    }
}

impl Waiter for Wait {
    fn distant(&mut self) -> Option<Vec<libc::pollfd>> {
        self.with(|interests| interests.has_distant()).then(|| vec![distant::readable(self.fd)])
    }

    fn is_ready(&mut self) -> bool {
        self.with(|interests| interests.is_ready())
    }

    fn park(&mut self) -> bool {
        self.parked = true;
        self.with(Interests::park)
    }

    fn unpark(&mut self) {
        if std::mem::take(&mut self.parked) {
            self.with(Interests::unpark);
        }
    }
}

/// Any form of `epoll_wait`.
///
/// # Safety
/// As for `epoll_pwait`.
#[inline]
pub unsafe fn wait(
    fd: c_int,
    events: *mut epoll_event,
    room: c_int,
    sleep: Sleep,
    exact: bool,
) -> Option<c_int> {
    let room = usize::try_from(room).ok().filter(|room| *room != 0 && !events.is_null())?;
    let set = inside(|| table::set(fd).filter(|_| process::is_active()))??;
    let mut waiter = Wait { fd, set, events, room, exact, hopeful: false, parked: false };
    let errno = SavedErrno::new();
    // SAFETY: no lock is held. A wait that never sleeps reaches no other cancellation point.
    unsafe { hidden::pthread_testcancel::call() };
    // A set without channels is not looked at first, but others must still know that it has a sleeper.
    let result = match waiter.with(|interests| interests.is_plain()) {
        true => wait::rest(&mut waiter, wait::deadline(sleep), sleep.mask),
        false => wait::wait(&mut waiter, sleep),
    };
    Some(errno.finish(result) as c_int)
}

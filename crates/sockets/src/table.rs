//! What is known of each descriptor.
//!
//! A descriptor is only counted at first, in one word. When it has been used enough, it is looked at
//! once, and from then on it is either a connection with a channel or of no interest.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32};

use cordage_ring::{Guard, Lock};
use cordage_stream::Reason;

use crate::border::inside;
use crate::connection::{self, Connection, Found};
use crate::epoll::{self, Set};
use crate::process;

/// Higher descriptors stay on TCP.
const DESCRIPTORS: usize = 1 << 20;
const SHARDS: usize = 64;

const COUNT: u32 = 0xffff;
/// Where a word keeps the [`Reason`] that was met before there was a channel to tell.
const REASON_SHIFT: u32 = 16;
const REASON: u32 = 0xff << REASON_SHIFT;
/// No other descriptor or process can have joined a channel for it.
const PRIVATE: u32 = 1 << 24;
/// Some epoll set has it.
const WATCHED: u32 = 1 << 25;
const IGNORED: u32 = 1 << 26;
const CONNECTION: u32 = 1 << 27;
const EPOLL: u32 = 1 << 28;
/// It was made by `socket` or `accept`.
const SOCKET: u32 = 1 << 29;

#[derive(Clone)]
enum Object {
    Connection(Arc<Connection>),
    Epoll(Arc<Set>),
}

type Shard = Vec<Option<Object>>;

#[repr(align(64))]
struct Padded(Lock<Shard>);

static WORDS: [AtomicU32; DESCRIPTORS] = [const { AtomicU32::new(0) }; DESCRIPTORS];
static OBJECTS: [Padded; SHARDS] = [const { Padded(Lock::new(Vec::new())) }; SHARDS];
static EXAMINING: Lock<()> = Lock::new(());
/// No word above this one has been written.
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

#[inline]
fn word(fd: c_int) -> u32 {
    WORDS.get(fd as usize).map_or(IGNORED, |word| word.load(Acquire))
}

fn change(fd: c_int, change: impl Fn(u32) -> u32) {
    if let Some(word) = WORDS.get(fd as usize) {
        if fd > HIGHEST.load(Relaxed) {
            HIGHEST.fetch_max(fd, Relaxed);
        }
        let _ = word.fetch_update(Release, Relaxed, |word| Some(change(word)));
    }
}

#[inline]
fn object(fd: c_int) -> Option<Object> {
    OBJECTS[fd as usize % SHARDS].0.lock().get(fd as usize / SHARDS)?.clone()
}

fn replace(fd: c_int, object: Option<Object>) -> Option<Object> {
    let (mut shard, index) = (OBJECTS[fd as usize % SHARDS].0.lock(), fd as usize / SHARDS);
    if shard.len() <= index {
        shard.resize(index + 1, None);
    }
    let flag = match object {
        Some(Object::Connection(_)) => CONNECTION,
        Some(Object::Epoll(_)) => EPOLL,
        None => 0,
    };
    change(fd, |word| word & !(CONNECTION | EPOLL) | flag);
    std::mem::replace(&mut shard[index], object)
}

#[inline]
pub fn is_connection(fd: c_int) -> bool {
    word(fd) & CONNECTION != 0
}

#[inline]
pub fn is_set(fd: c_int) -> bool {
    word(fd) & EPOLL != 0
}

/// Whether a wait on this descriptor concerns this library.
#[inline]
pub fn is_known(fd: c_int) -> bool {
    word(fd) & (CONNECTION | EPOLL) != 0
}

/// Call it [inside].
#[inline]
pub fn connection(fd: c_int) -> Option<Arc<Connection>> {
    match is_connection(fd).then(|| object(fd))?? {
        Object::Connection(connection) => Some(connection),
        Object::Epoll(_) => None,
    }
}

/// Call it [inside].
#[inline]
pub fn set(fd: c_int) -> Option<Arc<Set>> {
    match is_set(fd).then(|| object(fd))?? {
        Object::Epoll(set) => Some(set),
        Object::Connection(_) => None,
    }
}

/// Counts a read or a write, and says whether the descriptor is a connection with a channel.
#[inline]
pub fn count_use(fd: c_int, written: usize) -> bool {
    let word = word(fd);
    if word & (IGNORED | CONNECTION | EPOLL) != 0 {
        return word & CONNECTION != 0;
    }
    let count = (word & COUNT).saturating_add(1 + (written >> 12).min(0xfff) as u32).min(COUNT);
    change(fd, |word| word & !COUNT | count);
    let due = count > process::threshold();
    (due || word & PRIVATE == 0) && inside(|| examine(fd, due)).is_some() && is_connection(fd)
}

#[cold]
fn examine(fd: c_int, due: bool) {
    if !process::is_active() || process::is_borrowed() {
        return;
    }
    // Two threads that share a socket must share its connection too.
    let _turn = EXAMINING.lock();
    if is_connection(fd) {
        return;
    }
    match connection::find(fd, due, Reason::from_number((word(fd) & REASON) >> REASON_SHIFT)) {
        Found::Nothing => change(fd, |word| word | IGNORED),
        Found::NotYet => {}
        Found::Channel(connection) => {
            replace(fd, Some(Object::Connection(connection.clone())));
            if word(fd) & WATCHED != 0 {
                epoll::adopt(fd, &connection);
            }
        }
    }
}

/// Does something with a descriptor's channel, which another of its holders may have joined.
#[inline]
pub fn with_connection<T>(fd: c_int, action: impl FnOnce(&Arc<Connection>) -> T) -> Option<T> {
    let word = word(fd);
    if word & CONNECTION == 0 && word & (PRIVATE | IGNORED | EPOLL) != 0 {
        return None;
    }
    inside(|| {
        if word & CONNECTION == 0 {
            examine(fd, false);
        }
        connection(fd).filter(|_| process::is_active()).map(|connection| action(&connection))
    })?
}

/// Keeps a descriptor on TCP from now on.
pub fn retire(fd: c_int, reason: Reason) {
    if with_connection(fd, |connection| connection.retire(fd, reason)).is_none() {
        change(fd, |word| word & !REASON | reason.number() << REASON_SHIFT);
    }
}

/// Notes that an epoll set has the descriptor.
pub fn watch(fd: c_int) {
    if word(fd) & WATCHED == 0 {
        change(fd, |word| word | WATCHED);
    }
}

/// Notes that others can now use the descriptor's socket.
pub fn share(fd: c_int) {
    change(fd, |word| word & !PRIVATE);
}

/// Before a descriptor is closed or replaced.
#[inline]
pub fn close(fd: c_int) {
    if word(fd) & (CONNECTION | EPOLL | WATCHED) == 0 {
        return change(fd, |_| PRIVATE);
    }
    inside(|| {
        if !process::is_active() || process::is_borrowed() {
            return;
        }
        if word(fd) & WATCHED != 0 {
            epoll::forget(fd);
        }
        if is_set(fd) {
            epoll::settle(fd);
        }
        if let Some(Object::Connection(connection)) =
            is_known(fd).then(|| replace(fd, None)).flatten()
        {
            connection.close(fd);
        }
        change(fd, |_| PRIVATE);
    });
}

/// Before every descriptor in a range is closed.
pub fn close_range(first: u32, last: u32) {
    let highest = HIGHEST.load(Relaxed).min(last.try_into().unwrap_or(i32::MAX));
    if process::is_active() && !process::is_borrowed() {
        (first.try_into().unwrap_or(i32::MAX)..=highest).for_each(close);
    }
}

/// After a descriptor has been made. Its number may have been closed without a word.
pub fn open(fd: c_int) -> c_int {
    close(fd);
    fd
}

/// After what may be a TCP socket has been made.
pub fn open_socket(fd: c_int) -> c_int {
    change(open(fd), |word| word | SOCKET);
    if fd >= 0 {
        process::enrol();
    }
    fd
}

/// After an epoll descriptor has been made or first seen. Call it [inside].
pub fn open_set(fd: c_int, set: Arc<Set>) {
    if (fd as usize) < DESCRIPTORS {
        replace(fd, Some(Object::Epoll(set)));
    }
}

/// After `new` has been made a duplicate of `old`.
pub fn duplicate(old: c_int, new: c_int) -> c_int {
    if new < 0 || new == old || new as usize >= DESCRIPTORS {
        return new;
    }
    open(new);
    share(old);
    if !is_known(old) {
        change(new, |now| now & !PRIVATE | word(old) & REASON);
        return new;
    }
    inside(|| {
        if process::is_active() && !process::is_borrowed() {
            replace(new, object(old));
        }
    });
    if new <= libc::STDERR_FILENO {
        with_connection(old, |connection| connection.retire(new, Reason::Stdio));
    }
    new
}

/// Every connection, by each of its descriptors. Call it [inside].
pub fn connections() -> impl Iterator<Item = (c_int, Arc<Connection>)> {
    (0..=HIGHEST.load(Relaxed)).filter_map(|fd| Some((fd, connection(fd)?)))
}

/// Leaves distant connections to the parent, untouched.
pub fn in_child() {
    for (fd, _) in connections().filter(|(_, connection)| connection.channel.is_distant()) {
        std::mem::forget(replace(fd, None));
        change(fd, |word| word | IGNORED);
    }
}

/// The first of the locks that a fork takes. Every socket is shared after it.
pub fn before_fork() -> Guard<'static, ()> {
    let guard = EXAMINING.lock();
    (0..=HIGHEST.load(Relaxed)).filter(|fd| word(*fd) & (COUNT | SOCKET) != 0).for_each(share);
    guard
}

/// The last of them.
pub fn lock_all() -> impl Sized {
    std::array::from_fn::<_, SHARDS, _>(|index| OBJECTS[index].0.lock())
}

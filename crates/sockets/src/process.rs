//! The process as a whole: its settings, and fork, exec and exit.

use std::any::Any;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use cordage_fabric::Options;
use cordage_stream::{Home, Reason, now};
use rustix::io::FdFlags;

use crate::border::{self, inside};
use crate::connection::{self, Orphans};
use crate::{courier, distant, epoll, table};

/// A channel takes some tens of microseconds to set up, so a connection must first show that it is busy.
const DEFAULT_THRESHOLD: u32 = 32;

static ACTIVE: AtomicBool = AtomicBool::new(false);
static PID: AtomicI32 = AtomicI32::new(0);
static THRESHOLD: AtomicU32 = AtomicU32::new(DEFAULT_THRESHOLD);
static OBSTACLE: AtomicU32 = AtomicU32::new(0);
static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
static MAY_SHARE: AtomicBool = AtomicBool::new(true);
static DAEMON: OnceLock<Options> = OnceLock::new();
static HOME: OnceLock<Option<Home>> = OnceLock::new();

pub fn start() {
    let Some(directory) = std::env::var_os("CORDAGE_SOCKETS_DIR") else { return };
    DIRECTORY.get_or_init(|| directory.into());
    let threshold = std::env::var("CORDAGE_SOCKETS_AFTER").ok();
    if let Some(threshold) = threshold.and_then(|text| text.trim().parse().ok()) {
        THRESHOLD.store(threshold, Relaxed);
    }
    let path = std::env::var("CORDAGE_SOCKETS_PATH").unwrap_or_default();
    MAY_SHARE.store(path != "daemon", Relaxed);
    if let ("any" | "daemon", Ok(options)) = (&*path, Options::from_env()) {
        DAEMON.get_or_init(|| options);
    }
    PID.store(pid(), Relaxed);
    // SAFETY: the library is never unloaded.
    let watching =
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    ACTIVE.store(watching == 0, SeqCst);
}

fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

/// If not, every call goes straight on, and this library makes none of its own.
#[inline]
pub fn is_active() -> bool {
    ACTIVE.load(Relaxed)
}

/// Whether this is a child of `vfork`, which has descriptors of its own but its parent's memory.
pub fn is_borrowed() -> bool {
    PID.load(Relaxed) != pid()
}

/// The uses after which a descriptor is looked at.
#[inline]
pub fn threshold() -> u32 {
    THRESHOLD.load(Relaxed)
}

/// Why none of this process's connections may use a channel.
pub fn obstacle() -> Option<Reason> {
    Reason::from_number(OBSTACLE.load(SeqCst))
}

/// Whether policy lets the process share memory with others of its user.
pub fn may_share() -> bool {
    MAY_SHARE.load(Relaxed)
}

/// How to join the fabric, if it has a daemon.
pub fn daemon() -> Option<&'static Options> {
    DAEMON.get()
}

pub fn home() -> Option<&'static Home> {
    HOME.get_or_init(|| Home::open(DIRECTORY.get()?).ok()).as_ref()
}

/// Makes the process one that `cordage status` lists.
#[inline]
pub fn enrol() {
    if HOME.get().is_none() && is_active() {
        inside(|| {
            let _no_fork = table::before_fork();
            home()
        });
    }
}

fn when_active(work: impl FnOnce()) {
    if is_active() {
        inside(work);
    }
}

/// Keeps all of the process's connections on TCP from now on.
pub fn retire(reason: Reason) {
    when_active(|| {
        OBSTACLE.store(reason.number(), SeqCst);
        epoll::share_all();
        table::connections().for_each(|(fd, connection)| connection.retire(fd, reason));
    });
}

/// Before a seccomp filter, which may kill the process for any call that the program would not make.
pub fn before_seccomp() {
    // The clock makes system calls when it is first read.
    now();
    retire(Reason::Seccomp);
    when_active(|| ACTIVE.store(is_borrowed(), SeqCst));
}

/// Before another program is started, with the descriptors that an exec keeps. If it `replaces` this
/// one, the others are closed.
pub fn before_exec(replaces: bool) {
    when_active(|| {
        let ends = replaces && !is_borrowed();
        epoll::share_all();
        for (fd, connection) in table::connections() {
            let socket = connection.socket(fd, 0);
            match rustix::io::fcntl_getfd(socket.fd()).ok().filter(|_| socket.is_same()) {
                Some(flags) if !flags.contains(FdFlags::CLOEXEC) => {
                    connection.hand_over(fd, if replaces { Orphans::Copy } else { Orphans::Move });
                }
                Some(_) if ends => connection.close(fd),
                _ => {}
            }
        }
        if ends {
            epoll::release();
        }
    });
}

/// Before the process exits, which closes everything.
pub fn end() {
    when_active(|| {
        if !is_borrowed() {
            // Whatever other threads write from now on goes by TCP.
            ENDING.store(true, SeqCst);
            connection::close_all(table::connections());
            epoll::release();
        }
    });
}

static ENDING: AtomicBool = AtomicBool::new(false);

/// Whether the courier will be there for what is put in a ring now.
#[inline]
pub fn will_last() -> bool {
    !ENDING.load(Relaxed)
}

thread_local! {
    /// Every lock of this library's, from before a fork until after it.
    static LOCKS: Cell<Option<ManuallyDrop<Box<dyn Any>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    if is_active() && border::enter() {
        // The child cannot use the parent's endpoint, so it must find every byte in the kernel.
        for (fd, connection) in table::connections().filter(|(_, it)| it.link.is_some()) {
            connection.flush(fd);
            connection.fetch(fd, now());
        }
        let locks = (table::before_fork(), epoll::lock_all(), courier::lock(), table::lock_all());
        LOCKS.set(Some(ManuallyDrop::new(Box::new(locks))));
    }
}

/// False if the fork came from a signal handler that had interrupted this library.
fn unlock() -> bool {
    let locked = LOCKS.take().map(ManuallyDrop::into_inner).is_some();
    if locked {
        border::leave();
    }
    locked
}

extern "C" fn in_parent() {
    unlock();
}

extern "C" fn in_child() {
    if !unlock() {
        return ACTIVE.store(false, SeqCst);
    }
    PID.store(pid(), Relaxed);
    inside(|| {
        distant::in_child();
        table::in_child();
        courier::in_child();
        epoll::in_child();
    });
}

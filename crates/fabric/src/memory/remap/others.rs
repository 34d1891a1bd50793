//! Keeping every other writer off memory while it is copied.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::{mem, ptr};

use cordage_ring::process::threads;
use cordage_ring::{Guard, Lock};
use rustix::ioctl::{self, Opcode, Updater, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use rustix::thread::futex::{self, Flags, Timespec};

use super::Span;

/// How often a progress thread is given the core, and then a millisecond, in which to park. It may be
/// waiting for a lock of the caller's.
const PATIENCE: (u32, u32) = (100, 1000);

/// The progress threads, how many of them are parked, and whether they have to stay so.
static THREADS: AtomicU32 = AtomicU32::new(0);
static PARKED: AtomicU32 = AtomicU32::new(0);
static HALT: AtomicU32 = AtomicU32::new(0);
static CHANGES: Lock<()> = Lock::new(());

/// A progress thread's promise to touch nothing but its stack while it is parked.
pub(crate) struct Parking(());

pub(crate) struct Parked(());

impl Parking {
    pub(crate) fn new() -> Self {
        super::watch_forks();
        THREADS.fetch_add(1, SeqCst);
        Self(())
    }

    pub(crate) fn park(&self) -> Parked {
        PARKED.fetch_add(1, SeqCst);
        Parked(())
    }
}

impl Drop for Parking {
    fn drop(&mut self) {
        THREADS.fetch_sub(1, SeqCst);
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        PARKED.fetch_sub(1, SeqCst);
        while HALT.load(SeqCst) != 0 {
            PARKED.fetch_add(1, SeqCst);
            let _ = futex::wait(&HALT, Flags::PRIVATE, 1, None);
            PARKED.fetch_sub(1, SeqCst);
        }
    }
}

/// Whether the program has no thread but the caller.
pub(super) fn is_alone() -> bool {
    threads() == Some(THREADS.load(SeqCst) + 1)
}

/// The sole right to move pages, for a thread whose signal handlers cannot run meanwhile.
pub(super) struct Exclusive {
    guard: Option<Guard<'static, ()>>,
    mask: libc::sigset_t,
}

impl Exclusive {
    pub(super) fn take() -> Self {
        // SAFETY: both sets are initialised before they are read.
        let mask = unsafe {
            let (mut all, mut mask) = (mem::zeroed(), mem::zeroed());
            libc::sigfillset(&raw mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut mask);
            mask
        };
        Self { guard: Some(CHANGES.lock()), mask }
    }

    /// Keeps the progress threads parked for as long as this lasts. False if one does not park.
    pub(super) fn halt_progress(&self) -> bool {
        HALT.store(1, SeqCst);
        (0..PATIENCE.0 + PATIENCE.1).any(|round| {
            match round {
                0 => {}
                _ if round < PATIENCE.0 => std::thread::yield_now(),
                _ => _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: 1_000_000 }),
            }
            PARKED.load(SeqCst) >= THREADS.load(SeqCst)
        })
    }

    /// Whether no other thread runs for as long as this lasts.
    pub(super) fn halt_all(&self) -> bool {
        is_alone() && self.halt_progress() && threads() == Some(PARKED.load(SeqCst) + 1)
    }

    /// For a forked child, which has no progress thread.
    pub(super) fn forget_threads(&self) {
        THREADS.store(0, SeqCst);
        PARKED.store(0, SeqCst);
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        if HALT.swap(0, SeqCst) != 0 {
            let _ = futex::wake(&HALT, Flags::PRIVATE, i32::MAX as u32);
        }
        self.guard = None;
        // SAFETY: it is the mask that this thread had.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.mask, ptr::null_mut()) };
    }
}

/// Has any thread that touches a missing page of a range wait, until this is dropped.
pub(super) struct Barrier {
    faults: OwnedFd,
    range: [u64; 2],
}

impl Barrier {
    const GROUP: u8 = 0xaa;

    pub(super) fn around(span: &Span) -> Option<Self> {
        const HANDSHAKE: Opcode = opcode::read_write::<[u64; 3]>(Barrier::GROUP, 0x3f);
        const REGISTER: Opcode = opcode::read_write::<[u64; 4]>(Barrier::GROUP, 0);
        const MISSING: u64 = 1;
        /// All that an unprivileged process may have. A system call then fails where it would wait.
        const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
        let [start, len] = [span.start as u64, span.len() as u64];
        // SAFETY: the words are laid out as the two requests want, and whoever is held up is let go.
        unsafe {
            let make = |flags| userfaultfd(UserfaultfdFlags::CLOEXEC | flags);
            let faults = make(UserfaultfdFlags::empty()).or_else(|_| make(USER_MODE_ONLY)).ok()?;
            let version = &mut [u64::from(Self::GROUP), 0, 0];
            ioctl::ioctl(&faults, Updater::<HANDSHAKE, _>::new(version)).ok()?;
            ioctl::ioctl(&faults, Updater::<REGISTER, _>::new(&mut [start, len, MISSING, 0]))
                .ok()?;
            Some(Self { faults, range: [start, len] })
        }
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        const WAKE: Opcode = opcode::read::<[u64; 2]>(Barrier::GROUP, 2);
        // Closing would do, unless a child that is being spawned has the descriptor too.
        // SAFETY: the words are laid out as the request wants.
        let _ = unsafe { ioctl::ioctl(&self.faults, Updater::<WAKE, _>::new(&mut self.range)) };
    }
}

//! Stops a thread wherever it is, in a way that no lock can turn into a deadlock.
//!
//! A signal makes the thread wait in its handler. It may hold any lock then, the allocator's
//! included, so nothing that it waits for may depend on another thread. It therefore wakes by itself,
//! and borrows a little time when its core has stalled, and now and then in any case.
//!
//! The signal comes from another thread, or from the thread's own timer. At such a tick it stops in
//! the same way while another thread looks for a preemption, which is not safe to do in a handler.

use std::cell::Cell;
use std::io;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering, compiler_fence};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags, Timespec};

/// How long a stopped thread sleeps between two looks. It grows with their number, to bound the cost.
const NAP: Duration = Duration::from_millis(1);
/// After this many naps it borrows time whatever its core is doing.
const NAPS: u32 = 10;
const LOAN: Duration = Duration::from_micros(200);
/// Ticks that came any sooner would leave a task no time between them.
const SHORTEST_TICK: Duration = Duration::from_micros(50);
/// The shortest slice that Linux grants.
const PROMPT_SLICE: u64 = 100_000;

const GO: u32 = 0;
const HOLD: u32 = 1;
/// Stopped at a tick, and still the holder of its core.
const LOOK: u32 = 2;

static STOPPED: AtomicU32 = AtomicU32::new(0);

thread_local! {
    // Without destructors or lazy starts, which makes them safe in a handler.
    static CURRENT: Cell<*const Switch> = const { Cell::new(ptr::null()) };
    static TIMER: Cell<Option<libc::timer_t>> = const { Cell::new(None) };
    /// Whether the timer is running. It is left to run when a task ends, so that a run of short tasks
    /// sets it once a tick and not once a task.
    static ARMED: Cell<bool> = const { Cell::new(false) };
    /// When the task's turn began, or it last went on after a tick.
    static SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
    /// How many reasons there are not to stop now.
    static SHIELDS: Cell<u32> = const { Cell::new(0) };
}

fn signal() -> libc::c_int {
    libc::SIGRTMIN() + 7
}

/// Installs the handler, unless the program uses the signal.
pub(super) fn install() -> io::Result<()> {
    static FREE: OnceLock<bool> = OnceLock::new();
    // SAFETY: zeroes are a valid `sigaction`, and the handler makes only async-signal-safe calls.
    let free = FREE.get_or_init(|| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal(), ptr::null(), &mut action);
        let free = action.sa_sigaction == libc::SIG_DFL;
        (action.sa_sigaction, action.sa_flags) = (handle as *const () as usize, libc::SA_RESTART);
        free && libc::sigaction(signal(), &action, ptr::null_mut()) == 0
    });
    free.then_some(()).ok_or(io::Error::other("preemption needs SIGRTMIN+7, which is in use"))
}

extern "C" fn handle(_: libc::c_int) {
    // SAFETY: the location is this thread's own.
    unsafe {
        let errno = *libc::__errno_location();
        ARMED.set(false);
        stop_if_asked();
        *libc::__errno_location() = errno;
    }
}

fn stop_if_asked() {
    // SAFETY: `Switch::adopt` keeps the switch alive for as long as the pointer is set.
    let Some(switch) = (unsafe { CURRENT.get().as_ref() }) else { return };
    let mut borrowing = false;
    while SHIELDS.get() == 0 && switch.needs_attention(borrowing) {
        add_shields(1);
        if switch.is_held() {
            STOPPED.fetch_add(1, Ordering::Relaxed);
            borrowing = !switch.wait_for_turn();
            STOPPED.fetch_sub(1, Ordering::Relaxed);
            SINCE.set(Some(Instant::now()));
            if borrowing {
                set_timer(LOAN);
            }
        } else if let Some(tick) = switch.tick() {
            // Changing which timer of a core is the earliest is dear in a virtual machine. So a tick
            // that is a little early is taken, and the next is set before the sleep, whose own timer
            // and those of short tasks meanwhile then come and go behind it.
            let ran = SINCE.get().map_or(tick, |since| since.elapsed());
            if ran < tick / 2 {
                set_timer(tick - ran);
            } else {
                set_timer(tick);
                switch.ask_for_look();
            }
        }
        add_shields(-1);
    }
}

fn add_shields(count: i32) {
    compiler_fence(Ordering::SeqCst);
    SHIELDS.set(SHIELDS.get().wrapping_add_signed(count));
    compiler_fence(Ordering::SeqCst);
}

/// Zero stops it.
fn set_timer(time: Duration) {
    ARMED.set(!time.is_zero());
    compiler_fence(Ordering::SeqCst);
    let Some(timer) = TIMER.get() else { return };
    // SAFETY: zeroes are a valid `itimerspec`, and the timer exists while `TIMER` is set.
    unsafe {
        let mut once: libc::itimerspec = std::mem::zeroed();
        (once.it_value.tv_sec, once.it_value.tv_nsec) =
            (time.as_secs() as _, time.subsec_nanos().into());
        libc::timer_settime(timer, 0, &once, ptr::null_mut());
    }
}

/// Stops the calling thread's timer, which would only disturb its sleep.
pub(super) fn stop_timer() {
    if ARMED.get() {
        set_timer(Duration::ZERO);
    }
}

/// What the threads of one core share without a lock.
#[derive(Default)]
pub(super) struct Desk {
    /// The thread that has the core.
    holder: AtomicI32,
    /// Whether that thread waits for a look.
    asked: AtomicU32,
}

impl Desk {
    pub(super) fn ask(&self) {
        self.asked.store(1, Ordering::Release);
        let _ = futex::wake(&self.asked, Flags::PRIVATE, 1);
    }

    pub(super) fn wait_to_be_asked(&self) {
        while self.asked.swap(0, Ordering::Acquire) == 0 {
            let _ = futex::wait(&self.asked, Flags::PRIVATE, 0, None);
        }
    }
}

/// Changes the count of shields until it is dropped.
struct Shields(i32);

impl Shields {
    fn add(count: i32) -> Self {
        add_shields(count);
        stop_if_asked();
        Self(count)
    }
}

impl Drop for Shields {
    fn drop(&mut self) {
        add_shields(-self.0);
        stop_if_asked();
    }
}

/// Runs `section` without being preempted; a preemption that comes meanwhile takes effect after it.
/// Locks do not need this, but a short section that others contend for is quicker with it.
pub fn without_preemption<T>(section: impl FnOnce() -> T) -> T {
    let _shield = Shields::add(1);
    section()
}

/// Runs a task's own code, on a thread that is otherwise never stopped.
pub(super) fn with_preemption<T>(task: impl FnOnce() -> T) -> T {
    SINCE.set(Some(Instant::now()));
    let _exposed = Shields::add(-1);
    task()
}

/// Lets one thread run, or holds it.
pub(super) struct Switch {
    word: AtomicU32,
    thread: AtomicI32,
    desks: Arc<[Desk]>,
    /// The core that it has, or had last.
    core: AtomicU32,
    /// The nanoseconds between two ticks, or zero; and whether it has a timer for them.
    tick: AtomicU64,
    timed: AtomicBool,
}

impl Switch {
    /// One that holds.
    pub(super) fn new(desks: Arc<[Desk]>) -> Self {
        let (thread, core, tick, timed) = Default::default();
        Self { word: HOLD.into(), thread, desks, core, tick, timed }
    }

    /// Makes it the calling thread's, for the length of `life`.
    pub(super) fn adopt(&self, life: impl FnOnce()) {
        let _shield = Shields::add(1);
        let thread = rustix::thread::gettid().as_raw_nonzero().get();
        self.thread.store(thread, Ordering::Relaxed);
        CURRENT.set(self);
        // SAFETY: zeroes are valid for these structures, and each pointer is to a live one.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigaddset(&mut set, signal());
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
            let (mut event, mut timer): (libc::sigevent, _) = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, signal());
            event.sigev_notify_thread_id = thread;
            // Without a timer, there are no ticks, and a loan lasts until the next preemption.
            let made = libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) == 0;
            TIMER.set(made.then_some(timer));
            self.timed.store(made, Ordering::Relaxed);
        }
        struct Adopted;
        impl Drop for Adopted {
            fn drop(&mut self) {
                CURRENT.set(ptr::null());
                // SAFETY: the timer was made above, and is forgotten here.
                TIMER.take().into_iter().for_each(|timer| _ = unsafe { libc::timer_delete(timer) });
            }
        }
        let _adopted = Adopted;
        life();
    }

    /// The thread's ID, or zero if it has not started.
    pub(super) fn thread(&self) -> i32 {
        self.thread.load(Ordering::Relaxed)
    }

    pub(super) fn core(&self) -> usize {
        self.core.load(Ordering::Relaxed) as usize
    }

    fn is_held(&self) -> bool {
        self.word.load(Ordering::Acquire) != GO
    }

    fn tick(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.tick.load(Ordering::Relaxed))).filter(|tick| !tick.is_zero())
    }

    /// Sets the ticks of the thread's next turn, and returns whether it will have any.
    pub(super) fn set_tick(&self, tick: Option<Duration>) -> bool {
        let tick = tick.filter(|_| self.timed.load(Ordering::Relaxed));
        let nanos =
            |tick: Duration| tick.clamp(SHORTEST_TICK, Duration::from_secs(1)).as_nanos() as u64;
        self.tick.store(tick.map_or(0, nanos), Ordering::Relaxed);
        tick.is_some()
    }

    /// Whether the calling thread, whose switch this is, has to stop or to set its timer.
    fn needs_attention(&self, borrowing: bool) -> bool {
        match self.is_held() {
            true => !(borrowing && ARMED.get()),
            false => !ARMED.get() && self.tick().is_some(),
        }
    }

    fn ask_for_look(&self) {
        if self.word.compare_exchange(GO, LOOK, Ordering::AcqRel, Ordering::Relaxed).is_ok() {
            self.desks[self.core()].ask();
        }
    }

    /// Lets a thread that stopped at a tick go on, once it is [woken](Switch::wake).
    pub(super) fn end_look(&self) -> bool {
        self.word.compare_exchange(LOOK, GO, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Has the calling thread stop when it next lowers its shields, or [waits](Switch::wait).
    pub(super) fn hold(&self) {
        self.word.store(HOLD, Ordering::Release);
    }

    /// Has another thread stop now.
    pub(super) fn interrupt(&self) {
        if self.word.swap(HOLD, Ordering::AcqRel) == GO {
            // SAFETY: it signals a thread of this process, which has the handler.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), self.thread(), signal()) };
        }
    }

    /// Gives the thread a core. It runs once it is [woken](Switch::wake).
    pub(super) fn release(&self, core: usize) {
        self.core.store(core as u32, Ordering::Relaxed);
        self.desks[core].holder.store(self.thread(), Ordering::Relaxed);
        self.word.store(GO, Ordering::Release);
    }

    pub(super) fn wake(&self) {
        let _ = futex::wake(&self.word, Flags::PRIVATE, 1);
    }

    /// Waits to be released, for a thread that has no task and so holds no lock.
    pub(super) fn wait(&self) {
        stop_timer();
        while self.is_held() {
            let _ = futex::wait(&self.word, Flags::PRIVATE, HOLD, None);
        }
        self.desks[self.core()].holder.store(self.thread(), Ordering::Relaxed);
    }

    /// Waits to be released, and returns false if it should borrow time instead.
    fn wait_for_turn(&self) -> bool {
        let mut seen = None;
        for _ in 0..NAPS {
            let nap = NAP * STOPPED.load(Ordering::Relaxed).div_ceil(2);
            let timeout = Timespec::try_from(nap).ok();
            let word = self.word.load(Ordering::Acquire);
            if word != GO {
                let _ = futex::wait(&self.word, Flags::PRIVATE, word, timeout.as_ref());
            }
            if !self.is_held() {
                return true;
            }
            let holder = self.desks[self.core()].holder.load(Ordering::Relaxed);
            let used = thread_time(holder);
            if seen.is_some_and(|(last, before)| last == holder && used < before + NAP / 10) {
                break;
            }
            seen = Some((holder, used));
        }
        false
    }
}

/// The processor time of a thread of this process.
fn thread_time(thread: i32) -> Duration {
    // How Linux numbers a thread's scheduling clock. `pthread_getcpuclockid` gives the same.
    crate::processes::read_clock(!thread << 3 | 6).unwrap_or_default()
}

/// Asks Linux for a short slice for this thread and those that it starts, which from 6.12 on lets
/// them displace a running thread as soon as they wake; or for the ordinary one. It needs no privilege.
pub(super) fn set_prompt(prompt: bool) {
    // SAFETY: zeroes are a valid `sched_attr`, whose size the kernel is told.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes) as u32;
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = if prompt { PROMPT_SLICE } else { 0 };
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

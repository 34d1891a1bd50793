//! Waiting for rings and the kernel together: a short spin while that pays, and then the kernel's sleep.

use std::cell::Cell;
use std::ptr;
use std::time::Duration;

use cordage_stream::{Patience, Turn, now};
use libc::{sigset_t, timespec};
use rustix::io::Result;

use crate::border::HeldSignals;
use crate::distant;

thread_local! {
    static PATIENCE: Cell<Patience> = const { Cell::new(Patience::NEW) };
}

/// How long the kernel may sleep, and with which signal mask.
#[derive(Clone, Copy)]
pub struct Sleep {
    pub time: Option<Duration>,
    pub mask: *const sigset_t,
}

impl Sleep {
    pub const NONE: Self = Self { time: Some(Duration::ZERO), mask: ptr::null() };

    /// Calls `call` with the time as `ppoll` takes it.
    pub fn with_time<T>(self, call: impl FnOnce(*const timespec) -> T) -> T {
        call(self.time.map(to_timespec).as_ref().map_or(ptr::null(), ptr::from_ref))
    }
}

fn to_timespec(time: Duration) -> timespec {
    let tv_sec = time.as_secs().try_into().unwrap_or(i64::MAX);
    timespec { tv_sec, tv_nsec: time.subsec_nanos().into() }
}

/// What one of the program's calls is waiting for. Each method that returns a count gives the call's
/// result, or zero to go on.
pub trait Spinner {
    /// Whether any ring could have something soon.
    fn is_hopeful(&self) -> bool;

    /// Looks at the rings alone, just after the kernel has had nothing.
    fn glance(&mut self) -> Result<usize>;

    /// Looks at the rings and asks the kernel, which may sleep.
    fn look(&mut self, sleep: Sleep) -> Result<usize>;
}

/// The same, for a call that sleeps on several descriptors.
pub trait Waiter: Spinner {
    /// Has new bytes wake the kernel's sleep. False if there is something in a ring already.
    fn park(&mut self) -> bool;

    fn unpark(&mut self);

    /// If any of the rings is written over the fabric, which wakes no socket: the descriptors to sleep on.
    fn distant(&mut self) -> Option<Vec<libc::pollfd>>;

    /// Whether a ring has something.
    fn is_ready(&mut self) -> bool;
}

/// Unparks when the thread is cancelled too.
struct Parked<'a, W: Waiter>(&'a mut W);

impl<W: Waiter> Drop for Parked<'_, W> {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

/// Spins until the waiter has a result, if that seems worth trying. From the first pause on, signals
/// are held, so that none slips in between the spin and the sleep without interrupting the call.
#[inline]
pub fn spin(
    waiter: &mut impl Spinner,
    limit: Option<Duration>,
    signals: &mut Option<HeldSignals>,
) -> Result<usize> {
    if !waiter.is_hopeful() {
        return Ok(0);
    }
    let mut patience = PATIENCE.get();
    let Some(mut spin) = patience.spin(limit) else {
        PATIENCE.set(patience);
        return Ok(0);
    };
    let result = loop {
        distant::attend(1);
        let found = match spin.turn() {
            Turn::Look => waiter.glance(),
            Turn::Pause => {
                signals.get_or_insert_with(HeldSignals::new);
                spin.give_way();
                waiter.look(Sleep::NONE)
            }
            Turn::Over => break Ok(0),
        };
        if found != Ok(0) {
            break found;
        }
    };
    PATIENCE.set(spin.finish(result != Ok(0)));
    result
}

/// Watches for something that is expected at once.
#[inline]
pub fn expect(has_come: impl Fn() -> bool) -> bool {
    PATIENCE.get().expect(has_come)
}

/// Sleeps once, unless a ring has something.
fn sleep(waiter: &mut impl Waiter, sleep: Sleep) -> Result<usize> {
    let may_sleep = waiter.park();
    let parked = Parked(waiter);
    if let Some(fds) = parked.0.distant() {
        distant::sleep(fds, sleep, || parked.0.is_ready())?;
        return parked.0.look(Sleep::NONE);
    }
    parked.0.look(if may_sleep { sleep } else { Sleep::NONE })
}

/// The whole of a `poll`, `select` or `epoll_wait`.
#[inline]
pub fn wait(waiter: &mut impl Waiter, asked: Sleep) -> Result<usize> {
    // Polling the fabric can take a while, and a signal must not get lost in that.
    let lasts = distant::is_running() && asked.time != Some(Duration::ZERO);
    let mut signals = lasts.then(HeldSignals::new);
    distant::attend(32);
    let found = waiter.look(Sleep::NONE)?;
    if found != 0 {
        return Ok(found);
    }
    if asked.time == Some(Duration::ZERO) {
        return if asked.mask.is_null() { Ok(0) } else { sleep(waiter, asked) };
    }
    let deadline = deadline(asked);
    let found = spin(waiter, asked.time, &mut signals)?;
    let held = signals.as_ref().filter(|_| asked.mask.is_null());
    if found != 0 {
        Ok(found)
    } else {
        rest(waiter, deadline, held.map_or(asked.mask, |it| it.mask()))
    }
}

pub fn deadline(sleep: Sleep) -> Option<Duration> {
    sleep.time.and_then(|time| now().checked_add(time))
}

/// Sleeps until the waiter has a result, or until the deadline.
pub fn rest(
    waiter: &mut impl Waiter,
    deadline: Option<Duration>,
    mask: *const sigset_t,
) -> Result<usize> {
    let left = || deadline.map(|deadline| deadline.saturating_sub(now()));
    loop {
        let found = sleep(waiter, Sleep { time: left(), mask })?;
        if found != 0 || left() == Some(Duration::ZERO) {
            return Ok(found);
        }
    }
}

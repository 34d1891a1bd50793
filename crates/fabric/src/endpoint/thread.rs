//! The progress thread, which covers for an application that is not calling.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use cordage_ring::{Attention, Renewal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use rustix::thread::{CpuSet, sched_setaffinity};

use super::watched::Source;
use super::{Endpoint, Pace};
use crate::error::{Error, Result};
use crate::memory::fault;
use crate::memory::remap::Parking;
use cordage_link::clock;

/// How long after its last poll an application is still left to make progress by itself.
pub(super) const LEASE: Duration = Duration::from_millis(1);
/// How long the thread waits awake for more one-sided or bulk work: about two wake-ups.
const SPIN: Duration = Duration::from_micros(50);
/// After this many spins in a row that were in vain, it tries one time in two to that power.
const MAX_MISSES: u32 = 8;
/// On a core of its own: how long it works between two looks at its timers and descriptors, and how long
/// it stands back for an application that has polled, at first and if that keeps polling.
const SHIFT: Duration = Duration::from_micros(100);
const DEFERENCE: (Duration, Duration) = (Duration::from_nanos(250), Duration::from_micros(32));
const STACK: usize = 512 << 10;

pub(super) fn spawn(endpoint: Arc<Endpoint>) -> Result<JoinHandle<()>> {
    let (report, started) = mpsc::sync_channel(1);
    let run = move || {
        let live = |has_both: bool| {
            if !has_both {
                // Without its pulse, nobody could tell when the mailbox's owner has died.
                endpoint.mail.iter().for_each(|mail| mail.mailbox.close());
            }
            let parking = endpoint.remaps.then(Parking::new);
            let mut progress = Progress { parking, ..Progress::default() };
            let _ = report.send(Ok(()));
            // A bug in one turn must not end the endpoint behind the application's back.
            while !endpoint.stopping.load(Ordering::SeqCst) {
                let _ = catch_unwind(AssertUnwindSafe(|| progress.turn(&endpoint)));
            }
        };
        if let Some(Err(error)) = endpoint.own_cpu.map(pin) {
            return drop(report.send(Err(error)));
        }
        let second = endpoint.mail.as_ref().map(|mail| mail.mailbox.pulse());
        if let Err(error) = endpoint.inbox.head.pulse.hold_with(second, live) {
            let _ = report.send(Err(error.into()));
        }
    };
    let builder = Builder::new().name("cordage".into()).stack_size(STACK);
    let thread = fault::with_signals_blocked(|| builder.spawn(run))?;
    started.recv().map_err(std::io::Error::other)??;
    Ok(thread)
}

/// Confines the calling thread to one processor.
pub(crate) fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| {
        Error::invalid("the progress thread's CPU does not exist, or is outside this cpuset")
    })
}

#[derive(Default)]
struct Progress {
    leased_until: Duration,
    /// When the links' ages were last taken.
    aged: Duration,
    /// A doorbell was rung during the last sleep.
    rung: bool,
    /// The spins in a row that found nothing, and the chances to spin that are still to be let go.
    misses: u32,
    abstain: u32,
    /// How long it last stood back, on a core of its own.
    deference: Duration,
    parking: Option<Parking>,
}

impl Progress {
    fn turn(&mut self, endpoint: &Endpoint) {
        endpoint.set_attention(Attention::attend);
        let mut now = clock::now();
        self.review_lease(endpoint, now);
        endpoint.take_news();
        endpoint.heed_board();
        if endpoint.mourning.swap(false, Ordering::SeqCst) {
            endpoint.bury_the_dead();
            now = clock::now();
        }
        endpoint.upkeep(now, &mut self.aged);
        let leased = now < self.leased_until;
        let timer_due = endpoint.next_timer().is_some_and(|time| time <= now);
        let mut busy = false;
        if !leased || self.rung || timer_due {
            let found = endpoint.receive(Pace::Thorough);
            endpoint.run_timers(now);
            let bulk = endpoint.send_all() || found.unattended;
            busy = !leased && bulk && endpoint.own_cpu.is_none() && self.spin(endpoint);
        }
        if endpoint.own_cpu.is_some() {
            self.work_shift(endpoint, now + SHIFT);
            busy = true;
        }
        if !leased && !busy {
            endpoint.set_attention(Attention::nap);
            endpoint.receive(Pace::Thorough);
            endpoint.send_all();
        }
        let upkeep = endpoint.next_upkeep();
        let limit = if busy { Some(now) } else { leased.then_some(self.leased_until) };
        self.sleep(endpoint, endpoint.plan_sleep(limit.into_iter().chain(upkeep).min()));
    }

    fn review_lease(&mut self, endpoint: &Endpoint, now: Duration) {
        match endpoint.lease.review() {
            Renewal::Polled => {
                self.deference = (2 * self.deference).clamp(DEFERENCE.0, DEFERENCE.1);
                self.leased_until = now + endpoint.own_cpu.map_or(LEASE, |_| self.deference);
            }
            Renewal::Ended => (self.leased_until, self.deference) = (now, Duration::ZERO),
            Renewal::None => self.deference = Duration::ZERO,
        }
    }

    /// Polls until `end`, whenever the application does not.
    fn work_shift(&mut self, endpoint: &Endpoint, end: Duration) {
        loop {
            let now = clock::now();
            if now >= end {
                // Several devices, or several processes, may have been given the same core.
                return std::thread::yield_now();
            }
            if now < self.leased_until {
                std::hint::spin_loop();
            } else if endpoint.lease.is_renewed() {
                self.review_lease(endpoint, now);
            } else {
                self.deference = Duration::ZERO;
                endpoint.poll();
            }
        }
    }

    /// Stays awake while work keeps coming, for at most a lease. True if it is still coming then.
    ///
    /// Beside an application that needs the core to produce the next request, spinning only delays it.
    /// Such spins come up empty, and each makes the next rarer.
    fn spin(&mut self, endpoint: &Endpoint) -> bool {
        if self.abstain > 0 {
            self.abstain -= 1;
            return false;
        }
        let start = clock::now();
        let mut last_work = start;
        loop {
            let received = endpoint.receive(Pace::Poll).unattended;
            let worked = endpoint.send_all() || received;
            let now = clock::now();
            if worked {
                (last_work, self.misses) = (now, 0);
            }
            if now >= last_work + SPIN {
                if last_work == start {
                    self.misses = MAX_MISSES.min(self.misses + 1);
                    self.abstain = (1 << self.misses) - 1;
                }
                return false;
            }
            if now >= start + LEASE || endpoint.lease.is_renewed() {
                return true;
            }
        }
    }

    fn sleep(&mut self, endpoint: &Endpoint, until: Option<Duration>) {
        let timeout =
            until.and_then(|until| Timespec::try_from(until.saturating_sub(clock::now())).ok());
        let bell = endpoint.bell.as_ref().unwrap_or(endpoint.door.bell());
        let mut fds =
            [PollFd::new(bell, PollFlags::IN), PollFd::new(&endpoint.watched, PollFlags::IN)];
        // An interruption, as by SIGCONT, is one more turn.
        let parked = self.parking.as_ref().map(Parking::park);
        let _ = poll(&mut fds, timeout.as_ref());
        drop(parked);
        if fds.iter().any(|fd| fd.revents().contains(PollFlags::NVAL)) {
            // The program has closed descriptors that were not its own. Doorbells are lost for good.
            std::thread::sleep(LEASE);
        }
        let [rung, watched] = fds.map(|fd| fd.revents().contains(PollFlags::IN));
        self.rung = rung || watched;
        if rung {
            bell.silence();
        }
        if watched {
            endpoint.watched.take(|source| match source {
                Source::Lifeline(id) => {
                    let _met = endpoint.peers.meeting.lock();
                    endpoint.note_ended(id);
                }
                Source::Daemon => endpoint.lose_daemon(),
                Source::Gate => endpoint.silence_gates(),
            });
        }
    }
}

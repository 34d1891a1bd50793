//! Progress inside the application's own calls.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use cordage_ring::Attention;

use super::courtesy::Courtesy;
use super::{Endpoint, FAILURE_CHECK, Pace};
use crate::engine::Turn;
use crate::engine::completions::Completions;
use cordage_link::clock;

/// The empty polls that show that an application which armed a queue is not going to block after all.
const PROBATION: u32 = 64;
/// How long a polling application waits for an answer before it looks into why there is none.
const PATIENCE: Duration = Duration::from_micros(20);
/// How long a peer whose lease proved stale counts as passive: until that lease must have lapsed.
const DISTRUST: Duration = super::thread::LEASE.saturating_mul(3);

/// The present run of empty polls. Threads may lose each other's updates, which costs nothing.
#[derive(Default)]
pub(super) struct Idle {
    polls: AtomicU32,
    courtesy: Courtesy,
    /// When the run was first noticed, or zero, and how often its cause has been looked into.
    since: AtomicU64,
    chases: AtomicU32,
    rounds: AtomicU32,
}

impl Endpoint {
    /// Receives and sends what it can without waiting. Returns whether there was anything.
    #[inline(always)]
    pub(crate) fn poll(&self) -> bool {
        let received = self.receive(Pace::Poll).frames > 0;
        self.send_all() || received
    }

    /// Sends what is waiting, for a batch to fill or for room. Returns whether anything of the latter went.
    #[inline(always)]
    pub(crate) fn send_all(&self) -> bool {
        self.flush_batches();
        self.send_backlog()
    }

    /// The same as [`Endpoint::poll`], until a process that is talking to itself has fallen quiet.
    pub(crate) fn settle(&self) {
        for _ in 0..16 {
            let received = self.receive(Pace::Thorough).frames > 0;
            if !(self.send_all() || received) {
                return;
            }
        }
    }

    /// Whether others need the core so much that polling for a moment longer is not worth it.
    pub(crate) fn is_crowded_out(&self) -> bool {
        self.idle.courtesy.is_sleepy(clock::now())
    }

    pub(super) fn courtesy(&self) -> &Courtesy {
        &self.idle.courtesy
    }

    /// Notes that the application's poll has found traffic.
    #[inline(always)]
    pub(crate) fn note_busy(&self) {
        if self.probation.load(Ordering::Relaxed) == 0 {
            self.lease.renew();
        }
        self.idle.polls.store(0, Ordering::Relaxed);
        self.idle.since.store(0, Ordering::Relaxed);
    }

    /// Notes that it has found nothing. Returns whether the core was yielded.
    #[inline(always)]
    pub(crate) fn note_idle(&self) -> bool {
        match self.probation.load(Ordering::Relaxed) {
            0 => self.lease.renew(),
            left => self.probation.store(left - 1, Ordering::Relaxed),
        }
        let polls = self.idle.polls.load(Ordering::Relaxed) + 1;
        self.idle.polls.store(polls, Ordering::Relaxed);
        let due = polls >= self.idle.courtesy.patience();
        if due {
            self.pass_time();
        }
        due
    }

    #[cold]
    fn pass_time(&self) {
        let idle = &self.idle;
        idle.polls.store(0, Ordering::Relaxed);
        let now = clock::now();
        if self.next_timer().is_some_and(|time| time <= now) {
            self.receive(Pace::Thorough);
            self.run_timers(now);
        }
        match idle.since.load(Ordering::Relaxed) {
            0 => {
                idle.since.store(clock::nanos(now), Ordering::Relaxed);
                idle.chases.store(0, Ordering::Relaxed);
            }
            since => {
                let chases = idle.chases.load(Ordering::Relaxed);
                if now >= Duration::from_nanos(since) + PATIENCE * 4u32.saturating_pow(chases) {
                    idle.chases.store(chases + 1, Ordering::Relaxed);
                    self.chase(now);
                }
            }
        }
        self.send_backlog();
        let mut relayed = false;
        if let Some(outbox) = &self.outbox {
            let core = rustix::thread::sched_getcpu() as u32 + 1;
            if outbox.inbox.head.core.load(Ordering::Relaxed) != core {
                outbox.inbox.head.core.store(core, Ordering::Relaxed);
            }
            relayed = outbox.is_attended();
        }
        let since = Duration::from_nanos(idle.since.load(Ordering::Relaxed));
        idle.courtesy
            .give_way(if since.is_zero() { since } else { now.saturating_sub(since) }, relayed);
    }

    /// Deals with peers whose application took the lease and then turned to other things.
    fn chase(&self, now: Duration) {
        let round = self.idle.rounds.fetch_add(1, Ordering::Relaxed) as usize;
        for pair in self.watched(round).into_iter().filter_map(|number| self.pair(number)) {
            pair.machine.chase(&Turn::new(self, &pair), |route| {
                let Some(peer) = route.peer().filter(|peer| peer.may_be_attended()) else { return };
                peer.passive_until.store(clock::nanos(now + DISTRUST), Ordering::Relaxed);
                self.nudge(peer);
            });
        }
    }

    /// Hands progress back to the thread, because the application is about to block.
    pub(crate) fn end_lease(&self) {
        self.mail.iter().for_each(|mail| mail.mailbox.note_blocking());
        self.hand_over();
    }

    /// Sleeps until a queue may have a completion. Letters wake this thread itself if they can, which
    /// saves the progress thread's waking first.
    pub(crate) fn sleep_on(&self, queue: &Completions, timeout: Option<Duration>) {
        let bed = self.mail.as_ref().map(|mail| &mail.mailbox).filter(|it| it.take_bed());
        let prepare = || if bed.is_some() { self.hand_over() } else { self.end_lease() };
        queue.sleep(bed, timeout.unwrap_or(FAILURE_CHECK).min(FAILURE_CHECK), prepare);
        if let Some(bed) = bed {
            bed.leave_bed();
            self.receive(Pace::Thorough);
            self.send_all();
        }
    }

    fn hand_over(&self) {
        self.probation.store(PROBATION, Ordering::Relaxed);
        self.lease.end();
        if self.own_cpu.is_none() {
            self.set_attention(Attention::nap);
        }
        self.receive(Pace::Thorough);
        self.send_all();
    }
}

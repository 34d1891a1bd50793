//! The two threads that stand for a core's interrupt handler: one for wake-ups, and one for ticks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cordage_agent::{Outcome, Transaction};

use super::preempt::set_prompt;
use super::table::{Body, Shared, Worker};
use crate::cores::{Guard, set_of};
use crate::{Decision, Scheduling};

/// One poll is not a look: after a pause the device reads a single frame, which may be an
/// acknowledgement, and it leaves a stream of small frames alone for about a microsecond.
const LOOK_POLLS: u32 = 3;
const LOOK_TIME: Duration = Duration::from_micros(2);

fn pin(shared: &Shared, core: usize) {
    let _ = rustix::thread::sched_setaffinity(None, &set_of(&[shared.cores[core].cpu]));
}

pub(super) fn take_wakes(shared: &Arc<Shared>, core: usize) {
    pin(shared, core);
    let queue = &shared.cores[core].interrupts;
    while queue.wait_for_wake(None) {
        let mut guard = queue.lock();
        let successor = guard.poll().and_then(|next| apply(shared, core, &mut guard, next));
        drop(guard);
        successor.inspect(|worker| worker.switch.wake());
    }
}

pub(super) fn take_ticks(shared: &Arc<Shared>, core: usize) {
    pin(shared, core);
    // The thread that asks is about to sleep, and displacing it first would be one switch more.
    set_prompt(false);
    loop {
        shared.desks[core].wait_to_be_asked();
        let mut guard = shared.cores[core].interrupts.lock();
        let (start, mut polls) = (Instant::now(), 0);
        while !guard.has_pending() && (polls < LOOK_POLLS || start.elapsed() < LOOK_TIME) {
            guard.prefetch();
            polls += 1;
        }
        let mut next = None;
        while next.is_none() && guard.has_pending() {
            next = guard.poll().and_then(|next| apply(shared, core, &mut guard, next));
        }
        let table = shared.table();
        if table.closed {
            return;
        }
        let running = table.seats[core].running.as_ref().map(|(.., worker)| worker);
        let next = next.or_else(|| running.filter(|worker| worker.switch.end_look()).cloned());
        drop((table, guard));
        next.inspect(|worker| worker.switch.wake());
    }
}

/// Returns the thread that has been given the core, to be woken after unlocking.
fn apply(
    shared: &Arc<Shared>,
    core: usize,
    guard: &mut Guard<'_>,
    Transaction { ticket, decision, .. }: Transaction<Scheduling>,
) -> Option<Arc<Worker>> {
    let (mut table, mut successor) = (shared.table(), None);
    let outcome = match decision {
        Decision::Recall => {
            guard.recall(shared.cores[core].work.id());
            Outcome::Applied(Vec::new())
        }
        Decision::Preempt if table.seats[core].running.is_none() => Outcome::Stale,
        Decision::Preempt => match shared.staff(&mut table, core) {
            Ok(worker) => {
                let (account, victim) = table.unseat(core).expect("a task is running");
                victim.switch.interrupt();
                table.make_ready(guard, account, Body::Started(victim));
                successor = Some(worker);
                Outcome::Applied(Vec::new())
            }
            Err(error) => Outcome::Failed(error.to_string()),
        },
        _ => {
            guard.reject(ticket, "work in a queue for interrupts");
            return None;
        }
    };
    let _ = guard.finish(ticket, outcome);
    successor
}

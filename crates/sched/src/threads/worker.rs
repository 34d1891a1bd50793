//! What the threads do. The one that has a core also takes its decisions, as a kernel would, so a
//! run of tasks that are not preempted needs no switch of threads.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cordage_agent::{Outcome, Ticket, Transaction};

use super::preempt::{set_prompt, stop_timer, with_preemption, without_preemption};
use super::table::{Body, Handler, Job, Shared, Table, Worker};
use crate::cores::Guard;
use crate::{Decision, Scheduling};

/// An idle core lets other threads in after this long, since one of them may be its agent.
const YIELD_AFTER: Duration = Duration::from_micros(20);

thread_local! {
    static CONTEXT: OnceCell<(Arc<Shared>, Arc<Worker>)> = const { OnceCell::new() };
}

/// What a thread does next.
enum Step {
    Run(Job),
    Serve(Handler, Vec<u8>, Ticket),
    /// The core goes to a task that has a thread of its own.
    Resume(Arc<Worker>),
    Idle,
    Retire,
    Exit,
}

/// A task that has ended, with the answer if it served a request.
struct Ended(Option<(Ticket, Outcome<Vec<u8>>)>);

pub(super) fn live(shared: Arc<Shared>, me: Arc<Worker>) {
    set_prompt(false);
    CONTEXT.with(|context| _ = context.set((shared.clone(), me.clone())));
    me.switch.adopt(|| {
        loop {
            me.switch.wait();
            me.pin(shared.cores[me.switch.core()].cpu);
            if !hold_core(&shared, &me) {
                return;
            }
        }
    });
}

/// Runs tasks until the thread is spare, or with false until the scheduler is closed.
fn hold_core(shared: &Shared, me: &Arc<Worker>) -> bool {
    let (mut ended, mut idle_since) = (None, None);
    loop {
        match step(shared, me, ended.take()) {
            Step::Run(job) => {
                // The job catches the task's panic, but not one from dropping an unclaimed result.
                let _ = catch_unwind(AssertUnwindSafe(|| with_preemption(job)));
                ended = Some(Ended(None));
            }
            Step::Serve(handler, request, ticket) => {
                let reply =
                    catch_unwind(AssertUnwindSafe(|| with_preemption(|| handler(&request))));
                let failed = |_| Outcome::Failed("the handler panicked".into());
                ended = Some(Ended(Some((ticket, reply.map_or_else(failed, Outcome::Applied)))));
            }
            Step::Resume(worker) => {
                stop_timer();
                worker.switch.wake();
                return true;
            }
            Step::Retire => return true,
            Step::Exit => return false,
            Step::Idle => {
                let waited = idle_since.get_or_insert_with(Instant::now).elapsed();
                if waited >= shared.spin {
                    stop_timer();
                    shared.cores[me.switch.core()].work.wait(None);
                } else if waited >= YIELD_AFTER {
                    std::thread::yield_now();
                }
                continue;
            }
        }
        idle_since = None;
    }
}

fn step(shared: &Shared, me: &Arc<Worker>, ended: Option<Ended>) -> Step {
    // Until its task is reported ended, a thread can be moved to another core, though not under the lock.
    let (core, mut guard) = loop {
        let core = me.switch.core();
        let guard = shared.cores[core].work.lock();
        if me.switch.core() == core {
            break (core, guard);
        }
    };
    let mut table = shared.table();
    if let Some(Ended(answer)) = ended {
        guard.prefetch();
        if let Some((ticket, outcome)) = answer {
            // The agent is told of a reply that is too large.
            let _ = guard.finish(ticket, outcome);
        }
        table.live -= 1;
        if table.closing && table.live == 0 {
            shared.drained.notify_all();
        }
        let id = me.task.load(Ordering::Relaxed);
        // It was preempted too late, or ended on borrowed time.
        if table.ready.remove(&id).is_some() {
            guard.retract(id);
            table.review(&mut guard);
            table.spares.push(me.clone());
            return Step::Retire;
        }
        table.seats[core].running = None;
        me.switch.end_look();
        // What was left for a tick that never came.
        guard.recall(shared.cores[core].interrupts.id());
    }
    if table.closed {
        return Step::Exit;
    }
    let next = guard.poll().and_then(|next| start(shared, me, core, &mut guard, &mut table, next));
    if next.is_none() && std::mem::take(&mut table.seats[core].shown_busy) {
        shared.cores[core].publish(&mut guard, None, false);
    }
    table.review(&mut guard);
    next.unwrap_or(Step::Idle)
}

fn start(
    shared: &Shared,
    me: &Arc<Worker>,
    core: usize,
    guard: &mut Guard<'_>,
    table: &mut Table,
    Transaction { ticket, guards, decision, .. }: Transaction<Scheduling>,
) -> Option<Step> {
    let id = ticket.id();
    let (account, tick, step) = match (decision, &guards[..], &table.handler) {
        (Decision::Run { tick }, [task], _) if table.ready.contains_key(&task.resource) => {
            let (account, body) = table.ready.remove(&task.resource)?;
            guard.retract(account.id);
            let _ = guard.finish(ticket, Outcome::Applied(Vec::new()));
            match body {
                Body::Fresh(job) => (account, tick, Step::Run(job)),
                Body::Started(worker) => (account, tick, Step::Resume(worker)),
            }
        }
        (Decision::Serve { tick, objective, request }, _, Some(handler)) if !table.closing => {
            let step = Step::Serve(handler.clone(), request, ticket);
            (table.open_account(objective), tick, step)
        }
        (Decision::Serve { .. }, ..) => {
            let _ = guard.finish(ticket, Outcome::Failed("the host serves no requests".into()));
            return None;
        }
        _ => {
            guard.reject(ticket, "work that is no ready task");
            return None;
        }
    };
    let worker = if let Step::Resume(worker) = &step { worker } else { me };
    let ticking = worker.switch.set_tick(tick);
    worker.task.store(account.id, Ordering::Relaxed);
    shared.cores[core].publish(guard, Some((account, id)), ticking);
    if !Arc::ptr_eq(worker, me) {
        if !ticking {
            // A task that was preempted once is likely to be again.
            guard.look_away();
        }
        me.switch.hold();
        table.spares.push(me.clone());
        worker.pin(shared.cores[core].cpu);
        worker.switch.release(core);
    }
    let seat = &mut table.seats[core];
    (seat.running, seat.shown_busy) = (Some((account, Instant::now(), worker.clone())), true);
    Some(step)
}

/// Gives up the calling task's core for the length of `wait`, and then waits for a new turn. Without
/// this, a task that blocks keeps its core until it is preempted. Outside a task it just calls `wait`.
pub fn blocking<T>(wait: impl FnOnce() -> T) -> T {
    /// Makes the task ready again, even if `wait` panics.
    struct Away(Arc<Shared>, Arc<Worker>, crate::Account);

    impl Drop for Away {
        fn drop(&mut self) {
            let Self(shared, me, account) = self;
            let mut guard = shared.cores[0].work.lock();
            shared.table().make_ready(&mut guard, *account, Body::Started(me.clone()));
        }
    }

    let leave = |(shared, me): (Arc<Shared>, Arc<Worker>)| {
        let (mut guard, mut table) = (shared.cores[0].work.lock(), shared.table());
        let (id, core) = (me.task.load(Ordering::Relaxed), me.switch.core());
        let seated = table.seats[core].running.as_ref().is_some_and(|seat| seat.0.id == id);
        let account = if seated {
            shared.staff(&mut table, core).ok()?.switch.wake();
            me.switch.hold();
            table.unseat(core)?.0
        } else {
            // It is on borrowed time, or with `None` is away already.
            guard.retract(id);
            table.ready.remove(&id)?.0
        };
        table.review(&mut guard);
        drop((table, guard));
        Some(Away(shared, me, account))
    };
    without_preemption(|| {
        let context = CONTEXT.try_with(|context| context.get().cloned());
        let _away = context.ok().flatten().and_then(leave);
        stop_timer();
        wait()
    })
}

/// Ends the calling task's turn.
pub fn yield_now() {
    blocking(|| ());
}

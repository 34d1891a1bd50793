//! A program's processes as tasks.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use cordage_agent::{Outcome, Transaction};
use rustix::process::{Pid, getpid};

use super::MAX_PROCESSES;
use super::member::{Member, children};
use crate::cores::{Core, FIRST_TASK, Guard, publish_ready};
use crate::{Account, Decision};

/// How often new processes are looked for.
const CENSUS: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Asleep,
    Ready,
    Running(usize),
}

struct Process {
    member: Member,
    id: u64,
    place: Place,
    /// Its processor time at the last look, and whether that has grown since the last census.
    time: Duration,
    active: bool,
}

impl Process {
    fn account(&self) -> Account {
        Account { id: self.id, objective: None, ran: self.member.time() }
    }

    fn make_ready(&mut self, guard: &mut Guard<'_>) {
        self.place = Place::Ready;
        publish_ready(guard, self.account());
    }
}

pub(super) struct Family {
    cores: Vec<Core>,
    processes: HashMap<Pid, Process>,
    adopted: u64,
    census: Instant,
    /// For each core, whether the agent was last told that a task runs there.
    shown_busy: Vec<bool>,
}

impl Family {
    pub(super) fn new(cores: Vec<Core>) -> Self {
        let shown_busy = vec![false; cores.len()];
        Self { cores, processes: HashMap::new(), adopted: 0, census: Instant::now(), shown_busy }
    }

    /// Looks at the processes and carries out the decisions. Returns whether any waits for a core,
    /// and a core that is idle.
    pub(super) fn tick(&mut self) -> (bool, Option<&Core>) {
        if Instant::now() >= self.census {
            self.take_census();
            self.census = Instant::now() + CENSUS;
        }
        self.observe();
        (0..self.cores.len()).for_each(|core| self.take_decisions(core));
        let idle = self.shown_busy.iter().position(|busy| !busy);
        let mut waiting = false;
        for process in self.processes.values_mut().filter(|process| process.place == Place::Ready) {
            waiting = true;
            // While a core is idle, whoever is ready may as well use it.
            if idle.is_none() && !process.member.is_stopped() {
                process.member.stop();
            }
        }
        self.cores[0].work.lock().expect_decision(waiting && idle.is_some());
        (waiting, idle.map(|core| &self.cores[core]))
    }

    fn take_census(&mut self) {
        let me = getpid();
        let active = |(pid, process): (&Pid, &mut Process)| {
            std::mem::take(&mut process.active).then_some(*pid)
        };
        let mut parents: Vec<_> =
            self.processes.iter_mut().filter_map(active).chain([me]).collect();
        while let Some(parent) = parents.pop() {
            for pid in children(parent) {
                if self.processes.contains_key(&pid) || self.processes.len() >= MAX_PROCESSES {
                    continue;
                }
                let is_ours = |parent| {
                    let known = self.processes.get(&parent);
                    parent == me || known.is_some_and(|parent| !parent.member.has_ended())
                };
                let Some(member) = Member::adopt(pid, is_ours) else { continue };
                self.adopted += 1;
                let (id, place, time) = (FIRST_TASK + self.adopted, Place::Asleep, Duration::MAX);
                self.processes.insert(pid, Process { member, id, place, time, active: true });
                parents.push(pid);
            }
        }
    }

    /// Notes who has ended, fallen asleep or woken.
    fn observe(&mut self) {
        let queue = &self.cores[0].work;
        self.processes.retain(|_, process| {
            let time = process.member.time();
            let moved = std::mem::replace(&mut process.time, time) != time;
            process.active |= moved;
            if process.member.has_ended() {
                queue.lock().retract(process.id);
                return false;
            }
            match process.place {
                Place::Asleep if moved && process.member.is_runnable() => {
                    process.make_ready(&mut queue.lock());
                }
                // Somebody else has continued it, as a shell's `fg` does.
                Place::Ready if moved && process.member.is_stopped() => process.member.stop(),
                Place::Running(_) if !process.member.is_runnable() => process.place = Place::Asleep,
                _ => {}
            }
            true
        });
    }

    fn take_decisions(&mut self, index: usize) {
        let (core, here) = (&self.cores[index], Place::Running(index));
        let mut guard = core.interrupts.lock();
        while let Some(Transaction { ticket, decision, .. }) = guard.poll() {
            let running = self.processes.values_mut().find(|process| process.place == here);
            let outcome = match (decision, running) {
                (Decision::Preempt, Some(process)) => {
                    process.member.stop();
                    process.make_ready(&mut guard);
                    Outcome::Applied(Vec::new())
                }
                (Decision::Preempt, None) => Outcome::Stale,
                (Decision::Recall, _) => {
                    guard.recall(core.work.id());
                    Outcome::Applied(Vec::new())
                }
                _ => return guard.reject(ticket, "work in a queue for interrupts"),
            };
            let _ = guard.finish(ticket, outcome);
        }
        drop(guard);
        if self.processes.values().any(|process| process.place == here) {
            return;
        }
        let mut guard = core.work.lock();
        let started = guard.poll().and_then(|Transaction { ticket, guards, decision, .. }| {
            let named = |process: &&mut Process| guards.iter().map(|g| g.resource).eq([process.id]);
            let (Decision::Run { .. }, Some(process)) =
                (decision, self.processes.values_mut().find(named))
            else {
                guard.reject(ticket, "work that is no ready task");
                return None;
            };
            process.place = here;
            process.member.resume();
            guard.retract(process.id);
            let started = (process.account(), ticket.id());
            let _ = guard.finish(ticket, Outcome::Applied(Vec::new()));
            Some(started)
        });
        if std::mem::replace(&mut self.shown_busy[index], started.is_some()) || started.is_some() {
            core.publish(&mut guard, started, false);
        }
    }
}

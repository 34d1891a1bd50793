//! The agent's side: turns a policy's order into transactions.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use cordage_agent::wait::earlier;
use cordage_agent::{Agent, Event, Outcome, QueueId, Result, Stamp, TransactionId, Wake};

use crate::policy::Work;
use crate::{Account, Decision, Policy, Scheduling, State, Task};

/// How long a task may run before the work that is prestaged behind it goes to an idle core.
const RECALL_AFTER: Duration = Duration::from_micros(100);
/// A slice below this ends at a tick of the core's own. A wake-up passes through two threads, which
/// Linux may keep waiting behind the very task that they are to stop.
const TICK_BELOW: Duration = Duration::from_millis(1);
/// Requests that have not started are numbered from here, apart from the host's tasks.
const FIRST_REQUEST: u64 = 1 << 63;

/// What became of a request that was [admitted](Dispatcher::admit).
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// The host's handler returned this.
    Reply(Vec<u8>),
    /// The handler panicked or is missing, or its reply was too large.
    Failed(String),
    /// Its deadline came before a core was free, and it did not run.
    Expired,
}

struct Core {
    work: QueueId,
    interrupts: QueueId,
    stamp: Stamp,
    running: Option<(Account, Instant)>,
    ticking: bool,
    staged: VecDeque<(TransactionId, Task)>,
    /// Whether the running task has been asked to leave, and the recall that is under way.
    preempted: bool,
    recall: Option<TransactionId>,
}

/// An agent for a [`Policy`]. Run it with [`Agent::run`].
pub struct Dispatcher<P> {
    policy: P,
    depth: usize,
    cores: BTreeMap<u64, Core>,
    /// The version of each ready task. One in the policy with another is dropped when it comes out.
    ready: HashMap<u64, u64>,
    arrivals: u64,
    /// The tokens of the requests that have started.
    serving: HashMap<TransactionId, u64>,
    answers: VecDeque<(u64, Answer)>,
}

impl<P: Policy> Dispatcher<P> {
    /// One that decides for a core when that core is free.
    pub fn new(policy: P) -> Self {
        let (cores, ready, serving, answers) = Default::default();
        Self { policy, depth: 0, cores, ready, arrivals: 0, serving, answers }
    }

    /// Keeps up to `depth` decisions waiting at each busy core, so that it need not ask. Two are
    /// enough to hide PCIe. A task that comes later cannot pass them.
    pub fn prestage(mut self, depth: u8) -> Self {
        self.depth = depth.into();
        self
    }

    /// Adds a task that runs the host's [handler](crate::Scheduler::serve) on `request`. Its
    /// [answer](Dispatcher::take_answer) carries `token`.
    pub fn admit(
        &mut self,
        token: u64,
        objective: Option<Duration>,
        deadline: Option<Instant>,
        request: Vec<u8>,
    ) {
        let account = Account { id: FIRST_REQUEST | self.arrivals, objective, ran: Duration::ZERO };
        self.push(account, Work::Request { token, deadline, request });
    }

    /// Takes the next answer to an admitted request.
    pub fn take_answer(&mut self) -> Option<(u64, Answer)> {
        self.answers.pop_front()
    }

    fn push(&mut self, account: Account, work: Work) {
        self.arrivals += 1;
        self.policy.push(Task { account, since: Instant::now(), arrival: self.arrivals, work });
    }

    fn pop(&mut self, now: Instant) -> Option<Task> {
        loop {
            let task = self.policy.pop(now)?;
            match task.work {
                Work::Hosted(stamp) if self.ready.get(&stamp.resource) != Some(&stamp.version) => {}
                Work::Request { token, deadline: Some(deadline), .. } if deadline <= now => {
                    self.answers.push_back((token, Answer::Expired));
                }
                _ => return Some(task),
            }
        }
    }

    /// Gives a core the policy's next task, uncommitted. False if there is none.
    fn stage(
        &mut self,
        agent: &mut Agent<Scheduling>,
        core: &mut Core,
        now: Instant,
    ) -> Result<bool> {
        let Some(mut task) = self.pop(now) else { return Ok(false) };
        let tick = self.policy.slice(&task.account).filter(|slice| *slice < TICK_BELOW);
        let id = match &mut task.work {
            Work::Hosted(stamp) => agent.create(core.work, &[*stamp], &Decision::Run { tick })?,
            Work::Request { request, .. } => {
                let objective = task.account.objective;
                let decision =
                    Decision::Serve { tick, objective, request: std::mem::take(request) };
                let id = agent.create(core.work, &[], &decision)?;
                // It is needed again if the decision is recalled.
                if let Decision::Serve { request: sent, .. } = decision {
                    *request = sent;
                }
                id
            }
        };
        core.staged.push_back((id, task));
        Ok(true)
    }

    fn note_core(&mut self, stamp: Stamp, state: State) {
        let State::Core { work, interrupts, running, ticking } = state else { return };
        let core = self.cores.entry(stamp.resource).or_insert_with(|| {
            let (running, staged, recall) = Default::default();
            Core { work, interrupts, stamp, running, ticking, staged, preempted: false, recall }
        });
        (core.stamp, core.ticking, core.preempted) = (stamp, ticking, false);
        core.running = running.map(|(account, _)| (account, Instant::now()));
        let started = running.and_then(|(_, id)| Some((id, unstage(core, id)?.work)));
        if let Some((id, Work::Request { token, .. })) = started {
            self.serving.insert(id, token);
        }
    }

    fn note_outcome(&mut self, queue: QueueId, id: TransactionId, outcome: Outcome<Vec<u8>>) {
        if let Some(token) = self.serving.remove(&id) {
            let answer = match outcome {
                Outcome::Applied(reply) => Answer::Reply(reply),
                Outcome::Failed(why) => Answer::Failed(why),
                Outcome::Stale => Answer::Failed("the host gave the request up".into()),
            };
            return self.answers.push_back((token, answer));
        }
        for core in self.cores.values_mut() {
            core.recall.take_if(|recall| *recall == id);
            if core.work != queue || matches!(outcome, Outcome::Applied(_)) {
                continue;
            }
            match (unstage(core, id), &outcome) {
                (Some(Task { work: Work::Request { token, .. }, .. }), Outcome::Failed(why)) => {
                    self.answers.push_back((token, Answer::Failed(why.clone())));
                }
                (task, _) => task.into_iter().for_each(|task| self.policy.push(task)),
            }
        }
    }

    fn dispatch(
        &mut self,
        agent: &mut Agent<Scheduling>,
        cores: &mut BTreeMap<u64, Core>,
    ) -> Result<Option<Instant>> {
        let now = Instant::now();
        // Every core gets its first task before any gets a second.
        'filling: for level in 0..=self.depth {
            for core in cores.values_mut().filter(|core| load(core) == level) {
                if !self.stage(agent, core, now)? {
                    break 'filling;
                }
                agent.commit(core.work, Wake::No)?;
            }
        }
        let mut idle = cores.values().filter(|core| load(core) == 0).count();
        idle = idle.saturating_sub(cores.values().filter(|core| core.recall.is_some()).count());
        let mut due = None;
        for core in cores.values_mut().filter(|core| !core.preempted && core.recall.is_none()) {
            let Some((account, since)) = core.running else { continue };
            let recall = idle > 0 && !core.staged.is_empty();
            // The preemption must be waiting when the tick comes.
            let early = |slice| if core.ticking && slice < TICK_BELOW { slice / 3 } else { slice };
            let turn =
                if recall { Some(RECALL_AFTER) } else { self.policy.slice(&account).map(early) };
            let Some(end) = turn.and_then(|turn| since.checked_add(turn)) else { continue };
            if now < end {
                due = earlier(due, Some(end));
                continue;
            }
            if recall {
                core.recall = Some(agent.create(core.interrupts, &[], &Decision::Recall)?);
                idle -= 1;
            } else {
                if core.staged.is_empty() {
                    if !self.stage(agent, core, now)? {
                        continue;
                    }
                    agent.commit(core.work, Wake::No)?;
                }
                agent.create(core.interrupts, &[core.stamp], &Decision::Preempt)?;
                core.preempted = true;
            }
            agent.commit(core.interrupts, if core.ticking { Wake::No } else { Wake::Yes })?;
        }
        Ok(due)
    }
}

fn load(core: &Core) -> usize {
    core.staged.len() + usize::from(core.running.is_some())
}

fn unstage(core: &mut Core, id: TransactionId) -> Option<Task> {
    let place = core.staged.iter().position(|(staged, _)| *staged == id)?;
    core.staged.remove(place).map(|(_, task)| task)
}

impl<P: Policy> cordage_agent::Policy<Scheduling> for Dispatcher<P> {
    fn observe(&mut self, event: Event<Scheduling>) {
        match event {
            Event::Published { stamp, state: State::Ready(account), .. } => {
                self.ready.insert(stamp.resource, stamp.version);
                self.push(account, Work::Hosted(stamp));
            }
            Event::Published { stamp, state, .. } => self.note_core(stamp, state),
            Event::Retracted(resource) => {
                self.ready.remove(&resource);
                let staged = self.cores.remove(&resource).into_iter().flat_map(|core| core.staged);
                staged.for_each(|(_, task)| self.policy.push(task));
            }
            Event::Outcome { queue, transaction, outcome } => {
                self.note_outcome(queue, transaction, outcome);
            }
            _ => {}
        }
    }

    fn decide(&mut self, agent: &mut Agent<Scheduling>) -> Result<Option<Instant>> {
        let mut cores = std::mem::take(&mut self.cores);
        let due = self.dispatch(agent, &mut cores);
        self.cores = cores;
        due
    }
}

#[cfg(test)]
mod tests {
    use cordage_agent::Policy as _;
    use cordage_fuzz::fuzz;

    use super::*;
    use crate::policy::{Fair, Fifo, MultiQueue, Shinjuku};

    #[test]
    fn fuzz_every_policy_gives_out_no_more_tasks_than_it_was_told_of() {
        let (queue, time) = (QueueId(0), Duration::from_millis(3));
        let account = |id| Account { id, objective: Some(time), ran: time };
        let published = |resource, version, state| Event::Published {
            queue,
            stamp: Stamp { resource, version },
            state,
        };
        let running = Some((account(2), TransactionId(0)));
        let events = [
            published(
                1,
                1,
                State::Core { work: queue, interrupts: QueueId(1), running, ticking: true },
            ),
            published(2, 2, State::Ready(account(2))),
            published(3, 3, State::Ready(account(3))),
            Event::Retracted(3),
            Event::Outcome { queue, transaction: TransactionId(0), outcome: Outcome::Stale },
        ];
        fuzz(2000, |mutator| {
            let policies: [fn() -> Box<dyn Policy>; 4] = [
                || Box::new(Fifo::default()),
                || Box::new(Fair::default()),
                || Box::new(Shinjuku::default()),
                || Box::new(MultiQueue::default()),
            ];
            let mut dispatcher = Dispatcher::new(mutator.pick(&policies)());
            for _ in 0..3 {
                events.iter().for_each(|event| dispatcher.observe(mutator.value(event)));
                let mut given = 0;
                while let Some(task) = dispatcher.pop(Instant::now()) {
                    dispatcher.policy.slice(&task.account);
                    given += 1;
                }
                assert!(given <= events.len());
            }
        });
    }
}

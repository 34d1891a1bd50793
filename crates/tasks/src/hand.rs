//! A thread's part in a runtime: finding ready nodes, running them, and releasing what waited for them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::error::{Failure, catching, regardless};
use crate::kind::Processors;
use crate::node::{NodeRef, Role};
use crate::recording::Ending;
use crate::runtime::Shared;
use crate::slots::Cache;
use crate::statistics::Miss;

/// How long a thread looks for work before it sleeps: about what waking it would cost.
const PATIENCE: Duration = Duration::from_micros(50);
/// The least time between a thread's looks at other queues. Without it, a thief that keeps up with a
/// generator takes one task at a time, and costs the generator a cache miss for each.
const THEFT_EVERY: Duration = Duration::from_micros(3);
/// A thread with tasks of its own looks at the shared queue once in this many.
const FAIRNESS: u32 = 61;
const SERIALS_AT_ONCE: u64 = 1 << 10;

pub(crate) struct Hand {
    pub(crate) shared: Arc<Shared>,
    /// What recordings call its thread.
    pub(crate) track: u32,
    pub(crate) kind: usize,
    /// Its own queue among its kind's.
    queue: usize,
    free: Cache,
    serials: std::ops::Range<u64>,
    /// Arrivals at a barrier that it has not been told of. They are held back only while this thread runs
    /// that barrier's other members.
    owed: Option<(NodeRef, u64)>,
    succeeded: u64,
    /// Nodes that are to finish without running.
    finishing: Option<NodeRef>,
    /// The node that it runs next, which never went into a queue.
    in_hand: Option<NodeRef>,
    may_keep: bool,
    turns: u32,
    last_look: Instant,
}

impl Hand {
    pub(crate) fn new(shared: Arc<Shared>, track: u32, kind: usize, queue: usize) -> Self {
        Self {
            shared,
            track,
            kind,
            queue,
            free: Cache::new(),
            serials: 0..0,
            owed: None,
            succeeded: 0,
            finishing: None,
            in_hand: None,
            may_keep: false,
            turns: 0,
            last_look: Instant::now(),
        }
    }

    fn processors(&self) -> &Processors {
        &self.shared.kinds[self.kind]
    }

    #[inline]
    pub(crate) fn serial(&mut self) -> u64 {
        if self.serials.is_empty() {
            let first = self.shared.next_serial.fetch_add(SERIALS_AT_ONCE, Ordering::Relaxed);
            self.serials = first..first + SERIALS_AT_ONCE;
        }
        self.serials.start += 1;
        self.serials.start
    }

    #[inline]
    pub(crate) fn has_slot(&mut self) -> bool {
        if self.free.is_empty() {
            self.shared.slots.fill(&mut self.free);
            self.free.iter().for_each(|node| node.prefetch());
        }
        !self.free.is_empty()
    }

    #[inline]
    pub(crate) fn slot(&mut self) -> Option<NodeRef> {
        if self.has_slot() { self.free.pop() } else { None }
    }

    fn return_slots(&mut self, keep: usize) {
        if self.free.len() > keep && self.shared.slots.drain(&mut self.free, keep) {
            self.shared.wake_generators();
        }
    }

    /// A worker's life.
    pub(crate) fn work(&mut self) {
        self.serve(0, |hand| hand.shared.is_stopping(), None);
    }

    /// Works until `is_done`, for a generator inside `depth` systems. `watch` must arrange for generators
    /// to be woken when the answer may change.
    pub(crate) fn work_until(
        &mut self,
        depth: usize,
        is_done: impl Fn(&mut Self) -> bool,
        watch: impl Fn(&Shared),
    ) {
        self.serve(depth, is_done, Some(&watch));
    }

    fn serve(
        &mut self,
        depth: usize,
        is_done: impl Fn(&mut Self) -> bool,
        watch: Option<&dyn Fn(&Shared)>,
    ) {
        let mut idle_since = None;
        while !is_done(self) {
            if let Some(node) = self.find(depth) {
                self.execute(node);
                idle_since = None;
            } else if self.owed.is_some() {
                self.pay();
            } else if self.last_look - *idle_since.get_or_insert(self.last_look) > PATIENCE {
                self.return_slots(0);
                let shared = self.shared.clone();
                let kind = &shared.kinds[self.kind];
                (if watch.is_some() { &kind.generators } else { &kind.workers }).sleep(|| {
                    watch.inspect(|watch| watch(&shared));
                    kind.has_work(depth) || is_done(self)
                });
                idle_since = None;
            }
        }
        if let Some(node) = self.in_hand.take() {
            self.processors().offer(node, self.queue);
        }
        self.pay();
    }

    #[inline]
    fn find(&mut self, depth: usize) -> Option<NodeRef> {
        let kind = &self.shared.kinds[self.kind];
        self.turns += 1;
        if self.turns == FAIRNESS {
            self.turns = 0;
            let shared_queue = || kind.queues[0].pop().or_else(|| kind.calls.as_ref()?.pop());
            if let Some(node) = shared_queue() {
                self.in_hand.take().inspect(|kept| kind.offer(*kept, self.queue));
                return Some(node);
            }
        }
        (self.in_hand.take())
            .or_else(|| kind.system(depth))
            .or_else(|| kind.queues[self.queue].pop())
            .or_else(|| kind.calls.as_ref()?.pop())
            .or_else(|| self.steal())
    }

    fn steal(&mut self) -> Option<NodeRef> {
        // The wait below must not hold up a barrier.
        self.pay();
        let due = self.last_look + THEFT_EVERY;
        self.last_look = loop {
            match Instant::now() {
                now if now >= due => break now,
                _ => (0..4).for_each(|_| std::hint::spin_loop()),
            }
        };
        let kind = self.processors();
        let (own, count) = (&kind.queues[self.queue], kind.queues.len());
        let others = (1..count).map(|step| &kind.queues[(self.queue + step) % count]);
        let node =
            others.filter(|other| !other.seems_empty()).find_map(|other| own.steal(other))?;
        if !own.seems_empty() {
            kind.announce();
        }
        Some(node)
    }

    /// Runs a ready node.
    #[inline]
    fn execute(&mut self, node: NodeRef) {
        if let Some(agency) = &self.shared.agency {
            agency.started(&self.shared, node);
        }
        // SAFETY: this thread has the node, whose action was stored together with its payload.
        let act = |hand: &mut Self| unsafe { node.action.get()(node, Some(hand)) };
        self.perform(node, |hand| Some(catching(|| act(hand))));
    }

    /// Runs a ready node by `work`, which returns `None` if it has put the node back.
    #[inline(always)]
    pub(crate) fn perform(
        &mut self,
        node: NodeRef,
        work: impl FnOnce(&mut Self) -> Option<Result<(), String>>,
    ) {
        if self.owed.is_some_and(|(barrier, _)| Some(barrier) != node.group.get()) {
            self.pay();
        }
        let is_system = node.role.get() == Role::System;
        let worst_case = node.properties().and_then(|properties| properties.worst_case);
        let start = (worst_case.is_some() || self.shared.recorder.is_some()).then(Instant::now);
        let Some(result) = work(self) else { return };
        if let Some(start) = start {
            self.note_time(node, start, worst_case.filter(|_| !is_system));
        }
        let succeeded = result.map_err(|cause| Self::note_failure(node, cause)).is_ok();
        self.may_keep = !is_system && self.shared.is_relaxed;
        match is_system {
            true => {
                if !succeeded {
                    node.doom();
                }
                if node.arrive(1) {
                    self.release(node);
                }
            }
            false => self.finish(node, if succeeded { Ending::Succeeded } else { Ending::Failed }),
        }
        self.finish_the_rest();
        self.may_keep = false;
        if !self.shared.is_relaxed {
            self.pay();
        }
    }

    #[cold]
    fn note_failure(node: NodeRef, cause: String) {
        node.ledger().note_failure(Failure { task: node.name(), cause });
    }

    #[inline(never)]
    fn note_time(&self, node: NodeRef, start: Instant, worst_case: Option<Duration>) {
        let took = start.elapsed();
        if worst_case.is_some_and(|worst| took > worst) {
            self.shared.statistics.lock().overruns += 1;
        }
        if let Some(recorder) = &self.shared.recorder {
            recorder.ran(node.serial(), self.track, start, took);
        }
    }

    /// Takes over a node that waits for nothing more.
    #[inline]
    pub(crate) fn ready(&mut self, node: NodeRef) {
        self.release(node);
        if self.finishing.is_some() {
            self.finish_the_rest();
            // The caller is a generator, which may not look for work again for a long time.
            self.pay();
        }
    }

    #[inline]
    fn release(&mut self, node: NodeRef) {
        let (role, kind) = (node.role.get(), usize::from(node.kind.get()));
        if matches!(role, Role::Join | Role::Parent) || node.is_doomed() {
            return node.next.set(self.finishing.replace(node));
        }
        if self.shared.agency.as_ref().is_some_and(|agency| agency.submit(&self.shared, node)) {
            return;
        }
        let (processors, own) = (&self.shared.kinds[kind], kind == self.kind);
        // It would be next anyway, and in a queue another thread could take it away from its data.
        if self.may_keep && own && role == Role::Task && processors.queues[self.queue].seems_empty()
        {
            (self.in_hand, self.may_keep) = (Some(node), false);
        } else {
            processors.offer(node, if own { self.queue } else { 0 });
        }
    }

    #[inline]
    fn finish_the_rest(&mut self) {
        while let Some(node) = self.finishing {
            self.finishing = node.next.get();
            self.finish_unrun(node);
        }
    }

    #[inline(never)]
    fn finish_unrun(&mut self, node: NodeRef) {
        let doomed = node.is_doomed();
        let ending = match node.role.get() {
            Role::Join | Role::Parent => {
                // The buffers' own code can panic, and has nobody to tell.
                regardless(|| drop(node.kept.take()));
                if doomed { Ending::Failed } else { Ending::Succeeded }
            }
            _ => {
                // SAFETY: as in `execute`.
                let _ = catching(|| unsafe { node.action.get()(node, None) });
                node.ledger().note_cancelled();
                Ending::Cancelled
            }
        };
        self.finish(node, ending);
    }

    #[inline(always)]
    fn finish(&mut self, node: NodeRef, ending: Ending) {
        let (group, succeeded) = (node.group.get(), ending == Ending::Succeeded);
        if node.role.get() != Role::Join {
            self.account(node, ending);
        }
        if let (Some(group), false) = (group, succeeded) {
            group.doom();
        }
        // From here on a spare node may be in use again.
        let (successors, watched) = node.close();
        for (successor, cancels) in successors {
            if cancels && !succeeded {
                successor.doom();
            }
            if successor.arrive(1) {
                self.release(successor);
            }
        }
        if !node.spare {
            if self.free.len() >= 2 * self.shared.slots.batch {
                self.return_slots(self.shared.slots.batch);
            }
            self.free.push(node);
        }
        if watched {
            self.shared.wake_generators();
        }
        match (&mut self.owed, group) {
            (Some((owed, count)), Some(group)) if *owed == group => *count += 1,
            (_, Some(group)) => {
                self.pay_one();
                self.owed = Some((group, 1));
            }
            (_, None) => {}
        }
    }

    #[inline(always)]
    fn account(&mut self, node: NodeRef, ending: Ending) {
        match ending {
            Ending::Succeeded => self.succeeded += 1,
            Ending::Failed => self.shared.statistics.lock().failed += 1,
            Ending::Cancelled => self.shared.statistics.lock().cancelled += 1,
        }
        if ending != Ending::Succeeded {
            node.ledger().note_unsuccessful(node.serial());
        }
        let late = node.properties().filter(|_| ending != Ending::Cancelled).and_then(|it| {
            Some(Miss { task: it.name, late: Instant::now().checked_duration_since(it.deadline?)? })
        });
        if let Some(recorder) = &self.shared.recorder {
            recorder.ended(node.serial(), ending, late.as_ref().map(|miss| miss.late));
        }
        if let Some(miss) = late {
            self.shared.report(miss);
        }
    }

    fn pay_one(&mut self) {
        let Some((group, count)) = self.owed.take() else { return };
        if self.succeeded > 0 {
            self.shared.statistics.lock().succeeded += std::mem::take(&mut self.succeeded);
        }
        if group.arrive(count) {
            self.release(group);
        }
    }

    /// Tells barriers of everything that has been held back.
    pub(crate) fn pay(&mut self) {
        while self.owed.is_some() {
            self.pay_one();
            self.finish_the_rest();
        }
    }

    /// Before the thread blocks.
    pub(crate) fn give_back(&mut self) {
        self.pay();
        self.return_slots(0);
    }
}

impl Drop for Hand {
    fn drop(&mut self) {
        self.give_back();
    }
}

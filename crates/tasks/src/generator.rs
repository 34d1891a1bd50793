//! Grows one system's graph. This is [`System`](crate::System) without the types that make it safe.

use std::mem::ManuallyDrop;

use crate::buffer::{Mode, Sealed};
use crate::error::{Error, Ledger, Result};
use crate::hand::Hand;
use crate::linking::{self, Linking, NoSlot};
use crate::node::{Handle, Node, NodeRef, Properties, Role};

/// Who has used a buffer last.
#[derive(Default)]
struct Tracker {
    writer: Option<Handle>,
    /// Those since the writer. The finished ones are dropped whenever the list would grow.
    readers: Vec<Handle>,
    /// The last task that declared it, and whether that one writes it.
    declared: (u64, bool),
}

/// What a generator needs while it runs. A runtime keeps these for the next generator, and never frees one.
#[derive(Default)]
pub(crate) struct Scratch {
    trackers: Vec<Tracker>,
    held: Vec<Linking>,
    spares: Box<Spares>,
}

/// With a task and a barrier of its own, a generator can go on one task at a time, even if the whole pool
/// is taken by the systems around it.
struct Spares {
    task: Node,
    barrier: Node,
}

impl Default for Spares {
    fn default() -> Self {
        Self { task: Node::new(true), barrier: Node::new(true) }
    }
}

pub(crate) struct Generator<'a> {
    pub(crate) hand: &'a mut Hand,
    ledger: &'a Ledger,
    /// The system's node, unless it is a run's outermost.
    pub(crate) parent: Option<NodeRef>,
    /// How many systems its tasks are inside.
    pub(crate) depth: u8,
    /// What its tasks start with.
    pub(crate) inherited: Option<Properties>,
    scratch: ManuallyDrop<Scratch>,
    buffers: usize,
    /// The barrier that the tasks now being pushed come before, and how many they are.
    open: Option<(Handle, u64)>,
    /// The last barrier that was closed.
    closed: Option<Handle>,
    barriers: u64,
    /// An outermost system's own buffers.
    pub(crate) kept: Vec<Box<dyn Send>>,
}

fn current(node: NodeRef) -> Handle {
    Handle { node, serial: node.serial() }
}

impl<'a> Generator<'a> {
    pub(crate) fn new(hand: &'a mut Hand, ledger: &'a Ledger, parent: Option<NodeRef>) -> Self {
        let scratch = hand.shared.scratch.lock().pop().unwrap_or_default();
        let inherited = parent.and_then(|parent| parent.properties()).map(|it| Properties {
            priority: it.priority,
            deadline: it.deadline,
            ..Properties::default()
        });
        parent.inspect(|parent| parent.wait_again(Role::Parent));
        Self {
            hand,
            ledger,
            parent,
            depth: parent.map_or(0, |parent| parent.depth.get() + 1),
            inherited,
            scratch: ManuallyDrop::new(scratch),
            buffers: 0,
            open: None,
            closed: None,
            barriers: 0,
            kept: Vec::new(),
        }
    }

    pub(crate) fn add_buffer(&mut self) -> u32 {
        match self.scratch.trackers.get_mut(self.buffers) {
            Some(tracker) => {
                tracker.writer = None;
                tracker.readers.clear();
            }
            None => self.scratch.trackers.push(Tracker::default()),
        }
        self.buffers += 1;
        u32::try_from(self.buffers - 1).expect("memory runs out before the indices do")
    }

    fn spare(&self, role: Role) -> NodeRef {
        let spares = &self.scratch.spares;
        // SAFETY: the box goes back to the runtime, which keeps it.
        unsafe { if role == Role::Join { spares.barrier.share() } else { spares.task.share() } }
    }

    /// Starts a node. This is where a full pool pushes back.
    #[inline]
    fn begin(&mut self, role: Role, group: Option<NodeRef>, may_wait: bool) -> Result<Handle> {
        let node = self.hand.slot().map_or_else(|| self.await_slot(role, may_wait), Ok)?;
        let serial = self.hand.serial();
        node.begin(serial, role, group);
        Ok(Handle { node, serial })
    }

    #[inline(never)]
    fn await_slot(&mut self, role: Role, may_wait: bool) -> Result<NodeRef> {
        let spare = current(self.spare(role));
        let is_free = || spare.serial == 0 || spare.is_finished();
        // What the pool is full of may be waiting for the tasks that are held.
        if !(is_free() || may_wait && self.scratch.held.is_empty()) {
            return Err(Error::Exhausted);
        }
        self.hand.work_until(
            self.depth.into(),
            |hand| hand.has_slot() || is_free(),
            |shared| {
                shared.slots.watch();
                spare.watch();
            },
        );
        Ok(self.hand.slot().unwrap_or(spare.node))
    }

    fn await_end(&mut self, task: Handle) {
        self.hand.work_until(self.depth.into(), |_| task.is_finished(), |_| task.watch());
    }

    #[inline(never)]
    fn open_barrier(&mut self, may_wait: bool) -> Result<Handle> {
        let barrier = self.begin(Role::Join, self.parent, may_wait)?;
        barrier.node.ledger.set(Some(self.ledger.into()));
        self.barriers += 1;
        self.open = Some((barrier, 0));
        Ok(barrier)
    }

    /// Adds a task that follows `after` and the earlier users of its buffers. It starts no sooner than the
    /// result is settled, by when it must have its action and its payload.
    #[inline]
    pub(crate) fn add(
        &mut self,
        role: Role,
        arguments: &impl Sealed,
        after: impl Iterator<Item = Handle>,
        may_wait: bool,
    ) -> Result<Linking> {
        let barrier = self.open.map_or_else(|| self.open_barrier(may_wait), |open| Ok(open.0))?;
        let mut linking = Linking::new(self.begin(role, Some(barrier.node), may_wait)?);
        let task = linking.task;
        if let Some(recorder) = &self.hand.shared.recorder {
            recorder.added(task.serial, self.parent.map(|parent| parent.serial()), barrier.serial);
        }
        let mut result = Ok(());
        for (before, cancels) in after.map(|it| (it, true)).chain(self.closed.map(|it| (it, false)))
        {
            result = result.and_then(|()| self.follow(&mut linking, before, cancels, may_wait));
        }
        arguments.each_use(&mut |(index, mode)| {
            if result.is_ok() {
                result = self.follow_users(&mut linking, index as usize, mode, may_wait);
            }
        });
        self.open.iter_mut().for_each(|(_, members)| *members += 1);
        if let Err(error) = result {
            self.abandon(linking);
            return Err(error);
        }
        arguments.each_use(&mut |(index, mode)| self.note_use(task, index as usize, mode));
        Ok(linking)
    }

    /// Its edges cannot be taken back, so it stays as a join that nothing waits for but its barrier.
    #[cold]
    fn abandon(&mut self, linking: Linking) {
        let node = linking.task.node;
        node.role.set(Role::Join);
        node.ledger.set(None);
        self.hand.shared.recorder.iter().for_each(|recorder| recorder.forget(linking.task.serial));
        linking.settle(self.hand);
    }

    #[inline]
    fn follow(
        &mut self,
        linking: &mut Linking,
        before: Handle,
        cancels: bool,
        may_wait: bool,
    ) -> Result<()> {
        if let Some(recorder) = &self.hand.shared.recorder {
            recorder.linked(before.serial, linking.task.serial, cancels);
        }
        match linking.follow(self.hand, before, cancels) {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(NoSlot) if may_wait && self.scratch.held.is_empty() => self.await_end(before),
            Err(NoSlot) => return Err(Error::Exhausted),
        }
        if cancels && self.ledger.was_unsuccessful(before.serial) {
            linking.task.node.doom();
        }
        Ok(())
    }

    #[inline]
    fn follow_users(
        &mut self,
        linking: &mut Linking,
        buffer: usize,
        mode: Mode,
        may_wait: bool,
    ) -> Result<()> {
        let (tracker, writes) = (&mut self.scratch.trackers[buffer], mode != Mode::Read);
        let (user, wrote) = std::mem::replace(&mut tracker.declared, (linking.task.serial, writes));
        if user == linking.task.serial && (wrote || writes) {
            return Err(Error::invalid("a task that writes a buffer can declare it only once"));
        }
        let readers = if writes { tracker.readers.len() } else { 0 };
        if let Some(writer) = tracker.writer {
            self.follow(linking, writer, mode != Mode::Write, may_wait)?;
        }
        (0..readers).try_for_each(|index| {
            self.follow(linking, self.scratch.trackers[buffer].readers[index], false, may_wait)
        })
    }

    #[inline]
    fn note_use(&mut self, task: Handle, buffer: usize, mode: Mode) {
        let Tracker { writer, readers, .. } = &mut self.scratch.trackers[buffer];
        if mode != Mode::Read {
            *writer = Some(task);
            return readers.clear();
        }
        if readers.len() == readers.capacity()
            && !self.hand.shared.recorder.as_ref().is_some_and(|recorder| recorder.has_room())
        {
            readers.retain(|reader| !reader.is_finished());
            // Half stays free, so that the next pruning is as far away as this one was costly.
            readers.reserve(readers.len().max(8));
        }
        readers.push(task);
    }

    pub(crate) fn hold(&mut self, linking: Linking) {
        self.scratch.held.push(linking);
    }

    fn unhold(&mut self, task: Handle) -> Result<Linking> {
        let index = self.scratch.held.iter().rposition(|held| held.task == task);
        Ok(self.scratch.held.remove(index.ok_or_else(|| Error::invalid("the task is not held"))?))
    }

    pub(crate) fn order(&mut self, before: Handle, held: Handle) -> Result<()> {
        let mut linking = self.unhold(held)?;
        let cycle = (!before.is_finished()).then(|| linking::path(held.node, before.node));
        // A node that has been reused since the look above is not the task that was meant.
        let result = match cycle.flatten().filter(|_| !before.is_finished()) {
            Some(tasks) => Err(Error::Cycle(tasks)),
            None => self.follow(&mut linking, before, true, false),
        };
        self.hold(linking);
        result
    }

    pub(crate) fn release(&mut self, task: Handle) -> Result<()> {
        self.unhold(task).map(|linking| linking.settle(self.hand))
    }

    fn release_all(&mut self) {
        self.scratch.held.drain(..).for_each(|linking| linking.settle(self.hand));
    }

    /// Every task of a barrier follows the barrier before it, so the last one stands for them all.
    pub(crate) fn barrier(&mut self) {
        if let Some((barrier, members)) = self.open.take_if(|(_, members)| *members > 0) {
            self.closed = Some(barrier);
            if barrier.node.settle(members) {
                self.hand.ready(barrier.node);
            }
        }
    }

    pub(crate) fn wait(&mut self) -> Result<()> {
        self.release_all();
        self.barrier();
        self.closed.inspect(|barrier| self.await_end(*barrier));
        self.ledger.check()
    }

    pub(crate) fn await_success(&mut self, task: Handle) -> Result<()> {
        self.release_all();
        self.await_end(task);
        if self.ledger.was_unsuccessful(task.serial) { Err(self.ledger.error()) } else { Ok(()) }
    }

    pub(crate) fn await_writer(&mut self, buffer: u32) -> Result<()> {
        let writer = self.scratch.trackers[buffer as usize].writer;
        writer.map_or(Ok(()), |writer| self.await_success(writer))
    }
}

/// It runs however the generator ends, which is what keeps lent memory from being used too late.
impl Drop for Generator<'_> {
    fn drop(&mut self) {
        self.release_all();
        self.barrier();
        if let Some((empty, _)) = self.open.take() {
            self.hand.ready(empty.node);
        }
        let spares = [Role::Task, Role::Join].map(|role| current(self.spare(role)));
        let outermost = self.closed.filter(|_| self.parent.is_none());
        for task in spares.into_iter().filter(|spare| spare.serial != 0).chain(outermost) {
            self.await_end(task);
        }
        if let Some(parent) = self.parent {
            parent.kept.set(std::mem::take(&mut self.kept));
            // One more arrival is the generator's own, which comes when its outcome is known.
            parent.settle(self.barriers + 1);
        }
        // SAFETY: it is not used again.
        let scratch = unsafe { ManuallyDrop::take(&mut self.scratch) };
        self.hand.shared.scratch.lock().push(scratch);
    }
}

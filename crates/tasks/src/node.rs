//! A slot of the pool: one vertex of the graph, and the edges that lead into it.
//!
//! Nodes live as long as their runtime, so a stale reference is harmless: its serial no longer matches.
//!
//! The fields that are not atomic belong to one thread at a time. They are the generator's from
//! [`Node::begin`] until it gives up its share of `pending`, then read-only, and then belong to whoever
//! takes `pending` to zero, until [`Node::close`].

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use arrayvec::ArrayString;
use cordage_ring::Lock;

use crate::error::Ledger;
use crate::hand::Hand;
use crate::limits::{MAX_INLINE, MAX_NAME};

/// The edges that fit in a node. The last is kept for a join, which takes further predecessors.
pub(crate) const EDGES: usize = 5;
/// What `pending` starts at. The generator counts what it adds by itself, and settles once.
const UNSETTLED: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Runs a closure.
    Task,
    /// Runs a kernel, here or in a remote pool.
    Call,
    /// Runs a generator, and becomes a [`Role::Parent`].
    System,
    /// A system that waits for what it has pushed.
    Parent,
    /// Only waits: for a task's further predecessors, or for the tasks before a barrier.
    Join,
}

/// Runs the node's payload, or without a hand drops it.
pub(crate) type Action = unsafe fn(NodeRef, Option<&mut Hand>) -> Result<(), String>;

#[derive(Clone, Copy, Default)]
pub(crate) struct Properties {
    pub(crate) name: ArrayString<MAX_NAME>,
    pub(crate) priority: i32,
    pub(crate) deadline: Option<Instant>,
    pub(crate) worst_case: Option<Duration>,
}

/// An entry in a predecessor's list. It lives in the successor, which outlasts the list.
#[derive(Clone, Copy)]
struct Edge {
    next: Option<EdgeRef>,
    /// Whether the successor is cancelled if the predecessor does not succeed.
    cancels: bool,
}

type EdgeRef = (NodeRef, u8);

#[derive(Default)]
struct Links {
    successors: Option<NodeRef>,
    edge: u8,
    /// A thread may be asleep until the node finishes.
    watched: bool,
}

#[repr(C, align(16))]
struct Payload([MaybeUninit<u8>; MAX_INLINE]);

/// The first cache line is all that a task without edges, captures or properties touches.
#[repr(C, align(64))]
pub(crate) struct Node {
    links: Lock<Links>,
    /// Zero once it has finished.
    serial: AtomicU64,
    pending: AtomicU64,
    pub(crate) action: Cell<Action>,
    /// The join that waits for it: its barrier, or for a barrier its system.
    pub(crate) group: Cell<Option<NodeRef>>,
    pub(crate) role: Cell<Role>,
    pub(crate) kind: Cell<u8>,
    /// How many systems it is inside.
    pub(crate) depth: Cell<u8>,
    has_properties: Cell<bool>,
    /// Something that it needs has not succeeded.
    doomed: AtomicBool,
    /// It belongs to a generator, and not to the pool.
    pub(crate) spare: bool,

    edges: [Cell<Edge>; EDGES],
    /// The next in a thread's list of nodes that are about to finish.
    pub(crate) next: Cell<Option<NodeRef>>,
    payload: UnsafeCell<Payload>,
    properties: Cell<Properties>,
    /// In a barrier, for its members.
    pub(crate) ledger: Cell<Option<NonNull<Ledger>>>,
    /// In a system: the buffers that it owns.
    pub(crate) kept: Cell<Vec<Box<dyn Send>>>,
}

const _: () = assert!(std::mem::offset_of!(Node, edges) == 64);

// SAFETY: the module's rule gives the cells to one thread at a time, and payloads are `Send`.
unsafe impl Sync for Node {}
// SAFETY: as above.
unsafe impl Send for Node {}

/// A node of a runtime that exists.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct NodeRef(NonNull<Node>);

// SAFETY: it is a shared reference to something that is `Sync`.
unsafe impl Send for NodeRef {}

impl Deref for NodeRef {
    type Target = Node;

    #[inline(always)]
    fn deref(&self) -> &Node {
        // SAFETY: nodes never move, and are freed only after the runtime's threads and runs have ended.
        unsafe { self.0.as_ref() }
    }
}

/// One use of a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handle {
    pub(crate) node: NodeRef,
    pub(crate) serial: u64,
}

impl Handle {
    #[inline]
    pub(crate) fn is_finished(self) -> bool {
        self.node.serial.load(Ordering::Acquire) != self.serial
    }

    /// Makes `successor` wait for it, through that node's edge `index`. False if it has finished.
    #[inline]
    pub(crate) fn precede(self, successor: NodeRef, index: u8, cancels: bool) -> bool {
        let mut links = self.node.links.lock();
        if self.is_finished() {
            return false;
        }
        let next = links.successors.map(|node| (node, links.edge));
        successor.edges[usize::from(index)].set(Edge { next, cancels });
        (links.successors, links.edge) = (Some(successor), index);
        true
    }

    /// Has whoever finishes it wake the threads that are waiting.
    pub(crate) fn watch(self) {
        let mut links = self.node.links.lock();
        links.watched |= !self.is_finished();
    }
}

/// What waits for a node, and whether each is cancelled with it.
pub(crate) struct Successors(Option<EdgeRef>);

impl Iterator for Successors {
    type Item = (NodeRef, bool);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (node, index) = self.0?;
        let edge = node.edges[usize::from(index)].get();
        self.0 = edge.next;
        Some((node, edge.cancels))
    }
}

unsafe fn nothing(_: NodeRef, _: Option<&mut Hand>) -> Result<(), String> {
    Ok(())
}

const fn fits<T>() -> bool {
    size_of::<T>() <= size_of::<Payload>() && align_of::<T>() <= align_of::<Payload>()
}

impl Node {
    pub(crate) fn new(spare: bool) -> Self {
        Self {
            links: Lock::default(),
            serial: 0.into(),
            pending: 0.into(),
            action: Cell::new(nothing),
            group: Cell::new(None),
            role: Cell::new(Role::Join),
            kind: Cell::new(0),
            depth: Cell::new(0),
            has_properties: Cell::new(false),
            doomed: false.into(),
            spare,
            edges: [const { Cell::new(Edge { next: None, cancels: false }) }; EDGES],
            next: Cell::new(None),
            payload: UnsafeCell::new(Payload([MaybeUninit::uninit(); MAX_INLINE])),
            properties: Cell::default(),
            ledger: Cell::new(None),
            kept: Cell::default(),
        }
    }

    /// # Safety
    /// The node stays where it is for as long as its runtime has threads or runs.
    pub(crate) unsafe fn share(&self) -> NodeRef {
        NodeRef(self.into())
    }

    #[inline]
    pub(crate) fn serial(&self) -> u64 {
        self.serial.load(Ordering::Acquire)
    }

    /// Starts a use of a free node.
    #[inline]
    pub(crate) fn begin(&self, serial: u64, role: Role, group: Option<NodeRef>) {
        self.serial.store(serial, Ordering::Release);
        self.doomed.store(false, Ordering::Relaxed);
        self.has_properties.set(false);
        self.group.set(group);
        self.wait_again(role);
    }

    /// Has it wait until [`settle`](Self::settle) has been called, and as many arrivals as that says.
    #[inline]
    pub(crate) fn wait_again(&self, role: Role) {
        self.role.set(role);
        self.pending.store(UNSETTLED, Ordering::Relaxed);
    }

    /// Says how many arrivals it waits for in all. True if they have all come.
    #[inline]
    pub(crate) fn settle(&self, arrivals: u64) -> bool {
        arrivals == 0 || self.arrive(UNSETTLED - arrivals)
    }

    /// True for the last arrival, whose thread then has the node.
    #[inline]
    pub(crate) fn arrive(&self, count: u64) -> bool {
        self.pending.fetch_sub(count, Ordering::AcqRel) == count
    }

    /// Marks it as finished. Returns its successors, oldest first, and whether it was watched.
    #[inline]
    pub(crate) fn close(&self) -> (Successors, bool) {
        let Links { successors, edge, watched } = {
            let mut links = self.links.lock();
            self.serial.store(0, Ordering::Release);
            std::mem::take(&mut *links)
        };
        let (mut rest, mut reversed) = (successors.map(|node| (node, edge)), None);
        while let Some((node, index)) = rest {
            let cell = &node.edges[usize::from(index)];
            rest = cell.replace(Edge { next: reversed, ..cell.get() }).next;
            reversed = Some((node, index));
        }
        (Successors(reversed), watched)
    }

    /// Comes before the caller's arrival at the node, which publishes it.
    #[inline]
    pub(crate) fn doom(&self) {
        self.doomed.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn is_doomed(&self) -> bool {
        self.doomed.load(Ordering::Relaxed)
    }

    /// The ledger of an unfinished task's run.
    pub(crate) fn ledger(&self) -> &Ledger {
        let ledger = self.group.get().and_then(|barrier| barrier.ledger.get());
        // SAFETY: a run keeps its ledger until its barriers have finished, which wait for this node.
        unsafe { ledger.expect("a task belongs to a barrier").as_ref() }
    }

    /// For the generator, and a node that cannot finish meanwhile.
    pub(crate) fn successors(&self) -> Successors {
        let links = self.links.lock();
        Successors(links.successors.map(|node| (node, links.edge)))
    }

    #[inline]
    pub(crate) fn properties(&self) -> Option<Properties> {
        self.has_properties.get().then(|| self.properties.get())
    }

    #[inline]
    pub(crate) fn set_properties(&self, properties: Properties) {
        self.has_properties.set(true);
        self.properties.set(properties);
    }

    /// What errors and traces call it.
    pub(crate) fn name(&self) -> String {
        match self.properties().filter(|properties| !properties.name.is_empty()) {
            Some(properties) => properties.name.to_string(),
            None => format!("#{}", self.serial()),
        }
    }

    /// # Safety
    /// The caller has the node, which holds no payload.
    #[inline]
    pub(crate) unsafe fn store<T>(&self, value: T) {
        // SAFETY: the caller's promise, and what is written fits.
        unsafe {
            match const { fits::<T>() } {
                true => self.payload.get().cast::<T>().write(value),
                false => self.payload.get().cast::<Box<T>>().write(Box::new(value)),
            }
        }
    }

    /// # Safety
    /// The caller has the node, which holds a `T` and then does not.
    #[inline]
    pub(crate) unsafe fn take<T>(&self) -> T {
        // SAFETY: the caller's promise. `store` made the same choice.
        unsafe {
            match const { fits::<T>() } {
                true => self.payload.get().cast::<T>().read(),
                false => *self.payload.get().cast::<Box<T>>().read(),
            }
        }
    }

    /// Starts to fetch its first line, which another core has probably written.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        cordage_ring::prefetch::<true>(self);
    }
}

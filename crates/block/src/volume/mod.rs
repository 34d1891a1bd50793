//! A volume, as its server sees it: stripes and replicas over stores that come and go.
//!
//! These rules keep a stale replica from being believed. `docs/block-format.md` says why they suffice.
//!
//! - A write is acknowledged only when every member that the record calls current has it.
//! - While the record is being changed, the gate is shut and nothing is sent for clients.
//! - A new record keeps a *trusted* member for each stripe: one that was current in the last record
//!   that all of its members stored, and in each that has been sent since.
//! - A server starts only when it has claimed every current member of the newest record.

mod copy;
mod io;
mod members;
pub(crate) mod open;
mod settle;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use crate::blocks::{Span, Sum};
use crate::locks::Locks;
use crate::record::{Epoch, Member, Record, Shape};
use crate::report::{Progress, Scrub, State, Status, StoreState, StoreStatus};
use crate::tasks::Signal;
use crate::world::{End, Link, World};

/// Why a client's request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// No replica has a block intact.
    Corrupt,
    /// The stores have been away for too long, or the server has stopped.
    Unavailable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Away,
    /// It has been claimed, and is sent nothing yet.
    Returned,
    /// It takes writes, while what it has missed is copied to it.
    Copying,
    /// It waits for a record that calls it current.
    Copied,
    Current,
}

/// A member, and the link to it.
struct Peer {
    store: String,
    stripes: u16,
    replaces: RefCell<Option<String>>,
    link: RefCell<Option<Rc<Link>>>,
    standing: Cell<Standing>,
    trusted: Cell<bool>,
    /// The last flush that it had seen when it was claimed.
    stamp: Cell<Epoch>,
    /// Why it is away.
    absence: RefCell<String>,
    progress: Cell<Progress>,
    /// The bytes that have been copied to it since it returned.
    copied: Cell<u64>,
}

/// A member with the link that it had at some moment.
#[derive(Clone)]
struct Contact {
    peer: Rc<Peer>,
    link: Rc<Link>,
}

impl Peer {
    fn new(member: &Member) -> Rc<Self> {
        Rc::new(Self {
            store: member.store.clone(),
            stripes: member.stripes,
            replaces: member.replaces.clone().into(),
            link: None.into(),
            standing: Standing::Away.into(),
            trusted: member.current.into(),
            stamp: Cell::default(),
            absence: RefCell::default(),
            progress: Cell::default(),
            copied: Cell::new(0),
        })
    }

    fn holds(&self, stripe: u32) -> bool {
        self.stripes >> stripe & 1 == 1
    }

    fn contact(self: &Rc<Self>) -> Option<Contact> {
        Some(Contact { peer: self.clone(), link: self.link.borrow().clone()? })
    }
}

/// The acknowledged writes that are not known to be durable, as each block's checksum. A store that
/// returns to a stripe which has no other is tested against them.
#[derive(Default)]
struct Unflushed {
    fresh: HashMap<u32, Sum>,
    /// Those that the flush under way covers.
    flushing: HashMap<u32, Sum>,
    /// Writes that were cut short, and may have taken the place of the above.
    doubtful: HashSet<(u32, Sum)>,
    /// When the first of `fresh` was written.
    since: Duration,
    /// How many writes have been acknowledged, and how many of them are durable.
    written: u64,
    durable: u64,
    in_flush: bool,
}

pub(crate) struct Volume {
    pub world: Rc<World>,
    pub shape: Shape,
    /// The tenant, as the stores name it.
    pub owner: String,
    /// The last record that all of its current members have stored.
    record: RefCell<Record>,
    /// Whether a later one has been sent.
    proposed: Cell<bool>,
    /// What the record should say of the cache.
    cache: Cell<Option<u64>>,
    peers: RefCell<Vec<Rc<Peer>>>,
    /// The replaced members that are still being seen off.
    leaving: RefCell<Vec<String>>,
    /// The last epoch that has been given to a record or a flush.
    epoch: Cell<Epoch>,
    /// The last flush that all current members have done.
    flushed: Cell<Epoch>,
    unflushed: RefCell<Unflushed>,
    /// Whether clients' requests may be sent, and how often that has ceased.
    gate: Cell<bool>,
    shuttings: Cell<u64>,
    /// Since when a stripe has had no store, and how long requests wait for one.
    stranded_since: Cell<Option<Duration>>,
    patience: Duration,
    stopped: RefCell<Option<String>>,
    /// Raised when any of the above changes, but for the unflushed writes.
    changes: Signal,
    flushes: Signal,
    locks: Locks,
    repaired: Cell<u64>,
    scrub: Cell<Option<Scrub>>,
}

impl Volume {
    pub fn id(&self) -> u64 {
        self.record.borrow().id
    }

    /// The write-back cache that may hold writes which the stores lack.
    pub fn recorded_cache(&self) -> Option<u64> {
        self.record.borrow().cache
    }

    /// The same, as it is to be recorded.
    pub fn wanted_cache(&self) -> Option<u64> {
        self.cache.get()
    }

    pub fn record(&self) -> Record {
        self.record.borrow().clone()
    }

    /// Why it is no longer served, if that is so.
    pub fn stopped(&self) -> Option<String> {
        self.stopped.borrow().clone()
    }

    pub fn stop(&self, why: String) {
        self.stopped.borrow_mut().get_or_insert(why);
        self.shut_gate();
    }

    fn shut_gate(&self) {
        self.gate.set(false);
        self.shuttings.set(self.shuttings.get() + 1);
        self.changes.raise();
    }

    /// Waits for the gate. The caller sends what it has to before it waits for anything else.
    pub async fn pass_gate(&self) -> Result<(), Fault> {
        let is_late = |since| self.world.tasks.now() >= since + self.patience;
        let hopeless =
            || self.stopped.borrow().is_some() || self.stranded_since.get().is_some_and(is_late);
        self.changes.until(|| self.gate.get() || hopeless()).await;
        if self.gate.get() { Ok(()) } else { Err(Fault::Unavailable) }
    }

    /// Takes in the links that have ended. Whoever sees a call fail does this before trying again.
    fn note_losses(&self) {
        for peer in self.peers.borrow().iter() {
            let Some(end) = peer.contact().and_then(|contact| contact.link.end()) else { continue };
            peer.link.take();
            if peer.standing.replace(Standing::Away) == Standing::Current {
                self.shut_gate();
            }
            self.note_absence(peer, &end);
            self.changes.raise();
        }
    }

    fn note_absence(&self, peer: &Peer, end: &End) {
        if *end == End::Fenced {
            return self.stop(end.to_string());
        }
        if peer.absence.replace(end.to_string()) != end.to_string() {
            self.world.log(format!("store {} is away: {end}", peer.store));
        }
    }

    fn contacts(&self, wanted: impl Fn(&Peer) -> bool) -> Vec<Contact> {
        self.peers.borrow().iter().filter(|peer| wanted(peer)).filter_map(Peer::contact).collect()
    }

    /// The members that have a unit and may be read.
    fn readers(&self, unit: u32) -> Vec<Contact> {
        let stripe = self.shape.stripe_of(unit);
        self.contacts(|peer| peer.holds(stripe) && peer.standing.get() == Standing::Current)
    }

    fn covers(&self, wanted: impl Fn(&Peer) -> bool) -> bool {
        let peers = self.peers.borrow();
        let held =
            peers.iter().filter(|peer| wanted(peer)).fold(0, |held, peer| held | peer.stripes);
        held == self.shape.all_stripes()
    }

    /// Where blocks of the volume lie on a member.
    fn locate(&self, contact: &Contact, span: Span) -> Span {
        Span { unit: self.shape.in_replica(contact.peer.stripes, span.unit), ..span }
    }

    fn next_epoch(&self) -> Epoch {
        self.epoch.set(Epoch { count: self.epoch.get().count + 1, ..self.epoch.get() });
        self.epoch.get()
    }

    pub fn status(&self) -> Status {
        let store = |peer: &Rc<Peer>| {
            let state = match peer.standing.get() {
                Standing::Away => StoreState::Away,
                Standing::Current => StoreState::Current,
                Standing::Returned if !self.gate.get() && !peer.trusted.get() => StoreState::Stale,
                _ => StoreState::Copying,
            };
            StoreStatus {
                name: peer.store.clone(),
                state,
                reason: (state == StoreState::Away).then(|| peer.absence.borrow().clone()),
                replaces: peer.replaces.borrow().clone(),
                progress: (state == StoreState::Copying).then(|| peer.progress.get()),
                copied_bytes: peer.copied.get(),
            }
        };
        let mut stores: Vec<_> = self.peers.borrow().iter().map(store).collect();
        stores.extend(
            self.leaving.borrow().iter().map(|name| StoreStatus::new(name, StoreState::Leaving)),
        );
        let is_settled =
            |one: &StoreStatus| one.state == StoreState::Current && one.replaces.is_none();
        let state = match () {
            () if self.stranded_since.get().is_some() => State::Unavailable,
            () if stores.iter().all(is_settled) => State::Healthy,
            () => State::Degraded,
        };
        Status {
            served: true,
            repaired_blocks: self.repaired.get(),
            scrub: self.scrub.get(),
            ..Status::new(&self.record.borrow(), state, stores)
        }
    }
}

//! One direction between two endpoints.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use cordage_policy::Crossing;
use cordage_ring::gate::{Delivery, Outcome, Staging};
use cordage_ring::{Segment, Shared};
use zerocopy::{Immutable, IntoBytes};

use crate::kernel::{self, Code};

/// `gate_state` in `bpf/link.h`: the words that neither end can reach.
#[repr(C)]
pub(crate) struct State {
    lock: AtomicU64,
    ended: AtomicU64,
    revoked: AtomicU64,
    taken: AtomicU64,
    head: AtomicU64,
    limit: AtomicU64,
    rung: AtomicU64,
    pub(crate) clock: AtomicU64,
    run: AtomicU64,
}

// SAFETY: it is `repr(C)` and holds only atomics.
unsafe impl Shared for State {}

impl State {
    pub(crate) fn revoke(&self) {
        self.revoked.store(1, SeqCst);
    }
}

/// `gate_settings` in `bpf/link.h`.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Settings {
    crossing: [u32; 4],
    source_lid: u32,
    pub(crate) has_function: u32,
}

impl Settings {
    pub(crate) fn new(crossing: &Crossing, source_lid: u16) -> Self {
        Self { crossing: words(crossing), source_lid: source_lid.into(), has_function: 0 }
    }
}

pub(crate) fn words(crossing: &Crossing) -> [u32; 4] {
    [crossing.source_slot, crossing.source_id, crossing.destination_slot, crossing.destination_id]
}

/// What a link's program is bound to, besides the tables.
pub(crate) struct Maps {
    pub(crate) state: OwnedFd,
    pub(crate) staging: OwnedFd,
    pub(crate) delivery: OwnedFd,
    pub(crate) bell: OwnedFd,
}

impl Maps {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            state: kernel::array("cordage_state", size_of::<State>())?,
            staging: kernel::array("cordage_staging", size_of::<Staging>())?,
            delivery: kernel::array("cordage_ring", size_of::<Delivery>())?,
            bell: kernel::bell()?,
        })
    }
}

/// A link through the gate. Dropping it revokes it.
pub struct Link {
    program: OwnedFd,
    pub(crate) maps: Maps,
    pub(crate) state: Arc<Segment<State>>,
    staging: Segment<Staging>,
    delivery: Segment<Delivery>,
}

impl Link {
    pub(crate) fn new(code: &Code, settings: Settings) -> io::Result<Self> {
        let maps = Maps::new()?;
        Ok(Self {
            program: code.load(&maps, settings)?,
            state: Arc::new(Segment::open_array(maps.state.as_fd())?),
            staging: Staging::create(maps.staging.as_fd())?,
            delivery: Delivery::create(maps.delivery.as_fd())?,
            maps,
        })
    }

    /// For the sender alone: the program and the staging ring, as
    /// [`Sender::new`](cordage_ring::gate::Sender::new) takes them.
    pub fn sender_fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.program.as_fd(), self.maps.staging.as_fd()]
    }

    /// For the receiver alone: the ring and the bell, as
    /// [`Receiver::new`](cordage_ring::gate::Receiver::new) takes them.
    pub fn receiver_fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.maps.delivery.as_fd(), self.maps.bell.as_fd()]
    }

    /// Ends the link for good. A call that is under way finishes its batch.
    pub fn revoke(&self) {
        self.state.revoke();
    }

    /// Whether the link is demoted, broken or revoked, and its last record has been delivered.
    pub fn is_closed(&self) -> bool {
        // A caller takes the lock before it looks at `revoked`, so one of us sees the other.
        self.has_ended() && self.state.lock.load(SeqCst) == 0
    }

    /// Whether it was closed because one of its ends wrote something impossible.
    pub fn is_broken(&self) -> bool {
        Outcome::decode(self.state.ended.load(SeqCst) as u32) == Outcome::Broken
    }

    /// Whether records are staged and may yet pass, or delivered and unread. Either end can make
    /// this true for as long as it likes.
    pub fn is_holding(&self) -> bool {
        // In the order in which a record moves, so that one on its way is not missed.
        (!self.has_ended() && self.staging.has_record(self.state.taken.load(SeqCst)))
            || self.state.head.load(SeqCst) != self.delivery.released()
    }

    /// The bytes delivered so far, padding included. It stands still while the link is unused.
    pub fn delivered(&self) -> u64 {
        self.state.head.load(SeqCst)
    }

    /// How many of them the receiver says that it has read.
    pub fn released(&self) -> u64 {
        self.delivery.released()
    }

    fn has_ended(&self) -> bool {
        self.state.revoked.load(SeqCst) != 0 || self.state.ended.load(SeqCst) != 0
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.revoke();
    }
}

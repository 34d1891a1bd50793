//! An endpoint's segment: the rings that it reads, and what it shows of itself.
//!
//! Under a daemon an endpoint has a second, its outbox, which the daemon reads. There a ring's owner is
//! the endpoint that its frames are for.
//!
//! The file is sparse. Only the head has memory from the start; every other part is reserved before
//! anybody is told that it exists.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use cordage_ring::{Attention, Control, Pulse, Ring, Segment, Shared};
use cordage_transport::{Access, Attributes, Counter, Mtu, Service, State};

use crate::bitmap::{self, Bitmap};
use crate::calls::Quota;
use crate::directory::BLOCK;
use crate::introductions::Introductions;
use crate::latency::{Lasting, Recent};
use crate::pool::Pool;
use crate::verdict::Verdict;
use crate::{EndpointId, MAGIC};

pub const MAX_QUEUE_PAIRS: u32 = 1 << 17;
pub const LANES: usize = bitmap::BITS;
pub const LANE_BYTES: usize = 8 << 10;
pub const DEDICATED: usize = 16;
/// The gates into one endpoint.
pub const GATES: usize = 16;
pub const DEDICATED_BYTES: usize = 512 << 10;
/// Regions with a higher index are reached through the link alone.
const PUBLISHED_KEYS: usize = 1 << 16;
pub const MAX_BLOCKS: usize = (MAX_QUEUE_PAIRS / BLOCK) as usize;
const _: () = assert!(DEDICATED + GATES <= 32);

#[repr(C)]
pub struct Inbox {
    pub head: Head,
    pub lanes: [Lane; LANES],
    /// Only an outbox has any.
    pub introductions: Introductions,
    pub dedicated: [Dedicated; DEDICATED],
    pub bulletin: crate::status::bulletin::Bulletin,
    pub keys: [SharedGrant; PUBLISHED_KEYS],
    pub records: [Record; MAX_QUEUE_PAIRS as usize],
}

// SAFETY: `repr(C)`, and atomics only.
unsafe impl Shared for Inbox {}

#[repr(C)]
pub struct Head {
    /// Written last.
    pub magic: AtomicU64,
    pub pulse: Pulse,
    /// In the process's own PID namespace.
    pub pid: AtomicU32,
    pub name: [AtomicU64; 2],
    /// Its port's. A daemon goes by its own record of it.
    pub lid: AtomicU32,
    /// A random number, and its address in the process's private memory; zero if shortcuts are off.
    pub cookie: AtomicU64,
    pub cookie_address: AtomicU64,
    /// How many keys and records have memory.
    pub key_count: AtomicU32,
    pub record_count: AtomicU32,
    /// In an outbox: one more than the number of the core on which the application last polled in vain.
    pub core: AtomicU32,
    /// How many lanes have ever been claimed.
    pub lane_count: AtomicU32,
    /// Set before the endpoint first publishes a name.
    pub has_names: AtomicU32,
    /// Set by the daemon: it has news, and the tenant has a quota that must be asked about.
    pub news: AtomicU32,
    pub metered: AtomicU32,
    /// Without a daemon, its control group's place in the directory.
    pub cgroup: AtomicU32,
    pub faults: crate::board::Standing,
    usage: [AtomicU64; 2],
    /// The counts of its queue pairs that no longer exist.
    pub retired: Counts,
    /// That of all its queue pairs, past and present.
    pub latency: Lasting,
    pub pool: Pool,
    pub attention: Attention,
    pub lookouts: Lookouts,
    /// The lanes that may have something to read.
    pub marks: Bitmap,
    /// The endpoint's blocks of queue pair numbers, in the order of their records.
    pub blocks: [AtomicU32; MAX_BLOCKS],
    /// Who writes each ring. A sender claims one by compare-and-swap, and the reader frees it.
    pub lane_owners: [AtomicU32; LANES],
    pub dedicated_owners: [AtomicU32; DEDICATED],
    pub dedicated_controls: [Control; DEDICATED],
    /// For each lane, the queue pair and key that its owner is copying through, or zero.
    pub copying: [AtomicU64; LANES],
    pub card: crate::status::card::Name,
    /// How many bulletins have been posted.
    pub edition: AtomicU32,
    /// Raised before the endpoint waits for announced copies. Zero means that it keeps no such count.
    pub revocations: AtomicU32,
}

// The last field is in what an earlier release has as padding.
const _: () = assert!(!std::mem::offset_of!(Head, revocations).is_multiple_of(64));

/// The threads of the application that are polling for a connection event.
#[repr(C, align(64))]
pub struct Lookouts(pub AtomicU32);

#[repr(C)]
pub struct Lane {
    pub control: Control,
    pub data: [AtomicU64; LANE_BYTES / 8],
}

#[repr(C, align(4096))]
pub struct Dedicated(pub [AtomicU64; DEDICATED_BYTES / 8]);

impl Dedicated {
    /// Takes the page faults of a ring that has just been claimed, away from the data path.
    pub fn touch(&self) {
        self.0.iter().step_by(4096 / 8).for_each(|word| word.store(0, Ordering::Relaxed));
    }
}

/// A region, for those who read it without a lock. The rest is stable while `key` is not zero.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct SharedGrant {
    pub key: AtomicU32,
    pub domain: AtomicU32,
    pub access: AtomicU32,
    pub descriptor: AtomicU32,
    pub start: AtomicU64,
    pub len: AtomicU64,
    pub address: AtomicU64,
    /// Zero, unless it lies in a memory file that peers can map: the one that the process has open as
    /// `descriptor`, and mapped at `base`.
    pub token: AtomicU64,
    pub base: AtomicU64,
}

/// The counts in a record beyond the transport's.
#[derive(Clone, Copy)]
pub enum Extra {
    /// This queue pair's requests that took the shortcut.
    Shortcuts = Counter::COUNT as isize,
    /// The peer's, which the peer counts here.
    Served,
    BytesAccepted,
    BytesReturned,
}

pub const COUNTS: usize = Extra::BytesReturned as usize + 1;

/// Traffic, by [`Counter`] and [`Extra`].
#[repr(transparent)]
pub struct Counts(pub [AtomicU64; COUNTS]);

impl Counts {
    /// Moves `other`'s counts here.
    pub fn absorb(&self, other: &Self) {
        for (total, count) in self.0.iter().zip(&other.0) {
            if count.load(Ordering::Relaxed) != 0 {
                total.fetch_add(count.swap(0, Ordering::Relaxed), Ordering::Relaxed);
            }
        }
    }
}

/// A record's `ack` before the connection has one.
const NO_ACK: u32 = u32::MAX;

/// A queue pair, as `cordage status` and its peer see it.
#[repr(C, align(64))]
pub struct Record {
    /// Zero if the record is unused.
    pub number: AtomicU32,
    pub domain: AtomicU32,
    /// [`Connection`], in one word so that it changes at once.
    connection: AtomicU64,
    pub xrc_domain: AtomicU64,
    pub peer_lid: AtomicU32,
    /// The acknowledgement that the responder owes or has sent.
    pub ack: AtomicU32,
    pub counts: Counts,
    pub verdict: Verdict,
    pub latency: Recent,
}

/// What decides whether a peer's request is carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub service: Service,
    pub state: State,
    pub access: Access,
    pub mtu: Mtu,
    pub rnr_timer: u8,
    pub max_peer_reads: u8,
    pub peer_qp: u32,
}

impl Record {
    pub fn show(&self, service: Service, attributes: &Attributes) {
        if attributes.state == State::Reset {
            self.ack.store(NO_ACK, Ordering::Relaxed);
        }
        let [peer0, peer1, peer2, _] = attributes.peer_qp.to_le_bytes();
        let bytes = [
            (service as u8) << 4 | attributes.state as u8,
            (attributes.mtu as u8) << 4 | attributes.access.bits() as u8 & 0xf,
            attributes.rnr_timer,
            attributes.max_peer_reads,
            peer0,
            peer1,
            peer2,
            0,
        ];
        self.peer_lid.store(attributes.address.lid.into(), Ordering::Relaxed);
        self.connection.store(u64::from_le_bytes(bytes), Ordering::Release);
    }

    pub fn connection(&self) -> Option<Connection> {
        let word = self.connection.load(Ordering::Acquire);
        let [kind, path, rnr_timer, max_peer_reads, ..] = word.to_le_bytes();
        Some(Connection {
            service: Service::from_code((kind >> 4).into())?,
            state: State::from_code((kind & 0xf).into())?,
            access: Access::from_bits_truncate((path & 0xf).into()),
            mtu: Mtu::from_code((path >> 4).into())?,
            rnr_timer,
            max_peer_reads,
            peer_qp: (word >> 32) as u32,
        })
    }

    /// The acknowledgement, while the responder would still send it if it were asked again.
    pub fn standing_ack(&self) -> Option<u32> {
        let receives = self.connection().is_some_and(|connection| connection.state.receives());
        Some(self.ack.load(Ordering::Acquire)).filter(|ack| receives && *ack != NO_ACK)
    }

    pub fn count_of(&self, counter: Counter) -> u64 {
        self.counts.0[counter as usize].load(Ordering::Relaxed)
    }

    /// Adds to a count that has one writer at a time.
    #[inline]
    pub fn count(&self, index: usize, amount: u64) {
        let count = &self.counts.0[index];
        count.store(count.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Relaxed);
    }
}

impl Inbox {
    /// Makes the inbox known as complete.
    pub fn seal(&self) {
        self.head.magic.store(MAGIC, Ordering::Release);
    }

    /// The process's name when it attached. It may hold any character.
    pub fn name(&self) -> String {
        let name =
            self.head.name.iter().flat_map(|half| half.load(Ordering::Relaxed).to_le_bytes());
        String::from_utf8_lossy(&name.take_while(|byte| *byte != 0).collect::<Vec<_>>())
            .into_owned()
    }

    /// The records that have memory.
    pub fn records(&self) -> &[Record] {
        &self.records
            [..self.records.len().min(self.head.record_count.load(Ordering::Acquire) as usize)]
    }

    /// What the endpoint uses of a quota.
    pub fn usage(&self, quota: Quota) -> &AtomicU64 {
        &self.head.usage[quota as usize]
    }

    pub fn claim_lane(&self, owner: EndpointId) -> Option<usize> {
        let lane = claim(&self.head.lane_owners, owner)?;
        self.head.lane_count.fetch_max(lane as u32 + 1, Ordering::AcqRel);
        Some(lane)
    }

    /// The lanes that are claimed, and by whom.
    pub fn senders(&self) -> impl Iterator<Item = (usize, EndpointId)> {
        let owners = self
            .head
            .lane_owners
            .iter()
            .take(self.head.lane_count.load(Ordering::Acquire) as usize);
        owners.enumerate().filter_map(|(lane, owner)| {
            Some((lane, EndpointId::new(owner.load(Ordering::Acquire))?))
        })
    }

    /// Where the record of one of the endpoint's queue pair numbers is.
    #[inline]
    pub fn record_index(&self, number: u32) -> Option<usize> {
        let blocks = self.head.blocks.iter().map(|block| block.load(Ordering::Acquire));
        let place =
            blocks.take_while(|block| *block != 0).position(|block| block == number / BLOCK)?;
        Some(place * BLOCK as usize + (number % BLOCK) as usize)
    }

    /// The record of the queue pair `number`, if it exists and its peer is `peer_qp`.
    pub fn connected(&self, number: u32, peer_qp: u32) -> Option<(&Record, Connection)> {
        let record = self.records().get(self.record_index(number)?)?;
        let connection = record.connection().filter(|connection| connection.peer_qp == peer_qp)?;
        (record.number.load(Ordering::Acquire) == number).then_some((record, connection))
    }
}

/// Claims a free place among `owners`.
pub fn claim(owners: &[AtomicU32], id: EndpointId) -> Option<usize> {
    owners.iter().position(|owner| {
        owner.load(Ordering::Relaxed) == 0
            && owner.compare_exchange(0, id.get(), Ordering::AcqRel, Ordering::Relaxed).is_ok()
    })
}

pub fn lane_ring(inbox: &Arc<Segment<Inbox>>, lane: usize) -> Ring {
    Ring::new(inbox.clone(), |inbox| (&inbox.lanes[lane].control, &inbox.lanes[lane].data))
}

pub fn dedicated_ring(inbox: &Arc<Segment<Inbox>>, slot: usize) -> Ring {
    Ring::new(inbox.clone(), |inbox| {
        (&inbox.head.dedicated_controls[slot], &inbox.dedicated[slot].0)
    })
}

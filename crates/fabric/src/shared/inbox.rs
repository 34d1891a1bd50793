//! An endpoint's segment: the rings that it reads, and what it shows of itself.
//!
//! The file is sparse. Only the head has memory from the start; every other part is reserved before
//! anybody is told that it exists.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use cordage_ring::{Attention, Control, Pulse, Ring, Segment, Shared};
use cordage_transport::{Access, Attributes, Counter, Mtu, Service, State};

use super::directory::BLOCK;
use super::{EndpointId, MAGIC};
use crate::bitmap::{self, Bitmap};
use crate::limits::{MAX_PEERS, MAX_QUEUE_PAIRS};

pub(crate) const LANES: usize = bitmap::BITS;
pub(crate) const LANE_BYTES: usize = 8 << 10;
pub(crate) const DEDICATED: usize = 16;
pub(crate) const DEDICATED_BYTES: usize = 512 << 10;
/// Regions with a higher index are reached through the link alone.
pub(crate) const PUBLISHED_KEYS: usize = 1 << 16;
pub(crate) const MAX_BLOCKS: usize = (MAX_QUEUE_PAIRS / BLOCK) as usize;
// An endpoint is one of its own peers.
const _: () = assert!(MAX_PEERS as usize + 1 == LANES && DEDICATED <= 32);

#[repr(C)]
pub(crate) struct Inbox {
    pub(crate) head: Head,
    pub(crate) lanes: [Lane; LANES],
    pub(crate) dedicated: [Dedicated; DEDICATED],
    pub(crate) keys: [PublishedKey; PUBLISHED_KEYS],
    pub(crate) records: [Record; MAX_QUEUE_PAIRS as usize],
}

// SAFETY: `repr(C)`, and atomics only.
unsafe impl Shared for Inbox {}

#[repr(C)]
pub(crate) struct Head {
    /// Written last.
    pub(crate) magic: AtomicU64,
    pub(crate) pulse: Pulse,
    /// In the process's own PID namespace.
    pub(crate) pid: AtomicU32,
    pub(crate) name: [AtomicU64; 2],
    /// A random number, and its address in the process's private memory; zero if shortcuts are off.
    pub(crate) cookie: AtomicU64,
    pub(crate) cookie_address: AtomicU64,
    /// How many keys and records have memory.
    pub(crate) key_count: AtomicU32,
    pub(crate) record_count: AtomicU32,
    /// How many lanes have ever been claimed.
    pub(crate) lane_count: AtomicU32,
    /// Set before the endpoint first publishes a name.
    pub(crate) has_names: AtomicU32,
    /// Set by whoever adds the ended endpoint's counts to the fabric's totals.
    pub(crate) counted: AtomicU32,
    pub(crate) attention: Attention,
    /// The lanes that may have something to read.
    pub(crate) marks: Bitmap,
    /// The endpoint's blocks of queue pair numbers, in the order of their records.
    pub(crate) blocks: [AtomicU32; MAX_BLOCKS],
    /// Who writes each ring. A sender claims one by compare-and-swap, and the reader frees it.
    pub(crate) lane_owners: [AtomicU32; LANES],
    pub(crate) dedicated_owners: [AtomicU32; DEDICATED],
    pub(crate) dedicated_controls: [Control; DEDICATED],
    /// For each lane, the queue pair and key that its owner is copying through, or zero.
    pub(crate) copying: [AtomicU64; LANES],
}

#[repr(C)]
pub(crate) struct Lane {
    pub(crate) control: Control,
    pub(crate) data: [AtomicU64; LANE_BYTES / 8],
}

#[repr(C, align(4096))]
pub(crate) struct Dedicated(pub(crate) [AtomicU64; DEDICATED_BYTES / 8]);

/// A region, as initiators of the shortcut see it. The rest is stable while `key` is not zero.
#[repr(C)]
pub(crate) struct PublishedKey {
    pub(crate) key: AtomicU32,
    pub(crate) domain: AtomicU32,
    pub(crate) access: AtomicU32,
    pub(crate) start: AtomicU64,
    pub(crate) len: AtomicU64,
    pub(crate) address: AtomicU64,
}

/// The counts in a record beyond the transport's.
#[derive(Clone, Copy)]
pub(crate) enum Extra {
    /// This queue pair's requests that took the shortcut.
    Shortcuts = Counter::COUNT as isize,
    /// The peer's, which the peer counts here.
    Served,
    BytesAccepted,
    BytesReturned,
}

pub(crate) const COUNTS: usize = Extra::BytesReturned as usize + 1;
/// A record's `ack` before the connection has one.
const NO_ACK: u32 = u32::MAX;

/// A queue pair, as `cordage status` and its peer see it.
#[repr(C, align(64))]
pub(crate) struct Record {
    /// Zero if the record is unused.
    pub(crate) number: AtomicU32,
    pub(crate) domain: AtomicU32,
    /// [`Connection`], in one word so that it changes at once.
    connection: AtomicU64,
    pub(crate) xrc_domain: AtomicU64,
    pub(crate) peer_lid: AtomicU32,
    /// The acknowledgement that the responder owes or has sent.
    pub(crate) ack: AtomicU32,
    pub(crate) counts: [AtomicU64; COUNTS],
}

/// What decides whether a peer's request is carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Connection {
    pub(crate) service: Service,
    pub(crate) state: State,
    pub(crate) access: Access,
    pub(crate) mtu: Mtu,
    pub(crate) rnr_timer: u8,
    pub(crate) max_peer_reads: u8,
    pub(crate) peer_qp: u32,
}

impl Record {
    pub(crate) fn show(&self, service: Service, attributes: &Attributes) {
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

    pub(crate) fn connection(&self) -> Option<Connection> {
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
    pub(crate) fn standing_ack(&self) -> Option<u32> {
        let receives = self.connection().is_some_and(|connection| connection.state.receives());
        Some(self.ack.load(Ordering::Acquire)).filter(|ack| receives && *ack != NO_ACK)
    }

    /// Adds to a count that has one writer at a time.
    #[inline]
    pub(crate) fn count(&self, index: usize, amount: u64) {
        let count = &self.counts[index];
        count.store(count.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Relaxed);
    }
}

impl Inbox {
    /// Makes the inbox known as complete.
    pub(crate) fn seal(&self) {
        self.head.magic.store(MAGIC, Ordering::Release);
    }

    /// The records that have memory.
    pub(crate) fn records(&self) -> &[Record] {
        &self.records
            [..self.records.len().min(self.head.record_count.load(Ordering::Acquire) as usize)]
    }

    /// The lanes that are claimed, and by whom.
    pub(crate) fn senders(&self) -> impl Iterator<Item = (usize, EndpointId)> {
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
    pub(crate) fn record_index(&self, number: u32) -> Option<usize> {
        let blocks = self.head.blocks.iter().map(|block| block.load(Ordering::Acquire));
        let place =
            blocks.take_while(|block| *block != 0).position(|block| block == number / BLOCK)?;
        Some(place * BLOCK as usize + (number % BLOCK) as usize)
    }

    /// The record of the queue pair `number`, if it exists and its peer is `peer_qp`.
    pub(crate) fn connected(&self, number: u32, peer_qp: u32) -> Option<(&Record, Connection)> {
        let record = self.records().get(self.record_index(number)?)?;
        let connection = record.connection().filter(|connection| connection.peer_qp == peer_qp)?;
        (record.number.load(Ordering::Acquire) == number).then_some((record, connection))
    }
}

/// Claims a free place among `owners`.
pub(crate) fn claim(owners: &[AtomicU32], id: EndpointId) -> Option<usize> {
    owners.iter().position(|owner| {
        owner.load(Ordering::Relaxed) == 0
            && owner.compare_exchange(0, id.get(), Ordering::AcqRel, Ordering::Relaxed).is_ok()
    })
}

pub(crate) fn lane_ring(inbox: &Arc<Segment<Inbox>>, lane: usize) -> Ring {
    Ring::new(inbox.clone(), |inbox| (&inbox.lanes[lane].control, &inbox.lanes[lane].data))
}

pub(crate) fn dedicated_ring(inbox: &Arc<Segment<Inbox>>, slot: usize) -> Ring {
    Ring::new(inbox.clone(), |inbox| {
        (&inbox.head.dedicated_controls[slot], &inbox.dedicated[slot].0)
    })
}

//! The fabric's tables, which are read without a call or a lock.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use cordage_ring::Shared;
use cordage_transport::frame::MASK_24;

use crate::EndpointId;
use crate::abroad::Abroad;
use crate::cgroup::Cgroups;
use crate::mailbox::Mailroom;
use crate::names::Names;
use crate::ports::{self, DEFAULT_LID, HostName, MAX_DEVICES, VirtualHosts};

/// Queue pair numbers are handed out in blocks of this many.
pub const BLOCK: u32 = 1024;
pub const BLOCKS: usize = (MASK_24 / BLOCK) as usize + 1;

#[repr(C)]
pub struct Directory {
    pub magic: AtomicU64,
    last_endpoint: AtomicU32,
    last_block: AtomicU32,
    /// The real host's LID, or zero for the default.
    lid: AtomicU32,
    /// The counts of endpoints that have ended. A daemon keeps these to itself, by tenant.
    pub cgroups: Cgroups,
    /// Each block's endpoint. The first and the last block hold special numbers and stay free.
    owners: [AtomicU32; BLOCKS],
    pub names: Names,
    pub virtual_hosts: VirtualHosts,
    pub abroad: Abroad,
    /// Unlike the rest it is sparse, so it comes last. A daemon's is not used.
    pub mailroom: Mailroom,
}

// SAFETY: `repr(C)`, and atomics only.
unsafe impl Shared for Directory {}

impl Directory {
    /// The LID of the real host's first device.
    pub fn lid(&self) -> u16 {
        (self.lid.load(Ordering::Relaxed) as u16).max(DEFAULT_LID)
    }

    /// For the daemon, before anybody joins.
    pub fn set_lid(&self, lid: u16) {
        self.lid.store(lid.into(), Ordering::Relaxed);
    }

    /// For a daemon in a cluster: starts the blocks anywhere, so that a queue pair number from before its
    /// restart is unlikely to name anything.
    pub fn start_blocks_at(&self, seed: u32) {
        self.last_block.store(seed % BLOCKS as u32, Ordering::Relaxed);
    }

    /// Whether the endpoints that have this LID are in this directory.
    pub fn is_local(&self, lid: u16) -> bool {
        lid == self.lid() || ports::VIRTUAL.contains(&lid)
    }

    /// The LID of a device of the real host, or of a virtual one that has been claimed.
    pub fn lid_of(&self, host: Option<&HostName>, device: u8) -> Option<u16> {
        match (host.map_or(Some(0), |name| self.virtual_hosts.find(name))?, device) {
            (0, 0) => Some(self.lid()),
            (host, _) => (device < MAX_DEVICES).then(|| ports::virtual_lid(host, device)),
        }
    }

    pub fn next_endpoint(&self) -> EndpointId {
        loop {
            let next = self.last_endpoint.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
            if let Some(id) = EndpointId::new(next & !EndpointId::PROXY) {
                return id;
            }
        }
    }

    /// The endpoint that has a queue pair number.
    #[inline]
    pub fn owner(&self, number: u32) -> Option<EndpointId> {
        EndpointId::new(self.owners.get((number / BLOCK) as usize)?.load(Ordering::Acquire))
    }

    /// Claims the next free block. Taking them in rotation keeps a dead process's numbers unused for
    /// as long as possible.
    pub fn claim_block(&self, id: EndpointId) -> Option<u32> {
        let next = |_| 1 + self.last_block.fetch_add(1, Ordering::Relaxed) % (BLOCKS as u32 - 2);
        (0..2 * BLOCKS).map(next).find(|block| {
            let owner = &self.owners[*block as usize];
            owner.compare_exchange(0, id.get(), Ordering::AcqRel, Ordering::Relaxed).is_ok()
        })
    }

    pub fn release_blocks(&self, id: EndpointId) {
        for owner in self.owners.iter().filter(|owner| owner.load(Ordering::Relaxed) == id.get()) {
            let _ = owner.compare_exchange(id.get(), 0, Ordering::AcqRel, Ordering::Relaxed);
        }
    }
}

//! The table of regions and windows.
//!
//! A key is a slot's index followed by a byte that changes with each use of the slot. Once a key has
//! been revoked nothing touches the memory: a copy holds either its slot's lock for reading or, for a
//! region, its queue pair's lock, which revocation then passes through.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use cordage_link::inbox::SharedGrant;
use cordage_link::verdict::KeyFault;
use cordage_transport::{Access, Bind, Denied, Lock, Remote};

use crate::error::{Error, Result};
use crate::limits::MAX_KEYS;
use crate::table::Table;

/// Freed slots rest until there are this many, so that a stale key stays wrong for long.
const RESTING: usize = 64;

/// What a key gives.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grant {
    pub(crate) domain: u32,
    pub(crate) access: Access,
    /// The first byte's address in requests.
    pub(crate) start: u64,
    pub(crate) len: u64,
    /// The first byte's address in the process.
    pub(crate) address: u64,
}

impl Grant {
    /// The grant that is shown under `key`, if one is. It stays true until whoever hides it has waited
    /// for the caller.
    #[inline(always)]
    pub(crate) fn shown(entry: &SharedGrant, key: u32) -> Option<Self> {
        (key != 0 && entry.key.load(Ordering::Acquire) == key).then(|| Self {
            domain: entry.domain.load(Ordering::Relaxed),
            access: Access::from_bits_retain(entry.access.load(Ordering::Relaxed)),
            start: entry.start.load(Ordering::Relaxed),
            len: entry.len.load(Ordering::Relaxed),
            address: entry.address.load(Ordering::Relaxed),
        })
    }

    pub(crate) fn show(&self, entry: &SharedGrant, key: u32) {
        entry.domain.store(self.domain, Ordering::Relaxed);
        entry.access.store(self.access.bits(), Ordering::Relaxed);
        entry.start.store(self.start, Ordering::Relaxed);
        entry.len.store(self.len, Ordering::Relaxed);
        entry.address.store(self.address, Ordering::Relaxed);
        entry.key.store(key, Ordering::Release);
    }

    /// The address in the process of `len` bytes at `addr`, if the grant covers them for `need`.
    #[inline]
    pub(crate) fn locate(
        &self,
        domain: u32,
        addr: u64,
        len: u64,
        need: Access,
    ) -> Result<u64, Denied> {
        let offset = addr.wrapping_sub(self.start);
        let covered = offset <= self.len && len <= self.len - offset;
        let allowed = self.domain == domain && self.access.contains(need);
        if covered && allowed { Ok(self.address.wrapping_add(offset)) } else { Err(Denied) }
    }
}

#[derive(Debug, Default)]
enum Kind {
    #[default]
    Free,
    /// With the slots of the windows that are bound to it.
    Region(Vec<u32>),
    Window {
        /// Type 2: it is bound through one queue pair, and serves that one alone.
        exclusive: bool,
        /// The region's slot and the queue pair, while it is bound.
        bound: Option<(u32, u32)>,
    },
}

#[derive(Debug, Default)]
struct Slot {
    key: u32,
    grant: Grant,
    kind: Kind,
}

#[derive(Debug, Default)]
struct Allocator {
    used: u32,
    free: VecDeque<u32>,
}

#[derive(Debug)]
pub(crate) struct Keys {
    slots: Table<RwLock<Slot>>,
    /// The regions again, for reading without a lock.
    regions: Table<SharedGrant>,
    /// Held for every change, so that changes to a window and its region need no order of their own.
    changes: Lock<Allocator>,
}

pub(crate) fn index(key: u32) -> u32 {
    key >> 8
}

impl Keys {
    pub(crate) fn new() -> Self {
        Self {
            slots: Table::new(MAX_KEYS as usize + 1),
            regions: Table::new(MAX_KEYS as usize + 1),
            changes: Lock::default(),
        }
    }

    /// A region's grant, for a caller that holds a lock of one of the endpoint's own queue pairs and
    /// uses it no longer than that.
    #[inline(always)]
    pub(crate) fn region(&self, key: u32) -> Option<Grant> {
        Grant::shown(self.regions.get(index(key) as usize)?, key)
    }

    /// Ends [`Keys::region`] for a key, and returns whether it had an answer. If so, the caller waits for
    /// every queue pair before it removes or replaces the key.
    pub(crate) fn hide(&self, key: u32) -> bool {
        self.regions.slot(index(key) as usize).key.swap(0, Ordering::SeqCst) != 0
    }

    /// Checks an access by the queue pair `qp`, and runs `touch` on its address while the key stands.
    #[cold]
    #[inline(never)]
    pub(crate) fn with<R>(
        &self,
        (domain, qp): (u32, u32),
        at: Remote,
        len: usize,
        need: Access,
        touch: impl FnOnce(*mut u8) -> Result<R, Denied>,
    ) -> Result<R, Denied> {
        let slot = self.slots.get(index(at.key) as usize).ok_or(Denied)?;
        let slot = slot.read().unwrap_or_else(PoisonError::into_inner);
        let usable = match slot.kind {
            Kind::Region(_) => true,
            Kind::Window { exclusive, bound: Some((_, through)) } => {
                need.intersects(Access::REMOTE) && (!exclusive || through == qp)
            }
            _ => false,
        };
        if !usable || slot.key != at.key {
            return Err(Denied);
        }
        touch(slot.grant.locate(domain, at.addr, len as u64, need)? as *mut u8)
    }

    /// What [`Keys::with`] would find wrong.
    #[cold]
    pub(crate) fn fault(
        &self,
        (domain, qp): (u32, u32),
        at: Remote,
        len: u64,
        need: Access,
    ) -> Option<KeyFault> {
        let Some(slot) = self.slots.get(index(at.key) as usize) else {
            return Some(KeyFault::Unknown);
        };
        let Slot { key, grant, kind } = &*slot.read().unwrap_or_else(PoisonError::into_inner);
        Some(match *kind {
            _ if *key != at.key || at.key == 0 => KeyFault::Unknown,
            Kind::Free => KeyFault::Deregistered,
            Kind::Window { bound: None, .. } => KeyFault::Window,
            Kind::Window { exclusive, bound: Some((_, through)) }
                if !need.intersects(Access::REMOTE) || exclusive && through != qp =>
            {
                KeyFault::Window
            }
            _ if grant.domain != domain => KeyFault::Domain,
            _ if !grant.access.contains(need) => KeyFault::Right((need - grant.access).bits()),
            _ => grant
                .locate(domain, at.addr, len, need)
                .err()
                .map(|_| KeyFault::Outside { start: grant.start, len: grant.len })?,
        })
    }

    fn edit(&self, index: u32) -> RwLockWriteGuard<'_, Slot> {
        self.slots.slot(index as usize).write().unwrap_or_else(PoisonError::into_inner)
    }

    fn edit_any(&self, key: u32) -> Result<RwLockWriteGuard<'_, Slot>, Denied> {
        if index(key) <= MAX_KEYS { Ok(self.edit(index(key))) } else { Err(Denied) }
    }

    fn insert(&self, grant: Grant, kind: Kind) -> Result<u32> {
        let mut allocator = self.changes.lock();
        let index = if allocator.free.len() < RESTING && allocator.used < MAX_KEYS {
            allocator.used += 1;
            allocator.used
        } else {
            allocator.free.pop_front().ok_or(Error::full("the table of regions and windows"))?
        };
        let mut slot = self.edit(index);
        *slot = Slot { key: index << 8 | slot.key.wrapping_add(1) & 0xff, grant, kind };
        Ok(slot.key)
    }

    /// # Safety
    /// Until the key is removed or replaced, the device may use the granted memory as the grant says.
    pub(crate) unsafe fn add_region(&self, grant: Grant) -> Result<u32> {
        self.insert(grant, Kind::Region(Vec::new()))
            .inspect(|key| grant.show(self.regions.slot(index(*key) as usize), *key))
    }

    pub(crate) fn add_window(&self, domain: u32, exclusive: bool) -> Result<u32> {
        self.insert(Grant { domain, ..Grant::default() }, Kind::Window { exclusive, bound: None })
    }

    /// Gives a region's key another grant, and unbinds its windows.
    ///
    /// # Safety
    /// As for [`Keys::add_region`].
    pub(crate) unsafe fn replace(&self, key: u32, grant: Grant) {
        let _changes = self.changes.lock();
        self.unbind_all(index(key));
        self.edit(index(key)).grant = grant;
        grant.show(self.regions.slot(index(key) as usize), key);
    }

    pub(crate) fn remove(&self, key: u32) {
        let mut allocator = self.changes.lock();
        self.unbind_all(index(key));
        self.unbind(index(key));
        self.edit(index(key)).kind = Kind::Free;
        allocator.free.push_back(index(key));
    }

    pub(crate) fn has_windows(&self, key: u32) -> bool {
        matches!(&self.edit(index(key)).kind, Kind::Region(windows) if !windows.is_empty())
    }

    /// The key that a slot has now.
    pub(crate) fn current(&self, key: u32) -> u32 {
        self.edit(index(key)).key
    }

    fn unbind_all(&self, region: u32) {
        let windows = match &mut self.edit(region).kind {
            Kind::Region(windows) => std::mem::take(windows),
            _ => return,
        };
        windows.into_iter().for_each(|window| self.unbind(window));
    }

    fn unbind(&self, window: u32) {
        let bound = match &mut self.edit(window).kind {
            Kind::Window { bound, .. } => bound.take(),
            _ => None,
        };
        if let Some((region, _)) = bound
            && let Kind::Region(windows) = &mut self.edit(region).kind
        {
            windows.retain(|other| *other != window);
        }
    }

    /// Binds a window through the queue pair `qp` (clause 10.6.7.2).
    pub(crate) fn bind(&self, (domain, qp): (u32, u32), bind: &Bind) -> Result<(), Denied> {
        let _changes = self.changes.lock();
        let window = index(bind.window);
        let exclusive = match &*self.edit_any(bind.window)? {
            Slot { grant, .. } if grant.domain != domain => return Err(Denied),
            Slot { kind: Kind::Window { exclusive: false, .. }, .. } => false,
            Slot { kind: Kind::Window { bound: None, .. }, .. } if bind.len > 0 => true,
            _ => return Err(Denied),
        };
        let zero_based = bind.access.contains(Access::ZERO_BASED);
        if zero_based && !exclusive {
            return Err(Denied);
        }
        let mut grant = Grant { domain, ..Grant::default() };
        if bind.len > 0 {
            let region = self.edit_any(bind.region)?;
            if !(matches!(region.kind, Kind::Region(_)) && region.key == bind.region) {
                return Err(Denied);
            }
            let mut need = Access::BIND;
            need.set(Access::LOCAL_WRITE, bind.access.intersects(Access::REMOTE_CHANGE));
            grant.address = region.grant.locate(domain, bind.addr, bind.len, need)?;
            (grant.access, grant.len) = (bind.access & Access::REMOTE, bind.len);
            grant.start = if zero_based { 0 } else { bind.addr };
        }

        self.unbind(window);
        let bound = (bind.len > 0).then_some((index(bind.region), qp));
        if let Some((region, _)) = bound
            && let Kind::Region(windows) = &mut self.edit(region).kind
        {
            windows.push(window);
        }
        let key = window << 8 | u32::from(bind.tag);
        *self.edit(window) = Slot { key, grant, kind: Kind::Window { exclusive, bound } };
        Ok(())
    }

    /// Invalidates a window of type 2.
    pub(crate) fn invalidate(&self, domain: u32, key: u32) -> Result<(), Denied> {
        let _changes = self.changes.lock();
        let slot = self.edit_any(key)?;
        let exclusive = matches!(slot.kind, Kind::Window { exclusive: true, .. });
        if !(exclusive && slot.key == key && slot.grant.domain == domain) {
            return Err(Denied);
        }
        drop(slot);
        self.unbind(index(key));
        Ok(())
    }
}

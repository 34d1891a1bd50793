//! Regions and windows.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering, fence};

use cordage_link::calls::Quota;
use cordage_transport::{Access, Remote, Sge};

use super::device::{Domain, ProtectionDomain};
use super::handle;
use crate::endpoint::Endpoint;
use crate::engine::{remap, shortcut};
use crate::error::{Error, Result};
use crate::memory::guarded;
use crate::memory::keys::Grant;
use crate::memory::mappable::Allocation;

/// Registered memory that somebody else owns. Dropping it waits for any copy that is under way.
pub struct RawRegion {
    pub(crate) domain: Arc<Domain>,
    key: u32,
    /// What it counts for against the tenant's quota.
    charged: u64,
    /// Memory that is freed with it.
    allocation: Option<Allocation>,
}

handle!(RawRegion);

/// Checks a registration as the kernel does.
///
/// # Safety
/// As for [`ProtectionDomain::register_raw`].
unsafe fn grant(
    domain: &Domain,
    address: u64,
    len: u64,
    start: u64,
    access: Access,
) -> Result<Grant> {
    domain.device.endpoint.check()?;
    if access.intersects(Access::REMOTE_CHANGE) && !access.contains(Access::LOCAL_WRITE) {
        return Err(Error::invalid("remote writes and atomics need local write access"));
    }
    let start = if access.contains(Access::ZERO_BASED) { 0 } else { start };
    if address.checked_add(len).is_none() || start.checked_add(len).is_none() {
        return Err(Error::invalid("the range wraps around"));
    }
    if len > 0 && !access.contains(Access::ON_DEMAND) {
        // The kernel too wants writable pages beneath a region that windows may be bound to.
        let writable = access.intersects(Access::LOCAL_WRITE | Access::BIND);
        // SAFETY: the caller's promise.
        let populated = unsafe { guarded::populate(address, len, writable) };
        populated.map_err(|_| Error::Unmapped)?;
    }
    Ok(Grant { domain: domain.id, access, start, len, address })
}

/// Counts a grant against the tenant's quota, beyond the bytes that have `already` been counted.
fn charge(endpoint: &Endpoint, grant: &Grant, already: u64) -> Result<u64> {
    let bytes = if grant.access.contains(Access::ON_DEMAND) { 0 } else { grant.len };
    match bytes.checked_sub(already) {
        Some(more) => endpoint.charge(Quota::RegisteredBytes, more)?,
        None => endpoint.refund(Quota::RegisteredBytes, already - bytes),
    }
    Ok(bytes)
}

impl ProtectionDomain {
    /// Allocates `len` zeroed bytes and registers them.
    pub fn register(&self, len: usize, access: Access) -> Result<Region> {
        // Room to start on a cache line, which also aligns the words for atomics.
        let mut memory = Vec::<AtomicU8>::new();
        memory.try_reserve_exact(len.saturating_add(63)).map_err(|_| Error::full("memory"))?;
        // SAFETY: the room has been reserved, and zeroes are valid. Unoptimised, `resize_with` takes
        // 15 ms a MiB.
        unsafe {
            memory.as_mut_ptr().write_bytes(0, len + 63);
            memory.set_len(len + 63);
        }
        self.adopt(Memory::Private(memory), len, access)
    }

    /// The same as [`register`](Self::register), in memory that peers of this user on this host can
    /// map. Their WRITEs and READs are then plain copies, without a system call or a thread of this
    /// process. It takes a descriptor, and a forked child shares it where it would get a copy.
    pub fn register_mappable(&self, len: usize, access: Access) -> Result<Region> {
        let endpoint = &self.0.device.endpoint;
        endpoint.check()?;
        self.adopt(Memory::Mappable(endpoint.allocations.allocate(len)?), len, access)
    }

    /// The same for C, which is given the address. The memory is freed with the region.
    #[doc(hidden)]
    pub fn allocate_raw(&self, len: usize, access: Access) -> Result<(RawRegion, *mut u8)> {
        let Region { mut raw, memory, .. } = self.register_mappable(len, access)?;
        let address = memory.bytes().as_ptr().cast_mut().cast();
        if let Memory::Mappable(allocation) = memory {
            raw.allocation = Some(allocation);
        }
        Ok((raw, address))
    }

    fn adopt(&self, memory: Memory, len: usize, access: Access) -> Result<Region> {
        let offset = memory.bytes().as_ptr().align_offset(64);
        let address = memory.bytes()[offset..][..len].as_ptr() as u64;
        let start = if access.contains(Access::ZERO_BASED) { 0 } else { address };
        // SAFETY: the region owns the memory, frees it after the key, and uses it through atomics alone.
        let raw = unsafe { self.register_raw(address, len as u64, start, access)? };
        Ok(Region { raw, memory, range: offset..offset + len, start })
    }

    /// Registers `len` bytes at `address`, which requests address from `start` on.
    ///
    /// The pages are brought in, unless `access` has [`Access::ON_DEMAND`], but not pinned: a request
    /// that finds them unmapped fails with a protection error.
    ///
    /// # Safety
    /// Until the region is dropped, whatever is mapped in the range may be read, and with
    /// [`Access::LOCAL_WRITE`] written, by any thread at any time.
    pub unsafe fn register_raw(
        &self,
        address: u64,
        len: u64,
        start: u64,
        access: Access,
    ) -> Result<RawRegion> {
        let endpoint = &self.0.device.endpoint;
        // SAFETY: the caller's promise.
        let (grant, key) = unsafe {
            let grant = grant(&self.0, address, len, start, access)?;
            (grant, endpoint.keys.add_region(grant)?)
        };
        let mut region = RawRegion { domain: self.0.clone(), key, charged: 0, allocation: None };
        region.charged = charge(endpoint, &grant, 0)?;
        // SAFETY: the caller's promise.
        unsafe { remap::publish(endpoint, key, &grant) };
        Ok(region)
    }

    /// Brings in the pages of a piece of a region, for reading or for writing.
    pub fn prefetch(&self, piece: Sge, write: bool) -> Result<()> {
        let endpoint = &self.0.device.endpoint;
        endpoint.check()?;
        let (at, len) = (Remote { addr: piece.addr, key: piece.key }, piece.len);
        let need = if write { Access::LOCAL_WRITE } else { Access::empty() };
        // SAFETY: a standing key grants the range.
        let populate =
            |address: *mut u8| unsafe { guarded::populate(address as u64, len.into(), write) };
        endpoint
            .keys
            .with((self.0.id, 0), at, len as usize, need, populate)
            .map_err(|_| Error::Unmapped)
    }

    /// Makes a window, which gives nothing until a [`Bind`](crate::Bind) request has bound it.
    pub fn window(&self, kind: WindowKind) -> Result<Window> {
        let endpoint = &self.0.device.endpoint;
        endpoint.check()?;
        let key = endpoint.keys.add_window(self.0.id, kind == WindowKind::Two)?;
        Ok(Window(RawRegion { domain: self.0.clone(), key, charged: 0, allocation: None }))
    }
}

impl RawRegion {
    /// Its key, both local and remote.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// Whether a window is bound to it. Dropping or replacing the region unbinds its windows.
    pub fn is_in_use(&self) -> bool {
        let endpoint = &self.domain.device.endpoint;
        endpoint.check().is_ok() && endpoint.keys.has_windows(self.key)
    }

    /// Registers it afresh under the same key. On an error it stays as it was.
    ///
    /// # Safety
    /// As for [`ProtectionDomain::register_raw`].
    pub unsafe fn replace(
        &mut self,
        domain: &ProtectionDomain,
        address: u64,
        len: u64,
        start: u64,
        access: Access,
    ) -> Result<()> {
        self.domain.device.check_same(domain.device())?;
        let endpoint = &domain.0.device.endpoint;
        // SAFETY: the caller's promise.
        let grant = unsafe { grant(&domain.0, address, len, start, access)? };
        self.charged = charge(endpoint, &grant, self.charged)?;
        shortcut::revoke(endpoint, self.key);
        // SAFETY: the caller's promise.
        unsafe {
            endpoint.keys.replace(self.key, grant);
            remap::forget(endpoint, self.key);
            remap::publish(endpoint, self.key, &grant);
        }
        self.domain = domain.0.clone();
        Ok(())
    }
}

impl Drop for RawRegion {
    fn drop(&mut self) {
        let endpoint = &self.domain.device.endpoint;
        if endpoint.check().is_ok() {
            shortcut::revoke(endpoint, self.key);
            endpoint.keys.remove(self.key);
            remap::forget(endpoint, self.key);
            endpoint.refund(Quota::RegisteredBytes, self.charged);
        }
    }
}

/// Registered memory of its own. Peers may change it at any time, so it is copied and never lent.
pub struct Region {
    // Dropped first, so that the key is gone before the memory is.
    pub(crate) raw: RawRegion,
    memory: Memory,
    range: Range<usize>,
    start: u64,
}

handle!(Region);

enum Memory {
    Private(Vec<AtomicU8>),
    Mappable(Allocation),
}

impl Memory {
    #[inline]
    fn bytes(&self) -> &[AtomicU8] {
        match self {
            Self::Private(bytes) => bytes,
            Self::Mappable(allocation) => allocation.bytes(),
        }
    }
}

impl Region {
    /// Its key, both local and remote.
    pub fn key(&self) -> u32 {
        self.raw.key
    }

    fn bytes(&self, offset: usize, len: usize) -> &[AtomicU8] {
        &self.memory.bytes()[self.range.clone()][offset..][..len]
    }

    /// A part of it, for a request of this process.
    ///
    /// # Panics
    /// If the range is not within the region, or is 4 GiB or longer.
    pub fn piece(&self, range: Range<usize>) -> Sge {
        let len =
            u32::try_from(self.bytes(range.start, range.len()).len()).expect("a piece under 4 GiB");
        Sge { addr: self.remote(range.start).addr, len, key: self.key() }
    }

    /// The place `offset` bytes in, for a peer's request.
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { addr: self.start.wrapping_add(offset as u64), key: self.key() }
    }

    /// Copies bytes out. A later read sees the whole of a WRITE whose last byte this one has seen.
    ///
    /// # Panics
    /// If they are not within the region.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let from = self.bytes(offset, into.len()).as_ptr().cast();
        // SAFETY: both ranges are mapped, so the copy cannot fail, and it assumes nothing of racing writes.
        let _ = unsafe { guarded::copy(into.as_mut_ptr(), from, into.len()) };
        fence(Ordering::Acquire);
    }

    /// Copies bytes in.
    ///
    /// # Panics
    /// If they do not fit within the region.
    pub fn write(&self, offset: usize, from: &[u8]) {
        let to = self.bytes(offset, from.len()).as_ptr().cast_mut().cast();
        fence(Ordering::Release);
        // SAFETY: as in `read`; the destination is made of atomics, which may change behind a reference.
        let _ = unsafe { guarded::copy(to, from.as_ptr(), from.len()) };
    }
}

/// The two types of window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowKind {
    /// It serves every queue pair of its domain, and each binding replaces the last.
    One,
    /// It serves the queue pair that bound it, and must be invalidated before it is bound again.
    Two,
}

/// A key to part of a region, which send requests grant and take back.
#[derive(Debug)]
pub struct Window(RawRegion);

impl Window {
    /// Its key, as the latest binding that has been carried out left it.
    pub fn key(&self) -> u32 {
        let endpoint = &self.0.domain.device.endpoint;
        endpoint.check().map_or(self.0.key, |()| endpoint.keys.current(self.0.key))
    }
}

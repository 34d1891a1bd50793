//! Memory that peers can map, so that their WRITEs and READs are plain copies.
//!
//! Each allocation is a memory file whose name holds a random token. A peer opens it through the owner's
//! `/proc/PID/fd`, and the token shows that it has the right file, whatever has become of the PID or the
//! descriptor.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use cordage_link::inbox::SharedGrant;
use cordage_ring::fork::Generation;
use cordage_ring::process::uncancellable;
use cordage_transport::Lock;
use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::{self, Errno};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use rustix::process::{Resource, getrlimit};

use super::keys::Grant;
use crate::error::{Error, Result};

/// The allocations of one peer that stay mapped.
pub(super) const KEPT: usize = 64;

pub(super) const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
const PREFIX: &str = "cordage-";

fn name(token: u64) -> String {
    format!("{PREFIX}{token:016x}")
}

/// The token of a file that `/proc` shows as `path`.
pub(super) fn token_in(path: &str) -> Option<u64> {
    let token = path.strip_prefix("/memfd:")?.strip_prefix(PREFIX)?.strip_suffix(" (deleted)")?;
    u64::from_str_radix(token, 16).ok()
}

/// Makes a memory file of `len` bytes that cannot change its size, and returns it with its token.
pub(super) fn create(len: usize) -> Result<(OwnedFd, u64)> {
    // Going beyond the limit raises a signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
        return Err(Error::full("the limit on a file's size"));
    }
    let token = cordage_ring::process::random_word()? | 1;
    let file = fs::memfd_create(name(token), MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SEALS)?;
    Ok((file, token))
}

/// Frees a memory file's pages. Peers may keep it mapped for long, and are not to keep those.
pub(super) fn empty(file: BorrowedFd<'_>, part: std::ops::Range<usize>) {
    let all = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let _ = fs::fallocate(file, all, part.start as u64, part.len() as u64);
}

/// How much address space a view of a file takes. The odd excess tells it from a program's remapped pages,
/// which a process that is its own peer has too.
pub(super) fn view_len(len: usize) -> usize {
    len + 3 * rustix::param::page_size()
}

struct Mapping {
    start: NonNull<AtomicU8>,
    len: usize,
}

// SAFETY: it gives out nothing but atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), view_len(len), access, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    /// Maps another process's allocation. Nothing is opened for use until it is known to be that.
    fn of_peer(process: u32, origin: Origin) -> Option<Self> {
        let theirs = format!("/proc/{process}/fd/{}", origin.descriptor);
        let place = fs::open(theirs, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let ours = format!("/proc/thread-self/fd/{}", place.as_raw_fd());
        if token_in(fs::readlink(&ours, []).ok()?.to_str().ok()?) != Some(origin.token) {
            return None;
        }
        let file = fs::open(ours, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let len = fs::fstat(&file).ok()?.st_size.try_into().ok()?;
        let mapping = Self::new(file.as_fd(), len).ok()?;
        for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
            // SAFETY: the range is our mapping, and neither advice changes its contents.
            unsafe { mm::madvise(mapping.start.as_ptr().cast(), view_len(len), advice).ok()? };
        }
        Some(mapping)
    }

    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the range is mapped for as long as `self` lives, and the file cannot shrink.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and every reference into it borrowed from `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), view_len(self.len)) };
    }
}

/// An allocation, as its owner's peers are told of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(super) token: u64,
    pub(super) descriptor: u32,
    /// Its address in the owner.
    pub(super) base: u64,
}

impl Origin {
    /// It is shown before the key is, and is stable for as long.
    pub(crate) fn show(origin: Option<Self>, entry: &SharedGrant) {
        let Self { token, descriptor, base } =
            origin.unwrap_or(Self { token: 0, descriptor: 0, base: 0 });
        entry.token.store(token, Ordering::Relaxed);
        entry.descriptor.store(descriptor, Ordering::Relaxed);
        entry.base.store(base, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn shown(entry: &SharedGrant) -> Option<Self> {
        let token = entry.token.load(Ordering::Relaxed);
        (token != 0).then(|| Self {
            token,
            descriptor: entry.descriptor.load(Ordering::Relaxed),
            base: entry.base.load(Ordering::Relaxed),
        })
    }
}

/// An endpoint's allocations, with their lengths.
#[derive(Clone, Default)]
pub(crate) struct Allocations(Arc<Lock<Vec<(Origin, u64)>>>);

impl Allocations {
    /// Makes `len` zeroed bytes.
    pub(crate) fn allocate(&self, len: usize) -> Result<Allocation> {
        let len = len.max(1);
        // A memory file may be of any size, so the kernel is asked whether it would promise as much.
        Vec::<u8>::new().try_reserve_exact(len).map_err(|_| Error::full("memory"))?;
        let (file, token) = create(len)?;
        let mapping = Mapping::new(file.as_fd(), len)?;
        let (descriptor, base) = (file.as_raw_fd() as u32, mapping.start.addr().get() as u64);
        let origin = Origin { token, descriptor, base };
        self.0.lock().push((origin, len as u64));
        let generation = Generation::current();
        Ok(Allocation { all: self.clone(), origin, mapping, file, generation })
    }

    /// The allocation that holds the whole of a grant.
    pub(crate) fn holding(&self, grant: &Grant) -> Option<Origin> {
        let holds = |(origin, len): &&(Origin, u64)| {
            let offset = grant.address.wrapping_sub(origin.base);
            offset <= *len && grant.len <= len - offset
        };
        self.0.lock().iter().find(holds).map(|(origin, _)| *origin)
    }
}

/// Memory of this process's that peers can map. Its keys are revoked before it is dropped.
pub(crate) struct Allocation {
    all: Allocations,
    origin: Origin,
    mapping: Mapping,
    file: OwnedFd,
    generation: Generation,
}

impl Allocation {
    pub(crate) fn bytes(&self) -> &[AtomicU8] {
        self.mapping.bytes()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            self.all.0.lock().retain(|(origin, _)| *origin != self.origin);
            empty(self.file.as_fd(), 0..self.mapping.len);
        }
    }
}

/// A peer's allocations that this process has tried to map, by token and oldest first.
#[derive(Default)]
pub(crate) struct Mapped(Vec<(u64, Option<Mapping>)>);

impl Mapped {
    /// Our view of `len` bytes at `address` in the peer, unless there can be none. It lasts until the
    /// next call.
    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        (process, origin): (u32, Origin),
        (address, len): (u64, usize),
    ) -> Option<*mut u8> {
        let known = self.0.iter().position(|(token, _)| *token == origin.token);
        let place = known.unwrap_or_else(|| self.add(process, origin));
        let offset = usize::try_from(address.wrapping_sub(origin.base)).ok()?;
        let bytes = self.0[place].1.as_ref()?.bytes().get(offset..)?.get(..len)?;
        Some(bytes.as_ptr().cast_mut().cast())
    }

    #[cold]
    fn add(&mut self, process: u32, origin: Origin) -> usize {
        if self.0.len() == KEPT {
            self.0.remove(0);
        }
        self.0.push((origin.token, uncancellable(|| Mapping::of_peer(process, origin))));
        self.0.len() - 1
    }

    /// Lets go of the memory of a peer that has ended.
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_file_is_mapped_and_only_within_its_length() {
        let all = Allocations::default();
        let (memory, other) = (all.allocate(100).unwrap(), all.allocate(100).unwrap());
        memory.bytes()[99].store(7, Ordering::Relaxed);
        let read = |origin, offset, len| {
            let range = (memory.origin.base.wrapping_add_signed(offset), len);
            // SAFETY: at least one byte is mapped there, and nothing writes it meanwhile.
            Mapped::default().find((std::process::id(), origin), range).map(|at| unsafe { *at })
        };
        assert_eq!(read(memory.origin, 99, 1), Some(7));
        assert_eq!([read(memory.origin, 99, 2), read(memory.origin, -1, 1)], [None; 2]);
        let reused = Origin { descriptor: other.origin.descriptor, ..memory.origin };
        assert_eq!(read(reused, 99, 1), None);
    }
}

//! The two unprivileged ends of a link through the gate.
//!
//! The sender appends records to a staging ring and [calls](Sender::call) a BPF program, which judges
//! them and copies them into the receiver's ring. Each ring is a BPF array that only its own end can
//! map. The daemon makes them, and the program, with the `cordage-gate` crate.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::ring::is_stamped;
use crate::{Attention, Consumer, Control, Ring, Segment, Shared};

/// The version of the arrays' layout and of the program's results.
pub const VERSION: u32 = 1;
/// The size of the sender's ring.
pub const STAGING_BYTES: usize = 128 << 10;
/// The size of the receiver's ring.
pub const DELIVERY_BYTES: usize = 512 << 10;
/// The largest payload of a frame.
pub const MAX_PAYLOAD: usize = 32 << 10;
/// Never used. The verifier knows a record's greatest offset and length, but not that they add up.
const SLACK: usize = MAX_PAYLOAD + 128;

/// The array of one end, with a ring of `WORDS` words.
#[repr(C)]
pub struct Array<const WORDS: usize> {
    version: AtomicU32,
    control: Control,
    /// Only the receiver has a use for it.
    attention: Attention,
    data: [AtomicU64; WORDS],
    slack: [AtomicU64; SLACK / 8],
}

// SAFETY: it is `repr(C)` and holds only atomics.
unsafe impl<const WORDS: usize> Shared for Array<WORDS> {}

/// The sender's array.
pub type Staging = Array<{ STAGING_BYTES / 8 }>;
/// The receiver's array.
pub type Delivery = Array<{ DELIVERY_BYTES / 8 }>;

impl<const WORDS: usize> Array<WORDS> {
    /// For the loader: maps a new array and marks it with the version.
    pub fn create(array: BorrowedFd<'_>) -> io::Result<Segment<Self>> {
        let segment = Segment::<Self>::open_array(array)?;
        segment.version.store(VERSION, Ordering::Release);
        Ok(segment)
    }

    fn open(array: BorrowedFd<'_>) -> io::Result<Arc<Segment<Self>>> {
        let segment = Segment::<Self>::open_array(array)?;
        match segment.version.load(Ordering::Acquire) {
            VERSION => Ok(Arc::new(segment)),
            other => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("the daemon's gate has version {other}, and this library's has {VERSION}"),
            )),
        }
    }

    /// The position up to which the ring's consumer says that it is done.
    pub fn released(&self) -> u64 {
        self.control.released()
    }

    /// Whether a record has been written at this position.
    pub fn has_record(&self, position: u64) -> bool {
        is_stamped(self.data[(position / 8) as usize % WORDS].load(Ordering::Acquire), position)
    }

    fn ring(segment: &Arc<Segment<Self>>) -> Ring {
        Ring::new(segment.clone(), |array| (&array.control, &array.data))
    }
}

/// What a call of the gate came to. Whatever it is, some records may have been sent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// The staging ring is empty: each record was delivered, or dropped by policy.
    Sent,
    /// Call again: the batch was used up, or another thread is in the gate.
    More,
    /// The receiver's ring is full. Once it has room, [`Consumer::take_waiter`] is true there.
    Full,
    /// Policy holds the next record back. Call again after this long.
    Wait(Duration),
    /// The sender has ended the link, or the daemon has revoked it.
    Closed,
    /// One of the ends wrote something impossible. The link is of no further use.
    Broken,
    /// The system call failed with this error number.
    Refused(i32),
}

impl Outcome {
    /// The meaning of the program's return value.
    #[inline]
    pub fn decode(result: u32) -> Self {
        match result & 7 {
            0 => Self::Sent,
            1 => Self::More,
            2 => Self::Full,
            3 => Self::Wait(Duration::from_nanos((result >> 3).into())),
            4 => Self::Closed,
            _ => Self::Broken,
        }
    }
}

/// Runs a program through `BPF_PROG_TEST_RUN`, with no context. Leaves `errno` as it was.
#[inline]
fn run(program: i32) -> Result<u32, i32> {
    const BPF_PROG_TEST_RUN: libc::c_long = 10;
    // The start of `union bpf_attr`: the descriptor and the result. The kernel takes the rest as zero.
    // valgrind reads the whole request whatever its size, so that is there too.
    let mut attributes = [program as u32, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: the kernel reads and writes `attributes` only, and `errno` is this thread's own.
    unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        let size = size_of_val(&attributes[..2]);
        if libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, &raw mut attributes, size) == 0 {
            Ok(attributes[1])
        } else {
            Err(errno.replace(before))
        }
    }
}

/// Whether this process may call a gate, at the cost of one system call. The error says why not.
///
/// A seccomp filter that kills for `bpf()`, instead of refusing it, kills for this too.
pub fn probe() -> io::Result<()> {
    let (kind, reason) = match run(-1) {
        // The call got as far as looking for the program.
        Ok(_) | Err(libc::EBADF) => return Ok(()),
        Err(libc::ENOSYS) => (io::ErrorKind::Unsupported, "the kernel or a sandbox lacks it"),
        Err(libc::EPERM | libc::EACCES) => (
            io::ErrorKind::PermissionDenied,
            "a seccomp filter or a security module forbids it, or Linux is older than 5.19",
        ),
        Err(other) => return Err(io::Error::from_raw_os_error(other)),
    };
    Err(io::Error::new(kind, format!("this process cannot call bpf(): {reason}")))
}

/// The sending end. Forked children do not inherit its mapping.
pub struct Sender {
    program: OwnedFd,
    staging: Arc<Segment<Staging>>,
}

impl Sender {
    /// Maps the staging ring, whose descriptor can then be closed.
    pub fn new(program: OwnedFd, staging: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self { program, staging: Staging::open(staging)? })
    }

    /// The staging ring, from which to take the one producer. Only a call makes room in it.
    pub fn ring(&self) -> Ring {
        Staging::ring(&self.staging)
    }

    /// Has the gate forward what is staged.
    #[inline]
    pub fn call(&self) -> Outcome {
        run(self.program.as_raw_fd()).map_or_else(Outcome::Refused, Outcome::decode)
    }

    /// The records that a closed link left behind, to be sent another way.
    pub fn into_unsent(self) -> Consumer {
        self.ring().resume()
    }
}

/// The receiving end. Its descriptor is readable from a ring of its bell until it is silenced.
/// Forked children do not inherit its mappings.
pub struct Receiver {
    delivery: Arc<Segment<Delivery>>,
    /// A BPF ring buffer, of which only the two positions matter.
    bell: OwnedFd,
    consumed: Position,
    produced: Position,
}

impl Receiver {
    /// Maps the ring, whose descriptor can then be closed, and the bell.
    pub fn new(ring: BorrowedFd<'_>, bell: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            delivery: Delivery::open(ring)?,
            consumed: Position::map(bell.as_fd(), 0, ProtFlags::READ | ProtFlags::WRITE)?,
            produced: Position::map(bell.as_fd(), 1, ProtFlags::READ)?,
            bell,
        })
    }

    /// The ring, from which to take the one consumer.
    pub fn ring(&self) -> Ring {
        Delivery::ring(&self.delivery)
    }

    /// The gate rings the bell once for each nap that is announced here.
    #[inline]
    pub fn attention(&self) -> &Attention {
        &self.delivery.attention
    }

    /// Forgets the rings so far, without a system call. Look at the ring afterwards.
    pub fn silence(&self) {
        // Only a relaxed load is sure to work on a read-only page.
        let produced = self.produced.word().load(Ordering::Relaxed);
        self.consumed.word().store(produced, Ordering::Relaxed);
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

/// The word at the start of a page of a BPF ring buffer.
struct Position(*mut AtomicU64);

// SAFETY: it gives out nothing but a reference to an atomic.
unsafe impl Send for Position {}
// SAFETY: as above.
unsafe impl Sync for Position {}

impl Position {
    fn map(bell: BorrowedFd<'_>, page: usize, access: ProtFlags) -> io::Result<Self> {
        let (len, offset) = (size_of::<AtomicU64>(), (page * rustix::param::page_size()) as u64);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, bell, offset)? };
        let position = Self(start.cast());
        // SAFETY: the range is our mapping, and the advice does not change its contents.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork)? };
        Ok(position)
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned, and lasts as long as `self`.
        unsafe { &*self.0 }
    }
}

impl Drop for Position {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and every reference into it borrowed from `self`.
        let _ = unsafe { mm::munmap(self.0.cast(), size_of::<AtomicU64>()) };
    }
}

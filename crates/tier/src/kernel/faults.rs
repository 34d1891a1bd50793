//! userfaultfd.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use zerocopy::IntoBytes;

use super::{call, call_as};
use crate::PAGE;

const GROUP: u8 = 0xaa;
/// The events of fork, mremap, madvise and munmap, and the calls that poison and move.
const FEATURES: u64 = 1 << 1 | 1 << 2 | 1 << 3 | 1 << 6 | 1 << 14 | 1 << 16;
const GRANT: &str = "tiering needs CAP_SYS_PTRACE, for userfaultfd's reports of forks and of system \
                     calls' faults. Run it as root, or grant that capability (in Docker: --cap-add \
                     SYS_PTRACE). The program itself may then run as any user";

/// Something that has happened to the mappings. Whoever did it waits until this has been read.
#[derive(Debug)]
pub enum Change {
    /// With the child's.
    Forked(Faults),
    /// These addresses are now at that one.
    Moved(Range<u64>, u64),
    /// The pages are about to be thrown away.
    Discarded(Range<u64>),
    Unmapped(Range<u64>),
}

/// What the kernel says of some addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// They are in one mapping, whose missing pages are reported.
    Registered,
    Unregistered,
    /// A change has not been read, or its thread has yet to go on.
    Changing,
    /// Nobody uses the address space any more.
    Ended,
}

/// One address space's.
#[derive(Debug)]
pub struct Faults(pub OwnedFd);

impl AsFd for Faults {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Checks that this process can be a pager. Returns the device that lets any process make a
/// userfaultfd, if it may be opened.
pub fn check() -> Result<Option<File>> {
    ensure!(rustix::param::page_size() as u64 == PAGE, "tiering needs pages of 4 KiB");
    // SAFETY: nothing is registered with it.
    let trial = match unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC) } {
        Err(Errno::PERM) => bail!(GRANT),
        Err(Errno::NOSYS) => bail!("this kernel has no userfaultfd (CONFIG_USERFAULTFD)"),
        made => Faults(made.context("cannot make a userfaultfd")?),
    };
    match trial.enable() {
        Err(Errno::PERM) => bail!(GRANT),
        Err(Errno::INVAL) => bail!("tiering needs Linux 6.8 or later, to move pages"),
        enabled => enabled.context("cannot set up a userfaultfd")?,
    }
    Ok(File::options().read(true).write(true).open("/dev/userfaultfd").ok())
}

impl Faults {
    /// A call whose words name only the other process's memory.
    fn ask<const N: usize>(&self, number: u8, words: &mut [u64; N]) -> Result<(), Errno> {
        // SAFETY: no address of this process is given.
        unsafe { call(self, (GROUP, number), words) }.map(drop)
    }

    fn tell(&self, number: u8, range: Range<u64>) {
        let request = libc::_IOR::<[u64; 2]>(GROUP.into(), number.into());
        // SAFETY: as above. It fails only if the range has gone.
        let _ = unsafe { call_as(self, request, &mut [range.start, range.end - range.start]) };
    }

    /// It is the caller's capability that counts here, and not the program's.
    pub fn enable(&self) -> Result<(), Errno> {
        self.ask(0x3f, &mut [GROUP.into(), FEATURES, 0])
    }

    /// Has the missing pages of every mapping in the range reported.
    pub fn register(&self, range: &Range<u64>) -> Result<(), Errno> {
        self.ask(0, &mut [range.start, range.end - range.start, 1, 0])
    }

    pub fn unregister(&self, range: Range<u64>) {
        self.tell(1, range);
    }

    pub fn wake(&self, page: u64) {
        self.tell(2, page..page + PAGE);
    }

    /// How many bits an address has depends on the processor, and a range that is too long is refused.
    pub fn wake_all(&self) {
        [39, 47, 48].into_iter().for_each(|bits| self.tell(2, 1 << 16..(1 << bits) - PAGE));
    }

    /// Supplies the missing pages from `page` on, and returns how many bytes went in before one was there.
    pub fn fill(&self, page: u64, bytes: &[u8]) -> Result<u64, Errno> {
        let mut words = [page, bytes.as_ptr() as u64, bytes.len() as u64, 0, 0];
        // SAFETY: the kernel only reads the bytes.
        let result = unsafe { call(self, (GROUP, 3), &mut words) };
        progress(result.map(drop), words[4])
    }

    /// The same with zeroes, which take no memory until they are written.
    pub fn zero(&self, range: Range<u64>) -> Result<u64, Errno> {
        let mut words = [range.start, range.end - range.start, 0, 0];
        progress(self.ask(4, &mut words), words[3])
    }

    /// Has whoever touches a missing page get SIGBUS.
    pub fn poison(&self, page: u64) -> Result<(), Errno> {
        self.ask(8, &mut [page, PAGE, 0, 0])
    }

    /// `UFFDIO_CONTINUE` makes every check and then, for private memory, refuses.
    pub fn probe(&self, range: &Range<u64>) -> Probe {
        match self.ask(7, &mut [range.start, range.end - range.start, 0, 0]) {
            Err(Errno::INVAL) => Probe::Registered,
            Err(Errno::AGAIN) => Probe::Changing,
            Err(Errno::SRCH) => Probe::Ended,
            _ => Probe::Unregistered,
        }
    }

    /// The same of a page that is never mapped, or else does not matter.
    pub fn state(&self) -> Probe {
        const SOMEWHERE: u64 = 1 << 20;
        self.probe(&(SOMEWHERE..SOMEWHERE + PAGE))
    }

    /// Takes what is waiting: the pages that threads need, and the changes in the order of their reports.
    pub fn read(&self, needed: &mut Vec<u64>, changes: &mut Vec<Change>) {
        let mut messages = [[0u64; 4]; 32];
        let len = rustix::io::read(self, messages.as_mut_bytes()).unwrap_or(0);
        for &[kind, first, second, third] in &messages[..len / size_of::<[u64; 4]>()] {
            match kind.to_ne_bytes()[0] {
                0x12 => needed.push(second / PAGE * PAGE),
                0x13 => {
                    let [a, b, c, d, ..] = first.to_ne_bytes();
                    // SAFETY: the read has made this descriptor, which nothing else owns.
                    let child = unsafe { OwnedFd::from_raw_fd(i32::from_ne_bytes([a, b, c, d])) };
                    changes.push(Change::Forked(Self(child)));
                }
                0x14 => changes.push(Change::Moved(first..first + third, second)),
                0x15 => changes.push(Change::Discarded(first..second)),
                0x16 => changes.push(Change::Unmapped(first..second)),
                _ => {}
            }
        }
    }
}

fn progress(result: Result<(), Errno>, done: u64) -> Result<u64, Errno> {
    if done as i64 > 0 { Ok(done) } else { result.map(|()| done) }
}

//! `poll` and `select`. Only readability depends on a ring: a full one overflows into the socket.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use libc::{POLLIN, POLLRDNORM, fd_set, pollfd};
use rustix::io::Result;
use smallvec::SmallVec;

use crate::border::{SavedErrno, checked, inside};
use crate::connection::Connection;
use crate::wait::{self, Sleep, Spinner, Waiter};
use crate::{hidden, process, table};

const READABLE: i16 = POLLIN | POLLRDNORM;

/// The call's own list of descriptors.
trait List {
    /// Makes the call, and counts as it does.
    fn ask(&mut self, sleep: Sleep) -> Result<usize>;

    /// Marks an entry readable. True if that adds to the count.
    fn mark(&mut self, entry: usize) -> bool;

    /// The same list for `poll`, once the call has been made.
    fn copy(&self) -> Vec<pollfd>;
}

struct Entry {
    index: usize,
    connection: Arc<Connection>,
    readable: bool,
}

struct Poll<L> {
    list: L,
    entries: SmallVec<[Entry; 4]>,
}

impl<L: List> Poll<L> {
    /// Makes the call, unless none of these descriptors, by their entries, has a ring to read.
    fn run(list: L, fds: impl Iterator<Item = (usize, c_int)>, sleep: Sleep) -> Option<c_int> {
        let mut fds = fds.filter(|(_, fd)| table::is_known(*fd)).peekable();
        fds.peek().filter(|_| process::is_active())?;
        let entry = |(index, fd)| {
            table::set(fd).inspect(|set| set.expose());
            let connection = table::connection(fd)?;
            let channel = &connection.channel;
            // Another thread's read may invite the writer during the wait.
            (channel.is_usable() || channel.is_readable()).then_some(Entry {
                index,
                connection,
                readable: false,
            })
        };
        let entries: SmallVec<_> = inside(|| fds.filter_map(entry).collect())?;
        entries.first()?;
        let errno = SavedErrno::new();
        Some(errno.finish(wait::wait(&mut Self { list, entries }, sleep)) as c_int)
    }

    fn note(&mut self) {
        for entry in &mut self.entries {
            entry.readable |= entry.connection.channel.watch();
        }
    }
}

impl<L: List> Spinner for Poll<L> {
    fn is_hopeful(&self) -> bool {
        self.entries.iter().any(|entry| entry.connection.channel.may_receive())
    }

    fn glance(&mut self) -> Result<usize> {
        self.note();
        let readable = self.entries.iter().filter(|entry| entry.readable);
        Ok(readable.filter(|entry| self.list.mark(entry.index)).count())
    }

    fn look(&mut self, sleep: Sleep) -> Result<usize> {
        // Before as well as after, since a recall may take bytes from the ring to the socket.
        self.note();
        let sleep =
            if self.entries.iter().any(|entry| entry.readable) { Sleep::NONE } else { sleep };
        Ok(self.list.ask(sleep)? + self.glance()?)
    }
}

impl<L: List> Waiter for Poll<L> {
    fn distant(&mut self) -> Option<Vec<pollfd>> {
        self.entries.iter().any(|entry| entry.connection.link.is_some()).then(|| self.list.copy())
    }

    fn is_ready(&mut self) -> bool {
        self.entries.iter().any(|entry| entry.connection.channel.is_readable())
    }

    fn park(&mut self) -> bool {
        self.entries.iter().for_each(|entry| entry.connection.channel.incoming().sleep());
        true
    }

    fn unpark(&mut self) {
        self.entries.iter().for_each(|entry| entry.connection.channel.incoming().wake());
    }
}

struct Entries(*mut pollfd, usize);

impl List for Entries {
    fn copy(&self) -> Vec<pollfd> {
        // SAFETY: the list is the program's argument.
        unsafe { std::slice::from_raw_parts(self.0, self.1) }.to_vec()
    }

    fn ask(&mut self, sleep: Sleep) -> Result<usize> {
        // SAFETY: the list and the mask are the program's arguments.
        let call = |time| unsafe { hidden::ppoll::call(self.0, self.1 as _, time, sleep.mask) };
        checked(sleep.with_time(call) as isize)
    }

    fn mark(&mut self, entry: usize) -> bool {
        // SAFETY: the entry is one of the list's.
        let entry = unsafe { &mut *self.0.add(entry) };
        let new = entry.revents == 0;
        entry.revents |= entry.events & READABLE;
        new
    }
}

/// # Safety
/// As for `ppoll`.
#[inline]
pub unsafe fn poll(list: *mut pollfd, len: usize, sleep: Sleep) -> Option<c_int> {
    if list.is_null() || len > c_int::MAX as usize {
        return None;
    }
    // SAFETY: the caller's promise.
    let entries = (0..len).map(|index| (index, unsafe { list.add(index).read() }));
    let reading = entries.filter(|(_, entry)| entry.events & READABLE != 0);
    Poll::run(Entries(list, len), reading.map(|(index, entry)| (index, entry.fd)), sleep)
}

/// The three sets of a `select`, as words, and what they held at first.
struct Sets {
    count: c_int,
    sets: [*mut fd_set; 3],
    saved: SmallVec<[u64; 64]>,
}

impl Sets {
    fn words(&self) -> usize {
        (self.count as usize).div_ceil(64)
    }

    fn restore(&self) {
        let given = self.sets.iter().filter(|set| !set.is_null());
        for (set, saved) in given.zip(self.saved.chunks(self.words())) {
            // SAFETY: each set has room for `count` descriptors.
            unsafe { ptr::copy_nonoverlapping(saved.as_ptr(), set.cast(), saved.len()) };
        }
    }
}

impl List for Sets {
    fn copy(&self) -> Vec<pollfd> {
        let kinds = self.sets.iter().zip([POLLIN, libc::POLLOUT, libc::POLLPRI]);
        let sets = kinds.filter(|(set, _)| !set.is_null()).zip(self.saved.chunks(self.words()));
        sets.flat_map(|((_, events), words)| {
            let fds = (0..self.count).filter(|fd| words[*fd as usize / 64] >> (fd % 64) & 1 != 0);
            fds.map(move |fd| pollfd { fd, events, revents: 0 })
        })
        .collect()
    }

    fn ask(&mut self, sleep: Sleep) -> Result<usize> {
        if self.saved.is_empty() {
            for set in self.sets.into_iter().filter(|set| !set.is_null()) {
                // SAFETY: as in `restore`.
                let words = unsafe { std::slice::from_raw_parts(set.cast(), self.words()) };
                self.saved.extend_from_slice(words);
            }
        }
        self.restore();
        let (count, [read, write, other]) = (self.count, self.sets);
        // SAFETY: the sets and the mask are the program's arguments.
        let call =
            |time| unsafe { hidden::pselect::call(count, read, write, other, time, sleep.mask) };
        checked(sleep.with_time(call) as isize)
    }

    fn mark(&mut self, fd: usize) -> bool {
        // SAFETY: the descriptor was found in this set.
        let word = unsafe { &mut *self.sets[0].cast::<u64>().add(fd / 64) };
        let before = *word;
        *word |= 1 << (fd % 64);
        *word != before
    }
}

/// # Safety
/// As for `pselect`.
#[inline]
pub unsafe fn select(count: c_int, sets: [*mut fd_set; 3], sleep: Sleep) -> Option<c_int> {
    // The kernel reads no further than its own table, so programs get away with too high a count.
    let count = if count > libc::FD_SETSIZE as c_int { count.min(table_size()?) } else { count };
    let words = usize::try_from(count).ok().filter(|_| !sets[0].is_null())?.div_ceil(64);
    let fds = (0..words).flat_map(|index| {
        // SAFETY: the caller's promise.
        let word = unsafe { sets[0].cast::<u64>().add(index).read() };
        let lowest = |word: &u64| Some(word & word.wrapping_sub(1));
        let bits = std::iter::successors(Some(word), lowest).take_while(|word| *word != 0);
        bits.map(move |word| index * 64 + word.trailing_zeros() as usize)
    });
    let fds = fds.filter(|fd| *fd < count as usize).map(|fd| (fd, fd as c_int));
    Poll::run(Sets { count, sets, saved: SmallVec::new() }, fds, sleep)
}

/// How many descriptors the kernel's table for this thread has room for.
#[cold]
fn table_size() -> Option<c_int> {
    use rustix::fs::{Mode, OFlags, open};
    let mut status = [0; 1024];
    process::is_active().then_some(())?;
    let file = open(c"/proc/thread-self/status", OFlags::CLOEXEC, Mode::empty()).ok()?;
    rustix::io::read(file, &mut status).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("FDSize:"))?.trim().parse().ok()
}

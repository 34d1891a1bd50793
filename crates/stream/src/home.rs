//! The private directory in which the two ends of a connection meet.
//!
//! A channel is one file, linked under the cookie of each socket that has joined it. Only the kernel
//! says which cookies belong together, and only the directory's owner can open the file. Each mapping
//! keeps a shared `flock`, through fork too, so a file that can be locked exclusively is nobody's.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, SystemTime};

use cordage_ring::{Segment, Shared};
use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::thread::futex::{self, Flags};

use crate::layout::{Layout, MAGIC, Totals};
use crate::{Channel, Ends, Reason};

pub(crate) const TOTALS: &str = "totals";
/// What killed processes left is looked for each time that this many channels have been made, or
/// as many as the last look left, if that is more.
const SWEEP_EVERY: u64 = 1024;
/// Unread bytes that nobody maps are kept this long, for a reader that is in the middle of an exec.
const KEEP_UNREAD: Duration = Duration::from_secs(60);

/// Where one user's channels are.
#[derive(Debug)]
pub struct Home {
    pub(crate) path: PathBuf,
    pub(crate) totals: Segment<Totals>,
}

fn is_private(status: &fs::Stat) -> bool {
    status.st_uid == rustix::process::geteuid().as_raw() && status.st_mode & 0o077 == 0
}

/// Opens a file, unless another user could have written it.
fn open(path: &Path, flags: OFlags) -> io::Result<(OwnedFd, fs::Stat)> {
    let flags = flags | OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let file = fs::open(path, flags, Mode::RUSR | Mode::WUSR)?;
    let status = fs::fstat(&file)?;
    if is_private(&status) {
        Ok((file, status))
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

/// Opens a file, and keeps it from being removed for as long as it is open or mapped.
fn hold(path: &Path, flags: OFlags) -> io::Result<(OwnedFd, fs::Stat)> {
    loop {
        let (file, _) = open(path, flags)?;
        rustix::io::retry_on_intr(|| fs::flock(&file, FlockOperation::LockShared))?;
        let status = fs::fstat(&file)?;
        if status.st_nlink > 0 {
            return Ok((file, status));
        }
    }
}

/// Maps a file, and finishes making it if nobody has: every step can be repeated.
fn map<T: Shared, P>(
    (file, status): &(OwnedFd, fs::Stat),
    front: impl Fn(&T) -> (&P, &AtomicU64),
) -> io::Result<Segment<T>> {
    let map = if status.st_size == 0 { Segment::<T>::create } else { Segment::open };
    let segment = map(file.as_fd())?;
    let (front, magic) = front(&segment);
    segment.reserve(file.as_fd(), front)?;
    match magic.compare_exchange(0, MAGIC, SeqCst, SeqCst) {
        Ok(_) | Err(MAGIC) => segment.bequeath().map(|()| segment),
        Err(_) => Err(io::ErrorKind::InvalidData.into()),
    }
}

fn map_channel(file: &(OwnedFd, fs::Stat)) -> io::Result<Segment<Layout>> {
    map(file, |layout: &Layout| (&layout.front, &layout.front.head.magic))
}

impl Home {
    /// Opens the directory, making it if need be. It must be this user's alone.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::open_with_file(path).map(|(home, _)| home)
    }

    /// Also returns the totals' file, whose shared lock keeps the directory from being removed.
    pub(crate) fn open_with_file(path: &Path) -> io::Result<(Self, OwnedFd)> {
        let is_gone = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        let attempts = (0..4).map(|_| Self::try_open(path));
        let mut others = attempts.filter(|attempt| !attempt.as_ref().is_err_and(is_gone));
        others.next().unwrap_or_else(|| Self::try_open(path))
    }

    /// `NotFound` if the directory was being removed.
    fn try_open(path: &Path) -> io::Result<(Self, OwnedFd)> {
        match fs::mkdir(path, Mode::RWXU) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        let status = fs::lstat(path)?;
        if !is_private(&status) || !fs::FileType::from_raw_mode(status.st_mode).is_dir() {
            let why = "it is not a directory of this user's alone";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        let file = hold(&path.join(TOTALS), OFlags::CREATE)?;
        let totals = map(&file, |totals: &Totals| (totals, &totals.magic))?;
        Ok((Self { path: path.into(), totals }, file.0))
    }

    fn file(&self, cookie: u64) -> PathBuf {
        self.path.join(cookie.to_string())
    }

    fn hold(&self, cookie: u64, flags: OFlags) -> io::Result<Segment<Layout>> {
        map_channel(&hold(&self.file(cookie), flags)?)
    }

    /// Joins a connection's channel, which is made if this end is the first.
    pub fn join(&'static self, ends: Ends) -> io::Result<Channel> {
        let cookies = [ends.ours.min(ends.theirs), ends.ours.max(ends.theirs)];
        let end = usize::from(ends.ours == cookies[1]);
        let layout = self.hold(cookies[0], OFlags::CREATE)?;
        let (head, lanes) = (&layout.front.head, &layout.front.lanes);
        let mut fresh = false;
        for (place, cookie) in head.cookies.iter().zip(cookies) {
            match place.compare_exchange(0, cookie, SeqCst, SeqCst) {
                Ok(_) => fresh = true,
                Err(found) if found == cookie => {}
                Err(_) => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        if !lanes[end].writing.prepare() || !lanes[1 - end].reading.prepare() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        if end == 1 {
            // If this fails, it is there already, or else an exec goes on by TCP.
            let _ = fs::link(self.file(cookies[0]), self.file(cookies[1]));
        }
        head.inodes[end].store(ends.inode, SeqCst);
        if head.inodes[1 - end].load(SeqCst) != 0 && head.paired.swap(1, SeqCst) == 0 {
            self.totals.paired.fetch_add(1, Relaxed);
        }
        let every = SWEEP_EVERY.max(self.totals.kept.load(Relaxed).into()).next_power_of_two();
        if fresh && self.totals.made.fetch_add(1, Relaxed) % every == every - 1 {
            self.sweep();
        }
        Ok(Channel { layout, home: self, end, distant: false })
    }

    /// Makes a channel for a socket whose other end is reached over the fabric. One process has it.
    pub fn join_distant(&'static self, cookie: u64, inode: u64) -> io::Result<Channel> {
        let channel = self.join(Ends { ours: cookie, theirs: u64::MAX, inode, stranger: true })?;
        match channel.layout.front.head.distant.swap(1, SeqCst) {
            0 => Ok(Channel { distant: true, ..channel }),
            _ => Err(io::ErrorKind::AlreadyExists.into()),
        }
    }

    /// The channel that another holder of this socket has joined, if one has.
    pub fn rejoin(&'static self, cookie: u64) -> Option<Channel> {
        let layout = self.hold(cookie, OFlags::empty()).ok()?;
        let head = &layout.front.head;
        let end = head.cookies.iter().position(|found| found.load(SeqCst) == cookie)?;
        let joined = head.inodes[end].load(SeqCst) != 0 && head.cookies[1].load(SeqCst) != u64::MAX;
        joined.then_some(Channel { layout, home: self, end, distant: false })
    }

    /// Removes a channel if nobody holds it. False if it stays.
    pub(crate) fn tidy(&self, cookie: u64) -> bool {
        let Ok(file) = open(&self.file(cookie), OFlags::empty()) else { return true };
        if fs::flock(&file.0, FlockOperation::NonBlockingLockExclusive).is_err() {
            return false;
        }
        let mut names = [cookie; 3];
        if let Ok(layout) = map_channel(&file) {
            let front = &layout.front;
            let made = SystemTime::UNIX_EPOCH + Duration::from_secs(file.1.st_mtime as u64);
            // Nobody can join a distant channel again.
            let unread = front.head.distant.load(SeqCst) == 0
                && front.lanes.iter().any(|lane| lane.cursors.pending() != 0);
            if unread && made.elapsed().is_ok_and(|age| age < KEEP_UNREAD) {
                return false;
            }
            if front.head.counted.swap(1, SeqCst) == 0 {
                let read = front.lanes.iter().map(crate::survey::bytes_read);
                self.totals.bytes.fetch_add(read.fold(0, u64::wrapping_add), Relaxed);
            }
            names[..2].copy_from_slice(&[1, 0].map(|end| front.head.cookies[end].load(SeqCst)));
        }
        // A name that has just been given to a new file is not this one's to remove.
        for path in names.map(|name| self.file(name)) {
            if fs::lstat(&path).is_ok_and(|status| status.st_ino == file.1.st_ino) {
                let _ = fs::unlink(&path);
            }
        }
        true
    }

    /// Removes the channels whose holders have all gone.
    pub fn sweep(&self) {
        let mut kept = 0;
        for entry in self.path.read_dir().into_iter().flatten().flatten() {
            if let Some(cookie) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
                kept += u32::from(!self.tidy(cookie));
            }
        }
        self.totals.kept.store(kept, Relaxed);
    }

    pub(crate) fn count(&self, reason: Reason) {
        self.totals.retired[reason as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn summon(&self) {
        self.totals.summons.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.totals.summons, Flags::empty(), i32::MAX as u32);
    }

    /// A count that changes when some reader wants its bytes by TCP.
    pub fn summons(&self) -> u32 {
        self.totals.summons.load(SeqCst)
    }

    /// Sleeps for at most `time`, while the count of [summons](Self::summons) is `seen`.
    pub fn await_summons(&self, seen: u32, time: Duration) {
        let time = time.try_into().unwrap_or_default();
        let _ = futex::wait(&self.totals.summons, Flags::empty(), seen, Some(&time));
    }
}

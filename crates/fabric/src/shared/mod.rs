//! The fabric directory and the layouts of the files in it.
//!
//! It holds one file named `directory`, and three for each endpoint: `ID.life`, which is made first
//! and removed last, `ID.bell` and `ID.inbox`.

pub(crate) mod directory;
pub(crate) mod inbox;
pub(crate) mod names;

use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use cordage_ring::{Bell, Lifeline, Segment, Watch};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use self::directory::Directory;
use self::inbox::Inbox;
use crate::error::{Error, Result};
use crate::options::Options;

/// The first word of each mapped file: "cordage", and the version of the layouts in this module.
const MAGIC: u64 = u64::from_le_bytes(*b"cordage\x01");

/// An endpoint's number on its fabric. It is not used again for four thousand million attachments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct EndpointId(NonZeroU32);

impl EndpointId {
    /// From a shared word, in which zero means nobody.
    #[inline]
    pub(crate) fn new(word: u32) -> Option<Self> {
        NonZeroU32::new(word).map(Self)
    }

    #[inline]
    pub(crate) fn get(self) -> u32 {
        self.0.get()
    }

    pub(crate) fn file(self, kind: &str) -> String {
        format!("{}.{kind}", self.0)
    }
}

/// A fabric directory, opened without joining it.
#[derive(Debug)]
pub struct Fabric {
    path: PathBuf,
    folder: OwnedFd,
    pub(crate) directory: Segment<Directory>,
}

/// The files of a new endpoint.
pub(crate) struct Files {
    pub(crate) id: EndpointId,
    pub(crate) lifeline: Lifeline,
    pub(crate) bell: Bell,
    pub(crate) inbox: Segment<Inbox>,
}

fn failure(path: &Path, error: impl Into<io::Error>) -> Error {
    match error.into() {
        error if error.kind() == io::ErrorKind::InvalidData => Error::Version(path.into()),
        error if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => error.into(),
        error => Error::Directory(path.into(), error),
    }
}

fn check_owner(path: &Path, stat: &fs::Stat) -> Result<()> {
    let mine = stat.st_uid == rustix::process::geteuid().as_raw();
    if mine { Ok(()) } else { Err(Error::ForeignOwner(path.into(), stat.st_uid)) }
}

/// Opens a file of the fabric's, unless another user has put it there.
fn open_file(path: &Path, folder: BorrowedFd<'_>, name: &str, extra: OFlags) -> Result<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | extra;
    let file =
        fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR).map_err(|e| failure(path, e))?;
    check_owner(path, &fs::fstat(&file)?)?;
    Ok(file)
}

fn check_magic(path: &Path, magic: &AtomicU64) -> Result<()> {
    if magic.load(Ordering::Acquire) == MAGIC { Ok(()) } else { Err(Error::Version(path.into())) }
}

impl Fabric {
    /// Opens the fabric, making it if need be, and removes what dead processes have left in it.
    pub fn open(options: &Options) -> Result<Self> {
        let default = || format!("/dev/shm/cordage-{}", rustix::process::geteuid().as_raw()).into();
        let path = options.fabric.clone().unwrap_or_else(default);
        let fail = |error: io::Error| failure(&path, error);
        std::os::unix::fs::DirBuilderExt::mode(std::fs::DirBuilder::new().recursive(true), 0o700)
            .create(&path)
            .map_err(fail)?;
        // Anybody can plant a link under the default name.
        let follow = if options.fabric.is_none() { OFlags::NOFOLLOW } else { OFlags::empty() };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC | follow;
        let folder = fs::open(&path, flags, Mode::empty()).map_err(|e| fail(e.into()))?;
        check_owner(&path, &fs::fstat(&folder)?)?;

        // Whoever finds the file unfinished finishes it: every step can be repeated.
        let file = open_file(&path, folder.as_fd(), "directory", OFlags::CREATE)?;
        let fresh = fs::fstat(&file)?.st_size == 0;
        let map = if fresh { Segment::<Directory>::create } else { Segment::open };
        let directory = map(file.as_fd()).map_err(fail)?;
        directory.reserve(file.as_fd(), &directory.magic).map_err(fail)?;
        if directory.magic.load(Ordering::Acquire) == 0 {
            directory.reserve(file.as_fd(), &*directory).map_err(fail)?;
            let _ = directory.magic.compare_exchange(0, MAGIC, Ordering::AcqRel, Ordering::Acquire);
        }
        check_magic(&path, &directory.magic)?;
        let fabric = Self { path, folder, directory };
        fabric.sweep()?;
        Ok(fabric)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Checks that a process could join now: that the directory is writable and has room.
    pub fn check(&self) -> Result<()> {
        let files = self.create_endpoint()?;
        let room = self.reserve(files.id, &files.inbox, &files.inbox.lanes[..4]);
        self.remove(files.id);
        room
    }

    /// The bytes that are free in its file system, and the bytes in all.
    pub fn space(&self) -> Result<(u64, u64)> {
        let stat = fs::fstatvfs(&self.folder)?;
        Ok((
            stat.f_bavail.saturating_mul(stat.f_frsize),
            stat.f_blocks.saturating_mul(stat.f_frsize),
        ))
    }

    pub(crate) fn folder(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }

    pub(crate) fn failure(&self, error: impl Into<io::Error>) -> Error {
        failure(&self.path, error)
    }

    fn inbox_file(&self, id: EndpointId, extra: OFlags) -> Result<OwnedFd> {
        open_file(&self.path, self.folder(), &id.file("inbox"), extra)
    }

    pub(crate) fn create_endpoint(&self) -> Result<Files> {
        let (id, lifeline) = loop {
            let id = self.directory.next_endpoint();
            match Lifeline::create(self.folder(), &id.file("new"), &id.file("life")) {
                Ok(lifeline) => break (id, lifeline),
                // A sweep took the draft for a dead process's, unless the whole folder is gone.
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound
                        && fs::fstat(&self.folder)?.st_nlink > 0 => {}
                Err(error) => return Err(self.failure(error)),
            }
        };
        let rest = || {
            let bell =
                Bell::create(self.folder(), &id.file("bell")).map_err(|e| self.failure(e))?;
            let file = self.inbox_file(id, OFlags::CREATE | OFlags::EXCL)?;
            let inbox = Segment::<Inbox>::create(file.as_fd()).map_err(|e| self.failure(e))?;
            inbox.reserve(file.as_fd(), &inbox.head).map_err(|e| self.failure(e))?;
            Ok(Files { id, lifeline, bell, inbox })
        };
        rest().inspect_err(|_| self.remove(id))
    }

    /// Maps an endpoint's inbox; `None` if it is gone, or not yet complete.
    pub(crate) fn map_inbox(&self, id: EndpointId) -> Result<Option<Segment<Inbox>>> {
        let file = match self.inbox_file(id, OFlags::empty()) {
            Err(error) if error.errno() == libc::ENOENT => return Ok(None),
            file => file?,
        };
        // Read from the file, because touching a hole through the mapping could raise SIGBUS.
        let mut magic = [0; 8];
        rustix::io::pread(&file, &mut magic, 0)?;
        if magic == [0; 8] {
            return Ok(None);
        }
        let inbox = Segment::<Inbox>::open(file.as_fd()).map_err(|e| self.failure(e))?;
        check_magic(&self.path, &inbox.head.magic)?;
        Ok(Some(inbox))
    }

    /// Gives memory to a part of an endpoint's inbox.
    pub(crate) fn reserve<P: ?Sized>(
        &self,
        id: EndpointId,
        inbox: &Segment<Inbox>,
        part: &P,
    ) -> Result<()> {
        inbox
            .reserve(self.inbox_file(id, OFlags::empty())?.as_fd(), part)
            .map_err(|e| self.failure(e))
    }

    /// Zeroes a ring of an endpoint's inbox, and gives its memory back.
    pub(crate) fn discard(&self, id: EndpointId, inbox: &Segment<Inbox>, ring: &[AtomicU64]) {
        match self.inbox_file(id, OFlags::empty()) {
            Ok(file) => inbox.discard(file.as_fd(), ring),
            Err(_) => ring.iter().for_each(|word| word.store(0, Ordering::Relaxed)),
        }
    }

    /// The endpoints that have a file of this kind.
    pub(crate) fn list(&self, kind: &str) -> Result<Vec<EndpointId>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = fs::openat(&self.folder, ".", flags, Mode::empty()).and_then(fs::Dir::new);
        let mut ids = Vec::new();
        for entry in entries.map_err(|e| self.failure(e))? {
            let entry = entry.map_err(|e| self.failure(e))?;
            let name = entry.file_name().to_string_lossy();
            let id = name.split_once('.').and_then(|(id, _)| EndpointId::new(id.parse().ok()?));
            ids.extend(id.filter(|id| id.file(kind) == name));
        }
        ids.sort_unstable();
        Ok(ids)
    }

    fn sweep(&self) -> Result<()> {
        let is_dead = |name: &str| matches!(Watch::open(self.folder(), name), Ok(None));
        for id in self.list("life")? {
            if is_dead(&id.file("life")) {
                self.remove(id);
            }
        }
        for draft in self.list("new")?.into_iter().map(|id| id.file("new")) {
            if is_dead(&draft) {
                self.unlink(&draft);
            }
        }
        Ok(())
    }

    /// Removes all trace of an endpoint that has ended, but for its share of the totals. Any number
    /// of processes may do this at once, and any of them may die half-way.
    pub(crate) fn remove(&self, id: EndpointId) {
        let inbox = self.map_inbox(id).ok().flatten();
        if let Some(inbox) = &inbox
            && inbox.head.counted.swap(1, Ordering::AcqRel) == 0
        {
            inbox.records().iter().for_each(|record| self.directory.retire(record));
        }
        self.directory.release_blocks(id);
        if inbox.is_none_or(|inbox| inbox.head.has_names.load(Ordering::Acquire) != 0) {
            self.directory.names.withdraw_all(id);
        }
        ["inbox", "bell", "life"].into_iter().for_each(|kind| self.unlink(&id.file(kind)));
    }

    fn unlink(&self, name: &str) {
        // What another sweep has removed is gone, and what cannot be removed is tried again next time.
        let _: Result<(), Errno> = fs::unlinkat(&self.folder, name, AtFlags::empty());
    }
}

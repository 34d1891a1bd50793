//! A fabric that is nothing but the files of one user's directory.
//!
//! It holds one file named `directory`, and three for each endpoint: `ID.life`, which is made first
//! and removed last, `ID.bell` and `ID.inbox`.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cordage_link::calls::Mode;
use cordage_link::directory::Directory;
use cordage_link::inbox::Inbox;
use cordage_link::status::{EndpointStatus, Snapshot, settled};
use cordage_link::{Door, EndpointId, MAGIC, cgroup};
use cordage_ring::{Bell, Lifeline, Segment, Watch};
use rustix::fs::{self, AtFlags, OFlags};

use super::{Joined, Met, check_owner, failure};
use crate::error::{Error, Result};

pub(super) struct Folder {
    path: PathBuf,
    pub(super) fd: Arc<OwnedFd>,
}

pub(super) fn file(id: EndpointId, kind: &str) -> String {
    format!("{}.{kind}", id.get())
}

impl Folder {
    pub(super) fn open(path: &Path, fd: OwnedFd) -> Result<(Self, Segment<Directory>)> {
        check_owner(path, &fs::fstat(&fd)?)?;
        let folder = Self { path: path.into(), fd: Arc::new(fd) };
        let fail = |error| folder.failure(error);
        // Whoever finds the file unfinished finishes it: every step can be repeated.
        let file = folder.open_file("directory", OFlags::CREATE)?;
        let fresh = fs::fstat(&file)?.st_size == 0;
        let map = if fresh { Segment::<Directory>::create } else { Segment::open };
        let directory = map(file.as_fd()).map_err(fail)?;
        directory.reserve(file.as_fd(), &directory.magic).map_err(fail)?;
        if directory.magic.load(Ordering::Acquire) == 0 {
            directory.reserve_through(file.as_fd(), &directory.mailroom.places).map_err(fail)?;
            let _ = directory.magic.compare_exchange(0, MAGIC, Ordering::AcqRel, Ordering::Acquire);
        }
        folder.check_magic(&directory.magic)?;
        Ok((folder, directory))
    }

    fn failure(&self, error: impl Into<io::Error>) -> Error {
        failure(&self.path, error)
    }

    /// Opens a file of the fabric's, unless another user has put it there.
    pub(super) fn open_file(&self, name: &str, extra: OFlags) -> Result<OwnedFd> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | extra;
        let file = fs::openat(&self.fd, name, flags, fs::Mode::RUSR | fs::Mode::WUSR)
            .map_err(|e| self.failure(e))?;
        check_owner(&self.path, &fs::fstat(&file)?)?;
        Ok(file)
    }

    fn check_magic(&self, magic: &AtomicU64) -> Result<()> {
        if magic.load(Ordering::Acquire) == MAGIC {
            Ok(())
        } else {
            Err(Error::Version(self.path.clone()))
        }
    }

    pub(super) fn space(&self) -> Result<(u64, u64)> {
        let stat = fs::fstatvfs(&self.fd)?;
        Ok((
            stat.f_bavail.saturating_mul(stat.f_frsize),
            stat.f_blocks.saturating_mul(stat.f_frsize),
        ))
    }

    pub(super) fn join(&self, directory: &Directory, lid: u16) -> Result<Joined> {
        let (id, lifeline) = loop {
            let id = directory.next_endpoint();
            match Lifeline::create(self.fd.as_fd(), &file(id, "new"), &file(id, "life")) {
                Ok(lifeline) => break (id, Some(lifeline)),
                // A sweep took the draft for a dead process's, unless the whole folder is gone.
                Err(error)
                    if error.kind() == ErrorKind::NotFound && fs::fstat(&self.fd)?.st_nlink > 0 => {
                }
                Err(error) => return Err(self.failure(error)),
            }
        };
        let rest = || {
            let bell =
                Bell::create(self.fd.as_fd(), &file(id, "bell")).map_err(|e| self.failure(e))?;
            let file = self.open_file(&file(id, "inbox"), OFlags::CREATE | OFlags::EXCL)?;
            let inbox = Segment::<Inbox>::create(file.as_fd()).map_err(|e| self.failure(e))?;
            inbox.reserve(file.as_fd(), &inbox.head).map_err(|e| self.failure(e))?;
            if let Some(name) = cgroup::of("self") {
                directory.cgroups.enrol(&inbox, &name);
            }
            let door = Door::new(Arc::new(inbox), bell);
            Ok(Joined { id, mode: Mode::Direct, lid, door, bell: None, outbox: None, lifeline })
        };
        rest().inspect_err(|_| self.remove(directory, id))
    }

    /// Maps an endpoint's inbox; `None` if it is gone, or not yet complete.
    pub(super) fn map_inbox(&self, id: EndpointId) -> Result<Option<Segment<Inbox>>> {
        let file = match self.open_file(&file(id, "inbox"), OFlags::empty()) {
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
        self.check_magic(&inbox.head.magic)?;
        Ok(Some(inbox))
    }

    pub(super) fn watch(&self, id: EndpointId) -> Result<Option<Watch>> {
        Watch::open(self.fd.as_fd(), &file(id, "life")).map_err(|e| self.failure(e))
    }

    pub(super) fn meet(&self, id: EndpointId) -> Result<Met> {
        let watch = self.watch(id)?;
        let inbox = self.map_inbox(id)?.filter(|inbox| !inbox.head.pulse.has_stopped());
        let (Some(watch), Some(inbox)) = (watch, inbox) else { return Ok(Met::Gone) };
        let lid = inbox.head.lid.load(Ordering::Relaxed) as u16;
        match Bell::open(self.fd.as_fd(), &file(id, "bell")) {
            Ok(bell) => Ok(Met::Neighbour(lid, Door::new(Arc::new(inbox), bell), Some(watch))),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Met::Gone),
            Err(error) => Err(self.failure(error)),
        }
    }

    pub(super) fn reserve<P: ?Sized>(
        &self,
        id: EndpointId,
        inbox: &Segment<Inbox>,
        part: &P,
    ) -> Result<()> {
        let file = self.open_file(&file(id, "inbox"), OFlags::empty())?;
        inbox.reserve(file.as_fd(), part).map_err(|e| self.failure(e))
    }

    /// The endpoints that have a file of this kind.
    pub(super) fn list(&self, kind: &str) -> Result<Vec<EndpointId>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = fs::openat(&self.fd, ".", flags, fs::Mode::empty()).and_then(fs::Dir::new);
        let mut ids = Vec::new();
        for entry in entries.map_err(|e| self.failure(e))? {
            let entry = entry.map_err(|e| self.failure(e))?;
            let name = entry.file_name().to_string_lossy();
            let id = name.split_once('.').and_then(|(id, _)| EndpointId::new(id.parse().ok()?));
            ids.extend(id.filter(|id| file(*id, kind) == name));
        }
        ids.sort_unstable();
        Ok(ids)
    }

    fn is_held(&self, name: &str) -> bool {
        !matches!(Watch::open(self.fd.as_fd(), name), Ok(None))
    }

    pub(super) fn is_alive(&self, id: EndpointId) -> bool {
        self.is_held(&file(id, "life"))
    }

    pub(super) fn sweep(&self, directory: &Directory) -> Result<()> {
        self.list("life")?
            .into_iter()
            .filter(|id| !self.is_alive(*id))
            .for_each(|id| self.remove(directory, id));
        let drafts = self.list("new")?.into_iter().map(|id| file(id, "new"));
        drafts.filter(|draft| !self.is_held(draft)).for_each(|draft| self.unlink(&draft));
        Ok(())
    }

    /// Removes all trace of an endpoint that has ended, but for its share of the totals. Any number
    /// of processes may do this at once, and any of them may die half-way.
    pub(super) fn remove(&self, directory: &Directory, id: EndpointId) {
        let inbox = self.map_inbox(id).ok().flatten();
        // Counts are moved, not copied, so whoever comes next takes up what a remover that exited has left.
        if let Some(inbox) = &inbox {
            directory.cgroups.retire(inbox);
        }
        directory.release_blocks(id);
        directory.mailroom.release(id);
        if inbox.is_none_or(|inbox| inbox.head.has_names.load(Ordering::Acquire) != 0) {
            directory.names.withdraw_all(id);
        }
        ["inbox", "bell", "life"].into_iter().for_each(|kind| self.unlink(&file(id, kind)));
    }

    pub(super) fn unlink(&self, name: &str) {
        // What another sweep has removed is gone, and what cannot be removed is tried again next time.
        let _ = fs::unlinkat(&self.fd, name, AtFlags::empty());
    }

    pub(super) fn snapshot(&self, directory: &Directory) -> Result<Snapshot> {
        settled(|| directory.cgroups.retired(), || self.survey(directory)).1
    }

    fn survey(&self, directory: &Directory) -> Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        for id in self.list("inbox")? {
            match self.map_inbox(id)? {
                Some(inbox) if inbox.head.pulse.has_stopped() => self.remove(directory, id),
                Some(inbox) => snapshot.endpoints.push(EndpointStatus::of(
                    id,
                    &inbox,
                    inbox.records(),
                    directory,
                )),
                None => {}
            }
        }
        snapshot.sections.extend(cordage_link::status::card::section(&snapshot.endpoints));
        snapshot.cgroups = directory.cgroups.read(&snapshot.endpoints);
        snapshot.cgroups.iter().for_each(|group| snapshot.totals += group.traffic);
        Ok(snapshot)
    }
}

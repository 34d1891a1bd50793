//! Where a fabric lives: in the files of a directory, or in a daemon behind a socket there.

mod boards;
mod embedded;
mod managed;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordage_link::calls::{Mode, Reply, Request, SOCKET, SYSTEM_FABRIC};
use cordage_link::directory::Directory;
use cordage_link::ethernet::Ethernet;
use cordage_link::inbox::Inbox;
use cordage_link::mailbox::{Mailbox, Office};
use cordage_link::names::{Name, Ticket};
use cordage_link::status::Snapshot;
use cordage_link::{Door, EndpointId};
use cordage_ring::process::uncancellable;
use cordage_ring::{Bell, Lifeline, Segment, Watch};
use cordage_transport::Refusal;
use rustix::fs::{self, AtFlags, OFlags};

pub(crate) use self::boards::Opened;
use self::embedded::Folder;
pub(crate) use self::managed::Daemon;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::port::Port;

enum Home {
    Embedded(Folder),
    Managed(Daemon),
}

/// A fabric, opened without joining it.
pub struct Fabric {
    path: PathBuf,
    home: Home,
    /// A daemon's is mapped read-only.
    pub(crate) directory: Arc<Segment<Directory>>,
}

crate::api::handle!(Fabric);

/// What a new endpoint is given.
pub(crate) struct Joined {
    pub(crate) id: EndpointId,
    pub(crate) mode: Mode,
    pub(crate) lid: u16,
    /// Its own inbox, and what rings its own doorbell.
    pub(crate) door: Door,
    /// The doorbell's other end, if it is not the same descriptor.
    pub(crate) bell: Option<Bell>,
    /// Where it leaves frames for the daemon, in a lane for each destination.
    pub(crate) outbox: Option<Door>,
    pub(crate) lifeline: Option<Lifeline>,
}

/// What there is of another endpoint, and its LID.
pub(crate) enum Met {
    Gone,
    /// Its inbox can be written directly. Without a daemon, its lifeline tells of its end.
    Neighbour(u16, Door, Option<Watch>),
    /// It is reached through the daemon.
    Distant(u16),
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

/// Opens the fabric directory, making it if need be.
fn open_folder(options: &Options) -> Result<(PathBuf, OwnedFd)> {
    let path = options.directory();
    let private = options.fabric.is_none() && path != Path::new(SYSTEM_FABRIC);
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)
        .map_err(|e| failure(&path, e))?;
    // Anybody can plant a link, or a daemon, under the private name.
    let follow = if private { OFlags::NOFOLLOW } else { OFlags::empty() };
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC | follow;
    let folder = fs::open(&path, flags, fs::Mode::empty()).map_err(|e| failure(&path, e))?;
    if private {
        check_owner(&path, &fs::fstat(&folder)?)?;
    }
    Ok((path, folder))
}

impl Fabric {
    /// Opens the fabric. An embedded one is made if need be, and cleared of what dead processes left.
    pub fn open(options: &Options) -> Result<Self> {
        let (path, folder) = open_folder(options)?;
        if fs::statat(&folder, SOCKET, AtFlags::empty()).is_ok() {
            let (daemon, directory) = Daemon::connect(&path, folder.as_fd())?;
            return Ok(Self { path, home: Home::Managed(daemon), directory: directory.into() });
        }
        let (folder, directory) = Folder::open(&path, folder)?;
        folder.sweep(&directory)?;
        Ok(Self { path, home: Home::Embedded(folder), directory: directory.into() })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether a daemon serves it.
    pub fn is_managed(&self) -> bool {
        self.daemon().is_some()
    }

    /// Checks that a process could join now with these options, and returns the mode that it would get.
    pub fn check(&self, options: &Options) -> Result<Mode> {
        if let Some(cpu) = options.progress_cpu {
            let trial = std::thread::Builder::new().spawn(move || crate::endpoint::pin(cpu))?;
            trial.join().unwrap_or(Ok(()))?;
        }
        match &self.home {
            Home::Embedded(folder) => {
                let Joined { id, door, mode, lifeline: _held, .. } = self.join(options)?;
                let room = folder.reserve(id, &door.inbox, &door.inbox.lanes[..4]);
                self.remove(id);
                room.map(|()| mode)
            }
            Home::Managed(daemon) => daemon.check(options),
        }
    }

    /// The port that a device opened with these options would have. It brings a virtual host into being.
    pub fn port(&self, options: &Options) -> Result<Port> {
        if let Some(interface) = self.interface(options)? {
            return Ok(Port::on(&interface));
        }
        if options.device >= crate::limits::MAX_DEVICES {
            return Err(Error::invalid("a host has at most 8 devices"));
        }
        let hosts = &self.directory.virtual_hosts;
        if let Some(name) = &options.host {
            match self.daemon() {
                None => _ = hosts.claim(name),
                Some(daemon) if hosts.find(name).is_none() => _ = daemon.check(options)?,
                Some(_) => {}
            }
        }
        let lid = self.directory.lid_of(options.host.as_ref(), options.device);
        Ok(Port::with_lid(lid.ok_or(Error::full("the fabric's table of virtual hosts"))?))
    }

    /// The interface of the RoCEv2 device, if a daemon offers this process one.
    pub fn ethernet(&self) -> Result<Option<Ethernet>> {
        match self.daemon().map(|daemon| daemon.call(&Request::Ethernet)).transpose()? {
            Some((Reply::Ethernet(interface), _)) => Ok(interface),
            _ => Ok(None),
        }
    }

    /// The same, if that is the device that these options ask for.
    pub(crate) fn interface(&self, options: &Options) -> Result<Option<Ethernet>> {
        let missing = || {
            let why = "the RoCE device needs a daemon whose [roce] section admits this tenant";
            Error::Daemon(libc::ENODEV, why.into())
        };
        (options.device == Options::ROCE).then(|| self.ethernet()?.ok_or_else(missing)).transpose()
    }

    /// The bytes that are free for its rings, and the bytes in all. Both are zero if there is no limit.
    pub fn space(&self) -> Result<(u64, u64)> {
        self.folder().map_or(Ok((0, 0)), Folder::space)
    }

    /// Reads the endpoints and the totals. A daemon shows a tenant only its own.
    pub fn snapshot(&self) -> Result<Snapshot> {
        match &self.home {
            Home::Embedded(folder) => folder.snapshot(&self.directory),
            Home::Managed(daemon) => match daemon.call(&Request::Status)?.0 {
                Reply::Status(snapshot) => Ok(snapshot),
                _ => Err(Error::Version(self.path.clone())),
            },
        }
    }

    pub(crate) fn daemon(&self) -> Option<&Daemon> {
        match &self.home {
            Home::Managed(daemon) => Some(daemon),
            Home::Embedded(_) => None,
        }
    }

    fn folder(&self) -> Option<&Folder> {
        match &self.home {
            Home::Embedded(folder) => Some(folder),
            Home::Managed(_) => None,
        }
    }

    /// The descriptor that hangs up when the daemon ends.
    pub(crate) fn daemon_fd(&self) -> Option<BorrowedFd<'_>> {
        self.daemon().map(AsFd::as_fd)
    }

    pub(crate) fn join(&self, options: &Options) -> Result<Joined> {
        match (&self.home, options.mode) {
            (Home::Managed(daemon), _) => daemon.join(options),
            (Home::Embedded(folder), None | Some(Mode::Direct)) => {
                folder.join(&self.directory, self.port(options)?.lid)
            }
            (Home::Embedded(_), Some(mode)) => {
                let why = format!(
                    "mode {mode} needs a daemon, and none serves {:?}; start `cordage daemon` there",
                    self.path
                );
                Err(Error::Daemon(libc::EOPNOTSUPP, why))
            }
        }
    }

    /// Posts and polls get here, and the C border leaves those cancellable.
    pub(crate) fn meet(&self, id: EndpointId) -> Result<Met> {
        uncancellable(|| match &self.home {
            Home::Embedded(folder) => folder.meet(id),
            Home::Managed(_) if id.is_proxy() => {
                Ok(self.directory.abroad.lid_of(id).map_or(Met::Gone, Met::Distant))
            }
            Home::Managed(daemon) => daemon.meet(id),
        })
    }

    /// Gives a new endpoint of an embedded fabric a mailbox, if one is to be had.
    pub(crate) fn claim_mailbox(&self, id: EndpointId, lid: u16) -> Option<Mailbox> {
        let folder = self.folder()?;
        let file = folder.open_file("directory", OFlags::empty()).ok()?;
        let office = Office { directory: self.directory.clone(), file, folder: folder.fd.clone() };
        Mailbox::claim(office, id, lid)
    }

    /// The lifeline of an embedded fabric's endpoint, unless that has ended.
    pub(crate) fn watch(&self, id: EndpointId) -> Result<Option<Watch>> {
        self.folder().map_or(Ok(None), |folder| uncancellable(|| folder.watch(id)))
    }

    /// Whether an endpoint is running. One that cannot be looked at counts as running.
    pub(crate) fn is_alive(&self, id: EndpointId) -> bool {
        match &self.home {
            Home::Embedded(folder) => uncancellable(|| folder.is_alive(id)),
            Home::Managed(_) if id.is_proxy() => self.directory.abroad.lid_of(id).is_some(),
            Home::Managed(daemon) => {
                matches!(daemon.call(&Request::IsAlive(id)), Ok((Reply::Done, _)))
            }
        }
    }

    /// Removes all trace of an endpoint that has ended. A daemon does that by itself.
    pub(crate) fn remove(&self, id: EndpointId) {
        if let Some(folder) = self.folder() {
            folder.remove(&self.directory, id);
        }
    }

    /// Gives memory to a part of an endpoint's inbox. A daemon's inboxes are in no file system to fill.
    pub(crate) fn reserve<P: ?Sized>(
        &self,
        id: EndpointId,
        inbox: &Arc<Segment<Inbox>>,
        part: &P,
    ) -> Result<()> {
        self.folder().map_or(Ok(()), |folder| uncancellable(|| folder.reserve(id, inbox, part)))
    }

    pub(crate) fn claim_block(&self, id: EndpointId) -> Result<u32> {
        let block =
            match self.daemon().map(|daemon| daemon.call(&Request::ClaimBlock)).transpose()? {
                None => self.directory.claim_block(id),
                Some((Reply::Block(block), _)) => Some(block),
                Some(_) => None,
            };
        Ok(block.ok_or(Refusal::Full("the fabric's queue pair numbers"))?)
    }

    /// Puts a name in the table, whatever else is there. The error says whether it is another tenant's.
    pub(crate) fn insert_name(&self, id: EndpointId, name: &Name) -> Result<Ticket, bool> {
        match self.daemon().map(|daemon| daemon.call(&Request::InsertName(*name))) {
            None => self.directory.names.insert(id, name).ok_or(false),
            Some(Ok((Reply::Ticket(ticket), _))) => Ok(ticket),
            Some(refused) => Err(refused.is_err_and(|error| error.errno() == libc::EADDRINUSE)),
        }
    }

    pub(crate) fn withdraw_name(&self, ticket: Ticket) {
        match self.daemon() {
            None => self.directory.names.withdraw(ticket),
            // If the daemon has gone, so have its names.
            Some(daemon) => _ = daemon.call(&Request::WithdrawName(ticket)),
        }
    }
}

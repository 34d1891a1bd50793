//! XRC domains.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_link::calls::Request;
use cordage_transport::{Capacity, Config, Service};

use super::{Device, QueuePair, handle};
use crate::engine::{Pair, Queues};
use crate::error::{Error, Result};
use cordage_link::names::{Name, Space, Ticket, Unclaimed};

/// The targets and shared receive queues, of one process or several, that may be used together.
pub struct XrcDomain(pub(super) Arc<Domain>);

handle!(XrcDomain, used by "a target or a shared receive queue");

pub(super) struct Domain {
    pub(super) device: Device,
    pub(super) id: u64,
    /// This process's part in a shared domain. The open file keeps its inode's number from being reused.
    shared: Option<(Ticket, OwnedFd)>,
}

impl Device {
    /// Makes an XRC domain for this process alone.
    pub fn xrc_domain(&self) -> Result<XrcDomain> {
        self.endpoint.check_infiniband("XRC on RoCE")?;
        self.endpoint.check()?;
        let id = 1 << 63
            | u64::from(self.endpoint.id.get()) << 31
            | u64::from(self.endpoint.new_domain());
        Ok(XrcDomain(Arc::new(Domain { device: self.clone(), id, shared: None })))
    }

    /// Opens the XRC domain that every process which names this file shares. It exists while one has it
    /// open; `create` and `exclusive` act as `O_CREAT` and `O_EXCL` do.
    pub fn shared_xrc_domain(
        &self,
        file: BorrowedFd<'_>,
        create: bool,
        exclusive: bool,
    ) -> Result<XrcDomain> {
        self.endpoint.check_infiniband("XRC on RoCE")?;
        let endpoint = &self.endpoint;
        endpoint.check()?;
        let (stat, file) = (rustix::fs::fstat(file)?, file.try_clone_to_owned()?);
        let name = Name::of_address(
            Space::XrcDomain,
            (u128::from(stat.st_dev) << 64 | u128::from(stat.st_ino)).to_le_bytes(),
        );
        if !create
            && !endpoint
                .fabric
                .directory
                .names
                .holders(name)
                .any(|holder| endpoint.is_alive(holder))
        {
            return Err(io::Error::from_raw_os_error(libc::EAGAIN).into());
        }
        let ticket =
            endpoint.publish(&name, |other| exclusive && other.name == name).map_err(|why| {
                match why {
                    Unclaimed::Taken => Error::invalid("the XRC domain exists already"),
                    Unclaimed::Full => Error::full("the fabric's table of names"),
                }
            })?;
        let id = (stat.st_ino ^ stat.st_dev.wrapping_mul(0x9e37_79b9_7f4a_7c15)) & !(1 << 63);
        Ok(XrcDomain(Arc::new(Domain { device: self.clone(), id, shared: Some((ticket, file)) })))
    }
}

impl XrcDomain {
    /// Makes a target in the reset state, whose events carry `tag`. It lasts until this process has
    /// dropped its last handle to it.
    pub fn target(&self, tag: u64) -> Result<QueuePair> {
        let device = &self.0.device;
        device.endpoint.check()?;
        if let (Some(daemon), Some(_)) = (device.endpoint.fabric.daemon(), &self.0.shared) {
            // The domain's other processes need the target's record.
            daemon.call(&Request::ShareInbox)?;
        }
        let (service, capacity) = (Service::XrcReceive, Capacity::default());
        let config = Config {
            service,
            number: 0,
            lid: device.port().lid,
            domain: 0,
            capacity,
            signal_all: false,
            shared_receives: true,
        };
        let queues = Queues { xrc_domain: self.0.id, ..Queues::default() };
        Ok(self.handle(Pair::create(&device.endpoint, config, queues, device.reporter(tag))?))
    }

    /// Another handle to a target of this domain. Another process's can be queried but not modified.
    pub fn open_target(&self, number: u32) -> Result<QueuePair> {
        let endpoint = &self.0.device.endpoint;
        endpoint.check()?;
        let hold = |pair: &Arc<Pair>| {
            let another = |handles: u32| (handles > 0).then(|| handles.saturating_add(1));
            pair.record().xrc_domain.load(Ordering::Relaxed) == self.0.id
                && pair.handles.fetch_update(Ordering::AcqRel, Ordering::Acquire, another).is_ok()
        };
        let pair = endpoint.xrc_target(number).filter(hold);
        Ok(self
            .handle(pair.ok_or(Error::invalid("the XRC domain has no target with that number"))?))
    }

    fn handle(&self, pair: Arc<Pair>) -> QueuePair {
        QueuePair::of(pair, self.0.device.clone(), vec![self.0.clone()])
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if let Some((ticket, _)) = self.shared.as_ref().filter(|_| !self.device.is_inherited()) {
            self.device.endpoint.fabric.withdraw_name(*ticket);
        }
    }
}

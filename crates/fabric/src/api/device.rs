//! The device, and protection domains.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_link::ethernet::Ethernet;
use cordage_link::status::bulletin::MAX_BULLETIN;
use cordage_transport::Address;

use super::{AsyncEvent, handle};
use crate::endpoint::Attachment;
use crate::engine::Reporter;
use crate::error::Result;
use crate::event_queue::EventQueue;
use crate::options::Options;
use crate::port::Port;

/// An open device: an endpoint on a fabric, and a queue of asynchronous events. Clones share both.
///
/// In a forked child, calls on the parent's objects fail with [`Error::Inherited`](crate::Error), and
/// dropping them does nothing.
#[derive(Clone)]
pub struct Device {
    pub(crate) endpoint: Arc<Attachment>,
    events: Arc<EventQueue<AsyncEvent>>,
}

handle!(Device);

impl Device {
    /// Attaches to a fabric as a new endpoint, with a progress thread of its own. The endpoint leaves
    /// when the last object made from it is dropped.
    pub fn open(options: &Options) -> Result<Self> {
        Self::on(Arc::new(Attachment::new(options)?))
    }

    fn on(endpoint: Arc<Attachment>) -> Result<Self> {
        let events = Arc::new(EventQueue::new()?);
        let mut devices = endpoint.devices.lock();
        endpoint.check_usable()?;
        devices.retain(|events| events.strong_count() > 0);
        devices.push(Arc::downgrade(&events));
        drop(devices);
        Ok(Self { endpoint, events })
    }

    /// The same endpoint, with another queue of events.
    pub fn reopen(&self) -> Result<Self> {
        self.endpoint.check()?;
        Self::on(self.endpoint.clone())
    }

    /// Whether it was opened by a process that this one was forked from.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.endpoint.generation.is_inherited()
    }

    /// Whether it has [failed](AsyncEvent::DeviceFailed). Opening the device anew may then succeed.
    pub fn has_failed(&self) -> bool {
        self.endpoint.is_orphaned() || self.endpoint.faults.is_dead()
    }

    /// Its port.
    pub fn port(&self) -> Port {
        self.endpoint.port
    }

    /// The network interface, if it is the RoCEv2 device.
    pub fn ethernet(&self) -> Option<&Ethernet> {
        self.endpoint.wire.as_ref().map(|wire| &wire.interface)
    }

    /// Checks an address, and makes it ready for [datagrams](crate::Target::Datagram). The RoCEv2 device
    /// reaches only addresses that have come from here.
    pub fn locate(&self, address: Address) -> Result<Address> {
        self.endpoint.check()?;
        self.endpoint.locate(address)
    }

    /// The events of the objects made from it. Dropping an object removes those that are unread and
    /// have its tag.
    pub fn events(&self) -> &EventQueue<AsyncEvent> {
        &self.events
    }

    /// Tells the device that this thread is about to block, so that the progress thread takes over at
    /// once. Arming a completion queue does this too.
    pub fn prepare_to_block(&self) {
        if !self.is_inherited() {
            self.endpoint.end_lease();
        }
    }

    /// For a thread that is about to block until there is a connection event: makes progress until
    /// `has_come`, or for 150 µs. An event that comes in that time wakes no thread.
    pub fn look_out(&self, has_come: impl Fn() -> bool) {
        if !self.is_inherited() {
            self.endpoint.look_out(has_come);
        }
    }

    /// For cordage's own services, from one thread: replaces what `cordage status` is shown.
    #[doc(hidden)]
    pub fn post_bulletin(&self, bytes: &[u8]) -> Result<()> {
        let (endpoint, inbox) = (&self.endpoint, &self.endpoint.inbox);
        endpoint.check()?;
        if bytes.len() > MAX_BULLETIN {
            return Err(crate::Error::full("the bulletin"));
        }
        if inbox.head.edition.load(Ordering::Relaxed) == 0 {
            endpoint.fabric.reserve(endpoint.id, inbox, &inbox.bulletin)?;
        }
        inbox.bulletin.post(&inbox.head.edition, bytes);
        Ok(())
    }

    /// Makes a protection domain.
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        self.endpoint.check()?;
        Ok(ProtectionDomain(Arc::new(Domain {
            device: self.clone(),
            id: self.endpoint.new_domain(),
        })))
    }

    pub(crate) fn reporter(&self, tag: u64) -> Reporter<AsyncEvent> {
        Reporter { queue: Arc::downgrade(&self.events), tag }
    }

    /// Checks that an object made from `other` can be used with one made from this.
    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        self.endpoint.check()?;
        match Arc::ptr_eq(&self.endpoint, &other.endpoint) {
            true => Ok(()),
            false => Err(crate::Error::invalid("the objects belong to different devices")),
        }
    }
}

pub(crate) struct Domain {
    pub(crate) device: Device,
    pub(crate) id: u32,
}

/// A protection domain: a queue pair can use only the memory that is registered in its own.
pub struct ProtectionDomain(pub(crate) Arc<Domain>);

handle!(ProtectionDomain, used by "a region, a window, a queue pair or a shared receive queue");

impl ProtectionDomain {
    /// The device that it was made from.
    pub fn device(&self) -> &Device {
        &self.0.device
    }
}

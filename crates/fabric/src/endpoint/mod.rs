//! One process's attachment to a fabric, and the progress that it makes.
//!
//! Locks are taken in this order: an inbound link; the connection manager, or the table of multicast
//! groups; a queue pair's; a shared receive queue; an outbound link; a key; a completion queue. The
//! other tables and the timers come last.

mod abroad;
mod courtesy;
mod ethernet;
mod lookout;
mod mail;
mod managed;
mod numbers;
mod peer;
mod peers;
mod poll;
mod receive;
mod recipient;
mod send;
mod slip;
mod thread;
mod timers;
mod upkeep;
mod watched;

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;

use cordage_link::bitmap::Bitmap;
use cordage_link::calls::Mode;
use cordage_link::inbox::Inbox;
use cordage_link::names::{Holding, Name, Ticket, Unclaimed};
use cordage_link::{Door, EndpointId};
use cordage_ring::fork::Generation;
use cordage_ring::{Bell, Lease, Lifeline, Segment};
use cordage_transport::Lock;

pub(crate) use self::abroad::Unreachable;
pub(crate) use self::mail::FIRST_TICK;
pub(crate) use self::numbers::Numbers;
pub(crate) use self::peer::Peer;
pub(crate) use self::receive::Pace;
pub(crate) use self::thread::pin;
pub(crate) use self::timers::Task;
use self::watched::{Source, Watched};
use self::{managed::Gates, peers::Peers, receive::Readers, timers::Timers};
use crate::engine::{AsyncEvent, dial::Dials, multicast::Groups, xrc::Xrc};
use crate::error::{Error, Result};
use crate::event_queue::EventQueue;
use crate::home::{Fabric, Joined};
use crate::management::Manager;
use crate::memory::{fault, keys::Keys, mappable::Allocations};
use crate::options::Options;
use crate::port::Port;

/// How often a sleeper asks whether the device has failed, which need not bring it any event.
pub(crate) const FAILURE_CHECK: std::time::Duration = std::time::Duration::from_secs(1);

pub(crate) struct Endpoint {
    pub(crate) id: EndpointId,
    pub(crate) port: Port,
    /// The user who joined.
    pub(crate) user: u32,
    /// Only on the RoCEv2 device.
    pub(crate) wire: Option<Box<ethernet::Wire>>,
    pub(crate) fabric: Fabric,
    pub(crate) inbox: Arc<Segment<Inbox>>,
    pub(crate) generation: Generation,
    pub(crate) keys: Keys,
    pub(crate) allocations: Allocations,
    pub(crate) numbers: Numbers,
    pub(crate) groups: Groups,
    pub(crate) xrc: Xrc,
    pub(crate) faults: crate::faults::Faults,
    pub(crate) dials: Dials,
    pub(crate) manager: OnceLock<Arc<dyn Manager>>,
    /// What a peer reads to check that it has the right process; `None` if shortcuts are off.
    pub(crate) cookie: Option<Box<u64>>,
    /// Whether it moves registered memory to where peers can map it.
    pub(crate) remaps: bool,
    last_domain: AtomicU32,
    /// The event queues of the devices that are open on it.
    pub(crate) devices: Lock<Vec<Weak<EventQueue<AsyncEvent>>>>,

    /// Under a daemon: where frames for it are left, and what is known of the endpoint's standing.
    outbox: Option<Arc<Door>>,
    gates: Gates,
    direct: AtomicBool,
    orphaned: AtomicBool,

    peers: Peers,
    readers: Readers,
    mail: Option<mail::Mail>,
    /// The slots of the peers for which something is waiting to be sent.
    backlog: Bitmap,
    /// The slots of the peers whose gate has been used since the last poll, or who are owed a fence.
    batching: Bitmap,
    /// The frames sent since the last poll, as far as that matters. Threads may lose each other's updates.
    unpolled: AtomicU32,
    /// Changes with every frame sent but an acknowledgement. Threads may lose each other's updates.
    spoken: AtomicU32,
    timers: Timers,
    /// When the progress thread is next to look after the links; zero for never.
    upkeep_due: AtomicU64,

    /// The processor that the progress thread has to itself.
    own_cpu: Option<usize>,
    lease: Lease,
    /// How many more empty polls it takes to earn the lease, after a completion queue was armed.
    probation: AtomicU32,
    idle: poll::Idle,
    /// Its own inbox and doorbell, and the doorbell's other end if that is another descriptor.
    door: Arc<Door>,
    bell: Option<Bell>,
    watched: Watched,
    /// A peer's pulse has been seen to have stopped.
    mourning: AtomicBool,
    stopping: AtomicBool,
    _lifeline: Option<Lifeline>,
}

/// Keeps an endpoint on its fabric, and its progress thread running.
pub(crate) struct Attachment {
    endpoint: Arc<Endpoint>,
    thread: Option<JoinHandle<()>>,
}

impl Attachment {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let fabric = Fabric::open(options)?;
        let interface = fabric.interface(options)?;
        fault::install()?;
        cordage_ring::allow_bias();
        let watched = Watched::new()?;
        fabric.daemon_fd().map(|fd| watched.add(fd, Source::Daemon)).transpose()?;
        let cookie = cordage_ring::process::random_word()?;
        let Joined { id, mode, lid, door, bell, outbox, lifeline } = fabric.join(options)?;
        let endpoint = Arc::new(Endpoint {
            id,
            mail: fabric.claim_mailbox(id, lid).map(mail::Mail::new),
            port: interface.as_ref().map_or(Port::with_lid(lid), Port::on),
            user: rustix::process::geteuid().as_raw(),
            wire: interface.map(ethernet::Wire::new),
            fabric,
            inbox: door.inbox.clone(),
            generation: Generation::current(),
            keys: Keys::new(),
            allocations: Allocations::default(),
            numbers: Numbers::new(),
            groups: Groups::default(),
            xrc: Xrc::default(),
            faults: Default::default(),
            dials: Dials::default(),
            manager: OnceLock::new(),
            cookie: options.shortcuts.then(|| Box::new(cookie)),
            remaps: options.remap && options.shortcuts,
            last_domain: 0.into(),
            devices: Lock::default(),
            outbox: outbox.map(Arc::new),
            gates: Gates::default(),
            direct: (mode == Mode::Direct).into(),
            orphaned: false.into(),
            peers: Peers::new(),
            readers: Readers::new(),
            backlog: Bitmap::default(),
            batching: Bitmap::default(),
            unpolled: 0.into(),
            spoken: 0.into(),
            timers: Timers::default(),
            upkeep_due: 0.into(),
            own_cpu: options.progress_cpu,
            lease: Lease::default(),
            probation: 0.into(),
            idle: poll::Idle::default(),
            door: Arc::new(door),
            bell,
            watched,
            mourning: false.into(),
            stopping: false.into(),
            _lifeline: lifeline,
        });
        let mut attachment = Self { endpoint, thread: None };
        attachment.introduce();
        attachment.prepare_for_abroad();
        attachment.inbox.head.card.set(options.card.as_deref().unwrap_or_default());
        attachment.inbox.head.pool.set_budget(options.pool);
        attachment.thread = Some(thread::spawn(attachment.endpoint.clone())?);
        attachment.inbox.seal();
        attachment.start_faults()?;
        Ok(attachment)
    }
}

impl Deref for Attachment {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            // The thread is the parent's. Its reference keeps the endpoint from ever being dropped here.
            return std::mem::forget(self.thread.take());
        }
        self.drain_held();
        self.linger();
        self.stopping.store(true, Ordering::SeqCst);
        self.door.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        self.fabric.remove(self.id);
    }
}

impl Endpoint {
    fn introduce(&self) {
        let head = &self.inbox.head;
        head.pid.store(std::process::id(), Ordering::Relaxed);
        head.revocations.store(1, Ordering::Relaxed);
        head.lid.store(self.port.lid.into(), Ordering::Relaxed);
        let mut name = [0; 16];
        let comm = std::fs::read("/proc/self/comm").unwrap_or_default();
        name.iter_mut().zip(comm.trim_ascii_end()).for_each(|(to, from)| *to = *from);
        let name = u128::from_le_bytes(name);
        head.name[0].store(name as u64, Ordering::Relaxed);
        head.name[1].store((name >> 64) as u64, Ordering::Relaxed);
        if let Some(cookie) = &self.cookie {
            head.cookie.store(**cookie, Ordering::Relaxed);
            head.cookie_address.store(&raw const **cookie as u64, Ordering::Relaxed);
        }
    }

    /// Refuses a forked child, which has neither the rings nor the progress thread.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.generation.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    /// Whether it is this process's, and under no fault rule.
    #[inline(always)]
    pub(crate) fn is_undisturbed(&self) -> bool {
        !self.generation.is_inherited() && !self.faults.is_on()
    }

    pub(crate) fn new_domain(&self) -> u32 {
        self.last_domain.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
    }

    /// Publishes a name on the fabric, unless `conflicts` is true of one that a live endpoint holds.
    /// It stands until it is withdrawn or this endpoint ends.
    pub(crate) fn publish(
        &self,
        name: &Name,
        conflicts: impl Fn(&Holding) -> bool,
    ) -> Result<Ticket, Unclaimed> {
        self.inbox.head.has_names.store(1, Ordering::SeqCst);
        let rival = |other: &Holding| conflicts(other) && self.is_alive(other.holder);
        let refusal = |taken| if taken { Unclaimed::Taken } else { Unclaimed::Full };
        let insert = || self.fabric.insert_name(self.id, name).map_err(refusal);
        let withdraw = |ticket| self.fabric.withdraw_name(ticket);
        self.fabric.directory.names.publish((self.id, name), rival, insert, withdraw)
    }
}

//! A stream of bytes over a reliable queue pair.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use cordage_fabric::connection::{ConnectionId, Event, Id, Offer, Sink, Space};
use cordage_fabric::{
    Access, CompletionChannel, CompletionQueue, CompletionQueueOptions, Device, EventQueue,
    Operation, Payload, QueuePair, QueuePairOptions, Region, SendFlags, SendRequest, Service,
    State, Status,
};

use super::{Carrier, Descriptor, Pipe};
use crate::{Error, Result};

/// The buffers in each direction. One line more than a page keeps their heads in different cache sets.
const SLOTS: u64 = 128;
const SLOT: usize = 4096 + 64;
const INLINE: usize = 256;
const SIGNAL_EVERY: u64 = 32;
/// Marks a receive's identifier, since a failed completion has no opcode.
const RECEIVE: u64 = 1 << 63;
/// How long a sender waits when the receiver has no buffer: 0.12 ms.
const RNR_TIMER: u8 = 7;

/// Where a sleeper hears of a completion, or of the connection's end.
struct News {
    channel: CompletionChannel,
    ended: AtomicBool,
}

impl AsFd for News {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.events().as_fd()
    }
}

impl News {
    fn new(device: &Device) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { channel: device.completion_channel()?, ended: false.into() }))
    }

    /// Notes the connection's end, and passes on the events before it.
    fn sink(self: &Arc<Self>, events: Option<mpsc::Sender<Event>>) -> Sink {
        let news = Arc::downgrade(self);
        Arc::new(move |_, event| {
            let ended = matches!(
                event,
                Event::Disconnected { .. } | Event::Rejected { .. } | Event::Unreachable
            );
            if let Some(news) = news.upgrade().filter(|_| ended) {
                news.ended.store(true, Ordering::Release);
                news.channel.events().push(0);
            }
            if let Some(events) = &events {
                let _ = events.send(event);
            }
        })
    }
}

pub(super) struct Connected {
    // Dropped first, so that its sink never holds the last reference to the device.
    id: Id,
    pair: QueuePair,
    completions: CompletionQueue,
    /// The receive buffers, and then the send buffers.
    buffers: Region,
    news: Arc<News>,
    device: Device,
    /// Counts of sends: all, up to the last signalled one, and up to the last that completed.
    posted: u64,
    signalled: u64,
    completed: u64,
    /// Buffers that have been read. They are posted again later, off the path from request to answer.
    spent: Vec<u64>,
    arrivals: Vec<(u64, u32)>,
    failed: bool,
}

impl Connected {
    fn new(device: &Device, id: Id, news: Arc<News>) -> Result<Self> {
        let mut options = CompletionQueueOptions::new(2 * SLOTS as u32);
        options.channel = Some(&news.channel);
        let completions = device.completion_queue(&options)?;
        let domain = device.protection_domain()?;
        let mut options = QueuePairOptions::new(Service::Rc, &completions);
        (options.capacity.sends, options.capacity.receives) = (SLOTS as u32, SLOTS as u32);
        options.capacity.inline = INLINE as u32;
        Ok(Self {
            id,
            pair: domain.queue_pair(&options)?,
            completions,
            buffers: domain.register(2 * SLOTS as usize * SLOT, Access::LOCAL_WRITE)?,
            news,
            device: device.clone(),
            posted: 0,
            signalled: 0,
            completed: 0,
            spent: (0..SLOTS).collect(),
            arrivals: Vec::new(),
            failed: false,
        })
    }

    fn offer(&self) -> Offer {
        let mut offer = Offer::default();
        (offer.qpn, offer.retry_count, offer.rnr_retry_count) = (self.pair.number(), 7, 7);
        offer
    }

    fn start(&mut self) -> Result<()> {
        for state in [State::Init, State::Rtr, State::Rts] {
            let (mut attributes, mask) = self.id.attributes(state)?;
            attributes.rnr_timer = RNR_TIMER;
            self.pair.modify(&attributes, mask)?;
            self.replenish();
        }
        Ok(())
    }

    pub(super) fn dial(device: &Device, address: SocketAddr, timeout: Duration) -> Result<Self> {
        let unreachable = |why: &dyn ToString| Error::Unreachable(address, why.to_string());
        let (news, (sender, events)) = (News::new(device)?, mpsc::channel());
        let mut id = Id::new(device, Space::Tcp, Service::Rc, news.sink(Some(sender)));
        id.resolve(None, address).and_then(|_| id.resolve_route()).map_err(|e| unreachable(&e))?;
        let mut this = Self::new(device, id, news)?;
        this.id.connect(this.offer()).map_err(|error| unreachable(&error))?;
        device.prepare_to_block();
        match events.recv_timeout(timeout) {
            Ok(Event::Replied(_)) => {}
            Ok(Event::Rejected { .. }) => return Err(unreachable(&"nobody listens there")),
            _ => return Err(unreachable(&"no answer came")),
        }
        this.start()?;
        this.id.establish()?;
        Ok(this)
    }

    fn replenish(&mut self) {
        for slot in self.spent.drain(..) {
            let start = slot as usize * SLOT;
            let piece = self.buffers.piece(start..start + SLOT);
            self.failed |= self.pair.post_receive(RECEIVE | slot, &[piece]).is_err();
        }
    }

    fn post(&mut self, bytes: &[u8], mut flags: SendFlags) -> bool {
        if self.posted - self.completed == SLOTS {
            return false;
        }
        let start = (SLOTS + self.posted % SLOTS) as usize * SLOT;
        self.posted += 1;
        if flags.contains(SendFlags::SIGNALED) || self.posted - self.signalled == SIGNAL_EVERY {
            flags |= SendFlags::SIGNALED;
            self.signalled = self.posted;
        }
        let (inline, list) = ([bytes], [self.buffers.piece(start..start + bytes.len())]);
        let mut request = SendRequest::new(self.posted, Operation::Send, &list);
        request.flags = flags;
        if bytes.len() <= INLINE {
            request.payload = Payload::Inline(&inline);
        } else {
            self.buffers.write(start, bytes);
        }
        self.failed |= self.pair.post_send(&request).is_err();
        true
    }

    /// Sends some of `bytes`, and returns how many.
    pub(super) fn send(&mut self, bytes: &[u8], wake: bool) -> usize {
        let count = bytes.len().min(SLOT);
        let flags = if wake { SendFlags::SOLICITED } else { SendFlags::empty() };
        if self.post(&bytes[..count], flags) { count } else { 0 }
    }

    /// Whether all sends have completed. If none of them will say so, an empty one is added that does.
    pub(super) fn confirm(&mut self) -> bool {
        if self.signalled < self.posted {
            self.post(&[], SendFlags::SIGNALED);
        }
        self.completed == self.posted
    }

    pub(super) fn receive(&mut self, into: &mut Vec<u8>) -> Result<()> {
        self.replenish();
        let ended = self.news.ended.load(Ordering::Acquire);
        let polled = self.completions.poll_with(2 * SLOTS as usize, |completion| {
            match (completion.status, completion.id & RECEIVE) {
                (Status::Success, 0) => self.completed = completion.id,
                (Status::Success, _) => {
                    self.arrivals.push((completion.id ^ RECEIVE, completion.len))
                }
                _ => self.failed = true,
            }
        });
        let before = into.len();
        for (slot, len) in self.arrivals.drain(..) {
            let start = into.len();
            into.resize(start + len as usize, 0);
            self.buffers.read(slot as usize * SLOT, &mut into[start..]);
            self.spent.push(slot);
        }
        if self.spent.len() > SLOTS as usize / 4 {
            self.replenish();
        }
        let over = ended || self.failed || polled.is_err();
        if over && into.len() == before { Err(Error::Closed) } else { Ok(()) }
    }

    pub(super) fn arm(&self, wakes_only: bool) {
        self.news.channel.events().remove(|_| true);
        // A device that has failed says so in the poll that follows.
        let _ = self.completions.arm(wakes_only);
    }

    pub(super) fn descriptor(&self) -> Descriptor {
        self.news.clone()
    }

    pub(super) fn look_away(&self) {
        self.device.prepare_to_block();
    }
}

/// An IP address and port on the fabric, at which [pipes](Pipe) are accepted. Its descriptor is
/// readable while a request waits.
pub struct Listener {
    id: Id,
    address: SocketAddr,
    device: Device,
    requests: Arc<EventQueue<(ConnectionId, Offer)>>,
    /// Whether `requests` may hold any, so that finding it empty takes no system call.
    waiting: Arc<AtomicBool>,
}

impl Listener {
    /// Listens on an address of this host, or a wildcard. Port 0 picks a free port.
    pub fn bind(device: &Device, address: SocketAddr) -> Result<Self> {
        let requests = Arc::new(EventQueue::new()?);
        rustix::fs::fcntl_setfl(&*requests, rustix::fs::OFlags::NONBLOCK)?;
        let waiting = Arc::new(AtomicBool::new(false));
        let (queue, flag) = (requests.clone(), waiting.clone());
        let sink = move |connection, event| {
            if let Event::Requested { offer, .. } = event {
                queue.push((connection, offer));
                flag.store(true, Ordering::Release);
            }
        };
        let mut id = Id::new(device, Space::Tcp, Service::Rc, Arc::new(sink));
        let bound = id.bind(address).and_then(|bound| id.listen().map(|()| bound));
        let address = bound
            .map_err(|error| Error::Invalid(format!("cannot listen on {address}: {error}")))?;
        Ok(Self { id, address, device: device.clone(), requests, waiting })
    }

    /// Its address and port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Accepts a request, if one waits. One that cannot be served is rejected.
    pub fn accept(&self) -> Option<Pipe> {
        while self.waiting.load(Ordering::Relaxed) && self.waiting.swap(false, Ordering::Acquire) {
            let (connection, mut offer) = self.requests.pop().ok()?;
            self.waiting.store(true, Ordering::Relaxed);
            if let Ok(connected) = self.answer(connection, &mut offer) {
                return Some(Pipe::over(Carrier::Fabric(connected.into())));
            }
        }
        None
    }

    fn answer(&self, connection: ConnectionId, offer: &mut Offer) -> Result<Connected> {
        let news = News::new(&self.device)?;
        let id = self.id.take(connection, offer, news.sink(None))?;
        let mut connected = Connected::new(&self.device, id, news)?;
        connected.start()?;
        connected.id.accept(connected.offer())?;
        Ok(connected)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.requests.as_fd()
    }
}

//! Event channels, and how an id's events reach the one that it is on.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cordage_abi::ucma::rdma_ucm_event_resp;
use cordage_fabric::EventQueue;
use cordage_fabric::connection::{ConnectionId, Event, Sink};
use rustix::event::epoll;

use super::kernel::KernelChannel;
use super::lock;

/// An event that the program has yet to read.
pub struct Pending {
    pub handle: u32,
    pub notice: Notice,
}

pub enum Notice {
    Plain {
        event: u32,
        status: c_int,
    },
    Connection(ConnectionId, Event),
    /// About the multicast group with this handle.
    Joined(u32, Box<rdma_ucm_event_resp>),
    Written(Box<rdma_ucm_event_resp>),
}

pub struct Channel {
    queue: EventQueue<Pending>,
    pub kernel: Option<Arc<KernelChannel>>,
    /// The handles of its ids.
    members: Mutex<BTreeSet<u32>>,
    turn: AtomicBool,
}

impl Channel {
    /// A channel, and the program's descriptor for it: a copy of the queue's or, beside a channel of the
    /// kernel's, an epoll set of both.
    pub fn open() -> io::Result<(Arc<Self>, OwnedFd)> {
        let (queue, kernel) = (EventQueue::new()?, KernelChannel::open());
        let descriptor = match &kernel {
            None => rustix::io::fcntl_dupfd_cloexec(&queue, 0)?,
            Some(kernel) => {
                rustix::io::ioctl_fionbio(&queue, true)?;
                let both = epoll::create(epoll::CreateFlags::CLOEXEC)?;
                for source in [queue.as_fd(), kernel.fd()] {
                    epoll::add(&both, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
                }
                both
            }
        };
        Ok((
            Arc::new(Self { queue, kernel, members: Mutex::default(), turn: false.into() }),
            descriptor,
        ))
    }

    /// Has the program's descriptor notice events that the kernel has migrated here, for which it wakes
    /// nobody.
    pub fn look_again(&self, descriptor: BorrowedFd<'_>) {
        if let Some(kernel) = &self.kernel {
            // The entry exists, and changing it allocates nothing.
            let _ = epoll::modify(
                descriptor,
                kernel.fd(),
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            );
        }
    }

    /// The oldest of our events. It is called once after each [`wait`](super::wait::wait).
    pub fn pop(&self) -> Option<Pending> {
        if self.kernel.is_some() { self.queue.pop().ok() } else { self.queue.pop_after_read() }
    }

    pub fn has_event(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn extract(&self, unwanted: impl FnMut(&Pending) -> bool) -> Vec<Pending> {
        self.queue.remove(unwanted)
    }

    /// True and false by turns.
    pub fn flip(&self) -> bool {
        self.turn.fetch_not(Relaxed)
    }

    pub fn members(&self) -> BTreeSet<u32> {
        lock(&self.members).clone()
    }

    pub fn enrol(&self, handle: u32) {
        lock(&self.members).insert(handle);
    }

    /// Takes an id off the channel, with its unread events.
    pub fn dismiss(&self, handle: u32) -> Vec<Pending> {
        lock(&self.members).remove(&handle);
        self.extract(|pending| pending.handle == handle)
    }
}

/// Where one id's events go. Any thread posts to it, without the table's lock.
pub struct Mailbox {
    pub handle: u32,
    channel: Mutex<Arc<Channel>>,
    /// Whether the program has a name for the id. A request has none until it is accepted, and the
    /// channel must not look readable for an event that cannot be reported.
    named: AtomicBool,
}

impl Mailbox {
    pub fn new(handle: u32, channel: &Arc<Channel>) -> Arc<Self> {
        Arc::new(Self { handle, channel: Mutex::new(channel.clone()), named: false.into() })
    }

    pub fn set_named(&self) {
        self.named.store(true, Relaxed);
    }

    pub fn channel(&self) -> Arc<Channel> {
        lock(&self.channel).clone()
    }

    pub fn post(&self, notice: Notice) {
        let channel = lock(&self.channel);
        if self.named.load(Relaxed) {
            channel.queue.push(Pending { handle: self.handle, notice });
        }
    }

    pub fn sink(self: &Arc<Self>) -> Sink {
        let mailbox = self.clone();
        Arc::new(move |connection, event| mailbox.post(Notice::Connection(connection, event)))
    }

    /// Moves the id and its unread events, which stay ahead of any that are being posted.
    pub fn move_to(&self, to: &Arc<Channel>) {
        let mut channel = lock(&self.channel);
        channel.dismiss(self.handle).into_iter().for_each(|pending| to.queue.push(pending));
        to.enrol(self.handle);
        *channel = to.clone();
    }
}

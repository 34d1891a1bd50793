//! Takes requests from many clients, and returns their replies.

use std::collections::{BTreeMap, VecDeque};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use cordage_agent::Wake;
use cordage_agent::pipe::{Listener, Pipe};
use cordage_agent::wait::{earlier, sleep};
use cordage_fabric::Device;
use rustix::event::{Timespec, epoll};

use crate::client::{POLLS, SPIN};
use crate::message::{Call, checked};
use crate::{Address, Error, MAX_PAYLOAD, Request, Result};

/// The most clients of one server. A further one is hung up on.
pub const MAX_CONNECTIONS: usize = 256;
/// The most bytes of requests that wait for their answers, and of replies that one client leaves unread.
const MAX_BYTES: usize = 64 << 20;
/// In the epoll set, the mark of TCP listeners and of what only wakes a sleeper. Connections follow.
const ACCEPT: u64 = 0;
const WAKE: u64 = 1;

/// What a [`Server`] is made with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerOptions {
    /// Where it listens. Port 0 picks a free port.
    pub addresses: Vec<Address>,
    /// The most requests that wait for their answers, 4,096 by default. Further ones are refused as
    /// [`Error::Overloaded`].
    pub capacity: usize,
    /// How long a wait polls before it sleeps: 100 µs by default.
    pub spin: Duration,
}

impl ServerOptions {
    /// The defaults, at these addresses.
    pub fn new(addresses: impl IntoIterator<Item = Address>) -> Self {
        Self { addresses: addresses.into_iter().collect(), capacity: 4096, spin: SPIN }
    }
}

/// The duty to answer one request. It counts against the server's capacity until then.
#[derive(Debug)]
#[must_use]
pub struct Token {
    connection: u64,
    call: u64,
    bytes: usize,
    /// Its place among all the server's requests.
    pub(crate) arrival: u64,
}

struct Connection {
    pipe: Pipe,
    /// Whether it is looked at in every poll, as the fabric's are, and whether it must be in this one.
    polled: bool,
    readable: bool,
}

/// The listeners and connections of a service. It has no thread, and works within its calls.
pub struct Server {
    options: ServerOptions,
    fabric: Vec<Listener>,
    tcp: Vec<TcpListener>,
    epoll: OwnedFd,
    connections: BTreeMap<u64, Connection>,
    last_connection: u64,
    arrivals: u64,
    inbox: VecDeque<(Token, Request)>,
    /// The requests that wait for their answers, and their bytes.
    pending: (usize, usize),
    /// When to poll again whatever happens, as the last arming or the polls since have found.
    due: Option<Instant>,
    armed: bool,
}

impl Server {
    /// Listens. TCP needs no device.
    pub fn bind(device: Option<&Device>, options: &ServerOptions) -> Result<Self> {
        let epoll =
            epoll::create(epoll::CreateFlags::CLOEXEC).map_err(cordage_agent::Error::from)?;
        let (mut options, mut fabric, mut tcp) = (options.clone(), Vec::new(), Vec::new());
        for address in &mut options.addresses {
            let wanted = *address;
            let failed = |why: &dyn ToString| {
                Error::Setup(format!("cannot listen on {wanted}: {}", why.to_string()))
            };
            match address {
                Address::Fabric(at) => {
                    let listener =
                        Listener::bind(device.ok_or_else(|| failed(&"no device"))?, *at)?;
                    watch(&epoll, listener.as_fd(), WAKE).map_err(|error| failed(&error))?;
                    *at = listener.address();
                    fabric.push(listener);
                }
                Address::Tcp(at) => {
                    let bound = TcpListener::bind(*at).and_then(|listener| {
                        listener.set_nonblocking(true)?;
                        watch(&epoll, listener.as_fd(), ACCEPT)?;
                        *at = listener.local_addr()?;
                        Ok(listener)
                    });
                    tcp.push(bound.map_err(|error| failed(&error))?);
                }
            }
        }
        let (connections, arrivals, inbox, pending, due, armed) = Default::default();
        let last_connection = WAKE;
        Ok(Self {
            options,
            fabric,
            tcp,
            epoll,
            connections,
            last_connection,
            arrivals,
            inbox,
            pending,
            due,
            armed,
        })
    }

    /// Where it listens, with the ports that were picked.
    pub fn addresses(&self) -> Vec<Address> {
        self.options.addresses.clone()
    }

    fn admit(&mut self, pipe: Pipe, polled: bool) {
        self.last_connection += 1;
        let mark = if polled { WAKE } else { self.last_connection };
        if self.connections.len() < MAX_CONNECTIONS
            && watch(&self.epoll, pipe.descriptor().as_fd(), mark).is_ok()
        {
            self.connections
                .insert(self.last_connection, Connection { pipe, polled, readable: true });
        }
    }

    fn look_at_sockets(&mut self) {
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for mark in events.iter().map(|event: &epoll::Event| event.data.u64()) {
            if let Some(connection) = self.connections.get_mut(&mark) {
                connection.readable = true;
            }
            while mark == ACCEPT
                && let Some((stream, _)) = self.tcp.iter().find_map(|one| one.accept().ok())
            {
                Pipe::tcp(stream).into_iter().for_each(|pipe| self.admit(pipe, false));
            }
        }
    }

    fn receive(&mut self) {
        let known = self.last_connection;
        while let Some(pipe) = self.fabric.iter().find_map(Listener::accept) {
            self.admit(pipe, true);
        }
        if !self.tcp.is_empty() {
            self.look_at_sockets();
        }
        let mut came = known != self.last_connection;
        let Self { connections, arrivals, inbox, pending, options, epoll, .. } = self;
        connections.retain(|&connection, Connection { pipe, polled, readable }| {
            if !(std::mem::take(readable) || *polled || pipe.backlog() > 0) {
                return true;
            }
            let read = pipe.fill().and_then(|some| {
                came |= some;
                while some && let Some(Call::V1(call, request)) = pipe.pop()? {
                    let bytes = request.payload.len();
                    let refusal = if bytes > MAX_PAYLOAD {
                        Error::TooLarge
                    } else if pending.0 >= options.capacity || pending.1 + bytes > MAX_BYTES {
                        Error::Overloaded
                    } else {
                        *pending = (pending.0 + 1, pending.1 + bytes);
                        *arrivals += 1;
                        let token = Token { connection, call, bytes, arrival: *arrivals };
                        inbox.push_back((token, request));
                        continue;
                    };
                    pipe.push(&(call, Err::<Vec<u8>, _>(refusal)))?;
                    pipe.flush(Wake::No);
                }
                Ok(())
            });
            let kept = read.is_ok() && pipe.backlog() <= MAX_BYTES;
            if !kept {
                let _ = epoll::delete(&*epoll, pipe.descriptor().as_fd());
            }
            kept
        });
        if std::mem::take(&mut self.armed) && came {
            self.due = Some(Instant::now());
        }
    }

    /// Takes the next request, without waiting. Those whose deadline has passed are answered here.
    pub fn poll(&mut self) -> Option<(Token, Request)> {
        if self.inbox.is_empty() {
            self.receive();
        }
        self.take()
    }

    /// The next request that has been received already.
    pub(crate) fn take(&mut self) -> Option<(Token, Request)> {
        loop {
            match self.inbox.pop_front()? {
                (token, late) if late.is_expired() => {
                    self.answer(token, Err(Error::DeadlineExceeded))
                }
                next => return Some(next),
            }
        }
    }

    /// Waits for a request. Returns `None` after the timeout.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Option<(Token, Request)> {
        let start = Instant::now();
        let until = timeout.and_then(|timeout| start.checked_add(timeout));
        loop {
            let polls = if self.options.spin.is_zero() { 0 } else { POLLS };
            if let Some(next) = (0..polls).find_map(|_| self.poll()) {
                return Some(next);
            }
            let now = Instant::now();
            let sleepy = now - start >= self.options.spin;
            if sleepy {
                self.arm();
            }
            let next = self.poll();
            if next.is_some() || until.is_some_and(|until| until <= now) {
                return next;
            }
            if sleepy {
                let until = earlier(until, self.due());
                sleep([self.epoll.as_fd()], until);
            }
        }
    }

    /// Sends a reply, if the client is still there.
    pub fn answer(&mut self, token: Token, reply: Result<Vec<u8>>) {
        self.pending = (self.pending.0 - 1, self.pending.1 - token.bytes);
        if let Some(Connection { pipe, .. }) = self.connections.get_mut(&token.connection) {
            pipe.push(&(token.call, checked(reply))).expect("the reply's size is checked");
            pipe.flush(Wake::No);
            if pipe.backlog() > 0 {
                self.due = Some(Instant::now());
            }
        }
    }

    /// Answers every request with `handler`, on this thread, for ever.
    pub fn serve(&mut self, mut handler: impl FnMut(&Request) -> Result<Vec<u8>, String>) -> ! {
        loop {
            if let Some((token, request)) = self.wait(None) {
                self.answer(token, request.handle(&mut handler));
            }
        }
    }

    /// Returns a descriptor that whatever comes next makes readable. Poll again before sleeping, and
    /// sleep no longer than until [`Server::due`].
    pub(crate) fn arm(&mut self) -> BorrowedFd<'_> {
        let retries = self.connections.values_mut().filter_map(|one| one.pipe.arm(false));
        (self.due, self.armed) = (retries.min(), true);
        self.epoll.as_fd()
    }

    pub(crate) fn due(&mut self) -> Option<Instant> {
        self.due.take()
    }
}

fn watch(epoll: &OwnedFd, descriptor: BorrowedFd<'_>, mark: u64) -> std::io::Result<()> {
    Ok(epoll::add(epoll, descriptor, epoll::EventData::new_u64(mark), epoll::EventFlags::IN)?)
}

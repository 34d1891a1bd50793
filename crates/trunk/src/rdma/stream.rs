//! A stream's life: the exchange of offers, the edges of its descriptor, and its end.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cordage_policy::config::cluster::Host;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::Device;
use super::offer::{self, Offer};
use super::pair::Pair;
use super::window::Window;
use crate::Stream;

/// How long a closed stream's last bytes have to arrive.
const LINGER: Duration = Duration::from_secs(2);

const CONTROL: u64 = 0;
const COMPLETIONS: u64 = 1;
const REMINDER: u64 = 2;

pub(super) struct Connection {
    control: Box<dyn Stream>,
    device: Arc<Device>,
    dials: bool,
    window: Option<Window<Pair>>,
    is_connected: bool,
    /// The other end's offer so far, and what is unsent of this one's.
    heard: Vec<u8>,
    unsaid: Vec<u8>,
    /// Why nothing more will come.
    end: Option<(ErrorKind, String)>,
    /// A write has been refused.
    is_blocked: bool,
    /// Has the edges of the control connection, the completions and the reminder.
    poller: OwnedFd,
    /// Makes an edge for what a call in one direction has found out about the other.
    reminder: OwnedFd,
}

/// A stream that has been dropped. Its control connection closes last, so that its end follows its bytes.
pub(super) struct Remains {
    window: Window<Pair>,
    until: Instant,
    _control: OwnedFd,
}

impl Remains {
    pub(super) fn linger(mut self) {
        while self.window.queues.take_event().and_then(|()| self.window.advance()).is_ok()
            && !self.window.is_delivered()
            && let Some(left) = self.until.checked_duration_since(Instant::now())
        {
            let events = &mut [PollFd::new(&self.window.queues, PollFlags::IN)];
            let _ = poll(events, Timespec::try_from(left).ok().as_ref());
        }
    }
}

fn unless_waiting<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

impl Connection {
    pub(super) fn new(
        control: Box<dyn Stream>,
        device: Arc<Device>,
        dials: bool,
    ) -> io::Result<Self> {
        let connection = Self {
            control,
            device,
            dials,
            window: None,
            is_connected: false,
            heard: Vec::new(),
            unsaid: Vec::new(),
            end: None,
            is_blocked: false,
            poller: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            reminder: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        };
        connection.watch(
            connection.control.as_fd(),
            CONTROL,
            EventFlags::OUT | EventFlags::RDHUP,
        )?;
        connection.watch(connection.reminder.as_fd(), REMINDER, EventFlags::empty())?;
        Ok(connection)
    }

    fn watch(&self, fd: BorrowedFd<'_>, token: u64, more: EventFlags) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::ET | more;
        Ok(epoll::add(&self.poller, fd, EventData::new_u64(token), flags)?)
    }

    /// A dialler makes its queue pair once somebody is there, and the other end once it has been offered one.
    fn make_pair(&mut self) -> io::Result<()> {
        let pair = self.device.pair()?;
        self.watch(pair.as_fd(), COMPLETIONS, EventFlags::empty())?;
        self.unsaid = pair.offer().encode();
        self.window = Some(Window::new(pair, self.dials)?);
        Ok(())
    }

    fn join(&mut self, peer: &Offer) -> io::Result<()> {
        if self.window.is_none() {
            self.make_pair()?;
        }
        self.window.iter().try_for_each(|window| window.queues.connect(peer))?;
        self.is_connected = true;
        Ok(())
    }

    /// Returns false when the control connection has ended.
    fn converse(&mut self) -> io::Result<bool> {
        // The daemon logs this kind of error, even of a stream that has not said whose it is.
        let loud = |error| io::Error::new(ErrorKind::InvalidData, format!("{error}"));
        let mut bytes = [0; offer::LEN];
        while let Some(len) = unless_waiting(self.control.read(&mut bytes))? {
            if len == 0 {
                return Ok(false);
            }
            self.heard.extend_from_slice(&bytes[..len]);
            if let Some(peer) = Offer::parse(&self.heard)? {
                self.join(&peer).map_err(loud)?;
            }
        }
        if self.dials && self.window.is_none() && self.control.source().is_some() {
            self.make_pair().map_err(loud)?;
        }
        while !self.unsaid.is_empty()
            && let Some(len) = unless_waiting(self.control.write(&self.unsaid))?
        {
            self.unsaid.drain(..len);
        }
        unless_waiting(self.control.flush()).map(|_| true)
    }

    fn take_edges(&mut self) -> io::Result<()> {
        let mut edges = [MaybeUninit::uninit(); 3];
        let (edges, _) = epoll::wait(&self.poller, &mut edges, Some(&Timespec::default()))?;
        let has = |token| edges.iter().any(|edge| edge.data.u64() == token);
        // Bytes that came before the end are taken after it has been seen, so that none is missed.
        let is_open = if has(CONTROL) { self.converse() } else { Ok(true) };
        if let Some(window) = self.window.as_mut().filter(|_| self.is_connected) {
            has(COMPLETIONS).then(|| window.queues.take_event()).transpose()?;
            window.advance()?;
        }
        is_open?
            .then_some(())
            .ok_or(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection"))
    }

    fn note(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            self.end.get_or_insert((error.kind(), error.to_string()));
        }
    }

    /// The window, once it is connected and has heard what there is to hear.
    fn advance(&mut self) -> Option<&mut Window<Pair>> {
        if self.end.is_none() {
            let result = self.take_edges();
            self.note(result);
        }
        self.window.as_mut().filter(|_| self.is_connected)
    }

    fn remind(&self) {
        // It fails only when the count is at its greatest, after centuries.
        let _ = rustix::io::write(&self.reminder, &1u64.to_ne_bytes());
    }

    fn obstacle(&self) -> io::Error {
        self.end
            .clone()
            .map_or(ErrorKind::WouldBlock.into(), |(kind, why)| io::Error::new(kind, why))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Stream for Connection {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let step = self.advance().map(|window| (window.read(into), window.can_write()));
        let ((len, result), can_write) = step.unwrap_or(((0, Ok(())), false));
        self.note(result);
        if len > 0 && self.end.is_some() || can_write && self.is_blocked {
            self.remind();
        }
        if len > 0 { Ok(len) } else { Err(self.obstacle()) }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.advance().is_some_and(|window| window.can_read()) {
            self.remind();
        }
        let window = self.window.as_mut().filter(|_| self.is_connected && self.end.is_none());
        let len = window.map_or(Ok(0), |window| window.write(bytes))?;
        self.is_blocked = len == 0;
        if len > 0 { Ok(len) } else { Err(self.obstacle()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn source(&self) -> Option<SocketAddr> {
        self.control.source()
    }

    fn check_identity(&self, host: &Host) -> Result<(), String> {
        self.control.check_identity(host)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let until = Instant::now() + if self.end.is_none() { LINGER } else { Duration::ZERO };
        if let Some(window) = self.window.take()
            && let Ok(control) = self.control.as_fd().try_clone_to_owned()
        {
            self.device.close(Remains { window, until, _control: control });
        }
    }
}

//! What wakes the switch's loop. Every event is an edge, so a port that has to wait costs nothing.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};

use crate::forwarding::PortId;

/// Whom an event is for. One may come after its owner has gone, so it is only a reason to look.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    Port(PortId),
    /// A machine has been reconfigured, or an attempt to dial has ended.
    Change,
    Fabric,
    Control,
    Signal,
}

impl Token {
    const OTHERS: [Self; 4] = [Self::Change, Self::Fabric, Self::Control, Self::Signal];

    fn number(self) -> u64 {
        match self {
            Self::Change => 0,
            Self::Fabric => 1,
            Self::Control => 2,
            Self::Signal => 3,
            Self::Port(port) => (Self::OTHERS.len() + port) as u64,
        }
    }

    fn of(number: usize) -> Self {
        let port = || Self::Port(number - Self::OTHERS.len());
        Self::OTHERS.get(number).copied().unwrap_or_else(port)
    }
}

#[derive(Clone)]
pub(crate) struct Events {
    epoll: Arc<OwnedFd>,
    changes: Arc<OwnedFd>,
}

impl Events {
    pub fn new() -> io::Result<Self> {
        let changes = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into();
        let events = Self { epoll: epoll::create(CreateFlags::CLOEXEC)?.into(), changes };
        events.add(&events.changes, Token::Change, false)?;
        Ok(events)
    }

    /// Watches a descriptor until it is closed: for input, and perhaps for room.
    pub fn add(&self, source: impl AsFd, token: Token, writes: bool) -> io::Result<()> {
        let room = if writes { EventFlags::OUT } else { EventFlags::empty() };
        let flags = EventFlags::IN | EventFlags::ET | room;
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(token.number()), flags)?)
    }

    pub fn bell(&self, token: Token) -> Bell {
        Bell { events: self.clone(), token }
    }

    pub fn wait(&self, timeout: Duration, mut each: impl FnMut(Token)) -> io::Result<()> {
        let mut space = [MaybeUninit::<Event>::uninit(); 256];
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match epoll::wait(&self.epoll, &mut space, Some(&timeout)) {
            Ok((events, _)) => events.iter().for_each(|it| each(Token::of(it.data.u64() as usize))),
            Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

/// How another thread wakes the loop.
#[derive(Clone)]
pub(crate) struct Bell {
    events: Events,
    token: Token,
}

impl Bell {
    /// Makes a [`Token::Change`].
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.events.changes, &1u64.to_ne_bytes());
    }

    /// Has a descriptor make events of the bell's own token.
    pub fn watch<T: AsFd>(&self, source: T) -> io::Result<Watched<T>> {
        self.events.add(&source, self.token, false)?;
        Ok(Watched { epoll: self.events.epoll.clone(), source })
    }
}

/// A descriptor that another process has too, so that closing it would not end its events.
pub(crate) struct Watched<T: AsFd> {
    epoll: Arc<OwnedFd>,
    source: T,
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        let _ = epoll::delete(&self.epoll, &self.source);
    }
}

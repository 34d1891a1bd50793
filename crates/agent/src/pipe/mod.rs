//! An ordered, reliable pipe of serialised records, over the fabric or a stream socket.
//!
//! No call on an open pipe blocks. A record is a four-byte little-endian length and that much
//! [postcard](https://docs.rs/postcard).

mod fabric;

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cordage_fabric::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::fabric::Connected;
pub use self::fabric::Listener;
use crate::{Error, Result, Wake};

/// The most bytes in one record.
pub const MAX_RECORD: usize = 1 << 20;
const HEADER: usize = 4;
/// How soon a pipe whose socket is full tries again.
const RETRY: Duration = Duration::from_micros(500);

/// A descriptor that can be waited on while its pipe is used, or dropped, by another thread.
pub type Descriptor = Arc<dyn AsFd + Send + Sync>;

enum Carrier {
    Fabric(Box<Connected>),
    /// Any stream socket. The type serves for its reads and writes, which raise no SIGPIPE.
    Socket(Arc<TcpStream>, Box<[u8]>),
}

/// One end of a pipe.
pub struct Pipe {
    carrier: Carrier,
    /// The bytes before `sent` have gone, and those before `flushed` may go.
    outgoing: Vec<u8>,
    sent: usize,
    flushed: usize,
    wake: bool,
    /// The bytes before `taken` have been popped.
    incoming: Vec<u8>,
    taken: usize,
}

impl Pipe {
    fn over(carrier: Carrier) -> Self {
        let (outgoing, incoming) = Default::default();
        Self { carrier, outgoing, sent: 0, flushed: 0, wake: false, incoming, taken: 0 }
    }

    fn over_socket(socket: TcpStream) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self::over(Carrier::Socket(Arc::new(socket), vec![0; 16 << 10].into())))
    }

    /// Connects to a [`Listener`] on the fabric.
    pub fn connect(device: &Device, address: SocketAddr, timeout: Duration) -> Result<Self> {
        Ok(Self::over(Carrier::Fabric(Connected::dial(device, address, timeout)?.into())))
    }

    /// A pipe over a TCP connection.
    pub fn tcp(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Self::over_socket(stream)
    }

    /// Both ends of a pipe within this process.
    pub fn pair() -> Result<(Self, Self)> {
        let (near, far) = UnixStream::pair()?;
        let end = |socket: UnixStream| Self::over_socket(OwnedFd::from(socket).into());
        Ok((end(near)?, end(far)?))
    }

    /// Appends a record, which waits for [`Pipe::flush`].
    pub fn push(&mut self, record: &impl Serialize) -> Result<()> {
        let start = self.outgoing.len();
        self.outgoing.extend([0; HEADER]);
        let written = postcard::to_io(record, &mut self.outgoing).is_ok();
        let len = self.outgoing.len() - start - HEADER;
        if !written || len > MAX_RECORD {
            self.outgoing.truncate(start);
            return Err(Error::TooLarge);
        }
        self.outgoing[start..][..HEADER].copy_from_slice(&(len as u32).to_le_bytes());
        Ok(())
    }

    /// Sends what has been pushed. What finds no room goes with later calls of [`Pipe::fill`], which
    /// is also what reports a failure.
    pub fn flush(&mut self, wake: Wake) {
        self.flushed = self.outgoing.len();
        self.wake |= wake == Wake::Yes;
        self.transmit();
    }

    fn transmit(&mut self) {
        while self.sent < self.flushed {
            let bytes = &self.outgoing[self.sent..self.flushed];
            let count = match &mut self.carrier {
                Carrier::Fabric(connected) => connected.send(bytes, self.wake),
                Carrier::Socket(socket, _) => match (&**socket).write(bytes) {
                    Err(error) if !is_transient(error.kind()) => bytes.len(),
                    written => written.unwrap_or(0),
                },
            };
            if count == 0 {
                break;
            }
            self.sent += count;
        }
        self.wake &= self.sent < self.flushed;
        if self.sent > self.outgoing.len() / 2 {
            self.outgoing.drain(..self.sent);
            self.flushed -= std::mem::take(&mut self.sent);
        }
    }

    /// The bytes that have been pushed and not sent.
    pub fn backlog(&self) -> usize {
        self.outgoing.len() - self.sent
    }

    /// Whether all that was flushed has reached the other side's memory, or for a socket the kernel.
    /// Call [`Pipe::fill`] between two tries.
    pub fn is_delivered(&mut self) -> bool {
        self.sent == self.flushed
            && match &mut self.carrier {
                Carrier::Fabric(connected) => connected.confirm(),
                Carrier::Socket(..) => true,
            }
    }

    /// Sends and receives what it can, and returns whether anything came. It takes nothing in while
    /// [`MAX_RECORD`] bytes wait to be popped, and reports the end only after all that preceded it.
    pub fn fill(&mut self) -> Result<bool> {
        if self.taken > self.incoming.len() / 2 {
            self.incoming.drain(..std::mem::take(&mut self.taken));
        }
        let before = self.incoming.len();
        if before - self.taken < HEADER + MAX_RECORD {
            match &mut self.carrier {
                Carrier::Fabric(connected) => connected.receive(&mut self.incoming)?,
                Carrier::Socket(socket, buffer) => match (&**socket).read(buffer) {
                    Ok(count @ 1..) => self.incoming.extend_from_slice(&buffer[..count]),
                    Err(error) if is_transient(error.kind()) => {}
                    _ => return Err(Error::Closed),
                },
            }
        }
        if self.sent < self.flushed {
            self.transmit();
        }
        Ok(self.incoming.len() > before)
    }

    /// Takes the next record, if [`Pipe::fill`] has brought all of it.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some((header, rest)) = self.incoming[self.taken..].split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*header) as usize;
        if len > MAX_RECORD {
            return Err(Error::Malformed);
        }
        let Some(bytes) = rest.get(..len) else { return Ok(None) };
        self.taken += HEADER + len;
        match postcard::take_from_bytes(bytes) {
            Ok((record, [])) => Ok(Some(record)),
            _ => Err(Error::Malformed),
        }
    }

    /// Has the [descriptor](Pipe::descriptor) become readable on the next arrival, or with `wakes_only`
    /// perhaps only on one that was flushed with a wake-up. Call [`Pipe::fill`] again before sleeping,
    /// and sleep only if nothing came, and no longer than the time returned.
    pub fn arm(&mut self, wakes_only: bool) -> Option<Instant> {
        let blocked = self.sent < self.flushed;
        match &self.carrier {
            Carrier::Fabric(connected) => {
                connected.arm(wakes_only && !blocked);
                None
            }
            Carrier::Socket(..) => blocked.then(|| Instant::now() + RETRY),
        }
    }

    /// What to sleep on after [`Pipe::arm`].
    pub fn descriptor(&self) -> Descriptor {
        match &self.carrier {
            Carrier::Fabric(connected) => connected.descriptor(),
            Carrier::Socket(socket, _) => socket.clone(),
        }
    }

    /// Says that nobody will poll for a while, so that a wake-up is passed on without delay.
    pub fn look_away(&self) {
        if let Carrier::Fabric(connected) = &self.carrier {
            connected.look_away();
        }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        // A descriptor that somebody still holds must not keep the other side waiting.
        if let Carrier::Socket(socket, _) = &self.carrier {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

fn is_transient(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

#[cfg(test)]
mod tests {
    use cordage_fuzz::fuzz;

    use super::*;
    use crate::wire::{Hello, ToHost};
    use crate::{QueueId, Stamp, TransactionId};

    #[test]
    fn fuzz_records_are_refused_or_taken_whole() {
        let (mut pipe, _other) = Pipe::pair().unwrap();
        let (queue, id) = (QueueId(1), TransactionId(900));
        let guards = vec![Stamp { resource: 5, version: 1 << 40 }];
        pipe.push(&Hello {
            version: 1,
            protocol: "a/1".into(),
            secret: "b".into(),
            launch: Some(3),
        })
        .unwrap();
        pipe.push(&ToHost::Create { queue, id, guards, decision: "text" }).unwrap();
        fuzz(10_000, |mutator| {
            (pipe.incoming, pipe.taken) = (mutator.mutated(&pipe.outgoing), 0);
            let is_read = matches!(pipe.pop::<Hello>(), Ok(Some(_)))
                && matches!(pipe.pop::<ToHost<Vec<Stamp>, String>>(), Ok(Some(_)));
            assert!(pipe.taken <= pipe.incoming.len());
            is_read
        });
    }

    #[test]
    fn an_oversized_record_leaves_the_pipe_as_it_was() {
        let (mut near, mut far) = Pipe::pair().unwrap();
        assert!(matches!(near.push(&"x".repeat(MAX_RECORD)), Err(Error::TooLarge)));
        near.push(&7u8).unwrap();
        near.flush(Wake::No);
        drop(near);
        assert!(far.fill().unwrap());
        assert_eq!(far.pop::<u8>().unwrap(), Some(7));
        assert!(matches!(far.fill(), Err(Error::Closed)));
    }
}

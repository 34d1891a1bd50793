//! The same few steps on cordage and on TCP. Whoever has to wait, sleeps.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use cordage_fabric::dial::{BindOptions, Bound, Event};
use cordage_fabric::*;

use crate::Result;

const MESSAGE: [u8; 8] = *b"greeting";

pub trait Network: Sized {
    const NAME: &str;
    type Connection;

    fn open() -> Result<Self>;
    fn listen(&mut self) -> Result<u16>;
    fn connect(&mut self, port: u16) -> Result<Self::Connection>;
    /// Sends the message.
    fn ask(&mut self, connection: &mut Self::Connection) -> Result<()>;
    /// Waits for a new caller's message, and sends it back.
    fn answer(&mut self) -> Result<()>;
    /// Waits for the reply to one of the messages.
    fn hear(&mut self, connection: &mut Self::Connection) -> Result<()>;
    /// Does in the background whatever connections that say nothing need.
    fn keep_accepting(&mut self) -> Result<()>;
}

fn check(bytes: [u8; 8]) -> Result<()> {
    if bytes == MESSAGE { Ok(()) } else { Err("the message has changed".into()) }
}

/// The address of the server's host, or nothing for this one.
fn host() -> String {
    std::env::var("TIMING_HOST").unwrap_or_default()
}

pub struct Tcp {
    host: Ipv4Addr,
    listener: Option<TcpListener>,
    accepted: Vec<TcpStream>,
}

impl Network for Tcp {
    const NAME: &str = "tcp";
    type Connection = TcpStream;

    fn open() -> Result<Self> {
        let host = if host().is_empty() { Ipv4Addr::LOCALHOST } else { host().parse()? };
        Ok(Self { host, listener: None, accepted: Vec::new() })
    }

    fn listen(&mut self) -> Result<u16> {
        let listener = self.listener.insert(TcpListener::bind((self.host, 0))?);
        // No connection is to be dropped for want of room.
        rustix::net::listen(&*listener, 4096)?;
        Ok(listener.local_addr()?.port())
    }

    fn connect(&mut self, port: u16) -> Result<TcpStream> {
        Ok(TcpStream::connect((self.host, port))?)
    }

    fn ask(&mut self, connection: &mut TcpStream) -> Result<()> {
        Ok(connection.write_all(&MESSAGE)?)
    }

    fn answer(&mut self) -> Result<()> {
        let (mut connection, _) = self.listener.as_ref().ok_or("not listening")?.accept()?;
        self.hear(&mut connection)?;
        self.ask(&mut connection)?;
        self.accepted.push(connection);
        Ok(())
    }

    fn hear(&mut self, connection: &mut TcpStream) -> Result<()> {
        let mut bytes = [0; 8];
        connection.read_exact(&mut bytes)?;
        check(bytes)
    }

    fn keep_accepting(&mut self) -> Result<()> {
        let listener = self.listener.take().ok_or("not listening")?;
        std::thread::spawn(move || {
            // A connection is kept until its caller has certainly closed it.
            let mut open = VecDeque::new();
            for connection in listener.incoming().flatten() {
                open.push_back(connection);
                open.drain(..open.len().saturating_sub(crate::BATCH)).for_each(reset);
            }
        });
        Ok(())
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        self.accepted.drain(..).for_each(reset);
    }
}

/// Closes without leaving a port in TIME_WAIT, which would slow the next round's connects.
fn reset(connection: TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(&connection, Some(Duration::ZERO));
}

pub struct Cordage {
    host: String,
    domain: ProtectionDomain,
    completions: CompletionQueue,
    memory: Region,
    bound: Option<Bound>,
}

/// Every message is the same, so all that arrive at a port share one buffer, and all replies another.
const RECEIVE: usize = 256;

fn send(pair: &QueuePair) -> Result<()> {
    let (payload, flags) = (Payload::Inline(&[&MESSAGE]), SendFlags::empty());
    Ok(pair.post_send(&SendRequest {
        payload,
        flags,
        ..SendRequest::new(0, Operation::Send, &[])
    })?)
}

impl Cordage {
    fn check(&self, offset: usize) -> Result<()> {
        let mut bytes = [0; 8];
        self.memory.read(offset, &mut bytes);
        check(bytes)
    }
}

impl Network for Cordage {
    const NAME: &str = "cordage";
    type Connection = QueuePair;

    fn open() -> Result<Self> {
        let device = Device::open(&Options::from_env()?)?;
        let domain = device.protection_domain()?;
        let completions = device.completion_queue(&CompletionQueueOptions::new(1 << 16))?;
        let memory = domain.register(2 * RECEIVE, Access::LOCAL_WRITE)?;
        Ok(Self { host: host(), domain, completions, memory, bound: None })
    }

    fn listen(&mut self) -> Result<u16> {
        let mut options = BindOptions::default();
        options.receive_size = RECEIVE as u32;
        let bound = self.bound.insert(self.domain.bind(0, &options)?);
        (0..256).try_for_each(|id| bound.post_receive(id, &[self.memory.piece(0..RECEIVE)]))?;
        Ok(bound.port())
    }

    #[inline]
    fn connect(&mut self, port: u16) -> Result<QueuePair> {
        Ok(self.domain.connect(
            &self.host,
            port,
            &QueuePairOptions::new(Service::Rc, &self.completions),
        )?)
    }

    fn ask(&mut self, pair: &mut QueuePair) -> Result<()> {
        pair.post_receive(0, &[self.memory.piece(RECEIVE..2 * RECEIVE)])?;
        send(pair)
    }

    fn answer(&mut self) -> Result<()> {
        let bound = self.bound.as_ref().ok_or("not listening")?;
        loop {
            if let Some(Event::Message(caller, got)) = bound.wait(None)? {
                self.check(0)?;
                send(&caller)?;
                return Ok(bound.post_receive(got.id, &[self.memory.piece(0..RECEIVE)])?);
            }
        }
    }

    fn hear(&mut self, _: &mut QueuePair) -> Result<()> {
        match self.completions.wait(None)? {
            Some(reply) if reply.status == Status::Success => self.check(RECEIVE),
            other => Err(format!("no reply: {other:?}").into()),
        }
    }

    fn keep_accepting(&mut self) -> Result<()> {
        Ok(())
    }
}

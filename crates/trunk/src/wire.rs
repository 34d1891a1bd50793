//! Records on a stream.
//!
//! A stream starts with "cordage" and a version. A record is three little-endian words, and a body: its
//! kind in the top byte of its length, and the two endpoints of its flow.

use std::io::{self, ErrorKind};
use std::ops::Deref;

use cordage_link::EndpointId;
use cordage_link::record::DEDICATED_PAYLOAD;
use cordage_ring::{Bytes, Space};

use crate::Stream;
use crate::message::{Message, VERSION};

const MAGIC: &[u8; 7] = b"cordage";
const PREFIX: usize = 12;
/// The longest record: the largest frame, and more than any message.
pub const MAX_RECORD: usize = PREFIX + 64 + DEDICATED_PAYLOAD;
/// What is read at once at first, and at most. It grows whenever a read fills it.
const FIRST_READ: usize = 1 << 10;
const LARGEST_READ: usize = 256 << 10;
/// A payload of this size is worth a system call of its own, to be spared a copy.
const BULK: usize = 16 << 10;

/// What a record holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A frame's header and its payload.
    Frame,
    Management,
    /// Nothing. It is answered when all that went before it in its flow has been delivered.
    Probe,
}

/// The kind of a [`Message`].
const CONTROL: u8 = 3;

#[derive(Debug)]
pub enum Record<'a> {
    Flow { kind: Kind, from: EndpointId, to: EndpointId, body: &'a [u8] },
    Control(Message),
}

/// A stream with a buffer for each direction.
pub struct Wire {
    stream: Box<dyn Stream>,
    /// What has been read lies between the two positions.
    input: Vec<u8>,
    start: usize,
    end: usize,
    /// The length of the record that was last shown.
    shown: usize,
    has_greeted: bool,
    output: Vec<u8>,
    written: usize,
    /// The stream may be holding something back.
    is_unflushed: bool,
    readable: bool,
    writable: bool,
    hung_up: bool,
}

fn invalid(why: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

#[inline]
fn prefix(kind: u8, len: usize, from: u32, to: u32) -> [[u8; 4]; 3] {
    debug_assert!(PREFIX + len <= MAX_RECORD);
    [u32::from(kind) << 24 | len as u32, from, to].map(u32::to_le_bytes)
}

fn check_greeting(bytes: &[u8]) -> io::Result<bool> {
    match bytes {
        [0x15 | 0x16, 3, ..] => {
            Err(invalid("it speaks TLS, and this host's trunks are plain".into()))
        }
        [0x15 | 0x16] => Ok(false),
        _ if !bytes.iter().zip(MAGIC).all(|(one, other)| one == other) => {
            Err(invalid("what it sent is not cordage's trunk protocol".into()))
        }
        _ => match bytes.get(MAGIC.len()) {
            None => Ok(false),
            Some(&VERSION) => Ok(true),
            Some(other) => Err(invalid(format!(
                "it speaks version {other} of the trunk protocol, and this host speaks {VERSION}"
            ))),
        },
    }
}

impl Deref for Wire {
    type Target = dyn Stream;

    fn deref(&self) -> &Self::Target {
        &*self.stream
    }
}

impl Wire {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            input: Vec::new(),
            start: 0,
            end: 0,
            shown: 0,
            has_greeted: false,
            output: [&MAGIC[..], &[VERSION]].concat(),
            written: 0,
            is_unflushed: false,
            readable: true,
            writable: true,
            hung_up: false,
        }
    }

    /// Notes an edge of its descriptor.
    pub fn stir(&mut self, hung_up: bool) {
        (self.readable, self.writable) = (true, true);
        self.hung_up |= hung_up;
    }

    /// Whether [`Wire::fill`] may find something.
    pub fn is_readable(&self) -> bool {
        self.readable
    }

    /// The bytes that the stream has yet to take.
    pub fn unsent(&self) -> usize {
        self.output.len() - self.written
    }

    /// What a record with a body of this length takes of a flow's window.
    pub fn cost(len: usize) -> usize {
        PREFIX + len
    }

    pub fn say(&mut self, message: &Message) {
        let body = postcard::to_stdvec(message).expect("a message can be encoded");
        self.output.extend_from_slice(prefix(CONTROL, body.len(), 0, 0).as_flattened());
        self.output.extend_from_slice(&body);
    }

    /// Appends a flow's record, whose body is `head` and then `payload`.
    #[inline]
    pub fn push(
        &mut self,
        kind: Kind,
        (from, to): (EndpointId, EndpointId),
        head: &[u8],
        payload: Bytes<'_>,
    ) {
        let prefix = prefix(kind as u8, head.len() + payload.len(), from.get(), to.get());
        self.output.extend_from_slice(prefix.as_flattened());
        self.output.extend_from_slice(head);
        if payload.len() >= BULK { self.write_through(&[payload]) } else { self.keep(payload) }
    }

    /// The same for several frames, which leave with one system call.
    pub fn push_run<'a>(
        &mut self,
        (from, to): (EndpointId, EndpointId),
        frames: impl Iterator<Item = (&'a [u8], Bytes<'a>)>,
    ) {
        let front = |len| prefix(Kind::Frame as u8, len, from.get(), to.get());
        let records: Vec<_> = frames.map(|it| (front(it.0.len() + it.1.len()), it)).collect();
        let parts = records.iter().flat_map(|(front, (head, payload))| {
            [front.as_flattened().into(), (*head).into(), *payload]
        });
        self.write_through(&parts.collect::<Vec<_>>());
    }

    /// Offers the stream all that is waiting and then `parts`, and keeps what it leaves.
    fn write_through(&mut self, parts: &[Bytes<'_>]) {
        let mut sent = 0;
        if self.writable {
            let all = [&[self.output[self.written..].into()], parts].concat();
            // An error is met again by the next flush.
            sent = self.stream.write_through(&all).unwrap_or(0);
            let own = sent.min(self.unsent());
            self.advance(own);
            (sent, self.is_unflushed) = (sent - own, true);
        }
        for part in parts {
            self.keep(part.split(sent).1);
            sent = sent.saturating_sub(part.len());
        }
    }

    #[inline]
    fn keep(&mut self, bytes: Bytes<'_>) {
        let at = self.output.len();
        self.output.resize(at + bytes.len(), 0);
        Space::from(&mut self.output[at..]).fill(bytes);
    }

    fn advance(&mut self, sent: usize) {
        self.written += sent;
        if self.written >= self.unsent() {
            self.output.drain(..self.written);
            self.written = 0;
        }
    }

    /// Sends what the stream takes. Returns whether that was everything.
    #[inline]
    pub fn flush(&mut self) -> io::Result<bool> {
        while self.writable && (self.unsent() > 0 || self.is_unflushed) {
            let step = match self.unsent() {
                0 => self.stream.flush().map(|()| self.is_unflushed = false),
                _ => self.stream.write(&self.output[self.written..]).map(|sent| {
                    self.is_unflushed = true;
                    self.advance(sent);
                }),
            };
            match step {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.writable = false,
                step => step?,
            }
        }
        Ok(self.unsent() == 0 && !self.is_unflushed)
    }

    /// Reads once, and returns whether anything came. The stream's end is `UnexpectedEof`.
    pub fn fill(&mut self) -> io::Result<bool> {
        if !self.readable {
            return Ok(false);
        }
        let was_full = self.end == self.input.len();
        if self.start == self.end || self.input.len() - self.end < MAX_RECORD {
            self.input.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if was_full {
            self.input.resize((2 * self.input.len()).clamp(FIRST_READ, LARGEST_READ), 0);
        }
        if self.end == self.input.len() {
            return Ok(false);
        }
        match self.stream.read(&mut self.input[self.end..]) {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
            Ok(len) => {
                self.end += len;
                self.readable = self.hung_up || self.end == self.input.len();
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.readable = false;
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// The first record, if all of it has been read. It stays first until [`Wire::consume`].
    #[inline]
    pub fn peek(&mut self) -> io::Result<Option<Record<'_>>> {
        if !self.has_greeted {
            self.has_greeted = check_greeting(&self.input[self.start..self.end])?;
            if !self.has_greeted {
                return Ok(None);
            }
            self.start += MAGIC.len() + 1;
        }
        let bytes = &self.input[self.start..self.end];
        let Some((prefix, rest)) = bytes.split_first_chunk::<PREFIX>() else { return Ok(None) };
        let [word, from, to] = [0, 1, 2].map(|at| u32::from_le_bytes(prefix.as_chunks().0[at]));
        let (kind, len) = ((word >> 24) as u8, word as usize & 0xff_ffff);
        let malformed = || invalid("it sent a malformed record".into());
        if PREFIX + len > MAX_RECORD || kind > CONTROL {
            return Err(malformed());
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        self.shown = PREFIX + len;
        let record = match [Kind::Frame, Kind::Management, Kind::Probe].get(usize::from(kind)) {
            None => postcard::from_bytes(body).ok().map(Record::Control),
            Some(&kind) => (EndpointId::new(from).zip(EndpointId::new(to)))
                .map(|(from, to)| Record::Flow { kind, from, to, body }),
        };
        record.map(Some).ok_or_else(malformed)
    }

    #[inline]
    pub fn consume(&mut self) {
        self.start += std::mem::take(&mut self.shown);
    }

    /// Drives a handshake: sends what is waiting, and takes the next message if it has come.
    pub fn exchange(&mut self) -> io::Result<Option<Message>> {
        // What the other end said before it hung up explains more than a failure to write.
        let flushed = self.flush();
        loop {
            match self.peek()? {
                Some(Record::Control(message)) => {
                    self.consume();
                    return Ok(Some(message));
                }
                Some(_) => return Err(invalid("it sent a frame before its greeting".into())),
                None => {}
            }
            match self.fill() {
                Ok(true) => {}
                Ok(false) => return flushed.map(|_| None),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return flushed.and(Err(error));
                }
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests;

//! The ends of links that were dialled.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cordage_fabric::dial::{BindOptions, Bound, Caller, Event, Publication};
use cordage_fabric::{
    Access, Completion, Device, Opcode, Operation, ProtectionDomain, Region, Remote, SendRequest,
    Status,
};

use super::card::{Card, Role};
use super::rings::{CREDIT_DUE, LENGTH_BITS, MAX_NOTE, Note, RING, Rings, WINDOW, parts};
use crate::protocol::Message;

const RECEIVES: usize = 256;
/// The links of one tenant. Each takes 2 MiB.
const MAX_LINKS: usize = 128;
/// A server sends something every second, so a link that is silent for this long has lost its other end.
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// A link, and what its owner keeps for it.
pub(crate) struct Visitor<S> {
    pub state: S,
    caller: Caller,
    tenant: String,
    rings: Rings,
    theirs: Remote,
    /// How far the peer has written, and where each outstanding READ starts.
    announced: u64,
    reads: VecDeque<u64>,
    writes: usize,
    /// Whether it has been heard since the last sweep.
    heard: bool,
}

pub(crate) struct Port<S> {
    _cards: Vec<Publication>,
    bound: Bound,
    domain: ProtectionDomain,
    notes: Region,
    swept: Instant,
    /// By queue pair number.
    pub visitors: BTreeMap<u32, Visitor<S>>,
}

impl<S> Port<S> {
    pub fn open(device: &Device, role: Role, name: &str) -> Result<Self> {
        let (domain, mut options) = (device.protection_domain()?, BindOptions::default());
        options.receive_size = MAX_NOTE as u32;
        options.capacity.sends = (RING / (MAX_NOTE - Note::LEN) + 2 * WINDOW) as u32;
        let bound = domain.bind(0, &options)?;
        let notes = domain.register(RECEIVES * MAX_NOTE, Access::LOCAL_WRITE)?;
        let _cards = Card { role, name: name.into(), port: bound.port() }.publish(&domain)?;
        let port =
            Self { _cards, bound, domain, notes, swept: Instant::now(), visitors: BTreeMap::new() };
        (0..RECEIVES).try_for_each(|index| port.offer(index))?;
        Ok(port)
    }

    fn offer(&self, index: usize) -> Result<()> {
        let piece = self.notes.piece(index * MAX_NOTE..(index + 1) * MAX_NOTE);
        Ok(self.bound.post_receive(index as u64, &[piece])?)
    }

    /// Has the next event make the descriptor readable. Poll afterwards.
    pub fn arm(&self) -> Result<()> {
        Ok(self.bound.arm()?)
    }

    /// Takes in what has happened, and says whether anything has. `greet` is given each new link's tenant,
    /// and `part` the state of each that has ended.
    pub fn poll(
        &mut self,
        mut greet: impl FnMut(&str) -> S,
        mut part: impl FnMut(S),
    ) -> Result<bool> {
        let mut events = 0;
        while let Some(event) = if events < RECEIVES { self.bound.pop()? } else { None } {
            events += 1;
            match event {
                Event::Message(caller, completion) => {
                    if self.hear(&caller, &completion, &mut greet).is_err() {
                        caller.hang_up();
                    }
                    self.offer(completion.id as usize)?;
                }
                Event::Completed(_, completion) if completion.is_receive() => {
                    self.offer(completion.id as usize)?
                }
                Event::Completed(caller, completion) if completion.status == Status::Success => {
                    let visitor = self.visitors.get_mut(&caller.number());
                    visitor.into_iter().for_each(|visitor| visitor.complete(&completion));
                }
                Event::Closed(caller) => {
                    self.visitors
                        .remove(&caller.number())
                        .into_iter()
                        .for_each(|gone| part(gone.state));
                }
                // Both a failure and a message that is too long hang up.
                _ => {}
            }
        }
        Ok(events > 0)
    }

    /// Hangs up on the links that have been silent, and says when to call it again.
    pub fn sweep(&mut self) -> Duration {
        if self.swept.elapsed() >= MAX_SILENCE {
            self.swept = Instant::now();
            for visitor in self.visitors.values_mut() {
                if !std::mem::take(&mut visitor.heard) {
                    visitor.hang_up();
                }
            }
        }
        MAX_SILENCE.saturating_sub(self.swept.elapsed())
    }

    fn hear(
        &mut self,
        caller: &Caller,
        completion: &Completion,
        greet: &mut impl FnMut(&str) -> S,
    ) -> Result<()> {
        let mut bytes = [[0; 8]; 4];
        let inline = (completion.len as usize)
            .checked_sub(Note::LEN)
            .filter(|&len| len <= MAX_NOTE - Note::LEN);
        let (at, mut inline) =
            (completion.id as usize * MAX_NOTE, vec![0; inline.context("not a note")?]);
        ensure!(completion.opcode == Opcode::Receive && caller.is_connected());
        self.notes.read(at, bytes.as_flattened_mut());
        self.notes.read(at + Note::LEN, &mut inline);
        let note = Note::decode(bytes);
        if !self.visitors.contains_key(&caller.number()) {
            // An embedded fabric has a user, and no tenants.
            let identity = caller.identity();
            let tenant = identity.tenant.clone().or(identity.user.map(|_| String::new()));
            let tenant = tenant.context("nobody vouches for it")?;
            ensure!(
                self.visitors.values().filter(|other| other.tenant == tenant).count() < MAX_LINKS
            );
            let visitor = Visitor {
                rings: Rings::new(&self.domain, Access::empty())?,
                state: greet(&tenant),
                caller: caller.clone(),
                tenant,
                theirs: note.rings,
                announced: 0,
                reads: VecDeque::new(),
                writes: 0,
                heard: true,
            };
            self.visitors.insert(caller.number(), visitor);
        }
        self.visitors.get_mut(&caller.number()).expect("it is known").hear(&note, &inline)
    }
}

impl<S> AsFd for Port<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bound.as_fd()
    }
}

impl<S> Visitor<S> {
    fn their(&self, offset: usize) -> Remote {
        Remote { addr: self.theirs.addr.wrapping_add(offset as u64), ..self.theirs }
    }

    fn hear(&mut self, note: &Note, inline: &[u8]) -> Result<()> {
        self.rings.check(note.written, note.read)?;
        let len = note.written.checked_sub(self.announced).context("it has lost its place")?;
        if len == inline.len() as u64 {
            self.rings.copy_in(Rings::INCOMING, self.announced, inline);
            self.announced = note.written;
        }
        for part in parts(self.announced..note.written) {
            let into =
                [self.rings.region.piece(Rings::INCOMING + part.start..Rings::INCOMING + part.end)];
            self.caller.post_send(&SendRequest::new(
                0,
                Operation::Read(self.their(part.start)),
                &into,
            ))?;
            self.reads.push_back(self.announced);
            self.announced += part.len() as u64;
        }
        (self.rings.freed, self.heard) = (note.read, true);
        self.rings.arrived = self.reads.front().copied().unwrap_or(self.announced);
        Ok(())
    }

    fn complete(&mut self, completion: &Completion) {
        if completion.opcode == Opcode::Read {
            self.reads.pop_front();
            self.rings.arrived = self.reads.front().copied().unwrap_or(self.announced);
        } else {
            self.writes -= 1;
        }
    }

    /// The next message, if there is one and a reply would fit.
    pub fn take<M: Message>(&mut self) -> Option<M> {
        self.has_room().then(|| self.rings.take())?.inspect_err(|_| self.hang_up()).ok()?
    }

    pub fn has_room(&self) -> bool {
        self.rings.has_room()
    }

    /// Queues a reply for the next [`flush`](Self::flush), and says how many bytes wait for that.
    pub fn put(&mut self, message: &impl Message) -> u64 {
        self.rings.put(message);
        self.rings.written - self.rings.sent
    }

    pub fn flush(&mut self) {
        while self.writes < WINDOW {
            let credit = (self.rings.read - self.rings.credited) / 1024;
            let part = parts(self.rings.sent..self.rings.written).next();
            let Some(part) = part.or((credit * 1024 >= CREDIT_DUE).then_some(0..0)) else { return };
            let value = (credit as u32) << LENGTH_BITS | part.len() as u32;
            let write =
                Operation::WriteWithImmediate(self.their(Rings::INCOMING + part.start), value);
            self.rings.sent += part.len() as u64;
            self.rings.credited += credit * 1024;
            if self
                .caller
                .post_send(&SendRequest::new(0, write, &[self.rings.region.piece(part)]))
                .is_err()
            {
                return self.hang_up();
            }
            self.writes += 1;
        }
    }

    pub fn hang_up(&self) {
        self.caller.hang_up();
    }
}

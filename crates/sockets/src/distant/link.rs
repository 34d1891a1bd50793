//! One connection's traffic with its far end.
//!
//! Each end calls the other's port, and sends only on the queue pair that it has called with. So what it
//! sends goes to the process that the daemons have vouched for, whoever else calls it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use cordage_fabric::dial::{Caller, SocketClaim};
use cordage_fabric::{Operation, Payload, QueuePair, RawRegion, Remote, SendRequest, Sge};
use cordage_ring::Lock;
use cordage_stream::{Channel, Mirror, Note, Reason, Reclaimed};

use super::station::Station;
use crate::connection::{Connection, Joined};

/// The requests that a link has posted at a time.
pub const DEPTH: u32 = 128;
/// The reader tells the writer of this much at once. Less waits for the next tick.
const REPORT: u64 = 8 << 10;
/// Anybody can send an offer, and each is answered, so only so many are.
const MOST_OFFERS: u32 = 16;

enum Item {
    /// A run of the ring, by its position and length.
    Bytes(u64, u64),
    Note(Note),
}

/// What the link has from the fabric.
pub struct Fittings {
    pub pair: Option<QueuePair>,
    pub claim: Option<SocketClaim>,
    /// The ring that this end writes, and the one that it reads.
    pub regions: [RawRegion; 2],
}

#[derive(Default)]
struct State {
    fittings: Option<Fittings>,
    caller: Option<Caller>,
    /// Where the far end's ring is.
    ring: Remote,
    /// The tokens of offers that came before the far end's port was known.
    echoes: Vec<u64>,
    offers: u32,
    queue: VecDeque<Item>,
    /// For each request that is posted, whether it has bytes of the stream.
    posted: VecDeque<bool>,
    /// What the far end has been told: the head, the anchor and size, and this end's tail.
    forwarded: u64,
    shape: (u64, u64),
    reported: u64,
    serial: u64,
    /// That of the fence behind the last note that shrank the ring.
    shrunk: u64,
    dismissing: bool,
    /// It has been told that the channel is given up.
    resigned: bool,
    neglected: bool,
    /// The count of reads at the last tick, if there were unread bytes.
    stalled_at: Option<u32>,
    /// Nothing more can be sent, and whether bytes of the stream may have been lost by that.
    broken: bool,
    lost: bool,
    /// The far end has said how much it read.
    parted: bool,
    ended: bool,
}

pub struct Link {
    state: Lock<State>,
    /// After the state, since the regions must go before their memory.
    channel: Arc<Joined>,
    pub station: &'static Station,
    pub connection: OnceLock<Weak<Connection>>,
    pub addresses: (SocketAddr, SocketAddr),
    pub token: u64,
    /// The highest serial numbers that have been answered.
    frozen: AtomicU64,
    fenced: AtomicU64,
    /// Counts what has been heard from the far end, to tell a slow one from one that has stopped.
    heard: AtomicU64,
    /// Nothing more will come from it.
    silent: AtomicBool,
    /// This end must recall its bytes and say so.
    pub dismissed: AtomicBool,
}

/// A number for the end at `local` that both ends can work out.
pub fn number((local, remote): (SocketAddr, SocketAddr)) -> u64 {
    let text = format!("{} {} {} {}", local.ip(), local.port(), remote.ip(), remote.port());
    text.bytes().fold(0, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Keys can be guessed, so a ring's address is the secret.
pub fn address(token: u64) -> u64 {
    token >> 1
}

impl Link {
    pub fn new(
        station: &'static Station,
        channel: Arc<Joined>,
        addresses: (SocketAddr, SocketAddr),
    ) -> Option<Self> {
        Some(Self {
            state: Lock::default(),
            channel,
            station,
            connection: OnceLock::new(),
            addresses,
            token: cordage_ring::process::random_word().ok()? | 1,
            frozen: 0.into(),
            fenced: 0.into(),
            heard: 0.into(),
            silent: false.into(),
            dismissed: false.into(),
        })
    }

    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    fn mirror(&self) -> Mirror<'_> {
        Mirror(&self.channel)
    }

    pub fn fit(&self, fittings: Fittings) {
        self.state.lock().fittings = Some(fittings);
    }

    pub fn has_called(&self) -> bool {
        self.state.lock().fittings.as_ref().is_some_and(|fittings| fittings.pair.is_some())
    }

    /// Starts to talk on a queue pair that leads to the far end's port.
    pub fn call(&self, pair: QueuePair) {
        let mut state = self.state.lock();
        if let Some(fittings) = &mut state.fittings {
            fittings.pair = Some(pair);
        }
        let echoes = std::mem::take(&mut state.echoes);
        let first = echoes.is_empty().then_some(0);
        echoes.into_iter().chain(first).for_each(|echo| self.offer(&mut state, echo));
    }

    fn offer(&self, state: &mut State, echo: u64) {
        let Some(fittings) = state.fittings.as_ref().filter(|_| state.offers < MOST_OFFERS) else {
            return;
        };
        let (key, has_called) = (fittings.regions[1].key().into(), fittings.pair.is_some());
        state.offers += 1;
        if !has_called {
            return state.echoes.push(echo);
        }
        let connection = number((self.addresses.1, self.addresses.0));
        self.say(state, Note::Offer { connection, token: self.token, echo, key });
    }

    /// Answers an offer. True if it proves that the caller is the far end.
    pub fn offered(&self, caller: &Caller, token: u64, echo: u64, key: u64) -> bool {
        let mut state = self.state.lock();
        if state.caller.is_some() {
            return false;
        }
        // Even the proof is answered, since the far end may not have had its own yet.
        self.offer(&mut state, token);
        if echo == self.token {
            state.ring = Remote { addr: address(token), key: key as u32 };
            state.caller = Some(caller.clone());
            self.mirror().pair();
        }
        echo == self.token
    }

    /// Gives up the name, once the far end has used it.
    pub fn take_claim(&self) -> Option<SocketClaim> {
        let mut state = self.state.lock();
        state.caller.is_some().then(|| state.fittings.as_mut()?.claim.take())?
    }

    fn say(&self, state: &mut State, note: Note) {
        state.queue.push_back(Item::Note(note));
        self.post(state);
    }

    pub fn tell(&self, note: Note) {
        self.say(&mut self.state.lock(), note);
    }

    /// Posts what the send queue has room for.
    fn post(&self, state: &mut State) {
        let Some(Fittings { pair: Some(pair), regions, .. }) = &state.fittings else { return };
        let (id, size) = (number(self.addresses), size_of_val(self.mirror().rings()[0]) as u64);
        let mut failed = false;
        while !state.broken && !failed && state.posted.len() < DEPTH as usize {
            let Some(item) = state.queue.pop_front() else { break };
            state.posted.push_back(matches!(item, Item::Bytes(..)));
            let posted = match item {
                Item::Bytes(from, all) => {
                    let (offset, len) = (from % size, all.min(size - from % size));
                    if len < all {
                        state.queue.push_front(Item::Bytes(from + len, all - len));
                    }
                    let piece = [Sge { addr: offset, len: len as u32, key: regions[0].key() }];
                    let to = Remote { addr: state.ring.addr + offset, ..state.ring };
                    let write = Operation::WriteWithImmediate(to, len as u32);
                    pair.post_send(&SendRequest::new(id, write, &piece))
                }
                Item::Note(note) => {
                    let (bytes, request) =
                        (note.encode(), SendRequest::new(id, Operation::Send, &[]));
                    pair.post_send(&SendRequest { payload: Payload::Inline(&[&bytes]), ..request })
                }
            };
            self.station.note_post();
            failed = posted.is_err();
        }
        if failed {
            self.break_off(state);
        }
    }

    /// Notes the end of the oldest request.
    pub fn completed(&self, succeeded: bool) {
        let mut state = self.state.lock();
        self.heard.fetch_add(1, Relaxed);
        if succeeded {
            state.posted.pop_front();
            self.post(&mut state);
        } else {
            self.break_off(&mut state);
        }
    }

    /// Nothing more can be sent.
    fn break_off(&self, state: &mut State) {
        if std::mem::replace(&mut state.broken, true) {
            return;
        }
        state.lost = state.posted.contains(&true)
            || state.queue.iter().any(|item| matches!(item, Item::Bytes(..)));
        state.posted.clear();
        state.queue.clear();
        // Without this end's answers the far end must not go on writing either.
        state.caller.iter().for_each(Caller::hang_up);
        self.channel.retire(if state.caller.is_some() { Reason::Broken } else { Reason::Policy });
        self.leave();
    }

    fn leave(&self) {
        self.mirror().set_invited(false);
        self.dismissed.store(true, SeqCst);
        self.station.ring();
    }

    /// Nothing more will come.
    pub fn fall_silent(&self) {
        self.silent.store(true, SeqCst);
        self.mirror().left(false);
        if !self.state.lock().parted {
            self.channel.retire(Reason::Broken);
        }
        self.leave();
    }

    /// Follows a note of the far end's, or else `len` bytes that it has written. False if it is
    /// impossible.
    pub fn hear(&self, heard: Result<Note, u32>) -> bool {
        let mirror = self.mirror();
        self.heard.fetch_add(1, Relaxed);
        match heard {
            Err(len) => return mirror.arrived(len.into()),
            Ok(Note::Shape(anchor, size)) => return mirror.shape(anchor, size),
            Ok(Note::Tail(tail)) => return mirror.read_to(tail),
            Ok(Note::Thaw(sent)) => return mirror.thaw(sent),
            Ok(Note::Offer { .. }) => {}
            Ok(Note::Invite) => mirror.set_invited(true),
            Ok(Note::Dismiss(reason)) => {
                let reason = reason.try_into().ok().and_then(Reason::from_number);
                if let Some(reason) = reason {
                    self.channel.retire(reason);
                    self.dismiss(false);
                }
                self.leave();
            }
            Ok(Note::Left) => {
                let mut state = self.state.lock();
                state.dismissing = false;
                mirror.left(std::mem::take(&mut state.neglected));
            }
            Ok(Note::Freeze(serial)) => self.tell(Note::Frozen(serial, mirror.freeze())),
            Ok(Note::Frozen(serial, tail)) => {
                let possible = mirror.read_to(tail);
                self.frozen.fetch_max(serial, SeqCst);
                return possible;
            }
            Ok(Note::Fence(serial)) => self.tell(Note::Fenced(serial)),
            Ok(Note::Fenced(serial)) => {
                let state = self.state.lock();
                if serial >= state.shrunk {
                    mirror.set_discarding(false);
                }
                self.fenced.fetch_max(serial, SeqCst);
            }
            Ok(Note::Goodbye(tail)) => {
                self.state.lock().parted = mirror.read_to(tail);
                self.fall_silent();
            }
        }
        // A peer that asks without ever reading the answers must not fill this process's memory.
        self.state.lock().queue.len() < 1 << 16
    }

    /// Sends what has been put in the ring. The caller is its writer.
    pub fn forward(&self) {
        let (mut state, cursors) = (self.state.lock(), self.channel.outgoing());
        let shape = (cursors.anchor(), cursors.size());
        let before = std::mem::replace(&mut state.shape, shape);
        if before != shape {
            state.queue.push_back(Item::Note(Note::Shape(shape.0, shape.1)));
        }
        if shape.1 < before.1 {
            let serial = state.serial + 1;
            (state.serial, state.shrunk) = (serial, serial);
            state.queue.push_back(Item::Note(Note::Fence(serial)));
            self.mirror().set_discarding(true);
        }
        let from = std::mem::replace(&mut state.forwarded, cursors.head());
        match (cursors.head() - from, state.queue.back_mut()) {
            (0, _) => {}
            (more, Some(Item::Bytes(_, len))) => *len += more,
            (len, _) => state.queue.push_back(Item::Bytes(from, len)),
        }
        state.lost |= state.broken && from != state.forwarded;
        self.post(&mut state);
    }

    /// Tells the far end how much has been read, if it is enough or is `due`.
    pub fn report(&self, due: bool) {
        let (mut state, tail) = (self.state.lock(), self.channel.incoming().tail());
        if tail >= state.reported + if due { 1 } else { REPORT } {
            state.reported = tail;
            self.say(&mut state, Note::Tail(tail));
        }
    }

    /// Waits for something that the far end brings about, for as long as it is heard from.
    pub fn await_until(&self, done: impl Fn() -> bool) -> bool {
        let done = || done() || self.silent.load(SeqCst);
        loop {
            let heard = self.heard.load(Relaxed);
            if self.station.await_until(done) || self.heard.load(Relaxed) == heard {
                return done();
            }
        }
    }

    fn ask(&self, note: fn(u64) -> Note, answered: &AtomicU64) -> bool {
        let mut state = self.state.lock();
        state.serial += 1;
        let serial = state.serial;
        self.say(&mut state, note(serial));
        drop(state);
        self.await_until(|| answered.load(SeqCst) >= serial)
    }

    /// Waits until all that the far end wrote to the ring before now is here. False if it has stopped.
    pub fn fence(&self) -> bool {
        !self.mirror().is_inviting() || self.ask(Note::Fence, &self.fenced)
    }

    /// Stops the far end's reading, and learns how far it got.
    pub fn reclaim(&self) -> Reclaimed {
        if !self.silent.load(SeqCst) && !self.ask(Note::Freeze, &self.frozen) {
            self.tell(Note::Thaw(0));
            return Reclaimed::Later;
        }
        if !self.silent.load(SeqCst) {
            return Reclaimed::Yes;
        }
        self.station.progress();
        let mut state = self.state.lock();
        if state.parted {
            return Reclaimed::Yes;
        }
        // What has been acknowledged is in the far end's ring, where it can still be read.
        self.break_off(&mut state);
        self.mirror().read_to(self.channel.outgoing().head());
        if state.lost { Reclaimed::Lost } else { Reclaimed::Yes }
    }

    /// Ends what [`Link::reclaim`] began.
    pub fn release(&self, sent: u64) {
        let mut state = self.state.lock();
        state.shape.0 += sent;
        self.say(&mut state, Note::Thaw(sent));
    }

    /// Asks the far end to send by TCP, what is unread included.
    pub fn dismiss(&self, neglected: bool) {
        let (mut state, retired) = (self.state.lock(), self.channel.retired());
        state.neglected |= neglected;
        let asks = self.mirror().is_inviting() && !state.dismissing;
        let news = retired.is_some() && !std::mem::replace(&mut state.resigned, true);
        if state.caller.is_some() && (asks || news) {
            state.dismissing = true;
            self.say(&mut state, Note::Dismiss(retired.map_or(0, |reason| reason.number().into())));
        }
    }

    /// Dismisses the far end if nothing has been read since it was last `due`. True if bytes are unread.
    pub fn check_reader(&self, due: bool) -> bool {
        let now = self.channel.is_readable().then(|| self.mirror().reads());
        let unread = now.is_some() && self.mirror().is_inviting();
        if due && std::mem::replace(&mut self.state.lock().stalled_at, now) == now && unread {
            self.dismiss(true);
        }
        unread
    }

    /// Whether the far end fell silent in a recall, so that nobody knows what it sent again.
    pub fn is_torn(&self) -> bool {
        self.silent.load(SeqCst) && self.mirror().thaw(self.channel.incoming().pending())
    }

    /// After the last descriptor has been closed.
    pub fn end(&self) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.ended, true) && state.caller.is_some() {
            self.say(&mut state, Note::Goodbye(self.channel.incoming().tail()));
        }
        self.station.ring();
    }

    /// Whether it has requests on their way, and whether it has ended.
    pub fn condition(&self) -> (bool, bool) {
        let state = self.state.lock();
        (!state.posted.is_empty(), state.ended)
    }

    pub fn take_caller(&self) -> Option<Caller> {
        self.state.lock().caller.take()
    }
}

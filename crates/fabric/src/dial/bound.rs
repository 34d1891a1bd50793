//! A bound queue pair: one set of receives and one queue of events for all of a port's callers.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_transport::frame::{Flags, Header, offer_key};
use cordage_transport::{
    Capacity, Completion, CompletionFlags, Config, Lock, Opcode, Operation, Receive, Remote,
    SendRequest, Service, Sge, Status,
};
use smallvec::SmallVec;

use super::caller::{Caller, Large};
use super::listing::Listed;
use crate::api::{
    CompletionChannel, CompletionQueue, CompletionQueueOptions, ProtectionDomain, QueuePairOptions,
    SharedReceiveQueue, handle,
};
use crate::engine::dial::{CLOSED, OFFERED};
use crate::error::{Error, Result};
use crate::limits::{MAX_COMPLETIONS, MAX_MESSAGE};

/// Below this, a SEND always travels whole.
const MIN_RECEIVE: u32 = 256;

/// What a port is bound with.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BindOptions {
    /// The size of the port's receive queue, and of each caller's send queue.
    pub capacity: Capacity,
    /// The least that a receive holds, from 256 bytes. A longer message is announced by a descriptor,
    /// and READ from its sender's memory.
    pub receive_size: u32,
}

impl Default for BindOptions {
    /// Up to 1,024 receives of 4 KiB or more, and 128 sends for each caller, of 4 pieces or 64 inline
    /// bytes.
    fn default() -> Self {
        let capacity =
            Capacity { sends: 128, receives: 1024, send_pieces: 4, receive_pieces: 4, inline: 64 };
        Self { capacity, receive_size: 4096 }
    }
}

/// What happens at a port. Each caller's events are in order.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A message, or a WRITE's immediate value, is in the receive that the completion names. A receive
    /// that a caller's mistake has spoilt is posted again, so the status is always a success.
    Message(Caller, Completion),
    /// A message is longer than the next receive, or is long and there is none.
    Large(Caller, Large),
    /// A request that was posted on the caller's queue pair has finished, or a fetch has failed.
    Completed(Caller, Completion),
    /// The connection has ended. It is the last event of a caller that has had any.
    Closed(Caller),
}

/// Memory for a message.
struct Buffer {
    id: u64,
    list: SmallVec<[Sge; 1]>,
}

impl Buffer {
    fn room(&self) -> u64 {
        self.list.iter().map(|piece| u64::from(piece.len)).sum()
    }
}

/// The READ of an offer.
struct Pull {
    offer: Header,
    into: Buffer,
    /// Whether the buffer is one of the port's receives.
    is_receive: bool,
    /// Whether the caller's send queue has had room for it.
    posted: bool,
}

struct Known {
    caller: Caller,
    pull: Option<Box<Pull>>,
}

#[derive(Default)]
struct Books {
    /// The receives that are posted or in use, by the id that they have in the queue.
    buffers: Vec<Option<Buffer>>,
    vacant: Vec<usize>,
    /// By queue pair number.
    callers: HashMap<u32, Known>,
}

/// A queue pair that is bound to a port. Dropping it hangs up on every caller.
///
/// Its descriptor becomes readable when there is an event after [`Bound::arm`].
pub struct Bound {
    /// Taken only when it is dropped.
    listed: Option<Listed>,
    port: u16,
    options: BindOptions,
    /// The id of its own READs, which is random so that it is not one of the application's.
    pull_id: u64,
    books: Lock<Books>,
    receives: SharedReceiveQueue,
    completions: CompletionQueue,
    channel: CompletionChannel,
    domain: ProtectionDomain,
}

handle!(Bound);

impl ProtectionDomain {
    /// Binds a port of this host, or for zero any that is free. Its callers' one-sided requests reach
    /// this domain's regions, whether or not the application ever pops.
    ///
    /// It fails with `EADDRINUSE` if a live process has the port.
    pub fn bind(&self, port: u16, options: &BindOptions) -> Result<Bound> {
        let (device, capacity) = (self.device(), options.capacity);
        if !(MIN_RECEIVE..=MAX_MESSAGE).contains(&options.receive_size) {
            return Err(Error::invalid("a bound queue pair's receives hold from 256 B to 2 GiB"));
        }
        let channel = device.completion_channel()?;
        // It takes memory only for what is in it, and no caller can make it overrun.
        let mut queue = CompletionQueueOptions::new(MAX_COMPLETIONS);
        queue.channel = Some(&channel);
        let completions = device.completion_queue(&queue)?;
        let receives =
            self.shared_receive_queue(capacity.receives, capacity.receive_pieces, 0, None)?;
        let mut each = QueuePairOptions::new(Service::Rc, &completions);
        // A large message's READ is one of the caller's send requests.
        let send_pieces = capacity.send_pieces.max(capacity.receive_pieces);
        each.capacity = Capacity { sends: capacity.sends.max(1), send_pieces, ..capacity };
        each.shared = Some(&receives);
        let config: Config = self.recipe(&each)?.config();
        let queues = (receives.0.receives.clone(), completions.0.completions.clone());
        let mut listed = Listed::open(device, config, Some(queues))?;
        Ok(Bound {
            port: listed.list_port(port, options.receive_size)?,
            pull_id: listed.listener().stamp.0.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            listed: Some(listed),
            options: *options,
            books: Lock::default(),
            receives,
            completions,
            channel,
            domain: ProtectionDomain(self.0.clone()),
        })
    }
}

impl Bound {
    /// Its port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Queues a receive of at least [`BindOptions::receive_size`] bytes, for any caller.
    pub fn post_receive(&self, id: u64, list: &[Sge]) -> Result<()> {
        self.domain.device().endpoint.check()?;
        let buffer = Buffer { id, list: list.into() };
        if buffer.room() < self.options.receive_size.into() {
            return Err(Error::invalid("the receive is smaller than the port was bound for"));
        }
        self.post(&mut self.books.lock(), buffer)
    }

    fn post(&self, books: &mut Books, buffer: Buffer) -> Result<()> {
        let place = books.vacant.last().copied().unwrap_or(books.buffers.len());
        self.receives.post(place as u64, &buffer.list)?;
        match books.vacant.pop() {
            Some(place) => books.buffers[place] = Some(buffer),
            None => books.buffers.push(Some(buffer)),
        }
        Ok(())
    }

    /// Posts a receive again that has come to nothing. If it is at fault itself, or there is no room,
    /// the application gets it back.
    fn recycle(
        &self,
        books: &mut Books,
        (caller, buffer): (Caller, Buffer),
        mut failure: Completion,
    ) -> Option<Event> {
        (failure.id, failure.opcode) = (buffer.id, Opcode::Receive);
        let posted = failure.status != Status::LocalProtection && self.post(books, buffer).is_ok();
        (!posted).then_some(Event::Completed(caller, failure))
    }

    /// Makes progress, and takes the next event if there is one.
    pub fn pop(&self) -> Result<Option<Event>> {
        self.domain.device().endpoint.check()?;
        // Polling may yield the core, so the books are locked only to take what it has found.
        while self.completions.0.completions.len() > 0 || self.poll()? {
            let (mut books, mut next) = (self.books.lock(), None);
            self.completions.0.completions.pop(1, |completion| next = Some(*completion));
            if let Some(event) = next.and_then(|completion| self.interpret(&mut books, completion))
            {
                drop(books);
                self.domain.device().endpoint.settle_mail();
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn poll(&self) -> Result<bool> {
        let endpoint = &self.domain.device().endpoint;
        endpoint.check_usable()?;
        let has_any = || self.completions.0.completions.len() > 0;
        if endpoint.poll() || has_any() {
            endpoint.note_busy();
        } else if endpoint.note_idle() {
            endpoint.poll();
        }
        Ok(has_any())
    }

    /// The same as [`Bound::pop`], but waits: for ever if `timeout` is `None`.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        self.completions.wait_for(timeout, || self.pop())
    }

    /// Waits until [`Bound::pop`] may have something, and takes nothing. False if the time ran out.
    pub fn await_event(&self, timeout: Option<Duration>) -> Result<bool> {
        Ok(self.completions.wait_for(timeout, || Ok(self.poll()?.then_some(())))?.is_some())
    }

    /// Clears the descriptor, and has the next event make it readable. Events that are waiting already
    /// do not, so pop after arming.
    pub fn arm(&self) -> Result<()> {
        self.domain.device().endpoint.check_usable()?;
        self.channel.events().remove(|_| true);
        self.completions.arm(false)
    }

    /// READs a large message into `list`, which must hold it. It is then popped as an
    /// [`Event::Message`] with this id, or if that fails as an [`Event::Completed`].
    pub fn fetch(&self, mut large: Large, id: u64, list: &[Sge]) -> Result<()> {
        self.domain.device().endpoint.check()?;
        let into = Buffer { id, list: list.into() };
        let pieces = large.caller.as_ref().map_or(0, |caller| caller.capacity().send_pieces);
        if into.room() < large.len.into() || list.len() > pieces as usize {
            return Err(Error::invalid(
                "the list is too short for the message, or has too many pieces",
            ));
        }
        let mut books = self.books.lock();
        let known = large.caller.as_ref().and_then(|caller| {
            let known = books.callers.get_mut(&caller.number())?;
            Arc::ptr_eq(&known.caller.0, &caller.0).then_some(known)
        });
        let closed = || Error::Address(libc::ECONNRESET, "the caller has hung up".into());
        let known = known.filter(|known| known.caller.is_connected()).ok_or_else(closed)?;
        let offer = known.caller.0.pair.answering().and_then(|it| it.offer()).ok_or_else(closed)?;
        known.pull = Some(Box::new(Pull { offer, into, is_receive: false, posted: false }));
        self.start_pull(known);
        large.caller = None;
        Ok(())
    }

    /// Posts the READ that is due. If the send queue is full, one of its completions leads here again.
    fn start_pull(&self, known: &mut Known) {
        let Some(pull) = known.pull.as_mut().filter(|pull| !pull.posted) else { return };
        let (mut list, mut left) = (pull.into.list.clone(), pull.offer.total);
        for piece in &mut list {
            piece.len = piece.len.min(left);
            left -= piece.len;
        }
        let read = Operation::Read(Remote { addr: 0, key: offer_key(pull.offer.psn) });
        pull.posted = known.caller.post_send(&SendRequest::new(self.pull_id, read, &list)).is_ok();
    }

    fn known<'a>(&self, books: &'a mut Books, number: u32) -> Option<&'a mut Known> {
        use std::collections::hash_map::Entry;
        Some(match books.callers.entry(number) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let pair = self.domain.device().endpoint.pair(number)?;
                // One that the application has kept after its end can still be posted to.
                let identity = pair.answering().filter(|it| !it.is_retired())?.identity.clone()?;
                let caller = Caller::new(&self.domain, pair, identity);
                place.insert(Known { caller, pull: None })
            }
        })
    }

    fn interpret(&self, books: &mut Books, mut completion: Completion) -> Option<Event> {
        let known = self.known(books, completion.qp)?;
        let caller = known.caller.clone();
        if completion.status != Status::Success {
            caller.hang_up();
        }
        if !completion.is_receive() {
            let is_pull = |pull: &mut Box<Pull>| pull.posted && completion.id == self.pull_id;
            if let Some(pull) = known.pull.take_if(is_pull) {
                return self.finish_pull(books, caller, *pull, completion);
            }
            self.start_pull(known);
            return Some(Event::Completed(caller, completion));
        }
        match completion.id {
            OFFERED => self.take_offer(books, caller),
            CLOSED => self.close(books, caller),
            place => {
                caller.0.pair.answering()?.holding.fetch_sub(1, Ordering::Relaxed);
                let buffer = books.take(place)?;
                if completion.status != Status::Success {
                    return self.recycle(books, (caller, buffer), completion);
                }
                completion.id = buffer.id;
                Some(Event::Message(caller, completion))
            }
        }
    }

    fn take_offer(&self, books: &mut Books, caller: Caller) -> Option<Event> {
        let offer = caller.0.pair.answering()?.offer()?;
        if offer.total > MAX_MESSAGE || !caller.is_connected() {
            caller.hang_up();
            return None;
        }
        let mut receive = Receive::default();
        let taken = self.receives.0.receives.posted.lock().queue.take_if(offer.total, &mut receive);
        let Some(into) = taken.then(|| books.take(receive.id())).flatten() else {
            let large = Large { caller: Some(caller.clone()), len: offer.total };
            return Some(Event::Large(caller, large));
        };
        let known = books.callers.get_mut(&caller.number())?;
        known.pull = Some(Box::new(Pull { offer, into, is_receive: true, posted: false }));
        self.start_pull(known);
        None
    }

    fn finish_pull(
        &self,
        books: &mut Books,
        caller: Caller,
        Pull { offer, into, is_receive, .. }: Pull,
        mut completion: Completion,
    ) -> Option<Event> {
        (completion.id, completion.opcode) = (into.id, Opcode::Receive);
        if completion.status != Status::Success {
            return match is_receive {
                true => self.recycle(books, (caller, into), completion),
                false => Some(Event::Completed(caller, completion)),
            };
        }
        caller.0.pair.accept_offer(&self.domain.device().endpoint);
        (completion.source_lid, completion.source_qp) = (offer.source_lid, offer.source_qp);
        completion.immediate = offer.immediate;
        completion.flags.set(CompletionFlags::IMMEDIATE, offer.flags.contains(Flags::IMMEDIATE));
        Some(Event::Message(caller, completion))
    }

    fn close(&self, books: &mut Books, caller: Caller) -> Option<Event> {
        if let Some(pull) = books.callers.get_mut(&caller.number())?.pull.take() {
            // Its buffer is given back first, and the end is reported again behind that.
            let mut flushed = Completion::default();
            (flushed.qp, flushed.status) = (caller.number(), Status::Flushed);
            caller.0.pair.report_closed();
            return self.finish_pull(books, caller, *pull, flushed);
        }
        books.callers.remove(&caller.number());
        caller.0.pair.retire(&self.domain.device().endpoint);
        Some(Event::Closed(caller))
    }
}

impl Books {
    fn take(&mut self, place: u64) -> Option<Buffer> {
        let buffer = self.buffers.get_mut(place as usize)?.take()?;
        self.vacant.push(place as usize);
        Some(buffer)
    }
}

impl AsFd for Bound {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.events().as_fd()
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        self.listed = None;
        let endpoint = &self.domain.device().endpoint;
        if endpoint.check().is_ok() {
            let mut closed = Vec::new();
            self.completions.0.completions.pop(usize::MAX, |completion| {
                let is_end = completion.is_receive() && completion.id == CLOSED;
                closed.extend(is_end.then_some(completion.qp));
            });
            let pairs = closed.into_iter().filter_map(|number| endpoint.pair(number));
            pairs.for_each(|pair| pair.retire(endpoint));
        }
    }
}

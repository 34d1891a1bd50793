//! Connections that need no handshake: the caller's end, and the ends that a port makes for callers.
//!
//! A caller sends its first frames to the port's number. The first of them makes a queue pair at the
//! port, and the first frame back tells the caller that one's number. From then on they are an ordinary
//! connected pair. Every frame carries the connection's token, and a connection starts at a sequence
//! number that the port chose. Between them they hold the port's random stamp, so a frame that was meant
//! for an earlier holder of a number reaches nothing.
//!
//! Locks are taken after an inbound link and before a queue pair's: a port's calls, then an offer.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use cordage_link::EndpointId;
use cordage_transport::frame::{self, Flags, HANG_UP, Header, MASK_24, Op, TOKEN};
use cordage_transport::{
    Access, Address, Attributes, Completion, Config, Lock, MAX_READS, Mask, Mtu, Opcode, Receive,
    Service, State, Terms,
};

use super::completions::{Completions, NO_RECEIPT};
use super::shared_receives::SharedReceives;
use super::{AsyncEvent, Pair, Queues, Reporter, Turn};
use crate::dial::Identity;
use crate::endpoint::Endpoint;
use crate::error::Result;

/// The ids of the receive completions that stand for the end of a call, and for an offer.
pub(crate) const CLOSED: u64 = u64::MAX;
pub(crate) const OFFERED: u64 = u64::MAX - 1;
/// A token's low bits tell a queue pair from earlier ones that had its number.
const SERIAL_BITS: u32 = 15;
/// The code for a wait of 0.64 ms when there is no receive.
const RNR_TIMER: u8 = 12;
/// A caller's messages may wait in this many receives for each one that is still free.
const SHARE: u32 = 8;

/// Forty random bits that tell a port from every other that has had its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(pub(crate) u64);

impl Stamp {
    fn psn(self) -> u32 {
        self.0 as u32 & MASK_24
    }

    fn token(self, serial: u32) -> u32 {
        TOKEN | u32::from((self.0 >> 24) as u16) << SERIAL_BITS | serial & ((1 << SERIAL_BITS) - 1)
    }
}

/// A port, as a caller knows it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Callee {
    pub(crate) lid: u16,
    pub(crate) qp: u32,
    pub(crate) stamp: Stamp,
    /// Longer SENDs are offered. `None` if it takes no SEND at all.
    pub(crate) largest_send: Option<u32>,
}

/// What a queue pair has for being one end of such a connection.
pub(crate) enum Dial {
    Calling { answered: AtomicBool },
    Answering(Answering),
}

pub(crate) struct Answering {
    listener: Arc<Listener>,
    /// The caller's LID and number.
    caller: (u16, u32),
    pub(crate) identity: Option<Arc<Identity>>,
    /// The application has been, or will be, told of this caller.
    spoke: AtomicBool,
    /// The receives that hold its messages.
    pub(crate) holding: AtomicU32,
    /// The offer that is next in sequence, until it has been read.
    offer: Lock<Option<Header>>,
    offering: AtomicBool,
    /// The application has been told of its end.
    retired: AtomicBool,
}

struct Call {
    token: u32,
    from: EndpointId,
    /// `None` once this side has hung up, so that a repeated first frame starts nothing.
    pair: Option<Arc<Pair>>,
}

/// A port.
pub(crate) struct Listener {
    pub(crate) number: u32,
    pub(crate) stamp: Stamp,
    /// What its queue pairs are made with.
    config: Config,
    /// Where its messages go. A published region has neither.
    queues: Option<(Arc<SharedReceives>, Arc<Completions>)>,
    /// By the caller's LID and number. `None` once it is closed.
    calls: Lock<Option<HashMap<(u16, u32), Call>>>,
}

/// An endpoint's ports, by number.
#[derive(Default)]
pub(crate) struct Dials {
    listeners: Lock<HashMap<u32, Arc<Listener>>>,
    serial: AtomicU32,
}

impl Dials {
    pub(crate) fn next_serial(&self) -> u32 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }
}

impl Answering {
    /// Takes one of the port's receives. The last few are kept for callers that hold few.
    pub(super) fn take(&self, into: &mut Receive) -> bool {
        let queues = self.listener.queues.as_ref();
        let Some((receives, _)) = queues.filter(|_| !self.offering.load(Ordering::Relaxed)) else {
            return false;
        };
        let queue = &mut receives.posted.lock().queue;
        let taken =
            self.holding.load(Ordering::Relaxed) < SHARE * queue.waiting() && queue.take(into);
        if taken {
            self.holding.fetch_add(1, Ordering::Relaxed);
            self.spoke.store(true, Ordering::Relaxed);
        }
        taken
    }

    /// The offer that is waiting to be read.
    pub(crate) fn offer(&self) -> Option<Header> {
        *self.offer.lock()
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Relaxed)
    }

    fn report(&self, pair: &Pair, id: u64) {
        if let Some((_, completions)) = &self.listener.queues {
            let mut mark = Completion::default();
            (mark.id, mark.qp, mark.opcode) = (id, pair.number(), Opcode::Receive);
            completions.push(mark, NO_RECEIPT, true);
        }
    }
}

/// An empty message in an offer's place.
fn in_place_of(offer: &Header, op: Op) -> Header {
    let (kind, detail) = ((Service::Rc as u8) << 4 | op as u8, Mtu::B4096 as u8);
    let flags = Flags::FIRST | Flags::LAST | Flags::ACK_REQUEST;
    Header { kind, detail, flags, total: 0, ..*offer }
}

impl Pair {
    pub(crate) fn answering(&self) -> Option<&Answering> {
        match self.dial.as_deref()? {
            Dial::Answering(answering) => Some(answering),
            Dial::Calling { .. } => None,
        }
    }

    /// Makes a caller's queue pair under a number that it has been given, and connects it. If the
    /// port's process has ended, it is left in the error state.
    pub(crate) fn call(
        endpoint: &Endpoint,
        (config, index): (Config, usize),
        queues: Queues,
        events: Reporter<AsyncEvent>,
        to: &Callee,
    ) -> Result<Arc<Self>> {
        endpoint.prepare_record(index)?;
        let terms = Terms {
            token: to.stamp.token(endpoint.dials.next_serial()),
            largest_send: to.largest_send.unwrap_or(u32::MAX),
        };
        let dial = Dial::Calling { answered: false.into() };
        let pair = Self::new(config, queues, events, (endpoint.inbox.clone(), index));
        let pair = pair.dialled(terms, dial).install(endpoint);
        pair.start(endpoint, (to.lid, to.qp), to.stamp, to.largest_send.is_some());
        // From here on, the peer's death finds this queue pair.
        let peer = pair.peer_id().and_then(|id| endpoint.write_to(id).ok()?);
        if peer.is_none_or(|peer| peer.has_stopped()) {
            pair.force(endpoint, State::Error);
        }
        Ok(pair)
    }

    fn dialled(mut self, terms: Terms, dial: Dial) -> Self {
        self.machine.set_terms(terms);
        self.dial = Some(Box::new(dial));
        self
    }

    fn start(&self, endpoint: &Endpoint, (lid, qp): (u16, u32), stamp: Stamp, patient: bool) {
        let mut to = Attributes::default();
        (to.port, to.access, to.address, to.peer_qp) = (1, Access::REMOTE, Address::to(lid), qp);
        (to.max_reads, to.max_peer_reads) = (MAX_READS, MAX_READS);
        (to.send_psn, to.receive_psn) = (stamp.psn(), stamp.psn());
        (to.timeout, to.retries, to.rnr_timer) = (14, 7, RNR_TIMER);
        to.rnr_retries = if patient { 7 } else { 0 };
        let path = Mask::ADDRESS | Mask::MTU | Mask::PEER_QP | Mask::RECEIVE_PSN;
        let retries = Mask::TIMEOUT | Mask::RETRIES | Mask::RNR_RETRIES | Mask::MAX_READS;
        let steps = [
            (State::Init, Mask::ACCESS | Mask::PKEY_INDEX | Mask::PORT),
            (State::Rtr, path | Mask::MAX_PEER_READS | Mask::RNR_TIMER),
            (State::Rts, retries | Mask::SEND_PSN),
        ];
        let turn = Turn::new(endpoint, self);
        for (state, mask) in steps {
            to.state = state;
            // A step fails only if the peer's death has got in between.
            let _ = self.machine.modify(&turn, &to, mask | Mask::STATE);
        }
    }

    fn peer_id(&self) -> Option<EndpointId> {
        EndpointId::new(self.pinned.load(Ordering::Relaxed))
    }

    /// Gives up one of its handles.
    pub(crate) fn release(&self, endpoint: &Endpoint) {
        if self.handles.fetch_sub(1, Ordering::AcqRel) == 1 {
            if let Some(Dial::Calling { .. }) = self.dial.as_deref() {
                self.say_goodbye(endpoint);
            }
            self.destroy(endpoint);
        }
    }

    /// Fails it, and then tells the peer, behind the last acknowledgement.
    fn say_goodbye(&self, endpoint: &Endpoint) {
        let Attributes { address, peer_qp, .. } = self.machine.query();
        self.force(endpoint, State::Error);
        if let Some(peer) = self.peer_id() {
            let token = self.machine.terms().token;
            endpoint.send_hang_up(peer, self.number(), (address.lid, peer_qp), token);
        }
    }

    /// Ends a call from the port's side.
    pub(crate) fn hang_up(&self, endpoint: &Endpoint) {
        let Some(Answering { listener, caller, .. }) = self.answering() else { return };
        let mut calls = listener.calls.lock();
        let call = calls.as_mut().and_then(|calls| calls.get_mut(caller));
        let pair = call.and_then(|call| call.pair.take_if(|pair| std::ptr::eq(&**pair, self)));
        drop(calls);
        if let Some(pair) = pair {
            pair.say_goodbye(endpoint);
            pair.close(endpoint);
        }
    }

    /// Follows its removal from the port's calls, whose handle goes to whoever pops the news.
    fn close(&self, endpoint: &Endpoint) {
        self.force(endpoint, State::Error);
        match self.answering().is_some_and(|it| it.spoke.load(Ordering::Relaxed)) {
            true => self.report_closed(),
            false => self.release(endpoint),
        }
    }

    pub(crate) fn report_closed(&self) {
        self.answering().into_iter().for_each(|answering| answering.report(self, CLOSED));
    }

    /// Gives up the port's handle, now that the news of its end has been taken.
    pub(crate) fn retire(&self, endpoint: &Endpoint) {
        self.answering().into_iter().for_each(|it| it.retired.store(true, Ordering::Relaxed));
        self.release(endpoint);
    }

    fn take_offer(&self, endpoint: &Endpoint, header: &Header) {
        let Some(answering) = self.answering() else { return };
        let mut offer = answering.offer.lock();
        let now = self.machine.query();
        let is_next = now.state == State::Rts && now.receive_psn == header.psn;
        if offer.is_none() && is_next && answering.listener.queues.is_some() {
            *offer = Some(*header);
            answering.offering.store(true, Ordering::Relaxed);
            answering.spoke.store(true, Ordering::Relaxed);
            answering.report(self, OFFERED);
        }
        // It finds no receive, or else is out of sequence. Either way the transport knows the answer.
        let stand_in = in_place_of(header, Op::Send);
        self.machine.receive(&Turn::new(endpoint, self), &stand_in, (&[][..]).into());
    }

    /// Acknowledges the offer, which has been read.
    pub(crate) fn accept_offer(&self, endpoint: &Endpoint) {
        let Some(answering) = self.answering() else { return };
        let (mut offer, turn) = (answering.offer.lock(), Turn::new(endpoint, self));
        if let Some(header) = offer.take() {
            answering.offering.store(false, Ordering::Relaxed);
            // An empty WRITE takes its sequence number, and no receive.
            self.machine.receive(&turn, &in_place_of(&header, Op::Write), (&[][..]).into());
            self.machine.acknowledge(&turn);
        }
        drop(offer);
        endpoint.send_backlog();
    }
}

impl Listener {
    /// Opens a port under a new number, and returns it with the index that stands for that.
    pub(crate) fn open(
        endpoint: &Endpoint,
        config: Config,
        queues: Option<(Arc<SharedReceives>, Arc<Completions>)>,
    ) -> Result<(Arc<Self>, usize)> {
        let stamp = Stamp(cordage_ring::process::random_word()? >> 24);
        // With its record come those of the first callers.
        let (number, index) = endpoint.new_number()?;
        endpoint.expect_callers(index);
        let calls = Lock::new(Some(HashMap::new()));
        let listener = Arc::new(Self { number, stamp, config, queues, calls });
        endpoint.dials.listeners.lock().insert(number, listener.clone());
        Ok((listener, index))
    }

    /// Hangs up on everybody, and takes no more calls.
    pub(crate) fn close(&self, endpoint: &Endpoint, index: usize) {
        endpoint.dials.listeners.lock().remove(&self.number);
        let calls = self.calls.lock().take().unwrap_or_default();
        for pair in calls.into_values().filter_map(|call| call.pair) {
            pair.say_goodbye(endpoint);
            pair.close(endpoint);
        }
        endpoint.send_backlog();
        endpoint.release_number(index);
    }

    /// The queue pair for a frame to the port's number, which is made if the frame is a call's first.
    fn answer(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        from: EndpointId,
        header: &Header,
    ) -> Option<Arc<Pair>> {
        let (caller, token) = ((header.source_lid, header.source_qp), header.srq);
        let mut calls = self.calls.lock();
        let calls = calls.as_mut()?;
        if let Some(call) = calls.get(&caller).filter(|it| (it.token, it.from) == (token, from)) {
            return call.pair.clone();
        }
        if header.psn != self.stamp.psn() || !header.op().is_some_and(Op::is_request) {
            return None;
        }
        let queues = Queues {
            sends: self.queues.as_ref().map(|(_, completions)| completions.clone()),
            receives: self.queues.as_ref().map(|(_, completions)| completions.clone()),
            ..Queues::default()
        };
        let dial = Dial::Answering(Answering {
            listener: self.clone(),
            caller,
            identity: self.queues.as_ref().map(|_| endpoint.identify(from, caller.0)),
            spoke: false.into(),
            holding: 0.into(),
            offer: Lock::default(),
            offering: false.into(),
            retired: false.into(),
        });
        let (number, index) = endpoint.new_number().ok()?;
        let events = Reporter { queue: Default::default(), tag: 0 };
        let place = (endpoint.inbox.clone(), index);
        let pair = Pair::new(Config { number, ..self.config }, queues, events, place);
        let pair = pair.dialled(Terms { token, ..Terms::default() }, dial).install(endpoint);
        // A caller that has sent its last and ended is still heard out.
        pair.pinned.store(from.get(), Ordering::Relaxed);
        pair.start(endpoint, caller, self.stamp, true);
        let replaced = calls.insert(caller, Call { token, from, pair: Some(pair.clone()) });
        if let Some(earlier) = replaced.and_then(|call| call.pair) {
            earlier.close(endpoint);
        }
        Some(pair)
    }

    /// Forgets the call that a hang-up from `from` is about.
    fn forget(&self, endpoint: &Endpoint, from: EndpointId, header: &Header) {
        let caller = (header.source_lid, header.source_qp);
        let mut calls = self.calls.lock();
        let is_it = |call: &Call| (call.token, call.from) == (header.srq, from);
        let open = calls.as_mut().filter(|calls| calls.get(&caller).is_some_and(is_it));
        if let Some(pair) = open.and_then(|calls| calls.remove(&caller)?.pair) {
            pair.close(endpoint);
        }
    }

    /// Whether a frame that [`Listener::answer`] had nothing for will never be taken.
    fn refuses(&self, header: &Header) -> bool {
        let (calls, caller) = (self.calls.lock(), (header.source_lid, header.source_qp));
        let call = calls.as_ref().and_then(|calls| calls.get(&caller));
        header.psn == self.stamp.psn() || call.is_some_and(|call| call.token == header.srq)
    }
}

impl Endpoint {
    /// The queue pair that is to be given a frame with a token, if any is. Offers and hang-ups are
    /// dealt with here.
    #[inline(never)]
    pub(crate) fn dialled(&self, from: EndpointId, header: &Header) -> Option<Arc<Pair>> {
        if header.lid != self.port.lid || header.service() != Service::Rc as u8 {
            return None;
        }
        let own = |pair: &Arc<Pair>| {
            pair.machine.terms().token == header.srq && pair.peer_id() == Some(from)
        };
        let pair = self.pair(header.qp).filter(own);
        let listener = match &pair {
            Some(pair) => pair.answering().map(|answering| answering.listener.clone()),
            None => self.dials.listeners.lock().get(&header.qp).cloned(),
        };
        let listener = listener.filter(|it| it.stamp.token(header.srq) == header.srq);
        if header.detail == HANG_UP {
            match (listener, pair) {
                (Some(listener), _) => listener.forget(self, from, header),
                (None, Some(pair)) => self.take_hang_up(&pair),
                (None, None) => {}
            }
            return None;
        }
        let Some(pair) = pair.or_else(|| listener.as_ref()?.answer(self, from, header)) else {
            // What follows a lost first frame will come again behind it.
            if header.op().is_some_and(Op::is_request)
                && header.flags.contains(Flags::FIRST)
                && listener.is_none_or(|listener| listener.refuses(header))
            {
                let caller = (header.source_lid, header.source_qp);
                self.send_hang_up(from, header.qp, caller, header.srq);
            }
            return None;
        };
        if let Some(Dial::Calling { answered }) = pair.dial.as_deref()
            && !answered.swap(true, Ordering::Relaxed)
        {
            pair.machine.redirect(&Turn::new(self, &pair), header.source_qp);
        }
        if header.detail == frame::OFFER {
            pair.take_offer(self, header);
            return None;
        }
        Some(pair)
    }

    fn take_hang_up(&self, pair: &Pair) {
        if let Some(Dial::Calling { .. }) = pair.dial.as_deref() {
            pair.force(self, State::Error);
        }
    }

    fn send_hang_up(&self, to: EndpointId, source_qp: u32, (lid, qp): (u16, u32), token: u32) {
        let header = Header {
            version: frame::VERSION,
            kind: (Service::Rc as u8) << 4 | Op::Nak as u8,
            detail: HANG_UP,
            source_lid: self.port.lid,
            lid,
            source_qp,
            qp,
            srq: token,
            ..Header::default()
        };
        if let Ok(Some(peer)) = self.write_to(to) {
            self.send_last_word(&peer, &header);
        }
    }

    /// Ends the calls to and from endpoints that have ended, and whose frames have all been read.
    pub(crate) fn end_calls_with(&self, ended: &[EndpointId]) {
        if ended.is_empty() {
            return;
        }
        let listeners: Vec<_> = self.dials.listeners.lock().values().cloned().collect();
        for listener in listeners {
            let mut calls = listener.calls.lock();
            let over = calls
                .iter_mut()
                .flat_map(|calls| calls.extract_if(|_, call| ended.contains(&call.from)));
            over.filter_map(|(_, call)| call.pair).for_each(|pair| pair.close(self));
        }
        if self.dials.serial.load(Ordering::Relaxed) != 0 {
            let is_calling = |pair: &Arc<Pair>| {
                matches!(pair.dial.as_deref(), Some(Dial::Calling { .. }))
                    && pair.peer_id().is_some_and(|id| ended.contains(&id))
            };
            self.numbers.all().filter(is_calling).for_each(|pair| pair.force(self, State::Error));
        }
    }
}

//! The transport's host: one queue pair's use of its endpoint, for the length of one call.

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_ring::{Bytes, Space};
use cordage_transport::frame::{BASE_PAYLOAD, Header, MULTICAST_QP, is_offer_key};
use cordage_transport::{
    Access, Atomic, Attributes, Bind, Completion, Counter, Delivery, Denied, Destination, Event,
    Gid, Host, Memory, Mishap, Receive, Remote, SendRequest, Sent, Service, State, Status,
    Transfer,
};

use super::completions::NO_RECEIPT;
use super::route::Route;
use super::{AsyncEvent, Pair, shortcut};
use crate::endpoint::Peer;
use crate::endpoint::{Endpoint, FIRST_TICK, Task};
use crate::explain::Scene;
use crate::memory::guarded;
use cordage_link::clock;
use cordage_link::outbound::Pushed;

/// The bytes that a queue pair may send before it goes to the back of the line.
const QUANTUM: usize = 128 << 10;

pub(crate) struct Turn<'a> {
    pub(super) endpoint: &'a Endpoint,
    pub(super) pair: &'a Pair,
    /// It has waited in line, so it need not make way for those that are waiting.
    in_line: bool,
    /// The caller has more to send, and flushes afterwards.
    more: bool,
    /// What it sends by mailbox can wait until the peer next looks.
    quiet: bool,
    spent: Cell<usize>,
    full: Cell<bool>,
}

impl<'a> Turn<'a> {
    #[inline(always)]
    pub(crate) fn new(endpoint: &'a Endpoint, pair: &'a Pair) -> Self {
        Self {
            endpoint,
            pair,
            in_line: false,
            more: false,
            quiet: false,
            spent: Cell::new(0),
            full: Cell::new(false),
        }
    }

    pub(crate) fn in_line(endpoint: &'a Endpoint, pair: &'a Pair) -> Self {
        Self { in_line: true, more: true, ..Self::new(endpoint, pair) }
    }

    /// For a caller that ends with [`Endpoint::send_all`].
    pub(crate) fn batched(endpoint: &'a Endpoint, pair: &'a Pair) -> Self {
        Self { more: true, ..Self::new(endpoint, pair) }
    }

    pub(crate) fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// Whether it sent anything, and whether it ran out of room.
    pub(crate) fn outcome(&self) -> (bool, bool) {
        (self.spent.get() > 0, self.full.get())
    }

    #[inline(always)]
    fn scope(&self, domain: u32) -> (u32, u32) {
        (domain, self.pair.number())
    }

    /// Checks an access, and runs `touch` on its address while the key stands.
    #[inline(always)]
    fn with_memory<R>(
        &self,
        domain: u32,
        at: Remote,
        len: usize,
        need: Access,
        touch: impl FnOnce(*mut u8) -> Result<R, Denied>,
    ) -> Result<R, Denied> {
        // An XRC target may be a stand-in, which revocation does not pass through.
        match self
            .endpoint
            .keys
            .region(at.key)
            .filter(|_| self.pair.service() != Service::XrcReceive)
        {
            Some(grant) => touch(grant.locate(domain, at.addr, len as u64, need)? as *mut u8),
            None => self.endpoint.keys.with(self.scope(domain), at, len, need, touch),
        }
    }

    /// [`Host::send`], past the fault rules.
    #[inline(always)]
    pub(super) fn send_plainly(
        &self,
        route: &mut Route,
        header: &Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Sent {
        match route.resolve(self.endpoint, self.pair, header.into()) {
            Some(peer) => self.send_to(peer, header, len, fill),
            None if header.qp == MULTICAST_QP => self.send_to_group(route, header, len, fill),
            None => self.lose(len, fill),
        }
    }

    /// Sends a frame on a peer's link, or puts the queue pair in line for it.
    #[inline(always)]
    pub(super) fn send_to(
        &self,
        peer: &Peer,
        header: &Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Sent {
        let speaks = len > 0 || header.op().is_some_and(|op| op.is_request());
        if speaks {
            self.endpoint.note_spoken();
        }
        let mut sending = peer.sending.lock();
        // An acknowledgement is too small to be unfair.
        let makes_way =
            || self.spent.get() >= QUANTUM || !self.in_line && !sending.waiting.is_empty();
        if sending.closing || speaks && makes_way() {
            self.endpoint.enqueue(peer, &mut sending, self.pair, false);
            return Sent::Later;
        }
        let sent = match sending.link.push_frame(header, len, fill) {
            Pushed::Done | Pushed::Lost => {
                self.spent.set(self.spent.get() + size_of::<Header>() + len);
                Sent::Done
            }
            Pushed::Denied => Sent::Denied,
            Pushed::Full if sending.deaf && self.pair.service() == Service::Ud => {
                self.count(Counter::Drops, 1);
                Sent::Done
            }
            Pushed::Full => {
                self.full.set(true);
                self.endpoint.enqueue(
                    peer,
                    &mut sending,
                    self.pair,
                    self.in_line && self.spent.get() == 0,
                );
                self.endpoint.watch_backlog();
                Sent::Later
            }
        };
        if self.quiet {
            sending.link.mail().into_iter().for_each(|mail| mail.keep_quiet());
        }
        // One that did not fit is followed by a look at the backlog.
        let more = self.more || sent == Sent::Later;
        self.endpoint.dispatch(peer, &mut sending, len, more);
        sent
    }

    /// Loses a frame that has nowhere to go. A bad local key is still the request's own error.
    #[cold]
    pub(super) fn lose(
        &self,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Sent {
        self.count(Counter::Drops, 1);
        match fill(Space::from(&mut [0; BASE_PAYLOAD][..]).split(len).0) {
            Ok(()) => Sent::Done,
            Err(Denied) => Sent::Denied,
        }
    }
}

impl Memory for Turn<'_> {
    #[inline(always)]
    fn check(&self, domain: u32, at: Remote, len: u32, need: Access) -> Result<(), Denied> {
        if need == Access::REMOTE_READ && is_offer_key(at.key) {
            return self.pair.machine.check_offered((at, len as usize));
        }
        self.with_memory(domain, at, len as usize, need, |_| Ok(()))
    }

    #[inline(always)]
    fn read(&self, domain: u32, at: Remote, need: Access, into: Space<'_>) -> Result<(), Denied> {
        let (to, len, streaming) = (into.as_ptr(), into.len(), into.is_streaming());
        self.with_memory(
            domain,
            at,
            len,
            need,
            #[inline(always)]
            // SAFETY: a standing key grants the source, and the space is ours to write.
            move |from| unsafe { guarded::copy_or_stream(to, from, len, streaming) },
        )
    }

    #[inline(always)]
    fn write(&self, domain: u32, at: Remote, need: Access, from: Bytes<'_>) -> Result<(), Denied> {
        if from.is_empty() {
            return Ok(());
        }
        self.with_memory(
            domain,
            at,
            from.len(),
            need,
            #[inline(always)]
            // SAFETY: a standing key grants the destination, and the bytes are readable.
            move |to| unsafe { guarded::copy_in_order(to, from.as_ptr(), from.len()) },
        )
    }

    fn atomic(&self, domain: u32, at: Remote, need: Access, atomic: Atomic) -> Result<u64, Denied> {
        // SAFETY: a standing key grants the word.
        let change = |word: *mut u8| unsafe { guarded::atomic(word.cast(), atomic) };
        self.with_memory(domain, at, 8, need, change)
    }

    fn bind(&self, domain: u32, bind: &Bind) -> Result<(), Denied> {
        self.endpoint.keys.bind(self.scope(domain), bind)
    }

    fn invalidate(&self, domain: u32, key: u32) -> Result<(), Denied> {
        self.endpoint.keys.invalidate(domain, key)
    }
}

impl Host for Turn<'_> {
    type Route = Route;

    fn frame_size(&self, route: &mut Route, to: Destination) -> u32 {
        let peer = route.resolve(self.endpoint, self.pair, to);
        // What a rule picks must not depend on which ring the link happens to have.
        let peer = peer.filter(|_| !self.endpoint.faults.is_on());
        peer.map_or(BASE_PAYLOAD as u32, |peer| peer.sending.lock().link.frame_size() as u32)
    }

    fn wire_window(&self) -> Option<u32> {
        self.endpoint.wire.as_ref().map(|wire| wire.interface.window)
    }

    #[inline(always)]
    fn send(
        &self,
        route: &mut Route,
        header: &Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Sent {
        match self.endpoint.faults.is_on() {
            false => self.send_plainly(route, header, len, fill),
            true => self.send_under_rules(route, header, len, fill),
        }
    }

    #[inline(always)]
    fn send_at_once(
        &self,
        route: &mut Route,
        header: Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> bool {
        // An RC queue pair's route has one destination, unless a port has redirected it.
        let peer = route.to.as_ref().filter(|(to, peer)| to.qp == header.qp && !peer.is_gone());
        let Some((_, peer)) = peer else { return false };
        let mut sending = peer.sending.lock();
        if sending.closing || !sending.waiting.is_empty() {
            return false;
        }
        let Some(next_line) = sending.link.push_at_once(header, len, fill) else { return false };
        self.pair.next_line.store(next_line, Ordering::Relaxed);
        self.endpoint.note_spoken();
        self.endpoint.dispatch(peer, &mut sending, len, false);
        true
    }

    fn send_offered(&self, route: &mut Route, header: &Header, range: (Remote, usize)) -> Sent {
        self.pair.machine.send_offered(self, route, header, range)
    }

    fn send_eventually(&self, route: &mut Route, header: &Header) {
        if let Some(peer) = route.resolve(self.endpoint, self.pair, header.into()) {
            self.endpoint.send_last_word(peer, header);
        }
    }

    fn keeps_order(&self, route: &Route, to: Destination) -> bool {
        route.leads_to(self.endpoint, self.pair, to)
    }

    #[inline(always)]
    fn shortcut(&self, route: &mut Route, transfer: &Transfer<'_>) -> bool {
        self.endpoint.cookie.is_some()
            && self.endpoint.is_direct()
            && !self.endpoint.faults.is_on()
            && self.take_shortcut(route, transfer)
    }

    fn mark(&self, route: &mut Route) {
        route.mark();
    }

    fn delivery(&self, route: &Route) -> Delivery {
        route.delivery(self.endpoint)
    }

    fn is_held(&self, route: &mut Route, awaited: u64) -> bool {
        route.is_held(self.endpoint, awaited)
    }

    #[inline(always)]
    fn publish_ack(&self, psn: u32) {
        self.pair.record().ack.store(psn, Ordering::Release);
    }

    fn published_ack(&self, route: &Route, to: Destination) -> Option<u32> {
        let peer = route.peer()?;
        let inbox = &peer.neighbour.get()?.inbox;
        // It would get round a rule. But a peer that has ended may never have got to send it.
        let watched = self.endpoint.inbox.head.faults.is_lossy() || inbox.head.faults.is_lossy();
        let record = inbox.connected(to.qp, self.pair.number())?.0;
        record.standing_ack().filter(|_| !watched || peer.has_stopped())
    }

    #[inline(always)]
    fn doom_request(&self, request: &SendRequest<'_>) -> Option<Status> {
        let status = self
            .endpoint
            .faults
            .is_on()
            .then(|| self.endpoint.doom_request(self.pair, request))??;
        self.pair.note_doom(Some(request.id));
        Some(status)
    }

    #[inline(always)]
    fn withhold_receive(&self, header: &Header) -> bool {
        self.endpoint.faults.is_on() && self.endpoint.withhold_receive(self.pair, header)
    }

    #[inline(always)]
    fn doom_receive(&self, header: &Header) -> Option<Status> {
        let status = self
            .endpoint
            .faults
            .is_on()
            .then(|| self.endpoint.doom_receive(self.pair, header))??;
        self.pair.note_doom(None);
        Some(status)
    }

    fn tick_within(&self, delay: Duration) {
        self.endpoint.tick_by(Task::Pair(self.pair), clock::now() + delay);
    }

    fn start_ticks(&self, period: Duration) {
        // Waking for each of a burst of new connections would cost more than they do.
        let is_new =
            self.pair.dial.is_some() && self.pair.record().count_of(Counter::Requests) == 0;
        let lossless = !self.endpoint.fabric.is_managed() && !self.endpoint.faults.is_on();
        self.tick_within(if is_new && lossless { FIRST_TICK } else { period });
    }

    fn now(&self) -> Duration {
        clock::now()
    }

    fn xrc_domain(&self, srq: u32) -> Option<u32> {
        Some(self.endpoint.xrc.queue(srq, self.pair.queues.xrc_domain)?.domain)
    }

    #[inline(always)]
    fn take_shared(&self, srq: u32, into: &mut Receive) -> bool {
        match &self.pair.queues.shared {
            Some(shared) => shared.take(into),
            None if self.pair.dial.is_some() => {
                self.pair.answering().is_some_and(|answering| answering.take(into))
            }
            None => self
                .endpoint
                .xrc
                .queue(srq, self.pair.queues.xrc_domain)
                .is_some_and(|shared| shared.take(into)),
        }
    }

    #[inline(always)]
    fn complete_send(&self, completion: Completion, finished: u32) -> bool {
        let sends = self.pair.queues.sends.as_ref();
        sends.is_some_and(|sends| sends.push(completion, (self.pair.sender, finished), false))
    }

    #[inline(always)]
    fn reaped(&self) -> u32 {
        self.pair.reaped.load(Ordering::Relaxed)
    }

    #[inline(always)]
    fn complete_receive(&self, completion: Completion, srq: u32, solicited: bool) -> bool {
        match &self.pair.queues.receives {
            Some(receives) => receives.push(completion, NO_RECEIPT, solicited),
            None => {
                self.endpoint.xrc.complete(srq, self.pair.queues.xrc_domain, completion, solicited)
            }
        }
    }

    #[inline(always)]
    fn complete_receives(&self, completions: impl Iterator<Item = Completion>) -> usize {
        let Some(queue) = &self.pair.queues.receives else { return 0 };
        queue.push_receives(completions)
    }

    fn event(&self, event: Event) {
        self.pair.events.report(|tag| AsyncEvent::QueuePair(tag, event));
    }

    fn mishap(&self, route: &Route, mishap: Mishap<'_>) {
        Scene { endpoint: self.endpoint, pair: self.pair, peer: route.peer() }.report(mishap);
    }

    fn changed(&self, attributes: &Attributes) {
        let pair = self.pair;
        // A stand-in copies its attributes from the record. Only its failure is news.
        if !pair.is_stand_in(self.endpoint) || attributes.state == State::Error {
            pair.record().show(pair.service(), attributes);
        }
        shortcut::await_copies(self.endpoint, |qp, _| qp == pair.number());
        match attributes.state {
            State::Reset => {
                let queues = [&pair.queues.sends, &pair.queues.receives];
                queues.into_iter().flatten().for_each(|queue| queue.purge(pair.number()));
                pair.reaped.store(0, Ordering::Relaxed);
                pair.pinned.store(0, Ordering::Relaxed);
                if self.endpoint.faults.is_on() {
                    self.endpoint.forget_flows(pair.number());
                }
            }
            State::Rtr => {
                let owner = pair.pin(self.endpoint, attributes.peer_qp);
                Scene::note_connection(self.endpoint, pair, owner, attributes);
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn count(&self, counter: Counter, amount: u64) {
        let record = self.pair.record();
        match counter {
            Counter::Drops => {
                _ = record.counts.0[counter as usize].fetch_add(amount, Ordering::Relaxed)
            }
            _ => record.count(counter as usize, amount),
        }
    }

    fn note_latency(&self, time: Duration, requests: u32) {
        self.pair.record().latency.add(clock::nanos(time), requests);
        self.endpoint.inbox.head.latency.add(clock::nanos(time), requests);
    }

    fn gid(&self) -> Gid {
        self.endpoint.port.gid
    }
}

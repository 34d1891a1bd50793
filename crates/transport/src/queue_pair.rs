//! A queue pair: a requester, a responder, and the little that they share.
//!
//! Locks are taken in the order attributes, responder, requester. The data path takes one of the
//! last two at a time.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use cordage_ring::{BiasedLock, Bytes, Lock};

use crate::attributes::{Attributes, Capacity, Mask, Refusal, Service, State};
use crate::completion::Event;
use crate::frame::{self, Flags, Frames, Header, Op};
use crate::host::{Counter, Denied, Host, Sent};
use crate::request::{Operation, Remote, SendRequest, Sge};
use crate::requester::Requester;
use crate::responder::Responder;
use crate::transition;

/// What is fixed when a queue pair is made.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Its type.
    pub service: Service,
    /// Its number.
    pub number: u32,
    /// Its port's local identifier.
    pub lid: u16,
    /// Its protection domain.
    pub domain: u32,
    /// The sizes of its queues.
    pub capacity: Capacity,
    /// Whether every send request is signalled.
    pub signal_all: bool,
    /// Whether its receives come from [`Host::take_shared`].
    pub shared_receives: bool,
}

/// What the two ends of a connection that was made without a handshake go by.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// What every frame carries in [`Header::srq`]: zero, or a number with [`frame::TOKEN`] set.
    pub token: u32,
    /// A longer SEND is only [offered](frame::OFFER). It is at least 256.
    pub largest_send: u32,
}

impl Default for Terms {
    fn default() -> Self {
        Self { token: 0, largest_send: u32::MAX }
    }
}

/// Whether [`QueuePair::acknowledge`] has something to send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owed {
    /// No.
    #[default]
    Nothing,
    /// Yes, before the peer's timer runs out.
    Eventually,
    /// Yes, and the peer is waiting for it.
    Soon,
}

/// No sequence number, which all have 24 bits.
const NO_PSN: u32 = u32::MAX;

/// What both machines use without a lock.
#[derive(Debug)]
pub(crate) struct Common {
    pub(crate) config: Config,
    pub(crate) terms: Terms,
    /// The acknowledgement that may be sent. The responder's release puts it behind its responses.
    pub(crate) ack_due: AtomicU32,
    /// The last one that either machine sent. A stale value only causes a needless frame.
    pub(crate) ack_sent: AtomicU32,
    /// The last one that arrived on a request, so that a repeat need not take the requester's lock.
    pub(crate) ack_seen: AtomicU32,
}

/// A machine's idea of the connection.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Peer {
    pub(crate) lid: u16,
    pub(crate) qp: u32,
}

impl Peer {
    pub(crate) fn of(attributes: &Attributes) -> Self {
        Self { lid: attributes.address.lid, qp: attributes.peer_qp }
    }

    #[inline]
    pub(crate) fn sent(self, header: &Header) -> bool {
        header.source_qp == self.qp && header.source_lid == self.lid
    }
}

impl Common {
    #[inline]
    pub(crate) fn header(&self, op: Op, to: Peer) -> Header {
        Header {
            version: frame::VERSION,
            kind: (self.config.service as u8) << 4 | op as u8,
            source_lid: self.config.lid,
            lid: to.lid,
            source_qp: self.config.number,
            qp: to.qp,
            srq: self.terms.token,
            ..Header::default()
        }
    }

    #[inline]
    pub(crate) fn owes_ack(&self) -> bool {
        self.ack_due.load(Ordering::Relaxed) != self.ack_sent.load(Ordering::Relaxed)
    }
}

/// A queue pair whose host keeps an `R` for each of its two machines.
#[derive(Debug)]
pub struct QueuePair<R> {
    common: Common,
    attributes: Lock<Attributes>,
    responder: BiasedLock<Responder<R>>,
    requester: BiasedLock<Requester<R>>,
}

impl<R: Default> QueuePair<R> {
    /// A queue pair in the reset state.
    pub fn new(config: Config) -> Self {
        let common = Common {
            config,
            terms: Terms::default(),
            ack_due: 0.into(),
            ack_sent: 0.into(),
            ack_seen: NO_PSN.into(),
        };
        let (responder, requester) =
            (BiasedLock::new(Responder::new(&config)), BiasedLock::default());
        Self { common, attributes: Lock::default(), responder, requester }
    }

    /// What it was made with.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.common.config
    }

    /// Its terms.
    #[inline]
    pub fn terms(&self) -> &Terms {
        &self.common.terms
    }

    /// Gives a new queue pair its terms.
    pub fn set_terms(&mut self, terms: Terms) {
        self.common.terms = terms;
    }

    /// Carries on with another queue pair behind the same port, which has taken over the connection.
    pub fn redirect(&self, host: &impl Host<Route = R>, peer_qp: u32) {
        let running = |old: &Attributes, actual| {
            let to = Attributes { peer_qp: peer_qp & frame::MASK_24, ..*old };
            Ok((actual == State::Rts).then_some(to))
        };
        // `running` refuses nothing.
        let _ = self.change(host, running);
    }

    /// Checks a READ of part of a message that is on [offer](frame::OFFER). Unlike the rest, the host
    /// calls this and the next from within the responder.
    #[cold]
    pub fn check_offered(&self, range: (Remote, usize)) -> Result<(), Denied> {
        self.requester.lock().check_offered(&self.common, range)
    }

    /// Sends that part as a response. The requester is locked before the link is, as everywhere else.
    #[cold]
    pub fn send_offered(
        &self,
        host: &impl Host<Route = R>,
        route: &mut R,
        header: &Header,
        range: (Remote, usize),
    ) -> Sent {
        self.requester.lock().send_offered(&self.common, host, route, header, range)
    }

    /// Its attributes now.
    pub fn query(&self) -> Attributes {
        let mut attributes = *self.attributes.lock();
        self.responder.lock().describe(&mut attributes);
        self.requester.lock().describe(&mut attributes);
        attributes
    }

    /// Sets the attributes that `mask` selects, all or none.
    pub fn modify(
        &self,
        host: &impl Host<Route = R>,
        new: &Attributes,
        mask: Mask,
    ) -> Result<(), Refusal> {
        // A port on a wire has a table of GIDs, which only the host knows.
        if mask.contains(Mask::ADDRESS) && host.wire_window().is_none() {
            new.address.check()?;
        }
        self.follow_failure(host);
        self.change(host, |old, _| {
            transition::apply(self.config().service, old, new, mask).map(Some)
        })?;
        self.transmit(host);
        Ok(())
    }

    /// Moves to the attributes that `decide` returns. It is given the present ones, and the state to
    /// which a machine has gone by itself.
    fn change(
        &self,
        host: &impl Host<Route = R>,
        decide: impl FnOnce(&Attributes, State) -> Result<Option<Attributes>, Refusal>,
    ) -> Result<(), Refusal> {
        let mut attributes = self.attributes.lock();
        let (mut responder, mut requester) = (self.responder.lock(), self.requester.lock());
        let actual =
            if responder.state() == State::Error { State::Error } else { requester.state() };
        let Some(new) = decide(&attributes, actual)? else { return Ok(()) };
        if new.state != State::Reset {
            // Peers' shortcuts end before the flush tells the application that its buffers are free.
            host.changed(&new);
        }
        responder.configure(&self.common, host, &attributes, &new);
        requester.configure(&self.common, host, &attributes, &new);
        self.common.ack_seen.store(NO_PSN, Ordering::Relaxed);
        if new.state == State::Reset {
            host.changed(&new);
        }
        let failed = new.state == State::Error && attributes.state != State::Error;
        if failed && self.config().shared_receives && self.config().service != Service::XrcReceive {
            host.event(Event::LastReceive);
        }
        *attributes = new;
        Ok(())
    }

    /// Takes the whole queue pair to the state that one machine has failed into.
    #[cold]
    fn follow_failure(&self, host: &impl Host<Route = R>) {
        let follow = |old: &Attributes, state| {
            let failed = matches!(state, State::Error | State::Sqe) && state != old.state;
            Ok(failed.then_some(Attributes { state, current_state: state, ..*old }))
        };
        // `follow` refuses nothing.
        let _ = self.change(host, follow);
    }

    /// Runs the requester, and then deals with its failure, if that is what happened.
    #[inline(always)]
    fn request<H: Host<Route = R>, T>(
        &self,
        host: &H,
        run: impl FnOnce(&mut Requester<R>) -> T,
    ) -> T {
        let mut requester = self.requester.lock();
        let result = run(&mut requester);
        let failed = requester.take_failure();
        drop(requester);
        if failed {
            self.follow_failure(host);
        }
        result
    }

    /// The same for the responder.
    #[inline(always)]
    fn respond<H: Host<Route = R>, T>(
        &self,
        host: &H,
        run: impl FnOnce(&mut Responder<R>) -> T,
    ) -> T {
        let mut responder = self.responder.lock();
        let result = run(&mut responder);
        let failed = responder.take_failure();
        drop(responder);
        if failed {
            self.follow_failure(host);
        }
        result
    }

    /// Queues a send request, and sends what can be sent.
    #[inline(always)]
    pub fn post_send(
        &self,
        host: &impl Host<Route = R>,
        request: &SendRequest<'_>,
    ) -> Result<(), Refusal> {
        self.request(
            host,
            #[inline(always)]
            |requester| match requester.post_plain::<false>(&self.common, host, request) {
                true => Ok(()),
                false => requester.post_and_transmit(&self.common, host, request),
            },
        )
    }

    /// The same, if that is only a copy into a link or into the peer's memory. False has done nothing.
    #[inline(always)]
    pub fn try_post_send(&self, host: &impl Host<Route = R>, request: &SendRequest<'_>) -> bool {
        let common = &self.common;
        if matches!(request.operation, Operation::Send) {
            return self.requester.lock().post_plain::<true>(common, host, request);
        }
        self.request(
            host,
            #[inline(always)]
            |requester| requester.post_direct(common, host, request),
        )
    }

    /// Queues all of the send requests or none, with no other thread's in between.
    pub fn post_batch<'a>(
        &self,
        host: &impl Host<Route = R>,
        requests: impl Iterator<Item = SendRequest<'a>> + Clone,
    ) -> Result<(), Refusal> {
        self.request(host, |requester| {
            for (before, request) in requests.clone().enumerate() {
                requester.admit(&self.common, host, &request, before as u32)?;
            }
            for request in requests {
                requester.post(&self.common, host, &request)?;
            }
            requester.transmit(&self.common, host);
            Ok(())
        })
    }

    /// Queues a receive.
    #[inline(always)]
    pub fn post_receive(
        &self,
        host: &impl Host<Route = R>,
        id: u64,
        list: &[Sge],
    ) -> Result<(), Refusal> {
        self.responder.lock().post(&self.common, host, id, list)
    }

    /// The same for one piece, unless there is more to do, or to say. False has done nothing.
    #[inline(always)]
    pub fn try_post_receive(&self, id: u64, piece: Sge) -> bool {
        let config = self.config();
        !config.shared_receives
            && config.service != Service::XrcSend
            && self.responder.lock().try_post(id, piece)
    }

    /// Handles a frame. An acknowledgement is left for the caller to time, since the next request in
    /// the other direction would carry it for nothing.
    #[inline(never)]
    pub fn receive(
        &self,
        host: &impl Host<Route = R>,
        header: &Header,
        payload: Bytes<'_>,
    ) -> Owed {
        match self.receive_run::<1>(host, &mut Some((header, payload))) {
            (0, _) => self.receive_other(host, header, payload),
            (_, owed) => owed,
        }
    }

    /// Handles up to `MOST` frames, for as long as they are small SENDs about which nothing is unusual.
    /// Returns how many, and what is owed for them.
    #[inline(always)]
    pub fn receive_run<const MOST: usize>(
        &self,
        host: &impl Host<Route = R>,
        frames: &mut impl Frames,
    ) -> (usize, Owed) {
        let common = &self.common;
        match frames.first() {
            Some((header, payload))
                if common.config.service == Service::Rc && common.is_plain(&header, payload) =>
            {
                self.take_carried_ack(host, &header);
            }
            _ => return (0, Owed::Nothing),
        }
        self.respond(
            host,
            #[inline(always)]
            |responder| responder.receive_plain::<MOST>(common, host, frames),
        )
    }

    /// [`QueuePair::receive`], without its straight path.
    #[inline(never)]
    pub fn receive_other(
        &self,
        host: &impl Host<Route = R>,
        header: &Header,
        payload: Bytes<'_>,
    ) -> Owed {
        let common = &self.common;
        match header.op().filter(|_| header.service() == common.config.service.counterpart() as u8)
        {
            Some(op) if op.is_request() => {
                self.take_carried_ack(host, header);
                return self.respond(host, |responder| {
                    responder.receive(common, host, op, header, payload)
                });
            }
            Some(op) => {
                self.request(host, |requester| requester.receive(common, host, op, header, payload))
            }
            None => host.count(Counter::Drops, 1),
        }
        Owed::Nothing
    }

    /// Passes on the acknowledgement that a request carries, unless it is the same as the last.
    #[inline(always)]
    fn take_carried_ack(&self, host: &impl Host<Route = R>, header: &Header) {
        let common = &self.common;
        if header.flags.contains(Flags::ACK)
            && common.ack_seen.load(Ordering::Relaxed) != header.ack
        {
            self.request(
                host,
                #[inline(always)]
                |requester| {
                    if requester.is_from_peer(header) {
                        common.ack_seen.store(header.ack, Ordering::Relaxed);
                        requester.receive(common, host, Op::Ack, header, (&[][..]).into());
                    }
                },
            );
        }
    }

    /// Waits for whatever either machine is doing. What they do next sees what the caller did before.
    pub fn synchronise(&self) {
        drop(self.responder.lock());
        drop(self.requester.lock());
    }

    /// Sends the acknowledgement that is owed, if one still is.
    #[inline]
    pub fn acknowledge(&self, host: &impl Host<Route = R>) {
        if self.common.owes_ack() {
            self.respond(host, |responder| responder.transmit(&self.common, host));
        }
    }

    /// Sends what was put off by [`Sent::Later`](crate::Sent::Later). The caller alternates
    /// `requests_first`, so that neither machine starves the other.
    pub fn resume(&self, host: &impl Host<Route = R>, requests_first: bool) {
        if requests_first {
            self.request(host, |requester| requester.transmit(&self.common, host));
        }
        self.transmit(host);
    }

    /// Sends what can be sent.
    pub fn transmit(&self, host: &impl Host<Route = R>) {
        self.respond(host, |responder| responder.transmit(&self.common, host));
        self.request(host, |requester| requester.transmit(&self.common, host));
    }

    /// Runs the timers, and returns when to do so again. Calling it early does no harm.
    pub fn tick(&self, host: &impl Host<Route = R>, now: Duration) -> Option<Duration> {
        self.request(host, |requester| requester.tick(&self.common, host, now))
    }

    /// Looks whether the peer has published an acknowledgement that it has not sent. If it has not,
    /// and requests are unacknowledged, shows `stalled` the route that they took.
    pub fn chase(&self, host: &impl Host<Route = R>, stalled: impl FnOnce(&R)) {
        self.request(host, |requester| requester.chase(&self.common, host, stalled));
    }

    /// Takes over the responder of an XRC connection from another process, which has acknowledged
    /// everything before `psn`.
    pub fn take_over(&self, psn: u32) {
        self.responder.lock().take_over(&self.common, psn);
    }
}

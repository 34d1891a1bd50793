//! The responder: which of the peer's frames are carried out, and what a bad one leads to.

mod diagnose;
mod execute;
mod plain;
mod reply;

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use cordage_ring::Bytes;

use self::execute::Message;
use self::reply::Response;
use crate::attributes::{Attributes, Mtu, Refusal, Service, State};
use crate::completion::{Completion, Event, Opcode, Status};
use crate::frame::{self, Flags, Header, MASK_24, Op, Syndrome};
use crate::host::{Counter, Host};
use crate::queue_pair::{Common, Config, Owed, Peer};
use crate::receive_queue::{Receive, ReceiveQueue};
use crate::request::{Access, Sge};

/// Why a request was not carried out (clause 9.9.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    /// There is no receive.
    NotReady,
    /// The operation, its length, its alignment or its place in a message is wrong.
    Invalid,
    /// Its key, range or right is wrong.
    Access,
    /// The receive in use ends with this error.
    Receive(Status),
    /// It was carried out, but its completion queue has overrun.
    Overrun,
}

#[derive(Debug, Default)]
pub(crate) struct Responder<R> {
    route: R,
    state: State,
    /// It has gone to the error state by itself, and the queue pair has yet to follow.
    failed: bool,
    peer: Peer,
    mtu: Mtu,
    access: Access,
    qkey: u32,
    rnr_timer: u8,
    max_reads: u8,
    /// A request has arrived since the last reset.
    established: bool,
    /// It has carried out the last frame, is between messages and owes no response, as after a plain SEND.
    settled: bool,

    receives: ReceiveQueue,
    /// The receive in use, if `holding`; for XRC, from the shared receive queue `held_from`.
    current: Receive,
    holding: bool,
    held_from: u32,
    /// The SEND or WRITE of which some frames have arrived.
    message: Option<Message>,

    /// The next sequence number expected.
    expected: u32,
    /// How many messages it has carried out, with wrap-around.
    messages: u32,
    /// A NAK has been queued for `expected`, so later frames are dropped in silence.
    refusing: bool,
    /// The NAK of `expected`, to send after the responses.
    nak: Option<Syndrome>,
    /// A duplicate arrived, so the last acknowledgement may have been lost.
    repeat_ack: bool,
    responses: VecDeque<Response>,
    /// The sequence numbers and results of the latest atomics, which are never carried out twice.
    atomics: VecDeque<(u32, u64)>,
}

impl<R: Default> Responder<R> {
    pub(crate) fn new(config: &Config) -> Self {
        let (capacity, domain) = (&config.capacity, config.domain);
        let receives = ReceiveQueue::new(capacity.receives, capacity.receive_pieces, domain);
        Self { receives, ..Self::default() }
    }

    pub(crate) fn state(&self) -> State {
        self.state
    }

    #[inline]
    pub(crate) fn take_failure(&mut self) -> bool {
        self.failed && std::mem::take(&mut self.failed)
    }

    pub(crate) fn describe(&self, attributes: &mut Attributes) {
        attributes.receive_psn = self.expected;
        if self.state == State::Error {
            (attributes.state, attributes.current_state) = (self.state, self.state);
        }
    }

    pub(crate) fn configure(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        old: &Attributes,
        new: &Attributes,
    ) {
        self.settled = false;
        // One that failed by itself still owes the responses that come before its NAK.
        if new.state == State::Reset || new.state == State::Error && self.state != State::Error {
            self.say_last_word(qp, host);
        }
        if new.state == State::Reset {
            *self = Self::new(&qp.config);
            return;
        }
        if old.address != new.address {
            self.route = R::default();
        }
        if (old.state, new.state) == (State::Init, State::Rtr) {
            self.restart_at(qp, new.receive_psn);
            host.publish_ack(new.receive_psn);
        }
        (self.peer, self.mtu, self.access, self.qkey) =
            (Peer::of(new), new.mtu, new.access, new.qkey);
        (self.rnr_timer, self.max_reads) = (new.rnr_timer, new.max_peer_reads);
        if self.state != State::Error {
            self.state = new.state;
        }
        if self.state == State::Error {
            self.flush(qp, host);
        }
    }

    #[inline(always)]
    fn note_served(&mut self, host: &impl Host<Route = R>) {
        self.messages = self.messages.wrapping_add(1);
        host.count(Counter::Served, 1);
    }

    fn restart_at(&mut self, qp: &Common, psn: u32) {
        self.expected = psn;
        qp.ack_due.store(psn, Ordering::Relaxed);
        qp.ack_sent.store(psn, Ordering::Relaxed);
    }

    pub(crate) fn take_over(&mut self, qp: &Common, psn: u32) {
        if psn != qp.ack_due.load(Ordering::Relaxed) {
            self.restart_at(qp, psn);
            self.refusing = false;
        }
    }

    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        id: u64,
        list: &[Sge],
    ) -> Result<(), Refusal> {
        if qp.config.shared_receives || qp.config.service == Service::XrcSend {
            return Err(Refusal::Invalid("the queue pair has no receive queue of its own"));
        }
        if self.state == State::Reset {
            return Err(Refusal::State(self.state));
        }
        self.receives.post(id, list)?;
        if self.state == State::Error {
            self.flush(qp, host);
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn try_post(&mut self, id: u64, piece: Sge) -> bool {
        !matches!(self.state, State::Reset | State::Error)
            && self.receives.post(id, &[piece]).is_ok()
    }

    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        op: Op,
        header: &Header,
        mut payload: Bytes<'_>,
    ) -> Owed {
        self.settled = false;
        let service = qp.config.service;
        let admitted = match service {
            Service::Ud => header.key == self.qkey,
            _ => service != Service::XrcSend && self.peer.sent(header),
        };
        if !(admitted && self.state.receives()) {
            self.report_stray(qp, host, header);
            host.count(Counter::Drops, 1);
            return Owed::Nothing;
        }
        let mut first = header.flags.contains(Flags::FIRST);
        if service != Service::Ud && header.psn != self.expected {
            let Some(fresh) = self.sort_out(qp, host, op, header, payload) else {
                self.transmit(qp, host);
                return Owed::Nothing;
            };
            first &= fresh.len() == payload.len();
            payload = fresh;
        }
        if !self.established {
            self.established = true;
            if self.state == State::Rtr && service != Service::Ud {
                host.event(Event::Established);
            }
        }
        (self.refusing, self.nak) = (false, None);
        let result = match service {
            Service::Ud => self.take_datagram(qp, host, op, header, payload),
            _ => self.execute(qp, host, op, header, first, payload),
        };
        if let Err(fault) = result {
            self.report(qp, host, header, fault);
            self.refuse(qp, host, fault);
        }
        if !service.is_reliable() {
            return Owed::Nothing;
        }
        self.update_ack(qp, host);
        if self.nak.is_some() || !self.responses.is_empty() {
            self.transmit(qp, host);
            return Owed::Nothing;
        }
        self.settled = result.is_ok() && self.message.is_none();
        if header.flags.contains(Flags::ACK_REQUEST) { Owed::Soon } else { Owed::Eventually }
    }

    /// Deals with a frame that does not start at the expected sequence number (clause 9.7.4.1), and
    /// returns the part of its payload that is to be carried out all the same.
    #[cold]
    fn sort_out<'a>(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        op: Op,
        header: &Header,
        payload: Bytes<'a>,
    ) -> Option<Bytes<'a>> {
        if qp.config.service == Service::Uc {
            // The rest of a message that lost a frame is dropped, and the next one starts afresh.
            self.message = None;
            self.expected = header.psn & MASK_24;
            return Some(payload);
        }
        let distance = frame::distance(header.psn, self.expected);
        if distance >= 0 {
            host.count(Counter::Drops, 1);
            if !std::mem::replace(&mut self.refusing, true) {
                self.nak = Some(Syndrome::Sequence);
            }
            return None;
        }
        let old = distance.unsigned_abs() as usize * self.mtu.bytes() as usize;
        match op {
            // A retransmission may be cut elsewhere than the original, so its end may be new.
            Op::Send | Op::Write if old < payload.len() => return Some(payload.split(old).1),
            Op::Send | Op::Write | Op::AtomicWrite => self.repeat_ack = true,
            _ => self.replay(qp, host, op, header),
        }
        None
    }

    #[cold]
    fn refuse(&mut self, qp: &Common, host: &impl Host<Route = R>, fault: Fault) {
        self.settled = false;
        let reliable = qp.config.service.is_reliable();
        let (syndrome, event) = match fault {
            Fault::NotReady if reliable => {
                self.refusing = true;
                self.nak = Some(Syndrome::NotReady(self.rnr_timer));
                return;
            }
            Fault::NotReady | Fault::Invalid | Fault::Access if !reliable => {
                self.message = None;
                return host.count(Counter::Drops, 1);
            }
            Fault::NotReady | Fault::Invalid => {
                (Syndrome::InvalidRequest, Some(Event::RequestError))
            }
            Fault::Access => (Syndrome::Access, Some(Event::AccessError)),
            Fault::Overrun => (Syndrome::Operation, Some(Event::Fatal)),
            Fault::Receive(Status::LocalLength) => (Syndrome::InvalidRequest, None),
            Fault::Receive(Status::LocalAccess) => (Syndrome::Access, None),
            Fault::Receive(_) => (Syndrome::Operation, None),
        };
        (self.state, self.failed) = (State::Error, true);
        self.nak = reliable.then_some(syndrome);
        if let Fault::Receive(status) = fault {
            self.abort_receive(qp, host, status);
        }
        if let Some(event) = event {
            host.event(event);
        }
    }

    fn abort_receive(&mut self, qp: &Common, host: &impl Host<Route = R>, status: Status) {
        self.holding = false;
        let (id, qp, opcode) = (self.current.id, qp.config.number, Opcode::Receive);
        let completion = Completion { id, qp, status, opcode, ..Completion::default() };
        host.complete_receive(completion, self.held_from, true);
    }

    #[cold]
    fn flush(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        self.message = None;
        while self.holding || self.receives.take(&mut self.current) {
            self.abort_receive(qp, host, Status::Flushed);
        }
    }
}

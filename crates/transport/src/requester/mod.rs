//! The requester: the send queue, and what becomes of its requests.
//!
//! Sequence numbers are counted in 64 bits here and cut to 24 on the wire. They always satisfy
//! `acked <= next <= sent <= assigned`.

mod acknowledge;
mod diagnose;
mod direct;
mod offer;
mod plain;
mod post;
mod stopwatch;
mod timer;
mod transmit;
mod window;

use self::stopwatch::Stopwatch;
use self::timer::Timer;
use self::window::Window;
use crate::attributes::{Attributes, Mtu, State};
use crate::completion::{Completion, Event, Opcode, Status};
use crate::frame::MASK_24;
use crate::host::{Counter, Destination, Host};
use crate::queue_pair::{Common, Peer};
use crate::request::{Operation, SendFlags, Target};
use crate::scatter::List;
use crate::slots::Slots;

/// A send request from its post to its completion.
#[derive(Debug, Default)]
struct Work {
    id: u64,
    operation: Operation,
    opcode: Opcode,
    flags: SendFlags,
    /// A local error, which is reported when all earlier requests have completed.
    status: Status,
    target: Target,
    len: u32,
    list: List,
    /// The payload if it is inline, and otherwise empty.
    inline: Vec<u8>,
    /// Its sequence numbers, once it has started. What needs no link has none.
    first: u64,
    end: u64,
}

impl Work {
    /// Whether a response completes it, and an acknowledgement does not.
    #[inline]
    fn needs_response(&self) -> bool {
        matches!(self.opcode, Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd)
            && self.first != self.end
    }

    fn destination(&self, peer: Peer) -> Destination {
        match self.target {
            Target::Connected => Destination { lid: peer.lid, qp: peer.qp, srq: 0 },
            Target::Xrc(srq) => Destination { lid: peer.lid, qp: peer.qp, srq },
            Target::Datagram { address, qp, .. } => {
                Destination { lid: address.lid, qp: qp & MASK_24, srq: 0 }
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Requester<R> {
    route: R,
    state: State,
    /// It has left the running states by itself, and the queue pair has yet to follow.
    failed: bool,
    peer: Peer,
    mtu: Mtu,
    qkey: u32,
    max_reads: u8,
    /// The drained event is wanted and has not been raised.
    notify_drained: bool,

    queue: Slots<Work>,
    /// How many requests at the front of the queue have started.
    started: usize,
    /// The index of the request to transmit from.
    cursor: usize,
    /// How many of the started requests await a response.
    reads: u32,
    /// How many requests have left the queue, with wrap-around.
    finished: u32,

    /// The first sequence number that is not acknowledged.
    acked: u64,
    /// The next to transmit. A loss takes it back to `acked`.
    next: u64,
    /// The first that has never been transmitted.
    sent: u64,
    /// The first that no request has.
    assigned: u64,
    /// The end of the last frame that asked for an acknowledgement.
    asked: u64,
    /// What `sent` was when the requester last went back.
    resent: u64,
    timer: Timer,
    stopwatch: Stopwatch,
    /// Only on a wire.
    window: Option<Box<Window>>,
}

impl<R: Default> Requester<R> {
    pub(crate) fn state(&self) -> State {
        self.state
    }

    #[inline]
    pub(crate) fn take_failure(&mut self) -> bool {
        self.failed && std::mem::take(&mut self.failed)
    }

    #[inline]
    fn is_running(&self) -> bool {
        matches!(self.state, State::Rts | State::Sqd)
    }

    pub(crate) fn describe(&self, attributes: &mut Attributes) {
        attributes.send_psn = self.assigned as u32 & MASK_24;
        attributes.draining = self.state == State::Sqd && self.started > 0;
        // Whoever has seen the error's completion must see its state.
        if matches!(self.state, State::Error | State::Sqe) && attributes.state != State::Error {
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
        if new.state == State::Reset {
            *self = Self::default();
            return;
        }
        if old.address != new.address {
            self.route = R::default();
        }
        if (old.state, new.state) == (State::Rtr, State::Rts) {
            self.restart_at(new.send_psn.into());
            let window = |bytes| Box::new(Window::new(bytes, new.mtu, self.acked));
            self.window =
                host.wire_window().filter(|_| qp.config.service.is_reliable()).map(window);
        }
        if old.state != State::Sqd {
            self.notify_drained = new.state == State::Sqd && new.notify_drained;
        }
        (self.peer, self.mtu, self.qkey) = (Peer::of(new), new.mtu, new.qkey);
        // Hardware stores the logarithm, so that none means one.
        self.max_reads = new.max_reads.max(1);
        self.timer.configure(new);
        let unfollowed = matches!(self.state, State::Error | State::Sqe) && self.state != old.state;
        if !unfollowed || new.state == State::Error {
            self.state = new.state;
        }
        match self.state {
            State::Error | State::Sqe => self.flush(qp, host),
            _ => self.report_drained(host),
        }
    }

    fn restart_at(&mut self, psn: u64) {
        (self.acked, self.next, self.sent, self.assigned, self.asked) = (psn, psn, psn, psn, psn);
    }

    /// Completes the requests at the front that are over.
    #[inline]
    fn retire(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        if self.started > 1 {
            self.retire_silent_sends(host);
        }
        while self.started > 0 {
            let work = &self.queue[0];
            if work.status != Status::Success {
                return self.fail(qp, host, work.status);
            }
            if work.end > self.acked {
                return;
            }
            self.reads -= u32::from(work.needs_response());
            self.started -= 1;
            self.cursor = self.cursor.saturating_sub(1);
            let bytes = match work.opcode {
                Opcode::Send | Opcode::Write | Opcode::AtomicWrite => Some(Counter::BytesPushed),
                Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd => Some(Counter::BytesPulled),
                _ => None,
            };
            if let Some(bytes) = bytes {
                host.count(Counter::Requests, 1);
                host.count(bytes, work.len.into());
            }
            if !self.finish(qp, host, Status::Success) {
                host.event(Event::Fatal);
                (self.state, self.failed) = (State::Error, true);
                return self.flush(qp, host);
            }
        }
        self.report_drained(host);
    }

    /// Takes the unsignalled SENDs at the front off the queue together. A stream has many.
    #[inline]
    fn retire_silent_sends(&mut self, host: &impl Host<Route = R>) {
        let (mut count, mut bytes) = (0, 0);
        while count < self.started {
            let work = &self.queue[count];
            let silent = (work.opcode, work.status) == (Opcode::Send, Status::Success)
                && !work.flags.contains(SendFlags::SIGNALED);
            if !silent || work.end > self.acked {
                break;
            }
            (count, bytes) = (count + 1, bytes + u64::from(work.len));
        }
        self.queue.skip(count);
        (self.started, self.cursor) = (self.started - count, self.cursor.saturating_sub(count));
        self.finished = self.finished.wrapping_add(count as u32);
        host.count(Counter::Requests, count as u64);
        host.count(Counter::BytesPushed, bytes);
    }

    #[inline]
    fn report_drained(&mut self, host: &impl Host<Route = R>) {
        if self.notify_drained && self.state == State::Sqd && self.started == 0 {
            self.notify_drained = false;
            host.event(Event::Drained);
        }
    }

    /// Takes the first request off the queue and reports it if need be; false on an overrun.
    #[inline(always)]
    fn finish(&mut self, qp: &Common, host: &impl Host<Route = R>, status: Status) -> bool {
        let Some(work) = self.queue.pop() else { return true };
        self.finished = self.finished.wrapping_add(1);
        if status == Status::Success && !work.flags.contains(SendFlags::SIGNALED) {
            return true;
        }
        self.stopwatch.finished(host, self.finished, status == Status::Success);
        let completion = Completion {
            id: work.id,
            len: if status == Status::Success { work.len } else { 0 },
            qp: qp.config.number,
            status,
            opcode: work.opcode,
            ..Completion::default()
        };
        host.complete_send(completion, self.finished)
    }

    /// Ends the first request with an error, and flushes the others (clause 9.9.2.4).
    #[cold]
    fn fail(&mut self, qp: &Common, host: &impl Host<Route = R>, status: Status) {
        self.report(host, Some(status));
        self.state = if qp.config.service.is_reliable() { State::Error } else { State::Sqe };
        self.failed = true;
        self.finish(qp, host, status);
        self.flush(qp, host);
    }

    #[cold]
    fn flush(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        while self.queue.len() > 0 {
            self.finish(qp, host, Status::Flushed);
        }
        (self.started, self.cursor, self.reads) = (0, 0, 0);
        self.restart_at(self.assigned);
    }
}

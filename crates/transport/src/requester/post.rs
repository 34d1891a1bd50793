//! Taking requests into the send queue.

use super::{Requester, Work};
use crate::MAX_MESSAGE;
use crate::attributes::{Mtu, Refusal, Service, State};
use crate::completion::{Opcode, Status};
use crate::host::Host;
use crate::queue_pair::Common;
use crate::request::{Operation, Payload, SendFlags, SendRequest, Target};

#[inline]
fn opcode(operation: &Operation) -> Opcode {
    match operation {
        Operation::Send | Operation::SendWithImmediate(_) | Operation::SendWithInvalidate(_) => {
            Opcode::Send
        }
        Operation::Write(_) | Operation::WriteWithImmediate(..) => Opcode::Write,
        Operation::Read(_) => Opcode::Read,
        Operation::CompareSwap(..) => Opcode::CompareSwap,
        Operation::FetchAdd(..) => Opcode::FetchAdd,
        Operation::AtomicWrite(..) => Opcode::AtomicWrite,
        Operation::Bind(_) => Opcode::Bind,
        Operation::Invalidate(_) => Opcode::Invalidate,
    }
}

/// Whether a type of queue pair has the operation and takes the target (clause 10.8.3.1).
#[inline]
fn is_offered(service: Service, request: &SendRequest<'_>) -> bool {
    use Operation::*;
    let (operation, target) = (&request.operation, &request.target);
    match (service, target) {
        (Service::Rc, Target::Connected) | (Service::XrcSend, Target::Xrc(_)) => true,
        (Service::XrcSend, Target::Connected) => matches!(operation, Bind(_) | Invalidate(_)),
        (Service::Uc, Target::Connected) => {
            !matches!(operation, Read(_) | CompareSwap(..) | FetchAdd(..) | AtomicWrite(..))
        }
        (Service::Ud, Target::Datagram { .. }) => matches!(operation, Send | SendWithImmediate(_)),
        _ => false,
    }
}

impl Work {
    /// Takes over a request's id, flags and payload, and returns the payload's length.
    #[inline(always)]
    pub(super) fn fill(&mut self, qp: &Common, request: &SendRequest<'_>) -> u64 {
        (self.id, self.flags) = (request.id, request.flags);
        if qp.config.signal_all {
            self.flags |= SendFlags::SIGNALED;
        }
        self.inline.clear();
        match request.payload {
            Payload::List(list) => self.list.set(list),
            Payload::Inline(parts) => {
                self.inline.reserve(qp.config.capacity.inline as usize);
                parts.iter().for_each(|part| self.inline.extend_from_slice(part));
                self.inline.len() as u64
            }
        }
    }
}

impl<R: Default> Requester<R> {
    /// The requests that hold a place. As on hardware, one keeps it until a completion at or after it is
    /// polled. That is what lets a completion queue as large as the send queue never overrun.
    #[inline(always)]
    pub(super) fn unreaped(&self, host: &impl Host<Route = R>) -> usize {
        self.finished.wrapping_sub(host.reaped()) as usize + self.queue.len()
    }

    #[inline(never)]
    pub(crate) fn post_and_transmit(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        request: &SendRequest<'_>,
    ) -> Result<(), Refusal> {
        if !self.post_direct(qp, host, request) {
            self.post(qp, host, request)?;
            self.transmit(qp, host);
        }
        Ok(())
    }

    /// Checks that `request` could be posted after `before` others.
    #[inline(always)]
    pub(crate) fn admit(
        &self,
        qp: &Common,
        host: &impl Host<Route = R>,
        request: &SendRequest<'_>,
        before: u32,
    ) -> Result<(), Refusal> {
        let capacity = &qp.config.capacity;
        if matches!(self.state, State::Reset | State::Init | State::Rtr) {
            return Err(Refusal::State(self.state));
        }
        if self.unreaped(host) + before as usize >= capacity.sends as usize {
            return Err(Refusal::Full("the send queue"));
        }
        if !is_offered(qp.config.service, request) {
            return Err(Refusal::Invalid("this type of queue pair has no such operation"));
        }
        let opcode = opcode(&request.operation);
        let fetches_word = matches!(opcode, Opcode::CompareSwap | Opcode::FetchAdd);
        let why = match request.payload {
            Payload::List(list) if list.len() > capacity.send_pieces as usize => {
                "the list has more pieces than the queue was made for"
            }
            Payload::List(list)
                if fetches_word && list.iter().map(|sge| u64::from(sge.len)).sum::<u64>() < 8 =>
            {
                "an atomic needs eight bytes for its result"
            }
            Payload::Inline(_) if fetches_word || opcode == Opcode::Read => {
                "a READ or an atomic cannot be inline"
            }
            Payload::Inline(parts)
                if parts.iter().map(|part| part.len()).sum::<usize>()
                    > capacity.inline as usize =>
            {
                "the inline payload is larger than the queue was made for"
            }
            _ => return Ok(()),
        };
        Err(Refusal::Invalid(why))
    }

    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        request: &SendRequest<'_>,
    ) -> Result<(), Refusal> {
        self.admit(qp, host, request, 0)?;
        let work = self.queue.push();
        (work.operation, work.target) = (request.operation, request.target);
        work.opcode = opcode(&request.operation);
        let len = work.fill(qp, request);
        let len = match work.opcode {
            Opcode::Send | Opcode::Write | Opcode::Read => len,
            Opcode::Bind | Opcode::Invalidate => 0,
            _ => 8,
        };
        let limit = if qp.config.service == Service::Ud { Mtu::B4096.bytes() } else { MAX_MESSAGE };
        (work.len, work.status) = match u32::try_from(len) {
            Ok(len) if len <= limit => (len, Status::Success),
            _ => (0, Status::LocalLength),
        };
        if matches!(self.state, State::Rts | State::Sqd)
            && let Some(status) = host.doom_request(request)
        {
            work.status = status;
        }
        if work.flags.contains(SendFlags::SIGNALED) && qp.config.service.is_reliable() {
            self.stopwatch.posted(host, self.finished.wrapping_add(self.queue.len() as u32));
            // Only a tick ends a long stride, and the shortcut asks for none.
            if self.stopwatch.may_skip() {
                self.timer.watch(host);
            }
        }
        if !self.is_running() {
            self.flush(qp, host);
        }
        Ok(())
    }
}

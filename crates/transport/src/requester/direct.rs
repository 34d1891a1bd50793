//! A WRITE or READ that the host carries out by a plain copy, and that never enters the queue.

use super::Requester;
use crate::MAX_MESSAGE;
use crate::attributes::{Service, State};
use crate::completion::{Completion, Event, Opcode};
use crate::frame::MASK_24;
use crate::host::{Counter, Destination, Host, Transfer};
use crate::queue_pair::Common;
use crate::request::{Access, Operation, Payload, SendFlags, SendRequest, Target};

impl<R: Default> Requester<R> {
    /// Does what [`Requester::post`] and [`Requester::transmit`] would, with the copy first. False leaves
    /// it to them.
    #[inline(always)]
    pub(crate) fn post_direct(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        request: &SendRequest<'_>,
    ) -> bool {
        let (remote, need, opcode, bytes) = match request.operation {
            Operation::Write(at) => (at, Access::REMOTE_WRITE, Opcode::Write, Counter::BytesPushed),
            Operation::Read(at) => (at, Access::REMOTE_READ, Opcode::Read, Counter::BytesPulled),
            _ => return false,
        };
        let capacity = &qp.config.capacity;
        let (list, inline, len) = match request.payload {
            Payload::List(list @ [piece]) if capacity.send_pieces > 0 => (list, &[][..], piece.len),
            Payload::Inline([part])
                if opcode == Opcode::Write && part.len() <= capacity.inline as usize =>
            {
                (&[][..], *part, part.len() as u32)
            }
            _ => return false,
        };
        let signalled = qp.config.signal_all || request.flags.contains(SendFlags::SIGNALED);
        let usual = self.queue.len() == 0
            && (qp.config.service, self.state) == (Service::Rc, State::Rts)
            && matches!(request.target, Target::Connected)
            && (1..=MAX_MESSAGE).contains(&len)
            && self.unreaped(host) < capacity.sends as usize
            && (!signalled || self.stopwatch.may_skip());
        let to = Destination { lid: self.peer.lid, qp: self.peer.qp, srq: 0 };
        let (psn, mtu) = (self.assigned as u32 & MASK_24, self.mtu);
        let transfer = Transfer { to, psn, mtu, remote, need, len, list, inline, plain: true };
        if !(usual && host.shortcut(&mut self.route, &transfer)) {
            return false;
        }

        self.finished = self.finished.wrapping_add(1);
        host.count(Counter::Requests, 1);
        host.count(bytes, len.into());
        if signalled {
            self.stopwatch.skip();
            let (id, qp) = (request.id, qp.config.number);
            let completion = Completion { id, len, qp, opcode, ..Completion::default() };
            if !host.complete_send(completion, self.finished) {
                host.event(Event::Fatal);
                (self.state, self.failed) = (State::Error, true);
            }
        }
        true
    }
}

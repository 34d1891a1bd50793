//! The commonest request, posted and sent in a straight line: a small SEND on an RC queue pair.

use std::sync::atomic::Ordering;

use super::Requester;
use super::transmit::ACK_INTERVAL;
use crate::attributes::{Mtu, Service, State};
use crate::completion::{Opcode, Status};
use crate::frame::{Flags, Header, MASK_24, Op, WINDOW};
use crate::host::{Host, Sent};
use crate::queue_pair::Common;
use crate::request::{Operation, Payload, SendFlags, SendRequest, Target};

impl<R: Default> Requester<R> {
    /// Does what [`Requester::post`] and [`Requester::transmit`] would. False leaves it to them, because
    /// there is something unusual about the request or about the requester.
    #[inline(always)]
    pub(crate) fn post_plain(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        request: &SendRequest<'_>,
    ) -> bool {
        let (Operation::Send, Target::Connected) = (&request.operation, &request.target) else {
            return false;
        };
        let capacity = &qp.config.capacity;
        let len = match request.payload {
            Payload::List([piece]) if capacity.send_pieces > 0 => piece.len as usize,
            Payload::Inline([part]) if part.len() <= capacity.inline as usize => part.len(),
            _ => return false,
        };
        let usual = qp.config.service == Service::Rc
            && self.state == State::Rts
            && self.window.is_none()
            && len <= Mtu::B256.bytes() as usize
            && !request.flags.contains(SendFlags::FENCE)
            && self.cursor == self.queue.len()
            && !self.timer.awaits_receiver()
            && self.assigned - self.acked < WINDOW.into()
            && self.unreaped(host) < capacity.sends as usize;
        if !usual {
            return false;
        }

        let (psn, end) = (self.assigned, self.assigned + 1);
        let ordinal = self.finished.wrapping_add(self.queue.len() as u32 + 1);
        let work = self.queue.push();
        work.fill(qp, request);
        (work.operation, work.target) = (Operation::Send, Target::Connected);
        (work.opcode, work.status, work.len) = (Opcode::Send, Status::Success, len as u32);
        (work.first, work.end) = (psn, end);
        (self.assigned, self.started) = (end, self.started + 1);
        self.timer.watch(host);
        if work.flags.contains(SendFlags::SIGNALED) {
            self.stopwatch.posted(host, ordinal);
        }

        let ask = work.flags.contains(SendFlags::SIGNALED) || end - self.asked >= ACK_INTERVAL;
        let mut flags = Flags::FIRST | Flags::LAST | Flags::ACK;
        flags.set(Flags::ACK_REQUEST, ask);
        flags.set(Flags::SOLICITED, work.flags.contains(SendFlags::SOLICITED));
        let header = Header {
            flags,
            detail: self.mtu as u8,
            psn: psn as u32 & MASK_24,
            ack: qp.ack_due.load(Ordering::Acquire),
            total: len as u32,
            ..qp.header(Op::Send, self.peer)
        };
        match host.send(
            &mut self.route,
            &header,
            len,
            #[inline(always)]
            |into| work.gather(qp, host, 0, into),
        ) {
            Sent::Done => {
                (self.next, self.sent, self.cursor) = (end, end, self.cursor + 1);
                if ask {
                    self.asked = end;
                }
                qp.ack_sent.store(header.ack, Ordering::Relaxed);
            }
            Sent::Later => {}
            // The general path finds the same fault, and reports it in its turn.
            Sent::Denied => self.resume(qp, host),
        }
        true
    }
}

//! The commonest frame, carried out in a straight line: a small SEND, in sequence, on an RC queue pair.

use std::sync::atomic::Ordering;

use cordage_ring::Bytes;

use super::{Fault, Responder};
use crate::attributes::Mtu;
use crate::completion::Opcode;
use crate::frame::{Flags, Header, MASK_24};
use crate::host::{Counter, Host};
use crate::queue_pair::{Common, Owed};

impl<R: Default> Responder<R> {
    /// Carries out a frame that says it is an RC SEND, as [`Responder::receive`] would. `None` leaves it
    /// to that, because there is something unusual about it or about the responder.
    #[inline(always)]
    pub(crate) fn receive_plain(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        header: &Header,
        payload: Bytes<'_>,
    ) -> Option<Owed> {
        const WHOLE: Flags = Flags::FIRST.union(Flags::LAST);
        let usual = self.settled
            && header.psn == self.expected
            && self.peer.sent(header)
            && header.flags & (WHOLE | Flags::INVALIDATE) == WHOLE
            && header.total as usize == payload.len()
            && header.total <= Mtu::B256.bytes();
        if !usual || self.hold_receive(qp, host, 0).is_err() {
            return None;
        }
        // The receive stays in use, so the general path comes to the same error.
        self.deliver(host, header.total, 0, payload).ok()?;
        self.note_served(host);
        host.count(Counter::BytesAccepted, header.total.into());
        let next = (self.expected + 1) & MASK_24;
        // Both before the completion, on which the program may answer or exit at once.
        qp.ack_due.store(next, Ordering::Release);
        host.publish_ack(next);
        if let Err(fault) = self.complete(qp, host, header, Opcode::Receive, header.total) {
            self.report(qp, host, header, fault);
            return Some(self.refuse_plain(qp, host, fault));
        }
        self.expected = next;
        Some(if header.flags.contains(Flags::ACK_REQUEST) { Owed::Soon } else { Owed::Eventually })
    }

    #[cold]
    fn refuse_plain(&mut self, qp: &Common, host: &impl Host<Route = R>, fault: Fault) -> Owed {
        self.refuse(qp, host, fault);
        self.update_ack(qp, host);
        self.transmit(qp, host);
        Owed::Nothing
    }
}

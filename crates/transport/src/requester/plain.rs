//! The commonest request, sent and then queued in a straight line: a small SEND on an RC queue pair.

use std::sync::atomic::Ordering;

use cordage_ring::Space;

use super::Requester;
use super::transmit::ACK_INTERVAL;
use crate::attributes::{Mtu, Service, State};
use crate::completion::{Opcode, Status};
use crate::frame::{Flags, Header, MASK_24, Op, WINDOW};
use crate::host::{Denied, Host, Sent};
use crate::queue_pair::Common;
use crate::request::{Access, Operation, Payload, Remote, SendFlags, SendRequest, Target};

impl<R: Default> Requester<R> {
    /// Does what [`Requester::post`] and [`Requester::transmit`] would. False leaves it to them, because
    /// there is something unusual about the request, the requester or, if `AT_ONCE`, the link.
    #[inline(always)]
    pub(crate) fn post_plain<const AT_ONCE: bool>(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        request: &SendRequest<'_>,
    ) -> bool {
        let (Operation::Send, Target::Connected) = (&request.operation, &request.target) else {
            return false;
        };
        let capacity = &qp.config.capacity;
        let (len, piece, inline) = match request.payload {
            Payload::List(&[piece]) if capacity.send_pieces > 0 => {
                (piece.len as usize, Some(Remote { addr: piece.addr, key: piece.key }), &[][..])
            }
            Payload::Inline(&[part]) if part.len() <= capacity.inline as usize => {
                (part.len(), None, part)
            }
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
        let signalled = qp.config.signal_all || request.flags.contains(SendFlags::SIGNALED);
        let ask = signalled || end - self.asked >= ACK_INTERVAL;
        let mut flags = Flags::FIRST | Flags::LAST | Flags::ACK;
        flags.set(Flags::ACK_REQUEST, ask);
        flags.set(Flags::SOLICITED, request.flags.contains(SendFlags::SOLICITED));
        let ack = qp.ack_due.load(Ordering::Acquire);
        let header = Header {
            flags,
            detail: self.mtu as u8,
            psn: psn as u32 & MASK_24,
            ack,
            total: len as u32,
            ..qp.header(Op::Send, self.peer)
        };
        let fill = filler(
            #[inline(always)]
            move |into| match piece {
                // An empty piece's key is never looked at.
                _ if len == 0 => Ok(()),
                Some(at) => host.read(qp.config.domain, at, Access::empty(), into),
                None => {
                    into.fill(inline.into());
                    Ok(())
                }
            },
        );
        let sent = match AT_ONCE {
            true => host.send_at_once(&mut self.route, header, len, fill),
            false => host.send(&mut self.route, &header, len, fill) == Sent::Done,
        };
        if !sent {
            return false;
        }

        qp.ack_sent.store(ack, Ordering::Relaxed);
        (self.assigned, self.next, self.sent) = (end, end, end);
        (self.started, self.cursor) = (self.started + 1, self.cursor + 1);
        if ask {
            self.asked = end;
        }
        let work = self.queue.push();
        work.fill(qp, request);
        (work.operation, work.target) = (Operation::Send, Target::Connected);
        (work.opcode, work.status, work.len) = (Opcode::Send, Status::Success, len as u32);
        (work.first, work.end) = (psn, end);
        self.timer.watch(host);
        if signalled {
            self.stopwatch.posted(host, self.finished.wrapping_add(self.queue.len() as u32));
        }
        true
    }
}

/// Gives a closure its type. It can be told to be inlined only where it is an argument.
#[inline(always)]
fn filler<F: FnOnce(Space<'_>) -> Result<(), Denied>>(fill: F) -> F {
    fill
}

//! The commonest frames, carried out in a straight line and several at a time: small SENDs, in sequence,
//! on an RC queue pair.

use std::sync::atomic::Ordering;

use cordage_ring::Bytes;

use super::{Fault, Responder};
use crate::attributes::{Mtu, Service};
use crate::completion::{Completion, CompletionFlags, Opcode};
use crate::frame::{self, Flags, Frames, Header, MASK_24, OFFER, Op};
use crate::host::{Counter, Host};
use crate::queue_pair::{Common, Owed};
use crate::request::{Access, Remote};

/// What a frame's completion will say of it.
#[derive(Clone, Copy, Default)]
struct Taken {
    id: u64,
    immediate: u32,
    len: u16,
    flags: Flags,
}

impl Common {
    /// Whether a frame is a whole, small SEND for this queue pair, which asks for nothing special.
    #[inline(always)]
    pub(crate) fn is_plain(&self, header: &Header, payload: Bytes<'_>) -> bool {
        const RC_SEND: u8 = (Service::Rc as u8) << 4 | Op::Send as u8;
        const WHOLE: Flags = Flags::FIRST.union(Flags::LAST);
        (header.version, header.kind) == (frame::VERSION, RC_SEND)
            && header.flags & (WHOLE | Flags::INVALIDATE | Flags::SOLICITED) == WHOLE
            && header.detail < OFFER
            && (header.lid, header.qp) == (self.config.lid, self.config.number)
            && header.total as usize == payload.len()
            && header.total <= Mtu::B256.bytes()
    }
}

impl<R: Default> Responder<R> {
    /// Carries out up to `MOST` frames as [`Responder::receive`] would, and returns how many. It stops
    /// at anything unusual, and at an acknowledgement that the requester has not seen.
    #[inline(always)]
    pub(crate) fn receive_plain<const MOST: usize>(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        frames: &mut impl Frames,
    ) -> (usize, Owed) {
        if !self.settled {
            return (0, Owed::Nothing);
        }
        let mut taken = [Taken::default(); MOST];
        let (mut count, mut bytes, mut flags) = (0, 0, Flags::empty());
        let (first, ack) = (self.expected, qp.ack_seen.load(Ordering::Relaxed));
        while count < MOST
            && let Some((header, payload)) = frames.first()
            && qp.is_plain(&header, payload)
            && header.psn == (first + count as u32) & MASK_24
            && self.peer.sent(&header)
            && (header.ack == ack || !header.flags.contains(Flags::ACK))
            && let Some(id) = self.fill_receive(qp, host, payload)
        {
            let (immediate, len) = (header.immediate, header.total as u16);
            taken[count] = Taken { id, immediate, len, flags: header.flags };
            (count, bytes, flags) = (count + 1, bytes + header.total, flags | header.flags);
            frames.skip();
        }
        if count == 0 {
            return (0, Owed::Nothing);
        }
        self.messages = self.messages.wrapping_add(count as u32);
        host.count(Counter::Served, count as u64);
        host.count(Counter::BytesAccepted, bytes.into());
        let next = (first + count as u32) & MASK_24;
        // Both before the completions, on which the program may answer or exit at once.
        qp.ack_due.store(next, Ordering::Release);
        host.publish_ack(next);

        // A port on Ethernet has LID 0, and its peers have none to show.
        let source_lid = if qp.config.lid == 0 { 0 } else { self.peer.lid };
        let (number, source_qp) = (qp.config.number, self.peer.qp);
        let completions = taken[..count].iter().map(
            #[inline(always)]
            move |&Taken { id, immediate, len, flags }| Completion {
                id,
                len: len.into(),
                immediate,
                flags: match flags.contains(Flags::IMMEDIATE) {
                    true => CompletionFlags::IMMEDIATE,
                    false => CompletionFlags::empty(),
                },
                qp: number,
                source_qp,
                source_lid,
                opcode: Opcode::Receive,
                ..Completion::default()
            },
        );
        let queued = host.complete_receives(completions);
        self.expected = (first + queued as u32) & MASK_24;
        if queued < count {
            return (count, self.refuse_overrun(qp, host));
        }
        (count, if flags.contains(Flags::ACK_REQUEST) { Owed::Soon } else { Owed::Eventually })
    }

    /// Copies a whole message into the next receive, and returns that one's id. If that fails the
    /// receive stays, so the general path comes to the same error.
    #[inline(always)]
    fn fill_receive(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        payload: Bytes<'_>,
    ) -> Option<u64> {
        if !self.holding
            && let Some((receive, [piece])) =
                self.receives.oldest().map(|it| (it, it.list.pieces()))
            && payload.len() <= piece.len as usize
        {
            let (id, at) = (receive.id, Remote { addr: piece.addr, key: piece.key });
            host.write(receive.domain, at, Access::LOCAL_WRITE, payload).ok()?;
            self.receives.drop_oldest();
            return Some(id);
        }
        self.fill_other_receive(qp, host, payload)
    }

    #[inline(never)]
    fn fill_other_receive(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        payload: Bytes<'_>,
    ) -> Option<u64> {
        self.hold_receive(qp, host, 0).ok()?;
        self.deliver(host, payload.len() as u32, 0, payload).ok()?;
        self.holding = false;
        Some(self.current.id)
    }

    #[cold]
    fn refuse_overrun(&mut self, qp: &Common, host: &impl Host<Route = R>) -> Owed {
        let (source_lid, source_qp) = (self.peer.lid, self.peer.qp);
        let header = qp.header(Op::Send, self.peer);
        let header = Header { source_lid, source_qp, psn: self.expected, ..header };
        self.report(qp, host, &header, Fault::Overrun);
        self.refuse(qp, host, Fault::Overrun);
        self.update_ack(qp, host);
        self.transmit(qp, host);
        Owed::Nothing
    }
}

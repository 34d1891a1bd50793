//! Carrying out the frame that is next in sequence.

use std::sync::atomic::Ordering;

use cordage_ring::Bytes;

use super::reply::{Response, Source};
use super::{Fault, Responder};
use crate::address::GRH_LEN;
use crate::attributes::{Mtu, Service};
use crate::completion::{Completion, CompletionFlags, Opcode, Status};
use crate::frame::{Flags, Header, MASK_24, Op, UNKNOWN_TOTAL, is_offer_key};
use crate::host::{Atomic, Counter, Host};
use crate::queue_pair::Common;
use crate::request::{Access, Remote};
use crate::{MAX_MESSAGE, MAX_READS};

/// A SEND or WRITE, as its first frame described it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    op: Op,
    at: Remote,
    domain: u32,
    total: u32,
    /// The bytes carried out so far.
    offset: u32,
}

impl<R: Default> Responder<R> {
    /// The protection domain of the memory that a request names.
    #[inline]
    pub(super) fn domain(
        qp: &Common,
        host: &impl Host<Route = R>,
        header: &Header,
    ) -> Result<u32, Fault> {
        match qp.config.service {
            Service::XrcReceive => host.xrc_domain(header.srq).ok_or(Fault::Invalid),
            _ => Ok(qp.config.domain),
        }
    }

    /// Checks what a request's first frame says of it, where the queue pair must allow `need`.
    #[inline(always)]
    pub(super) fn open(
        &self,
        qp: &Common,
        host: &impl Host<Route = R>,
        header: &Header,
        need: Access,
    ) -> Result<(u32, Remote), Fault> {
        // Ends that disagree on the MTU agree only on messages of one packet.
        let cut_alike = header.detail == self.mtu as u8
            || Mtu::from_code(header.detail.into())
                .is_some_and(|theirs| header.total <= theirs.min(self.mtu).bytes());
        let sized = header.total <= MAX_MESSAGE || header.total == UNKNOWN_TOTAL && need.is_empty();
        if !(cut_alike && sized && self.access.contains(need)) {
            return Err(Fault::Invalid);
        }
        let (domain, at) =
            (Self::domain(qp, host, header)?, Remote { addr: header.addr, key: header.key });
        // The whole range is checked before any of it is touched. An empty one needs no key.
        if !need.is_empty() && header.total > 0 {
            host.check(domain, at, header.total, need).map_err(|_| Fault::Access)?;
        }
        Ok((domain, at))
    }

    #[inline(always)]
    pub(super) fn execute(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        op: Op,
        header: &Header,
        first: bool,
        payload: Bytes<'_>,
    ) -> Result<(), Fault> {
        let reliable = qp.config.service.is_reliable();
        if first && self.message.is_some() && reliable {
            return Err(Fault::Invalid);
        }
        let packets = match op {
            Op::Send | Op::Write => self.take_part(qp, host, op, header, first, payload)?,
            _ if first && reliable => self.take_request(qp, host, op, header, payload)?,
            _ => return Err(Fault::Invalid),
        };
        self.expected = (self.expected + packets) & MASK_24;
        Ok(())
    }

    /// Carries out part of a SEND or a WRITE, and returns how many sequence numbers it took.
    #[inline(always)]
    fn take_part(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        op: Op,
        header: &Header,
        first: bool,
        payload: Bytes<'_>,
    ) -> Result<u32, Fault> {
        let message = if first {
            let need = if op == Op::Write { Access::REMOTE_WRITE } else { Access::empty() };
            let (domain, at) = match self.open(qp, host, header, need) {
                Err(Fault::Access) => return Err(self.deny_write(qp, host, header)),
                opened => opened?,
            };
            Message { op, at, domain, total: header.total, offset: 0 }
        } else {
            self.message.filter(|message| message.op == op).ok_or(Fault::Invalid)?
        };
        let (len, last) = (payload.len(), header.flags.contains(Flags::LAST));
        // Of a SEND from a wire it is known only that more is to come.
        let total = match message.total {
            UNKNOWN_TOTAL => MAX_MESSAGE.min(message.offset + len as u32 + u32::from(!last)),
            total => total,
        };
        let left = (total - message.offset) as usize;
        let whole_packets = len > 0 && len & (self.mtu.bytes() as usize - 1) == 0;
        if !(if last { len == left } else { len < left && whole_packets }) {
            return Err(Fault::Invalid);
        }

        let completes = op == Op::Send || last && header.flags.contains(Flags::IMMEDIATE);
        if completes && (first || op == Op::Write) {
            self.start_receive(qp, host, header, header.srq)?;
        } else if completes {
            self.hold_receive(qp, host, header.srq)?;
        }
        if op == Op::Send {
            self.deliver(host, total, message.offset, payload)?;
        } else if len > 0 {
            let addr = message.at.addr.wrapping_add(message.offset.into());
            host.write(
                message.domain,
                Remote { addr, ..message.at },
                Access::REMOTE_WRITE,
                payload,
            )
            .map_err(|_| Fault::Access)?;
        }

        let packets = self.mtu.packets(len as u32);
        if !last {
            self.message = Some(Message { offset: message.offset + len as u32, ..message });
            return Ok(packets);
        }
        self.message = None;
        if op == Op::Send && header.flags.contains(Flags::INVALIDATE) {
            host.invalidate(message.domain, header.immediate)
                .map_err(|_| Fault::Receive(Status::LocalAccess))?;
        }
        self.note_served(host);
        host.count(Counter::BytesAccepted, total.into());
        if qp.config.service.is_reliable() && self.responses.is_empty() {
            // Whoever sees the completion may exit at once, and the peer must still learn of it. Or
            // it may answer at once, and the answer must not arrive before the acknowledgement.
            let next = (self.expected + packets) & MASK_24;
            qp.ack_due.store(next, Ordering::Release);
            host.publish_ack(next);
        }
        if completes {
            let opcode = if op == Op::Send { Opcode::Receive } else { Opcode::ReceiveWrite };
            self.complete(qp, host, header, opcode, total)?;
        }
        Ok(packets)
    }

    /// The immediate value travels in a WRITE's last packet. If that is the one refused, it takes a
    /// receive all the same, and the receive reports the error.
    #[cold]
    fn deny_write(&mut self, qp: &Common, host: &impl Host<Route = R>, header: &Header) -> Fault {
        let takes_receive = header.flags.contains(Flags::IMMEDIATE)
            && header.total <= self.mtu.bytes()
            && qp.config.service.is_reliable();
        if !takes_receive {
            return Fault::Access;
        }
        self.hold_receive(qp, host, header.srq).err().unwrap_or(Fault::Receive(Status::LocalAccess))
    }

    #[inline]
    pub(super) fn take_datagram(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        op: Op,
        header: &Header,
        payload: Bytes<'_>,
    ) -> Result<(), Fault> {
        // Without a global route header, its place in the buffer is left as it was.
        let offset = if header.flags.contains(Flags::GLOBAL) { 0 } else { GRH_LEN };
        let total = (offset + payload.len()) as u32;
        let len = total.checked_sub(GRH_LEN as u32).filter(|len| *len <= Mtu::B4096.bytes());
        let (Op::Send, Some(len)) = (op, len) else { return Err(Fault::Invalid) };
        self.start_receive(qp, host, header, 0)?;
        self.deliver(host, total, offset as u32, payload)?;
        self.note_served(host);
        host.count(Counter::BytesAccepted, len.into());
        self.complete(qp, host, header, Opcode::Receive, total)
    }

    /// Takes the receive for a message, unless the host interferes.
    #[inline(always)]
    fn start_receive(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        header: &Header,
        srq: u32,
    ) -> Result<(), Fault> {
        if host.withhold_receive(header) {
            return Err(Fault::NotReady);
        }
        self.hold_receive(qp, host, srq)?;
        host.doom_receive(header).map_or(Ok(()), |status| Err(Fault::Receive(status)))
    }

    /// Makes sure that a receive is in use. One whose message was cut short by a loss is used again.
    #[inline(always)]
    pub(super) fn hold_receive(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        srq: u32,
    ) -> Result<(), Fault> {
        if !self.holding {
            self.held_from = srq;
            self.holding = match qp.config.shared_receives {
                true => host.take_shared(srq, &mut self.current),
                false => self.receives.take(&mut self.current),
            };
        }
        if self.holding { Ok(()) } else { Err(Fault::NotReady) }
    }

    /// Copies part of a message of `total` bytes into the receive in use.
    #[inline(always)]
    pub(super) fn deliver(
        &self,
        host: &impl Host<Route = R>,
        total: u32,
        offset: u32,
        payload: Bytes<'_>,
    ) -> Result<(), Fault> {
        if total > self.current.room {
            return Err(Fault::Receive(Status::LocalLength));
        }
        let copied = self.current.list.scatter(host, self.current.domain, offset, payload);
        copied.map_err(|_| Fault::Receive(Status::LocalProtection))
    }

    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        header: &Header,
        opcode: Opcode,
        len: u32,
    ) -> Result<(), Fault> {
        let datagram = qp.config.service == Service::Ud;
        let mut flags = CompletionFlags::empty();
        flags.set(CompletionFlags::GLOBAL, datagram && header.flags.contains(Flags::GLOBAL));
        flags.set(CompletionFlags::IMMEDIATE, header.flags.contains(Flags::IMMEDIATE));
        let invalidates = !datagram && opcode == Opcode::Receive;
        flags.set(
            CompletionFlags::INVALIDATED,
            invalidates && header.flags.contains(Flags::INVALIDATE),
        );
        let completion = Completion {
            id: self.current.id,
            timestamp: 0,
            len,
            immediate: header.immediate,
            qp: qp.config.number,
            source_qp: header.source_qp,
            // A port on Ethernet has LID 0, and its peers have none to show.
            source_lid: if header.lid == 0 { 0 } else { header.source_lid },
            pkey_index: 0,
            service_level: if datagram { header.detail } else { 0 },
            status: Status::Success,
            opcode,
            flags,
        };
        self.holding = false;
        let solicited = header.flags.contains(Flags::SOLICITED);
        let queued = host.complete_receive(completion, self.held_from, solicited);
        if queued { Ok(()) } else { Err(Fault::Overrun) }
    }

    /// Carries out a READ or an atomic, and returns how many sequence numbers it took.
    fn take_request(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        op: Op,
        header: &Header,
        payload: Bytes<'_>,
    ) -> Result<u32, Fault> {
        let waiting = self.responses.iter().filter(|response| !response.replayed).count();
        if op != Op::AtomicWrite && waiting >= self.max_reads.into() {
            return Err(Fault::Invalid);
        }
        let source = if op == Op::Read {
            let (domain, at) = self.open(qp, host, header, Access::REMOTE_READ)?;
            Source::Memory { domain, at, left: header.total }
        } else {
            let operands = payload.take::<[u64; 2]>();
            let (Some(([first, second], _)), 8, 0) = (operands, header.total, header.addr % 8)
            else {
                return Err(Fault::Invalid);
            };
            let (need, atomic) = match op {
                Op::CompareSwap => (Access::REMOTE_ATOMIC, Atomic::CompareSwap(first, second)),
                Op::FetchAdd => (Access::REMOTE_ATOMIC, Atomic::Add(first)),
                _ => (Access::REMOTE_WRITE, Atomic::Swap(first)),
            };
            let (domain, at) = self.open(qp, host, header, need)?;
            Source::Word(host.atomic(domain, at, need, atomic).map_err(|_| Fault::Access)?)
        };
        self.note_served(host);
        if op == Op::AtomicWrite {
            host.count(Counter::BytesAccepted, 8);
            // A card waits for an empty response. Like a repeated one, it counts against no limit.
            if host.wire_window().is_some() && self.responses.len() < MAX_READS.into() {
                let nothing = Source::Memory { domain: 0, at: Remote::default(), left: 0 };
                self.responses.push_back(Response::new(self.expected, nothing, true));
            }
            return Ok(1);
        }
        // An offered message counts once, when its SEND completes.
        if !is_offer_key(header.key) {
            host.count(Counter::BytesReturned, header.total.into());
        }
        if let Source::Word(old) = source {
            self.remember_atomic(old);
        }
        self.responses.push_back(Response::new(self.expected, source, false));
        Ok(self.mtu.packets(header.total))
    }
}

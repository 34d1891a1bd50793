//! Starting requests and cutting them into frames.

use std::sync::atomic::Ordering;

use cordage_ring::Space;

use super::{Requester, Work};
use crate::address::GRH_LEN;
use crate::attributes::{Mtu, Service, State};
use crate::completion::{Opcode, Status};
use crate::frame::{Flags, Header, MASK_24, Op, WINDOW};
use crate::host::{Denied, Host, Sent, Transfer};
use crate::queue_pair::{Common, Peer};
use crate::request::{Access, Operation, Remote, SendFlags, Target};

/// An acknowledgement is asked for at least once in this many sequence numbers, which bounds what a
/// loss makes the requester send again.
pub(super) const ACK_INTERVAL: u64 = 256;

impl Work {
    /// The header that all the request's frames start from, and an atomic's operands.
    #[inline(always)]
    fn header(&self, qp: &Common, peer: Peer) -> (Header, [u64; 2]) {
        let (nowhere, none) = (Remote::default(), Flags::empty());
        let (op, at, flags, immediate, operands) = match self.operation {
            Operation::SendWithImmediate(value) => {
                (Op::Send, nowhere, Flags::IMMEDIATE, value, [0; 2])
            }
            Operation::SendWithInvalidate(key) => {
                (Op::Send, nowhere, Flags::INVALIDATE, key, [0; 2])
            }
            Operation::Write(at) => (Op::Write, at, none, 0, [0; 2]),
            Operation::WriteWithImmediate(at, value) => {
                (Op::Write, at, Flags::IMMEDIATE, value, [0; 2])
            }
            Operation::Read(at) => (Op::Read, at, none, 0, [0; 2]),
            Operation::CompareSwap(at, old, new) => (Op::CompareSwap, at, none, 0, [old, new]),
            Operation::FetchAdd(at, add) => (Op::FetchAdd, at, none, 0, [add, 0]),
            Operation::AtomicWrite(at, new) => (Op::AtomicWrite, at, none, 0, [new, 0]),
            // The last two have no frames.
            Operation::Send | Operation::Bind(_) | Operation::Invalidate(_) => {
                (Op::Send, nowhere, none, 0, [0; 2])
            }
        };
        let to = self.destination(peer);
        let header = qp.header(op, Peer { lid: to.lid, qp: to.qp });
        let (key, addr, total, srq) = (at.key, at.addr, self.len, to.srq | header.srq);
        (Header { flags, immediate, key, addr, total, srq, ..header }, operands)
    }

    /// Fills `into` with the payload from `offset` on.
    #[inline(always)]
    pub(super) fn gather(
        &self,
        qp: &Common,
        host: &impl Host,
        offset: u32,
        into: Space<'_>,
    ) -> Result<(), Denied> {
        if self.inline.is_empty() {
            return self.list.gather(host, qp.config.domain, offset, into);
        }
        into.fill(self.inline[offset as usize..].into());
        Ok(())
    }
}

impl<R: Default> Requester<R> {
    /// Sends frames until there is nothing to send, or something has to be waited for.
    #[inline(always)]
    pub(crate) fn transmit(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        while self.cursor < self.queue.len() && self.is_running() && !self.timer.awaits_receiver() {
            if self.cursor == self.started && !self.start(qp, host) {
                return;
            }
            let work = &self.queue[self.cursor];
            let (end, sound) = (work.end, work.status == Status::Success);
            let sent = match sound {
                true if self.next < end => self.send_frame(qp, host),
                true => Sent::Done,
                false => Sent::Denied,
            };
            match sent {
                Sent::Done => self.cursor += usize::from(self.next >= end),
                Sent::Later => return,
                Sent::Denied => {
                    if sound {
                        self.queue[self.cursor].status = Status::LocalProtection;
                    }
                    return self.retire(qp, host);
                }
            }
            if self.acked >= end {
                self.retire(qp, host);
            }
        }
    }

    /// Gives the request at the cursor its sequence numbers, or carries it out if it needs no link.
    /// False if it has to wait.
    #[inline(always)]
    fn start(&mut self, qp: &Common, host: &impl Host<Route = R>) -> bool {
        let (work, domain) = (&mut self.queue[self.cursor], qp.config.domain);
        let reads = matches!(work.opcode, Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd);
        let mut packets = if work.is_offer(qp) { 1 } else { self.mtu.packets(work.len) };
        let outstanding = self.assigned - self.acked;
        if self.state == State::Sqd
            || self.reads > 0 && work.flags.contains(SendFlags::FENCE)
            || reads && self.reads >= self.max_reads.into()
            || outstanding + u64::from(packets) > WINDOW.into()
        {
            return false;
        }
        if let Target::Xrc(_) = work.target
            && outstanding > 0
            && !host.keeps_order(&self.route, work.destination(self.peer))
        {
            return false;
        }
        let local = match work.operation {
            _ if work.status != Status::Success => Some(Ok(())),
            Operation::Bind(ref bind) => Some(host.bind(domain, bind)),
            Operation::Invalidate(key) => Some(host.invalidate(domain, key)),
            Operation::Write(remote) | Operation::Read(remote)
                if self.started == 0 && work.len > 0 && qp.config.service == Service::Rc =>
            {
                let transfer = Transfer {
                    to: work.destination(self.peer),
                    psn: self.assigned as u32 & MASK_24,
                    mtu: self.mtu,
                    remote,
                    need: if reads { Access::REMOTE_READ } else { Access::REMOTE_WRITE },
                    len: work.len,
                    list: if work.inline.is_empty() { work.list.pieces() } else { &[] },
                    inline: &work.inline,
                    plain: false,
                };
                host.shortcut(&mut self.route, &transfer).then_some(Ok(()))
            }
            _ => None,
        };
        if let Some(result) = local {
            packets = 0;
            if result.is_err() {
                work.status = Status::WindowBind;
            }
        }
        work.first = self.assigned;
        self.assigned += u64::from(packets);
        work.end = self.assigned;
        self.reads += u32::from(work.needs_response());
        self.started += 1;
        if packets > 0 && qp.config.service.is_reliable() {
            self.timer.watch(host);
        }
        true
    }

    /// Sends the frame that starts at `next`, of the request at the cursor.
    #[inline(always)]
    fn send_frame(&mut self, qp: &Common, host: &impl Host<Route = R>) -> Sent {
        let work = &self.queue[self.cursor];
        let service = qp.config.service;
        let offset = (self.next - work.first) as u32 * self.mtu.bytes();
        let (mut header, operands) = work.header(qp, self.peer);
        (header.psn, header.detail) = (self.next as u32 & MASK_24, self.mtu as u8);

        if work.is_offer(qp) {
            return self.send_offer(host, header);
        }

        let mut len = work.len - offset;
        let mut end = work.end;
        let streams = matches!(work.opcode, Opcode::Send | Opcode::Write);
        if streams && len > Mtu::B4096.bytes() {
            let most = host.frame_size(&mut self.route, (&header).into()) & !(self.mtu.bytes() - 1);
            if len > most {
                (len, end) = (most, self.next + u64::from(self.mtu.packets(most)));
            }
        }
        let (mut interval, mut carries_ack) = (ACK_INTERVAL, service == Service::Rc);
        // An XRC requester may have to wait for any acknowledgement before it changes links.
        let mut awaited = work.flags.contains(SendFlags::SIGNALED) || service == Service::XrcSend;
        if let Some(window) = &mut self.window {
            let max_fetches = work.needs_response().then_some(self.max_reads);
            if !window.has_room(self.acked..self.next, max_fetches) {
                // The next acknowledgement resumes it.
                return Sent::Later;
            }
            if work.opcode == Opcode::Read {
                end = window.piece_end(work.first..work.end, self.next);
                len = len.min((end - self.next) as u32 * self.mtu.bytes());
            }
            // A card acknowledges only when it is asked to.
            (interval, carries_ack, awaited) = (window.ack_interval(), false, true);
        }
        header.flags.set(Flags::FIRST, offset == 0 || !streams);
        if end == work.end {
            header.flags |= Flags::LAST;
            header.flags.set(Flags::SOLICITED, work.flags.contains(SendFlags::SOLICITED));
        }
        let ask = end == work.end && awaited || end.saturating_sub(self.asked) >= interval;
        header.flags.set(Flags::ACK_REQUEST, ask);
        if carries_ack {
            header.flags |= Flags::ACK;
            header.ack = qp.ack_due.load(Ordering::Acquire);
        }

        let mut global = None;
        if let Target::Datagram { address, qkey, .. } = &work.target {
            // A controlled key is replaced by the queue pair's own (clause 10.2.5).
            header.key = if qkey >> 31 == 0 { *qkey } else { self.qkey };
            header.detail = address.service_level & 0xf;
            header.flags.set(Flags::GLOBAL, address.global.is_some());
            global = address.global.as_ref();
        }
        let size = match work.opcode {
            _ if streams => len as usize + global.map_or(0, |_| GRH_LEN),
            Opcode::Read => {
                (header.addr, header.total) = (header.addr.wrapping_add(offset.into()), len);
                0
            }
            _ => size_of_val(&operands),
        };
        let sent = host.send(
            &mut self.route,
            &header,
            size,
            #[inline(always)]
            |mut into| {
                if let Some(global) = global {
                    into = into.put(global.header(
                        host.gid(),
                        len,
                        header.flags.contains(Flags::IMMEDIATE),
                    ));
                }
                if streams {
                    return work.gather(qp, host, offset, into);
                }
                if !into.is_empty() {
                    into.put(operands);
                }
                Ok(())
            },
        );

        if sent == Sent::Done {
            (self.next, self.sent) = (end, self.sent.max(end));
            if ask {
                self.asked = end;
            }
            match (service, &mut self.window) {
                _ if carries_ack => qp.ack_sent.store(header.ack, Ordering::Relaxed),
                (Service::Uc | Service::Ud, _) => self.acked = end,
                (_, Some(window)) if work.needs_response() => window.note_fetch(end),
                _ => {}
            }
        }
        sent
    }
}

//! What the responder sends: responses in order, then a NAK or an acknowledgement.

use std::sync::atomic::Ordering;

use super::{Fault, Responder};
use crate::MAX_READS;
use crate::attributes::Mtu;
use crate::frame::{Flags, Header, MASK_24, Op, is_offer_key};
use crate::host::{Counter, Host, Sent};
use crate::queue_pair::Common;
use crate::request::{Access, Remote};

/// What a response carries.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    /// What is left of a READ. The memory is read as each frame is sent.
    Memory { domain: u32, at: Remote, left: u32 },
    /// An atomic's old word.
    Word(u64),
}

/// A response that has not been sent in full.
#[derive(Clone, Copy, Debug)]
pub(super) struct Response {
    /// The sequence number of its next frame.
    pub(super) psn: u32,
    pub(super) source: Source,
    /// It answers a duplicate, so the requester may not be counting it as outstanding.
    pub(super) replayed: bool,
    /// Some of it has been sent.
    begun: bool,
}

impl Response {
    pub(super) fn new(psn: u32, source: Source, replayed: bool) -> Self {
        Self { psn, source, replayed, begun: false }
    }

    fn left(&self) -> u32 {
        match self.source {
            Source::Memory { left, .. } => left,
            Source::Word(_) => 8,
        }
    }
}

impl<R: Default> Responder<R> {
    /// An acknowledgement must not overtake a response, or the requester takes the response for lost.
    #[inline]
    pub(super) fn update_ack(&self, qp: &Common, host: &impl Host<Route = R>) {
        let due = self.responses.front().map_or(self.expected, |response| response.psn);
        qp.ack_due.store(due, Ordering::Release);
        host.publish_ack(due);
    }

    pub(super) fn remember_atomic(&mut self, old: u64) {
        if self.atomics.len() == usize::from(MAX_READS) {
            self.atomics.pop_front();
        }
        self.atomics.push_back((self.expected, old));
    }

    /// Answers a duplicate READ by reading again, and a duplicate atomic from memory (clause 9.7.4.1.2).
    pub(super) fn replay(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        op: Op,
        header: &Header,
    ) {
        let psn = header.psn & MASK_24;
        // Unsigned, since the largest READ's two ends are half of all sequence numbers apart.
        let (expected, mtu) = (self.expected, self.mtu);
        let behind = |psn| expected.wrapping_sub(psn) & MASK_24;
        let source = if op == Op::Read {
            match self.open(qp, host, header, Access::REMOTE_READ) {
                Ok((domain, at)) if mtu.packets(header.total) <= behind(psn) => {
                    Some(Source::Memory { domain, at, left: header.total })
                }
                _ => None,
            }
        } else {
            self.atomics.iter().rfind(|(at, _)| *at == psn).map(|&(_, old)| Source::Word(old))
        };
        let Some(source) = source else { return host.count(Counter::Drops, 1) };
        // The requester has gone back to here, and will ask again for whatever follows.
        self.responses.retain(|other| behind(other.psn + mtu.packets(other.left())) >= behind(psn));
        if self.responses.len() < 2 * usize::from(MAX_READS) {
            self.responses.push_back(Response::new(psn, source, true));
        }
    }

    /// Sends what is owed, as far as the link has room.
    pub(crate) fn transmit(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        while !self.responses.is_empty() {
            match self.send_response(qp, host) {
                Sent::Done => {}
                Sent::Later => return,
                Sent::Denied => {
                    // The region went away under the READ, which is then the request that fails.
                    self.report_lost_read(qp, host);
                    self.expected = self.responses[0].psn;
                    self.responses.clear();
                    self.refuse(qp, host, Fault::Access);
                    self.update_ack(qp, host);
                }
            }
        }
        if let Some(header) = self.last_word(qp)
            && host.send(&mut self.route, &header, 0, |_| Ok(())) == Sent::Done
        {
            self.note_said(qp, &header);
        }
    }

    fn send_response(&mut self, qp: &Common, host: &impl Host<Route = R>) -> Sent {
        let response = &mut self.responses[0];
        let (psn, detail, total) = (response.psn, self.mtu as u8, self.messages);
        let mut header = Header { psn, detail, total, ..qp.header(Op::Response, self.peer) };
        let mut len = response.left();
        if len > Mtu::B4096.bytes() {
            len = len
                .min(host.frame_size(&mut self.route, (&header).into()) & !(self.mtu.bytes() - 1));
        }
        header.flags.set(Flags::FIRST, !response.begun);
        header.flags.set(Flags::LAST, len == response.left());
        header.flags.set(Flags::WORD, matches!(response.source, Source::Word(_)));
        let sent = match response.source {
            Source::Memory { at, .. } if is_offer_key(at.key) && len > 0 => {
                host.send_offered(&mut self.route, &header, (at, len as usize))
            }
            _ => host.send(&mut self.route, &header, len as usize, |into| match response.source {
                Source::Memory { .. } if into.is_empty() => Ok(()),
                Source::Memory { domain, at, .. } => {
                    host.read(domain, at, Access::REMOTE_READ, into)
                }
                Source::Word(old) => {
                    into.put(old);
                    Ok(())
                }
            }),
        };
        if sent == Sent::Done {
            response.begun = true;
            response.psn = (response.psn + self.mtu.packets(len)) & MASK_24;
            // A response acknowledges everything up to its own end.
            qp.ack_sent.store(response.psn, Ordering::Relaxed);
            match &mut response.source {
                Source::Memory { at, left, .. } if *left > len => {
                    (at.addr, *left) = (at.addr.wrapping_add(len.into()), *left - len);
                }
                _ => _ = self.responses.pop_front(),
            }
            self.update_ack(qp, host);
        }
        sent
    }

    /// The NAK or the acknowledgement that is owed.
    #[inline]
    fn last_word(&self, qp: &Common) -> Option<Header> {
        let (ack, total) = (qp.ack_due.load(Ordering::Relaxed), self.messages);
        match self.nak {
            Some(nak) => {
                Some(Header { ack, total, detail: nak.encode(), ..qp.header(Op::Nak, self.peer) })
            }
            None if self.repeat_ack || qp.owes_ack() => {
                Some(Header { ack, total, ..qp.header(Op::Ack, self.peer) })
            }
            None => None,
        }
    }

    fn note_said(&mut self, qp: &Common, header: &Header) {
        (self.nak, self.repeat_ack) = (None, false);
        qp.ack_sent.store(header.ack, Ordering::Relaxed);
    }

    /// Gives up the unsent responses, and leaves what is owed before them with the host.
    pub(super) fn say_last_word(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        if !self.responses.is_empty() {
            self.responses.clear();
            self.nak = None;
        }
        if let Some(header) = self.last_word(qp) {
            host.send_eventually(&mut self.route, &header);
            self.note_said(qp, &header);
        }
    }
}

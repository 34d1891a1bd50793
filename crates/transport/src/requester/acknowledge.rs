//! Acknowledgements, NAKs and responses, as they reach the requester (clause 9.7.6).

use cordage_ring::Bytes;

use super::Requester;
use crate::completion::{Opcode, Status};
use crate::frame::{Header, MASK_24, Op, Syndrome};
use crate::host::{Counter, Host};
use crate::queue_pair::Common;

impl<R: Default> Requester<R> {
    /// Handles a response, or the acknowledgement on a request.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        op: Op,
        header: &Header,
        payload: Bytes<'_>,
    ) {
        if !(self.is_running() && self.peer.sent(header) && qp.config.service.is_reliable()) {
            return;
        }
        match op {
            Op::Response => self.take_response(qp, host, header.psn, payload),
            Op::Nak => self.take_nak(qp, host, header),
            _ => match self.widen(header.ack) {
                // A responder acknowledges all that it once carried out while it is still repeating
                // the responses, so this is no sign of another loss.
                Some(psn) if psn <= self.resent => self.advance(qp, host, self.reach(psn)),
                Some(psn) => _ = self.take_ack(qp, host, psn),
                None => {}
            },
        }
        if self.cursor < self.queue.len() {
            self.resume(qp, host);
        }
    }

    #[inline]
    pub(crate) fn is_from_peer(&self, header: &Header) -> bool {
        self.peer.sent(header)
    }

    /// [`Requester::transmit`], kept out of the callers that seldom need it.
    #[inline(never)]
    pub(super) fn resume(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        self.transmit(qp, host);
    }

    /// The full form of a sequence number from `acked` to `sent`. Any other is stale or forged.
    #[inline]
    pub(super) fn widen(&self, psn: u32) -> Option<u64> {
        let wide = self.acked + u64::from(psn.wrapping_sub(self.acked as u32) & MASK_24);
        (wide <= self.sent).then_some(wide)
    }

    /// How far an acknowledgement of everything before `psn` counts: up to the first missing response.
    #[inline]
    pub(super) fn reach(&self, psn: u64) -> u64 {
        if self.reads == 0 {
            return psn;
        }
        let started = (0..self.started).map(|index| &self.queue[index]);
        let missing =
            started.take_while(|work| work.first < psn).find(|work| work.needs_response());
        missing.map_or(psn, |work| work.first.max(self.acked))
    }

    /// Acts on the news that the responder has dealt with everything before `psn`. False if that
    /// shows a response to have been lost, or if the queue pair has failed.
    #[inline(always)]
    fn take_ack(&mut self, qp: &Common, host: &impl Host<Route = R>, psn: u64) -> bool {
        let reach = self.reach(psn);
        self.advance(qp, host, reach);
        if reach < psn && self.is_running() {
            self.recover(qp, host);
        }
        reach == psn && self.is_running()
    }

    #[inline(always)]
    pub(super) fn advance(&mut self, qp: &Common, host: &impl Host<Route = R>, psn: u64) {
        if psn > self.acked {
            (self.acked, self.next) = (psn, self.next.max(psn));
            self.timer.note_progress();
            self.retire(qp, host);
        }
    }

    /// Goes back after a sign of loss. The frames already on their way will show the same loss again.
    #[cold]
    fn recover(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        if self.timer.begin_recovery() {
            self.retry(qp, host);
        }
    }

    /// Goes back to the first unacknowledged sequence number, if a retry is left.
    pub(super) fn retry(&mut self, qp: &Common, host: &impl Host<Route = R>) {
        if !self.timer.spend_retry() {
            return self.fail(qp, host, Status::RetryExceeded);
        }
        host.count(Counter::Retries, 1);
        self.window.iter_mut().for_each(|window| window.note_loss());
        self.rewind();
    }

    fn rewind(&mut self) {
        (self.next, self.asked, self.cursor) = (self.acked, self.acked, 0);
        self.resent = self.sent;
        self.window.iter_mut().for_each(|window| window.rewind());
    }

    #[cold]
    fn take_nak(&mut self, qp: &Common, host: &impl Host<Route = R>, header: &Header) {
        let psn = self.widen(header.ack).filter(|psn| *psn < self.sent);
        let (Some(psn), Some(syndrome)) = (psn, Syndrome::decode(header.detail)) else { return };
        if !self.take_ack(qp, host, psn) {
            return;
        }
        let status = match syndrome {
            Syndrome::Sequence => return self.recover(qp, host),
            Syndrome::NotReady(_) if self.timer.awaits_receiver() => return,
            Syndrome::NotReady(code) if self.timer.await_receiver(host, code) => {
                host.count(Counter::RnrWaits, 1);
                self.report(host, None);
                return self.rewind();
            }
            Syndrome::NotReady(_) => Status::RnrRetryExceeded,
            Syndrome::InvalidRequest => Status::RemoteInvalidRequest,
            Syndrome::Access => Status::RemoteAccess,
            Syndrome::Operation => Status::RemoteOperation,
        };
        self.fail(qp, host, status);
    }

    fn take_response(
        &mut self,
        qp: &Common,
        host: &impl Host<Route = R>,
        psn: u32,
        payload: Bytes<'_>,
    ) {
        let mtu = self.mtu.bytes();
        let packets = self.mtu.packets(payload.len() as u32);
        let Some(end) = self.widen(psn.wrapping_add(packets)).filter(|end| *end > self.acked)
        else {
            return;
        };
        // A repeated response may be cut elsewhere than the first, so its front may be old.
        let fresh = (end - self.acked).min(packets.into());
        if !self.take_ack(qp, host, end - fresh) {
            return;
        }
        let (_, payload) = payload.split((packets - fresh as u32) as usize * mtu as usize);

        let work = &self.queue[0];
        // On a wire, that is how an atomic WRITE is acknowledged.
        if work.opcode == Opcode::AtomicWrite && payload.is_empty() {
            return self.advance(qp, host, end);
        }
        let offset = (self.acked - work.first) as u32 * mtu;
        let expected = (work.len - offset).min(fresh as u32 * mtu);
        if !work.needs_response() || end > work.end || payload.len() != expected as usize {
            return self.fail(qp, host, Status::BadResponse);
        }
        match work.list.scatter(host, qp.config.domain, offset, payload) {
            Ok(()) => self.advance(qp, host, end),
            Err(_) => self.fail(qp, host, Status::LocalProtection),
        }
    }
}

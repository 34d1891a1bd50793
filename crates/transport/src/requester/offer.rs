//! SENDs that are too large for the peer's receives, and that it READs instead.
//!
//! An offer takes one sequence number and one frame, without payload. The peer answers "not ready"
//! until it has read the message, so the usual retries repeat a lost offer, later requests stay behind
//! it, and its acknowledgement says that the buffer is free.

use super::{Requester, Work};
use crate::frame::{Flags, Header, MASK_24, OFFER, offer_key};
use crate::host::{Denied, Host, Sent};
use crate::queue_pair::Common;
use crate::request::{Operation, Remote, SendFlags};

impl Work {
    #[inline(always)]
    pub(super) fn is_offer(&self, qp: &Common) -> bool {
        self.len > qp.terms.largest_send
            && matches!(self.operation, Operation::Send | Operation::SendWithImmediate(_))
    }
}

impl<R: Default> Requester<R> {
    /// Sends the offer at the cursor, whose header is complete but for its flags.
    #[cold]
    pub(super) fn send_offer(&mut self, host: &impl Host<Route = R>, mut header: Header) -> Sent {
        let work = &self.queue[self.cursor];
        header.flags |= Flags::FIRST | Flags::LAST | Flags::ACK_REQUEST;
        header.flags.set(Flags::SOLICITED, work.flags.contains(SendFlags::SOLICITED));
        header.detail = OFFER;
        let sent = host.send(&mut self.route, &header, 0, |_| Ok(()));
        if sent == Sent::Done {
            (self.next, self.asked, self.sent) = (work.end, work.end, self.sent.max(work.end));
        }
        sent
    }

    /// The message on offer in which `len` bytes at `at` lie.
    fn offered(&self, qp: &Common, (at, len): (Remote, usize)) -> Option<&Work> {
        let named =
            |work: &&Work| work.is_offer(qp) && offer_key(work.first as u32 & MASK_24) == at.key;
        let work = (0..self.started).map(|index| &self.queue[index]).find(named)?;
        (at.addr.checked_add(len as u64)? <= work.len.into()).then_some(work)
    }

    pub(crate) fn check_offered(&self, qp: &Common, range: (Remote, usize)) -> Result<(), Denied> {
        self.offered(qp, range).map(drop).ok_or(Denied)
    }

    pub(crate) fn send_offered(
        &self,
        qp: &Common,
        host: &impl Host<Route = R>,
        route: &mut R,
        header: &Header,
        (at, len): (Remote, usize),
    ) -> Sent {
        let Some(work) = self.offered(qp, (at, len)) else { return Sent::Denied };
        host.send(route, header, len, |into| work.gather(qp, host, at.addr as u32, into))
    }
}

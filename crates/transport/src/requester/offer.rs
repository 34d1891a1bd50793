//! SENDs that are too large for the peer's receives, and that it READs instead.
//!
//! An offer takes one sequence number and one frame, without payload. The peer answers "not ready"
//! until it has read the message, so the usual retries repeat a lost offer, later requests stay behind
//! it, and its acknowledgement says that the buffer is free.

use cordage_ring::Space;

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

    /// Checks that `len` bytes at `at` lie in a message that is on offer, and copies them if asked.
    pub(crate) fn read_offered(
        &self,
        qp: &Common,
        host: &impl Host<Route = R>,
        (at, len): (Remote, usize),
        into: Option<Space<'_>>,
    ) -> Result<(), Denied> {
        let named =
            |work: &&Work| work.is_offer(qp) && offer_key(work.first as u32 & MASK_24) == at.key;
        let work = (0..self.started).map(|index| &self.queue[index]).find(named).ok_or(Denied)?;
        let end = at.addr.checked_add(len as u64).ok_or(Denied)?;
        if end > work.len.into() {
            return Err(Denied);
        }
        into.map_or(Ok(()), |into| work.gather(qp, host, at.addr as u32, into))
    }
}

//! Telling the host why a request was not carried out. The checks that refuse it keep no reasons, so
//! the reason is worked out afterwards.

use super::reply::Source;
use super::{Fault, Responder};
use crate::attributes::Service;
use crate::completion::Status;
use crate::frame::{Header, Op};
use crate::host::Host;
use crate::mishap::{Mishap, Objection};
use crate::queue_pair::Common;
use crate::request::{Access, Remote};

impl<R: Default> Responder<R> {
    /// For a frame that was dropped unread.
    #[cold]
    pub(super) fn report_stray(&self, qp: &Common, host: &impl Host<Route = R>, header: &Header) {
        let objection = match qp.config.service {
            _ if !self.state.receives() => Objection::State(self.state),
            Service::Ud => Objection::QueueKey(self.qkey),
            _ => Objection::Stranger(self.peer.lid, self.peer.qp),
        };
        host.mishap(&self.route, Mishap::Refused { header, objection, fatal: false });
    }

    /// For a frame that is about to be refused.
    #[cold]
    pub(super) fn report(
        &self,
        qp: &Common,
        host: &impl Host<Route = R>,
        header: &Header,
        fault: Fault,
    ) {
        let reliable = qp.config.service.is_reliable();
        let fatal = match fault {
            // The requester waits, and says so itself.
            Fault::NotReady if reliable => return,
            Fault::NotReady | Fault::Invalid | Fault::Access => reliable,
            _ => true,
        };
        let objection = self.objection(qp, host, header, fault);
        host.mishap(&self.route, Mishap::Refused { header, objection, fatal });
    }

    /// For the first response, whose memory has gone since its READ was accepted.
    #[cold]
    pub(super) fn report_lost_read(&self, qp: &Common, host: &impl Host<Route = R>) {
        let Source::Memory { domain, at, left } = self.responses[0].source else { return };
        let (source_lid, source_qp) = (self.peer.lid, self.peer.qp);
        let header =
            &Header { source_lid, source_qp, total: left, ..qp.header(Op::Read, self.peer) };
        let objection = Objection::Memory(domain, Access::REMOTE_READ, at, left);
        host.mishap(&self.route, Mishap::Refused { header, objection, fatal: true });
    }

    fn objection(
        &self,
        qp: &Common,
        host: &impl Host<Route = R>,
        header: &Header,
        fault: Fault,
    ) -> Objection<'_> {
        let need = match header.op() {
            Some(Op::Write | Op::AtomicWrite) => Access::REMOTE_WRITE,
            Some(Op::Read) => Access::REMOTE_READ,
            Some(Op::CompareSwap | Op::FetchAdd) => Access::REMOTE_ATOMIC,
            _ => Access::empty(),
        };
        let Ok(domain) = Self::domain(qp, host, header) else { return Objection::NoSharedQueue };
        let (receive, at) = (&self.current, Remote { addr: header.addr, key: header.key });
        let fetches = need.intersects(Access::REMOTE_READ | Access::REMOTE_ATOMIC);
        let is_word = need == Access::REMOTE_ATOMIC || header.op() == Some(Op::AtomicWrite);
        let waiting = self.responses.iter().filter(|response| !response.replayed).count();
        match fault {
            Fault::NotReady => Objection::NoReceive,
            Fault::Overrun => Objection::Overrun,
            Fault::Receive(Status::LocalLength) => Objection::TooLong(receive.id, receive.room),
            Fault::Receive(Status::LocalAccess) if need.is_empty() => Objection::Invalidate,
            Fault::Access | Fault::Receive(Status::LocalAccess) => {
                Objection::Memory(domain, need, at, header.total)
            }
            Fault::Receive(_) => {
                Objection::Buffer(receive.id, receive.domain, receive.list.pieces())
            }
            Fault::Invalid if qp.config.service == Service::Ud => Objection::Malformed,
            Fault::Invalid if !self.access.contains(need) => Objection::Right(need),
            Fault::Invalid if fetches && waiting >= self.max_reads.into() => {
                Objection::TooManyReads(self.max_reads)
            }
            Fault::Invalid if is_word && !header.addr.is_multiple_of(8) => Objection::Misaligned,
            Fault::Invalid if header.detail != self.mtu as u8 => Objection::Mtu(self.mtu),
            Fault::Invalid => Objection::Malformed,
        }
    }
}

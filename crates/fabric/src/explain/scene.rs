//! A mishap as the endpoint sees it, and why a responder refused a request.

use cordage_link::verdict::{Cause, Denial, KeyFault};
use cordage_transport::frame::{Header, Op, UNKNOWN_TOTAL};
use cordage_transport::{Access, Mishap, Mtu, Objection, Remote, Service, Sge, State};

use super::Log;
use super::causes::{self, bytes};
use crate::endpoint::{Endpoint, Peer};
use crate::engine::Pair;
use crate::memory::guarded;

pub(super) const HERE: &str = "this process";

/// A queue pair that has had a mishap, and the peer that its machine last sent to.
pub(crate) struct Scene<'a> {
    pub(crate) endpoint: &'a Endpoint,
    pub(crate) pair: &'a Pair,
    pub(crate) peer: Option<&'a Peer>,
}

impl Scene<'_> {
    #[cold]
    pub(crate) fn report(&self, mishap: Mishap<'_>) {
        match (mishap, Log::explanations()) {
            (Mishap::Refused { header, objection, fatal }, log) if fatal || log.is_some() => {
                let cause = self.cause(header, objection);
                if fatal {
                    self.pair.record().verdict.set(Some(cause));
                }
                // What follows a failure is no news.
                if let Some(log) = log.filter(|_| cause != Cause::State(State::Error)) {
                    log.tell(&self.refusal(header, cause, fatal));
                }
            }
            (Mishap::Failed(attempt, status), Some(log)) => {
                log.tell(&self.failure(attempt, status))
            }
            (Mishap::NotReady(attempt), Some(log)) => {
                self.long_wait(attempt).into_iter().for_each(|sentence| log.tell(&sentence));
            }
            _ => {}
        }
    }

    fn refusal(&self, header: &Header, cause: Cause, fatal: bool) -> String {
        let what = match header.op() {
            Some(Op::Send) => "a SEND",
            Some(Op::Write) => "a WRITE",
            Some(Op::Read) => "a READ",
            _ => "an atomic",
        };
        let size = Some(header.total).filter(|total| *total != UNKNOWN_TOTAL);
        let size = size.map(|total| format!(" of {}", bytes(total))).unwrap_or_default();
        let (number, source) = (self.pair.number(), header.source_qp);
        let (verb, outcome) = if fatal { ("refused", ", and failed") } else { ("dropped", "") };
        let header_too = match (cause, self.pair.service()) {
            (Cause::TooLong { .. }, Service::Ud) => ", of which a datagram's route header takes 40",
            _ => "",
        };
        let why = causes::cause(cause, number, HERE);
        format!(
            "QP {number:#08x} {verb} {what}{size} from QP {source:#08x}{outcome}: {why}{header_too}"
        )
    }

    fn cause(&self, header: &Header, objection: Objection<'_>) -> Cause {
        match objection {
            _ if self.is_doomed(None) && self.pair.record().verdict.get().is_none() => Cause::Rule,
            Objection::State(state) => Cause::State(state),
            Objection::Stranger(lid, qp) => Cause::Stranger { lid, qp },
            Objection::QueueKey(own) => Cause::QueueKey { own, given: header.key },
            Objection::NoReceive => Cause::NoReceive,
            Objection::TooLong(receive, room) => Cause::TooLong { receive, room },
            Objection::Buffer(receive, domain, list) => self
                .first_denial(domain, list, Access::LOCAL_WRITE)
                .map_or(Cause::Malformed, |denial| Cause::Buffer { receive, denial }),
            Objection::Memory(domain, need, at, len) => {
                Cause::Memory(self.denial(domain, at, len, need))
            }
            Objection::Right(need) => Cause::Right(need.bits()),
            Objection::Mtu(own) => {
                let given = Mtu::from_code(header.detail.into()).map_or(0, Mtu::bytes);
                Cause::Mtu { own: own.bytes(), given }
            }
            Objection::Misaligned => Cause::Misaligned(header.addr),
            Objection::TooManyReads(most) => Cause::TooManyReads(most),
            Objection::NoSharedQueue => Cause::NoSharedQueue(header.srq),
            Objection::Invalidate => Cause::Invalidate(header.immediate),
            Objection::Overrun => Cause::Overrun,
            Objection::Malformed => Cause::Malformed,
        }
    }

    /// What is wrong with an access that is known to have failed.
    pub(super) fn denial(&self, domain: u32, at: Remote, len: u32, need: Access) -> Denial {
        let fault = self.endpoint.keys.fault((domain, self.pair.number()), at, len.into(), need);
        Denial { key: at.key, addr: at.addr, len, fault: fault.unwrap_or(KeyFault::Unmapped) }
    }

    /// The first piece of a list that cannot be used.
    pub(super) fn first_denial(&self, domain: u32, list: &[Sge], need: Access) -> Option<Denial> {
        let (scope, write) = ((domain, self.pair.number()), need == Access::LOCAL_WRITE);
        list.iter().filter(|piece| piece.len > 0).find_map(|&Sge { addr, len, key }| {
            // SAFETY: a standing key grants the range.
            let touch = |at: *mut u8| unsafe { guarded::populate(at as u64, len.into(), write) };
            let at = Remote { addr, key };
            self.endpoint.keys.with(scope, at, len as usize, need, touch).err()?;
            Some(self.denial(domain, at, len, need))
        })
    }
}

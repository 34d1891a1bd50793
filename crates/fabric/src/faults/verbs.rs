//! Rules about calls, requests and receives.

use std::sync::atomic::Ordering;

use cordage_fault::{Action, Kind, Op};
use cordage_transport::frame::{self, Header};
use cordage_transport::{Operation, SendRequest, Status, Target};

use super::armed::Event;
use crate::Device;
use crate::endpoint::Endpoint;
use crate::engine::{Pair, Turn};
use crate::error::{Error, Result};

fn op_of(operation: &Operation) -> Op {
    match operation {
        Operation::Write(_) | Operation::WriteWithImmediate(..) => Op::Write,
        Operation::Read(_) => Op::Read,
        Operation::CompareSwap(..) | Operation::FetchAdd(..) | Operation::AtomicWrite(..) => {
            Op::Atomic
        }
        Operation::Bind(_) | Operation::Invalidate(_) => Op::Bind,
        _ => Op::Send,
    }
}

fn peer_lid(pair: &Pair) -> u16 {
    pair.record().peer_lid.load(Ordering::Relaxed) as u16
}

fn posting<'a>(kind: Kind<'a>, pair: &Pair, request: &SendRequest<'_>) -> Event<'a> {
    let lid = match request.target {
        Target::Datagram { address, .. } => address.lid,
        _ => peer_lid(pair),
    };
    Event::new(kind, Some(op_of(&request.operation)), Some(pair.number()), Some(lid))
}

impl Endpoint {
    /// Fails a call if a rule says so.
    #[inline(always)]
    pub(crate) fn enter(&self, call: &'static str, pair: Option<&Pair>) -> Result<()> {
        if self.faults.is_on() { self.enter_under_rules(call, pair) } else { Ok(()) }
    }

    #[cold]
    fn enter_under_rules(&self, call: &str, pair: Option<&Pair>) -> Result<()> {
        self.refuse(Event::new(Kind::Call(call), None, pair.map(Pair::number), pair.map(peer_lid)))
    }

    pub(super) fn refuse(&self, event: Event<'_>) -> Result<()> {
        match self.fire(event) {
            Some((_, Action::Fail(errno))) => Err(Error::Injected(errno)),
            _ => Ok(()),
        }
    }

    pub(super) fn status(&self, event: Event<'_>) -> Option<Status> {
        match self.fire(event) {
            Some((_, Action::Complete(status))) => Some(status),
            _ => None,
        }
    }

    /// Posts all of the requests or none, by the path on which rules can decide their status.
    #[cold]
    pub(crate) fn post_under_rules<'a>(
        &self,
        pair: &Pair,
        requests: impl Iterator<Item = SendRequest<'a>> + Clone,
    ) -> Result<()> {
        let call = |request| self.refuse(posting(Kind::Call("ibv_post_send"), pair, &request));
        let posted = requests.clone().try_for_each(call).and_then(|()| {
            requests.clone().for_each(|request| self.trigger(posting(Kind::Work, pair, &request)));
            self.follow_triggers();
            Ok(pair.machine.post_batch(&Turn::batched(self, pair), requests)?)
        });
        self.send_all();
        posted
    }

    /// The status with which a rule ends a request that is being posted.
    #[cold]
    pub(crate) fn doom_request(&self, pair: &Pair, request: &SendRequest<'_>) -> Option<Status> {
        self.status(posting(Kind::Completion, pair, request))
    }

    /// Whether a rule has a message find no receive.
    #[cold]
    pub(crate) fn withhold_receive(&self, pair: &Pair, header: &Header) -> bool {
        let op = if header.op() == Some(frame::Op::Write) { Op::Write } else { Op::Send };
        let (qp, lid) = (Some(pair.number()), Some(header.source_lid));
        self.fire(Event::new(Kind::Arrival, Some(op), qp, lid)).is_some()
    }

    /// The status with which a rule ends the receive that a message has just taken.
    #[cold]
    pub(crate) fn doom_receive(&self, pair: &Pair, header: &Header) -> Option<Status> {
        let (qp, lid) = (Some(pair.number()), Some(header.source_lid));
        let event = Event::new(Kind::Completion, Some(Op::Receive), qp, lid);
        self.trigger(event);
        self.status(event)
    }
}

impl Device {
    /// Whether its port is up, as it is unless a fault rule has taken it down or killed the device.
    pub fn is_port_up(&self) -> bool {
        let faults = &self.endpoint.faults;
        !(faults.down.load(Ordering::SeqCst) || faults.is_dead())
    }

    /// Counts a call, named as in [`cordage_fault::CALLS`], and returns the error number with which a
    /// rule fails it. `qp` need not be this device's.
    #[doc(hidden)]
    #[inline]
    pub fn injected_errno(&self, call: &str, qp: Option<u32>) -> Option<i32> {
        let endpoint = &self.endpoint;
        if !endpoint.faults.is_on() || self.is_inherited() {
            return None;
        }
        let lid = qp.and_then(|qp| endpoint.pair(qp)).map(|pair| peer_lid(&pair));
        endpoint.refuse(Event::new(Kind::Call(call), None, qp, lid)).err().map(|it| it.errno())
    }
}

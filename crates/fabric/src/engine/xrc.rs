//! Extended reliable connections, whose one target serves the receive queues of several processes.
//!
//! A request goes straight to the process that has its queue. There, a stand-in for the target is built
//! from the target's record. The requester changes process only when all is acknowledged, so the
//! acknowledgement in the record is all the state that the stand-ins have to pass between them.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError, RwLock, Weak};

use cordage_link::EndpointId;
use cordage_transport::{
    Address, Attributes, Capacity, Completion, Config, Lock, Mask, Service, State,
};

use super::completions::NO_RECEIPT;
use super::shared_receives::SharedReceives;
use super::{Pair, Queues, Reporter, Turn};
use crate::endpoint::Endpoint;
use cordage_link::inbox::Connection;

struct StandIn {
    owner: EndpointId,
    /// What it was built from.
    connection: Connection,
    pair: Arc<Pair>,
}

#[derive(Default)]
pub(crate) struct Xrc {
    queues: RwLock<HashMap<u32, Arc<SharedReceives>>>,
    stand_ins: Lock<HashMap<u32, StandIn>>,
}

impl Xrc {
    pub(crate) fn set_queue(&self, number: u32, queue: Option<Arc<SharedReceives>>) {
        let mut queues = self.queues.write().unwrap_or_else(PoisonError::into_inner);
        match queue {
            Some(queue) => queues.insert(number, queue),
            None => queues.remove(&number),
        };
    }

    /// The queue `number`, if it is in the XRC domain `domain`.
    pub(super) fn queue(&self, number: u32, domain: u64) -> Option<Arc<SharedReceives>> {
        let queues = self.queues.read().unwrap_or_else(PoisonError::into_inner);
        queues
            .get(&number)
            .filter(|queue| queue.xrc.as_ref().is_some_and(|xrc| xrc.0 == domain))
            .cloned()
    }

    pub(super) fn complete(
        &self,
        number: u32,
        domain: u64,
        completion: Completion,
        solicited: bool,
    ) -> bool {
        let queue = self.queue(number, domain);
        let completions = queue.as_ref().and_then(|queue| queue.xrc.as_ref());
        completions
            .is_some_and(|(_, completions)| completions.push(completion, NO_RECEIPT, solicited))
    }

    pub(crate) fn stand_in(&self, number: u32) -> Option<Arc<Pair>> {
        self.stand_ins.lock().get(&number).map(|stand_in| stand_in.pair.clone())
    }

    /// Drops the stand-ins for an endpoint that has ended.
    pub(crate) fn forget(&self, owner: EndpointId) {
        self.stand_ins.lock().retain(|_, stand_in| stand_in.owner != owner);
    }
}

impl Endpoint {
    /// The XRC target `number` or a stand-in for it, brought up to date with its record.
    pub(crate) fn xrc_target(&self, number: u32) -> Option<Arc<Pair>> {
        let pair = match self.inbox.record_index(number) {
            Some(_) => self.pair(number).filter(|pair| pair.service() == Service::XrcReceive)?,
            None => self.build_stand_in(number)?,
        };
        let record = pair.record();
        match record.standing_ack() {
            Some(psn) => pair.machine.take_over(psn),
            None if record.connection()?.state == State::Error => pair.force(self, State::Error),
            None => {}
        }
        Some(pair)
    }

    fn build_stand_in(&self, number: u32) -> Option<Arc<Pair>> {
        let owner = self.peer(self.fabric.directory.owner(number)?).ok()??;
        let inbox = match (owner.neighbour.get(), owner.shared_inbox.get()) {
            (Some(door), _) => &door.inbox,
            (None, Some(inbox)) => inbox,
            (None, None) => {
                let inbox = self.fabric.daemon()?.shared_inbox(owner.id).ok()?;
                owner.shared_inbox.get_or_init(|| inbox)
            }
        };
        let index = inbox.record_index(number)?;
        let record = inbox.records().get(index)?;
        let exists = record.number.load(Ordering::Acquire) == number;
        let connection =
            record.connection().filter(|it| exists && it.service == Service::XrcReceive);
        let mut stand_ins = self.xrc.stand_ins.lock();
        let old = stand_ins.remove(&number);
        let connection = connection?;
        let xrc_domain = record.xrc_domain.load(Ordering::Relaxed);
        let still_fits = |StandIn { connection: from, pair, .. }: &StandIn| {
            *from == connection
                && pair.queues.xrc_domain == xrc_domain
                && !pair.has_failed_alone(connection)
        };
        let pair = old.filter(still_fits).map(|old| old.pair).unwrap_or_else(|| {
            let config = Config {
                service: Service::XrcReceive,
                number,
                lid: self.port.lid,
                domain: 0,
                capacity: Capacity::default(),
                signal_all: false,
                shared_receives: true,
            };
            let (queues, events) = (
                Queues { xrc_domain, ..Queues::default() },
                Reporter { queue: Weak::new(), tag: 0 },
            );
            let pair = Arc::new(Pair::new(config, queues, events, (inbox.clone(), index)));
            self.connect_stand_in(&pair, connection);
            pair
        });
        stand_ins.insert(number, StandIn { owner: owner.id, connection, pair: pair.clone() });
        Some(pair)
    }

    fn connect_stand_in(&self, pair: &Pair, connection: Connection) {
        let mut attributes = Attributes::default();
        attributes.port = 1;
        attributes.address = Address::to(pair.record().peer_lid.load(Ordering::Relaxed) as u16);
        (attributes.access, attributes.mtu, attributes.peer_qp) =
            (connection.access, connection.mtu, connection.peer_qp);
        (attributes.rnr_timer, attributes.max_peer_reads) =
            (connection.rnr_timer, connection.max_peer_reads);
        let ack = pair.record().standing_ack();
        attributes.receive_psn = ack.unwrap_or(0);
        let init = (State::Init, Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS);
        let path = Mask::ADDRESS | Mask::MTU | Mask::PEER_QP | Mask::RECEIVE_PSN;
        let rtr = (State::Rtr, path | Mask::MAX_PEER_READS | Mask::RNR_TIMER);
        let steps = [(connection.state != State::Reset).then_some(init), ack.map(|_| rtr)];
        for (state, mask) in steps.into_iter().flatten() {
            attributes.state = state;
            // A record that makes no sense leaves a stand-in that receives nothing.
            let _ = pair.machine.modify(&Turn::new(self, pair), &attributes, mask | Mask::STATE);
        }
    }
}

impl Pair {
    /// Whether a stand-in is in another state than its target, which has been connected afresh.
    fn has_failed_alone(&self, connection: Connection) -> bool {
        connection.state.receives() && !self.machine.query().state.receives()
    }
}

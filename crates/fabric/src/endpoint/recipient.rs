//! Handing a link's frames to the queue pairs that they are for.

use std::sync::Arc;

use cordage_link::EndpointId;
use cordage_link::inbound::Inbound;
use cordage_ring::Bytes;
use cordage_transport::frame::{Header, MULTICAST_QP, OFFER, TOKEN};
use cordage_transport::{Counter, Host, Owed, Service};

use super::Endpoint;
use crate::engine::{Pair, Turn};

/// The queue pair that a link's last frame was for, and what it owes.
#[derive(Default)]
pub(super) struct Recipient {
    pair: Option<Arc<Pair>>,
    pub(super) owed: Owed,
    /// That frame was a small SEND, so the next are likely to be.
    pub(super) sends: bool,
}

impl Recipient {
    #[inline(never)]
    pub(super) fn acknowledge(&mut self, endpoint: &Endpoint) {
        if std::mem::take(&mut self.owed) != Owed::Nothing
            && let Some(pair) = &self.pair
        {
            pair.machine.acknowledge(&Turn::new(endpoint, pair));
        }
    }

    /// The same after a letter. If nobody waits for the acknowledgement, it rings no doorbell.
    pub(super) fn acknowledge_letter(self, endpoint: &Endpoint) {
        if let Some(pair) = self.pair.as_ref().filter(|_| self.owed != Owed::Nothing) {
            let turn = Turn::new(endpoint, pair);
            pair.machine.acknowledge(&if self.owed == Owed::Soon { turn } else { turn.quiet() });
        }
    }

    /// Delivers the small SENDs that are next, up to `MOST`, and returns how many, and what they ask.
    #[inline(never)]
    pub(super) fn take_run<const MOST: usize>(
        &mut self,
        endpoint: &Endpoint,
        link: &mut Inbound,
    ) -> (u32, Owed) {
        let is_heard = |pair: &&Arc<Pair>| pair.is_pinned_to(link.owner) && !pair.is_destroyed();
        let pair = self.pair.as_ref().filter(is_heard).filter(|_| !endpoint.faults.is_on());
        let (Some(pair), Some(mut run)) = (pair, link.run()) else { return (0, Owed::Nothing) };
        let (count, owed) = pair.machine.receive_run::<MOST>(&Turn::new(endpoint, pair), &mut run);
        self.owed = self.owed.max(owed);
        (count as u32, owed)
    }

    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        endpoint: &Endpoint,
        source: EndpointId,
        header: &Header,
        payload: Bytes<'_>,
    ) {
        match endpoint.faults.is_on() {
            false => self.hand_over::<false>(endpoint, source, header, payload),
            true => self.deliver_under_rules(endpoint, source, header, payload),
        }
    }

    /// The peer may not be able to fetch the acknowledgement, so it is sent at once.
    #[cold]
    #[inline(never)]
    fn deliver_under_rules(
        &mut self,
        endpoint: &Endpoint,
        source: EndpointId,
        header: &Header,
        payload: Bytes<'_>,
    ) {
        if endpoint.admit_frame(source, header, payload) {
            self.hand_over::<true>(endpoint, source, header, payload);
            if self.owed == Owed::Soon {
                self.acknowledge(endpoint);
            }
            endpoint.follow_triggers();
        }
    }

    #[inline(always)]
    fn hand_over<const UNDER_RULES: bool>(
        &mut self,
        endpoint: &Endpoint,
        source: EndpointId,
        header: &Header,
        payload: Bytes<'_>,
    ) {
        let same = |pair: &Arc<Pair>| pair.number() == header.qp && !pair.is_destroyed();
        let special = header.service() == Service::XrcSend as u8 || header.detail >= OFFER;
        if special || !self.pair.as_ref().is_some_and(same) {
            self.acknowledge(endpoint);
            if header.qp == MULTICAST_QP {
                return endpoint.deliver_to_group(header, payload);
            }
            self.pair = endpoint.recipient(source, header);
        }
        let Some(pair) = &self.pair else { return };
        let turn = Turn::new(endpoint, pair);
        if header.lid == endpoint.port.lid && pair.hears(endpoint, source) {
            self.owed = self.owed.max(match UNDER_RULES {
                false => pair.machine.receive(&turn, header, payload),
                true => pair.machine.receive_other(&turn, header, payload),
            });
        } else {
            turn.count(Counter::Drops, 1);
        }
    }
}

impl Endpoint {
    #[inline(never)]
    fn recipient(&self, source: EndpointId, header: &Header) -> Option<Arc<Pair>> {
        match header.service() == Service::XrcSend as u8 {
            true => self.xrc_target(header.qp),
            false if header.srq >= TOKEN => self.dialled(source, header),
            false => self.pair(header.qp).filter(|pair| pair.machine.terms().token == 0),
        }
    }
}

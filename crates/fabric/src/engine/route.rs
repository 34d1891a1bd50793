//! A machine's way to its peer.

use std::sync::Arc;

use cordage_transport::{Delivery, Destination, Service};

use super::Pair;
use super::shortcut::{Consent, Streak};
use crate::endpoint::{Endpoint, Peer};
use cordage_link::EndpointId;
use cordage_link::calls::Backlog;

#[derive(Default)]
pub(crate) struct Route {
    /// The last destination, and the endpoint that has it.
    pub(super) to: Option<(Destination, Arc<Peer>)>,
    /// The connected peer's endpoint had ended before it was ever reached.
    orphaned: bool,
    /// How much had been written to the link at the last mark.
    mark: u64,
    /// The sequence number that was overdue when the daemon was last asked, and its answer.
    overdue: Option<Box<(u64, Backlog)>>,
    pub(super) streak: Streak,
    pub(super) consent: Option<Consent>,
    /// The members that have been given the multicast datagram now being sent.
    pub(super) served: Vec<EndpointId>,
}

impl Route {
    pub(crate) fn peer(&self) -> Option<&Peer> {
        self.to.as_ref().map(|(_, peer)| &**peer)
    }

    /// The endpoint that frames for `to` go to; `None` if they are to be lost.
    #[inline(always)]
    pub(super) fn resolve(
        &mut self,
        endpoint: &Endpoint,
        pair: &Pair,
        to: Destination,
    ) -> Option<&Peer> {
        if !self.to.as_ref().is_some_and(|(last, peer)| *last == to && !peer.is_gone()) {
            self.look_up(endpoint, pair, to)?;
        }
        self.peer()
    }

    #[inline(never)]
    fn look_up(&mut self, endpoint: &Endpoint, pair: &Pair, to: Destination) -> Option<()> {
        self.consent = None;
        let id = owner(endpoint, pair, to)?;
        let peer = match self.to.take() {
            Some((_, peer)) if peer.id == id && !peer.is_gone() => Some(peer),
            _ if pair.dial.is_some() => endpoint.write_to(id).ok()?,
            _ => endpoint.reach(id).ok()?,
        };
        self.orphaned = peer.is_none();
        // Queue pair numbers are the directory's, so the number may be in use behind another port.
        self.to = Some((to, peer.filter(|peer| peer.lid == to.lid)?));
        Some(())
    }

    pub(super) fn leads_to(&self, endpoint: &Endpoint, pair: &Pair, to: Destination) -> bool {
        self.peer().map(|peer| peer.id) == owner(endpoint, pair, to)
    }

    pub(super) fn mark(&mut self) {
        self.mark = self.peer().map_or(0, |peer| {
            let link = &mut peer.sending.lock().link;
            link.mail().into_iter().for_each(|mail| mail.insist());
            link.progress().0
        });
    }

    pub(super) fn is_held(&mut self, endpoint: &Endpoint, awaited: u64) -> bool {
        let peer = self.peer().filter(|_| endpoint.fabric.daemon().is_some());
        let Some(backlog) = peer.map(|peer| endpoint.backlog_with(peer)) else { return false };
        let earlier = self.overdue.replace(Box::new((awaited, backlog)));
        backlog.may_hold(earlier.filter(|it| it.0 == awaited).map(|it| it.1))
    }

    pub(super) fn delivery(&self, endpoint: &Endpoint) -> Delivery {
        match self.peer() {
            None if self.orphaned => Delivery::Gone,
            None => Delivery::Over,
            Some(peer) if peer.is_gone() => Delivery::Gone,
            Some(peer) if peer.has_stopped() => {
                endpoint.mourn();
                Delivery::Pending
            }
            Some(peer) if peer.sending.lock().link.progress().1 < self.mark => Delivery::Pending,
            Some(_) => Delivery::Over,
        }
    }
}

fn owner(endpoint: &Endpoint, pair: &Pair, to: Destination) -> Option<EndpointId> {
    match pair.service() {
        Service::Ud => endpoint.owner_at(to.lid, to.qp),
        // A request for a queue that nobody has goes to the target's own process, which refuses it.
        _ => endpoint.owner_at(to.lid, to.srq).or_else(|| pair.pin(endpoint, to.qp)),
    }
}

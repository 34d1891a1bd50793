//! A queue pair, as its endpoint holds it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};

use cordage_ring::{Segment, prefetch};
use cordage_transport::{Attributes, Config, Lock, Mask, Operation, QueuePair, Service, State};

use super::completions::Completions;
use super::dial::Dial;
use super::route::Route;
use super::shared_receives::SharedReceives;
use super::{AsyncEvent, Reporter, Turn};
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::explain::Memo;
use cordage_link::EndpointId;
use cordage_link::inbox::{Inbox, Record};

/// The queues that a queue pair uses.
#[derive(Default)]
pub(crate) struct Queues {
    pub(crate) sends: Option<Arc<Completions>>,
    pub(crate) receives: Option<Arc<Completions>>,
    pub(crate) shared: Option<Arc<SharedReceives>>,
    pub(crate) xrc_domain: u64,
}

pub(crate) struct Pair {
    pub(crate) machine: QueuePair<Route>,
    pub(super) queues: Queues,
    pub(super) events: Reporter<AsyncEvent>,
    /// Where its record is. A stand-in for another endpoint's XRC target has that endpoint's.
    pub(super) inbox: Arc<Segment<Inbox>>,
    index: usize,
    /// Its place in its send completions' receipts, and the count that they bring up to date.
    pub(super) sender: u32,
    pub(super) reaped: Arc<AtomicU32>,
    /// The endpoint that had the peer's number when it was first looked up. If that one ends, the
    /// number's next owner is a stranger.
    pub(super) pinned: AtomicU32,
    /// The endpoint for whose link it is in line, or zero.
    pub(crate) queued_on: AtomicU32,
    pub(crate) requests_first: AtomicBool,
    /// The time of its timer, or zero.
    pub(crate) due: AtomicU64,
    /// Where its next SEND is likely to be written, and how far our view of the peer's memory last was
    /// from the peer's addresses. They are only for prefetching.
    pub(super) next_line: AtomicUsize,
    pub(super) view_offset: AtomicUsize,
    /// Its public handles. Only an XRC target has several.
    pub(crate) handles: AtomicU32,
    destroyed: AtomicBool,
    pub(crate) memo: Lock<Option<Box<Memo>>>,
    /// What it has if a port is at either end.
    pub(super) dial: Option<Box<Dial>>,
}

impl Pair {
    pub(super) fn new(
        config: Config,
        queues: Queues,
        events: Reporter<AsyncEvent>,
        (inbox, index): (Arc<Segment<Inbox>>, usize),
    ) -> Self {
        let reaped = Arc::new(AtomicU32::new(0));
        Self {
            machine: QueuePair::new(config),
            sender: queues.sends.as_ref().map_or(0, |sends| sends.add_sender(reaped.clone())),
            queues,
            events,
            inbox,
            index,
            reaped,
            pinned: 0.into(),
            queued_on: 0.into(),
            requests_first: false.into(),
            due: 0.into(),
            next_line: 0.into(),
            view_offset: 0.into(),
            handles: 1.into(),
            destroyed: false.into(),
            memo: Lock::default(),
            dial: None,
        }
    }

    /// Makes a queue pair of this endpoint's, whose number replaces the one in `config`.
    pub(crate) fn create(
        endpoint: &Endpoint,
        config: Config,
        queues: Queues,
        events: Reporter<AsyncEvent>,
    ) -> Result<Arc<Self>> {
        let (number, index) = endpoint.new_number()?;
        let place = (endpoint.inbox.clone(), index);
        Ok(Self::new(Config { number, ..config }, queues, events, place).install(endpoint))
    }

    /// Fills in its record, and lets frames find it.
    pub(super) fn install(self, endpoint: &Endpoint) -> Arc<Self> {
        let (config, index) = (*self.machine.config(), self.index);
        let pair = Arc::new(self);
        let record = pair.record();
        record.domain.store(config.domain, Ordering::Relaxed);
        record.verdict.set(None);
        record.xrc_domain.store(pair.queues.xrc_domain, Ordering::Relaxed);
        record.show(config.service, &Attributes::default());
        record.number.store(config.number, Ordering::Release);
        endpoint.numbers.set(index, Some(pair.clone()));
        pair
    }

    #[inline]
    pub(crate) fn number(&self) -> u32 {
        self.machine.config().number
    }

    #[inline]
    pub(crate) fn service(&self) -> Service {
        self.machine.config().service
    }

    #[inline]
    pub(crate) fn record(&self) -> &Record {
        &self.inbox.records[self.index]
    }

    #[inline]
    pub(crate) fn is_destroyed(&self) -> bool {
        self.destroyed.load(Ordering::Relaxed)
    }

    /// Whether it is still running, and has a success that the program has yet to poll.
    pub(crate) fn has_unpolled_success(&self) -> bool {
        let mut queues = [&self.queues.sends, &self.queues.receives].into_iter().flatten();
        self.record().connection().is_some_and(|it| it.state != State::Error)
            && queues.any(|queue| queue.has_success_of(self.number()))
    }

    pub(crate) fn is_stand_in(&self, endpoint: &Endpoint) -> bool {
        !Arc::ptr_eq(&self.inbox, &endpoint.inbox)
    }

    /// Starts taking the line that a request is likely to write from the peer that polls it, so that
    /// this overlaps the request's checks.
    #[inline(always)]
    pub(crate) fn aim(&self, operation: &Operation) {
        let line = match operation {
            Operation::Send => self.next_line.load(Ordering::Relaxed),
            Operation::Write(at) => match self.view_offset.load(Ordering::Relaxed) {
                0 => return,
                offset => offset.wrapping_add(at.addr as usize),
            },
            _ => return,
        };
        prefetch::<true>(line as *const u8);
    }

    /// Whether a frame from `source` can be from its peer.
    #[inline]
    pub(crate) fn hears(&self, endpoint: &Endpoint, source: EndpointId) -> bool {
        // Any process of an XRC domain answers for its target.
        self.is_pinned_to(source)
            || matches!(self.service(), Service::Ud | Service::XrcSend)
            || self
                .record()
                .connection()
                .is_some_and(|to| self.pin(endpoint, to.peer_qp) == Some(source))
    }

    #[inline(always)]
    pub(crate) fn is_pinned_to(&self, endpoint: EndpointId) -> bool {
        self.pinned.load(Ordering::Relaxed) == endpoint.get()
    }

    /// The endpoint of the connected peer, whose number is `peer_qp`.
    pub(super) fn pin(&self, endpoint: &Endpoint, peer_qp: u32) -> Option<EndpointId> {
        EndpointId::new(self.pinned.load(Ordering::Relaxed)).or_else(|| {
            let lid = self.record().peer_lid.load(Ordering::Relaxed) as u16;
            let owner = endpoint.owner_at(lid, peer_qp)?;
            self.pinned.store(owner.get(), Ordering::Relaxed);
            Some(owner)
        })
    }

    pub(crate) fn modify(
        &self,
        endpoint: &Endpoint,
        attributes: &Attributes,
        mask: Mask,
    ) -> Result<()> {
        if !(mask.contains(Mask::STATE) && matches!(attributes.state, State::Reset | State::Error))
        {
            endpoint.check_usable()?;
        }
        if self.dial.is_some() && mask.contains(Mask::STATE) && attributes.state == State::Reset {
            return Err(Error::invalid(
                "a queue pair that was connected to a port cannot be reset",
            ));
        }
        let attributes = &endpoint.fit_to_wire(*attributes, mask)?;
        if mask.contains(Mask::PEER_QP) {
            // Now is when the caller can be told that the fabric has no room for the connection.
            let owner = endpoint.owner_at(attributes.address.lid, attributes.peer_qp);
            owner.map(|owner| endpoint.reach(owner)).transpose()?;
        }
        let modified = self.machine.modify(&Turn::new(endpoint, self), attributes, mask);
        endpoint.send_backlog();
        Ok(modified?)
    }

    /// Moves to a state that needs no attributes, if it can be reached.
    pub(crate) fn force(&self, endpoint: &Endpoint, state: State) {
        let mut attributes = Attributes::default();
        attributes.state = state;
        let _ = self.machine.modify(&Turn::new(endpoint, self), &attributes, Mask::STATE);
    }

    /// Ends it. Nothing touches its buffers, and nothing reports it, once this has returned.
    pub(crate) fn destroy(&self, endpoint: &Endpoint) {
        endpoint.leave_groups(self);
        self.force(endpoint, State::Reset);
        self.destroyed.store(true, Ordering::Relaxed);
        self.record().number.store(0, Ordering::Release);
        endpoint.inbox.head.retired.absorb(&self.record().counts);
        self.record().latency.clear();
        if let Some(sends) = &self.queues.sends {
            sends.remove_sender(self.sender);
        }
        self.events
            .retract(|event, tag| matches!(event, AsyncEvent::QueuePair(of, _) if *of == tag));
        endpoint.release_number(self.index);
    }
}

//! Queue pairs.

use std::sync::{Arc, OnceLock};

use cordage_transport::{
    Access, Address, Attributes, Capacity, Config, Gid, MAX_READS, Mask, Refusal, SendRequest,
    Service, Sge, State,
};

use super::{CompletionQueue, Device, Hold, ProtectionDomain, SharedReceiveQueue, handle};
use super::{completion, device::Domain, shared_receive};
use crate::dial::Dormant;
use crate::endpoint::Endpoint;
use crate::engine::{Pair, Queues, Turn};
use crate::error::{Error, Result};
use crate::limits::{MAX_INLINE, MAX_PIECES, MAX_REQUESTS};

/// What a queue pair is made with.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QueuePairOptions<'a> {
    /// Its type. An [`XrcDomain`](crate::XrcDomain) makes [`Service::XrcReceive`].
    pub service: Service,
    /// Where its sends complete.
    pub sends: &'a CompletionQueue,
    /// Where its receives complete.
    pub receives: &'a CompletionQueue,
    /// Where its receives come from, if not from a queue of its own.
    pub shared: Option<&'a SharedReceiveQueue>,
    /// The sizes of its queues.
    pub capacity: Capacity,
    /// Whether every send request is signalled.
    pub signal_all: bool,
    /// What its events carry.
    pub tag: u64,
}

impl<'a> QueuePairOptions<'a> {
    /// Queues of 128 requests with 4 pieces or 64 inline bytes each, which complete on one queue.
    pub fn new(service: Service, completions: &'a CompletionQueue) -> Self {
        let capacity =
            Capacity { sends: 128, receives: 128, send_pieces: 4, receive_pieces: 4, inline: 64 };
        Self {
            service,
            sends: completions,
            receives: completions,
            shared: None,
            capacity,
            signal_all: false,
            tag: 0,
        }
    }
}

/// A queue pair. Dropping it discards its requests and its unpolled completions, and nothing touches
/// their buffers afterwards.
pub struct QueuePair {
    /// One that was connected to a port has none until it is first used.
    pair: OnceLock<Arc<Pair>>,
    dormant: Option<Box<Dormant>>,
    pub(crate) device: Device,
    _holds: Box<[Hold]>,
}

handle!(QueuePair);

/// Options that have been checked, and what they name.
pub(crate) struct Recipe {
    domain: Arc<Domain>,
    sends: Arc<completion::Queue>,
    receives: Arc<completion::Queue>,
    shared: Option<Arc<shared_receive::Queue>>,
    capacity: Capacity,
    service: Service,
    signal_all: bool,
    pub(crate) tag: u64,
}

impl Recipe {
    pub(crate) fn config(&self) -> Config {
        Config {
            service: self.service,
            number: 0,
            lid: self.domain.device.port().lid,
            domain: self.domain.id,
            capacity: self.capacity,
            signal_all: self.signal_all,
            shared_receives: self.shared.is_some(),
        }
    }

    pub(crate) fn queues(&self) -> Queues {
        Queues {
            sends: Some(self.sends.completions.clone()),
            receives: Some(self.receives.completions.clone()),
            shared: self.shared.as_ref().map(|shared| shared.receives.clone()),
            xrc_domain: 0,
        }
    }
}

impl ProtectionDomain {
    /// Makes a queue pair in the reset state.
    pub fn queue_pair(&self, options: &QueuePairOptions<'_>) -> Result<QueuePair> {
        let (device, recipe) = (self.device(), self.recipe(options)?);
        let events = device.reporter(recipe.tag);
        let pair = Pair::create(&device.endpoint, recipe.config(), recipe.queues(), events)?;
        let mut holds: Vec<Hold> = vec![recipe.domain, recipe.sends, recipe.receives];
        holds.extend(recipe.shared.map(|shared| shared as Hold));
        Ok(QueuePair::of(pair, device.clone(), holds))
    }

    #[inline]
    pub(crate) fn recipe(&self, options: &QueuePairOptions<'_>) -> Result<Recipe> {
        let QueuePairOptions { service, sends, receives, shared, mut capacity, signal_all, tag } =
            *options;
        let (device, shared) = (self.device(), shared.map(|shared| &shared.0));
        let others = [&sends.0.device, &receives.0.device]
            .into_iter()
            .chain(shared.map(|shared| &shared.device));
        others.into_iter().try_for_each(|other| device.check_same(other))?;
        if service == Service::XrcReceive
            || shared.is_some_and(|shared| shared.receives.xrc.is_some())
        {
            return Err(Error::invalid("XRC receives go through an XRC domain's targets"));
        }
        if service == Service::XrcSend {
            device.endpoint.check_infiniband("XRC on RoCE")?;
        }
        if shared.is_some() || service == Service::XrcSend {
            (capacity.receives, capacity.receive_pieces) = (0, 0);
        }
        if capacity.sends.max(capacity.receives) > MAX_REQUESTS
            || capacity.send_pieces.max(capacity.receive_pieces) > MAX_PIECES
            || capacity.inline > MAX_INLINE
        {
            return Err(Error::invalid(
                "a queue has at most 32,768 requests, of 32 pieces or 1,024 inline bytes",
            ));
        }
        Ok(Recipe {
            domain: self.0.clone(),
            sends: sends.0.clone(),
            receives: receives.0.clone(),
            shared: shared.cloned(),
            capacity,
            service,
            signal_all,
            tag,
        })
    }
}

impl QueuePair {
    pub(crate) fn of(pair: Arc<Pair>, device: Device, holds: Vec<Hold>) -> Self {
        Self { pair: pair.into(), dormant: None, device, _holds: holds.into() }
    }

    #[inline]
    pub(crate) fn dormant(device: Device, dormant: Box<Dormant>) -> Self {
        Self { pair: OnceLock::new(), dormant: Some(dormant), device, _holds: Box::default() }
    }

    /// The caller has [checked](crate::endpoint::Endpoint::check) the endpoint.
    #[inline(always)]
    fn pair(&self) -> Result<&Arc<Pair>> {
        match (self.pair.get(), &self.dormant) {
            (Some(pair), _) => Ok(pair),
            (None, dormant) => {
                dormant.as_ref().expect("it is one or the other").wake(&self.device, &self.pair)
            }
        }
    }

    fn config(&self) -> Config {
        match &self.dormant {
            Some(dormant) => Config { number: dormant.number, ..dormant.recipe.config() },
            None => *self.pair.get().expect("it is one or the other").machine.config(),
        }
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.config().number
    }

    /// The sizes of its queues.
    pub fn capacity(&self) -> Capacity {
        self.config().capacity
    }

    /// Its attributes now.
    pub fn query(&self) -> Result<Attributes> {
        let endpoint = &self.device.endpoint;
        endpoint.check()?;
        if self.config().service == Service::XrcReceive {
            let target = endpoint.xrc_target(self.number());
            return Ok(target
                .ok_or(Error::invalid("the target's own process has ended it"))?
                .machine
                .query());
        }
        Ok(self.pair()?.machine.query())
    }

    /// Sets the attributes that `mask` selects, all or none.
    pub fn modify(&self, attributes: &Attributes, mask: Mask) -> Result<()> {
        let endpoint = &self.device.endpoint;
        endpoint.check()?;
        if self.pair()?.is_stand_in(endpoint) {
            return Err(Refusal::Unsupported("modifying another process's XRC target").into());
        }
        self.pair()?.modify(endpoint, attributes, mask)
    }

    /// Takes a new connected queue pair to the ready-to-send state, with every remote right, sequence
    /// numbers from zero and patient retries. The peer must do the same.
    pub fn connect(&self, lid: u16, peer_qp: u32) -> Result<()> {
        let mut to = Attributes::default();
        (to.port, to.access, to.address, to.peer_qp) =
            (1, Access::REMOTE, Address::to(lid), peer_qp);
        (to.max_reads, to.max_peer_reads) = (MAX_READS, MAX_READS);
        (to.timeout, to.retries, to.rnr_retries, to.rnr_timer) = (14, 7, 7, 7);
        let reliable =
            |mask| if self.config().service.is_reliable() { mask } else { Mask::empty() };
        let path = Mask::ADDRESS | Mask::MTU | Mask::PEER_QP | Mask::RECEIVE_PSN;
        let retries = Mask::TIMEOUT | Mask::RETRIES | Mask::RNR_RETRIES | Mask::MAX_READS;
        self.start(
            to,
            [
                Mask::ACCESS,
                path | reliable(Mask::MAX_PEER_READS | Mask::RNR_TIMER),
                reliable(retries),
            ],
        )
    }

    /// Takes a new datagram queue pair to the ready-to-send state, with the key that senders must give.
    pub fn listen(&self, qkey: u32) -> Result<()> {
        let mut to = Attributes::default();
        (to.port, to.qkey) = (1, qkey);
        self.start(to, [Mask::QKEY, Mask::empty(), Mask::empty()])
    }

    fn start(&self, mut to: Attributes, [init, rtr, rts]: [Mask; 3]) -> Result<()> {
        let steps = [
            (State::Init, init | Mask::PKEY_INDEX | Mask::PORT),
            (State::Rtr, rtr),
            (State::Rts, rts | Mask::SEND_PSN),
        ];
        steps.into_iter().try_for_each(|(state, mask)| {
            to.state = state;
            self.modify(&to, mask | Mask::STATE)
        })
    }

    /// Queues a send request.
    #[inline(always)]
    pub fn post_send(&self, request: &SendRequest<'_>) -> Result<()> {
        let endpoint = &**self.device.endpoint;
        endpoint.check()?;
        let pair = self.pair()?;
        if endpoint.faults.is_on() {
            return endpoint.post_under_rules(pair, std::iter::once(*request));
        }
        let posted = pair.machine.post_send(&Turn::new(endpoint, pair), request);
        endpoint.send_backlog();
        Ok(posted?)
    }

    /// The same if that is only a copy, for a caller that keeps the rest out of its straight path. False
    /// has done nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_post_send(&self, request: &SendRequest<'_>) -> bool {
        let Some((endpoint, pair)) = self.undisturbed() else { return false };
        pair.aim(&request.operation);
        let posted = pair.machine.try_post_send(&Turn::new(endpoint, pair), request);
        if posted {
            endpoint.send_backlog();
        }
        posted
    }

    /// The same for [`QueuePair::post_receive`].
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_post_receive(&self, id: u64, piece: Sge) -> bool {
        let Some((_, pair)) = self.undisturbed() else { return false };
        pair.machine.try_post_receive(id, piece)
    }

    /// Its parts, if it has been made and its endpoint is [undisturbed](Endpoint::is_undisturbed).
    #[inline(always)]
    fn undisturbed(&self) -> Option<(&Endpoint, &Pair)> {
        let (endpoint, pair) = (&**self.device.endpoint, self.pair.get()?);
        endpoint.is_undisturbed().then_some((endpoint, pair))
    }

    /// Queues a send request as part of a list. It may wait for [`QueuePair::flush_sends`], or for a
    /// poll.
    #[inline]
    pub fn post_send_more(&self, request: &SendRequest<'_>) -> Result<()> {
        let endpoint = &**self.device.endpoint;
        endpoint.check()?;
        let pair = self.pair()?;
        if endpoint.faults.is_on() {
            return endpoint.post_under_rules(pair, std::iter::once(*request));
        }
        let posted = pair.machine.post_send(&Turn::batched(endpoint, pair), request);
        if posted.is_err() {
            endpoint.flush_batches();
        }
        endpoint.send_backlog();
        Ok(posted?)
    }

    /// Ends a list: sends what [`QueuePair::post_send_more`] has left waiting.
    #[inline]
    pub fn flush_sends(&self) {
        if !self.device.is_inherited() {
            self.device.endpoint.send_all();
        }
    }

    /// Queues all of the send requests or none, with no other thread's in between.
    pub fn post_batch<'a>(
        &self,
        requests: impl Iterator<Item = SendRequest<'a>> + Clone,
    ) -> Result<()> {
        let endpoint = &**self.device.endpoint;
        endpoint.check()?;
        let pair = self.pair()?;
        if endpoint.faults.is_on() {
            return endpoint.post_under_rules(pair, requests);
        }
        let posted = pair.machine.post_batch(&Turn::batched(endpoint, pair), requests);
        endpoint.send_all();
        Ok(posted?)
    }

    /// Queues a receive.
    #[inline(always)]
    pub fn post_receive(&self, id: u64, list: &[Sge]) -> Result<()> {
        let endpoint = &**self.device.endpoint;
        endpoint.check()?;
        let pair = self.pair()?;
        endpoint.enter("ibv_post_recv", Some(pair))?;
        Ok(pair.machine.post_receive(&Turn::new(endpoint, pair), id, list)?)
    }

    /// Has a datagram queue pair receive what is sent to a multicast group. Joining twice is joining once.
    pub fn join(&self, group: Gid) -> Result<()> {
        self.device.endpoint.check()?;
        self.device.endpoint.join_group(self.pair()?, group)
    }

    /// The reverse of [`QueuePair::join`].
    pub fn leave(&self, group: Gid) -> Result<()> {
        self.device.endpoint.check()?;
        let left = self.device.endpoint.leave(self.pair()?, |gid| gid == group);
        if left { Ok(()) } else { Err(Error::invalid("the queue pair is not in that group")) }
    }

    /// Whether it is in a multicast group. Dropping it leaves them all.
    pub fn is_in_use(&self) -> bool {
        let pair = self.pair.get().filter(|_| !self.device.is_inherited());
        pair.is_some_and(|pair| self.device.endpoint.is_in_group(pair))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let endpoint = &self.device.endpoint;
        match (self.pair.get(), &self.dormant) {
            _ if endpoint.check().is_err() => {}
            (Some(pair), _) if !pair.is_stand_in(endpoint) => pair.release(endpoint),
            (None, Some(dormant)) => endpoint.release_number(dormant.index as usize),
            _ => {}
        }
    }
}

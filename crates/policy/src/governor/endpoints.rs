//! Endpoints: their slots, blocks, quotas, states and modes.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::{Endpoint, Governor, Identity, Refusal, Seat, State, Traffic};
use crate::config::{self, Mode};
use crate::tables::{BLOCK_SHIFT, Occupant, SLOTS, Tables};

/// The most blocks of one endpoint.
const MAX_BLOCKS: usize = 128;

impl<T: Deref<Target = Tables>> Governor<T> {
    /// Gives a client's endpoint a slot. `id` is its number on the fabric, and `lid` the port that its
    /// frames must come from.
    pub fn admit(
        &mut self,
        now: u64,
        identity: &Identity,
        id: u32,
        lid: u16,
    ) -> Result<Seat, Refusal> {
        if id == 0 || self.endpoints.values().any(|endpoint| endpoint.id == id) {
            return Err(Refusal::Taken("endpoint id"));
        }
        // In rotation, so that a frame in flight is not counted to the slot's next holder.
        let slot = (0..SLOTS as u32)
            .map(|step| (self.next_slot + step) % SLOTS as u32)
            .find(|slot| !self.endpoints.contains_key(slot))
            .ok_or(Refusal::Full { what: "endpoints", limit: SLOTS })?;
        let index = self.identify(now, identity)?;
        // A quota of endpoints is for this host's processes.
        let is_remote = |identity: &Identity| matches!(identity, Identity::Remote(_));
        let own =
            self.endpoints.values().filter(|it| it.tenant == index && !is_remote(&it.identity));
        let held = own.count() as u64;
        let tenant = self.tenant_mut(index);
        if tenant.state == State::CutOff {
            return Err(Refusal::CutOff(tenant.policy.name.clone()));
        }
        let limit = tenant.policy.max_endpoints.unwrap_or(u64::MAX);
        if held >= limit && !is_remote(identity) {
            let tenant = tenant.policy.name.clone();
            return Err(Refusal::Quota { tenant, what: "endpoints", limit, held });
        }
        tenant.endpoints += 1;
        if tenant.endpoints == 1 {
            self.divide(now);
        }
        let endpoint = Endpoint {
            id,
            lid,
            identity: identity.clone(),
            tenant: index,
            state: State::Running,
            evicted: false,
            blocks: Vec::new(),
            baseline: Traffic::read(&self.tables.counters[slot as usize]),
        };
        self.endpoints.insert(slot, endpoint);
        self.next_slot = slot + 1;
        self.publish_endpoint(slot);
        Ok(Seat { slot, id })
    }

    /// Frees an endpoint's slot and its blocks. From then on its frames are dropped, so the relay
    /// drains them first. Releasing it again does nothing.
    pub fn release(&mut self, now: u64, seat: Seat) {
        let Ok(endpoint) = self.endpoint(seat) else { return };
        self.tables.endpoints[seat.slot as usize].store(0, Release);
        for block in &endpoint.blocks {
            self.tables.blocks[*block as usize].store(0, Release);
        }
        self.leave(seat.slot);
        self.endpoints.remove(&seat.slot);
        self.divide(now);
    }

    /// Lets an endpoint send from the queue pair numbers of a block.
    pub fn grant_block(&mut self, seat: Seat, block: u32) -> Result<(), Refusal> {
        let endpoint = self.endpoint(seat)?;
        // Freed numbers rest before they are used again, so a quota needs a block to spare.
        let quota = self.tenant(endpoint.tenant).policy.max_queue_pairs;
        let limit =
            quota.map_or(MAX_BLOCKS, |most| MAX_BLOCKS.min((most >> BLOCK_SHIFT) as usize + 2));
        if endpoint.blocks.len() >= limit {
            return Err(Refusal::Full { what: "blocks of queue pair numbers", limit });
        }
        let word = self.tables.blocks.get(block as usize).filter(|word| word.load(Relaxed) == 0);
        word.ok_or(Refusal::Taken("block of queue pair numbers"))?.store(seat.slot + 1, Release);
        self.endpoint_mut(seat)?.blocks.push(block);
        Ok(())
    }

    /// Suspends, resumes or cuts off one endpoint. Its tenant's state holds as well.
    pub fn set_endpoint_state(&mut self, seat: Seat, state: State) -> Result<(), Refusal> {
        let endpoint = self.endpoint_mut(seat)?;
        if endpoint.evicted && state != State::CutOff {
            return Err(Refusal::Evicted);
        }
        endpoint.state = state;
        self.publish_endpoint(seat.slot);
        Ok(())
    }

    /// The stricter of an endpoint's own state and its tenant's.
    pub fn state(&self, seat: Seat) -> Result<State, Refusal> {
        let endpoint = self.endpoint(seat)?;
        Ok(endpoint.state.max(self.tenant(endpoint.tenant).effective_state()))
    }

    /// The index and the policy of an endpoint's tenant.
    pub fn tenant_of(&self, seat: Seat) -> Result<(u8, &config::Tenant), Refusal> {
        let index = self.endpoint(seat)?.tenant;
        Ok((index as u8, &self.tenant(index).policy))
    }

    /// Whether policy lets an endpoint send in a mode now. [`Mode::Direct`] is only ever for frames
    /// within its tenant.
    pub fn permits(&self, seat: Seat, mode: Mode) -> Result<(), Refusal> {
        let (_, policy) = self.tenant_of(seat)?;
        let why = match (mode, self.state(seat)?) {
            (Mode::Direct, State::Suspended) => Some("the endpoint is suspended"),
            (Mode::Direct, State::CutOff) => Some("the endpoint is cut off"),
            _ => self.config.objection(policy, mode),
        };
        why.map_or(Ok(()), |why| Err(Refusal::Mode { tenant: policy.name.clone(), mode, why }))
    }

    /// Whether frames of any kind may flow between two endpoints, so that a link is worth making.
    pub fn may_meet(&self, one: Seat, other: Seat) -> bool {
        let (Ok((one, _)), Ok((other, _))) = (self.tenant_of(one), self.tenant_of(other)) else {
            return false;
        };
        let reach =
            |from: u8, to: u8| self.tables.reach[usize::from(from)][usize::from(to)].load(Relaxed);
        reach(one, other) | reach(other, one) != 0
    }

    pub(super) fn publish_endpoint(&self, slot: u32) {
        let Endpoint { id, lid, tenant, state, .. } = self.endpoints[&slot];
        let occupant = Occupant { id, lid, tenant: tenant as u8, state: state as u8 };
        self.tables.endpoints[slot as usize].store(occupant.pack(), Release);
    }

    /// Hands an endpoint to a tenant that already counts it, whatever that tenant's quotas.
    pub(super) fn move_endpoint(&mut self, slot: u32, index: usize) {
        let sanction = self.tenant(self.endpoints[&slot].tenant).state;
        let baseline = self.leave(slot);
        let Some(endpoint) = self.endpoints.get_mut(&slot) else { return };
        (endpoint.tenant, endpoint.baseline) = (index, baseline);
        endpoint.state = endpoint.state.max(sanction);
        self.publish_endpoint(slot);
    }

    /// Settles an endpoint's account with its tenant, and returns the counters that were read.
    fn leave(&mut self, slot: u32) -> Traffic {
        let Endpoint { tenant: index, baseline, .. } = self.endpoints[&slot];
        let counters = Traffic::read(&self.tables.counters[slot as usize]);
        let tenant = self.tenant_mut(index);
        tenant.retired = tenant.retired.plus(counters.since(baseline));
        tenant.endpoints -= 1;
        if tenant.endpoints == 0 {
            self.void_credit(index);
        }
        counters
    }
}

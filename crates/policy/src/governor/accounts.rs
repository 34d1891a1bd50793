//! What each tenant has used.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{Governor, Seat, State};
use crate::tables::{Counters, TENANTS, Tables};

/// Counts of what crossed the gate or the relay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Requests and management datagrams sent.
    pub messages: u64,
    /// Payload sent, and payload fetched by READs and atomics.
    pub bytes: u64,
    /// The times that a frame was told to wait for a rate.
    pub throttled: u64,
    /// Frames dropped as denied or cut off.
    pub denied: u64,
    /// Frames dropped as forged or malformed.
    pub forged: u64,
}

impl Traffic {
    pub(super) fn read(counters: &Counters) -> Self {
        Self {
            messages: counters.messages.load(Relaxed),
            bytes: counters.bytes.load(Relaxed),
            throttled: counters.throttled.load(Relaxed),
            denied: counters.denied.load(Relaxed),
            forged: counters.forged.load(Relaxed),
        }
    }

    pub(super) fn plus(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }

    pub(super) fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u64::wrapping_sub)
    }

    fn combine(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            messages: each(self.messages, other.messages),
            bytes: each(self.bytes, other.bytes),
            throttled: each(self.throttled, other.throttled),
            denied: each(self.denied, other.denied),
            forged: each(self.forged, other.forged),
        }
    }
}

/// One tenant's use of the fabric.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TenantAccount {
    /// Its name in the config, or `user:UID`.
    pub name: String,
    /// Its state.
    pub state: State,
    /// The traffic of its endpoints, past and present.
    pub traffic: Traffic,
    /// Its present endpoints.
    pub endpoints: Vec<EndpointAccount>,
}

/// One endpoint's use of the fabric.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EndpointAccount {
    /// Which endpoint.
    pub seat: Seat,
    /// Its own state, apart from its tenant's.
    pub state: State,
    /// Its traffic since it joined the tenant.
    pub traffic: Traffic,
}

impl<T: Deref<Target = Tables>> Governor<T> {
    /// Every tenant's account, by name.
    pub fn accounts(&self) -> Vec<TenantAccount> {
        let mut endpoints = vec![Vec::new(); TENANTS];
        for (&slot, endpoint) in &self.endpoints {
            endpoints[endpoint.tenant].push(EndpointAccount {
                seat: Seat { slot, id: endpoint.id },
                state: endpoint.state,
                traffic: Traffic::read(&self.tables.counters[slot as usize])
                    .since(endpoint.baseline),
            });
        }
        let mut accounts = Vec::new();
        for (index, tenant) in self.each_tenant() {
            let endpoints = std::mem::take(&mut endpoints[index]);
            accounts.push(TenantAccount {
                name: tenant.policy.name.clone(),
                state: tenant.effective_state(),
                traffic: endpoints.iter().fold(tenant.retired, |sum, it| sum.plus(it.traffic)),
                endpoints,
            });
        }
        accounts.sort_by(|one, other| one.name.cmp(&other.name));
        accounts
    }
}

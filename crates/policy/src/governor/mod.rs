//! The daemon's side of the tables: it alone writes their settings.

mod abroad;
mod accounts;
mod buckets;
mod endpoints;
mod refusal;
mod shares;
mod tenants;
mod trust;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Release;

use serde::{Deserialize, Serialize};

pub use accounts::{EndpointAccount, TenantAccount, Traffic};
pub use refusal::Refusal;
pub use tenants::Applied;

use crate::config::{self, Config};
use crate::tables::{Crossing, TENANTS, Tables, state};

/// Who a client is, by the kernel's word or by another daemon's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    /// A client of the common socket.
    User {
        /// Its user.
        uid: u32,
        /// Its primary and supplementary groups.
        groups: Vec<u32>,
    },
    /// A client of a tenant's own socket.
    Socket(PathBuf),
    /// A peer on another host, by the name of its tenant there.
    Remote(String),
}

/// An admitted endpoint. Once it is released, calls that name it are refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seat {
    /// Its slot in the tables.
    pub slot: u32,
    /// Its id on the fabric.
    pub id: u32,
}

impl Seat {
    /// The way from this endpoint to another.
    pub fn to(self, destination: Self) -> Crossing {
        Crossing {
            source_slot: self.slot,
            source_id: self.id,
            destination_slot: destination.slot,
            destination_id: destination.id,
        }
    }
}

/// What an operator has done to a tenant or an endpoint. Of two states, the greater holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum State {
    /// Frames flow.
    Running = state::RUNNING,
    /// Frames from and to it wait.
    Suspended = state::SUSPENDED,
    /// Frames from and to it are dropped.
    CutOff = state::CUT_OFF,
}

/// Where a tenant came from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Config,
    /// It was made for a user that no tenant names.
    Implicit,
    /// It has left the config, and lingers for its endpoints and its account.
    Removed,
}

#[derive(Clone)]
struct Tenant {
    policy: config::Tenant,
    origin: Origin,
    state: State,
    endpoints: u64,
    /// The traffic of endpoints that have left it.
    retired: Traffic,
    demand: shares::Demand,
}

struct Endpoint {
    id: u32,
    lid: u16,
    identity: Identity,
    tenant: usize,
    state: State,
    /// A reload has left it without a tenant, so it cannot be resumed.
    evicted: bool,
    blocks: Vec<u32>,
    /// Its slot's counters when it joined its tenant.
    baseline: Traffic,
}

/// Keeps the tenants and their endpoints, and the [`Tables`] behind `T` in step with them.
pub struct Governor<T> {
    tables: T,
    config: Config,
    /// By index in the tables.
    tenants: Vec<Option<Tenant>>,
    /// By slot.
    endpoints: BTreeMap<u32, Endpoint>,
    next_slot: u32,
    renewed: u64,
    device: shares::Device,
}

impl<T: Deref<Target = Tables>> Governor<T> {
    /// Takes charge of tables that are all zeros, with the default config. No frame passes before
    /// [`Governor::renew`].
    pub fn new(tables: T) -> Self {
        Self {
            tables,
            config: Config::default(),
            tenants: vec![None; TENANTS],
            endpoints: BTreeMap::new(),
            next_slot: 0,
            renewed: 0,
            device: shares::Device::default(),
        }
    }

    /// The tables.
    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    /// The config in force.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Lets frames pass until `until`, which must be within a day of `now`. A time that has come
    /// stops them.
    pub fn renew(&mut self, now: u64, until: u64) {
        let lapse = now.saturating_sub(self.renewed);
        for (index, _) in self.each_tenant() {
            let limits = &self.tables.limits[index];
            for bucket in [&limits.bytes, &limits.messages, &limits.share] {
                bucket.catch_up(now, lapse);
            }
        }
        self.renewed = now;
        self.tables.valid_until.store(until.min(now + buckets::DAY_NS), Release);
    }

    fn each_tenant(&self) -> impl Iterator<Item = (usize, &Tenant)> {
        self.tenants
            .iter()
            .enumerate()
            .filter_map(|(index, tenant)| Some((index, tenant.as_ref()?)))
    }

    fn tenant(&self, index: usize) -> &Tenant {
        self.tenants[index].as_ref().expect("a tenant outlives its endpoints")
    }

    fn tenant_mut(&mut self, index: usize) -> &mut Tenant {
        self.tenants[index].as_mut().expect("a tenant outlives its endpoints")
    }

    fn endpoint(&self, seat: Seat) -> Result<&Endpoint, Refusal> {
        self.endpoints.get(&seat.slot).filter(|it| it.id == seat.id).ok_or(Refusal::NoSuchEndpoint)
    }

    fn endpoint_mut(&mut self, seat: Seat) -> Result<&mut Endpoint, Refusal> {
        let endpoint = self.endpoints.get_mut(&seat.slot);
        endpoint.filter(|it| it.id == seat.id).ok_or(Refusal::NoSuchEndpoint)
    }
}

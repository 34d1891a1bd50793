//! The policy's tenants: whom they reach, and how fast they may send.

use cordage_policy::config::{Operations, Rate, Tenant};
use cordage_policy::{Config, Priority};

use super::{Claim, Frame, MILLISECOND, Meta};
use crate::Share;

/// A tenant's place, which it keeps through reloads.
pub(crate) type TenantId = usize;

/// For a frame from another host whose tenant this one does not know.
const STRANGER: TenantId = usize::MAX;

/// A rate. Whatever is asked for passes whole, and the next waits until that is paid for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bucket {
    /// Zero is no limit.
    per_second: u64,
    /// In nanoseconds.
    burst: u64,
    paid_until: u64,
}

impl Bucket {
    /// The loop's sleeps end up to 1 ms late, which is allowed for.
    pub fn set(&mut self, per_second: u64, burst: u64) {
        // A debt at a slow rate could else hold up a fast one for minutes.
        if per_second > self.per_second {
            self.paid_until = 0;
        }
        self.per_second = per_second;
        self.burst = self.cost(burst) + MILLISECOND;
    }

    fn cost(&self, units: u64) -> u64 {
        (u128::from(units) * 1_000_000_000).checked_div(self.per_second.into()).unwrap_or(0) as u64
    }

    pub fn ready_at(&self) -> u64 {
        if self.per_second == 0 { 0 } else { self.paid_until.saturating_sub(self.burst) }
    }

    pub fn charge(&mut self, now: u64, units: u64) {
        if self.per_second != 0 {
            self.paid_until = self.paid_until.max(now) + self.cost(units);
        }
    }
}

/// What an operator has done to a tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    #[default]
    Active,
    Suspended,
    CutOff,
}

#[derive(Default)]
struct Account {
    name: String,
    /// `None` once a reload has removed it.
    policy: Option<Tenant>,
    standing: Standing,
    bits: Bucket,
    frames: Bucket,
}

#[derive(Default)]
pub(crate) struct Tenants {
    accounts: Vec<Account>,
    /// This host's name in its cluster.
    pub host: String,
    pub device_rate: Option<u64>,
}

impl Tenants {
    pub fn load(&mut self, config: &Config) {
        self.host = config.cluster.as_ref().map(|it| it.name.clone()).unwrap_or_default();
        self.device_rate = config.device.rate;
        self.accounts.iter_mut().for_each(|account| account.policy = None);
        for tenant in &config.tenants {
            let known = self.accounts.iter().position(|account| account.name == tenant.name);
            let id = known.unwrap_or_else(|| {
                self.accounts.push(Account { name: tenant.name.clone(), ..Account::default() });
                self.accounts.len() - 1
            });
            let (account, none) = (&mut self.accounts[id], Rate { per_second: 0, burst: 0 });
            let (bits, frames) = (tenant.rate.unwrap_or(none), tenant.message_rate.unwrap_or(none));
            account.bits.set(bits.per_second, bits.burst * 8);
            account.frames.set(frames.per_second, frames.burst);
            account.policy = Some(tenant.clone());
        }
    }

    pub fn find(&self, name: &[u8]) -> Option<TenantId> {
        self.accounts.iter().position(|it| it.name.as_bytes() == name && it.policy.is_some())
    }

    /// The tenant that a record names. An empty name is none.
    pub fn named(&self, name: &[u8]) -> Option<TenantId> {
        (!name.is_empty()).then(|| self.find(name).unwrap_or(STRANGER))
    }

    pub fn name(&self, tenant: Option<TenantId>) -> &str {
        tenant.map_or("", |id| self.accounts.get(id).map_or("?", |account| &account.name))
    }

    pub fn set_standings(&mut self, of: impl Fn(&str) -> Standing) {
        self.accounts.iter_mut().for_each(|account| account.standing = of(&account.name));
    }

    pub fn standing(&self, tenant: Option<TenantId>) -> Standing {
        let Some(id) = tenant else { return Standing::Active };
        let account = self.accounts.get(id).filter(|account| account.policy.is_some());
        account.map_or(Standing::CutOff, |account| account.standing)
    }

    fn policy(&self, tenant: TenantId) -> Option<&Tenant> {
        self.accounts.get(tenant)?.policy.as_ref()
    }

    /// Whether frames pass from a tenant, here or on another `host`, to one here. IP needs both
    /// directions, so it is enough that either may send to the other.
    pub fn reach(&self, from: Option<TenantId>, host: &str, to: Option<TenantId>) -> bool {
        if [from, to].into_iter().any(|tenant| self.standing(tenant) == Standing::CutOff) {
            return false;
        }
        let both = from.and_then(|id| self.policy(id)).zip(to.and_then(|id| self.policy(id)));
        let Some((from, to)) = both else { return true };
        let sends = |operations: Operations| operations.names().any(|name| name == "send");
        if host.is_empty() || host == self.host {
            return sends(from.operations_on(&to.name)) || sends(to.operations_on(&from.name));
        }
        sends(from.operations_at(&to.name, &self.host)) || sends(to.operations_at(&from.name, host))
    }

    /// When its ports may be read again.
    pub fn ready_at(&self, tenant: Option<TenantId>) -> u64 {
        match tenant.map(|id| &self.accounts[id]) {
            None => 0,
            Some(account) if account.standing == Standing::Suspended => u64::MAX,
            Some(account) => account.bits.ready_at().max(account.frames.ready_at()),
        }
    }

    pub fn charge(&mut self, now: u64, tenant: Option<TenantId>, frame: &Frame<'_>) {
        if let Some(account) = tenant.map(|id| &mut self.accounts[id]) {
            let (frames, bytes) = frame.size();
            account.bits.charge(now, bytes * 8);
            account.frames.charge(now, frames);
        }
    }

    /// A frame's place in a queue. A port without a tenant counts as a tenant of weight 1.
    pub fn claim(&self, meta: &Meta, share: Share) -> Claim {
        let alone = Claim { is_urgent: false, tenant: None, weight: 1, port: meta.source };
        match meta.tenant.and_then(|id| self.policy(id)).filter(|_| share == Share::Weight) {
            None => alone,
            Some(policy) => Claim {
                is_urgent: policy.priority == Priority::Latency,
                tenant: meta.tenant,
                weight: policy.weight,
                ..alone
            },
        }
    }
}

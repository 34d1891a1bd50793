//! Tenants: who belongs to which, their places in the tables, and reloads.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

use super::{Governor, Identity, Origin, Refusal, Seat, State, Tenant};
use crate::config::{self, Config, OtherUsers};
use crate::tables::{TENANTS, Tables};

/// What a new config did to running endpoints. Any endpoint's [modes](Governor::permits) may have
/// changed too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Applied {
    /// They now belong to another tenant.
    pub moved: Vec<Seat>,
    /// They belong to no tenant any more, and are cut off for good.
    pub evicted: Vec<Seat>,
}

/// The tenant that a config gives a client.
enum Home<'a> {
    Named(&'a config::Tenant),
    /// The name of the user's own tenant. No config can use it, since it has a colon.
    Implicit(String),
}

fn home<'a>(config: &'a Config, identity: &Identity) -> Option<Home<'a>> {
    let find = |test: &dyn Fn(&config::Tenant) -> bool| {
        config.tenants.iter().find(|tenant| test(tenant)).map(Home::Named)
    };
    match identity {
        Identity::Socket(path) => find(&|tenant| tenant.socket.as_ref() == Some(path)),
        Identity::Remote(name) => find(&|tenant| tenant.name == *name).or_else(|| {
            let isolate = config.daemon.other_users == OtherUsers::Isolate;
            let uid: u32 = name.strip_prefix("user:")?.parse().ok()?;
            isolate.then(|| Home::Implicit(format!("user:{uid}")))
        }),
        Identity::User { uid, groups } => {
            find(&|tenant| tenant.users.iter().any(|it| it.id == *uid))
                .or_else(|| find(&|tenant| tenant.groups.iter().any(|it| groups.contains(&it.id))))
                .or_else(|| {
                    let isolate = config.daemon.other_users == OtherUsers::Isolate;
                    isolate.then(|| Home::Implicit(format!("user:{uid}")))
                })
        }
    }
}

fn position(tenants: &[Option<Tenant>], name: &str) -> Option<usize> {
    tenants.iter().position(|tenant| tenant.as_ref().is_some_and(|it| it.policy.name == name))
}

/// Finds a tenant's index, or makes the tenant and says so. When the table is full, a tenant that is
/// not in the config, has no endpoints and is under no sanction is forgotten.
fn place(tenants: &mut [Option<Tenant>], home: &Home<'_>) -> Result<(usize, bool), Refusal> {
    let (name, origin) = match home {
        Home::Named(policy) => (&policy.name, Origin::Config),
        Home::Implicit(name) => (name, Origin::Implicit),
    };
    if let Some(index) = position(tenants, name) {
        return Ok((index, false));
    }
    let is_spare = |tenant: &Tenant| match tenant.origin {
        Origin::Config => false,
        Origin::Implicit => tenant.endpoints == 0 && tenant.state == State::Running,
        Origin::Removed => tenant.endpoints == 0,
    };
    let index = (tenants.iter().position(Option::is_none))
        .or_else(|| tenants.iter().position(|tenant| tenant.as_ref().is_some_and(is_spare)))
        .ok_or(Refusal::Full { what: "tenants", limit: TENANTS })?;
    tenants[index] = Some(Tenant {
        policy: match home {
            Home::Named(policy) => (*policy).clone(),
            Home::Implicit(name) => config::Tenant::unlimited(name.clone()),
        },
        origin,
        state: State::Running,
        endpoints: 0,
        retired: Default::default(),
        demand: Default::default(),
    });
    Ok((index, true))
}

impl<T: Deref<Target = Tables>> Governor<T> {
    /// Puts a config in force, or changes nothing.
    ///
    /// A tenant keeps its index, state, account and buckets. The endpoints of one that has left the
    /// config are cut off. Other endpoints follow their user to its new tenant.
    pub fn apply(&mut self, now: u64, config: Config) -> Result<Applied, Refusal> {
        // Whatever can fail is done to a copy.
        let (mut tenants, mut fresh) = (self.tenants.clone(), Vec::new());
        for tenant in tenants.iter_mut().flatten().filter(|it| it.origin != Origin::Implicit) {
            match config.tenants.iter().find(|policy| policy.name == tenant.policy.name) {
                Some(policy) => (tenant.policy, tenant.origin) = (policy.clone(), Origin::Config),
                None => tenant.origin = Origin::Removed,
            }
        }
        for policy in &config.tenants {
            let (index, is_new) = place(&mut tenants, &Home::Named(policy))?;
            fresh.extend(is_new.then_some(index));
        }
        let (mut applied, mut destinations) = (Applied::default(), Vec::new());
        for (&slot, endpoint) in self.endpoints.iter().filter(|(_, it)| !it.evicted) {
            let seat = Seat { slot, id: endpoint.id };
            let removed =
                tenants[endpoint.tenant].as_ref().is_some_and(|it| it.origin == Origin::Removed);
            if !removed && matches!(endpoint.identity, Identity::Socket(_)) {
                continue;
            }
            let Some(home) = home(&config, &endpoint.identity).filter(|_| !removed) else {
                applied.evicted.push(seat);
                continue;
            };
            let (index, is_new) = place(&mut tenants, &home)?;
            fresh.extend(is_new.then_some(index));
            if index != endpoint.tenant {
                // Counted at once, so that its new tenant is not taken for a spare one.
                tenants[index].iter_mut().for_each(|tenant| tenant.endpoints += 1);
                applied.moved.push(seat);
                destinations.push(index);
            }
        }

        (self.tenants, self.config) = (tenants, config);
        for seat in &applied.evicted {
            let endpoint = self.endpoint_mut(*seat).expect("it was just listed");
            (endpoint.evicted, endpoint.state) = (true, State::CutOff);
            self.publish_endpoint(seat.slot);
        }
        fresh.into_iter().for_each(|index| self.wipe(index));
        self.each_tenant().for_each(|(index, _)| self.publish_tenant(now, index));
        // A tenant has its share before an endpoint can send in its name.
        self.divide(now);
        for (seat, index) in applied.moved.iter().zip(destinations) {
            self.move_endpoint(seat.slot, index);
        }
        self.divide(now);
        Ok(applied)
    }

    /// Suspends, resumes or cuts off a tenant. A reload does not undo it.
    pub fn set_tenant_state(&mut self, name: &str, state: State) -> Result<(), Refusal> {
        let index = position(&self.tenants, name)
            .filter(|index| self.tenant(*index).origin != Origin::Removed)
            .ok_or_else(|| Refusal::NoSuchTenant(name.to_owned()))?;
        self.tenant_mut(index).state = state;
        self.tables.states[index].store(state as u8, Relaxed);
        Ok(())
    }

    /// The name of the tenant that a client belongs to, or would.
    pub fn tenant_name(&self, identity: &Identity) -> Option<String> {
        home(&self.config, identity).map(|home| match home {
            Home::Named(tenant) => tenant.name.clone(),
            Home::Implicit(name) => name,
        })
    }

    /// The index of a client's tenant, which is made if it is an implicit one.
    pub(super) fn identify(&mut self, now: u64, identity: &Identity) -> Result<usize, Refusal> {
        let home = home(&self.config, identity).ok_or(Refusal::Stranger)?;
        let (index, is_new) = place(&mut self.tenants, &home)?;
        if is_new {
            self.wipe(index);
            self.publish_tenant(now, index);
        }
        Ok(index)
    }

    /// Leaves nothing of an index's last holder.
    fn wipe(&self, index: usize) {
        let limits = &self.tables.limits[index];
        for bucket in [&limits.bytes, &limits.messages, &limits.share] {
            bucket.cost.store(0, Relaxed);
        }
        self.void_credit(index);
    }

    /// Forgets the requests that a tenant without endpoints made or was sent.
    pub(super) fn void_credit(&self, index: usize) {
        for (other, _) in self.each_tenant() {
            for credit in [&self.tables.credits[index][other], &self.tables.credits[other][index]] {
                credit.replies.store(0, Relaxed);
                credit.bytes.store(0, Relaxed);
            }
        }
    }

    fn publish_tenant(&self, now: u64, index: usize) {
        let (tenant, limits) = (self.tenant(index), &self.tables.limits[index]);
        self.tables.states[index].store(tenant.effective_state() as u8, Relaxed);
        limits.bytes.set(now, tenant.policy.rate, 8);
        limits.messages.set(now, tenant.policy.message_rate, 1);
        for (other, peer) in self.each_tenant() {
            let (own, peer) = (&tenant.policy, &peer.policy);
            self.tables.reach[index][other].store(own.operations_on(&peer.name).0, Relaxed);
            self.tables.reach[other][index].store(peer.operations_on(&own.name).0, Relaxed);
        }
    }
}

impl Tenant {
    pub(super) fn effective_state(&self) -> State {
        if self.origin == Origin::Removed { State::CutOff } else { self.state }
    }
}

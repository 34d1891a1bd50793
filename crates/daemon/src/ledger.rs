//! What each tenant's ended processes have done, by control group.

use std::collections::{BTreeMap, HashMap};

use cordage_link::cgroup::{CgroupStatus, MAX_CGROUPS, OTHER};
use cordage_link::status::EndpointStatus;

use crate::MILLISECOND;

/// How long an empty group keeps its place, so that its last counts are scraped.
const KEPT: u64 = 300_000 * MILLISECOND;

#[derive(Default)]
struct Group {
    ended: CgroupStatus,
    last_used: u64,
}

#[derive(Default)]
pub(crate) struct Ledger(HashMap<String, BTreeMap<String, Group>>);

impl Ledger {
    /// Gives a control group a place among its tenant's, if there is one or `is_empty` frees one.
    /// Returns the name that it is counted under.
    pub(crate) fn enrol(
        &mut self,
        now: u64,
        tenant: &str,
        cgroup: &str,
        is_empty: impl Fn(&str) -> bool,
    ) -> String {
        let groups = self.0.entry(tenant.into()).or_default();
        let is_full = |groups: &BTreeMap<String, Group>| {
            !groups.contains_key(cgroup)
                && groups.keys().filter(|name| *name != OTHER).count() >= MAX_CGROUPS
        };
        if is_full(groups) {
            groups.retain(|name, group| now < group.last_used + KEPT || !is_empty(name));
        }
        let name = if is_full(groups) { OTHER } else { cgroup };
        groups.entry(name.into()).or_default().last_used = now;
        name.into()
    }

    pub(crate) fn retire(&mut self, now: u64, tenant: &str, endpoint: &EndpointStatus) {
        let groups = self.0.entry(tenant.into()).or_default();
        let name = if groups.contains_key(&endpoint.cgroup) { &endpoint.cgroup } else { OTHER };
        let group = groups.entry(name.into()).or_default();
        group.ended.add(endpoint, false);
        group.last_used = now;
    }

    /// A tenant's groups, with these endpoints added, each with whether it is still present.
    pub(crate) fn read(
        &self,
        tenant: &str,
        endpoints: &[(EndpointStatus, bool)],
    ) -> Vec<CgroupStatus> {
        let groups = self.0.get(tenant).into_iter().flatten();
        let mut groups: BTreeMap<&str, _> =
            groups.map(|(name, group)| (&**name, group.ended.clone())).collect();
        for (endpoint, present) in endpoints {
            // A reload may have moved it here from another tenant.
            let name =
                if groups.contains_key(&*endpoint.cgroup) { &endpoint.cgroup } else { OTHER };
            groups.entry(name).or_default().add(endpoint, *present);
        }
        let label = |(name, mut group): (&str, CgroupStatus)| {
            (group.tenant, group.name) = (Some(tenant.into()), name.into());
            group
        };
        groups.into_iter().map(label).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_has_a_bounded_number_of_groups_and_old_ones_make_way() {
        let mut ledger = Ledger::default();
        for index in 0..1000 {
            let name = format!("/{index}");
            let counted_as = ledger.enrol(0, "a", &name, |_| true);
            assert_eq!(counted_as, if index < MAX_CGROUPS { &name } else { OTHER });
        }
        assert_eq!(ledger.read("a", &[]).len(), MAX_CGROUPS + 1);
        assert_eq!(ledger.enrol(0, "b", "/new", |_| true), "/new");
        assert_eq!(ledger.enrol(KEPT, "a", "/new", |_| false), OTHER);
        assert_eq!(ledger.enrol(KEPT, "a", "/new", |name| name != "/3"), "/new");
        let names: Vec<_> = ledger.read("a", &[]).into_iter().map(|group| group.name).collect();
        assert_eq!(names, ["/3", "/new", OTHER]);
    }
}

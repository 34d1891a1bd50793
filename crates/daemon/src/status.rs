//! What a caller is shown of the fabric.

use cordage_link::inbox::{MAX_QUEUE_PAIRS, Record};
use cordage_link::latency::Latency;
use cordage_link::status::{EndpointStatus, Snapshot, TenantStatus};
use cordage_link::{EndpointId, cgroup};
use cordage_policy::State;

use crate::fabric::Fabric;
use crate::member::Member;

/// The most records of one tenant that a snapshot reads. A tenant says itself how many it has.
const MAX_RECORDS: usize = MAX_QUEUE_PAIRS as usize;
/// The most queue pairs of one tenant whose latency it carries.
const MAX_HISTOGRAMS: usize = 4096;

/// Notes which control group a new member is counted in.
pub(crate) fn find_cgroup(fabric: &mut Fabric, now: u64, id: EndpointId) {
    let Fabric { members, governor, ledger, .. } = fabric;
    let tenant_of = |member: &Member| governor.tenant_of(member.seat).ok().map(|(_, it)| &it.name);
    let member = &members[&id];
    let Some((tenant, found)) = tenant_of(member).zip(cgroup::of(&member.pid.to_string())) else {
        return;
    };
    let is_empty =
        |name: &str| !members.values().any(|it| it.cgroup == name && tenant_of(it) == Some(tenant));
    let name = ledger.enrol(now, tenant, &found, is_empty);
    members.entry(id).and_modify(|member| member.cgroup = name);
}

pub(crate) fn describe(fabric: &Fabric, member: &Member, records: &[Record]) -> EndpointStatus {
    let mut status = EndpointStatus::of(member.id, &member.door.inbox, records, &fabric.directory);
    (status.pid, status.mode) = (member.pid, member.mode);
    status.cgroup.clone_from(&member.cgroup);
    status.tenant =
        fabric.governor.tenant_of(member.seat).ok().map(|(_, tenant)| tenant.name.clone());
    status.suspended =
        fabric.governor.state(member.seat).is_ok_and(|state| state == State::Suspended);
    for link in &mut status.links {
        let source = EndpointId::new(link.from).and_then(|from| fabric.members.get(&from));
        link.gate = source
            .and_then(|source| source.routes.get(&member.id))
            .is_some_and(|route| route.has_gate());
    }
    status
}

/// An operator sees everything, and anybody else their own tenant.
pub(crate) fn snapshot(fabric: &Fabric, own: Option<&str>, is_operator: bool) -> Snapshot {
    let visible = |name: &str| is_operator || own == Some(name);
    let mut snapshot = Snapshot::default();
    for account in fabric.governor.accounts().into_iter().filter(|account| visible(&account.name)) {
        let mut tenant = TenantStatus::default();
        (tenant.traffic, tenant.relayed_bytes) =
            fabric.retired.get(&account.name).copied().unwrap_or_default();
        let members = account.endpoints.iter().filter_map(|endpoint| {
            Some((fabric.members.get(&EndpointId::new(endpoint.seat.id)?)?, endpoint.traffic))
        });
        let (mut unread, mut histograms, mut endpoints) = (MAX_RECORDS, 0, Vec::new());
        for (member, counted) in members {
            let records = member.records();
            let records = &records[..records.len().min(unread)];
            unread -= records.len();
            let mut endpoint = describe(fabric, member, records);
            endpoint.throttled = counted.throttled;
            for pair in &mut endpoint.queue_pairs {
                histograms += usize::from(pair.latency != Latency::default());
                if histograms > MAX_HISTOGRAMS {
                    pair.latency = Latency::default();
                }
            }
            if endpoint.card.is_some() {
                snapshot.endpoints.extend(member.leaving.is_none().then_some(endpoint));
                continue;
            }
            tenant.traffic += endpoint.traffic;
            tenant.relayed_bytes += member.relayed_bytes;
            endpoints.push((endpoint, member.leaving.is_none()));
        }
        snapshot.cgroups.extend(fabric.ledger.read(&account.name, &endpoints));
        let present = endpoints.into_iter().filter_map(|(it, present)| present.then_some(it));
        snapshot.endpoints.extend(present);
        (tenant.suspended, tenant.cut_off) =
            (account.state == State::Suspended, account.state == State::CutOff);
        let (to, from) = (&mut tenant.account, account.traffic);
        (to.messages, to.bytes, to.throttled, to.denied, to.forged) =
            (from.messages, from.bytes, from.throttled, from.denied, from.forged);
        tenant.name = account.name;
        snapshot.totals += tenant.traffic;
        snapshot.tenants.push(tenant);
    }
    fabric.gateways.describe(crate::now(), &mut snapshot);
    snapshot.sections.extend(cordage_link::status::card::section(&snapshot.endpoints));
    if !is_operator {
        snapshot.sections.iter_mut().for_each(|section| section.restrict_to(own));
    }
    snapshot.endpoints.sort_by_key(|endpoint| endpoint.id);
    snapshot
}

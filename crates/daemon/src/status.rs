//! What a caller is shown of the fabric.

use cordage_link::EndpointId;
use cordage_link::inbox::{MAX_QUEUE_PAIRS, Record};
use cordage_link::status::{EndpointStatus, Snapshot, TenantStatus};
use cordage_policy::State;

use crate::connection::Caller;
use crate::fabric::Fabric;
use crate::member::Member;

/// The most records of one tenant that a snapshot reads. A tenant says itself how many it has.
const MAX_RECORDS: usize = MAX_QUEUE_PAIRS as usize;

pub(crate) fn describe(fabric: &Fabric, member: &Member, records: &[Record]) -> EndpointStatus {
    let mut status = EndpointStatus::of(member.id, &member.door.inbox, records, &fabric.directory);
    (status.pid, status.mode) = (member.pid, member.mode);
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
pub(crate) fn snapshot(fabric: &Fabric, caller: &Caller, is_operator: bool) -> Snapshot {
    let own = fabric.governor.tenant_name(&caller.identity);
    let visible = |name: &str| is_operator || own.as_deref() == Some(name);
    let mut snapshot = Snapshot::default();
    for account in fabric.governor.accounts().into_iter().filter(|account| visible(&account.name)) {
        let mut tenant = TenantStatus::default();
        (tenant.traffic, tenant.relayed_bytes) =
            fabric.retired.get(&account.name).copied().unwrap_or_default();
        let ids = account.endpoints.iter().filter_map(|endpoint| EndpointId::new(endpoint.seat.id));
        let mut unread = MAX_RECORDS;
        for member in ids.filter_map(|id| fabric.members.get(&id)) {
            let records = member.records();
            let records = &records[..records.len().min(unread)];
            unread -= records.len();
            let endpoint = describe(fabric, member, records);
            tenant.traffic += endpoint.traffic;
            tenant.relayed_bytes += member.relayed_bytes;
            snapshot.endpoints.extend(member.leaving.is_none().then_some(endpoint));
        }
        (tenant.suspended, tenant.cut_off) =
            (account.state == State::Suspended, account.state == State::CutOff);
        let (to, from) = (&mut tenant.account, account.traffic);
        (to.messages, to.bytes, to.throttled, to.denied, to.forged) =
            (from.messages, from.bytes, from.throttled, from.denied, from.forged);
        tenant.name = account.name;
        snapshot.totals += tenant.traffic;
        snapshot.tenants.push(tenant);
    }
    snapshot.endpoints.sort_by_key(|endpoint| endpoint.id);
    snapshot
}

//! Telling one endpoint who another is.

use std::sync::atomic::Ordering;

use cordage_link::EndpointId;
use cordage_link::calls::Reply;
use cordage_policy::tables::allow;

use crate::fabric::Fabric;

impl Fabric {
    /// To one that policy keeps apart from it, an endpoint is as good as gone.
    pub(crate) fn identify(&self, asker: EndpointId, other: EndpointId) -> Reply {
        let identity = || {
            let other = self.within_reach(asker, other)?;
            let (theirs, tenant) = self.governor.tenant_of(other.seat).ok()?;
            let ours = self.tenant(self.members.get(&asker)?)?;
            let reach = |from: u8, to: u8| {
                self.authority.reach[usize::from(from)][usize::from(to)].load(Ordering::Relaxed)
            };
            Some(Reply::Identity {
                user: other.uid,
                process: other.pid,
                tenant: tenant.name.clone(),
                is_reachable: reach(ours, theirs) != 0,
                may_read: reach(theirs, ours) & allow::READ != 0,
            })
        };
        identity().or_else(|| self.identify_proxy(asker, other)).unwrap_or(Reply::Gone)
    }
}

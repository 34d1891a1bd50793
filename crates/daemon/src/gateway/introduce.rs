//! Telling endpoints who proxies are before they ask, so that a first contact makes no call to the daemon.

use std::sync::atomic::Ordering;

use cordage_link::EndpointId;
use cordage_link::calls::Reply;
use cordage_policy::tables::allow;

use crate::fabric::Fabric;

/// How many holders of names a new endpoint is told of.
const SOUGHT: usize = 8;

impl Fabric {
    /// Who a proxy is, if policy lets anything pass between it and the asker.
    pub(crate) fn identify_proxy(&self, asker: EndpointId, id: EndpointId) -> Option<Reply> {
        let (proxy, passage) = (self.gateways.proxies.get(&id)?, self.terms(asker, id)?.passage);
        let (user, process) = proxy.process.filter(|_| passage.forth | passage.back != 0)?;
        let tenant = self.governor.tenant_of(proxy.seat).ok()?.1.name.clone();
        let (is_reachable, may_read) = (passage.forth != 0, passage.back & allow::READ != 0);
        Some(Reply::Identity { user, process, tenant, is_reachable, may_read })
    }

    pub(super) fn introduce(&self, id: EndpointId, proxy: EndpointId) {
        if let Some((member, reply)) = self.members.get(&id).zip(self.identify_proxy(id, proxy)) {
            member.outbox.inbox.introductions.write(proxy, &reply);
        }
    }

    /// Notes that an endpoint has found a name of a proxy's. Those that join later may want the same.
    pub(crate) fn note_sought(&mut self, asker: EndpointId, proxy: EndpointId) {
        self.introduce(asker, proxy);
        let sought = &mut self.gateways.sought;
        sought.retain(|other| *other != proxy);
        sought.push_front(proxy);
        sought.truncate(SOUGHT);
    }

    /// Gives a new endpoint of a cluster its first block of numbers, and the holders of names.
    pub(crate) fn equip(&mut self, id: EndpointId) {
        if self.governor.config().cluster.is_none() || self.members[&id].lid != self.directory.lid()
        {
            return;
        }
        // If it is refused, it hears why when it asks.
        if let Ok(block) = self.claim_block(id) {
            self.members[&id].door.inbox.head.blocks[0].store(block, Ordering::Release);
        }
        self.gateways.sought.iter().rev().for_each(|proxy| self.introduce(id, *proxy));
    }

    /// They were made under another policy.
    pub(super) fn withdraw_introductions(&self) {
        if self.governor.config().cluster.is_some() {
            self.members.values().for_each(|member| member.outbox.inbox.introductions.clear());
        }
    }
}

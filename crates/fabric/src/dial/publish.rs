//! Regions that are found by name.
//!
//! A publication is a second key to the memory, in a protection domain of its own, and a port in that
//! domain. So its visitors reach nothing else, and withdrawing it revokes their key.

use std::sync::Arc;

use cordage_transport::{Access, Capacity, Config, Remote, Service};

use super::listing::{Extent, Listed};
use crate::api::{ProtectionDomain, QueuePair, QueuePairOptions, RawRegion, Region, handle};
use crate::error::{Error, Result};

/// A region's name. Dropping it frees the name and hangs up on those who had looked it up, and none of
/// their requests touches the memory afterwards.
pub struct Publication {
    _listed: Listed,
    _key: RawRegion,
    _memory: Option<Arc<Region>>,
}

handle!(Publication);

impl RawRegion {
    /// The same as [`Region::publish`].
    ///
    /// # Safety
    /// What was promised when the region was registered must hold until the publication is dropped.
    pub unsafe fn publish(&self, name: &str, access: Access) -> Result<Publication> {
        let device = &self.domain.device;
        device.endpoint.check()?;
        let grant = device.endpoint.keys.region(self.key());
        let grant = grant.ok_or(Error::invalid("the region is being registered afresh"))?;
        if access.is_empty() || !Access::REMOTE.contains(access) {
            return Err(Error::invalid("a region is published with remote rights, and no others"));
        }
        let domain = device.protection_domain()?;
        // The first key has brought the pages in, and counts them against the quota.
        let all = access | grant.access & Access::LOCAL_WRITE | Access::ON_DEMAND;
        // SAFETY: the caller's promise, for the same range and no more than the same local rights.
        let key = unsafe { domain.register_raw(grant.address, grant.len, 0, all)? };
        let config = Config {
            service: Service::Rc,
            number: 0,
            lid: device.port().lid,
            domain: domain.0.id,
            capacity: Capacity::default(),
            signal_all: false,
            shared_receives: true,
        };
        let mut listed = Listed::open(device, config, None)?;
        listed.list_region(name, &Extent { key: key.key(), len: grant.len, access })?;
        Ok(Publication { _listed: listed, _key: key, _memory: None })
    }
}

impl Region {
    /// Lets any process that policy allows [look it up](ProtectionDomain::look_up) on this host, and use
    /// it with the remote rights in `access`. This process need make no further call.
    ///
    /// It fails with `EADDRINUSE` if a live process has the name.
    pub fn publish(self: &Arc<Self>, name: &str, access: Access) -> Result<Publication> {
        // SAFETY: the publication keeps the region, and lets go of it after its own key.
        let mut publication = unsafe { self.raw.publish(name, access)? };
        publication._memory = Some(self.clone());
        Ok(publication)
    }
}

/// A published region, and a queue pair that reaches it and nothing else.
#[derive(Debug)]
pub struct RemoteRegion {
    pair: QueuePair,
    key: u32,
    len: u64,
    access: Access,
}

impl ProtectionDomain {
    /// Finds a region that has been published on a host, and connects to it as
    /// [`connect`](Self::connect) does. It fails with `ENOENT` if there is none.
    pub fn look_up(
        &self,
        host: &str,
        name: &str,
        options: &QueuePairOptions<'_>,
    ) -> Result<RemoteRegion> {
        self.device().endpoint.check_usable()?;
        let (to, Extent { key, len, access }) = self.device().endpoint.find_region(host, name)?;
        Ok(RemoteRegion { pair: self.call(to, options)?, key, len, access })
    }
}

impl RemoteRegion {
    /// The queue pair. It goes to the error state when the region is withdrawn or its process ends.
    pub fn queue_pair(&self) -> &QueuePair {
        &self.pair
    }

    /// The queue pair alone.
    pub fn into_queue_pair(self) -> QueuePair {
        self.pair
    }

    /// The place `offset` bytes in.
    pub fn at(&self, offset: u64) -> Remote {
        Remote { addr: offset, key: self.key }
    }

    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What may be done to it.
    pub fn access(&self) -> Access {
        self.access
    }
}

//! What tenants may ask of each other across hosts.

use std::ops::Deref;

use super::{Governor, Refusal, Seat};
use crate::tables::{Passage, Tables};

impl<T: Deref<Target = Tables>> Governor<T> {
    /// The passages from an endpoint of this host to one on `host`, and back. Each host's own config
    /// decides for it, so a frame needs the leave of both.
    pub fn passages(
        &self,
        local: Seat,
        remote: Seat,
        host: &str,
    ) -> Result<(Passage, Passage), Refusal> {
        let ((_, ours), (_, theirs)) = (self.tenant_of(local)?, self.tenant_of(remote)?);
        let here = self.config.cluster.as_ref().map_or("", |cluster| &cluster.name);
        let out = ours.operations_at(&theirs.name, host).0;
        let back = theirs.operations_at(&ours.name, here).0;
        Ok((
            Passage { forth: out, back, is_arrival: false },
            Passage { forth: back, back: out, is_arrival: true },
        ))
    }
}

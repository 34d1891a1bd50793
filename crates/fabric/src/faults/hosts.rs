//! The names by which rules know hosts.

use cordage_fault::Host;

use crate::endpoint::Endpoint;

impl Endpoint {
    /// The port with a LID. The real host's own ports are `local`.
    pub(super) fn host_with(&self, lid: u16) -> Host {
        let directory = &self.fabric.directory;
        let name = directory.virtual_hosts.name_of(lid).map(|name| name.to_string());
        let name = name.or_else(|| directory.is_local(lid).then(|| "local".into()));
        Host { name: name.unwrap_or_default(), lid }
    }
}

//! The names by which rules know hosts.

use cordage_fault::Host;
use cordage_link::ports::{self, HostName};

use crate::endpoint::Endpoint;

/// The real host that the endpoint is on.
const LOCAL: &str = "local";

impl Endpoint {
    /// The port with a LID.
    pub(super) fn host_with(&self, lid: u16) -> Host {
        let directory = &self.fabric.directory;
        let is_own = lid == self.port.lid;
        if let Some(wire) = self.wire.as_ref().filter(|_| !is_own) {
            return Host {
                names: Vec::from_iter(wire.remote(lid).map(|ip| ip.to_string())),
                lid: 0,
            };
        }
        if ports::place_of(lid).0 != 0 {
            let name = directory.virtual_hosts.name_of(lid).map(|name| name.to_string());
            return Host { names: Vec::from_iter(name), lid };
        }
        let is_local = is_own || directory.is_local(lid);
        let first_port = if is_local { directory.lid() } else { lid };
        let real = self.faults.real_hosts.lock();
        let named = real.iter().filter(|(lid, _)| *lid == first_port).map(|(_, name)| name.clone());
        Host { names: named.chain(is_local.then(|| LOCAL.into())).collect(), lid }
    }

    /// Asks the daemon for its cluster's hosts, if one of these names may be among them.
    pub(super) fn learn_hosts<'a>(&self, mut names: impl Iterator<Item = &'a str>) {
        let virtual_hosts = &self.fabric.directory.virtual_hosts;
        let is_virtual = |name: HostName| virtual_hosts.find(&name).is_some();
        let may_be_real = |name: &str| name != LOCAL && !name.parse().is_ok_and(is_virtual);
        if self.fabric.is_managed()
            && names.any(may_be_real)
            && let Ok(snapshot) = self.fabric.snapshot()
        {
            let sections = snapshot.sections.iter().filter(|section| section.name == "hosts");
            let hosts = sections.flat_map(|section| {
                let column = section.figures.iter().position(|figure| figure.name == "lid");
                section.rows.iter().filter_map(move |row| {
                    Some((*row.values.get(column?)? as u16, row.texts.first()?.to_lowercase()))
                })
            });
            *self.faults.real_hosts.lock() = hosts.collect();
        }
    }
}

//! The port of a verbs device that trunks use.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv6Addr};

use cordage_abi::verbs::*;
use cordage_policy::config::cluster::Rdma;

use super::library::{Owned, Verbs, check, verbs};

pub(super) struct Port {
    pub(super) verbs: &'static Verbs,
    pub(super) domain: Owned<ibv_pd>,
    pub(super) context: Owned<ibv_context>,
    pub(super) settings: Rdma,
    /// This host's, which picks the GID where the config does not.
    address: IpAddr,
}

/// What a port is like now. A subnet manager or an administrator may change it at any time.
pub(super) struct Place {
    pub(super) lid: u16,
    pub(super) mtu: u8,
    pub(super) gid: [u8; 16],
    pub(super) gid_index: u8,
    /// Whether its packets need a global route header.
    pub(super) is_global: bool,
}

fn open_context(verbs: &Verbs, name: &str) -> io::Result<Owned<ibv_context>> {
    let (mut count, mut names) = (0, Vec::new());
    // SAFETY: the list is null or has `count` devices, and a context keeps its device when the list goes.
    unsafe {
        let list = (verbs.ibv_get_device_list)(&raw mut count);
        let devices =
            if list.is_null() { &[] } else { std::slice::from_raw_parts(list, count as usize) };
        let found = devices.iter().find(|device| {
            let known = CStr::from_ptr((verbs.ibv_get_device_name)(**device)).to_string_lossy();
            names.push(known.to_string());
            known.eq_ignore_ascii_case(name)
        });
        let open = |device: &_| {
            Owned::new("open it", (verbs.ibv_open_device)(*device), verbs.ibv_close_device)
        };
        let context = found.map(open);
        if !list.is_null() {
            (verbs.ibv_free_device_list)(list);
        }
        context.unwrap_or_else(|| {
            Err(io::Error::other(format!("there is no such device among {names:?}")))
        })
    }
}

impl Port {
    pub(super) fn open(settings: &Rdma, address: IpAddr) -> io::Result<Self> {
        let verbs = verbs()?;
        let context = open_context(verbs, &settings.device)?;
        // SAFETY: the context is open, and is dropped after the domain.
        let domain = unsafe {
            Owned::new("make a domain", (verbs.ibv_alloc_pd)(context.raw()), verbs.ibv_dealloc_pd)?
        };
        Ok(Self { verbs, domain, context, settings: settings.clone(), address })
    }

    fn gid(&self, index: u8) -> Option<ibv_gid_entry> {
        let (mut entry, port) = (ibv_gid_entry::default(), self.settings.port.into());
        let (query, size) = (self.verbs._ibv_query_gid_ex, size_of_val(&entry));
        // SAFETY: the entry has that size.
        let code =
            unsafe { query(self.context.raw(), port, index.into(), &raw mut entry, 0, size) };
        (code == 0).then_some(entry)
    }

    pub(super) fn place(&self) -> io::Result<Place> {
        let (mut port, number) = (ibv_port_attr::default(), self.settings.port);
        // SAFETY: the structure is at least as long as the one that this verb knows.
        let code =
            unsafe { (self.verbs.ibv_query_port)(self.context.raw(), number, &raw mut port) };
        check(&format!("query port {number}"), code)?;
        let is_ethernet = u32::from(port.link_layer) == IBV_LINK_LAYER_ETHERNET;
        let is_ours = |index: &u8| {
            let is_own = |gid| Ipv6Addr::from(gid).to_canonical() == self.address;
            self.gid(*index)
                .is_some_and(|it| it.gid_type == IBV_GID_TYPE_ROCE_V2 && is_own(it.gid.raw))
        };
        let chosen = self.settings.gid_index.or((!is_ethernet).then_some(0));
        let gid_index = chosen.or_else(|| (0..=u8::MAX).find(is_ours)).ok_or_else(|| {
            io::Error::other(format!(
                "port {number} has no RoCE v2 GID for {}; set gid_index",
                self.address
            ))
        })?;
        let gid = self.gid(gid_index).map(|entry| entry.gid.raw);
        Ok(Place {
            lid: port.lid,
            mtu: port.active_mtu as u8,
            gid: gid
                .ok_or_else(|| io::Error::other(format!("port {number} has no GID {gid_index}")))?,
            gid_index,
            is_global: is_ethernet || self.settings.gid_index.is_some(),
        })
    }
}

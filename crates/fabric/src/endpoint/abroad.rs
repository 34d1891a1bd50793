//! Finding what is on other hosts. The daemon reads their directories, and shows what it has read in ours.

use std::net::IpAddr;
use std::sync::atomic::Ordering;

use cordage_link::EndpointId;
use cordage_link::abroad::{Found, Query};
use cordage_link::calls::{Reply, Request};
use cordage_link::names::{Name, Space};
use cordage_transport::frame::MULTICAST_QP;

use super::Endpoint;

/// The host is unknown, or its trunk is down.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unreachable;

impl Endpoint {
    /// Who a proxy is, if the daemon has said so unasked. Whatever it says holds until a reload withdraws it.
    pub(crate) fn introduction(&self, id: EndpointId) -> Option<Reply> {
        self.outbox.as_ref().filter(|_| id.is_proxy())?.inbox.introductions.read(id)
    }

    /// In a cluster, whose daemon gives a block of numbers unasked, maps the pages that a first contact
    /// touches. Each would otherwise be a fault of its own.
    pub(super) fn prepare_for_abroad(&self) {
        let is_equipped = self.inbox.head.blocks[0].load(Ordering::Acquire) != 0;
        let Some(outbox) = self.outbox.as_ref().filter(|_| is_equipped) else { return };
        for inbox in [&outbox.inbox, &self.inbox] {
            let _ = inbox.populate(&inbox.head);
            let _ = inbox.populate(&inbox.lanes[0].data[..64]);
        }
        let _ = outbox.inbox.populate(&outbox.inbox.introductions);
        let _ = self.inbox.populate(&self.inbox.records[..1]);
        self.fabric.directory.abroad.touch();
    }

    /// The endpoint that has a queue pair number behind a port.
    pub(crate) fn owner_at(&self, lid: u16, number: u32) -> Option<EndpointId> {
        if let Some(wire) = &self.wire {
            return wire.proxy(lid);
        }
        match self.fabric.directory.is_local(lid) {
            true => self.fabric.directory.owner(number),
            false if !(1..MULTICAST_QP).contains(&number) || lid >= 0x8000 => None,
            false => self
                .look_up(Query::number(lid, number), |all| EndpointId::new(all.first()?.value))
                .ok()?,
        }
    }

    /// The LID of the other host that has this address.
    pub(crate) fn host_at(&self, ip: IpAddr) -> Option<u16> {
        self.look_up(Query::Host(ip.to_canonical()), |all| Some(all.first()?.value as u16)).ok()?
    }

    /// The same, if it has been asked for before.
    pub(crate) fn known_host_at(&self, ip: IpAddr) -> Option<u16> {
        let abroad = self.fabric.is_managed().then_some(&self.fabric.directory.abroad)?;
        abroad.find(Query::Host(ip.to_canonical())).next().map(|found| found.value as u16)
    }

    /// The LID of the real host with this name, which may be this one.
    pub(crate) fn host_named(&self, name: &str) -> Option<u16> {
        self.look_up(Query::named(name), |all| Some(all.first()?.value as u16)).ok()?
    }

    /// A name of another host's that `pick` accepts, and the proxy of its holder.
    pub(crate) fn find_at(
        &self,
        lid: u16,
        name: (Space, u32),
        pick: impl Fn(&Name) -> bool,
    ) -> Result<Option<(EndpointId, Name)>, Unreachable> {
        self.choose_at(lid, name, |all| all.iter().find(|(_, name)| pick(name)).copied())
    }

    /// What `choose` makes of another host's names of one space and number. It is first shown those that
    /// are at hand, which need not be all.
    pub(crate) fn choose_at<T>(
        &self,
        lid: u16,
        (space, number): (Space, u32),
        choose: impl Fn(&[(EndpointId, Name)]) -> Option<T>,
    ) -> Result<Option<T>, Unreachable> {
        let held = |&Found { value, flags, address }: &Found| {
            Some((EndpointId::new(value)?, Name { space, number, flags, address }))
        };
        self.look_up(Query::Names { lid, space, number }, |all| {
            choose(&all.iter().filter_map(held).collect::<Vec<_>>())
        })
    }

    /// Takes an answer that is at hand, or else waits a round trip for the other host's.
    #[cold]
    fn look_up<T>(
        &self,
        query: Query,
        choose: impl Fn(&[Found]) -> Option<T>,
    ) -> Result<Option<T>, Unreachable> {
        let directory = &self.fabric.directory;
        // A virtual host's LID means nothing elsewhere.
        let daemon = self.fabric.daemon().filter(|_| self.port.lid == directory.lid());
        let daemon = daemon.ok_or(Unreachable)?;
        if let Some(answer) = choose(&directory.abroad.find(query).collect::<Vec<_>>()) {
            return Ok(Some(answer));
        }
        match daemon.call(&Request::LookUp(query)) {
            Ok((Reply::Found(answers), _)) => Ok(choose(&answers)),
            _ => Err(Unreachable),
        }
    }
}

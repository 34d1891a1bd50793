//! Finding what is on other hosts. The daemon reads their directories, and shows what it has read in ours.

use std::net::IpAddr;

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
    /// The endpoint that has a queue pair number behind a port.
    pub(crate) fn owner_at(&self, lid: u16, number: u32) -> Option<EndpointId> {
        match self.fabric.directory.is_local(lid) {
            true => self.fabric.directory.owner(number),
            false if !(1..MULTICAST_QP).contains(&number) || lid >= 0x8000 => None,
            false => {
                self.look_up(Query::number(lid, number), |it| EndpointId::new(it.value)).ok()?
            }
        }
    }

    /// The LID of the other host that has this address.
    pub(crate) fn host_at(&self, ip: IpAddr) -> Option<u16> {
        self.look_up(Query::Host(ip.to_canonical()), |found| Some(found.value as u16)).ok()?
    }

    /// A name of another host's that `pick` accepts, and the proxy of its holder.
    pub(crate) fn find_at(
        &self,
        lid: u16,
        (space, number): (Space, u32),
        pick: impl Fn(&Name) -> bool,
    ) -> Result<Option<(EndpointId, Name)>, Unreachable> {
        self.look_up(Query::Names { lid, space, number }, |Found { value, flags, address }| {
            let name = Name { space, number, flags, address };
            EndpointId::new(value).zip(pick(&name).then_some(name))
        })
    }

    /// Takes an answer that is at hand, or else waits a round trip for the other host's.
    #[cold]
    fn look_up<T>(
        &self,
        query: Query,
        pick: impl Fn(Found) -> Option<T>,
    ) -> Result<Option<T>, Unreachable> {
        let directory = &self.fabric.directory;
        // A virtual host's LID means nothing elsewhere.
        let daemon = self.fabric.daemon().filter(|_| self.port.lid == directory.lid());
        let daemon = daemon.ok_or(Unreachable)?;
        if let Some(answer) = directory.abroad.find(query).find_map(&pick) {
            return Ok(Some(answer));
        }
        match daemon.call(&Request::LookUp(query)) {
            Ok((Reply::Found(answers), _)) => Ok(answers.into_iter().find_map(pick)),
            _ => Err(Unreachable),
        }
    }
}

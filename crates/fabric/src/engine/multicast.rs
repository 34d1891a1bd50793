//! Multicast groups. The sender gives each member endpoint a copy, and that one each of its queue pairs.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};

use cordage_ring::{Bytes, Space};
use cordage_transport::frame::{BASE_PAYLOAD, Flags, Header};
use cordage_transport::{Denied, Gid, Sent, Service};

use super::route::Route;
use super::{Pair, Turn};
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::limits::{MAX_GROUP_MEMBERS, MAX_GROUPS};
use cordage_link::names::{Name, Space as NameSpace, Ticket};

struct Group {
    ticket: Ticket,
    members: Vec<Arc<Pair>>,
}

#[derive(Default)]
pub(crate) struct Groups(RwLock<HashMap<Gid, Group>>);

/// The group that a datagram's global route header names.
fn group_of(header: &Header, payload: Bytes<'_>) -> Option<Gid> {
    let (gid, _) = payload.split(24).1.take().filter(|_| header.flags.contains(Flags::GLOBAL))?;
    Some(Gid(gid))
}

impl Endpoint {
    pub(crate) fn join_group(&self, pair: &Arc<Pair>, gid: Gid) -> Result<()> {
        self.check_infiniband("multicast on RoCE")?;
        if pair.service() != Service::Ud || !gid.is_multicast() {
            return Err(Error::invalid(
                "only a datagram queue pair can join, and only a multicast GID",
            ));
        }
        let mut groups = self.groups.0.write().unwrap_or_else(PoisonError::into_inner);
        match groups.get_mut(&gid) {
            Some(group) if group.members.iter().any(|member| Arc::ptr_eq(member, pair)) => {}
            Some(group) if group.members.len() < MAX_GROUP_MEMBERS as usize => {
                group.members.push(pair.clone())
            }
            Some(_) => return Err(Error::full("the multicast group")),
            None => {
                let name = Name::of_address(NameSpace::Group, gid.0);
                let ticket = (groups.len() < MAX_GROUPS as usize)
                    .then(|| self.publish(&name, |_| false).ok());
                let ticket =
                    ticket.flatten().ok_or(Error::full("the table of multicast groups"))?;
                groups.insert(gid, Group { ticket, members: vec![pair.clone()] });
            }
        }
        Ok(())
    }

    /// Takes a queue pair out of the groups that `pick` selects, and returns whether it was in any.
    pub(crate) fn leave(&self, pair: &Pair, pick: impl Fn(Gid) -> bool) -> bool {
        let mut left = false;
        self.groups.0.write().unwrap_or_else(PoisonError::into_inner).retain(|gid, group| {
            let before = group.members.len();
            group.members.retain(|member| !(std::ptr::eq(&**member, pair) && pick(*gid)));
            left |= group.members.len() < before;
            if group.members.is_empty() {
                self.fabric.withdraw_name(group.ticket);
            }
            !group.members.is_empty()
        });
        left
    }

    pub(super) fn leave_groups(&self, pair: &Pair) {
        if pair.service() == Service::Ud {
            self.leave(pair, |_| true);
        }
    }

    pub(crate) fn is_in_group(&self, pair: &Arc<Pair>) -> bool {
        let groups = self.groups.0.read().unwrap_or_else(PoisonError::into_inner);
        groups.values().flat_map(|group| &group.members).any(|member| Arc::ptr_eq(member, pair))
    }

    #[cold]
    pub(crate) fn deliver_to_group(&self, header: &Header, payload: Bytes<'_>) {
        let groups = self.groups.0.read().unwrap_or_else(PoisonError::into_inner);
        let group = group_of(header, payload).and_then(|gid| groups.get(&gid));
        for member in group.into_iter().flat_map(|group| &group.members) {
            member.machine.receive(&Turn::new(self, member), header, payload);
        }
    }
}

impl Turn<'_> {
    #[cold]
    pub(super) fn send_to_group(
        &self,
        route: &mut Route,
        header: &Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Sent {
        let mut buffer = [0; BASE_PAYLOAD];
        let datagram = &mut buffer[..len.min(BASE_PAYLOAD)];
        if fill((&mut *datagram).into()).is_err() {
            route.served.clear();
            return Sent::Denied;
        }
        let datagram = Bytes::from(&*datagram);
        let names = &self.endpoint.fabric.directory.names;
        let name = group_of(header, datagram).map(|gid| Name::of_address(NameSpace::Group, gid.0));
        for member in name.into_iter().flat_map(|name| names.holders(name)) {
            let Ok(Some(peer)) = self.endpoint.reach(member) else { continue };
            if !route.served.contains(&member) {
                let copy = cordage_link::outbound::copy_of(datagram);
                if self.send_to(&peer, header, datagram.len(), copy) == Sent::Later {
                    return Sent::Later;
                }
                route.served.push(member);
            }
        }
        route.served.clear();
        Sent::Done
    }
}

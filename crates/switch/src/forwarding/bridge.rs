//! Who has which address, and which ports a frame is for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::{Frame, Mac, PortId, Reason, Standing, TenantId, Tenants, Vlans};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A container or a machine, which is not trusted with anybody else's address.
    Edge,
    Uplink,
    Peer,
}

#[derive(Clone, Debug)]
pub(crate) struct Rules {
    pub role: Role,
    pub tenant: Option<TenantId>,
    /// Every VLAN that it carries.
    pub vlans: Vlans,
    /// The addresses that are its alone. An edge without any takes the first that it sends from.
    pub macs: Vec<Mac>,
    /// How many more it may learn.
    pub addresses: u32,
}

struct Member {
    rules: Rules,
    adopted: Option<Mac>,
    learnt: u32,
    is_up: bool,
    /// An uplink's VLANs that another host's uplink carries for it.
    standby: Vlans,
    /// A peer's host.
    host: String,
}

impl Member {
    fn adopts(&self) -> bool {
        self.rules.role == Role::Edge && self.rules.macs.is_empty() && self.adopted.is_none()
    }

    fn carries(&self, vlan: u16) -> bool {
        self.rules.vlans.contains(vlan) && !self.standby.contains(vlan)
    }
}

struct Learnt {
    port: PortId,
    seen: u64,
}

/// An address, for listing.
pub(crate) struct Known {
    pub mac: Mac,
    pub port: PortId,
    /// If it was learnt, its VLAN and when it was last seen.
    pub learnt: Option<(u16, u64)>,
}

/// Each port has a bound of its own on what it learns, so none can crowd another out of the table.
#[derive(Default)]
pub(crate) struct Bridge {
    pub tenants: Tenants,
    members: Vec<Option<Member>>,
    owners: HashMap<Mac, PortId>,
    table: HashMap<(u16, Mac), Learnt>,
}

fn member(members: &mut [Option<Member>], port: PortId) -> &mut Member {
    members[port].as_mut().expect("the port is on the bridge")
}

impl Bridge {
    fn member(&self, port: PortId) -> &Member {
        self.members[port].as_ref().expect("the port is on the bridge")
    }

    pub fn rules(&self, port: PortId) -> &Rules {
        &self.member(port).rules
    }

    pub fn owner(&self, mac: Mac) -> Option<PortId> {
        self.owners.get(&mac).copied()
    }

    /// It starts down. Its addresses must have no [owner](Self::owner).
    pub fn add(&mut self, port: PortId, rules: Rules) {
        self.unlearn(|mac, _| rules.macs.contains(&mac));
        self.owners.extend(rules.macs.iter().map(|mac| (*mac, port)));
        self.members.resize_with(self.members.len().max(port + 1), || None);
        let (standby, host) = Default::default();
        self.members[port] =
            Some(Member { rules, adopted: None, learnt: 0, is_up: false, standby, host });
    }

    pub fn remove(&mut self, port: PortId) {
        self.set_up(port, false);
        self.owners.retain(|_, owner| *owner != port);
        self.members[port] = None;
    }

    pub fn is_up(&self, port: PortId) -> bool {
        self.member(port).is_up
    }

    /// A port that is down keeps only the addresses that it was added with.
    pub fn set_up(&mut self, port: PortId, is_up: bool) {
        let member = member(&mut self.members, port);
        member.is_up = is_up;
        if !is_up {
            if let Some(mac) = member.adopted.take() {
                self.owners.remove(&mac);
            }
            self.unlearn(|_, learnt| learnt.port == port);
        }
    }

    pub fn set_host(&mut self, port: PortId, host: &str) {
        host.clone_into(&mut member(&mut self.members, port).host);
    }

    pub fn set_standby(&mut self, port: PortId, vlans: Vlans) {
        member(&mut self.members, port).standby = vlans;
    }

    pub fn is_standing_by(&self, port: PortId) -> bool {
        self.member(port).standby.first().is_some()
    }

    /// Forgets what is behind uplinks and peers, since the way there has changed.
    pub fn forget_distant(&mut self) {
        let is_distant = |it: &Member| it.rules.role != Role::Edge;
        let distant: Vec<_> =
            self.members.iter().map(|it| it.as_ref().is_some_and(is_distant)).collect();
        self.unlearn(|_, learnt| distant[learnt.port]);
    }

    /// Forgets the addresses that were last seen before this time.
    pub fn expire(&mut self, before: u64) {
        self.unlearn(|_, learnt| learnt.seen < before);
    }

    fn unlearn(&mut self, picks: impl Fn(Mac, &Learnt) -> bool) {
        for (_, learnt) in self.table.extract_if(|(_, mac), learnt| picks(*mac, learnt)) {
            member(&mut self.members, learnt.port).learnt -= 1;
        }
    }

    pub fn address_count(&self, port: PortId) -> u64 {
        let member = self.member(port);
        member.rules.macs.len() as u64
            + u64::from(member.adopted.is_some())
            + u64::from(member.learnt)
    }

    pub fn addresses(&self) -> impl Iterator<Item = Known> {
        let own = self.owners.iter().map(|(&mac, &port)| Known { mac, port, learnt: None });
        own.chain(self.table.iter().map(|(&(vlan, mac), it)| Known {
            mac,
            port: it.port,
            learnt: Some((vlan, it.seen)),
        }))
    }

    /// Checks that a frame's port may send it, and learns its sender. False means that another uplink
    /// has the frame too, and so this one ignores it.
    pub fn admit(&mut self, now: u64, frame: &Frame<'_>) -> Result<bool, Reason> {
        let (port, vlan, mac) = (frame.meta.source, frame.meta.vlan(), frame.sender());
        let from = self.member(port);
        if from.standby.contains(vlan) {
            return Ok(false);
        }
        let is_cut_off = self.tenants.standing(frame.meta.tenant) == Standing::CutOff;
        if !from.is_up || !from.carries(vlan) || is_cut_off || frame.destination().is_link_local() {
            return Err(Reason::Denied);
        }
        let is_edge = from.rules.role == Role::Edge;
        if is_edge && (from.rules.macs.first() == Some(&mac) || from.adopted == Some(mac)) {
            return Ok(true);
        }
        if let Some(owner) = self.owner(mac) {
            return if owner == port { Ok(true) } else { Err(Reason::Spoofed) };
        }
        if from.adopts() {
            // It would be the port's in every VLAN, so it must be nobody's in any.
            let is_taken = |vlan| self.table.contains_key(&(vlan, mac));
            if is_taken(vlan) || self.table.keys().any(|(_, other)| *other == mac) {
                return Err(Reason::Spoofed);
            }
            self.owners.insert(mac, port);
            member(&mut self.members, port).adopted = Some(mac);
            return Ok(true);
        }
        let has_room = from.learnt < from.rules.addresses;
        match self.table.entry((vlan, mac)) {
            Entry::Occupied(mut entry) if entry.get().port == port => entry.get_mut().seen = now,
            Entry::Occupied(mut entry) => {
                // An address moves only between uplinks and peers.
                let old = member(&mut self.members, entry.get().port);
                if is_edge || old.rules.role == Role::Edge {
                    return Err(Reason::Spoofed);
                }
                old.learnt -= 1;
                if has_room {
                    entry.insert(Learnt { port, seen: now });
                    member(&mut self.members, port).learnt += 1;
                } else {
                    entry.remove();
                }
            }
            Entry::Vacant(place) if has_room => {
                place.insert(Learnt { port, seen: now });
                member(&mut self.members, port).learnt += 1;
            }
            Entry::Vacant(_) if is_edge => return Err(Reason::Spoofed),
            Entry::Vacant(_) => {}
        }
        Ok(true)
    }

    /// Fills `targets` with the ports that an admitted frame is for.
    pub fn route(&self, frame: &Frame<'_>, targets: &mut Vec<PortId>) -> Result<(), Reason> {
        let (source, vlan, mac) = (frame.meta.source, frame.meta.vlan(), frame.destination());
        let from = self.member(source);
        // Every peer hears from the first switch itself, so a frame crosses the fabric once.
        let is_beyond = |port: PortId, to: &Member| {
            port != source && (from.rules.role, to.rules.role) != (Role::Peer, Role::Peer)
        };
        let reaches =
            |to: &Member| self.tenants.reach(frame.meta.tenant, &from.host, to.rules.tenant);
        targets.clear();
        let known = self.owner(mac).filter(|port| self.member(*port).carries(vlan));
        if let Some(port) = known.or_else(|| Some(self.table.get(&(vlan, mac))?.port)) {
            let to = self.member(port);
            if is_beyond(port, to) && to.carries(vlan) {
                reaches(to).then(|| targets.push(port)).ok_or(Reason::Denied)?;
            }
            return Ok(());
        }
        for (port, to) in self.members.iter().enumerate() {
            let Some(to) = to.as_ref().filter(|to| to.is_up && to.carries(vlan)) else { continue };
            // An edge whose addresses are all known does not overhear those that are not.
            let may_have_it = to.rules.role != Role::Edge || to.rules.addresses > 0 || to.adopts();
            if (mac.is_group() || may_have_it) && is_beyond(port, to) && reaches(to) {
                targets.push(port);
            }
        }
        Ok(())
    }
}

//! A port: its device, its chain and its counters.

use std::ops::{Index, IndexMut};

use crate::fabric::record::Hello;
use crate::fabric::{Line, Search};
use crate::forwarding::{
    Abilities, Frame, MAX_PORTS, PortId, Queue, Reason, Standing, TenantId, Tenants,
};
use crate::ports::tap::Tap;
use crate::ports::uplink::Uplink;
use crate::ports::vm::Vm;
use crate::ports::{Received, Sent};
use crate::report::Counters;
use crate::{Address, PortOptions};

/// The way to a service or to another switch, which is dialled again whenever it ends.
pub(super) struct Link {
    pub address: Address,
    pub line: Option<Line>,
    pub search: Option<Search>,
    /// Why it has no line. It is `None` until the first attempt has ended.
    pub trouble: Option<String>,
}

impl Link {
    pub fn to(address: &Address) -> Self {
        Self { address: address.clone(), line: None, search: None, trouble: None }
    }

    /// Hangs up.
    pub fn fail(&mut self, why: impl ToString) {
        (self.line, self.search, self.trouble) = (None, None, Some(why.to_string()));
    }

    pub fn put(&mut self, frame: &Frame<'_>, tenants: &Tenants) -> Option<bool> {
        Some(self.line.as_mut()?.put(frame, tenants.name(frame.meta.tenant)))
    }
}

/// One service of a chain.
pub(super) struct Stage {
    pub link: Link,
    pub queue: Queue,
    /// The frames that the service has.
    pub lent: u64,
    /// Since when it has owed an answer, and given none.
    pub owed_since: Option<u64>,
    /// Whether it has answered on this line.
    pub has_answered: bool,
}

impl Stage {
    pub fn new(address: &Address) -> Self {
        let (link, queue) = (Link::to(address), Queue::default());
        Self { link, queue, lent: 0, owed_since: None, has_answered: false }
    }

    /// Whether its service is known to be missing, or has owed an answer since before this time.
    pub fn has_failed(&self, stalled_before: u64) -> bool {
        match self.link.line {
            Some(_) => self.owed_since.is_some_and(|since| since < stalled_before),
            None => self.link.trouble.is_some(),
        }
    }
}

pub(super) enum Device {
    Tap(Tap),
    Uplink(Uplink),
    Vm(Vm),
    Peer(Box<Link>),
}

impl Device {
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Received<'a> {
        match self {
            Self::Tap(tap) => tap.receive(buffer),
            Self::Uplink(uplink) => uplink.receive(buffer),
            Self::Vm(vm) => vm.receive(buffer),
            Self::Peer(_) => Received::Nothing,
        }
    }

    pub fn abilities(&self) -> Abilities {
        if let Self::Vm(vm) = self { vm.abilities() } else { Abilities::ALL }
    }

    pub fn is_gone(&self) -> bool {
        match self {
            Self::Tap(tap) => tap.is_gone(),
            Self::Uplink(uplink) => uplink.is_running().is_none(),
            Self::Vm(_) | Self::Peer(_) => false,
        }
    }
}

/// The part of a port that takes frames from its queue.
pub(super) struct Outlet<'a> {
    port: PortId,
    device: &'a mut Device,
    counters: &'a mut Counters,
    untagged: u16,
    tenant: Option<TenantId>,
    is_captured: bool,
}

impl Outlet<'_> {
    /// False if it has no room for now.
    pub fn send(
        &mut self,
        frame: &Frame<'_>,
        tenants: &Tenants,
        clients: &mut [super::Client],
    ) -> bool {
        let tag = frame.meta.tag(self.untagged);
        let sent = match &mut *self.device {
            _ if tenants.standing(self.tenant) == Standing::Suspended => Sent::Full,
            Device::Tap(tap) => tap.send(frame, tag),
            Device::Uplink(uplink) => uplink.send(frame, tag),
            Device::Vm(vm) => vm.send(frame, tag),
            Device::Peer(link) => match link.put(frame, tenants) {
                Some(true) => Sent::Taken,
                Some(false) => Sent::Full,
                None => Sent::Lost(Reason::Overflow),
            },
        };
        match sent {
            Sent::Taken => {
                let (frames, bytes) = frame.size();
                self.counters.received_frames += frames;
                self.counters.received_bytes += bytes;
                if self.is_captured {
                    super::clients::capture(clients, self.port, false, frame.bytes, tag);
                }
            }
            Sent::Lost(reason) => self.counters.drops.count(reason, 1),
            Sent::Full => {}
        }
        sent != Sent::Full
    }
}

pub(super) struct Port {
    pub options: PortOptions,
    pub mtu: u32,
    pub tenant: Option<TenantId>,
    pub device: Device,
    pub queue: Queue,
    pub stages: Vec<Stage>,
    pub counters: Counters,
    /// Why it is down.
    pub trouble: Option<String>,
    /// What a peer has been told in this tick, and what it has said.
    pub greeting: Option<Hello>,
    pub heard: Option<Hello>,
    /// Whether it may have frames to read, and whether those are waiting for a rate.
    pub is_readable: bool,
    pub is_throttled: bool,
    /// Whether it has something to flush, or frames in a queue.
    pub is_busy: bool,
    pub is_captured: bool,
    /// When a frame was last read from it.
    pub served: u64,
}

impl Port {
    pub fn wake(&mut self) {
        (self.is_readable, self.is_busy) = (true, true);
        self.queue.unblock();
    }

    pub fn outlet(&mut self, port: PortId) -> (&mut Queue, Outlet<'_>) {
        let Self { queue, device, counters, tenant, is_captured, options, .. } = self;
        let (untagged, tenant, is_captured) = (options.vlan, *tenant, *is_captured);
        (queue, Outlet { port, device, counters, untagged, tenant, is_captured })
    }

    /// Its link to a peer, or to this stage of its chain.
    pub fn link(&mut self, stage: Option<usize>) -> Option<&mut Link> {
        match (stage, &mut self.device) {
            (Some(stage), _) => self.stages.get_mut(stage).map(|stage| &mut stage.link),
            (None, Device::Peer(link)) => Some(link),
            (None, _) => None,
        }
    }

    /// A service that has owed an answer since before this time has stalled.
    pub fn stalled_before(&self, now: u64) -> u64 {
        now.saturating_sub(self.options.chain_timeout.as_nanos() as u64)
    }
}

#[derive(Default)]
pub(super) struct Ports(Vec<Option<Port>>);

impl Ports {
    pub fn get_mut(&mut self, id: PortId) -> Option<&mut Port> {
        self.0.get_mut(id)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (PortId, &Port)> {
        self.0.iter().enumerate().filter_map(|(id, port)| Some((id, port.as_ref()?)))
    }

    pub fn ids(&self) -> Vec<PortId> {
        self.iter().map(|(id, _)| id).collect()
    }

    pub fn named(&self, name: &str) -> Option<PortId> {
        self.iter().find(|(_, port)| port.options.name == name).map(|(id, _)| id)
    }

    pub fn vacancy(&self) -> Option<PortId> {
        (0..MAX_PORTS).find(|id| self.0.get(*id).is_none_or(Option::is_none))
    }

    pub fn insert(&mut self, id: PortId, port: Port) {
        self.0.resize_with(self.0.len().max(id + 1), || None);
        self.0[id] = Some(port);
    }

    pub fn remove(&mut self, id: PortId) -> Port {
        self.0[id].take().expect("there is such a port")
    }
}

impl Index<PortId> for Ports {
    type Output = Port;

    fn index(&self, id: PortId) -> &Port {
        self.0[id].as_ref().expect("there is such a port")
    }
}

impl IndexMut<PortId> for Ports {
    fn index_mut(&mut self, id: PortId) -> &mut Port {
        self.get_mut(id).expect("there is such a port")
    }
}

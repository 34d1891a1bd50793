//! Adding, removing and describing ports.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail, ensure};

use super::Switch;
use super::clients::Client;
use super::events::Token;
use super::port::{Device, Link, Port, Stage};
use crate::admin::DEFAULT_MTU;
use crate::control::{Answer, Order};
use crate::forwarding::{
    MAX_MTU, MAX_PORTS, MILLISECOND, PortId, Queue, Role, Rules, Standing, Vlans,
};
use crate::ports::tap::Tap;
use crate::ports::uplink::Uplink;
use crate::ports::vm::Vm;
use crate::report::{Counters, Kind, Settings, State, Station, Summary};
use crate::{Attach, PortOptions, log};

/// What an uplink or a peer learns unless it is told otherwise.
const DEFAULT_ADDRESSES: u32 = 4096;
const STATIONS_IN_A_MESSAGE: usize = 512;

fn tagged(options: &PortOptions) -> Vlans {
    let is_peer = matches!(options.attach, Attach::Peer(_));
    options.tagged.clone().unwrap_or_else(|| if is_peer { Vlans::all() } else { Vlans::default() })
}

impl Switch {
    pub(super) fn obey(
        &mut self,
        mut client: Client,
        order: Result<Order>,
        device: Option<OwnedFd>,
    ) {
        let outcome = match order {
            Err(error) => Err(error),
            Ok(Order::Add(options)) => self.add(*options, device),
            Ok(Order::Reload) => self.reload(),
            Ok(Order::List) => {
                let mut ids = self.ports.ids();
                ids.sort_by_key(|id| &self.ports[*id].options.name);
                ids.into_iter().for_each(|id| client.say(&Answer::Port(self.describe(id).into())));
                Ok(())
            }
            Ok(Order::Addresses) => {
                let stations = self.stations();
                let parts = stations.chunks(STATIONS_IN_A_MESSAGE);
                parts.for_each(|part| client.say(&Answer::Stations(part.into())));
                Ok(())
            }
            Ok(Order::Remove(name)) => match self.find(&name) {
                Err(error) => Err(error),
                Ok(id) => {
                    let port = self.detach(id);
                    self.review();
                    self.post_bulletin();
                    return self.dispose(move || {
                        drop(port);
                        client.finish(Ok(()));
                    });
                }
            },
            Ok(Order::Capture(name)) => match self.find(&name) {
                Err(error) => Err(error),
                Ok(id) => {
                    client.start_capture(id);
                    return self.clients.push(client);
                }
            },
        };
        // So whoever has had an answer finds `cordage status` at least as fresh.
        self.post_bulletin();
        client.finish(outcome);
        self.clients.push(client);
    }

    fn find(&self, name: &str) -> Result<PortId> {
        self.ports.named(name).with_context(|| format!("the switch has no port called {name:?}"))
    }

    fn cap(&self, options: &PortOptions) -> Option<u64> {
        let is_uplink = matches!(options.attach, Attach::Uplink(_));
        options.rate.or(self.bridge.tenants.device_rate.filter(|_| is_uplink))
    }

    pub(super) fn reload(&mut self) -> Result<()> {
        self.bridge.tenants.load(&(self.options.policy)()?);
        for id in self.ports.ids() {
            let cap = self.cap(&self.ports[id].options);
            self.ports[id].queue.set_cap(cap);
        }
        self.review();
        log("the policy has been read again");
        Ok(())
    }

    /// A new port's rules, unless they clash with another's.
    fn rules(&self, options: &PortOptions) -> Result<Rules> {
        let name = |id: PortId| &self.ports[id].options.name;
        ensure!(
            self.ports.named(&options.name).is_none(),
            "there is a port called {} already",
            options.name
        );
        for mac in &options.macs {
            if let Some(owner) = self.bridge.owner(*mac) {
                ensure!(
                    options.is_edge() || self.bridge.rules(owner).role != Role::Uplink,
                    "its interface has the address of the uplink {}; for the VLANs of one card, add \
                     the card once with --tagged",
                    name(owner)
                );
                bail!("{mac} is the address of port {}", name(owner));
            }
        }
        let tenant = options.tenant.as_ref().map(|tenant| {
            self.bridge.tenants.find(tenant.as_bytes()).with_context(|| {
                format!("the switch's policy has no tenant called {tenant:?}; see its --config")
            })
        });
        let (role, addresses) = match options.attach {
            Attach::Tap { .. } | Attach::Vm(_) => (Role::Edge, 0),
            Attach::Uplink(_) => (Role::Uplink, DEFAULT_ADDRESSES),
            Attach::Peer(_) => (Role::Peer, DEFAULT_ADDRESSES),
        };
        let vlans = tagged(options).with(options.vlan);
        for (id, _) in self.ports.iter().filter(|_| role == Role::Uplink) {
            let other = self.bridge.rules(id);
            if let Some(vlan) = other.vlans.and(&vlans).first().filter(|_| other.role == role) {
                bail!("VLAN {vlan} has the uplink {}, and a second could make a loop", name(id));
            }
        }
        let (macs, addresses) = (options.macs.clone(), options.addresses.unwrap_or(addresses));
        Ok(Rules { role, tenant: tenant.transpose()?, vlans, macs, addresses })
    }

    fn add(&mut self, options: PortOptions, device: Option<OwnedFd>) -> Result<()> {
        // An uplink comes with its interface's address.
        let macs = if options.is_edge() { options.macs.clone() } else { Vec::new() };
        PortOptions { macs, ..options.clone() }.check()?;
        let rules = self.rules(&options)?;
        let id = self
            .ports
            .vacancy()
            .with_context(|| format!("a switch has at most {MAX_PORTS} ports"))?;
        let watched = |writes| -> Result<OwnedFd> {
            let device = device.context("the switch is out of descriptors")?;
            self.events.add(&device, Token::Port(id), writes)?;
            Ok(device)
        };
        let device = match &options.attach {
            Attach::Tap { .. } => Device::Tap(Tap(watched(false)?)),
            Attach::Uplink(name) => Device::Uplink(Uplink::new(watched(true)?, name)?),
            Attach::Peer(address) => Device::Peer(Link::to(address).into()),
            Attach::Vm(path) => {
                let vm = Vm::listen(&options.name, path, self.events.bell(Token::Port(id)))?;
                self.janitor.mind(path);
                Device::Vm(vm)
            }
        };
        let mut queue = Queue::default();
        queue.set_cap(self.cap(&options));
        let port = Port {
            mtu: options.mtu.unwrap_or(if rules.role == Role::Peer {
                MAX_MTU
            } else {
                DEFAULT_MTU
            }),
            tenant: rules.tenant,
            stages: options.chain.iter().map(Stage::new).collect(),
            options,
            device,
            queue,
            counters: Counters::default(),
            trouble: None,
            greeting: None,
            heard: None,
            is_readable: true,
            is_throttled: false,
            is_busy: false,
            is_captured: false,
            served: 0,
        };
        self.ports.insert(id, port);
        self.bridge.add(id, rules);
        self.review();
        Ok(())
    }

    /// Takes a port off the switch. Its lines end at once, so that none of their completions is taken
    /// for the next port's.
    pub(super) fn detach(&mut self, id: PortId) -> Port {
        self.bridge.remove(id);
        self.clients.iter_mut().for_each(|client| client.end_capture(id));
        self.has_news = true;
        let mut port = self.ports.remove(id);
        port.stages.clear();
        port.link(None).into_iter().for_each(|link| link.fail("it has been removed"));
        port
    }

    /// Removes a port whose device has been deleted.
    pub(super) fn lose(&mut self, id: PortId) {
        let port = self.detach(id);
        log(format_args!("port {} is removed, since its interface has gone", port.options.name));
        self.dispose(|| drop(port));
    }

    /// A port's line of the status, and why it is not up.
    pub(super) fn summary(&self, id: PortId) -> (Summary, Option<String>) {
        let port = &self.ports[id];
        let stalled_before = port.stalled_before(self.now);
        let lacking =
            port.stages.iter().find(|it| !it.has_answered || it.has_failed(stalled_before));
        let (state, reason) = match (self.bridge.tenants.standing(port.tenant), lacking) {
            (Standing::CutOff, _) => {
                (State::Refused, Some("its tenant is cut off or removed".into()))
            }
            (Standing::Suspended, _) => (State::Suspended, Some("its tenant is suspended".into())),
            _ if !self.bridge.is_up(id) => (State::Down, port.trouble.clone()),
            (_, Some(stage @ Stage { link, .. })) => {
                let is_bypassed = port.options.fail_open && stage.has_failed(stalled_before);
                let why = link.trouble.as_deref().filter(|_| link.line.is_none());
                let why = format!("{}: {}", link.address, why.unwrap_or("it has not answered"));
                (if is_bypassed { State::Bypassed } else { State::Closed }, Some(why))
            }
            _ if self.bridge.is_standing_by(id) => {
                (State::Standby, Some("a peer's uplink is in use".into()))
            }
            _ => (State::Up, None),
        };
        let summary = Summary {
            port: port.options.name.clone(),
            owner: port.options.tenant.clone(),
            kind: match port.device {
                Device::Tap(_) => Kind::Tap,
                Device::Uplink(_) => Kind::Uplink,
                Device::Vm(_) => Kind::Vm,
                Device::Peer(_) => Kind::Peer,
            },
            state,
            addresses: self.bridge.address_count(id),
            counters: port.counters,
        };
        (summary, reason)
    }

    fn describe(&self, id: PortId) -> (Summary, Settings) {
        let ((summary, reason), Port { options, mtu, .. }) = (self.summary(id), &self.ports[id]);
        let settings = Settings {
            attached: match &options.attach {
                Attach::Tap { interface, netns: Some(netns) } => format!("{interface} in {netns}"),
                Attach::Tap { interface, .. } | Attach::Uplink(interface) => interface.clone(),
                Attach::Vm(path) => path.display().to_string(),
                Attach::Peer(address) => address.to_string(),
            },
            reason,
            vlan: options.vlan,
            tagged: tagged(options).to_string(),
            macs: options.macs.iter().map(ToString::to_string).collect(),
            mtu: *mtu,
            bits_per_second: self.cap(options),
            chain: options.chain.iter().map(ToString::to_string).collect(),
            fail_open: options.fail_open,
        };
        (summary, settings)
    }

    fn stations(&self) -> Vec<Station> {
        let stations = self.bridge.addresses().map(|known| Station {
            port: self.ports[known.port].options.name.clone(),
            vlan: known.learnt.map(|(vlan, _)| vlan),
            mac: known.mac.to_string(),
            idle_seconds: known.learnt.map(|(_, seen)| (self.now - seen) / (1000 * MILLISECOND)),
        });
        stations.collect()
    }
}

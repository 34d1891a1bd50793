//! Keeping up with what ports lead to: machines, carriers, services and other switches.

use anyhow::Result;
use cordage_fabric::Completion;
use cordage_fabric::dial::{Caller, Event};

use super::Switch;
use super::events::Token;
use super::port::Device;
use super::site::{Site, Visitor, has_daemon};
use crate::fabric::record::{Hello, Record, kind};
use crate::fabric::{Line, Search, Trade};
use crate::forwarding::{MAX_MTU, MAX_PORTS, PortId, Reason, Role, Vlans};
use crate::log;

/// What the fabric's frames may cost before the ports have their turn.
const QUANTUM: u64 = 256;
/// The switches that may have dialled this one, whether or not it has a port for them.
const MAX_VISITORS: usize = 8 * MAX_PORTS;

/// A port's link to its peer, or to a stage of its chain.
type Place = (PortId, Option<usize>);

fn line_id((port, stage): Place) -> u64 {
    (port << 8 | stage.map_or(0, |stage| stage + 1)) as u64
}

fn place_of(completion: &Completion) -> Place {
    let id = Line::owner(completion) as usize;
    (id >> 8, (id & 0xff).checked_sub(1))
}

impl Switch {
    /// Brings every port's state up to date.
    pub(super) fn review(&mut self) {
        if let Some(standings) = &self.standings {
            standings.apply(&mut self.bridge.tenants);
        }
        for id in self.ports.ids() {
            self.places(id).for_each(|place| self.connect(place));
            self.review_port(id);
            self.ports[id].wake();
        }
        self.elect_uplinks();
        self.has_news = true;
    }

    fn places(&self, id: PortId) -> impl Iterator<Item = Place> + use<> {
        (0..self.ports[id].stages.len()).map(Some).chain([None]).map(move |stage| (id, stage))
    }

    pub(super) fn review_port(&mut self, id: PortId) {
        let (mut heard, port) = (None, &self.ports[id]);
        let has_stopped = matches!(&port.device, Device::Vm(vm) if vm.has_stopped());
        let trouble = match &port.device {
            Device::Tap(_) => None,
            Device::Uplink(it) => (it.is_running() != Some(true)).then_some("it has no carrier"),
            Device::Vm(vm) => vm.trouble(),
            Device::Peer(link) if link.line.is_none() => {
                link.trouble.as_deref().or(Some("dialling"))
            }
            Device::Peer(_) => {
                let mut visitors = self.site.iter().flat_map(|site| site.visitors.values());
                heard = visitors.find(|it| self.is_peer(id, it)).map(|it| it.hello.clone());
                heard.is_none().then_some("it has no port for this switch, or is another tenant's")
            }
        };
        let (trouble, port) = (trouble.map(str::to_owned), &mut self.ports[id]);
        if self.bridge.is_up(id) && (has_stopped || trouble.is_some()) {
            self.bridge.set_up(id, false);
            port.counters.drops.count(Reason::Overflow, port.queue.clear());
        }
        if trouble.is_none() && !self.bridge.is_up(id) {
            self.bridge.set_up(id, true);
            // The peer by which its stations were reached may now go on standby.
            if self.bridge.rules(id).role == Role::Uplink {
                self.bridge.forget_distant();
            }
        }
        let uplinks = |hello: &Option<Hello>| hello.as_ref().map(|it| it.uplinks.clone());
        if uplinks(&heard).unwrap_or_default() != uplinks(&port.heard).unwrap_or_default() {
            self.bridge.forget_distant();
        }
        self.bridge.set_host(id, heard.as_ref().map_or("", |hello| &hello.host));
        (port.trouble, port.heard) = (trouble, heard);
    }

    /// The host and the name of the switch that a port has a line to.
    fn peer(&self, id: PortId) -> Option<(u16, &str)> {
        let Device::Peer(link) = &self.ports[id].device else { return None };
        Some((link.line.as_ref()?.lid, &link.address.name))
    }

    fn is_peer(&self, id: PortId, visitor: &Visitor) -> bool {
        self.peer(id) == Some((visitor.caller.identity().lid, &visitor.hello.switch))
    }

    fn own_name(&self) -> Option<(u16, &str)> {
        Some((self.site.as_ref()?.device().port().lid, &self.options.name))
    }

    /// Two uplinks to one network would make a loop. So of the joined switches that have one in a VLAN,
    /// only the first by LID and name uses it.
    fn elect_uplinks(&mut self) {
        let (mut own, mut taken, ids) = (Vlans::default(), Vlans::default(), self.ports.ids());
        for &id in ids.iter().filter(|id| self.bridge.is_up(**id)) {
            let rules = self.bridge.rules(id);
            match &self.ports[id].heard {
                Some(hello) if self.peer(id) < self.own_name() => {
                    taken = taken.or(&hello.uplinks.and(&rules.vlans));
                }
                _ if rules.role == Role::Uplink => own = own.or(&rules.vlans),
                _ => {}
            }
        }
        for id in ids {
            let rules = self.bridge.rules(id);
            if rules.role == Role::Uplink {
                self.bridge.set_standby(id, taken.and(&rules.vlans));
            } else if rules.role == Role::Peer {
                let hello = Hello { uplinks: own.and(&rules.vlans), ..self.hello(id) };
                let port = &mut self.ports[id];
                let is_due = port.greeting.as_ref() != Some(&hello);
                let line = port.link(None).and_then(|link| link.line.as_mut());
                if is_due && line.is_some_and(|line| line.greet(&hello)) {
                    port.greeting = Some(hello);
                }
            }
        }
    }

    fn hello(&self, id: PortId) -> Hello {
        let options = &self.ports[id].options;
        Hello {
            switch: self.options.name.clone(),
            host: self.bridge.tenants.host.clone(),
            port: options.name.clone(),
            tenant: options.tenant.clone(),
            uplinks: Vlans::default(),
        }
    }

    /// Starts to dial a link that has no line, or takes what that has come to.
    fn connect(&mut self, place @ (id, stage): Place) {
        let Some(link) = self.ports[id].link(stage).filter(|link| link.line.is_none()) else {
            return;
        };
        let Some(site) = &self.site else { return self.hang_up(place, "the daemon is away") };
        let outcome = match &link.search {
            Some(search) => search.take(),
            None => {
                let trade = if stage.is_some() { Trade::Service } else { Trade::Switch };
                let means = (site.dialler.clone(), self.events.bell(Token::Change));
                match Search::start(means, (trade, link.address.clone()), link.trouble.is_some()) {
                    Ok((search, thread)) => {
                        link.search = Some(search);
                        return self.threads.push(thread);
                    }
                    Err(error) => Some(Err(error)),
                }
            }
        };
        match outcome {
            None => {}
            Some(Ok(line)) => {
                self.adopt(place, line).unwrap_or_else(|why| self.hang_up(place, why))
            }
            Some(Err(error)) => {
                link.trouble = Some(format!("{error:#}"));
                self.abandon(place);
            }
        }
    }

    fn adopt(&mut self, place @ (id, stage): Place, mut line: Line) -> Result<()> {
        if let (None, Device::Peer(link)) = (stage, &self.ports[id].device) {
            let far = Some((line.lid, &*link.address.name));
            anyhow::ensure!(far != self.own_name(), "it is this switch itself");
            let is_double = self.ports.iter().any(|(other, _)| self.peer(other) == far);
            anyhow::ensure!(!is_double, "another port leads to it");
            self.ports[id].greeting = None;
        } else {
            line.greet(&self.hello(id));
        }
        line.start(line_id(place))?;
        let link = self.ports[id].link(stage).expect("it has been dialled");
        (link.line, link.search) = (Some(line), None);
        stage.into_iter().for_each(|stage| self.ports[id].stages[stage].queue.unblock());
        Ok(())
    }

    /// Ends a link's line, and has it dialled again.
    fn hang_up(&mut self, place @ (id, stage): Place, why: impl ToString) {
        self.ports[id].link(stage).into_iter().for_each(|link| link.fail(why.to_string()));
        self.abandon(place);
        if self.site.is_some() {
            self.events.bell(Token::Change).ring();
        }
    }

    /// Gives up the frames that a missing service has, or that wait for it.
    fn abandon(&mut self, (id, stage): Place) {
        let port = &mut self.ports[id];
        if let Some(stage) = stage.map(|stage| &mut port.stages[stage]) {
            let lost = std::mem::take(&mut stage.lent) + stage.queue.clear();
            port.counters.drops.count(Reason::Unserved, lost);
            (stage.owed_since, stage.has_answered) = (None, false);
        }
    }

    /// Leaves a fabric whose daemon has ended, and joins that of the next.
    pub(super) fn mend_site(&mut self) {
        if self.site.take_if(|site| site.device().has_failed()).is_some() {
            log("the fabric has failed, so peers and services are out of reach");
            for id in self.ports.ids() {
                self.places(id).for_each(|place| self.hang_up(place, "the daemon is away"));
            }
        }
        if let Some(joining) = self.joining.take_if(|it| it.is_finished()) {
            self.site = joining.join().ok().and_then(Result::ok);
            self.site.iter().for_each(|_| log("the fabric is back"));
            self.is_fabric_ready = true;
        }
        let is_due = self.site.is_none() && self.joining.is_none();
        if is_due && (self.standings.is_none() || has_daemon(&self.options.fabric)) {
            let (fabric, name) = (self.options.fabric.clone(), self.options.name.clone());
            let events = self.events.clone();
            let join = move || Site::open(&fabric, &name, &events);
            self.joining = std::thread::Builder::new().name("join".into()).spawn(join).ok();
        }
    }

    /// Takes in what the fabric has brought. Once there is nothing, its next event wakes the loop.
    pub(super) fn poll_fabric(&mut self, buffer: &mut [u8]) {
        let mut poll = |this: &mut Self| -> Result<bool> {
            if this.take_events(buffer)? {
                return Ok(true);
            }
            let Some(site) = &this.site else { return Ok(false) };
            site.desk.bound.arm()?;
            site.dialler.channel.events().remove(|_| true);
            site.dialler.completions.arm(false)?;
            let has_more = this.take_events(buffer)?;
            this.site.iter().filter(|_| !has_more).for_each(|it| it.device().prepare_to_block());
            Ok(has_more)
        };
        // A device that has failed is noticed at the next tick.
        self.is_fabric_ready = poll(self).unwrap_or(false);
    }

    fn take_events(&mut self, buffer: &mut [u8]) -> Result<bool> {
        self.work = 0;
        while let Some(site) = self.site.as_ref().filter(|_| self.work < QUANTUM) {
            let Some(completion) = site.dialler.completions.poll()? else { break };
            self.work += 1;
            self.complete(&completion, buffer);
        }
        let has_completed = std::mem::take(&mut self.work) > 0;
        while let Some(site) = self.site.as_mut().filter(|_| self.work < QUANTUM) {
            let Some(event) = site.desk.bound.pop()? else { break };
            let message = site.desk.collect(&event, buffer)?;
            self.work += 1;
            match event {
                Event::Message(caller, _) if self.hear(&caller, message).is_none() => {
                    caller.hang_up()
                }
                Event::Closed(caller) => {
                    self.site.iter_mut().for_each(|it| drop(it.visitors.remove(&caller.number())));
                    self.events.bell(Token::Change).ring();
                }
                _ => {}
            }
        }
        Ok(has_completed || self.work > 0)
    }

    /// Takes a message from another switch. `None` means that it is not one, or has broken the rules.
    fn hear(&mut self, caller: &Caller, mut message: &mut [u8]) -> Option<()> {
        self.site.as_ref().filter(|site| site.tenant == caller.identity().tenant)?;
        let mut port = None;
        while let Some(record) = Record::take(&mut message) {
            if record.head.kind == kind::HELLO {
                self.welcome(caller, record.hello()?)?;
                port = None;
                continue;
            }
            let visitor = self.site.as_ref()?.visitors.get(&caller.number())?;
            port = port
                .or_else(|| self.ports.iter().map(|it| it.0).find(|id| self.is_peer(*id, visitor)));
            if let Some(id) = port {
                self.arrive(id, self.bridge.tenants.named(record.tenant), record.into_raw());
            }
        }
        message.is_empty().then_some(())
    }

    fn welcome(&mut self, caller: &Caller, hello: Hello) -> Option<()> {
        let (visitors, lid) = (&mut self.site.as_mut()?.visitors, caller.identity().lid);
        if visitors.get(&caller.number()).is_some_and(|known| known.hello == hello) {
            return Some(());
        }
        // A switch that has dialled again has given up its earlier line, though that may not show here.
        let is_earlier = |number: &u32, it: &mut Visitor| {
            *number != caller.number()
                && (it.caller.identity().lid, &it.hello.switch) == (lid, &hello.switch)
        };
        visitors.extract_if(is_earlier).for_each(|(_, earlier)| earlier.caller.hang_up());
        (visitors.len() < MAX_VISITORS).then_some(())?;
        visitors.insert(caller.number(), Visitor { caller: caller.clone(), hello });
        self.review();
        Some(())
    }

    fn complete(&mut self, completion: &Completion, buffer: &mut [u8]) {
        let place @ (id, stage) = place_of(completion);
        let Some(port) = self.ports.get_mut(id) else { return };
        let Some(line) = port.link(stage).and_then(|link| link.line.as_mut()) else { return };
        let Some(answer) = line.complete(completion, buffer) else {
            return self.hang_up(place, "the connection has ended");
        };
        port.is_busy = true;
        match stage {
            None => port.queue.unblock(),
            Some(_) if !completion.is_receive() => {}
            Some(stage) => {
                if self.take_answer(id, stage, answer).is_none() {
                    self.hang_up(place, "its answer is malformed");
                }
            }
        }
    }

    /// Sends on the frames that a service has passed. `None` means that it has broken the rules.
    fn take_answer(&mut self, id: PortId, index: usize, mut answer: &mut [u8]) -> Option<()> {
        let stage = &mut self.ports[id].stages[index];
        (stage.owed_since, stage.has_answered, self.has_news) = (None, true, true);
        stage.queue.unblock();
        while let Some(record) = Record::take(&mut answer) {
            let (head, port) = (record.head, &mut self.ports[id]);
            if head.kind == kind::HELLO {
                continue;
            }
            port.stages[index].lent = port.stages[index].lent.checked_sub(1)?;
            let (named, own) = (self.bridge.tenants.named(record.tenant), port.tenant);
            let is_peer = matches!(port.device, Device::Peer(_));
            let frame = match head.kind {
                kind::DROPPED => Err(Reason::Filtered),
                _ => record.into_raw().parse(0, MAX_MTU),
            };
            match frame {
                Err(reason) => self.count(id, reason),
                Ok(frame) if !self.bridge.rules(id).vlans.contains(frame.meta.vlan()) => {
                    self.count(id, Reason::Denied);
                }
                Ok(mut frame) if head.kind == kind::INBOUND => {
                    (frame.meta.source, frame.meta.tenant) =
                        (usize::from(head.source) % MAX_PORTS, named);
                    self.inbound(id, index, &frame);
                }
                Ok(mut frame) => {
                    (frame.meta.source, frame.meta.tenant) =
                        (id, if is_peer { named } else { own });
                    self.outbound(index + 1, &frame);
                }
            }
        }
        answer.is_empty().then_some(())
    }
}

//! A frame's way: in by a port and out through its chain, across the bridge, and in through each
//! target's chain to its queue.

use super::port::{Device, Stage};
use super::{Switch, clients};
use crate::forwarding::{Frame, Meta, PortId, Raw, Reason, TenantId, offload};
use crate::ports::Received;

/// What one port's frames may cost before the others have their turn. Reading a frame costs 1, and so
/// does each copy that is delivered; either costs 1 more for each 8 KiB.
const QUANTUM: u64 = 64;
/// The frames that leave one queue in a turn.
const DRAIN: usize = 64;

fn cost(bytes: &[u8]) -> u64 {
    1 + (bytes.len() as u64 >> 13)
}

impl Switch {
    /// Gives each port a turn, and says when there will be more to do.
    pub(super) fn move_frames(&mut self, buffer: &mut [u8], turn: &mut Vec<PortId>) -> u64 {
        turn.clear();
        turn.extend(self.ports.iter().filter(|(_, port)| port.is_readable).map(|(id, _)| id));
        // Of the ports that wait for one tenant's rate, that which has waited longest goes first.
        turn.sort_unstable_by_key(|id| self.ports[*id].served);
        let read = turn.iter().map(|id| self.read(*id, buffer)).min();
        turn.clear();
        turn.extend(self.ports.iter().filter(|(_, port)| port.is_busy).map(|(id, _)| id));
        let written = turn.iter().map(|id| self.flush(*id)).min();
        self.clients.iter_mut().for_each(clients::Client::flush);
        read.unwrap_or(u64::MAX).min(written.unwrap_or(u64::MAX))
    }

    /// Reads a port for one quantum, and says when it may have more.
    fn read(&mut self, id: PortId, buffer: &mut [u8]) -> u64 {
        self.work = 0;
        while self.work < QUANTUM {
            let port = &mut self.ports[id];
            let (tenant, ready_at) = (port.tenant, self.bridge.tenants.ready_at(port.tenant));
            if ready_at > self.now {
                port.counters.throttled +=
                    u64::from(!std::mem::replace(&mut port.is_throttled, true));
                return ready_at;
            }
            (port.is_throttled, port.is_busy) = (false, true);
            match port.device.receive(buffer) {
                Received::Frame(raw) => {
                    port.served = self.now;
                    self.arrive(id, tenant, raw);
                }
                Received::Bad(reason) => {
                    // Finding that out can take as long as a long frame does.
                    self.work += 8;
                    self.count(id, reason);
                    if reason == Reason::BadDescriptor {
                        self.review_port(id);
                    }
                }
                Received::Nothing => {
                    port.is_readable = false;
                    return u64::MAX;
                }
                Received::Gone => {
                    self.lose(id);
                    return u64::MAX;
                }
            }
        }
        0
    }

    /// Sends what waits for a port and its chain, and says when there will be more.
    fn flush(&mut self, id: PortId) -> u64 {
        let (port, tenants, now) = (&mut self.ports[id], &self.bridge.tenants, self.now);
        let (queue, mut outlet) = port.outlet(id);
        self.has_news |= queue.ready_at() <= now;
        queue.drain(now, DRAIN, |frame| outlet.send(frame, tenants, &mut self.clients));
        let mut ready_at = queue.ready_at();
        match &mut port.device {
            Device::Vm(vm) => vm.flush(),
            Device::Peer(link) => link.line.iter_mut().for_each(|line| line.flush()),
            Device::Tap(_) | Device::Uplink(_) => {}
        }
        for Stage { link, queue, lent, owed_since, .. } in &mut port.stages {
            queue.drain(now, DRAIN, |frame| {
                let is_put = link.put(frame, tenants) == Some(true);
                *lent += u64::from(is_put);
                is_put
            });
            if let Some(line) = &mut link.line {
                line.flush();
                *owed_since = owed_since.or((line.outbox.outstanding() > 0).then_some(now));
            }
            ready_at = ready_at.min(queue.ready_at());
        }
        port.is_busy = ready_at != u64::MAX;
        ready_at
    }

    pub(super) fn count(&mut self, id: PortId, reason: Reason) {
        self.ports[id].counters.drops.count(reason, 1);
        self.has_news = true;
    }

    /// Takes a frame that a port has sent for a tenant.
    pub(super) fn arrive(&mut self, id: PortId, tenant: Option<TenantId>, raw: Raw<'_>) {
        let port = &mut self.ports[id];
        (self.work, self.has_news) = (self.work + cost(raw.bytes), true);
        if port.is_captured {
            let untagged = port.options.vlan.to_be_bytes();
            let tag = raw.tag.filter(|tag| [tag[2] & 0xf, tag[3]] != untagged);
            clients::capture(&mut self.clients, id, true, raw.bytes, tag);
        }
        let mut frame = match raw.parse(port.options.vlan, port.mtu) {
            Ok(frame) => frame,
            Err(reason) => return self.count(id, reason),
        };
        (frame.meta.source, frame.meta.tenant) = (id, tenant);
        let (frames, bytes) = frame.size();
        port.counters.sent_frames += frames;
        port.counters.sent_bytes += bytes;
        // A peer's frames have been paid for where they started.
        self.bridge.tenants.charge(self.now, port.tenant, &frame);
        self.outbound(0, &frame);
    }

    /// Takes a frame that has passed this many of its source's services, which may have changed it.
    pub(super) fn outbound(&mut self, passed: usize, frame: &Frame<'_>) {
        let id = frame.meta.source;
        match self.bridge.admit(self.now, frame) {
            Ok(true) => {}
            Ok(false) => return,
            Err(reason) => return self.count(id, reason),
        }
        if (passed..self.ports[id].stages.len()).any(|stage| self.lend(id, stage, frame)) {
            return;
        }
        let mut targets = std::mem::take(&mut self.targets);
        if let Err(reason) = self.bridge.route(frame, &mut targets) {
            self.count(id, reason);
        }
        for &target in &targets {
            self.inbound(target, self.ports[target].stages.len(), frame);
        }
        self.targets = targets;
    }

    /// Takes a frame for a port, which has this many of that port's services still to pass.
    pub(super) fn inbound(&mut self, id: PortId, left: usize, frame: &Frame<'_>) {
        if !self.bridge.is_up(id) {
            return self.count(id, Reason::Overflow);
        }
        if !frame.fits(self.ports[id].mtu) {
            return self.count(id, Reason::Oversized);
        }
        let marked = Frame { meta: Meta { is_inbound: true, ..frame.meta }, ..*frame };
        if (0..left).rev().any(|stage| self.lend(id, stage, &marked)) {
            return;
        }
        if self.ports[id].device.abilities().cover(frame.meta.offload) {
            return self.deliver(id, frame);
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        offload::finish(frame, &mut scratch, |segment| self.deliver(id, segment));
        self.scratch = scratch;
    }

    fn deliver(&mut self, id: PortId, frame: &Frame<'_>) {
        let (port, tenants) = (&mut self.ports[id], &self.bridge.tenants);
        (port.is_busy, self.work) = (true, self.work + cost(frame.bytes));
        let (queue, mut outlet) = port.outlet(id);
        let claim = || tenants.claim(&frame.meta, self.options.share);
        let send = |frame: &Frame<'_>| outlet.send(frame, tenants, &mut self.clients);
        let dropped = queue.offer(self.now, frame, claim, send);
        port.counters.drops.count(Reason::Overflow, dropped);
    }

    /// Gives a frame to a service. False means that it goes round that service.
    fn lend(&mut self, id: PortId, stage: usize, frame: &Frame<'_>) -> bool {
        let (port, tenants) = (&mut self.ports[id], &self.bridge.tenants);
        let has_failed = port.stages[stage].has_failed(port.stalled_before(self.now));
        if has_failed && port.options.fail_open {
            return false;
        }
        let Stage { link, queue, lent, .. } = &mut port.stages[stage];
        if has_failed && link.line.is_none() {
            port.counters.drops.count(Reason::Unserved, 1);
            return true;
        }
        (port.is_busy, self.work) = (true, self.work + cost(frame.bytes));
        let claim = || tenants.claim(&frame.meta, self.options.share);
        let dropped = queue.offer(self.now, frame, claim, |frame| {
            let is_put = link.put(frame, tenants) == Some(true);
            *lent += u64::from(is_put);
            is_put
        });
        let reason = if has_failed { Reason::Unserved } else { Reason::Overflow };
        port.counters.drops.count(reason, dropped);
        true
    }
}

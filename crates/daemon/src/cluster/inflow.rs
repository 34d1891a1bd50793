//! The frames from one endpoint on another host to one local endpoint.
//!
//! The trunk is never left unread for a flow's sake: what its receiver has no room for waits here, and
//! the flow's window bounds it. A flow's own stream is read only as fast as its receiver reads.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use cordage_link::EndpointId;
use cordage_link::abroad::{Found, Query};
use cordage_link::directory::BLOCK;
use cordage_transport::Service;
use cordage_transport::frame::Header;
use cordage_trunk::message::Message;
use cordage_trunk::{Kind, MAX_RECORD, Record, Wire};
use zerocopy::FromBytes;

use super::host::Figures;
use super::outflow::{MAX_STREAMS, WINDOW};
use super::session::{Ends, Session, violation};
use crate::fabric::Fabric;
use crate::gateway::Arrived;

/// The most that waits here of one host's frames. More are lost, as any frame may be.
const MAX_WAITING: usize = 32 << 20;
/// The most flows from one host.
const MAX_FLOWS: usize = 1 << 16;

/// What delivering needs, and what it has to tell the other host.
pub(super) struct Arrivals<'a> {
    pub(super) now: u64,
    pub(super) fabric: &'a mut Fabric,
    pub(super) lid: u16,
    pub(super) figures: &'a mut Figures,
    pub(super) replies: Vec<Message>,
}

enum Waiting {
    Record(Kind, Box<[u8]>),
    /// What follows is in the stream of this name, up to its end.
    Stream(u32),
}

/// A flow's way into its receiver.
struct Mouth {
    ends: Ends,
    /// `None` while its sender is refused, so that its frames are dropped.
    proxy: Option<EndpointId>,
    /// The block of numbers that it last sent from, which the directory has been shown.
    block: u32,
    /// What has left the window, and has not been given back.
    owed: usize,
    /// Why the first record waits, if it does.
    held: Arrived,
}

struct Inflow {
    mouth: Mouth,
    queue: VecDeque<Waiting>,
    queued: usize,
    /// The stream that is being read: its name, its serial number and itself.
    stream: Option<(u32, u32, Wire)>,
}

#[derive(Default)]
pub(super) struct Inflows {
    all: BTreeMap<Ends, Inflow>,
    /// Those that have something waiting, or a stream.
    busy: Vec<Ends>,
    pub(super) queued: usize,
}

impl Mouth {
    /// Returns whether the record is done with.
    #[inline]
    fn deliver(&mut self, arrivals: &mut Arrivals<'_>, kind: Kind, body: &[u8]) -> bool {
        let (Arrivals { now, fabric, lid, figures, replies }, (from, to)) = (arrivals, self.ends);
        if kind == Kind::Probe {
            let backlog =
                self.proxy.map(|proxy| fabric.backlog_here(proxy, to)).unwrap_or_default();
            replies.push(Message::Probed { from, to, backlog });
            return true;
        }
        let Some(proxy) = self.proxy else { return true };
        let (header, payload) = match (kind, Header::read_from_prefix(body)) {
            (Kind::Frame, Ok((header, payload))) => (Some(header), payload),
            (Kind::Frame, Err(_)) => return true,
            _ => (None, body),
        };
        // The receiver then knows whom to answer without a look-up. An XRC target's number may be another's.
        if let Some(header) = header.as_ref().filter(|it| it.source_qp / BLOCK != self.block)
            && header.service() != Service::XrcReceive as u8
        {
            self.block = header.source_qp / BLOCK;
            let query = Query::Block { lid: *lid, block: self.block };
            fabric.directory.abroad.remember(query, &[Found::of(proxy.get())]);
        }
        self.held = fabric.arrive(*now, proxy, to, header.as_ref(), payload.into());
        if self.held == Arrived::Done {
            figures.frames_received += 1;
            figures.bytes_received += payload.len() as u64;
        }
        self.held == Arrived::Done
    }

    /// Notes that a record has left the window.
    #[inline]
    fn release(&mut self, arrivals: &mut Arrivals<'_>, kind: Kind, len: usize) {
        self.owed += if kind == Kind::Probe { 0 } else { Wire::cost(len) };
        if self.owed >= WINDOW / 2 {
            let ((from, to), bytes) = (self.ends, std::mem::take(&mut self.owed) as u32);
            arrivals.replies.push(Message::Credit { from, to, bytes });
        }
    }
}

impl Inflow {
    fn is_busy(&self) -> bool {
        self.stream.is_some() || !self.queue.is_empty()
    }

    /// Delivers what one read of its stream brings. An error is the stream's end.
    #[inline]
    fn read(
        mouth: &mut Mouth,
        wire: &mut Wire,
        arrivals: &mut Arrivals<'_>,
        moved: &mut bool,
    ) -> io::Result<()> {
        for has_read in [false, true] {
            while let Some(record) = wire.peek()? {
                match record {
                    Record::Flow { kind, from, to, body } if (from, to) == mouth.ends => {
                        if !mouth.deliver(arrivals, kind, body) {
                            return Ok(());
                        }
                    }
                    _ => return Err(violation("another flow's record")),
                }
                wire.consume();
                *moved = true;
            }
            if has_read || !wire.fill()? {
                break;
            }
        }
        Ok(())
    }
}

impl Inflows {
    pub(super) fn wire(&mut self, serial: u32) -> Option<&mut Wire> {
        let has = |ends: &&Ends| self.all[ends].stream.as_ref().is_some_and(|it| it.1 == serial);
        let ends = self.busy.iter().find(has)?;
        self.all.get_mut(ends)?.stream.as_mut().map(|(_, _, wire)| wire)
    }

    fn each_busy(&self) -> impl Iterator<Item = &Inflow> {
        self.busy.iter().map(|ends| &self.all[ends])
    }

    pub(super) fn streams(&self) -> usize {
        self.each_busy().filter(|flow| flow.stream.is_some()).count()
    }

    pub(super) fn is_restless(&self) -> bool {
        self.each_busy().any(|flow| flow.mouth.held != Arrived::Done) || self.deadline().is_some()
    }

    pub(super) fn deadline(&self) -> Option<u64> {
        let due = |flow: &Inflow| match (flow.mouth.held, &flow.stream) {
            (Arrived::Later(time), _) => time,
            (Arrived::Done, Some((_, _, wire))) => wire.is_readable().then_some(0),
            (Arrived::Done, None) => Some(0),
        };
        self.each_busy().filter_map(due).min()
    }

    pub(super) fn is_holding(&self, ends: Ends) -> bool {
        self.all.get(&ends).is_some_and(|flow| flow.mouth.held != Arrived::Done)
    }

    /// Whether more may yet be delivered from an endpoint that has ended.
    pub(super) fn has_more_from(&self, id: EndpointId) -> bool {
        self.busy.iter().any(|ends| ends.0 == id)
    }

    pub(super) fn close(&mut self, pick: impl Fn(Ends) -> bool) {
        self.busy.retain(|ends| !pick(*ends));
        self.all
            .extract_if(.., |ends, _| pick(*ends))
            .for_each(|(_, flow)| self.queued -= flow.queued);
    }

    /// The flow, unless its receiver has ended.
    #[inline]
    fn flow<'a>(
        all: &'a mut BTreeMap<Ends, Inflow>,
        fabric: &mut Fabric,
        ends: Ends,
        proxy: impl FnOnce(&mut Fabric) -> io::Result<Option<EndpointId>>,
    ) -> io::Result<Option<&'a mut Inflow>> {
        use std::collections::btree_map::Entry;
        let is_full = all.len() >= MAX_FLOWS;
        let flow = match all.entry(ends) {
            Entry::Occupied(flow) => flow.into_mut(),
            Entry::Vacant(_) if is_full || !fabric.members.contains_key(&ends.1) => {
                return Ok(None);
            }
            Entry::Vacant(place) => {
                let mouth = Mouth { ends, proxy: None, block: 0, owed: 0, held: Arrived::Done };
                place.insert(Inflow { mouth, queue: VecDeque::new(), queued: 0, stream: None })
            }
        };
        if flow.mouth.proxy.is_none() {
            flow.mouth.proxy = proxy(fabric)?;
        }
        Ok(Some(flow))
    }

    /// Takes a record from the trunk.
    #[inline]
    pub(super) fn take(
        &mut self,
        arrivals: &mut Arrivals<'_>,
        ends: Ends,
        (kind, body): (Kind, &[u8]),
        proxy: impl FnOnce(&mut Fabric) -> io::Result<Option<EndpointId>>,
    ) -> io::Result<()> {
        let Some(flow) = Self::flow(&mut self.all, arrivals.fabric, ends, proxy)? else {
            return Ok(());
        };
        let was_busy = flow.is_busy();
        let is_lost = self.queued >= MAX_WAITING && kind != Kind::Probe;
        if !was_busy && flow.mouth.deliver(arrivals, kind, body) || is_lost {
            flow.mouth.held = if was_busy { flow.mouth.held } else { Arrived::Done };
            flow.mouth.release(arrivals, kind, body.len());
            return Ok(());
        }
        if flow.queued > WINDOW + 2 * MAX_RECORD {
            return Err(violation("more than a flow's window"));
        }
        flow.queue.push_back(Waiting::Record(kind, body.into()));
        flow.queued += Wire::cost(body.len());
        self.queued += Wire::cost(body.len());
        self.busy.extend((!was_busy).then_some(ends));
        Ok(())
    }

    /// Notes that a flow goes on in a stream of its own. False if nobody is there to receive it.
    pub(super) fn note_move(
        &mut self,
        fabric: &mut Fabric,
        ends: Ends,
        name: u32,
        proxy: impl FnOnce(&mut Fabric) -> io::Result<Option<EndpointId>>,
    ) -> io::Result<bool> {
        let Some(flow) = Self::flow(&mut self.all, fabric, ends, proxy)? else { return Ok(false) };
        if flow.queue.len() > WINDOW {
            return Err(violation("more than a flow's window"));
        }
        self.busy.extend((!flow.is_busy()).then_some(ends));
        flow.queue.push_back(Waiting::Stream(name));
        Ok(true)
    }

    pub(super) fn abandon(&mut self, name: u32) {
        for flow in self.all.values_mut() {
            if flow.stream.take_if(|(own, ..)| *own == name).is_some() {
                flow.mouth.held = Arrived::Done;
            }
        }
    }

    /// Delivers what is waiting, and reads the streams. Returns whether anything moved.
    #[inline]
    pub(super) fn pump(
        &mut self,
        arrivals: &mut Arrivals<'_>,
        offered: &mut BTreeMap<u32, (u64, u32, Wire)>,
    ) -> bool {
        let mut moved = false;
        self.busy.retain(|ends| {
            let Some(flow) = self.all.get_mut(ends) else { return false };
            if matches!(flow.mouth.held, Arrived::Later(Some(time)) if arrivals.now < time) {
                return true;
            }
            loop {
                if let Some((_, _, wire)) = &mut flow.stream {
                    if Inflow::read(&mut flow.mouth, wire, arrivals, &mut moved).is_ok() {
                        return true;
                    }
                    flow.stream = None;
                }
                match flow.queue.front() {
                    None => return false,
                    Some(Waiting::Stream(name)) => {
                        flow.stream =
                            offered.remove(name).map(|(_, serial, wire)| (*name, serial, wire));
                    }
                    Some(Waiting::Record(kind, body)) => {
                        if !flow.mouth.deliver(arrivals, *kind, body) {
                            return true;
                        }
                        flow.mouth.release(arrivals, *kind, body.len());
                        flow.queued -= Wire::cost(body.len());
                        self.queued -= Wire::cost(body.len());
                    }
                }
                flow.queue.pop_front();
                moved = true;
            }
        });
        moved
    }

    /// Whether a flow has been told to go on in this stream, and has yet to reach it.
    pub(super) fn awaits(&self, name: u32) -> bool {
        let mut waiting = self.each_busy().flat_map(|flow| &flow.queue);
        waiting.any(|it| matches!(it, Waiting::Stream(own) if *own == name))
    }
}

impl Session {
    /// Keeps a stream that the other host has dialled, until the trunk says which flow it is for.
    pub(super) fn offer(&mut self, now: u64, name: u32, (serial, wire): (u32, Wire)) {
        if self.offered.len() + self.inflows.streams() < 4 * MAX_STREAMS {
            self.offered.insert(name, (now, serial, wire));
        }
    }
}

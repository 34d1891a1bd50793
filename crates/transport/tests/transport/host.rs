//! A simulated endpoint with one queue pair and one outgoing link.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use cordage_ring::{Bytes, Space};
use cordage_roce::{Assembler, Ends, Packet, Segments};
use cordage_transport::frame::{BASE_PAYLOAD, Header};
use cordage_transport::*;

use crate::memory::{Arena, DOMAIN, gather, scatter};

/// The one XRC shared receive queue.
pub const SRQ: u32 = 0x51;

#[derive(Clone, Debug)]
pub struct Frame {
    pub header: Header,
    pub payload: Vec<u8>,
    /// How many frames were sent before it.
    pub serial: u64,
}

/// What an endpoint's peer can see of it.
pub struct Public {
    pub arena: RefCell<Arena>,
    pub ack: Cell<Option<u32>>,
    pub dead: Cell<bool>,
}

pub struct Node {
    pub own: Rc<Public>,
    pub peer: Rc<Public>,
    pub gid: Gid,
    pub clock: Cell<Duration>,
    pub next_tick: Cell<Option<Duration>>,

    /// The frames that the peer has yet to look at.
    pub link: RefCell<VecDeque<Frame>>,
    /// How many frames the link holds.
    pub room: Cell<usize>,
    pub frame_size: Cell<u32>,
    pub frames_sent: Cell<u64>,
    /// A frame was put off, so the queue pair is to be resumed when there is room.
    pub blocked: Cell<bool>,
    pub parting_words: RefCell<VecDeque<Header>>,
    pub sees_published_acks: Cell<bool>,
    pub takes_shortcuts: Cell<bool>,
    /// If the link is a wire, the window and the MTU. It then holds a frame for each packet.
    pub wire: Cell<Option<(u32, Mtu)>>,

    pub shared: RefCell<ReceiveQueue>,
    pub sends: RefCell<VecDeque<(Completion, u32)>>,
    pub receives: RefCell<VecDeque<(Completion, bool)>>,
    /// How many completions each of the two queues holds.
    pub completion_room: Cell<usize>,
    pub reaped: Cell<u32>,
    pub events: RefCell<Vec<Event>>,
    pub state: Cell<State>,
    pub counters: [Cell<u64>; Counter::COUNT],
    /// How many requests have been timed.
    pub samples: Cell<u32>,
}

impl Node {
    pub fn new(own: Rc<Public>, peer: Rc<Public>, gid: Gid) -> Self {
        Self {
            own,
            peer,
            gid,
            clock: Cell::default(),
            next_tick: Cell::default(),
            link: RefCell::default(),
            room: usize::MAX.into(),
            frame_size: (BASE_PAYLOAD as u32).into(),
            frames_sent: Cell::default(),
            blocked: Cell::default(),
            parting_words: RefCell::default(),
            sees_published_acks: Cell::default(),
            takes_shortcuts: Cell::default(),
            wire: Cell::default(),
            shared: ReceiveQueue::new(256, 4, DOMAIN).into(),
            sends: RefCell::default(),
            receives: RefCell::default(),
            completion_room: usize::MAX.into(),
            reaped: Cell::default(),
            events: RefCell::default(),
            state: Cell::default(),
            counters: Default::default(),
            samples: Cell::default(),
        }
    }

    pub fn has_room(&self) -> bool {
        self.link.borrow().len() < self.room.get()
    }

    pub fn push(&self, header: Header, payload: Vec<u8>) {
        let Some((_, mtu)) = self.wire.get() else { return self.enqueue(header, payload) };
        let Header { source_lid, lid, source_qp: peer_qp, .. } = header;
        let ends = Ends { source_lid, lid, peer_qp, mtu, route: None };
        let mut assembler = Assembler::new(BASE_PAYLOAD);
        for (packet, part) in Segments::new(&header, payload[..].into()) {
            let headers = packet.encode(part.len());
            let mut bytes = [&headers, &vec![0; part.len()][..], headers.pad()].concat();
            Space::from(&mut bytes[headers.len()..]).fill(part);
            let (packet, part) = Packet::parse(&bytes).unwrap();
            assembler.begin(&packet, part, &ends).unwrap();
            let (header, payload) = assembler.take().unwrap();
            self.enqueue(header, payload.to_vec());
        }
    }

    fn enqueue(&self, header: Header, payload: Vec<u8>) {
        let serial = self.frames_sent.replace(self.frames_sent.get() + 1);
        self.link.borrow_mut().push_back(Frame { header, payload, serial });
    }
}

impl Memory for Node {
    fn check(&self, domain: u32, at: Remote, len: u32, need: Access) -> Result<(), Denied> {
        self.own.arena.borrow().check(domain, at, len.into(), need)
    }

    fn read(&self, domain: u32, at: Remote, need: Access, into: Space<'_>) -> Result<(), Denied> {
        let mut arena = self.own.arena.borrow_mut();
        let from = &*arena.open(domain, at, into.len(), need)?;
        into.fill(from.into());
        Ok(())
    }

    fn write(&self, domain: u32, at: Remote, need: Access, from: Bytes<'_>) -> Result<(), Denied> {
        Space::from(self.own.arena.borrow_mut().open(domain, at, from.len(), need)?).fill(from);
        Ok(())
    }

    fn atomic(&self, domain: u32, at: Remote, need: Access, atomic: Atomic) -> Result<u64, Denied> {
        assert_eq!(at.addr % 8, 0, "an atomic on an unaligned word");
        let mut arena = self.own.arena.borrow_mut();
        let word = arena.open(domain, at, 8, need)?.first_chunk_mut().ok_or(Denied)?;
        let old = u64::from_ne_bytes(*word);
        *word = match atomic {
            Atomic::CompareSwap(compare, _) if compare != old => old,
            Atomic::CompareSwap(_, new) | Atomic::Swap(new) => new,
            Atomic::Add(add) => old.wrapping_add(add),
        }
        .to_ne_bytes();
        Ok(old)
    }

    fn bind(&self, domain: u32, bind: &Bind) -> Result<(), Denied> {
        self.own.arena.borrow_mut().bind(domain, bind)
    }

    fn invalidate(&self, _: u32, key: u32) -> Result<(), Denied> {
        self.own.arena.borrow_mut().invalidate(key)
    }
}

impl Host for Node {
    /// The number of frames sent at the last mark.
    type Route = u64;

    fn frame_size(&self, _: &mut u64, _: Destination) -> u32 {
        self.frame_size.get()
    }

    fn wire_window(&self) -> Option<u32> {
        self.wire.get().map(|(window, _)| window)
    }

    fn send(
        &self,
        _: &mut u64,
        header: &Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Sent {
        assert!(len <= self.frame_size.get() as usize, "a frame of {len} bytes is too large");
        if !self.has_room() {
            self.blocked.set(true);
            return Sent::Later;
        }
        let mut payload = vec![0; len];
        if fill(payload.as_mut_slice().into()).is_err() {
            return Sent::Denied;
        }
        self.push(*header, payload);
        Sent::Done
    }

    fn send_eventually(&self, _: &mut u64, header: &Header) {
        self.parting_words.borrow_mut().push_back(*header);
    }

    fn keeps_order(&self, _: &u64, _: Destination) -> bool {
        true
    }

    fn shortcut(&self, _: &mut u64, transfer: &Transfer<'_>) -> bool {
        if !self.takes_shortcuts.get() {
            return false;
        }
        let (mut own, mut peer) = (self.own.arena.borrow_mut(), self.peer.arena.borrow_mut());
        let Ok(remote) = peer.open(DOMAIN, transfer.remote, transfer.len as usize, transfer.need)
        else {
            return false;
        };
        if transfer.need == Access::REMOTE_READ {
            scatter(&mut own.bytes, transfer.list, remote);
        } else {
            remote.copy_from_slice(&[&gather(&own.bytes, transfer.list), transfer.inline].concat());
        }
        true
    }

    fn mark(&self, route: &mut u64) {
        *route = self.frames_sent.get();
    }

    fn delivery(&self, route: &u64) -> Delivery {
        if self.peer.dead.get() {
            Delivery::Gone
        } else if self.link.borrow().iter().any(|frame| frame.serial < *route) {
            Delivery::Pending
        } else {
            Delivery::Over
        }
    }

    fn publish_ack(&self, psn: u32) {
        self.own.ack.set(Some(psn));
    }

    fn published_ack(&self, _: &u64, _: Destination) -> Option<u32> {
        self.peer.ack.get().filter(|_| self.sees_published_acks.get())
    }

    fn tick_within(&self, delay: Duration) {
        let due = self.clock.get() + delay;
        self.next_tick.set(Some(self.next_tick.get().map_or(due, |other| other.min(due))));
    }

    fn now(&self) -> Duration {
        self.clock.get()
    }

    fn note_latency(&self, _: Duration, _: u32) {
        self.samples.set(self.samples.get() + 1);
    }

    fn xrc_domain(&self, srq: u32) -> Option<u32> {
        (srq == SRQ).then_some(DOMAIN)
    }

    fn take_shared(&self, _: u32, into: &mut Receive) -> bool {
        self.shared.borrow_mut().take(into)
    }

    fn complete_send(&self, completion: Completion, finished: u32) -> bool {
        let mut queue = self.sends.borrow_mut();
        let fits = queue.len() < self.completion_room.get();
        queue.extend(fits.then_some((completion, finished)));
        fits
    }

    fn reaped(&self) -> u32 {
        self.reaped.get()
    }

    fn complete_receive(&self, completion: Completion, _: u32, solicited: bool) -> bool {
        let mut queue = self.receives.borrow_mut();
        let fits = queue.len() < self.completion_room.get();
        queue.extend(fits.then_some((completion, solicited)));
        fits
    }

    fn event(&self, event: Event) {
        self.events.borrow_mut().push(event);
    }

    fn changed(&self, attributes: &Attributes) {
        self.state.set(attributes.state);
        if attributes.state == State::Reset {
            self.sends.take();
            self.receives.take();
            self.reaped.set(0);
        }
    }

    fn count(&self, counter: Counter, amount: u64) {
        self.counters[counter as usize].update(|count| count + amount);
    }

    fn gid(&self) -> Gid {
        self.gid
    }
}

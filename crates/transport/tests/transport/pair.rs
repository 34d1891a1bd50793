//! Two connected queue pairs, and the means to move their frames and their clock.

use std::cell::{Cell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use cordage_transport::*;

use crate::host::{Frame, Node, Public, SRQ};
use crate::memory::{Arena, DOMAIN};

pub const QKEY: u32 = 0x1234;
pub const LIDS: [u16; 2] = [1, 2];
pub const NUMBERS: [u32; 2] = [0x11, 0x22];
/// What [`Setup::default`]'s timeout code stands for.
pub const TIMEOUT: Duration = Duration::from_nanos(4096 << 14);
pub const MINUTE: Duration = Duration::from_secs(60);

/// What a test may choose about a pair.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub service: Service,
    pub capacity: Capacity,
    pub shared_receives: bool,
    pub signal_all: bool,
    pub memory: usize,
    /// The first sequence number that each end sends.
    pub psns: [u32; 2],
    /// Both ends' attributes, but for the addresses and sequence numbers.
    pub attributes: Attributes,
}

impl Default for Setup {
    fn default() -> Self {
        let mut attributes = Attributes::default();
        (attributes.access, attributes.port, attributes.qkey) = (Access::REMOTE, 1, QKEY);
        (attributes.mtu, attributes.timeout, attributes.rnr_timer) = (Mtu::B1024, 14, 12);
        (attributes.retries, attributes.rnr_retries) = (7, 7);
        (attributes.max_reads, attributes.max_peer_reads) = (16, 16);
        Self {
            service: Service::Rc,
            capacity: Capacity {
                sends: 32,
                receives: 256,
                send_pieces: 4,
                receive_pieces: 4,
                inline: 512,
            },
            shared_receives: false,
            signal_all: false,
            memory: 1 << 16,
            psns: [0xff_fffe, 100],
            attributes,
        }
    }
}

impl Setup {
    pub fn of(service: Service) -> Self {
        Self { service, ..Self::default() }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Attributes)) -> Self {
        change(&mut self.attributes);
        self
    }

    /// Two ends in the reset state.
    pub fn create(&self) -> Pair {
        let public = [0, 1].map(|side| {
            // The period is a prime, so that bytes in the wrong place show.
            let mut bytes = (0..251).map(|byte: u8| byte ^ (side * 0x55)).collect::<Vec<_>>();
            bytes = bytes.repeat(self.memory.div_ceil(251));
            bytes.truncate(self.memory);
            Rc::new(Public {
                arena: Arena::new(bytes).into(),
                ack: None.into(),
                dead: false.into(),
            })
        });
        let [a, b] = [0, 1].map(|side| {
            let service = if side == 0 { self.service } else { self.service.counterpart() };
            let config = Config {
                service,
                number: NUMBERS[side],
                lid: LIDS[side],
                domain: DOMAIN,
                capacity: self.capacity,
                signal_all: self.signal_all,
                shared_receives: self.shared_receives || service == Service::XrcReceive,
            };
            let mut attributes = self.attributes;
            (attributes.address, attributes.peer_qp) =
                (Address::to(LIDS[1 - side]), NUMBERS[1 - side]);
            (attributes.send_psn, attributes.receive_psn) = (self.psns[side], self.psns[1 - side]);
            let gid = Gid([side as u8 + 1; 16]);
            let host = Node::new(public[side].clone(), public[1 - side].clone(), gid);
            End { qp: QueuePair::new(config), host, attributes, owed: Cell::default() }
        });
        Pair { a, b }
    }

    /// Two ends that are ready to send.
    pub fn connect(&self) -> Pair {
        let pair = self.create();
        pair.ends().into_iter().for_each(|end| end.raise_to(State::Rts));
        pair
    }
}

pub struct End {
    pub qp: QueuePair<u64>,
    pub host: Node,
    pub attributes: Attributes,
    pub owed: Cell<Owed>,
}

impl End {
    /// The attributes that the step up to `state` requires.
    pub fn required(&self, state: State) -> Mask {
        let service = self.qp.config().service;
        let (datagram, reliable) = (service == Service::Ud, service.is_reliable());
        let when = |applies, mask| if applies { mask } else { Mask::empty() };
        let path = Mask::ADDRESS | Mask::MTU | Mask::PEER_QP | Mask::RECEIVE_PSN;
        let retries = Mask::TIMEOUT | Mask::RETRIES | Mask::RNR_RETRIES | Mask::MAX_READS;
        match state {
            State::Init if datagram => Mask::PKEY_INDEX | Mask::PORT | Mask::QKEY,
            State::Init => Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS,
            State::Rtr => {
                when(!datagram, path) | when(reliable, Mask::MAX_PEER_READS | Mask::RNR_TIMER)
            }
            State::Rts => Mask::SEND_PSN | when(reliable, retries),
            _ => Mask::empty(),
        }
    }

    pub fn modify(
        &self,
        state: State,
        mask: Mask,
        change: impl FnOnce(&mut Attributes),
    ) -> Result<(), Refusal> {
        let mut attributes = self.attributes;
        attributes.state = state;
        change(&mut attributes);
        self.qp.modify(&self.host, &attributes, mask | Mask::STATE)
    }

    pub fn enter(&self, state: State) {
        self.modify(state, Mask::empty(), |_| ()).unwrap();
    }

    /// Takes the usual steps from the present state up to `goal`.
    pub fn raise_to(&self, goal: State) {
        for state in [State::Init, State::Rtr, State::Rts] {
            if (self.state() as u8 + 1..=goal as u8).contains(&(state as u8)) {
                self.modify(state, self.required(state), |_| ()).unwrap();
            }
        }
    }

    pub fn state(&self) -> State {
        let state = self.qp.query().state;
        assert_eq!(self.host.state.get(), state, "the host was not told of the state");
        state
    }

    /// A signalled request to the other end.
    pub fn request<'a>(&self, id: u64, operation: Operation, list: &'a [Sge]) -> SendRequest<'a> {
        let (address, qp) = (self.attributes.address, self.attributes.peer_qp);
        let target = match self.qp.config().service {
            Service::Ud => Target::Datagram { address, qp, qkey: QKEY },
            Service::XrcSend => Target::Xrc(SRQ),
            _ => Target::Connected,
        };
        SendRequest { target, ..SendRequest::new(id, operation, list) }
    }

    pub fn submit(&self, request: SendRequest<'_>) -> Result<(), Refusal> {
        if request.id % 2 == 1 && self.qp.try_post_send(&self.host, &request) {
            return Ok(());
        }
        self.qp.post_send(&self.host, &request)
    }

    pub fn post(&self, id: u64, operation: Operation, list: &[Sge]) {
        self.submit(self.request(id, operation, list)).unwrap();
    }

    pub fn post_receive(&self, id: u64, list: &[Sge]) {
        match self.qp.config().shared_receives {
            true => self.host.shared.borrow_mut().post(id, list).unwrap(),
            false => self.qp.post_receive(&self.host, id, list).unwrap(),
        }
    }

    pub fn poll_send(&self) -> Option<Completion> {
        let (completion, finished) = self.host.sends.borrow_mut().pop_front()?;
        self.host.reaped.set(finished);
        assert_eq!((completion.qp, completion.is_receive()), (self.qp.config().number, false));
        Some(completion)
    }

    /// The next receive completion, and whether it is solicited.
    pub fn poll_receive(&self) -> Option<(Completion, bool)> {
        let (completion, solicited) = self.host.receives.borrow_mut().pop_front()?;
        assert_eq!((completion.qp, completion.is_receive()), (self.qp.config().number, true));
        Some((completion, solicited))
    }

    /// Polls every send completion.
    pub fn sent(&self) -> Vec<(u64, Status)> {
        std::iter::from_fn(|| self.poll_send()).map(|done| (done.id, done.status)).collect()
    }

    /// Polls every receive completion.
    pub fn received(&self) -> Vec<(u64, Status)> {
        std::iter::from_fn(|| self.poll_receive()).map(|(done, _)| (done.id, done.status)).collect()
    }

    pub fn events(&self) -> Vec<Event> {
        self.host.events.take()
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.host.counters[counter as usize].get()
    }

    pub fn arena(&self) -> RefMut<'_, Arena> {
        self.host.own.arena.borrow_mut()
    }

    pub fn bytes(&self, addr: usize, len: usize) -> Vec<u8> {
        self.arena().bytes[addr..][..len].to_vec()
    }

    pub fn in_flight(&self) -> usize {
        self.host.link.borrow().len()
    }

    /// Takes the oldest frame off this end's link.
    pub fn take_frame(&self) -> Option<Frame> {
        self.host.link.borrow_mut().pop_front()
    }

    pub fn accept(&self, frame: &Frame) {
        let owed = self.qp.receive(&self.host, &frame.header, frame.payload.as_slice().into());
        self.owed.set(self.owed.get().max(owed));
    }

    /// Takes the small SENDs at the front of a link together.
    pub fn accept_run(&self, link: &mut std::collections::VecDeque<Frame>) -> usize {
        struct Run<'a>(&'a mut std::collections::VecDeque<Frame>);
        impl frame::Frames for Run<'_> {
            fn first(&mut self) -> Option<(frame::Header, cordage_ring::Bytes<'_>)> {
                self.0.front().map(|frame| (frame.header, frame.payload.as_slice().into()))
            }
            fn skip(&mut self) {
                self.0.pop_front();
            }
        }
        let (count, owed) = self.qp.receive_run::<4>(&self.host, &mut Run(link));
        self.owed.set(self.owed.get().max(owed));
        count
    }

    /// Acknowledges only if the queue pair said that it has to, as a real host does.
    pub fn acknowledge(&self) {
        if self.owed.take() != Owed::Nothing {
            self.qp.acknowledge(&self.host);
        }
    }

    /// Sends what was put off, if there is room now.
    pub fn resume(&self, requests_first: bool) {
        while self.host.has_room()
            && let Some(header) = self.host.parting_words.borrow_mut().pop_front()
        {
            self.host.push(header, Vec::new());
        }
        if self.host.has_room() && self.host.blocked.take() {
            self.qp.resume(&self.host, requests_first);
        }
    }

    pub fn tick(&self) {
        self.host.next_tick.set(None);
        if let Some(next) = self.qp.tick(&self.host, self.host.now()) {
            assert!(next > self.host.now(), "a tick asked for another at once");
            self.host.tick_within(next - self.host.now());
        }
    }
}

pub struct Pair {
    pub a: End,
    pub b: End,
}

impl Pair {
    pub fn ends(&self) -> [&End; 2] {
        [&self.a, &self.b]
    }

    pub fn now(&self) -> Duration {
        self.a.host.now()
    }

    /// Moves frames until there are none, and loses those that `lose` picks. No time passes.
    pub fn settle_losing(&self, lose: &mut impl FnMut(&Frame) -> bool) {
        for _ in 0..100_000 {
            let mut moved = false;
            for (from, to) in [(&self.a, &self.b), (&self.b, &self.a)] {
                from.acknowledge();
                from.resume(false);
                while let Some(frame) = from.take_frame() {
                    moved = true;
                    if !lose(&frame) {
                        to.accept(&frame);
                    }
                }
            }
            if !moved {
                return;
            }
        }
        panic!("the frames never stop");
    }

    pub fn settle(&self) {
        self.settle_losing(&mut |_| false);
    }

    /// Jumps to the next tick and runs it. False if there is none up to `limit`.
    pub fn jump(&self, limit: Duration) -> bool {
        let next = self.ends().into_iter().filter_map(|end| end.host.next_tick.get()).min();
        let Some(now) = next.filter(|next| *next <= limit) else { return false };
        for end in self.ends() {
            end.host.clock.set(now);
            if end.host.next_tick.get() == Some(now) {
                end.tick();
            }
        }
        true
    }

    /// Lets up to `time` pass, or less if no timer is left. Frames move at once.
    pub fn run_losing(&self, time: Duration, mut lose: impl FnMut(&Frame) -> bool) {
        let limit = self.now() + time;
        self.settle_losing(&mut lose);
        while self.jump(limit) {
            self.settle_losing(&mut lose);
        }
    }

    pub fn run(&self, time: Duration) {
        self.run_losing(time, |_| false);
    }

    /// Lets time pass while no frame moves.
    pub fn stall(&self, time: Duration) {
        let limit = self.now() + time;
        while self.jump(limit) {}
    }
}

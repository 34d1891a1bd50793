//! One direction of a reliable connection: random requests, and what has to come of them.
//!
//! The model carries out each request at once, on its own copy of both memories. That is exact,
//! because a request that changes what an unfinished READ is reading is given a fence.

use std::collections::VecDeque;
use std::ops::Range;

use cordage_transport::*;
use rand::Rng;
use rand::rngs::SmallRng;

use crate::memory::{KEY, NO_KEY, at, gather, scatter, sge};
use crate::pair::End;

/// The front of each memory, which the peer's one-sided operations share. Buffers follow it.
const TARGET: u64 = 1 << 15;
const MAX_LEN: u32 = 20_000;
pub const REQUESTS: u64 = 48;
/// Enough for a buffer for each request and each of the peer's, with their gaps.
pub const MEMORY: usize = (TARGET + 2 * REQUESTS * (MAX_LEN as u64 + 200)) as usize;

/// What an end's memory has to hold in the end.
pub struct Image {
    pub bytes: Vec<u8>,
    used: u64,
}

impl Image {
    pub fn of(end: &End) -> Self {
        Self { bytes: end.arena().bytes.clone(), used: TARGET }
    }

    /// A list of unused memory, with gaps between the pieces, some of which may be empty.
    fn allocate(&mut self, random: &mut SmallRng, mut len: u32) -> Vec<Sge> {
        let pieces = random.random_range(u32::from(len > 0)..=4);
        let piece = |left| {
            let part = if left == 0 { len } else { random.random_range(0..=len) };
            let addr = self.used + random.random_range(1..16);
            (len, self.used) = (len - part, addr + u64::from(part));
            Sge { key: if part == 0 { NO_KEY } else { KEY }, ..sge(addr, part) }
        };
        (0..pieces).rev().map(piece).collect()
    }
}

struct Request {
    id: u64,
    operation: Operation,
    opcode: Opcode,
    flags: SendFlags,
    list: Vec<Sge>,
    inline: bool,
    len: u32,
    /// What its list has to hold at its completion, if it fetches anything.
    fetched: Option<Vec<u8>>,
}

struct Arrival {
    id: u64,
    list: Vec<Sge>,
    opcode: Opcode,
    flags: CompletionFlags,
    immediate: u32,
    solicited: bool,
    len: u32,
    /// What the front of its list has to hold.
    data: Vec<u8>,
}

#[derive(Default)]
pub struct Flow {
    requests: VecDeque<Request>,
    posted: usize,
    arrivals: VecDeque<Arrival>,
    receives_posted: usize,
    /// What the READs since the last fence read.
    unfenced: Vec<Range<u64>>,
}

/// A length that is often at or beside a multiple of some MTU.
pub fn length(random: &mut SmallRng, most: u32) -> u32 {
    let len = match random.random_range(0..8) {
        0 => 0,
        1..4 => random.random_range(1..64),
        4..7 => (256 << random.random_range(0..7)) + random.random_range(0..3) - 1,
        _ => random.random_range(0..=most),
    };
    len.min(most)
}

impl Flow {
    /// Makes up the requests from `local`'s end to `remote`'s, whose windows it binds.
    pub fn plan(random: &mut SmallRng, local: &mut Image, remote: &mut Image, peer: &End) -> Self {
        let mut flow = Self::default();
        let kinds = random.random_range(1..1 << 10);
        let signalled = random.random_range(0.1..1.0);
        for id in 0..REQUESTS {
            let kind = std::iter::repeat_with(|| random.random_range(0..10))
                .find(|kind| kinds >> kind & 1 == 1);
            let mut flags = SendFlags::empty();
            flags.set(SendFlags::SIGNALED, id == REQUESTS - 1 || random.random_bool(signalled));
            flags.set(SendFlags::SOLICITED, random.random());
            flags.set(SendFlags::FENCE, random.random_ratio(1, 16));
            flow.add(random, (id, kind.unwrap(), flags), local, remote, peer);
        }
        flow
    }

    fn add(
        &mut self,
        random: &mut SmallRng,
        (id, kind, mut flags): (u64, u32, SendFlags),
        local: &mut Image,
        remote: &mut Image,
        peer: &End,
    ) {
        let (len, addr) = match kind {
            0..6 => {
                let len = length(random, MAX_LEN);
                (len, random.random_range(0..=TARGET - u64::from(len)))
            }
            6..9 => (8, 8 * random.random_range(0..4)),
            _ => (0, 0),
        };
        let list = local.allocate(random, len);
        let data = gather(&local.bytes, &list);
        let range = addr..addr + u64::from(len);
        let target = &mut remote.bytes[addr as usize..][..len as usize];
        let before = target.to_vec();
        let old = before.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word));
        let (value, immediate, window) =
            (random.random(), random.random(), 0x1000 + (id << 8) as u32);
        let (operation, opcode) = match kind {
            0 => (Operation::Send, Opcode::Send),
            1 => (Operation::SendWithImmediate(immediate), Opcode::Send),
            2 => {
                peer.arena().register(window, 0..1, Access::REMOTE).window = true;
                (Operation::SendWithInvalidate(window), Opcode::Send)
            }
            3 => (Operation::Write(at(addr)), Opcode::Write),
            4 => (Operation::WriteWithImmediate(at(addr), immediate), Opcode::Write),
            5 => (Operation::Read(at(addr)), Opcode::Read),
            6 => {
                let compare = old ^ random.random_range(0..2);
                (Operation::CompareSwap(at(addr), compare, value), Opcode::CompareSwap)
            }
            7 => (Operation::FetchAdd(at(addr), value), Opcode::FetchAdd),
            8 => (Operation::AtomicWrite(at(addr), value), Opcode::AtomicWrite),
            _ => {
                let access = Access::REMOTE;
                let bind = Bind { window, tag: 1, region: KEY, addr: 0, len: 1, access };
                (Operation::Bind(bind), Opcode::Bind)
            }
        };
        target.copy_from_slice(&match operation {
            Operation::Write(_) | Operation::WriteWithImmediate(..) => data.clone(),
            Operation::CompareSwap(_, compare, _) if compare == old => value.to_ne_bytes().into(),
            Operation::AtomicWrite(..) => value.to_ne_bytes().into(),
            Operation::FetchAdd(..) => old.wrapping_add(value).to_ne_bytes().into(),
            _ => before.clone(),
        });
        let overlaps = |read: &Range<u64>| read.start < range.end && range.start < read.end;
        if *target != before && self.unfenced.iter().any(overlaps) {
            flags |= SendFlags::FENCE;
        }
        if flags.contains(SendFlags::FENCE) {
            self.unfenced.clear();
        }
        self.unfenced.extend((opcode == Opcode::Read).then_some(range));

        let carried = match operation {
            Operation::Send => Some((CompletionFlags::empty(), 0)),
            Operation::SendWithInvalidate(key) => Some((CompletionFlags::INVALIDATED, key)),
            Operation::SendWithImmediate(value) | Operation::WriteWithImmediate(_, value) => {
                Some((CompletionFlags::IMMEDIATE, value))
            }
            _ => None,
        };
        if let Some((carried, immediate)) = carried {
            let (opcode, data) = match opcode {
                Opcode::Send => (Opcode::Receive, data),
                _ => (Opcode::ReceiveWrite, Vec::new()),
            };
            let room = data.len() as u32 + random.random_range(0..2) * 40;
            let list = remote.allocate(random, room);
            scatter(&mut remote.bytes, &list, &data);
            let (solicited, flags) = (flags.contains(SendFlags::SOLICITED), carried);
            self.arrivals.push_back(Arrival {
                id,
                list,
                opcode,
                flags,
                immediate,
                solicited,
                len,
                data,
            });
        }

        let fetches = matches!(opcode, Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd);
        let fetched = fetches.then_some(before);
        // The application wipes a buffer that it has sent as soon as it may.
        scatter(&mut local.bytes, &list, fetched.as_ref().unwrap_or(&vec![0; len as usize]));
        let inline = !fetches && len <= 512 && random.random();
        self.requests.push_back(Request {
            id,
            operation,
            opcode,
            flags,
            list,
            inline,
            len,
            fetched,
        });
    }

    pub fn is_over(&self) -> bool {
        self.requests.is_empty() && self.arrivals.is_empty()
    }

    /// Posts the next request, if there is room for it.
    pub fn post(&mut self, from: &End) {
        let room = from.qp.config().capacity.sends as usize;
        let Some(next) = self.requests.get_mut(self.posted) else { return };
        if self.posted + 1 == room || from.qp.config().signal_all {
            next.flags |= SendFlags::SIGNALED;
        }
        let mut request = from.request(next.id, next.operation, &next.list);
        request.flags = next.flags;
        if from.qp.config().signal_all {
            request.flags -= SendFlags::SIGNALED;
        }
        if self.posted == room {
            return assert_eq!(from.submit(request), Err(Refusal::Full("the send queue")));
        }
        self.posted += 1;
        if !next.inline {
            return from.submit(request).unwrap();
        }
        let data = gather(&from.arena().bytes, &next.list);
        scatter(&mut from.arena().bytes, &next.list, &vec![0; data.len()]);
        let parts: [&[u8]; 2] = data.split_at(data.len() / 3).into();
        from.submit(SendRequest { payload: Payload::Inline(&parts), ..request }).unwrap();
    }

    pub fn post_receive(&mut self, to: &End) {
        if let Some(next) = self.arrivals.get(self.receives_posted) {
            to.post_receive(next.id, &next.list);
            self.receives_posted += 1;
        }
    }

    /// Polls both ends, and checks what they report.
    pub fn poll(&mut self, from: &End, to: &End) {
        while let Some((done, solicited)) = to.poll_receive() {
            let due = self.arrivals.pop_front().expect("a message arrived that was never sent");
            self.receives_posted -= 1;
            assert_eq!(
                (done.id, done.status, done.opcode, done.len),
                (due.id, Status::Success, due.opcode, due.len)
            );
            assert_eq!(
                (done.flags, done.immediate, solicited),
                (due.flags, due.immediate, due.solicited)
            );
            let whole = gather(&to.arena().bytes, &due.list).starts_with(&due.data);
            assert!(whole, "message {} is damaged", due.id);
            if due.flags == CompletionFlags::INVALIDATED {
                assert!(!to.arena().regions.contains_key(&due.immediate));
            }
        }
        while let Some(done) = from.poll_send() {
            assert_eq!(done.status, Status::Success, "request {}", done.id);
            let due = loop {
                let due = self.retire(from);
                if due.flags.contains(SendFlags::SIGNALED) {
                    break due;
                }
            };
            assert_eq!((done.id, done.opcode, done.len), (due.id, due.opcode, due.len));
            let early = self.arrivals.front().is_some_and(|arrival| arrival.id <= done.id);
            assert!(!early, "request {} completed before a message had arrived", done.id);
        }
    }

    fn retire(&mut self, from: &End) -> Request {
        let due = self.requests.pop_front().expect("a request completed twice");
        self.posted -= 1;
        let bytes = &mut from.arena().bytes;
        match &due.fetched {
            Some(data) => assert!(gather(bytes, &due.list) == *data, "request {} misread", due.id),
            None => scatter(bytes, &due.list, &vec![0; due.len as usize]),
        }
        due
    }
}

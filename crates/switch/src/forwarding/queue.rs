//! What waits for a port: a queue for each sender, served fairly by class, tenant and port.

use std::collections::VecDeque;

use super::tenants::Bucket;
use super::{Frame, MAX_FRAME, MAX_PORTS, Meta, PortId, TenantId};

/// The bytes that one sender may have waiting. Behind a cap it is 50 ms of the rate, within these.
const SENDER_ROOM: (usize, usize) = (2 * (MAX_FRAME + OVERHEAD), 1 << 20);
/// The same for all senders. Beyond it, the longest queue loses a frame.
const ROOM: usize = 4 << 20;
/// What a waiting frame counts for beside its bytes.
const OVERHEAD: usize = 96;
/// The latency class's weight against the others' 1, which leaves them 5%.
const URGENT_WEIGHT: u32 = 19;

/// Whose turn a frame takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub is_urgent: bool,
    pub tenant: Option<TenantId>,
    pub weight: u32,
    pub port: PortId,
}

impl Claim {
    /// The key and the weight at each level.
    fn path(self) -> [(usize, u32); 3] {
        let class = if self.is_urgent { (1, URGENT_WEIGHT) } else { (0, 1) };
        [class, (self.tenant.map_or(self.port, |id| MAX_PORTS + id), self.weight), (self.port, 1)]
    }
}

/// A class, a tenant or a port. Of those that have frames, the one that has been served least goes next.
#[derive(Default)]
struct Node {
    key: usize,
    weight: u32,
    /// Its bytes over its weight. Being idle earns nothing.
    served: u128,
    /// That figure of the child that went last.
    clock: u128,
    bytes: usize,
    children: Vec<Node>,
    frames: VecDeque<(Meta, Box<[u8]>)>,
}

impl Node {
    /// False if the sender has no room.
    fn push(&mut self, path: &[(usize, u32)], frame: &Frame<'_>, room: usize) -> bool {
        let len = frame.bytes.len() + OVERHEAD;
        let fits = match path.split_first() {
            None if self.bytes + len > room => false,
            None => {
                self.frames.push_back((frame.meta, frame.bytes.into()));
                true
            }
            Some((&(key, weight), rest)) => {
                let known = self.children.iter().position(|child| child.key == key);
                let at = known.unwrap_or_else(|| {
                    self.children.push(Self { key, ..Self::default() });
                    self.children.len() - 1
                });
                let child = &mut self.children[at];
                (child.weight, child.served) = (weight, child.served.max(self.clock));
                child.push(rest, frame, room)
            }
        };
        self.bytes += if fits { len } else { 0 };
        fits
    }

    /// Offers the next frame. If it is taken, this gives the room that it had and its bytes on a wire.
    fn serve(&mut self, send: &mut dyn FnMut(&Frame<'_>) -> bool) -> Option<(usize, u64)> {
        let waiting = self.children.iter_mut().filter(|child| child.bytes > 0);
        let (len, wire) = match waiting.min_by_key(|child| child.served) {
            Some(child) => {
                let (len, wire) = child.serve(send)?;
                self.clock = child.served;
                child.served += u128::from((wire << 20) / u64::from(child.weight));
                (len, wire)
            }
            None => {
                let frame =
                    self.frames.front().map(|(meta, bytes)| Frame { meta: *meta, bytes })?;
                let size = send(&frame).then(|| (frame.bytes.len() + OVERHEAD, frame.size().1))?;
                self.frames.pop_front();
                size
            }
        };
        self.bytes -= len;
        Some((len, wire))
    }

    /// Drops the last frame of whoever holds most, and gives the room that it had.
    fn shed(&mut self) -> usize {
        let len = match self.children.iter_mut().max_by_key(|child| child.bytes) {
            Some(child) => child.shed(),
            None => self.frames.pop_back().map_or(0, |(_, bytes)| bytes.len() + OVERHEAD),
        };
        self.bytes -= len;
        len
    }

    fn count(&self) -> u64 {
        self.frames.len() as u64 + self.children.iter().map(Self::count).sum::<u64>()
    }
}

/// Each `send` says whether it has taken the frame. After a refusal nothing is offered until
/// [`Queue::unblock`].
pub(crate) struct Queue {
    root: Node,
    cap: Bucket,
    sender_room: usize,
    is_blocked: bool,
}

impl Default for Queue {
    fn default() -> Self {
        let (root, cap) = Default::default();
        Self { root, cap, sender_room: SENDER_ROOM.1, is_blocked: false }
    }
}

impl Queue {
    /// In bits a second, with a burst of 4 ms.
    pub fn set_cap(&mut self, rate: Option<u64>) {
        self.cap.set(rate.unwrap_or(0), rate.unwrap_or(0) / 250);
        let room = rate.map_or(usize::MAX, |rate| (rate / 8 / 20) as usize);
        self.sender_room = room.clamp(SENDER_ROOM.0, SENDER_ROOM.1);
    }

    pub fn unblock(&mut self) {
        self.is_blocked = false;
    }

    /// When [`Queue::drain`] has something to do.
    pub fn ready_at(&self) -> u64 {
        if self.root.bytes == 0 || self.is_blocked { u64::MAX } else { self.cap.ready_at() }
    }

    /// Sends a frame at once, or keeps a copy. It gives the number of frames that found no room.
    pub fn offer(
        &mut self,
        now: u64,
        frame: &Frame<'_>,
        claim: impl FnOnce() -> Claim,
        send: impl FnOnce(&Frame<'_>) -> bool,
    ) -> u64 {
        if self.root.bytes == 0 && !self.is_blocked && self.cap.ready_at() <= now {
            if send(frame) {
                self.cap.charge(now, frame.size().1 * 8);
                return 0;
            }
            self.is_blocked = true;
        }
        let mut dropped = u64::from(!self.root.push(&claim().path(), frame, self.sender_room));
        while self.root.bytes > ROOM {
            self.root.shed();
            dropped += 1;
        }
        dropped
    }

    /// Sends what is due, up to `most` frames.
    pub fn drain(&mut self, now: u64, most: usize, mut send: impl FnMut(&Frame<'_>) -> bool) {
        for _ in 0..most {
            if self.ready_at() > now {
                return;
            }
            match self.root.serve(&mut send) {
                Some((_, wire)) => self.cap.charge(now, wire * 8),
                None => self.is_blocked = true,
            }
            if self.root.bytes == 0 {
                self.root = Node::default();
            }
        }
    }

    /// Drops every frame, and says how many there were.
    pub fn clear(&mut self) -> u64 {
        self.is_blocked = false;
        std::mem::take(&mut self.root).count()
    }
}

//! A guest's two virtqueues. The guest can write all that is in them, at any time.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::forwarding::{Abilities, Frame, MAX_FRAME, Offload, Raw, Reason};
use crate::ports::{Received, START, Sent};

/// The bits of virtio 1.2, sections 5.1.3 and 6.
pub(crate) mod feature {
    pub const CSUM: u64 = 1;
    pub const GUEST_CSUM: u64 = 1 << 1;
    pub const GUEST_TSO4: u64 = 1 << 7;
    pub const GUEST_TSO6: u64 = 1 << 8;
    pub const GUEST_ECN: u64 = 1 << 9;
    pub const HOST_TSO4: u64 = 1 << 11;
    pub const HOST_TSO6: u64 = 1 << 12;
    pub const HOST_ECN: u64 = 1 << 13;
    pub const MRG_RXBUF: u64 = 1 << 15;
    pub const ANY_LAYOUT: u64 = 1 << 27;
    pub const INDIRECT_DESC: u64 = 1 << 28;
    pub const EVENT_IDX: u64 = 1 << 29;
    pub const VERSION_1: u64 = 1 << 32;

    const SENDING: u64 = CSUM | HOST_TSO4 | HOST_TSO6 | HOST_ECN;
    const RECEIVING: u64 = GUEST_CSUM | GUEST_TSO4 | GUEST_TSO6 | GUEST_ECN | MRG_RXBUF;
    pub const ALL: u64 = SENDING | RECEIVING | ANY_LAYOUT | INDIRECT_DESC | EVENT_IDX | VERSION_1;
}

/// The rings, as the guest names them.
pub(crate) const RECEIVE: usize = 0;
pub(crate) const TRANSMIT: usize = 1;
const MAX_RING: u16 = 32_768;
/// The most descriptors of one frame.
const MAX_PIECES: usize = 1024;

/// A ring that cannot be trusted any further.
struct Broken;

type Piece = (GuestAddress, usize);

pub(crate) struct Ring {
    pub queue: Queue,
    pub is_enabled: bool,
    pub is_broken: bool,
    pub call: Option<File>,
    pub error: Option<File>,
    /// The used index that the guest has been shown.
    shown: u16,
}

impl Default for Ring {
    fn default() -> Self {
        let queue = Queue::new(MAX_RING).expect("it is a power of two");
        Self { queue, is_enabled: false, is_broken: false, call: None, error: None, shown: 0 }
    }
}

fn signal(event: Option<&File>) {
    let _ = event.map(|event| rustix::io::write(event, &1u64.to_ne_bytes()));
}

/// Appends a chain's pieces, and gives their bytes. `None` means that it is not a proper chain.
fn gather(
    chain: DescriptorChain<&GuestMemoryMmap>,
    memory: &GuestMemoryMmap,
    is_writable: bool,
    pieces: &mut Vec<Piece>,
) -> Option<usize> {
    let mut total = 0;
    // The iterator ends early at a loop, and at an index or a table that is out of range.
    for descriptor in chain {
        let (address, len) = (descriptor.addr(), descriptor.len() as usize);
        let is_sound =
            descriptor.is_write_only() == is_writable && memory.check_range(address, len);
        if !is_sound || pieces.len() == MAX_PIECES {
            return None;
        }
        pieces.push((address, len));
        total += len;
        if !descriptor.has_next() {
            return Some(total);
        }
    }
    None
}

impl Ring {
    /// Starts it where the guest last saw it. False if it is not all in the guest's memory.
    pub fn start(&mut self, memory: &GuestMemoryMmap, features: u64) -> bool {
        self.queue.set_ready(true);
        self.queue.set_event_idx(features & feature::EVENT_IDX != 0);
        let used =
            self.queue.is_valid(memory).then(|| self.queue.used_idx(memory, Ordering::Acquire));
        let Some(Ok(used)) = used else {
            self.queue.set_ready(false);
            return false;
        };
        self.queue.set_next_used(used.0);
        (self.shown, self.is_broken) = (used.0, false);
        true
    }

    fn is_running(&self) -> bool {
        self.queue.ready() && self.is_enabled && !self.is_broken
    }

    fn fail(&mut self) {
        self.is_broken = true;
        signal(self.error.as_ref());
    }

    /// The next chain. If there is none, the guest has been asked to kick when it adds one.
    fn next<'m>(
        &mut self,
        memory: &'m GuestMemoryMmap,
    ) -> Result<Option<DescriptorChain<&'m GuestMemoryMmap>>, Broken> {
        let mut chain = self.queue.iter(memory).map_err(|_| Broken)?.next();
        if chain.is_none() && self.queue.enable_notification(memory).map_err(|_| Broken)? {
            chain = self.queue.iter(memory).map_err(|_| Broken)?.next();
        }
        match chain {
            Some(chain) if chain.head_index() >= self.queue.size() => Err(Broken),
            Some(chain) => {
                self.queue.disable_notification(memory).map(|()| Some(chain)).or(Err(Broken))
            }
            None => Ok(None),
        }
    }

    /// Returns a chain, which the guest sees at the next flush. `Queue::add_used` would show it a
    /// frame's buffers one by one.
    fn give_back(&mut self, memory: &GuestMemoryMmap, head: u16, len: usize) -> Result<(), Broken> {
        let next = self.queue.next_used();
        let place = self.queue.used_ring() + 4 + 8 * u64::from(next % self.queue.size());
        self.queue.set_next_used(next.wrapping_add(1));
        let element = [head.into(), len as u32].map(u32::to_le_bytes);
        memory.write_slice(element.as_flattened(), GuestAddress(place)).or(Err(Broken))
    }

    fn flush(&mut self, memory: &GuestMemoryMmap) {
        let (old, new) = (self.shown, self.queue.next_used());
        if old == new || !self.queue.ready() {
            return;
        }
        self.shown = new;
        let _ =
            memory.store(new.to_le(), GuestAddress(self.queue.used_ring() + 2), Ordering::Release);
        fence(Ordering::SeqCst);
        let available = |offset: u64| {
            let place = GuestAddress(self.queue.avail_ring() + offset);
            memory.load(place, Ordering::Relaxed).map_or(0, u16::from_le)
        };
        // Virtio 1.2, section 2.7.7.2.
        let is_wanted = match self.queue.event_idx_enabled() {
            true => {
                let event = available(4 + 2 * u64::from(self.queue.size()));
                new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
            }
            false => available(0) & 1 == 0,
        };
        signal(self.call.as_ref().filter(|_| is_wanted));
    }
}

/// The device.
#[derive(Default)]
pub(crate) struct Nic {
    pub memory: Arc<GuestMemoryMmap>,
    pub features: u64,
    pub rings: [Ring; 2],
    pieces: Vec<Piece>,
    /// The head and the room of each buffer that a frame takes.
    buffers: Vec<(u16, usize)>,
}

impl Nic {
    fn has(&self, features: u64) -> bool {
        self.features & features != 0
    }

    fn header_len(&self) -> usize {
        Offload::LEN + if self.has(feature::VERSION_1 | feature::MRG_RXBUF) { 2 } else { 0 }
    }

    pub fn abilities(&self) -> Abilities {
        Abilities {
            checksum: self.has(feature::GUEST_CSUM),
            tcp4: self.has(feature::GUEST_TSO4),
            tcp6: self.has(feature::GUEST_TSO6),
            ecn: self.has(feature::GUEST_ECN),
        }
    }

    pub fn is_running(&self) -> bool {
        self.rings.iter().all(Ring::is_running)
    }

    pub fn is_broken(&self) -> bool {
        self.rings.iter().any(|ring| ring.is_broken)
    }

    pub fn fail(&mut self) {
        self.rings.iter_mut().for_each(Ring::fail);
    }

    pub fn flush(&mut self) {
        self.rings.iter_mut().for_each(|ring| ring.flush(&self.memory));
    }

    /// Copies the next frame that the guest has sent, so that what is checked is what is delivered.
    pub fn receive<'a>(&mut self, buffer: &'a mut [u8]) -> Received<'a> {
        if !self.is_running() {
            return Received::Nothing;
        }
        self.take(buffer).unwrap_or_else(|Broken| {
            self.rings[TRANSMIT].fail();
            Received::Bad(Reason::BadDescriptor)
        })
    }

    fn take<'a>(&mut self, buffer: &'a mut [u8]) -> Result<Received<'a>, Broken> {
        let (header, memory, ring) = (self.header_len(), &*self.memory, &mut self.rings[TRANSMIT]);
        let Some(chain) = ring.next(memory)? else { return Ok(Received::Nothing) };
        ring.give_back(memory, chain.head_index(), 0)?;
        self.pieces.clear();
        let len = match gather(chain, memory, false, &mut self.pieces) {
            None => return Ok(Received::Bad(Reason::BadDescriptor)),
            Some(len) if len < header => return Ok(Received::Bad(Reason::Runt)),
            Some(len) if len > header + MAX_FRAME => return Ok(Received::Bad(Reason::Oversized)),
            Some(len) => len,
        };
        let (copy, mut at) = (&mut buffer[START - header..][..len], 0);
        for &(address, len) in self.pieces.iter().filter(|(_, len)| *len > 0) {
            memory.read_slice(&mut copy[at..at + len], address).or(Err(Broken))?;
            at += len;
        }
        let offload = *copy.first_chunk().expect("it has a header");
        Ok(Received::Frame(Raw { offload, tag: None, bytes: &mut copy[header..] }))
    }

    pub fn send(&mut self, frame: &Frame<'_>, tag: Option<[u8; 4]>) -> Sent {
        if !self.is_running() {
            return Sent::Lost(Reason::Overflow);
        }
        self.put(frame, tag).unwrap_or_else(|Broken| {
            self.rings[RECEIVE].fail();
            Sent::Lost(Reason::BadDescriptor)
        })
    }

    fn put(&mut self, frame: &Frame<'_>, tag: Option<[u8; 4]>) -> Result<Sent, Broken> {
        let (header_len, merges) = (self.header_len(), self.has(feature::MRG_RXBUF));
        let (memory, ring) = (&*self.memory, &mut self.rings[RECEIVE]);
        let tag = tag.as_ref().map_or(&[][..], |tag| tag);
        let (len, first) = (header_len + tag.len() + frame.bytes.len(), ring.queue.next_avail());
        self.pieces.clear();
        self.buffers.clear();
        let mut room = 0;
        while room < len {
            let is_all = self.pieces.len() >= ring.queue.size().into() || !merges && room > 0;
            let chain = if is_all { None } else { ring.next(memory)? };
            let Some(chain) = chain else {
                ring.queue.set_next_avail(first);
                return Ok(if is_all { Sent::Lost(Reason::Oversized) } else { Sent::Full });
            };
            let head = chain.head_index();
            let size = gather(chain, memory, true, &mut self.pieces);
            self.buffers.push((head, size.unwrap_or(0)));
            // Virtio 1.2, section 5.1.6.3.1: each buffer holds at least a header.
            let Some(size) = size.filter(|size| *size >= header_len) else {
                self.buffers.iter().try_for_each(|(head, _)| ring.give_back(memory, *head, 0))?;
                return Ok(Sent::Lost(Reason::BadDescriptor));
            };
            room += size;
        }
        let header = frame.meta.offload.header(!tag.is_empty());
        let count = &(self.buffers.len() as u16).to_le_bytes()[..header_len - Offload::LEN];
        let (mut pieces, mut place) = (self.pieces.iter(), (GuestAddress(0), 0));
        for mut part in [&header[..], count, &frame.bytes[..12], tag, &frame.bytes[12..]] {
            while !part.is_empty() {
                while place.1 == 0 {
                    place = *pieces.next().expect("there is room");
                }
                let (now, later) = part.split_at(part.len().min(place.1));
                memory.write_slice(now, place.0).or(Err(Broken))?;
                (part, place) =
                    (later, (GuestAddress(place.0.0 + now.len() as u64), place.1 - now.len()));
            }
        }
        let mut left = len;
        for &(head, size) in &self.buffers {
            ring.give_back(memory, head, size.min(left))?;
            left -= size.min(left);
        }
        Ok(Sent::Taken)
    }
}

//! The words that the daemon shares with the gate, and the decision on each frame.
//!
//! The gate's C mirrors this file, so it has no loop over shared words, no division and nothing wider
//! than 64 bits. A limit is checked and then charged, without a lock. Callers that race may each get
//! one frame through early, but every charge is kept, so the debt is paid by the frames that follow.

use std::alloc::{self, Layout};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use cordage_transport::frame::{Flags, Header, Op};
use cordage_transport::{MAX_MESSAGE, Service};

/// The most tenants.
pub const TENANTS: usize = 256;
/// The most endpoints.
pub const SLOTS: usize = 4096;
/// Queue pair numbers are owned in blocks of `1 << BLOCK_SHIFT`.
pub const BLOCK_SHIFT: u32 = 10;
/// The number of blocks.
pub const BLOCKS: usize = 1 << (24 - BLOCK_SHIFT);
/// The largest payload of one frame.
pub const MAX_PAYLOAD: u32 = 1 << 20;
/// The length of a management datagram.
pub const MANAGEMENT_LEN: u32 = 256;
/// Every frame of a message but the last has at least this payload.
const FULL_PAYLOAD: u32 = 4096;
/// The fewest bytes that a frame costs, so that empty ones are not free.
pub const MIN_CHARGE: u32 = 8;
/// A bucket's time is in ticks of `2^-TICK_SHIFT` ns. It wraps after 52 days.
pub const TICK_SHIFT: u32 = 12;
/// A bucket's cost has this many bits below a tick.
pub(crate) const COST_SHIFT: u32 = 8;
/// The longest wait, after which a change of policy is noticed.
pub const RECHECK_NS: u64 = 20_000_000;
/// The longest wait for a share of the device, which changes often.
const RECHECK_SHARE_NS: u64 = 2_000_000;
/// [`Credit::replies`] stops growing here.
pub const MAX_REPLY_CREDIT: i64 = 1 << 16;
/// [`Credit::bytes`] stops growing here.
pub const MAX_BYTE_CREDIT: i64 = 1 << 44;

/// The states of a tenant or an endpoint. Several are combined by `|`.
pub mod state {
    /// Frames flow.
    pub const RUNNING: u8 = 0;
    /// Frames from and to it wait.
    pub const SUSPENDED: u8 = 1;
    /// Frames from and to it are dropped.
    pub const CUT_OFF: u8 = 2;
}

/// The bits of [`Tables::reach`].
pub mod allow {
    /// SEND. WRITE with immediate needs it too, since it uses up a receive.
    pub const SEND: u8 = 1;
    /// WRITE and atomic WRITE. SEND with invalidate needs it too, since it revokes a key.
    pub const WRITE: u8 = 2;
    /// READ.
    pub const READ: u8 = 4;
    /// Compare-and-swap and fetch-and-add.
    pub const ATOMIC: u8 = 8;
    /// Every operation.
    pub const ALL: u8 = 15;
}

/// The two ends of a frame's way, which the daemon vouches for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Crossing {
    /// The sender's slot.
    pub source_slot: u32,
    /// The sender's id. It tells the sender from a later holder of the slot.
    pub source_id: u32,
    /// The receiver's slot.
    pub destination_slot: u32,
    /// The receiver's id.
    pub destination_id: u32,
}

/// What stands in for [`Tables::reach`] between hosts, where reach depends on the host too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passage {
    /// The bits of [`allow`] from the source to the destination.
    pub forth: u8,
    /// The same from the destination to the source.
    pub back: u8,
    /// The source is on the other host, whose daemon has checked its queue pair number.
    pub is_arrival: bool,
}

/// What is decided on.
#[derive(Clone, Copy, Debug)]
pub enum Frame<'a> {
    /// A transport frame.
    Transport {
        /// A private copy of the header, and the one that is delivered.
        header: &'a Header,
        /// The bytes after the header.
        payload: u32,
    },
    /// A management datagram of [`MANAGEMENT_LEN`] bytes.
    Management,
}

/// The decision on a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// Deliver it. It has been charged and counted.
    Pass,
    /// Keep it, and ask again at this time in nanoseconds.
    Wait(u64),
    /// Discard it.
    Drop(Reason),
}

/// Why a frame is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[non_exhaustive]
pub enum Reason {
    /// One of the endpoints has left its slot.
    Gone = 1,
    /// One of the endpoints, or its tenant, is cut off.
    CutOff,
    /// No transport makes such a frame.
    Malformed,
    /// Its source is not its sender's.
    Forged,
    /// The sender may not reach that tenant with that operation.
    Denied,
}

/// A word of [`Tables::endpoints`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occupant {
    /// Bits 0 to 31. Zero in a free slot.
    pub id: u32,
    /// Bits 32 to 47: the port that its frames must name as their source.
    pub lid: u16,
    /// Bits 48 to 55.
    pub tenant: u8,
    /// Bits 56 to 63: a [`state`].
    pub state: u8,
}

impl Occupant {
    /// The word.
    pub fn pack(self) -> u64 {
        u64::from(self.id)
            | u64::from(self.lid) << 32
            | u64::from(self.tenant) << 48
            | u64::from(self.state) << 56
    }

    /// The reverse of [`Occupant::pack`].
    #[inline]
    pub fn unpack(word: u64) -> Self {
        let (tenant, state) = ((word >> 48) as u8, (word >> 56) as u8);
        Self { id: word as u32, lid: (word >> 32) as u16, tenant, state }
    }
}

/// One rate, by the generic cell rate algorithm. A frame of any size passes while the debt is within
/// the tolerance.
#[repr(C)]
pub struct Bucket {
    /// The tick at which all that has passed is paid for.
    pub due: AtomicU64,
    /// The ticks for one unit, shifted left by [`COST_SHIFT`]. Zero for no limit; for a byte, below 2^43.
    pub cost: AtomicU64,
    /// The burst, in ticks.
    pub tolerance: AtomicU64,
    /// Set when a frame has to wait, and cleared by the daemon.
    pub waited: AtomicU64,
}

impl Bucket {
    /// The nanoseconds until `units` may pass.
    #[inline]
    pub(crate) fn delay(&self, tick: u64, units: u32) -> u64 {
        if units == 0 || self.cost.load(Acquire) == 0 {
            return 0;
        }
        let debt = self.due.load(Relaxed).wrapping_sub(tick);
        let excess = debt.wrapping_sub(self.tolerance.load(Relaxed)) as i64;
        if excess <= 0 {
            return 0;
        }
        self.waited.store(1, Relaxed);
        (excess as u64 >> TICK_SHIFT) + 1
    }

    #[inline]
    fn charge(&self, tick: u64, units: u32) {
        let ticks = self.cost.load(Acquire).wrapping_mul(units.into()) >> COST_SHIFT;
        if ticks == 0 {
            return;
        }
        let due = self.due.load(Relaxed);
        let idle = (due.wrapping_sub(tick) as i64) < 0;
        // Whoever wins the exchange has brought the word up to the present.
        if !idle
            || self.due.compare_exchange(due, tick.wrapping_add(ticks), Relaxed, Relaxed).is_err()
        {
            self.due.fetch_add(ticks, Relaxed);
        }
    }
}

/// A tenant's rates, in 128 bytes.
#[repr(C)]
pub struct Limits {
    /// Its own limit on bytes.
    pub bytes: Bucket,
    /// Its own limit on messages.
    pub messages: Bucket,
    /// Its present share of a capped device, in bytes.
    pub share: Bucket,
    padding: [AtomicU64; 4],
}

/// A slot's counters, in a cache line that other senders leave alone. They are never reset.
#[repr(C)]
pub struct Counters {
    /// Requests and management datagrams sent.
    pub messages: AtomicU64,
    /// Payload sent, and payload fetched by READs and atomics.
    pub bytes: AtomicU64,
    /// The times that a frame was told to wait for a rate.
    pub throttled: AtomicU64,
    /// Frames dropped as denied or cut off.
    pub denied: AtomicU64,
    /// Frames dropped as forged or malformed.
    pub forged: AtomicU64,
    padding: [AtomicU64; 3],
}

/// What one tenant's requests have asked of another. Both words are signed: a race may overdraw them.
#[repr(C)]
pub struct Credit {
    /// Acknowledgements and short responses.
    pub replies: AtomicU64,
    /// Bytes of responses.
    pub bytes: AtomicU64,
}

#[inline]
fn balance(word: &AtomicU64) -> i64 {
    word.load(Relaxed) as i64
}

/// Everything that decides on a frame. All zeros is valid, and lets nothing pass.
#[repr(C)]
pub struct Tables {
    /// The daemon's lease, in nanoseconds. From then on every frame waits.
    pub valid_until: AtomicU64,
    padding: [AtomicU64; 7],
    /// Each tenant's [`state`].
    pub states: [AtomicU8; TENANTS],
    /// Each tenant's rates.
    pub limits: [Limits; TENANTS],
    /// Each slot's [`Occupant`].
    pub endpoints: [AtomicU64; SLOTS],
    /// Each slot's counters.
    pub counters: [Counters; SLOTS],
    /// One more than the slot that owns each block; zero for none.
    pub blocks: [AtomicU32; BLOCKS],
    /// By source and destination tenant: the bits of [`allow`].
    pub reach: [[AtomicU8; TENANTS]; TENANTS],
    /// By requesting and responding tenant.
    pub credits: [[Credit; TENANTS]; TENANTS],
}

/// What a well-formed frame means to policy.
#[derive(Default)]
struct Facts {
    /// The bits of [`allow`] that it needs. With none, any reach in either direction will do.
    needs: u8,
    payload: u32,
    /// One if its sender pays for a message.
    messages: u32,
    /// It answers a request.
    is_reply: bool,
    is_response: bool,
    /// The credit that it creates.
    grants_replies: u32,
    grants_bytes: u32,
}

impl Facts {
    #[inline]
    fn of(header: &Header, payload: u32) -> Option<Self> {
        let (op, service) = (header.op()?, Service::from_code(header.service().into())?);
        let if_flag = |flag, bits| if header.flags.contains(flag) { bits } else { 0 };
        let (needs, fits, grants_bytes) = match op {
            Op::Send => (allow::SEND | if_flag(Flags::INVALIDATE, allow::WRITE), true, 0),
            Op::Write => (allow::WRITE | if_flag(Flags::IMMEDIATE, allow::SEND), true, 0),
            Op::Read => (allow::READ, payload == 0 && header.total <= MAX_MESSAGE, header.total),
            Op::CompareSwap | Op::FetchAdd => (allow::ATOMIC, payload == 16, 8),
            Op::AtomicWrite => (allow::WRITE, payload == 16, 0),
            Op::Response => (0, true, 0),
            Op::Ack | Op::Nak => (0, payload == 0, 0),
        };
        let is_reply = needs == 0;
        if !fits || payload > MAX_PAYLOAD || service == Service::XrcReceive && !is_reply {
            return None;
        }
        // Only a full frame in the midst of a message is spared the price of one.
        let continues = payload >= FULL_PAYLOAD && !header.flags.contains(Flags::LAST);
        let answered = !is_reply && matches!(service, Service::Rc | Service::XrcSend);
        let fetches = needs & (allow::READ | allow::ATOMIC) != 0;
        Some(Self {
            needs,
            payload,
            messages: u32::from(is_reply || !continues),
            is_reply,
            is_response: op == Op::Response,
            grants_replies: if answered { 1 + u32::from(fetches) } else { 0 },
            grants_bytes: if answered { grants_bytes } else { 0 },
        })
    }
}

impl Tables {
    /// All zeros, on the heap.
    pub fn boxed() -> Box<Self> {
        let layout = Layout::new::<Self>();
        // SAFETY: the layout is not empty. The memory is the global allocator's, with the type's own
        // layout, and the type has only atomic integers, for which zero is valid.
        unsafe {
            let memory = alloc::alloc_zeroed(layout).cast::<Self>();
            if memory.is_null() {
                alloc::handle_alloc_error(layout);
            }
            Box::from_raw(memory)
        }
    }

    /// Decides on a frame for which the destination has room. `now` is in nanoseconds, on the clock of
    /// [`Tables::valid_until`].
    #[inline]
    pub fn admit(&self, now: u64, crossing: &Crossing, frame: &Frame<'_>) -> Verdict {
        self.decide(now, crossing, None, frame)
    }

    /// The same for a frame that leaves the host or arrives at it. No gate does this.
    pub fn admit_passage(
        &self,
        now: u64,
        crossing: &Crossing,
        passage: Passage,
        frame: &Frame<'_>,
    ) -> Verdict {
        self.decide(now, crossing, Some(passage), frame)
    }

    #[inline(always)]
    fn decide(
        &self,
        now: u64,
        crossing: &Crossing,
        passage: Option<Passage>,
        frame: &Frame<'_>,
    ) -> Verdict {
        if now >= self.valid_until.load(Acquire) {
            return Verdict::Wait(now + RECHECK_NS);
        }
        let (Some(source), Some(destination)) = (
            self.occupant(crossing.source_slot, crossing.source_id),
            self.occupant(crossing.destination_slot, crossing.destination_id),
        ) else {
            return Verdict::Drop(Reason::Gone);
        };
        let (from, to) = (usize::from(source.tenant), usize::from(destination.tenant));
        let counters = &self.counters[crossing.source_slot as usize];
        let refuse = |counter: &AtomicU64, reason| {
            counter.fetch_add(1, Relaxed);
            Verdict::Drop(reason)
        };

        let facts = match *frame {
            Frame::Management => Facts { payload: MANAGEMENT_LEN, messages: 1, ..Facts::default() },
            Frame::Transport { header, payload } => {
                let Some(facts) = Facts::of(header, payload) else {
                    return refuse(&counters.forged, Reason::Malformed);
                };
                let is_genuine = match passage {
                    Some(Passage { is_arrival: true, .. }) => header.source_lid == source.lid,
                    _ => self.is_source(header, crossing.source_slot, source),
                };
                if !is_genuine {
                    return refuse(&counters.forged, Reason::Forged);
                }
                facts
            }
        };

        // Reach comes before states, so that a stranger learns nothing of them.
        let reach = passage.map_or_else(|| self.reach[from][to].load(Relaxed), |it| it.forth);
        let back = || passage.map_or_else(|| self.reach[to][from].load(Relaxed), |it| it.back);
        let allowed = match facts.needs {
            0 => reach != 0 || back() != 0,
            needs => reach & needs == needs,
        };
        if !allowed {
            return refuse(&counters.denied, Reason::Denied);
        }
        let states = source.state
            | destination.state
            | self.states[from].load(Relaxed)
            | self.states[to].load(Relaxed);
        if states & state::CUT_OFF != 0 {
            return refuse(&counters.denied, Reason::CutOff);
        }
        if states != state::RUNNING {
            return Verdict::Wait(now + RECHECK_NS);
        }

        // A reply that was asked for is the requester's to pay. Anything else is the sender's.
        let (asked, short) = (&self.credits[to][from], facts.payload < FULL_PAYLOAD);
        let covered = facts.is_reply
            && (!short || balance(&asked.replies) > 0)
            && (!facts.is_response || balance(&asked.bytes) >= facts.payload.into());
        let (limits, counters, bytes, messages) = if covered {
            // The request itself has paid for the message and for the least charge.
            let bytes = facts.payload.saturating_sub(if short { MIN_CHARGE } else { 0 });
            (&self.limits[to], &self.counters[crossing.destination_slot as usize], bytes, 0)
        } else {
            (&self.limits[from], counters, facts.payload.max(MIN_CHARGE), facts.messages)
        };

        let tick = now << TICK_SHIFT;
        let mut delay = limits
            .bytes
            .delay(tick, bytes)
            .max(limits.messages.delay(tick, messages))
            .min(RECHECK_NS);
        if delay == 0 {
            delay = limits.share.delay(tick, bytes).min(RECHECK_SHARE_NS);
        }
        if delay != 0 {
            counters.throttled.fetch_add(1, Relaxed);
            return Verdict::Wait(now + delay);
        }
        limits.bytes.charge(tick, bytes);
        limits.messages.charge(tick, messages);
        limits.share.charge(tick, bytes);

        if covered && short {
            asked.replies.fetch_sub(1, Relaxed);
        }
        if covered && facts.payload != 0 {
            asked.bytes.fetch_sub(facts.payload.into(), Relaxed);
        }
        let asking = &self.credits[from][to];
        if facts.grants_replies != 0 && balance(&asking.replies) < MAX_REPLY_CREDIT {
            asking.replies.fetch_add(facts.grants_replies.into(), Relaxed);
        }
        if facts.grants_bytes != 0 && balance(&asking.bytes) < MAX_BYTE_CREDIT {
            asking.bytes.fetch_add(facts.grants_bytes.into(), Relaxed);
        }
        if !facts.is_reply && messages != 0 {
            counters.messages.fetch_add(1, Relaxed);
        }
        if facts.payload != 0 {
            counters.bytes.fetch_add(facts.payload.into(), Relaxed);
        }
        Verdict::Pass
    }

    #[inline]
    fn occupant(&self, slot: u32, id: u32) -> Option<Occupant> {
        let occupant = Occupant::unpack(self.endpoints.get(slot as usize)?.load(Acquire));
        (id != 0 && occupant.id == id).then_some(occupant)
    }

    /// Whether the header's source address is the sender's to use.
    #[inline]
    fn is_source(&self, header: &Header, slot: u32, sender: Occupant) -> bool {
        let Some(block) = self.blocks.get((header.source_qp >> BLOCK_SHIFT) as usize) else {
            return false;
        };
        let owner = block.load(Acquire).wrapping_sub(1);
        if header.source_lid != sender.lid || owner as usize >= SLOTS {
            return false;
        }
        if owner == slot {
            return true;
        }
        // An XRC target is answered for by whichever process has the shared receive queue.
        let owner = Occupant::unpack(self.endpoints[owner as usize].load(Acquire));
        header.service() == Service::XrcReceive as u8
            && owner.id != 0
            && owner.tenant == sender.tenant
    }
}

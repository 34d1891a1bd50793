//! The board: the fault rules and the captures that stand on a fabric, or for one tenant of it.
//!
//! Whoever changes it raises its generation and rouses the endpoints. Each reads it anew, and then
//! shows the generation that it has seen. Everybody who shares it can write it, so what is read from
//! it is checked.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use cordage_ring::Shared;
use serde::{Deserialize, Serialize};

use crate::Door;

pub const SLOTS: usize = 128;
pub const TEXT_BYTES: usize = 256;

#[repr(C)]
pub struct Board {
    pub magic: AtomicU64,
    pub generation: AtomicU64,
    pub last_id: AtomicU64,
    pub slots: [Slot; SLOTS],
}

// SAFETY: `repr(C)`, and atomics only.
unsafe impl Shared for Board {}

/// The rest is stable while `id` is not zero, but for the counts.
#[repr(C)]
pub struct Slot {
    pub id: AtomicU64,
    run: AtomicU64,
    added: AtomicU64,
    is_capture: AtomicU64,
    text: [AtomicU64; TEXT_BYTES / 8],
    /// The occasions that the rule has matched, and those on which it has fired. For a capture: the
    /// frames that were offered, and those that were taken.
    pub matched: AtomicU64,
    pub fired: AtomicU64,
}

/// What a slot says.
#[derive(Clone, Debug)]
pub struct Notice {
    pub id: u64,
    /// The `cordage run` whose processes it is for, or zero for all.
    pub run: u64,
    /// When it was put up, in nanoseconds on [the clock](crate::clock).
    pub added: u64,
    pub is_capture: bool,
    pub text: String,
}

impl Slot {
    /// The caller has the slot to itself. Text beyond [`TEXT_BYTES`] is left out.
    pub fn write(&self, notice: &Notice) {
        let mut bytes = notice.text.bytes();
        for word in &self.text {
            let next = std::array::from_fn(|_| bytes.next().unwrap_or_default());
            word.store(u64::from_le_bytes(next), Ordering::SeqCst);
        }
        self.run.store(notice.run, Ordering::SeqCst);
        self.added.store(notice.added, Ordering::SeqCst);
        self.is_capture.store(notice.is_capture.into(), Ordering::SeqCst);
        self.matched.store(0, Ordering::SeqCst);
        self.fired.store(0, Ordering::SeqCst);
        self.id.store(notice.id, Ordering::SeqCst);
    }

    pub fn read(&self) -> Option<Notice> {
        let id = Some(self.id.load(Ordering::SeqCst)).filter(|id| *id != 0)?;
        let bytes = self.text.iter().flat_map(|word| word.load(Ordering::SeqCst).to_le_bytes());
        let notice = Notice {
            id,
            run: self.run.load(Ordering::SeqCst),
            added: self.added.load(Ordering::SeqCst),
            is_capture: self.is_capture.load(Ordering::SeqCst) != 0,
            text: String::from_utf8(bytes.take_while(|byte| *byte != 0).collect()).ok()?,
        };
        (self.id.load(Ordering::SeqCst) == id).then_some(notice)
    }
}

/// What an endpoint's inbox shows of its dealings with the board.
#[repr(C)]
pub struct Standing {
    /// The generation that it has put in force.
    pub seen: AtomicU64,
    /// Set by whoever wants it to read the board again.
    pub roused: AtomicU32,
    /// A rule or a capture applies to it, so peers must send everything by the link.
    pub on: AtomicU32,
    /// A rule may lose or delay its frames, so no acknowledgement may go round them either.
    pub lossy: AtomicU32,
}

impl Standing {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.on.load(Ordering::Relaxed) != 0
    }

    pub fn is_lossy(&self) -> bool {
        self.lossy.load(Ordering::SeqCst) != 0
    }
}

impl Door {
    /// Has the reader look at the board, unless it has seen this generation. True if it has yet to.
    pub fn rouse(&self, generation: u64) -> bool {
        let standing = &self.inbox.head.faults;
        let behind = standing.seen.load(Ordering::SeqCst) < generation;
        if behind && standing.roused.swap(1, Ordering::SeqCst) == 0 {
            self.ring();
        }
        behind
    }
}

/// What a daemon is asked about a tenant's board.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Call {
    /// [`Answer::Tenants`]: those whose boards the caller may open.
    Tenants,
    /// [`Answer::Board`], with the board if there is one.
    Open { create: bool },
    /// [`Answer::Behind`], having roused the endpoints that have not seen this generation.
    Rouse(u64),
    /// [`Answer::Socket`], with the socket on which the frames of the capture with this id arrive.
    Listen(u64),
    /// [`Answer::Socket`], with its other end.
    Tap(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Tenants(Vec<String>),
    /// The caller's process id, as the daemon knows it.
    Board(u32),
    /// Process ids.
    Behind(Vec<u32>),
    Socket,
}

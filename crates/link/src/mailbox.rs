//! Mailboxes: the way to an endpoint of an embedded fabric whose inbox has not been mapped.
//!
//! Mapping an inbox and claiming a lane takes a dozen system calls and half a dozen page faults, which
//! is far more than a short exchange is worth. So each endpoint also has a mailbox in the directory's
//! file, which everybody has mapped. A sender claims a cell, fills it and marks it ready, and one that
//! stops half-way holds up nobody. After a few letters, or for a large frame, it moves to a lane for
//! good. The receiver empties its mailbox before it first reads a lane, which keeps the order.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, fence};

use cordage_ring::{Attention, Bell, Bytes, Pulse, Segment, Space};
use cordage_transport::Denied;
use cordage_transport::frame::{Flags, Header, Op};
use rustix::thread::futex::{self, Timespec};

use crate::EndpointId;
use crate::bitmap::Bitmap;
use crate::directory::Directory;
use crate::outbound::Pushed;
use crate::record::tag;

/// Further endpoints use lanes from the start.
const MAILBOXES: usize = 512;
const CELLS: usize = 512;
/// A page holds one cell each of this many mailboxes, so writing to many takes few page faults.
const NEIGHBOURS: usize = 16;
/// The cells that a mailbox has memory for at first, and the most that it gains at a time.
const CELL_BATCH: (usize, usize) = (4, 16);
const BODY: usize = 240;
/// The letters from one endpoint to another, before a lane is worth its price.
const LETTERS: u32 = 16;

/// The states of a bed. A waker that dies half-way leaves the job to the next.
const EMPTY: u32 = 0;
const ASLEEP: u32 = 1;
const WAKING: u32 = 2;
const WOKEN: u32 = 3;

/// The mailboxes. Everything up to the end of `places` has memory from the start.
#[repr(C, align(4096))]
pub struct Mailroom {
    /// How many rows of each group of neighbours have memory.
    cell_counts: [AtomicU32; MAILBOXES / NEIGHBOURS],
    /// By an endpoint's id, modulo the length: one more than the number of its mailbox.
    pub places: [AtomicU16; 2048],
    heads: [Head; MAILBOXES],
    cells: [[Row; CELLS]; MAILBOXES / NEIGHBOURS],
}

#[repr(C)]
struct Head {
    owner: AtomicU32,
    /// A second one of the owner's.
    pulse: Pulse,
    lid: AtomicU32,
    pid: AtomicU32,
    /// The last nap for which the doorbell has been rung.
    rung: AtomicU32,
    /// Whether a thread of the application sleeps until there is mail, and if so how far waking it has got.
    bed: AtomicU32,
    /// Set once the application has waited in a way that only the progress thread can end.
    blocks: AtomicU32,
    attention: Attention,
    claimed: [AtomicU64; CELLS / 64],
    ready: Bitmap,
}

#[repr(C)]
struct Cell {
    /// The sender and the receiver, until it has been read. A mailbox can outlive its owner's mail.
    address: AtomicU64,
    /// Its place among the sender's letters, the sender's LID, its tag and its length.
    label: AtomicU64,
    body: [AtomicU64; BODY / 8],
}

#[repr(C, align(4096))]
struct Row([Cell; NEIGHBOURS]);

const _: () = assert!(size_of::<Row>() == 4096 && BODY <= u8::MAX as usize);

fn address(from: EndpointId, to: EndpointId) -> u64 {
    u64::from(from.get()) << 32 | u64::from(to.get())
}

impl Mailroom {
    fn place(&self, id: EndpointId) -> &AtomicU16 {
        &self.places[id.get() as usize % self.places.len()]
    }

    #[inline]
    fn find(&self, id: EndpointId) -> Option<usize> {
        let index = usize::from(self.place(id).load(Ordering::Acquire)).checked_sub(1)?;
        (self.heads.get(index)?.owner.load(Ordering::Acquire) == id.get()).then_some(index)
    }

    /// Whether an endpoint has a mailbox that shows it to be running.
    #[inline]
    pub fn is_running(&self, id: EndpointId) -> bool {
        self.find(id).map(|index| &self.heads[index]).is_some_and(|head| {
            head.lid.load(Ordering::Acquire) != 0
                && !head.pulse.has_stopped()
                && head.owner.load(Ordering::Acquire) == id.get()
        })
    }

    /// Frees the mailbox of an endpoint that has ended.
    pub fn release(&self, id: EndpointId) {
        if let Some(owner) = self.find(id).map(|index| &self.heads[index].owner) {
            let _ = owner.compare_exchange(id.get(), 0, Ordering::AcqRel, Ordering::Relaxed);
        }
    }
}

/// A fabric directory and its `directory` file.
pub struct Office {
    pub directory: Arc<Segment<Directory>>,
    pub file: OwnedFd,
    pub folder: Arc<OwnedFd>,
}

impl Office {
    /// Gives memory to a part of the mailroom; false if there is none.
    fn reserve<P: ?Sized>(&self, part: &P) -> bool {
        self.directory.populate_or(part, |it| self.directory.reserve(self.file.as_fd(), it)).is_ok()
    }
}

/// One endpoint's mailbox.
#[derive(Clone)]
pub struct Mailbox {
    office: Arc<Office>,
    index: usize,
    owner: EndpointId,
}

impl Mailbox {
    /// Takes a free one, if there is one. Its owner holds its [pulse](Mailbox::pulse) before it lets
    /// anybody know its id.
    pub fn claim(office: Office, owner: EndpointId, lid: u16) -> Option<Self> {
        let (office, batch) = (Arc::new(office), 32);
        let room = &office.directory.mailroom;
        let place = room.place(owner);
        let earlier = usize::from(place.load(Ordering::Acquire)).checked_sub(1);
        let holder = earlier.and_then(|it| room.heads.get(it)).map(|it| &it.owner);
        let holder = holder.and_then(|holder| EndpointId::new(holder.load(Ordering::Acquire)));
        if holder.is_some_and(|holder| std::ptr::eq(room.place(holder), place)) {
            return None;
        }
        let heads = room.heads.chunks(batch).take_while(|heads| office.reserve(*heads));
        let index = heads.flatten().position(|head| {
            head.owner.load(Ordering::Relaxed) == 0
                && (head.owner)
                    .compare_exchange(0, owner.get(), Ordering::AcqRel, Ordering::Relaxed)
                    .is_ok()
        })?;
        place.store(index as u16 + 1, Ordering::Release);
        // Whoever reads what follows must also find that the owner has changed.
        fence(Ordering::Release);
        let mailbox = Self { office, index, owner };
        mailbox.head().lid.store(lid.into(), Ordering::Relaxed);
        mailbox.head().pid.store(std::process::id(), Ordering::Relaxed);
        mailbox.head().bed.store(EMPTY, Ordering::Relaxed);
        mailbox.head().blocks.store(0, Ordering::Relaxed);
        // The first letters then find their pages mapped.
        let _ = mailbox.office.directory.populate(&mailbox.rows()[..CELL_BATCH.0]);
        mailbox.provide(0);
        Some(mailbox)
    }

    /// Takes it out of use, before anybody has heard of its owner. It is freed as any other is.
    pub fn close(&self) {
        self.head().lid.store(0, Ordering::Relaxed);
    }

    /// Another endpoint's, if both are in use.
    pub fn of(&self, owner: EndpointId) -> Option<Self> {
        let room = &self.office.directory.mailroom;
        let is_open = |index: &usize| room.heads[*index].lid.load(Ordering::Relaxed) != 0;
        let index = room.find(owner).filter(|index| is_open(index) && is_open(&self.index))?;
        Some(Self { office: self.office.clone(), index, owner })
    }

    #[inline]
    fn head(&self) -> &Head {
        &self.office.directory.mailroom.heads[self.index % MAILBOXES]
    }

    fn rows(&self) -> &[Row; CELLS] {
        &self.office.directory.mailroom.cells[self.index / NEIGHBOURS]
    }

    fn cell(&self, cell: usize) -> &Cell {
        &self.rows()[cell].0[self.index % NEIGHBOURS]
    }

    pub fn pulse(&self) -> &Pulse {
        &self.head().pulse
    }

    pub fn attention(&self) -> &Attention {
        &self.head().attention
    }

    /// Its owner's LID and process.
    pub fn owner(&self) -> (u16, u32) {
        let head = self.head();
        (head.lid.load(Ordering::Relaxed) as u16, head.pid.load(Ordering::Relaxed))
    }

    /// Whether its owner has ended. The pulse comes first, since it may be the next owner's.
    pub fn has_stopped(&self) -> bool {
        self.pulse().has_stopped() || !self.is_own()
    }

    /// Whether it has not been freed, so that what was read of it before is its owner's.
    pub fn is_own(&self) -> bool {
        fence(Ordering::Acquire);
        self.head().owner.load(Ordering::Acquire) == self.owner.get()
    }

    /// Rings its owner's doorbell.
    pub fn ring(&self) -> bool {
        let bell = Bell::open(self.office.folder.as_fd(), &format!("{}.bell", self.owner.get()));
        cordage_ring::process::uncancellable(|| bell.map(|bell| bell.ring()).is_ok())
    }

    /// Says that from now on every letter needs the progress thread, unless somebody is in the bed.
    pub fn note_blocking(&self) {
        self.head().blocks.store(1, Ordering::Relaxed);
    }

    /// Has letters wake this thread in place of the progress thread; false if they wake another. The
    /// caller then looks for mail, sleeps, leaves the bed, and looks again.
    pub fn take_bed(&self) -> bool {
        let bed = &self.head().bed;
        let taken = bed.compare_exchange(EMPTY, ASLEEP, Ordering::SeqCst, Ordering::Relaxed);
        // A sender marks its letter, fences and looks at the bed, so one of the two sees the other.
        fence(Ordering::SeqCst);
        taken.is_ok()
    }

    /// Sleeps unless it has been woken since it took the bed.
    pub fn sleep(&self, timeout: Option<&Timespec>) {
        // A wake-up, a timeout and a signal all mean: look again.
        let _ = futex::wait(&self.head().bed, futex::Flags::empty(), ASLEEP, timeout);
    }

    pub fn leave_bed(&self) {
        self.head().bed.store(EMPTY, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// Wakes the thread in the bed; false if there is none.
    pub fn wake(&self) -> bool {
        let bed = &self.head().bed;
        let begin = |state| matches!(state, ASLEEP | WAKING).then_some(WAKING);
        let before = bed.fetch_update(Ordering::SeqCst, Ordering::SeqCst, begin);
        if before.is_ok() {
            let _ = futex::wake(bed, futex::Flags::empty(), 1);
            let _ = bed.compare_exchange(WAKING, WOKEN, Ordering::SeqCst, Ordering::Relaxed);
        }
        before != Err(EMPTY)
    }

    fn cell_count(&self) -> &AtomicU32 {
        &self.office.directory.mailroom.cell_counts[self.index / NEIGHBOURS]
    }

    /// Makes sure that a cell has memory. A neighbour has often seen to that.
    fn provide(&self, cell: usize) -> bool {
        let from = (self.cell_count().load(Ordering::Acquire) as usize).min(CELLS);
        let to = (cell + cell.clamp(CELL_BATCH.0, CELL_BATCH.1)).min(CELLS);
        cell < from
            || self.office.reserve(&self.rows()[from..to]) && {
                self.cell_count().fetch_max(to as u32, Ordering::AcqRel);
                true
            }
    }

    fn claim_cell(&self) -> Option<usize> {
        let cell = self.head().claimed.iter().enumerate().find_map(|(place, word)| {
            let lowest = |bits: u64| bits.checked_add(1).map(|more| bits | more);
            let before = word.fetch_update(Ordering::AcqRel, Ordering::Relaxed, lowest).ok()?;
            Some(place * 64 + before.trailing_ones() as usize)
        })?;
        let provided = self.provide(cell);
        if !provided {
            self.free_cell(cell);
        }
        provided.then_some(cell)
    }

    fn free_cell(&self, cell: usize) {
        self.head().claimed[cell / 64].fetch_and(!(1 << (cell % 64)), Ordering::Release);
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        !self.head().ready.is_empty()
    }

    /// For its owner, on one thread at a time: passes on each frame with its sender and the sender's
    /// LID, in each sender's order. `order` is scratch space.
    pub fn collect(
        &self,
        order: &mut Vec<(u64, usize)>,
        mut each: impl FnMut((EndpointId, u16), &Header, Bytes<'_>),
    ) {
        let head = self.head();
        order.clear();
        // A look can find a sender's later letter and miss an earlier one, which the next look finds.
        while self.has_mail() && order.len() <= CELLS {
            let before = order.len();
            head.ready.take(|cell| {
                if cell < CELLS.min(self.cell_count().load(Ordering::Acquire) as usize) {
                    order.push((self.cell(cell).label.load(Ordering::Relaxed), cell));
                }
            });
            if order.len() == before {
                break;
            }
        }
        order.sort_unstable();
        for &(label, cell) in &*order {
            let address = self.cell(cell).address.load(Ordering::Relaxed);
            let [len, kind, ..] = label.to_le_bytes();
            let frame =
                crate::inbound::frame(kind, Bytes::of(&self.cell(cell).body).split(len.into()).0);
            if let (Some(from), Some((header, rest))) =
                (EndpointId::new((address >> 32) as u32), frame)
                && address as u32 == self.owner.get()
            {
                each((from, (label >> 16) as u16), &header, rest);
            }
            self.cell(cell).address.store(0, Ordering::Release);
            self.free_cell(cell);
        }
    }
}

impl std::fmt::Debug for Mailbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Mailbox").field(&self.owner).finish()
    }
}

/// The sending side of a link that has no lane yet.
pub struct Correspondence {
    to: Mailbox,
    from: EndpointId,
    lid: u16,
    sent: u32,
    last_cell: usize,
    /// That of the last letter, until the receiver has been woken for it.
    urgency: Urgency,
}

/// Whom a letter is worth waking.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Urgency {
    /// Nobody: it is found when the receiver next looks.
    None,
    /// An application that is waiting. It is a message whose sender waits for no acknowledgement.
    Reader,
    /// The progress thread too.
    Anybody,
}

impl Correspondence {
    pub fn new(from: &Mailbox, to: Mailbox) -> Self {
        let (from, lid) = (from.owner, from.owner().0);
        Self { to, from, lid, sent: 0, last_cell: 0, urgency: Urgency::None }
    }

    /// Posts a frame's record. [`Pushed::Full`] means that it takes a lane.
    #[cold]
    pub(crate) fn push(
        &mut self,
        tag: u8,
        len: usize,
        fill: &mut dyn FnMut(Space<'_>) -> Result<(), Denied>,
    ) -> Pushed {
        let fits = len <= BODY && self.sent < LETTERS && tag <= tag::ALIGNED_FRAME;
        let Some(index) = fits.then(|| self.to.claim_cell()).flatten() else { return Pushed::Full };
        let cell = self.to.cell(index);
        // A fault for reading maps the pages around this one too, and for writing.
        std::hint::black_box(cell.label.load(Ordering::Relaxed));
        if fill(Space::of(&cell.body).split(len).0).is_err() {
            self.to.free_cell(index);
            return Pushed::Denied;
        }
        let label = u64::from(self.sent) << 32 | u64::from(self.lid) << 16 | u64::from(tag) << 8;
        cell.label.store(label | len as u64, Ordering::Relaxed);
        cell.address.store(address(self.from, self.to.owner), Ordering::Relaxed);
        let is_casual = |(header, _): (Header, _)| {
            header.op() == Some(Op::Send) && !header.flags.contains(Flags::ACK_REQUEST)
        };
        let casual = Bytes::of(&cell.body).take().is_some_and(is_casual);
        self.urgency = if casual { Urgency::Reader } else { Urgency::Anybody };
        self.to.head().ready.add(index);
        (self.sent, self.last_cell) = (self.sent + 1, index);
        Pushed::Done
    }

    /// Lets what has been posted wait until the receiver next looks.
    pub fn keep_quiet(&mut self) {
        self.urgency = Urgency::None;
    }

    /// Wakes the receiver if it has left letters unread.
    pub fn insist(&mut self) {
        if self.progress().1 < self.sent.into() {
            self.urgency = Urgency::Anybody;
            self.notify();
        }
    }

    /// Wakes the receiver, unless somebody has. That is noted after the ring, so that a sender which
    /// dies in between leaves nobody unwoken.
    #[cold]
    pub(crate) fn notify(&mut self) {
        let (head, urgency) = (self.to.head(), std::mem::replace(&mut self.urgency, Urgency::None));
        if urgency == Urgency::None {
            return;
        }
        let nap = head.attention.present_nap();
        if !self.to.wake()
            && (urgency == Urgency::Anybody || head.blocks.load(Ordering::Relaxed) != 0)
            && let Some(nap) = nap
            && head.rung.load(Ordering::Acquire) != nap
            && self.to.ring()
        {
            head.rung.store(nap, Ordering::Release);
        }
    }

    /// How many letters have been posted, and how many are known to have been read.
    pub(crate) fn progress(&self) -> (u64, u64) {
        let last = || self.to.cell(self.last_cell).address.load(Ordering::Acquire);
        let waiting = self.sent > 0 && last() == address(self.from, self.to.owner);
        (self.sent.into(), if waiting { 0 } else { self.sent.into() })
    }
}

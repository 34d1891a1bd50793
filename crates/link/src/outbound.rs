//! The sending side of a link.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_ring::gate::{self, Outcome};
use cordage_ring::{Bytes, Corrupt, Producer, Space};
use cordage_transport::Denied;
use cordage_transport::frame::{BASE_PAYLOAD, Header};

use crate::mailbox::Correspondence;
use crate::record::{DEDICATED_PAYLOAD, GAP, tag};
use crate::stores::{BULK, Stores};
use crate::{Door, clock, inbox};

/// The most records that are kept for a full ring. More are lost, as any frame may be.
const MAX_KEPT: usize = 1 << 16;
/// How soon a gate whose receiver had no room is called again at first, and at the latest.
const FIRST_RETRY: Duration = Duration::from_micros(50);
const LAST_RETRY: Duration = Duration::from_millis(10);
/// The longest that a gate which has just had its turn at a rate lets its tenant's others go first.
const COURTESY: Duration = Duration::from_micros(500);

/// What became of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    Done,
    /// There is no room.
    Full,
    /// Whoever was to fill it declined.
    Denied,
    /// There is no usable ring.
    Lost,
}

struct Gate {
    sender: gate::Sender,
    /// When to call it again for what it has left behind, and whether a call before then is in vain.
    retry: Option<(Duration, bool)>,
    backoff: Duration,
    /// The calls in a row that policy has held back without passing anything.
    losses: u32,
}

enum Way {
    /// The dedicated ring with this number, behind the same door as the lane.
    Ring(usize),
    Gate(Gate),
}

struct Dedicated {
    way: Way,
    producer: Producer,
    /// The marker that leads to it is in the lane.
    in_use: bool,
}

struct Lane {
    door: Arc<Door>,
    index: usize,
    producer: Producer,
}

impl Lane {
    fn push_marker(&mut self, tag: u8, word: usize) -> Result<bool, Corrupt> {
        let pushed = push_word(&mut self.producer, tag, word as u32);
        self.door.inbox.head.marks.add(self.index);
        self.door.notify();
        pushed
    }
}

#[derive(Default)]
pub struct Outbound {
    lane: Option<Lane>,
    dedicated: Option<Dedicated>,
    /// The way until there is a lane, if there is one.
    mail: Option<Correspondence>,
    /// The bytes written to rings that have since been given up.
    written_before: u64,
    stores: Stores,
    /// Records that must go out even if their sender is gone by then. They go first.
    kept: VecDeque<(u8, Box<[u8]>)>,
}

impl Outbound {
    /// Starts on a lane that has been claimed and given memory, leaving any earlier one.
    pub fn set_lane(&mut self, door: Arc<Door>, index: usize) {
        self.break_off();
        let producer = inbox::lane_ring(&door.inbox, index).producer();
        // The reader meets the sender when it next looks, and from then on will notice its end.
        door.inbox.head.marks.add(index);
        self.lane = Some(Lane { door, index, producer });
    }

    /// Starts in the receiver's mailbox.
    pub fn set_mail(&mut self, mail: Correspondence) {
        self.mail = Some(mail);
    }

    /// The way through the mailbox, while that is in use.
    pub fn mail(&mut self) -> Option<&mut Correspondence> {
        self.mail.as_mut()
    }

    /// Leaves the mailbox for good.
    pub fn end_mail(&mut self) {
        self.written_before += self.mail.take().map_or(0, |mail| mail.progress().0);
    }

    /// Where the lane is.
    pub fn door(&self) -> Option<&Arc<Door>> {
        self.lane.as_ref().map(|lane| &lane.door)
    }

    /// Moves, with the next record, to a dedicated ring that has been claimed behind the lane's door.
    pub fn set_dedicated(&mut self, slot: usize) {
        let producer = self.door().map(|door| inbox::dedicated_ring(&door.inbox, slot).producer());
        self.dedicated =
            producer.map(|producer| Dedicated { way: Way::Ring(slot), producer, in_use: false });
    }

    /// Moves to a gate with the next record.
    pub fn set_gate(&mut self, sender: gate::Sender) {
        let producer = sender.ring().producer();
        let way = Way::Gate(Gate { sender, retry: None, backoff: FIRST_RETRY, losses: 0 });
        self.dedicated = Some(Dedicated { way, producer, in_use: false });
    }

    #[inline]
    pub fn has_dedicated(&self) -> bool {
        self.dedicated.is_some()
    }

    /// Whether [`Outbound::notify`] costs a system call, and is what sends the records.
    #[inline]
    pub fn is_gated(&self) -> bool {
        matches!(self.dedicated, Some(Dedicated { way: Way::Gate(_), in_use: true, .. }))
    }

    #[inline]
    pub fn has_kept(&self) -> bool {
        !self.kept.is_empty()
    }

    /// When to [notify](Outbound::notify) again, if a gate has left records behind.
    #[inline]
    pub fn retry_at(&self) -> Option<Duration> {
        match &self.dedicated {
            Some(Dedicated { way: Way::Gate(gate), .. }) => gate.retry.map(|(time, _)| time),
            _ => None,
        }
    }

    /// The most payload that a frame can have now.
    #[inline]
    pub fn frame_size(&self) -> usize {
        if self.dedicated.is_some() { DEDICATED_PAYLOAD } else { BASE_PAYLOAD }
    }

    /// The bytes ever written, and how many of them have been read.
    pub fn progress(&self) -> (u64, u64) {
        let rings = self
            .lane
            .iter()
            .map(|lane| &lane.producer)
            .chain(self.dedicated.iter().map(|it| &it.producer));
        let (posted, collected) = self.mail.as_ref().map_or((0, 0), Correspondence::progress);
        rings.fold(
            (self.written_before + posted, self.written_before + collected),
            |(written, read), ring| {
                (written + ring.written(), read + ring.written() - ring.unread().unwrap_or(0))
            },
        )
    }

    /// Whether all that was pushed has been read.
    pub fn is_drained(&self) -> bool {
        let (written, read) = self.progress();
        written == read && !self.has_kept()
    }

    /// Appends a frame of at most [`Outbound::frame_size`]. `fill` is called only if there is room. The
    /// caller then [notifies](Outbound::notify), whatever the outcome.
    #[inline(always)]
    pub fn push_frame(
        &mut self,
        header: &Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Pushed {
        // The reader is polling the first line, and would take it back between stores that are far apart.
        // So it is written last, and all at once.
        const HEADER: usize = size_of::<Header>();
        if len <= GAP {
            return self.push_with(
                tag::FRAME,
                HEADER + len,
                #[inline(always)]
                |space, _| {
                    let mut payload = [0; GAP];
                    fill(Space::from(&mut payload[..len]))?;
                    let rest = space.put(*header);
                    match len {
                        GAP => rest.put(payload),
                        _ => payload[..len].iter().fold(rest, |rest, byte| rest.put(*byte)),
                    };
                    Ok(())
                },
            );
        }
        self.push_with(
            tag::ALIGNED_FRAME,
            HEADER + GAP + len,
            #[inline(always)]
            |space, stores| {
                let (first_line, payload) = space.split(HEADER + GAP);
                match len < BULK {
                    true => fill(payload)?,
                    false => stores.write(len, |streaming| fill(payload.streaming(streaming)))?,
                }
                first_line.put(*header);
                Ok(())
            },
        )
    }

    /// [`Outbound::push_frame`] for a small frame, if there is a dedicated ring or a gate with room, and nothing
    /// has to go first. It then returns the address of the line that comes next.
    #[inline(always)]
    pub fn push_at_once(
        &mut self,
        header: Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Option<usize> {
        let Some(Dedicated { producer, in_use: true, .. }) = &mut self.dedicated else {
            return None;
        };
        if !self.kept.is_empty() {
            return None;
        }
        if len > GAP {
            let pushed = producer.push(
                tag::ALIGNED_FRAME,
                size_of::<Header>() + GAP + len,
                #[inline(always)]
                move |space| {
                    let (first_line, payload) = space.split(size_of::<Header>() + GAP);
                    fill(payload).map(|()| _ = first_line.put(header.words()))
                },
            );
            return (pushed == Ok(Some(Ok(())))).then(|| producer.next_line());
        }
        let pushed = producer.push_line(
            tag::FRAME,
            size_of::<Header>() + len,
            #[inline(always)]
            move || {
                let mut payload = [0; GAP];
                fill(Space::from(&mut payload[..len])).ok()?;
                let [a, b, c, d, e, f] = header.words();
                Some([a, b, c, d, e, f, u64::from_ne_bytes(payload)])
            },
        );
        pushed.then(|| producer.next_line())
    }

    /// Appends any record.
    #[inline(always)]
    pub fn push(
        &mut self,
        tag: u8,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Pushed {
        self.push_with(tag, len, |space, _| fill(space))
    }

    #[inline(always)]
    fn push_with(
        &mut self,
        tag: u8,
        len: usize,
        fill: impl FnOnce(Space<'_>, &mut Stores) -> Result<(), Denied>,
    ) -> Pushed {
        if self.has_kept() && !self.flush_kept() {
            return Pushed::Full;
        }
        self.append(tag, len, fill)
    }

    #[inline(always)]
    fn append(
        &mut self,
        tag: u8,
        len: usize,
        fill: impl FnOnce(Space<'_>, &mut Stores) -> Result<(), Denied>,
    ) -> Pushed {
        if self.dedicated.as_ref().is_some_and(|dedicated| !dedicated.in_use) && !self.switch() {
            return Pushed::Full;
        }
        let (producer, mark) = match (&mut self.dedicated, &mut self.lane) {
            (Some(dedicated), _) => (&mut dedicated.producer, None),
            // A frame that was cut for a ring that has just been given up is cut again.
            (None, Some(_)) if len > 64 + BASE_PAYLOAD => return Pushed::Full,
            (None, Some(Lane { producer, door, index })) => (producer, Some((door, *index))),
            (None, None) => return self.post(tag, len, fill),
        };
        let pushed = producer.push(
            tag,
            len,
            #[inline(always)]
            |space| fill(space, &mut self.stores),
        );
        if let Some((door, lane)) = mark {
            door.inbox.head.marks.add(lane);
        }
        match pushed {
            Ok(Some(Ok(()))) => Pushed::Done,
            Ok(Some(Err(Denied))) => Pushed::Denied,
            Ok(None) => Pushed::Full,
            Err(Corrupt) => {
                self.break_off();
                Pushed::Lost
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn post(
        &mut self,
        tag: u8,
        len: usize,
        fill: impl FnOnce(Space<'_>, &mut Stores) -> Result<(), Denied>,
    ) -> Pushed {
        let (Some(mail), mut fill) = (&mut self.mail, Some(fill)) else { return Pushed::Lost };
        mail.push(tag, len, &mut |space| fill.take().ok_or(Denied)?(space, &mut self.stores))
    }

    /// Puts the marker that leads to the dedicated ring in the lane; false if there is no room.
    #[cold]
    fn switch(&mut self) -> bool {
        let (Some(dedicated), Some(lane)) = (&mut self.dedicated, &mut self.lane) else {
            return true;
        };
        let marker = match dedicated.way {
            Way::Ring(slot) => lane.push_marker(tag::PROMOTE, slot),
            Way::Gate(_) => lane.push_marker(tag::GATE, 0),
        };
        dedicated.in_use = marker == Ok(true);
        if marker.is_err() {
            self.break_off();
        }
        marker != Ok(false)
    }

    /// Wakes the reader for what has been pushed, or has the gate deliver it.
    #[inline(always)]
    pub fn notify(&mut self) {
        if self.is_gated() {
            self.call_gate();
        } else if let Some(lane) = &self.lane {
            lane.door.notify();
        } else if let Some(mail) = &mut self.mail {
            mail.notify();
        }
    }

    fn call_gate(&mut self) {
        let Some(Dedicated { way: Way::Gate(gate), producer, .. }) = &mut self.dedicated else {
            return;
        };
        let staged = producer.unread();
        if staged == Ok(0) || gate.retry.is_some_and(|(time, held)| held && clock::now() < time) {
            return;
        }
        let outcome =
            std::iter::repeat_with(|| gate.sender.call()).find(|outcome| *outcome != Outcome::More);
        gate.retry = match outcome {
            Some(Outcome::Sent) => None,
            Some(Outcome::Wait(delay)) => {
                // Whoever calls first when the rate allows a frame gets it, so the longest wait calls first.
                let lost = producer.unread() == staged && gate.retry.is_some();
                gate.losses = if lost { gate.losses.saturating_add(1) } else { 0 };
                let courtesy = COURTESY.min(delay / 4) / gate.losses.saturating_add(1);
                Some((clock::now() + delay + courtesy, true))
            }
            Some(Outcome::Full) => {
                // The receiver has no way to wake a sender of another tenant.
                let stuck = producer.unread() == staged && gate.retry.is_some();
                gate.backoff = if stuck { LAST_RETRY.min(2 * gate.backoff) } else { FIRST_RETRY };
                Some((clock::now() + gate.backoff, false))
            }
            _ => return self.leave_gate(),
        };
    }

    /// Goes back to the lane. Whatever is still staged is lost.
    #[cold]
    fn leave_gate(&mut self) {
        self.written_before +=
            self.dedicated.take().map_or(0, |dedicated| dedicated.producer.written());
        self.push_or_keep(tag::DEMOTE, &[]);
        self.notify();
    }

    /// Stops using rings that the reader has damaged, or has no more use for.
    #[cold]
    fn break_off(&mut self) {
        self.written_before = self.progress().0;
        (self.lane, self.dedicated, self.mail) = (None, None, None);
    }

    /// Asks the reader to ring when it has made room. The caller then tries once more.
    pub fn await_room(&self) {
        match (&self.dedicated, &self.lane) {
            (Some(Dedicated { producer, in_use: true, .. }), _)
            | (_, Some(Lane { producer, .. })) => {
                producer.await_room();
            }
            _ => {}
        }
    }

    /// Appends a small record now, or keeps it until there is room.
    pub fn push_or_keep(&mut self, tag: u8, bytes: &[u8]) {
        if self.push(tag, bytes.len(), copy_of(bytes.into())) == Pushed::Full {
            self.keep(tag, bytes);
        }
    }

    /// Keeps a small record for the next push or [flush](Outbound::flush_kept).
    pub fn keep(&mut self, tag: u8, bytes: &[u8]) {
        if self.kept.len() < MAX_KEPT {
            self.kept.push_back((tag, bytes.into()));
        }
    }

    /// Appends the records that were kept; false if some still are.
    #[cold]
    pub fn flush_kept(&mut self) -> bool {
        while let Some((tag, bytes)) = self.kept.pop_front() {
            if self.append(tag, bytes.len(), |space, _| copy_of((*bytes).into())(space))
                == Pushed::Full
            {
                self.kept.push_front((tag, bytes));
                return false;
            }
        }
        true
    }

    /// Gives up the dedicated ring or the gate, and goes back to the lane. False if that has to wait
    /// for room for the marker, or for the gate to deliver.
    pub fn demote(&mut self) -> bool {
        let (Some(dedicated), Some(lane)) = (&mut self.dedicated, &self.lane) else { return true };
        match dedicated.way {
            Way::Gate(_) if dedicated.producer.unread() != Ok(0) => return false,
            Way::Gate(_) => self.leave_gate(),
            Way::Ring(slot) if !dedicated.in_use => {
                lane.door.inbox.head.dedicated_owners[slot].store(0, Ordering::Release);
                self.dedicated = None;
            }
            Way::Ring(_) => {
                let marker = push_word(&mut dedicated.producer, tag::DEMOTE, 0);
                lane.door.notify();
                match marker {
                    Ok(false) => return false,
                    Ok(true) => {
                        self.written_before +=
                            self.dedicated.take().map_or(0, |it| it.producer.written())
                    }
                    Err(Corrupt) => self.break_off(),
                }
            }
        }
        true
    }

    /// Forgets a reader that has ended.
    pub fn abandon(&mut self) {
        self.break_off();
        self.kept.clear();
    }
}

/// What fills a record with these bytes.
pub fn copy_of(bytes: Bytes<'_>) -> impl FnOnce(Space<'_>) -> Result<(), Denied> {
    move |space| {
        space.fill(bytes);
        Ok(())
    }
}

fn push_word(producer: &mut Producer, tag: u8, word: u32) -> Result<bool, Corrupt> {
    let fill = |space: Space<'_>| {
        space.put(word);
        Ok::<_, Infallible>(())
    };
    Ok(producer.push(tag, size_of_val(&word), fill)?.is_some())
}

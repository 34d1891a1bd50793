//! The end that dials.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cordage_fabric::{
    Access, Completion, CompletionChannel, CompletionQueue, CompletionQueueOptions, Device,
    Operation, ProtectionDomain, QueuePair, QueuePairOptions, Region, SendRequest, Service, Status,
};

use super::Outbox;
use super::desk::{CARD, Trade};
use super::record::{Head, Hello, MESSAGE, PROTOCOL, kind};
use crate::Address;
use crate::engine::events::Bell;
use crate::forwarding::Frame;

/// The messages that a line has under way.
pub(crate) const WINDOW: usize = 8;
/// The first and the longest pause between two attempts.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
const CARD_TIMEOUT: Duration = Duration::from_secs(2);
/// In a completion's id, below the line's own: whether it is a receive's, and that receive's slot.
const RECEIVE: u64 = 1 << 7;
const ID_SHIFT: u32 = 8;

/// What a switch's lines share.
pub(crate) struct Dialler {
    pub domain: ProtectionDomain,
    pub completions: CompletionQueue,
    pub channel: CompletionChannel,
}

impl Dialler {
    pub fn new(device: &Device) -> Result<Self> {
        let (domain, channel) = (device.protection_domain()?, device.completion_channel()?);
        let mut options = CompletionQueueOptions::new(1 << 16);
        options.channel = Some(&channel);
        Ok(Self { completions: device.completion_queue(&options)?, domain, channel })
    }

    fn read_card(&self, trade: Trade, to: &Address) -> Result<u16> {
        let card = self.domain.register(CARD, Access::LOCAL_WRITE)?;
        let done = self.domain.device().completion_queue(&CompletionQueueOptions::new(1))?;
        let options = QueuePairOptions::new(Service::Rc, &done);
        let remote = match self.domain.look_up(&to.host, &trade.card(&to.name), &options) {
            Err(error) if error.errno() == libc::ENOENT => bail!("it is not running"),
            other => other?,
        };
        let into = [card.piece(0..CARD)];
        remote.queue_pair().post_send(&SendRequest::new(
            0,
            Operation::Read(remote.at(0)),
            &into,
        ))?;
        let status = done.wait(Some(CARD_TIMEOUT))?.context("it does not answer")?.status;
        ensure!(status == Status::Success, "it has gone, or policy forbids a READ from it");
        let mut bytes = [0; CARD];
        card.read(0, &mut bytes);
        ensure!(bytes[0] == PROTOCOL, "it has protocol {}, and this switch {PROTOCOL}", bytes[0]);
        Ok(u16::from_be_bytes([bytes[1], bytes[2]]))
    }

    fn dial(&self, trade: Trade, to: &Address) -> Result<Line> {
        let options = QueuePairOptions::new(Service::Rc, &self.completions);
        let pair = self.domain.connect(&to.host, self.read_card(trade, to)?, &options)?;
        let len = if trade == Trade::Service { WINDOW * MESSAGE } else { 0 };
        Ok(Line {
            lid: pair.query()?.address.lid,
            outbox: Outbox::new(&self.domain, WINDOW)?,
            answers: self.domain.register(len, Access::LOCAL_WRITE)?,
            pair,
            trade,
            id: 0,
        })
    }
}

/// A thread that dials until it is answered, since a look-up can wait for a host. Dropping it ends that.
pub(crate) struct Search {
    outcome: Arc<Mutex<Option<Result<Line>>>>,
    _wanted: mpsc::Sender<()>,
}

impl Search {
    /// It rings `bell` after each attempt, and pauses before the first if `is_repeat`.
    pub fn start(
        (dialler, bell): (Arc<Dialler>, Bell),
        (trade, to): (Trade, Address),
        is_repeat: bool,
    ) -> Result<(Self, JoinHandle<()>)> {
        let (outcome, (_wanted, wanted)) = (Arc::new(Mutex::new(None)), mpsc::channel());
        let (place, mut pause) = (outcome.clone(), PAUSES.0 * if is_repeat { 4 } else { 0 });
        let thread = std::thread::Builder::new().name("dial".into()).spawn(move || {
            while wanted.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let line = dialler.dial(trade, &to);
                let is_done = line.is_ok();
                dialler.domain.device().prepare_to_block();
                *place.lock().unwrap_or_else(PoisonError::into_inner) = Some(line);
                bell.ring();
                if is_done {
                    return;
                }
                pause = (pause * 2).clamp(PAUSES.0, PAUSES.1);
            }
        })?;
        Ok((Self { outcome, _wanted }, thread))
    }

    /// What the latest attempt has come to.
    pub fn take(&self) -> Option<Result<Line>> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

/// Dropping it hangs up.
pub(crate) struct Line {
    pair: QueuePair,
    pub lid: u16,
    pub outbox: Outbox,
    answers: Region,
    trade: Trade,
    id: u64,
}

impl Line {
    /// Has its completions [lead to](Line::owner) `id`. A line to a switch gets no answers, and its
    /// receives are there to be flushed when it ends.
    pub fn start(&mut self, id: u64) -> Result<()> {
        self.id = id << ID_SHIFT;
        (0..WINDOW).try_for_each(|slot| self.offer(slot))
    }

    pub fn owner(completion: &Completion) -> u64 {
        completion.id >> ID_SHIFT
    }

    fn offer(&self, slot: usize) -> Result<()> {
        let range = (self.trade == Trade::Service).then(|| slot * MESSAGE..(slot + 1) * MESSAGE);
        let piece = range.map(|range| self.answers.piece(range));
        Ok(self.pair.post_receive(self.id | RECEIVE | slot as u64, piece.as_slice())?)
    }

    pub fn greet(&mut self, hello: &Hello) -> bool {
        let body = postcard::to_stdvec(hello).expect("a vector has room");
        self.outbox.put(&Head { kind: kind::HELLO, ..Head::default() }, &[], &body)
    }

    pub fn put(&mut self, frame: &Frame<'_>, tenant: &str) -> bool {
        self.outbox.put(&Head::of(frame), tenant.as_bytes(), frame.bytes)
    }

    /// A failure shows in the completions.
    pub fn flush(&mut self) {
        let _ = self.outbox.flush(&self.pair, self.id);
    }

    /// Takes one of its completions, and copies out the answer that it brings. `None` means that the
    /// line has ended.
    pub fn complete<'a>(
        &mut self,
        done: &Completion,
        buffer: &'a mut [u8],
    ) -> Option<&'a mut [u8]> {
        let is_receive = done.id & RECEIVE != 0;
        // A service's answer frees a slot, so there is always a receive for the next.
        let frees = is_receive == (self.trade == Trade::Service);
        if done.status != Status::Success || frees && !self.outbox.free() || is_receive && !frees {
            return None;
        }
        if !is_receive {
            return Some(&mut []);
        }
        let (slot, answer) = ((done.id % RECEIVE) as usize, buffer.get_mut(..done.len as usize)?);
        self.answers.read(slot * MESSAGE, answer);
        self.offer(slot).ok().map(|()| answer)
    }
}

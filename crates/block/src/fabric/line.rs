//! The end of a link that dials.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cordage_fabric::{
    Access, Completion, CompletionChannel, CompletionQueue, CompletionQueueOptions, Device,
    Operation, ProtectionDomain, QueuePair, QueuePairOptions, SendRequest, Service, Status,
};
use rustix::event::{PollFd, PollFlags};

use super::rings::{CREDIT_DUE, LENGTH_BITS, MAX_NOTE, Note, Rings, WINDOW, parts};
use crate::protocol::Message;

/// The receives that each link keeps posted for its peer's WRITEs.
const RECEIVES: u32 = 256;

/// What a process's outgoing links share.
pub(crate) struct Dialler {
    pub(super) domain: ProtectionDomain,
    pub completions: CompletionQueue,
    channel: CompletionChannel,
}

impl Dialler {
    pub fn new(device: &Device) -> Result<Self> {
        let channel = device.completion_channel()?;
        let mut options = CompletionQueueOptions::new(1 << 17);
        options.channel = Some(&channel);
        let completions = device.completion_queue(&options)?;
        Ok(Self { domain: device.protection_domain()?, completions, channel })
    }

    pub fn device(&self) -> &Device {
        self.domain.device()
    }

    /// Makes a link, whose completions have this id.
    pub fn dial(&self, host: &str, port: u16, id: u64) -> Result<Line> {
        let mut options = QueuePairOptions::new(Service::Rc, &self.completions);
        options.capacity.receives = RECEIVES;
        let pair = self.domain.connect(host, port, &options)?;
        (0..RECEIVES).try_for_each(|_| pair.post_receive(id, &[]))?;
        let rings = Rings::new(&self.domain, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        Ok(Line { pair, rings, id, posted: 0, completed: 0 })
    }

    /// Has the next completion make the descriptor readable. Poll afterwards.
    pub fn arm(&self) -> Result<()> {
        self.channel.events().remove(|_| true);
        Ok(self.completions.arm(false)?)
    }

    /// Sleeps until there is a completion.
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        let start = Instant::now();
        loop {
            self.arm()?;
            if let Some(completion) = self.completions.poll()? {
                return Ok(completion);
            }
            ensure!(start.elapsed() < timeout, "it has not answered for {timeout:?}");
            crate::service::wait(
                &mut [PollFd::new(self, PollFlags::IN)],
                timeout.saturating_sub(start.elapsed()),
            )?;
        }
    }
}

impl AsFd for Dialler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.events().as_fd()
    }
}

/// Dropping it hangs up.
pub(crate) struct Line {
    pair: QueuePair,
    rings: Rings,
    id: u64,
    /// Counts of notes.
    posted: usize,
    completed: usize,
}

impl Line {
    pub fn has_room(&self) -> bool {
        self.rings.has_room()
    }

    /// Queues a message for the next [`flush`](Self::flush).
    pub fn put(&mut self, message: &impl Message) {
        self.rings.put(message);
    }

    pub fn take<M: Message>(&mut self) -> Result<Option<M>> {
        self.rings.take()
    }

    /// Tells the peer of the queued messages, and of the room that has been made.
    pub fn flush(&mut self) -> Result<()> {
        let rings = &mut self.rings;
        let is_due = rings.written > rings.sent || rings.read - rings.credited >= CREDIT_DUE;
        if !is_due || self.posted - self.completed == WINDOW {
            return Ok(());
        }
        let at = Rings::NOTES + self.posted % WINDOW * Note::LEN;
        let note = Note { rings: rings.region.remote(0), written: rings.written, read: rings.read };
        rings.region.write(at, note.encode().as_flattened());
        let mut list = vec![rings.region.piece(at..at + Note::LEN)];
        if (rings.written - rings.sent) as usize <= MAX_NOTE - Note::LEN {
            list.extend(parts(rings.sent..rings.written).map(|part| rings.region.piece(part)));
        }
        (rings.sent, rings.credited) = (rings.written, rings.read);
        self.posted += 1;
        Ok(self.pair.post_send(&SendRequest::new(self.id, Operation::Send, &list))?)
    }

    pub fn complete(&mut self, completion: &Completion) -> Result<()> {
        ensure!(completion.status == Status::Success, "the connection has ended");
        if !completion.is_receive() {
            self.completed += 1;
            return Ok(());
        }
        let (rings, value) = (&mut self.rings, u64::from(completion.immediate));
        let arrived = rings.arrived + value % (1 << LENGTH_BITS);
        let freed = rings.freed + (value >> LENGTH_BITS) * 1024;
        rings.check(arrived, freed)?;
        (rings.arrived, rings.freed) = (arrived, freed);
        Ok(self.pair.post_receive(self.id, &[])?)
    }
}

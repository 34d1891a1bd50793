//! The messages that are being filled and sent on one queue pair.

use cordage_fabric::{Access, Operation, ProtectionDomain, QueuePair, Region, Result, SendRequest};

use super::record::{Head, MESSAGE};

pub(crate) struct Outbox {
    region: Region,
    slots: usize,
    /// Counts of messages: those that are complete, those that were posted, and those that are done with.
    sealed: usize,
    posted: usize,
    freed: usize,
    /// The length of each slot's message.
    lens: Vec<usize>,
}

impl Outbox {
    pub fn new(domain: &ProtectionDomain, slots: usize) -> Result<Self> {
        let region = domain.register(slots * MESSAGE, Access::empty())?;
        Ok(Self { region, slots, sealed: 0, posted: 0, freed: 0, lens: vec![0; slots] })
    }

    /// Adds a record for the next flush. False means that every slot is in use.
    pub fn put(&mut self, head: &Head, tenant: &[u8], body: &[u8]) -> bool {
        let len = Head::LEN + tenant.len() + body.len();
        if self.has_room() && self.lens[self.sealed % self.slots] + len > MESSAGE {
            self.sealed += 1;
        }
        if !self.has_room() {
            return false;
        }
        let slot = self.sealed % self.slots;
        for part in [&head.encode(tenant.len(), body.len())[..], tenant, body] {
            self.region.write(slot * MESSAGE + self.lens[slot], part);
            self.lens[slot] += part.len();
        }
        true
    }

    fn has_room(&self) -> bool {
        self.sealed - self.freed < self.slots
    }

    /// Sends what has been put, with completions of this id.
    pub fn flush(&mut self, pair: &QueuePair, id: u64) -> Result<()> {
        if self.has_room() && self.lens[self.sealed % self.slots] > 0 {
            self.sealed += 1;
        }
        while self.posted < self.sealed {
            let slot = self.posted % self.slots;
            let piece = self.region.piece(slot * MESSAGE..slot * MESSAGE + self.lens[slot]);
            pair.post_send(&SendRequest::new(id, Operation::Send, &[piece]))?;
            self.posted += 1;
        }
        Ok(())
    }

    /// The messages that have been sent, and are not done with.
    pub fn outstanding(&self) -> usize {
        self.posted - self.freed
    }

    /// Frees the oldest message's slot. False if there is none.
    pub fn free(&mut self) -> bool {
        let has_one = self.outstanding() > 0;
        if has_one {
            self.lens[self.freed % self.slots] = 0;
            self.freed += 1;
        }
        has_one
    }
}

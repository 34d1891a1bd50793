//! The two rings of one end of a link, and the messages in them.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use cordage_fabric::{Access, ProtectionDomain, Region, Remote};

use crate::blocks::UNIT_BYTES;
use crate::buffers;
use crate::protocol::Message;

pub(super) const RING: usize = 1 << 20;
/// How much may be read before the writer has to be told.
pub(super) const CREDIT_DUE: u64 = RING as u64 / 4;
/// The requests of one kind that an end has outstanding.
pub(super) const WINDOW: usize = 32;
/// The longest note. Requests that fit travel in it, which saves the round trip of a READ.
pub(super) const MAX_NOTE: usize = 8192;
const MAX_MESSAGE: usize = UNIT_BYTES as usize + 4096;
const _: () = assert!(MAX_MESSAGE + CREDIT_DUE as usize + 1024 <= RING);

/// Positions count bytes since the link began.
pub(super) struct Rings {
    /// The outgoing ring, the incoming ring, and room for notes.
    pub region: Region,
    pub written: u64,
    /// How much of that the peer has been given, and how much it has read.
    pub sent: u64,
    pub freed: u64,
    pub arrived: u64,
    pub read: u64,
    /// How much of that the peer knows of.
    pub credited: u64,
    scratch: Vec<u8>,
}

/// The one or two parts of a ring that lie between two positions, or none if they are the same.
pub(super) fn parts(positions: Range<u64>) -> impl Iterator<Item = Range<usize>> {
    let (start, len) =
        (positions.start as usize % RING, (positions.end - positions.start) as usize);
    let first = len.min(RING - start);
    [start..start + first, 0..len - first].into_iter().filter(|part| !part.is_empty())
}

impl Rings {
    pub const INCOMING: usize = RING;
    pub const NOTES: usize = 2 * RING;

    pub fn new(domain: &ProtectionDomain, access: Access) -> Result<Self> {
        let (len, rights) = (Self::NOTES + WINDOW * Note::LEN, access | Access::LOCAL_WRITE);
        // A peer that can map the rings needs neither a system call nor a thread of this process.
        let mappable = (!access.is_empty()).then(|| domain.register_mappable(len, rights).ok());
        let region = mappable.flatten().map_or_else(|| domain.register(len, rights), Ok)?;
        Ok(Self {
            region,
            written: 0,
            sent: 0,
            freed: 0,
            arrived: 0,
            read: 0,
            credited: 0,
            scratch: Vec::new(),
        })
    }

    /// Copies bytes to a position of the ring that starts at `base`.
    pub fn copy_in(&self, base: usize, position: u64, mut bytes: &[u8]) {
        for part in parts(position..position + bytes.len() as u64) {
            let (now, later) = bytes.split_at(part.len());
            self.region.write(base + part.start, now);
            bytes = later;
        }
    }

    fn copy_out(&self, position: u64, mut into: &mut [u8]) {
        for part in parts(position..position + into.len() as u64) {
            let (now, later) = into.split_at_mut(part.len());
            self.region.read(Self::INCOMING + part.start, now);
            into = later;
        }
    }

    /// Whether any message would fit, even behind the replies to a run of writes.
    pub fn has_room(&self) -> bool {
        (self.written - self.freed) as usize + MAX_MESSAGE <= RING
    }

    /// Appends a message, for which there must be [room](Self::has_room): two lengths, a head and data.
    pub fn put(&mut self, message: &impl Message) {
        let (mut head, data) = (std::mem::take(&mut self.scratch), message.data());
        head.clear();
        head.resize(8, 0);
        let mut head = postcard::to_extend(message, head).expect("a vector grows");
        let lengths = [head.len() as u32 - 8, data.len() as u32].map(u32::to_le_bytes);
        head[..8].copy_from_slice(lengths.as_flattened());
        let room = RING - (self.written - self.freed) as usize;
        assert!(head.len() + data.len() <= room.min(MAX_MESSAGE));
        for bytes in [&head, data] {
            self.copy_in(0, self.written, bytes);
            self.written += bytes.len() as u64;
        }
        self.scratch = head;
    }

    /// The next message, if all of it has arrived.
    pub fn take<M: Message>(&mut self) -> Result<Option<M>> {
        let (waiting, mut lengths) = (self.arrived - self.read, [[0; 4]; 2]);
        if waiting < 8 {
            return Ok(None);
        }
        self.copy_out(self.read, lengths.as_flattened_mut());
        let [head_len, data_len] = lengths.map(|len| u64::from(u32::from_le_bytes(len)));
        ensure!(
            8 + head_len + data_len <= MAX_MESSAGE as u64,
            "it sent a message that is too long"
        );
        if waiting < 8 + head_len + data_len {
            return Ok(None);
        }
        let (mut head, mut data) =
            (std::mem::take(&mut self.scratch), buffers::take(data_len as usize));
        head.resize(head_len as usize, 0);
        self.copy_out(self.read + 8, &mut head);
        self.copy_out(self.read + 8 + head_len, &mut data);
        self.read += 8 + head_len + data_len;
        let message = postcard::from_bytes::<M>(&head).ok().and_then(|head| head.with_data(data));
        self.scratch = head;
        message.context("it sent a malformed message").map(Some)
    }

    /// Checks how far the peer says that it has written and read.
    pub fn check(&self, written: u64, read: u64) -> Result<()> {
        let is_possible = (self.arrived..=self.read + RING as u64).contains(&written)
            && (self.freed..=self.sent).contains(&read);
        ensure!(is_possible, "it has lost its place");
        Ok(())
    }
}

/// What the end that dialled SENDs.
pub(super) struct Note {
    /// Its rings.
    pub rings: Remote,
    pub written: u64,
    pub read: u64,
}

impl Note {
    pub const LEN: usize = 32;

    pub fn encode(&self) -> [[u8; 8]; 4] {
        [self.rings.addr, self.rings.key.into(), self.written, self.read].map(u64::to_le_bytes)
    }

    pub fn decode(words: [[u8; 8]; 4]) -> Self {
        let [addr, key, written, read] = words.map(u64::from_le_bytes);
        Self { rings: Remote { addr, key: key as u32 }, written, read }
    }
}

/// A WRITE's immediate value has its length in this many bits, and above them the KiB that were read.
pub(super) const LENGTH_BITS: u32 = 21;
const _: () = assert!(RING < 1 << LENGTH_BITS && RING / 1024 < 1 << (32 - LENGTH_BITS));

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use cordage_fabric::{Device, Options};
    use cordage_fuzz::fuzz;

    use super::*;
    use crate::blocks::{BLOCK, Blocks, Span};
    use crate::protocol::Request;

    #[test]
    fn fuzz_notes_and_messages_keep_within_the_ring() {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let device = Device::open(&Options::in_directory(directory.path())).unwrap();
        let mut rings = Rings::new(&device.protection_domain().unwrap(), Access::empty()).unwrap();
        rings.put(&Request::Read(Span::whole(7)));
        rings.put(&Request::Write(Span::of_block(9), Rc::new(Blocks::of(vec![1; BLOCK]))));
        let mut sound = vec![0; rings.written as usize];
        rings.region.read(0, &mut sound);
        fuzz(3000, |mutator| {
            let start = *mutator.pick(&[0, RING as u64 - 3, RING as u64 - 20]);
            (rings.read, rings.arrived) = (start, start);
            let bytes = mutator.mutated(&sound);
            rings.copy_in(Rings::INCOMING, start, &bytes);
            let mut note = Note {
                rings: rings.region.remote(0),
                written: start + bytes.len() as u64,
                read: 0,
            }
            .encode();
            if mutator.one_in(4) {
                mutator.overwrite(note[2..].as_flattened_mut());
            }
            let Note { written, read, .. } = Note::decode(note);
            if rings.check(written, read).is_err() {
                return false;
            }
            rings.arrived = written;
            while let Ok(Some(request)) = rings.take::<Request>() {
                if let Request::Write(_, blocks) = request {
                    assert!(blocks.data.is_empty() || blocks.data.len() == blocks.len() * BLOCK);
                }
            }
            assert!(rings.read <= written && written <= start + RING as u64);
            rings.read == written
        });
    }
}

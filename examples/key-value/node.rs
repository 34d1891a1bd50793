//! A client's way to one memory node: READ, WRITE and compare-and-swap, and nothing else.

use cordage_fabric::dial::RemoteRegion;
use cordage_fabric::*;

use crate::Result;
use crate::layout::{LINE, Layout, MAX_BLOCK, Slot};

/// A client takes heap this much at a time.
const CHUNK: u64 = 64 << 10;

pub struct Node {
    pub layout: Layout,
    name: String,
    remote: RemoteRegion,
    completions: CompletionQueue,
    buffer: Region,
    /// What is left of this client's chunk.
    chunk: std::ops::Range<u64>,
    /// By length, the blocks that this client has taken out of the table.
    free: Vec<Vec<Slot>>,
}

impl Node {
    /// Finds `[HOST/]NAME`.
    pub fn open(domain: &ProtectionDomain, address: &str) -> Result<Self> {
        let (host, name) = address.split_once('/').unwrap_or(("", address));
        let completions = domain.device().completion_queue(&CompletionQueueOptions::new(4))?;
        let remote =
            domain.look_up(host, name, &QueuePairOptions::new(Service::Rc, &completions))?;
        if remote.len() < 1 << 20 || !remote.access().contains(Access::REMOTE) {
            return Err(format!("{address:?} is not a memory node").into());
        }
        Ok(Self {
            layout: Layout::of(remote.len()),
            name: address.to_owned(),
            remote,
            completions,
            buffer: domain.register(MAX_BLOCK, Access::LOCAL_WRITE)?,
            chunk: 0..0,
            free: vec![Vec::new(); 256],
        })
    }

    /// Carries out requests in one round trip, each on the next `len` bytes of the buffer.
    fn run(&self, operations: &[Operation], len: usize) -> Result<()> {
        for (index, operation) in operations.iter().enumerate() {
            let list = [self.buffer.piece(index * len..(index + 1) * len)];
            let mut request = SendRequest::new(0, *operation, &list);
            request.flags.set(SendFlags::SIGNALED, index + 1 == operations.len());
            self.remote.queue_pair().post_send(&request)?;
        }
        match self.completions.wait(None)?.map(|completion| completion.status) {
            Some(Status::Success) => Ok(()),
            _ => Err(format!("the memory node {:?} is lost", self.name).into()),
        }
    }

    /// Fills equal parts of `into` from these places.
    pub fn read<const N: usize>(&self, places: [u64; N], into: &mut [u8]) -> Result<()> {
        self.run(&places.map(|at| Operation::Read(self.remote.at(at))), into.len() / N)?;
        self.buffer.read(0, into);
        Ok(())
    }

    pub fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.buffer.write(0, bytes);
        self.run(&[Operation::Write(self.remote.at(at))], bytes.len())
    }

    /// Returns the word that was there.
    pub fn compare_and_swap(&self, at: u64, old: u64, new: u64) -> Result<u64> {
        self.run(&[Operation::CompareSwap(self.remote.at(at), old, new)], 8)?;
        let mut found = [0; 8];
        self.buffer.read(0, &mut found);
        Ok(u64::from_ne_bytes(found))
    }

    /// A block that is this client's alone.
    pub fn allocate(&mut self, lines: u8) -> Result<Slot> {
        if let Some(slot) = self.free[usize::from(lines)].pop() {
            return Ok(slot);
        }
        let (len, mut used) = (u64::from(lines) * LINE, 0);
        while self.chunk.end - self.chunk.start < len {
            let start = self.layout.heap() + used;
            if start + CHUNK > self.remote.len() {
                return Err(format!("the memory node {:?} is full", self.name).into());
            }
            match self.compare_and_swap(Layout::HEAP_USED, used, used + CHUNK)? {
                found if found == used => self.chunk = start..start + CHUNK,
                found => used = found,
            }
        }
        self.chunk.start += len;
        Ok(Slot::new(self.chunk.start - len, lines))
    }

    /// Keeps a block for reuse. Whoever is still reading it will find that its checksum is wrong.
    pub fn free(&mut self, slot: Slot) {
        self.free[usize::from(slot.lines())].push(slot);
    }
}

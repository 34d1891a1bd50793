//! Cold pages in a lender's memory, by WRITE and READ.
//!
//! A lender publishes its port. Each empty SEND to that asks for one more chunk, and the reply is the
//! chunk's address and key, or zeroes if there is none to spare.

use std::time::Duration;

use anyhow::{Result, anyhow};
use cordage_fabric::*;
use zerocopy::IntoBytes;

use super::{Medium, Trouble};
use crate::BATCH;

pub const CHUNK: u64 = 8 << 20;
pub type Grant = [u64; 2];
/// A lender that is silent for this long counts as lost.
const PATIENCE: Duration = Duration::from_secs(30);

pub fn publication(name: &str) -> String {
    format!("tier/1/{name}")
}

pub(super) struct Loan {
    pair: QueuePair,
    completions: CompletionQueue,
    buffer: Region,
    chunks: Vec<Remote>,
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::Broken(error.to_string())
    }
}

impl Loan {
    pub(super) fn new(device: &Device, host: &str, name: &str) -> Result<Self> {
        let domain = device.protection_domain()?;
        let completions = device.completion_queue(&CompletionQueueOptions::new(4))?;
        let options = QueuePairOptions::new(Service::Rc, &completions);
        let buffer = domain.register(BATCH as usize, Access::LOCAL_WRITE)?;
        let found =
            domain.look_up(host, &publication(name), &options).map_err(|error| {
                match error.errno() {
                    libc::ENOENT => anyhow!("it is not running; `cordage tier lend` starts one"),
                    _ => error.into(),
                }
            })?;
        let (at, pair) = (found.at(0), found.into_queue_pair());
        let mut loan = Self { pair, completions, buffer, chunks: Vec::new() };
        let mut port = 0u16;
        if let Err(Trouble::Broken(why)) = loan.run(Operation::Read(at), size_of_val(&port)) {
            return Err(anyhow!(why));
        }
        loan.buffer.read(0, port.as_mut_bytes());
        let options = QueuePairOptions::new(Service::Rc, &loan.completions);
        loan.pair = domain.connect(host, port, &options)?;
        Ok(loan)
    }

    fn run(&self, operation: Operation, len: usize) -> Result<(), Trouble> {
        self.pair.post_send(&SendRequest::new(0, operation, &[self.buffer.piece(0..len)]))?;
        self.complete()
    }

    fn complete(&self) -> Result<(), Trouble> {
        match self.completions.wait(Some(PATIENCE))? {
            Some(completion) if completion.status == Status::Success => Ok(()),
            Some(_) => Err(Trouble::Broken("it has ended, or is out of reach".into())),
            None => Err(Trouble::Broken("it has not answered for 30 s".into())),
        }
    }

    fn borrow(&mut self) -> Result<(), Trouble> {
        self.pair.post_receive(0, &[self.buffer.piece(0..size_of::<Grant>())])?;
        self.run(Operation::Send, 0)?;
        self.complete()?;
        let mut grant = Grant::default();
        self.buffer.read(0, grant.as_mut_bytes());
        let [addr, key] = grant.map(u64::from_le);
        if key == 0 {
            return Err(Trouble::Full);
        }
        self.chunks.push(Remote { addr, key: key as u32 });
        Ok(())
    }

    /// The place of `offset`, and how many of `len` bytes are in its chunk.
    fn locate(&mut self, offset: u64, len: usize) -> Result<(Remote, usize), Trouble> {
        while self.chunks.len() as u64 <= offset / CHUNK {
            self.borrow()?;
        }
        let (chunk, within) = (self.chunks[(offset / CHUNK) as usize], offset % CHUNK);
        let at = Remote { addr: chunk.addr.wrapping_add(within), ..chunk };
        Ok((at, len.min((CHUNK - within) as usize)))
    }
}

impl Medium for Loan {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Trouble> {
        let (at, len) = self.locate(offset, bytes.len())?;
        self.buffer.write(0, &bytes[..len]);
        self.run(Operation::Write(at), len)?;
        if len < bytes.len() { self.write(offset + len as u64, &bytes[len..]) } else { Ok(()) }
    }

    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<(), Trouble> {
        let (at, len) = self.locate(offset, into.len())?;
        self.run(Operation::Read(at), len)?;
        self.buffer.read(0, &mut into[..len]);
        if len < into.len() { self.read(offset + len as u64, &mut into[len..]) } else { Ok(()) }
    }
}

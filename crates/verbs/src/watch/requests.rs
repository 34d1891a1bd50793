//! The work requests that a program does not yet know to have finished, and the memory that they use.

use std::collections::VecDeque;

use cordage_abi::verbs::*;
use cordage_fabric::explain::digest;

use super::tell;

/// Only this much of the start of each piece is watched for changes.
const MAX_DIGESTED: usize = 1 << 20;
/// More than any queue holds. A completion queue that ignores overruns can lose requests' ends.
const MAX_REQUESTS: usize = 1 << 16;

/// Whether a verb begins a request of a batch.
pub fn builds(name: &str) -> bool {
    let rest = name.strip_prefix("ibv_wr_");
    rest.is_some_and(|rest| {
        !rest.starts_with("set_") && !["start", "complete", "abort"].contains(&rest)
    })
}

/// Registered memory of the process's own.
#[derive(Clone, Copy)]
pub struct Region {
    pub address: u64,
    pub len: u64,
    /// The address by which requests name its first byte.
    pub start: u64,
    /// Its pages may come and go.
    pub on_demand: bool,
}

impl Region {
    fn locate(&self, piece: &ibv_sge) -> Option<u64> {
        let offset = piece.addr.checked_sub(self.start)?;
        (offset.checked_add(piece.length.into())? <= self.len).then(|| self.address + offset)
    }

    pub fn has_been_unmapped(&self) -> bool {
        let slack = self.address % rustix::param::page_size() as u64;
        let (start, len) = ((self.address - slack) as *mut _, (self.len + slack) as usize);
        // SAFETY: an asynchronous msync only checks that the range is mapped.
        let checked = unsafe { rustix::mm::msync(start, len, rustix::mm::MsyncFlags::ASYNC) };
        !self.on_demand && self.len > 0 && checked == Err(rustix::io::Errno::NOMEM)
    }
}

struct Piece {
    sge: ibv_sge,
    /// Where it is, and a digest of what a send's held when it was posted.
    watched: Option<(u64, u64)>,
}

fn digest_of(address: u64, sge: &ibv_sge) -> Option<u64> {
    // SAFETY: the range is within a region, which the device may read.
    unsafe { digest(address, MAX_DIGESTED.min(sge.length as usize)) }
}

pub struct Request {
    /// It tells the requests of one call from another thread's.
    pub serial: u64,
    id: u64,
    pub signalled: bool,
    /// Whether the device reads its pieces, and does not write them.
    is_source: bool,
    pieces: Vec<Piece>,
}

impl Request {
    pub fn new(id: u64, signalled: bool, is_source: bool) -> Self {
        Self { serial: 0, id, signalled, is_source, pieces: Vec::new() }
    }

    pub fn set_pieces(&mut self, list: &[ibv_sge], region: impl Fn(u32) -> Option<Region>) {
        let piece = |sge: &ibv_sge| {
            let address = region(sge.lkey).filter(|_| self.is_source).and_then(|it| it.locate(sge));
            Piece { sge: *sge, watched: address.and_then(|at| Some((at, digest_of(at, sge)?))) }
        };
        self.pieces = list.iter().filter(|sge| sge.length > 0).map(piece).collect();
    }

    /// Reports what has been done to its memory, now that the program first learns of its end.
    fn check(&self, queue: &str, reported_by: u64) {
        for Piece { sge, watched } in &self.pieces {
            let Some((address, posted)) = *watched else { continue };
            let fate = match digest_of(address, sge) {
                None => "unmapped",
                Some(now) if now != posted => "changed",
                Some(_) => continue,
            };
            let until = match self.signalled {
                true => "its completion was polled".into(),
                false => format!("the next completion, that of wr_id {reported_by}, was polled"),
            };
            tell(&format!(
                "the send buffer of wr_id {} on {queue}, {} bytes at {address:#x}, was {fate} before \
                 {until}. A card may read it at any time until then",
                self.id, sge.length
            ));
        }
    }
}

/// A send queue or a receive queue.
#[derive(Default)]
pub struct Requests(VecDeque<Request>);

impl Requests {
    pub fn push(&mut self, request: Request) {
        if self.0.len() == MAX_REQUESTS {
            self.0.pop_front();
        }
        self.0.push_back(request);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Request> {
        self.0.iter()
    }

    /// Forgets the requests that were not posted after all.
    pub fn withdraw(&mut self, serials: &std::ops::Range<u64>) {
        self.0.retain(|request| !serials.contains(&request.serial));
    }

    /// The ids of the requests that use the region with this key.
    pub fn using(&self, key: u32) -> impl Iterator<Item = u64> {
        let uses = move |request: &&Request| request.pieces.iter().any(|it| it.sge.lkey == key);
        self.0.iter().filter(uses).map(|request| request.id)
    }

    /// Takes a receive. Those of a shared queue need not complete in order.
    pub fn received(&mut self, id: u64) {
        let found = self.0.iter().position(|request| request.id == id);
        found.and_then(|index| self.0.remove(index));
    }

    /// Takes a send, and the unsignalled ones before it.
    pub fn sent(&mut self, completion: &ibv_wc, queue: &str) {
        let (id, succeeded) = (completion.wr_id, completion.status == IBV_WC_SUCCESS);
        let found = self.0.iter().position(|it| it.id == id && (it.signalled || !succeeded));
        for request in self.0.drain(..found.map_or(0, |index| index + 1)).filter(|_| succeeded) {
            request.check(queue, id);
        }
    }
}

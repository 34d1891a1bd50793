//! Registered memory: an array, and keys to parts of it.

use std::collections::BTreeMap;
use std::ops::Range;

use cordage_transport::{Access, Bind, Denied, Remote, Sge};

/// The protection domain of every queue pair.
pub const DOMAIN: u32 = 7;
/// The key of the whole array, with every right.
pub const KEY: u32 = 0x100;
/// The key of 4 GiB that hold nothing. Copies to and from them are only listed.
pub const HOLLOW: u32 = 0x200;
/// A key that nothing has.
pub const NO_KEY: u32 = 0xbad00;

pub fn sge(addr: u64, len: u32) -> Sge {
    Sge { addr, len, key: KEY }
}

pub fn at(addr: u64) -> Remote {
    Remote { addr, key: KEY }
}

pub struct Region {
    pub domain: u32,
    pub range: Range<u64>,
    pub access: Access,
    pub window: bool,
}

pub struct Arena {
    pub bytes: Vec<u8>,
    pub regions: BTreeMap<u32, Region>,
    /// The parts of the hollow region that were copied, with neighbours joined.
    pub hollow_copies: Vec<Range<u64>>,
}

impl Arena {
    pub fn new(bytes: Vec<u8>) -> Self {
        let len = bytes.len() as u64;
        let mut arena = Self { bytes, regions: BTreeMap::new(), hollow_copies: Vec::new() };
        arena.register(KEY, 0..len, Access::all());
        arena.register(HOLLOW, 0..1 << 32, Access::all());
        arena
    }

    pub fn register(&mut self, key: u32, range: Range<u64>, access: Access) -> &mut Region {
        let region = Region { domain: DOMAIN, range, access, window: false };
        self.regions.insert(key, region);
        self.regions.get_mut(&key).unwrap()
    }

    pub fn check(&self, domain: u32, at: Remote, len: u64, need: Access) -> Result<(), Denied> {
        let region = self.regions.get(&at.key).ok_or(Denied)?;
        let end = at.addr.checked_add(len).ok_or(Denied)?;
        let inside = region.range.start <= at.addr && end <= region.range.end;
        (region.domain == domain && inside && region.access.contains(need))
            .then_some(())
            .ok_or(Denied)
    }

    /// The bytes that a copy may use: none if they are hollow.
    pub fn open(
        &mut self,
        domain: u32,
        at: Remote,
        len: usize,
        need: Access,
    ) -> Result<&mut [u8], Denied> {
        self.check(domain, at, len as u64, need)?;
        if at.key != HOLLOW {
            return Ok(&mut self.bytes[at.addr as usize..][..len]);
        }
        match self.hollow_copies.last_mut() {
            Some(last) if last.end == at.addr => last.end += len as u64,
            _ => self.hollow_copies.push(at.addr..at.addr + len as u64),
        }
        Ok(&mut [])
    }

    pub fn bind(&mut self, domain: u32, bind: &Bind) -> Result<(), Denied> {
        self.check(domain, Remote { addr: bind.addr, key: bind.region }, bind.len, Access::BIND)?;
        let key = bind.window & !0xff | u32::from(bind.tag);
        self.register(key, bind.addr..bind.addr + bind.len, bind.access).window = true;
        Ok(())
    }

    pub fn invalidate(&mut self, key: u32) -> Result<(), Denied> {
        self.regions.get(&key).filter(|region| region.window).ok_or(Denied)?;
        self.regions.remove(&key);
        Ok(())
    }
}

/// The concatenation of a list's pieces.
pub fn gather(bytes: &[u8], list: &[Sge]) -> Vec<u8> {
    let pieces = list.iter().map(|piece| &bytes[piece.addr as usize..][..piece.len as usize]);
    pieces.collect::<Vec<_>>().concat()
}

/// Spreads `data` over the front of a list.
pub fn scatter(bytes: &mut [u8], list: &[Sge], mut data: &[u8]) {
    for piece in list {
        let (part, rest) = data.split_at(data.len().min(piece.len as usize));
        bytes[piece.addr as usize..][..part.len()].copy_from_slice(part);
        data = rest;
    }
}

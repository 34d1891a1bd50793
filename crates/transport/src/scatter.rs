//! Copies between a frame and a scatter list.

use cordage_ring::{Bytes, Space};

use crate::host::{Denied, Memory};
use crate::request::{Access, Remote, Sge};

/// A queue's own copy of a scatter list.
#[derive(Debug, Default)]
pub(crate) struct List {
    /// The piece, if there is exactly one.
    only: Option<Sge>,
    pieces: Vec<Sge>,
}

impl List {
    /// Replaces the list, and returns its length in bytes.
    #[inline(always)]
    pub(crate) fn set(&mut self, list: &[Sge]) -> u64 {
        let [piece] = list else { return self.set_several(list) };
        self.only = Some(*piece);
        piece.len.into()
    }

    #[inline(never)]
    fn set_several(&mut self, list: &[Sge]) -> u64 {
        self.only = None;
        self.pieces.clear();
        self.pieces.extend_from_slice(list);
        list.iter().map(|piece| u64::from(piece.len)).sum()
    }

    #[inline(always)]
    pub(crate) fn pieces(&self) -> &[Sge] {
        self.only.as_ref().map_or(&self.pieces, std::slice::from_ref)
    }

    /// The place of `len` bytes from `offset` on, if the list is one piece that holds them.
    #[inline(always)]
    fn within_only(&self, offset: u32, len: usize) -> Option<Remote> {
        let piece =
            self.only.filter(|piece| len > 0 && offset as usize + len <= piece.len as usize)?;
        Some(Remote { addr: piece.addr.wrapping_add(offset.into()), key: piece.key })
    }

    /// The places and lengths of the list's bytes from `offset` on. Empty pieces are left out, so
    /// their keys are never looked at.
    #[inline]
    fn after(&self, mut offset: u32) -> impl Iterator<Item = (Remote, usize)> {
        self.pieces().iter().filter_map(move |piece| {
            let skip = offset.min(piece.len);
            offset -= skip;
            let at = Remote { addr: piece.addr.wrapping_add(skip.into()), key: piece.key };
            (skip < piece.len).then_some((at, (piece.len - skip) as usize))
        })
    }

    /// Fills `into` with the list's bytes from `offset` on.
    #[inline(always)]
    pub(crate) fn gather(
        &self,
        memory: &impl Memory,
        domain: u32,
        offset: u32,
        into: Space<'_>,
    ) -> Result<(), Denied> {
        match self.within_only(offset, into.len()) {
            Some(at) => memory.read(domain, at, Access::empty(), into),
            None => self.gather_pieces(memory, domain, offset, into),
        }
    }

    #[inline(never)]
    fn gather_pieces(
        &self,
        memory: &impl Memory,
        domain: u32,
        offset: u32,
        mut into: Space<'_>,
    ) -> Result<(), Denied> {
        let mut pieces = self.after(offset);
        while !into.is_empty() {
            let (at, len) = pieces.next().ok_or(Denied)?;
            let (part, rest) = into.split(len);
            memory.read(domain, at, Access::empty(), part)?;
            into = rest;
        }
        Ok(())
    }

    /// Copies `from` to the list's bytes from `offset` on.
    #[inline(always)]
    pub(crate) fn scatter(
        &self,
        memory: &impl Memory,
        domain: u32,
        offset: u32,
        from: Bytes<'_>,
    ) -> Result<(), Denied> {
        match self.within_only(offset, from.len()) {
            Some(at) => memory.write(domain, at, Access::LOCAL_WRITE, from),
            None => self.scatter_pieces(memory, domain, offset, from),
        }
    }

    #[inline(never)]
    fn scatter_pieces(
        &self,
        memory: &impl Memory,
        domain: u32,
        offset: u32,
        mut from: Bytes<'_>,
    ) -> Result<(), Denied> {
        let mut pieces = self.after(offset);
        while !from.is_empty() {
            let (at, len) = pieces.next().ok_or(Denied)?;
            let (part, rest) = from.split(len);
            memory.write(domain, at, Access::LOCAL_WRITE, part)?;
            from = rest;
        }
        Ok(())
    }
}

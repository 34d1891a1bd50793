//! Copies between a frame and a scatter list.

use cordage_ring::{Bytes, Space};
use smallvec::SmallVec;

use crate::host::{Denied, Memory};
use crate::request::{Access, Remote, Sge};

/// A queue's own copy of a scatter list.
#[derive(Debug, Default)]
pub(crate) struct List(SmallVec<[Sge; 1]>);

impl List {
    /// Replaces the list, and returns its length in bytes.
    #[inline]
    pub(crate) fn set(&mut self, list: &[Sge]) -> u64 {
        if let ([old], [new]) = (self.0.as_mut_slice(), list) {
            *old = *new;
            return new.len.into();
        }
        self.0.clear();
        self.0.extend_from_slice(list);
        list.iter().map(|piece| u64::from(piece.len)).sum()
    }

    #[inline]
    pub(crate) fn pieces(&self) -> &[Sge] {
        &self.0
    }

    /// The places and lengths of the list's bytes from `offset` on. Empty pieces are left out, so
    /// their keys are never looked at.
    #[inline]
    fn after(&self, mut offset: u32) -> impl Iterator<Item = (Remote, usize)> {
        self.0.iter().filter_map(move |piece| {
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

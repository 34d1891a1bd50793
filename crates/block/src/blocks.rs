//! Blocks and their checksums.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

/// The bytes that one checksum covers, and that change all at once or not at all.
pub(crate) const BLOCK: usize = 4096;
/// The blocks of a unit: one turn of a stripe, one page of a table, and the most that a request moves.
pub(crate) const UNIT: usize = 64;
pub(crate) const UNIT_BYTES: u64 = (UNIT * BLOCK) as u64;

/// A block's checksum. Blocks with the same one are taken to be the same.
pub(crate) type Sum = u64;
/// The checksum of a block of zeroes, which takes no room.
pub(crate) const ZERO: Sum = 0;
/// Stands for a block whose contents are gone. No data has it.
pub(crate) const LOST: Sum = 1;

pub(crate) static ZEROES: [u8; BLOCK] = [0; BLOCK];

pub(crate) fn sum(block: &[u8]) -> Sum {
    if block == ZEROES { ZERO } else { xxh3_64(block).max(LOST + 1) }
}

pub(crate) fn has_data(sum: Sum) -> bool {
    sum > LOST
}

/// Where the block with this index lies in a buffer.
pub(crate) fn bytes(index: usize) -> Range<usize> {
    index * BLOCK..(index + 1) * BLOCK
}

/// The longest ranges of `0..len` in which each index `belongs`, and `follows` the one before it.
pub(crate) fn runs(
    len: usize,
    belongs: impl Fn(usize) -> bool,
    follows: impl Fn(usize) -> bool,
) -> impl Iterator<Item = Range<usize>> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = (next..len).find(|&index| belongs(index))?;
        next = (start + 1..len).find(|&index| !belongs(index) || !follows(index)).unwrap_or(len);
        Some(start..next)
    })
}

/// Consecutive blocks within one unit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Blocks {
    pub sums: Vec<Sum>,
    /// All of the blocks. It may be empty if none of them [has data](has_data).
    pub data: Vec<u8>,
}

impl Blocks {
    pub fn of(data: Vec<u8>) -> Self {
        Self { sums: data.chunks(BLOCK).map(sum).collect(), data }
    }

    /// Blocks that are all [`ZERO`] or all [`LOST`].
    pub fn without_data(sum: Sum, count: usize) -> Self {
        Self { sums: vec![sum; count], data: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.sums.len()
    }

    pub fn block(&self, index: usize) -> &[u8] {
        self.data.get(bytes(index)).unwrap_or(&ZEROES)
    }

    pub fn is_sound(&self, index: usize) -> bool {
        sum(self.block(index)) == self.sums[index]
    }

    pub fn are_sound(&self) -> bool {
        (0..self.len()).all(|index| self.is_sound(index))
    }

    pub fn part(&self, range: Range<usize>) -> Self {
        let data = self.data.get(range.start * BLOCK..range.end * BLOCK).unwrap_or_default();
        Self { sums: self.sums[range].to_vec(), data: data.to_vec() }
    }

    pub fn set(&mut self, index: usize, sum: Sum, block: &[u8]) {
        self.fill();
        self.sums[index] = sum;
        self.data[bytes(index)].copy_from_slice(block);
    }

    pub fn into_data(mut self) -> Vec<u8> {
        self.fill();
        self.data
    }

    fn fill(&mut self) {
        if self.data.is_empty() {
            self.data = vec![0; self.len() * BLOCK];
        }
    }
}

/// Where [`Blocks`] lie: in a volume, in a stripe or in a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Span {
    pub unit: u32,
    /// The first block, within the unit.
    pub start: u8,
    pub len: u8,
}

impl Span {
    pub fn whole(unit: u32) -> Self {
        Self { unit, start: 0, len: UNIT as u8 }
    }

    pub fn of_block(block: u32) -> Self {
        Self { unit: block / UNIT as u32, start: (block % UNIT as u32) as u8, len: 1 }
    }

    pub fn len(self) -> usize {
        self.len.into()
    }

    pub fn is_valid(self) -> bool {
        self.len > 0 && self.within_unit().end <= UNIT
    }

    pub fn within_unit(self) -> Range<usize> {
        self.start.into()..usize::from(self.start) + self.len()
    }

    /// The numbers of its blocks.
    pub fn blocks(self) -> Range<u32> {
        let first = self.unit * UNIT as u32 + u32::from(self.start);
        first..first + u32::from(self.len)
    }

    pub fn part(self, range: Range<usize>) -> Self {
        Self { unit: self.unit, start: self.start + range.start as u8, len: range.len() as u8 }
    }
}

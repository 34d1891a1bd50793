//! What lies in a memory node: a word that counts the heap in use, the buckets, and the heap.
//!
//! Buckets come in groups of three, of which the middle one takes the overflow of the outer two. A key
//! may be in either of two outer buckets or their overflows, and each such pair is one READ.

/// Buckets and blocks are made of lines.
pub const LINE: u64 = 64;
pub const SLOTS: usize = LINE as usize / 8;
/// A slot has 32 bits for a block's place, and 8 for its length.
pub const MAX_BYTES: u64 = LINE << 32;
pub const MAX_BLOCK: usize = 255 * LINE as usize;
/// The byte of a block that is set before its slot is swung away from it. The checksum leaves it out.
pub const OUTDATED: usize = 8;
const BODY: usize = OUTDATED + 1;
const HEADER: usize = BODY + 8;

/// A checksum and a hash that every build computes alike.
pub fn hash(bytes: &[u8]) -> u64 {
    let mix = |state: u64, word: u64| {
        let product = u128::from(state ^ word) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    };
    // Four at a time, since each step waits for the last.
    let (rows, rest) = bytes.as_chunks::<32>();
    let mut states = [1, 2, 3, bytes.len() as u64];
    for row in rows {
        for (state, word) in states.iter_mut().zip(row.as_chunks().0) {
            *state = mix(*state, u64::from_le_bytes(*word));
        }
    }
    states.into_iter().chain(rest.iter().map(|byte| u64::from(*byte))).fold(0x5eed, mix)
}

/// Where things are in a node of some size. An eighth of it is buckets.
#[derive(Clone, Copy)]
pub struct Layout {
    groups: u64,
}

impl Layout {
    pub const HEAP_USED: u64 = 0;

    pub fn of(len: u64) -> Self {
        Self { groups: len / 8 / (3 * LINE) }
    }

    pub fn heap(self) -> u64 {
        LINE + self.groups * 3 * LINE
    }

    /// For each of a key's two choices: where its pair of buckets starts, and which of them is the main.
    pub fn choices(self, hash: u64) -> [(u64, usize); 2] {
        [hash as u32, (hash >> 24) as u32].map(|bits| {
            let (group, side) = (u64::from(bits >> 1) % self.groups, u64::from(bits & 1));
            (LINE + (3 * group + side) * LINE, side as usize)
        })
    }
}

/// A bucket's word. Zero is empty; a slot that has been given to a key stays that key's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot(pub u64);

impl Slot {
    pub fn new(block: u64, lines: u8) -> Self {
        Self((block / LINE) << 32 | u64::from(lines) << 8)
    }

    pub fn block(self) -> u64 {
        (self.0 >> 32) * LINE
    }

    pub fn lines(self) -> u8 {
        (self.0 >> 8) as u8
    }

    /// Whether its key may be the one with this hash.
    pub fn matches(self, hash: u64) -> bool {
        self.0 as u8 == (hash >> 56) as u8
    }

    /// The same block in its next use, which the middle bits count, for a key with this hash.
    pub fn renewed(self, hash: u64) -> Self {
        let uses = u64::from(((self.0 >> 16) as u16).wrapping_add(1));
        Self(self.0 & !0xffff_00ff | uses << 16 | hash >> 56)
    }
}

/// A block is a checksum, a flag, the two lengths, the key and the value. A deleted key has no value.
pub fn block_len(key: &[u8], value: Option<&[u8]>) -> usize {
    HEADER + key.len() + value.map_or(0, <[u8]>::len)
}

/// The checksum includes the slot, so a block that has since been used again does not pass for it.
pub fn encode(slot: Slot, key: &[u8], value: Option<&[u8]>) -> Vec<u8> {
    let lengths = [key.len() as u32, value.map_or(u32::MAX, |value| value.len() as u32)];
    let lengths = lengths.map(u32::to_le_bytes);
    let body = [lengths.as_flattened(), key, value.unwrap_or_default()].concat();
    [&(hash(&body) ^ slot.0).to_le_bytes()[..], &[0], &body].concat()
}

/// A block's key and value.
pub fn split(block: &[u8]) -> Option<(&[u8], Option<&[u8]>)> {
    let (key_len, rest) = block.get(BODY..)?.split_first_chunk()?;
    let (value_len, rest) = rest.split_first_chunk()?;
    let (key, rest) = rest.split_at_checked(u32::from_le_bytes(*key_len) as usize)?;
    match u32::from_le_bytes(*value_len) {
        u32::MAX => Some((key, None)),
        len => Some((key, Some(rest.get(..len as usize)?))),
    }
}

/// A block's key, unless the block is no longer what the slot led to.
pub fn checked_key(slot: Slot, block: &[u8]) -> Option<&[u8]> {
    let (key, value) = split(block)?;
    let checksum = hash(&block[BODY..block_len(key, value)]) ^ slot.0;
    block.starts_with(&checksum.to_le_bytes()).then_some(key)
}

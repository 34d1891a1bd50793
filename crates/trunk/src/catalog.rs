//! The part of a host's directory that other hosts READ.
//!
//! It is a range of bytes. Its daemon copies out what is asked for by offset and length, and never learns
//! what was being looked for. The reader works out where to read, and what the bytes mean.
//!
//! The bytes are an array of [`Slot`]s. Each block of queue pair numbers has one of its own. The rest is a
//! hash table of names, which lie from their home slot on. Its hash is keyed by the daemon's incarnation,
//! which no tenant knows, so that none can crowd out another's name.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use cordage_link::EndpointId;
use cordage_link::abroad::{Found, Query};
use cordage_link::directory::BLOCKS;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::message::{MAX_TENANT, Owner};

const SLOT: usize = size_of::<Slot>();
/// The home slots of names, which is four for each name that a host can have.
const HOMES: usize = 1 << 16;
/// The slots of a first READ, which hold a region's whole listing, and of the longest.
const FIRST_READ: usize = 8;
const LONGEST_READ: usize = 256;
const SIZE: usize = (BLOCKS + HOMES + LONGEST_READ) * SLOT;
/// The most listings of one space and number.
const MAX_LISTINGS: usize = 64;
const _: () = assert!(LONGEST_READ * SLOT + 64 < crate::MAX_RECORD);

/// All zero if it is free, but for `reach`.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    /// See [`Query::subject_there`].
    key: u64,
    holder: u32,
    user: u32,
    process: u32,
    flags: u16,
    /// How many slots, from this one on, hold all the names whose home this is.
    reach: u16,
    address: [u8; 16],
    /// Padded with zeros.
    tenant: [u8; MAX_TENANT],
}

/// What a slot says. `found` has the holder's id on its own host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub found: Found,
    pub owner: Owner,
}

/// The bytes that a READ asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub offset: u32,
    pub len: u32,
}

/// What bytes that have been read come to.
#[derive(Debug, PartialEq, Eq)]
pub enum Reading {
    Complete(Vec<Listing>),
    /// Names lie beyond them. This has them all, unless more have come by then.
    Short(Span),
}

/// Where things are in one daemon's catalog, by its incarnation.
#[derive(Clone, Copy)]
pub struct Layout(pub u64);

fn span(first: usize, slots: usize) -> Span {
    Span { offset: (first * SLOT) as u32, len: (slots * SLOT) as u32 }
}

impl Layout {
    fn home(self, key: u64) -> usize {
        if key >> 32 == 0 {
            return key as usize % BLOCKS;
        }
        let mix = |word: u64| (word ^ word >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        BLOCKS + (mix(mix(key ^ self.0)) >> 32) as usize % HOMES
    }

    /// What to READ first for a key. Every later READ for it has the same offset.
    pub fn first_read(self, key: u64) -> Span {
        span(self.home(key), if key >> 32 == 0 { 1 } else { FIRST_READ })
    }

    /// Finds a key in the bytes from its offset on, which are a stranger's.
    pub fn interpret(self, key: u64, bytes: &[u8]) -> io::Result<Reading> {
        let malformed = || io::Error::new(ErrorKind::InvalidData, "its directory is malformed");
        let slots = bytes.chunks_exact(SLOT).filter_map(|it| Slot::read_from_bytes(it).ok());
        let reach = usize::from(slots.clone().next().ok_or_else(malformed)?.reach);
        if reach > LONGEST_READ {
            return Err(malformed());
        }
        if reach > bytes.len() / SLOT {
            return Ok(Reading::Short(span(self.home(key), reach)));
        }
        let held = slots.take(reach).filter(|slot| slot.key == key && slot.holder != 0);
        let listings: Option<_> = held.take(MAX_LISTINGS).map(Slot::listing).collect();
        listings.map(Reading::Complete).ok_or_else(malformed)
    }
}

impl Slot {
    fn of(key: u64, Listing { found, owner }: &Listing) -> Self {
        let (Found { value: holder, flags, address }, mut tenant) = (*found, [0; MAX_TENANT]);
        tenant.iter_mut().zip(owner.tenant.bytes()).for_each(|(to, byte)| *to = byte);
        let (user, process) = (owner.user, owner.process);
        Self { key, holder, user, process, flags, reach: 0, address, tenant }
    }

    fn listing(self) -> Option<Listing> {
        let Self { holder: value, user, process, flags, address, .. } = self;
        let tenant = str::from_utf8(&self.tenant).ok()?.trim_end_matches('\0').into();
        let (found, owner) = (Found { value, flags, address }, Owner { tenant, user, process });
        Some(Listing { found, owner })
    }
}

/// This host's own. Slots that are all zero take no memory.
pub struct Catalog {
    layout: Layout,
    slots: BTreeMap<usize, Slot>,
}

impl Catalog {
    pub fn new(layout: Layout) -> Self {
        Self { layout, slots: BTreeMap::new() }
    }

    /// `None` if the span is too long, or not within it.
    pub fn read(&self, Span { offset, len }: Span) -> Option<Vec<u8>> {
        let (start, len) = (offset as usize, len as usize);
        if len > LONGEST_READ * SLOT || start > SIZE - len {
            return None;
        }
        let slots = start / SLOT..(start + len).div_ceil(SLOT);
        let all: Vec<_> = slots.map(|index| self.slot(index)).collect();
        Some(all.as_bytes()[start % SLOT..][..len].to_vec())
    }

    fn slot(&self, index: usize) -> Slot {
        self.slots.get(&index).copied().unwrap_or_else(Slot::new_zeroed)
    }

    fn store(&mut self, index: usize, slot: Slot) {
        match slot == Slot::new_zeroed() {
            true => self.slots.remove(&index),
            false => self.slots.insert(index, slot),
        };
    }

    /// Replaces a key's listings. If that changes them, returns the offset at which they are read.
    pub fn set(&mut self, key: u64, listings: &[Listing]) -> Option<u32> {
        let home = self.layout.home(key);
        let places = home..home + if home < BLOCKS { 1 } else { LONGEST_READ };
        let held = self.slots.range(places.clone()).filter(|(_, it)| it.holder != 0);
        let old: Vec<_> = held.filter(|(_, it)| it.key == key).map(|(at, it)| (*at, *it)).collect();
        let new = listings.iter().take(MAX_LISTINGS).map(|listing| Slot::of(key, listing));
        if old.iter().map(|(_, slot)| Slot { reach: 0, ..*slot }).eq(new.clone()) {
            return None;
        }
        for (index, Slot { reach, .. }) in old {
            self.store(index, Slot { reach, ..Slot::new_zeroed() });
        }
        let mut rest = places.clone();
        for slot in new {
            let Some(index) = rest.find(|index| self.slot(*index).holder == 0) else { break };
            self.store(index, Slot { reach: self.slot(index).reach, ..slot });
        }
        let is_at_home = |slot: &Slot| slot.holder != 0 && self.layout.home(slot.key) == home;
        let last = self.slots.range(places).rfind(|(_, slot)| is_at_home(slot));
        let reach = last.map_or(0, |(index, _)| index + 1 - home) as u16;
        self.store(home, Slot { reach, ..self.slot(home) });
        Some(span(home, 0).offset)
    }

    /// The questions of who has each block that an endpoint is listed with.
    pub fn blocks_of(&self, lid: u16, id: EndpointId) -> Vec<Query> {
        let held = self.slots.range(..BLOCKS).filter(|(_, slot)| slot.holder == id.get());
        held.map(|(index, _)| Query::Block { lid, block: *index as u32 }).collect()
    }
}

#[cfg(test)]
mod tests {
    use cordage_fuzz::fuzz;
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn listings(random: &mut SmallRng, count: usize) -> Vec<Listing> {
        let one = |_| Listing {
            found: Found { value: random.random_range(1..99), flags: 7, address: random.random() },
            owner: Owner { tenant: "t".repeat(random.random_range(1..=64)), user: 1, process: 2 },
        };
        (0..count).map(one).collect()
    }

    fn look_up(catalog: &Catalog, key: u64) -> (Vec<Listing>, usize) {
        let (mut span, mut reads) = (catalog.layout.first_read(key), 1);
        loop {
            match catalog.layout.interpret(key, &catalog.read(span).unwrap()).unwrap() {
                Reading::Complete(listings) => return (listings, reads),
                Reading::Short(longer) => (span, reads) = (longer, reads + 1),
            }
        }
    }

    #[test]
    fn a_reader_finds_what_was_listed_in_two_reads_and_withdrawing_it_leaves_nothing() {
        let (mut random, mut catalog) = (SmallRng::seed_from_u64(1), Catalog::new(Layout(5)));
        // Names whose homes are so close that they get in each other's way, and the outermost blocks.
        let is_near = |key: &u64| catalog.layout.home(*key) - BLOCKS < 4;
        let keys: Vec<_> = (1 << 32..).filter(is_near).take(10).chain([0, 0x3fff]).collect();
        let (mut model, mut most_reads) = (BTreeMap::new(), 0);
        for _ in 0..100 {
            let key = keys[random.random_range(0..keys.len())];
            let count = random.random_range(0..if key >> 32 == 0 { 2 } else { 12 });
            let new = listings(&mut random, count);
            let is_changed = model.insert(key, new.clone()).unwrap_or_default() != new;
            let offset = catalog.layout.first_read(key).offset;
            assert_eq!(catalog.set(key, &new), is_changed.then_some(offset));
            assert_eq!(catalog.set(key, &new), None);
            for (key, expected) in &model {
                let (found, reads) = look_up(&catalog, *key);
                assert_eq!(&found, expected);
                most_reads = most_reads.max(reads);
            }
        }
        assert_eq!(most_reads, 2);
        keys.iter().for_each(|key| _ = catalog.set(*key, &[]));
        assert!(catalog.slots.is_empty());
    }

    #[test]
    fn fuzz_a_read_stays_within_the_catalog_and_damaged_bytes_are_refused_or_bounded() {
        let (mut random, mut catalog) = (SmallRng::seed_from_u64(2), Catalog::new(Layout(5)));
        let read = |offset, len| catalog.read(Span { offset, len }).map(|bytes| bytes.len());
        let end = SIZE as u32;
        assert_eq!(
            [read(end - 3, 3), read(end - 3, 4), read(u32::MAX, 1), read(0, 1 << 15)],
            [Some(3), None, None, None]
        );
        let key = 4 << 32 | 7;
        catalog.set(key, &listings(&mut random, 2));
        let sound = catalog.read(catalog.layout.first_read(key)).unwrap();
        fuzz(2000, |mutator| {
            let bytes = mutator.mutated(&sound);
            let reading = catalog.layout.interpret(key, &bytes);
            if let Ok(Reading::Short(span)) = reading {
                assert!(catalog.read(span).is_some_and(|longer| longer.len() > bytes.len()));
            }
            reading.is_ok()
        });
    }
}

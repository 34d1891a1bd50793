//! The bytes of an image, which `docs/block-format.md` describes.

use std::io;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Medium;
use crate::blocks::{BLOCK, LOST, Sum, UNIT, ZERO, has_data};
use crate::record::{Epoch, Record, Term};
use crate::{field, show_size};

const VERSION: u32 = 1;
pub(super) const MAX_REPLICAS: usize = 64;
/// With the limits of a record, these keep the catalog within its room.
pub(super) const MAX_EXTENTS: usize = 32;
pub(super) const MAX_OWNER: usize = 128;
pub(super) const ENTRY: usize = BLOCK / UNIT;

const SECTOR: usize = 512;
const CATALOG: usize = 128 << 10;
const CATALOGS: [u64; 2] = [BLOCK as u64, (BLOCK + CATALOG) as u64];
const STAMPS: u64 = (BLOCK + 2 * CATALOG) as u64;
const TABLE: u64 = STAMPS + (MAX_REPLICAS * SECTOR) as u64;
const SIZES: std::ops::RangeInclusive<u64> = 2 << 20..=16 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Store,
    Cache,
}

impl Kind {
    fn magic(self) -> &'static [u8; 16] {
        match self {
            Self::Store => b"cordage store\n\0\0",
            Self::Cache => b"cordage cache\n\0\0",
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Store => "store",
            Self::Cache => "cache",
        }
    }
}

/// What never changes.
#[derive(Clone, Debug)]
pub(crate) struct Header {
    pub kind: Kind,
    pub size: u64,
    /// Random.
    pub id: u64,
    /// The store's name, or that of the cache's volume.
    pub name: String,
}

/// A checksum, a length, and a value in postcard's encoding.
fn seal(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(value, vec![0; 12]).expect("a vector grows");
    let len = bytes.len() as u32 - 12;
    bytes[8..12].copy_from_slice(&len.to_le_bytes());
    let check = xxh3_64(&bytes[8..]);
    bytes[..8].copy_from_slice(&check.to_le_bytes());
    bytes
}

fn unseal<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let checked = bytes.get(8..12 + u32::from_le_bytes(field(bytes, 8)) as usize)?;
    (xxh3_64(checked) == u64::from_le_bytes(field(bytes, 0))).then_some(())?;
    postcard::from_bytes(&checked[4..]).ok()
}

/// Makes an empty image. The header goes last, since it is what makes it one.
pub(crate) fn initialize(medium: &dyn Medium, header: &Header) -> Result<()> {
    Geometry::of(header.size)?;
    Catalog::default().write(medium)?;
    let sealed = seal(&(header.size, header.id, &header.name));
    medium.write(0, &[header.kind.magic(), &VERSION.to_le_bytes()[..], &sealed].concat())?;
    Ok(medium.sync()?)
}

impl Header {
    pub(super) fn read(medium: &dyn Medium, kind: Kind) -> Result<Self> {
        let (found, mut bytes) = (medium.size()?, [0; SECTOR]);
        medium.read(0, &mut bytes[..found.min(SECTOR as u64) as usize])?;
        match [Kind::Store, Kind::Cache].into_iter().find(|kind| bytes.starts_with(kind.magic())) {
            None => bail!("it is not a cordage {}, and is left as it is", kind.word()),
            Some(other) => {
                ensure!(other == kind, "it is a {}, not a {}", other.word(), kind.word())
            }
        }
        ensure!(found >= SECTOR as u64, "it is truncated: it has only {found} bytes");
        let version = u32::from_le_bytes(field(&bytes, 16));
        ensure!(
            version <= VERSION,
            "it has format {version}, which is newer than this release's {VERSION}; upgrade cordage"
        );
        let sealed = unseal(&bytes[20..]).filter(|_| version > 0);
        let (size, id, name) = sealed.context("its header is damaged")?;
        ensure!(found >= size, "it is truncated: it has {found} of its {size} bytes");
        Ok(Self { kind, size, id, name })
    }
}

/// Where things lie in an image of some size.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    /// The table's pages. There is a slot for each of their entries.
    pub pages: u32,
}

impl Geometry {
    pub fn of(size: u64) -> Result<Self> {
        ensure!(
            SIZES.contains(&size),
            "its size must be from 2 MiB to 16 TiB, not {}",
            show_size(size)
        );
        Ok(Self { pages: ((size - TABLE) / ((UNIT + 1) * BLOCK) as u64) as u32 })
    }

    /// The units that replicas may have. The other slots take new data until the old may go.
    pub fn capacity(self) -> u32 {
        self.pages - (self.pages / 32).max(2)
    }

    pub fn entry(self, page: u32, index: usize) -> u64 {
        TABLE + u64::from(page) * BLOCK as u64 + (index * ENTRY) as u64
    }

    pub fn slot(self, slot: u32) -> u64 {
        self.entry(self.pages, 0) + u64::from(slot) * BLOCK as u64
    }
}

/// An image's part of one volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Replica {
    /// Which stamp is its own.
    pub seat: u8,
    /// Its pages of the table, in the order of its units.
    pub extents: Vec<Range<u32>>,
    /// The tenant that made it.
    pub owner: String,
    pub promised: Term,
    pub record: Record,
}

impl Replica {
    pub fn units(&self) -> u32 {
        self.extents.iter().map(|extent| extent.end - extent.start).sum()
    }

    pub(super) fn pages(&self) -> impl Iterator<Item = u32> {
        self.extents.iter().cloned().flatten()
    }

    fn stamp_offset(&self) -> u64 {
        STAMPS + u64::from(self.seat) * SECTOR as u64
    }

    /// The last flush that it has seen.
    pub(super) fn read_stamp(&self, medium: &dyn Medium) -> Epoch {
        let mut bytes = [0; SECTOR];
        let read = medium.read(self.stamp_offset(), &mut bytes).ok();
        let stamp = read.and_then(|()| unseal::<(u64, Epoch)>(&bytes));
        stamp.filter(|(id, _)| *id == self.record.id).unwrap_or_default().1
    }

    pub(super) fn write_stamp(&self, medium: &dyn Medium, stamp: Epoch) -> io::Result<()> {
        medium.write(self.stamp_offset(), &seal(&(self.record.id, stamp)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Catalog {
    pub serial: u64,
    pub replicas: Vec<Replica>,
}

impl Catalog {
    /// The newer of the two copies, and whether the other is the same.
    pub fn read(medium: &dyn Medium, geometry: Geometry) -> Result<(Self, bool)> {
        let mut bytes = vec![0; CATALOG];
        let copies = CATALOGS.map(|offset| {
            medium.read(offset, &mut bytes).ok()?;
            unseal::<Self>(&bytes).filter(|catalog| catalog.is_possible(geometry))
        });
        let same = copies[0] == copies[1];
        let newer = copies.into_iter().flatten().max_by_key(|catalog| catalog.serial);
        Ok((newer.context("both copies of its catalog are damaged")?, same))
    }

    fn is_possible(&self, geometry: Geometry) -> bool {
        let mut extents: Vec<_> = self.replicas.iter().flat_map(|one| &one.extents).collect();
        extents.sort_by_key(|extent| extent.start);
        extents.windows(2).all(|pair| pair[0].end <= pair[1].start)
            && extents.iter().all(|extent| !extent.is_empty() && extent.end <= geometry.capacity())
            && (self.replicas.iter())
                .all(|one| usize::from(one.seat) < MAX_REPLICAS && one.record.check().is_ok())
    }

    /// Writes both copies, so that damage to one cannot bring an older catalog back.
    pub fn write(&self, medium: &dyn Medium) -> io::Result<()> {
        let bytes = seal(self);
        if bytes.len() > CATALOG {
            return Err(io::Error::other("the catalog is full"));
        }
        CATALOGS.into_iter().try_for_each(|offset| {
            medium.write(offset, &bytes)?;
            medium.sync()
        })
    }

    /// Rewrites the copy that differs from this catalog, and leaves the good one alone.
    pub fn mend(&self, medium: &dyn Medium) -> io::Result<()> {
        let bytes = seal(self);
        let mut found = vec![0; bytes.len()];
        for offset in CATALOGS {
            if medium.read(offset, &mut found).is_err() || found != bytes {
                medium.write(offset, &bytes)?;
                medium.sync()?;
            }
        }
        Ok(())
    }
}

/// One version of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub sum: Sum,
    /// Zero unless the block has data.
    pub(super) slot: u32,
    /// What a cache keeps here. Zero in a store.
    pub tag: u32,
}

impl Place {
    pub(super) const ZERO: Self = Self { sum: ZERO, slot: 0, tag: 0 };
    pub(super) const LOST: Self = Self { sum: LOST, slot: 0, tag: 0 };

    pub(super) fn slot(self) -> Option<u32> {
        has_data(self.sum).then_some(self.slot)
    }
}

/// Ties an entry to its volume and its block, so that one which is misplaced or left over is damaged.
pub(super) fn salt(volume: u64, unit: u32, index: usize) -> u64 {
    volume.wrapping_add(u64::from(unit) * UNIT as u64 + index as u64)
}

/// Writes an entry: a block's committed version, and its latest.
pub(super) fn encode_entry(versions: [Place; 2], salt: u64, into: &mut [u8]) {
    for (place, into) in versions.into_iter().zip(into.chunks_mut(16)) {
        into[..8].copy_from_slice(&place.sum.to_le_bytes());
        into[8..12].copy_from_slice(&place.slot.to_le_bytes());
        into[12..].copy_from_slice(&place.tag.to_le_bytes());
    }
    let check = xxh3_64_with_seed(&into[..ENTRY - 8], salt);
    into[ENTRY - 8..].copy_from_slice(&check.to_le_bytes());
}

pub(super) fn decode_entry(bytes: &[u8], salt: u64) -> Option<[Place; 2]> {
    let place = |at| Place {
        sum: u64::from_le_bytes(field(bytes, at)),
        slot: u32::from_le_bytes(field(bytes, at + 8)),
        tag: u32::from_le_bytes(field(bytes, at + 12)),
    };
    let check = u64::from_le_bytes(field(bytes, ENTRY - 8));
    (xxh3_64_with_seed(&bytes[..ENTRY - 8], salt) == check).then(|| [place(0), place(16)])
}

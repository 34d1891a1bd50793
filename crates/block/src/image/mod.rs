//! An image: the file of a store or of a cache, which keeps blocks and their checksums through crashes.
//!
//! Data is never written over a committed block. A write goes to a free slot, and the block's entry in
//! the table then names both versions. A commit syncs, makes each latest version the committed one,
//! syncs again and frees the old slots. After a crash, a latest version counts if its data matches its
//! checksum. So a torn write leaves the old block, and a committed block that does not match is corrupt.

mod format;
pub(crate) mod medium;
mod slots;

use std::io;
use std::ops::Range;

use anyhow::{Result, bail, ensure};

#[cfg(test)]
pub(crate) use self::format::initialize;
use self::format::{Catalog, ENTRY, Geometry, MAX_EXTENTS, MAX_OWNER, MAX_REPLICAS};
pub(crate) use self::format::{Header, Kind, Place, Replica};
pub(crate) use self::medium::Medium;
use self::slots::Slots;
use crate::blocks::{self, BLOCK, Blocks, LOST, Span, UNIT, UNIT_BYTES, has_data, runs};
use crate::buffers;
use crate::record::{Epoch, Record, Term};
use crate::show_size;

/// The disk is set to work after this many blocks, so that a commit, which stops everything, is short.
const WRITE_BEHIND: usize = 2048;

type Places = [Place; UNIT];

/// A unit's entries.
struct Page {
    /// Where it lies in the table.
    number: u32,
    latest: Places,
    /// Only while it may differ from `latest`.
    committed: Option<Box<Places>>,
}

/// A replica's pages.
struct Table {
    pages: Vec<Page>,
    /// The units whose pages have uncommitted changes.
    changed: Vec<u32>,
    stamp: Epoch,
}

/// Its replicas are known by their index, which holds until one is removed.
pub(crate) struct Image {
    medium: Box<dyn Medium>,
    header: Header,
    geometry: Geometry,
    catalog: Catalog,
    tables: Vec<Table>,
    slots: Slots,
    /// The blocks that were written since the disk was last set to work.
    unstarted: usize,
    /// Set once memory and disk may disagree. Nothing more is written then.
    failure: Option<String>,
}

impl Image {
    /// Opens an image, and finishes what a crash has interrupted. A size of zero accepts any.
    pub fn open(medium: Box<dyn Medium>, kind: Kind, name: &str, size: u64) -> Result<Self> {
        let header = Header::read(&*medium, kind)?;
        ensure!(header.name == name, "it belongs to {:?}, not to {name:?}", header.name);
        ensure!(
            size == 0 || size == header.size,
            "it has {}, not {}, and cannot be resized",
            show_size(header.size),
            show_size(size)
        );
        let geometry = Geometry::of(header.size)?;
        let (catalog, same) = Catalog::read(&*medium, geometry)?;
        // What a killed process wrote can be read before it is durable. Nothing may be built on that.
        medium.sync()?;
        if !same {
            catalog.mend(&*medium)?;
        }
        let (slots, tables) = (Slots::new(geometry.pages), Vec::new());
        let mut image =
            Self { medium, header, geometry, catalog, tables, slots, unstarted: 0, failure: None };
        image.load();
        image.commit(None)?;
        Ok(image)
    }

    fn load(&mut self) {
        let (mut bytes, mut uncommitted) = ([0; BLOCK], Vec::new());
        for replica in &self.catalog.replicas {
            let mut pages = Vec::with_capacity(replica.units() as usize);
            for (unit, number) in (0..).zip(replica.pages()) {
                if self.medium.read(self.geometry.entry(number, 0), &mut bytes).is_err() {
                    bytes.fill(0);
                }
                let latest = std::array::from_fn(|index| {
                    let salt = format::salt(replica.record.id, unit, index);
                    let entry = format::decode_entry(&bytes[index * ENTRY..][..ENTRY], salt);
                    let [committed, latest] = entry.unwrap_or([Place::LOST; 2]);
                    if latest != committed {
                        uncommitted.push((self.tables.len(), unit, index, latest));
                    }
                    let placed = committed.slot().is_none_or(|slot| self.slots.claim(slot));
                    if placed { committed } else { Place::LOST }
                });
                pages.push(Page { number, latest, committed: None });
            }
            let stamp = replica.read_stamp(&*self.medium);
            self.tables.push(Table { pages, changed: Vec::new(), stamp });
        }
        for (replica, unit, index, place) in uncommitted {
            let page = self.tables[replica].change(unit);
            let arrived = |slot| {
                self.medium.read(self.geometry.slot(slot), &mut bytes).is_ok()
                    && blocks::sum(&bytes) == place.sum
                    && self.slots.claim(slot)
            };
            if place.slot() == page.latest[index].slot() || place.slot().is_none_or(arrived) {
                page.latest[index] = place;
            }
        }
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn replicas(&self) -> &[Replica] {
        &self.catalog.replicas
    }

    /// Why it can no longer be used, if that is so.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// In units.
    pub fn capacity(&self) -> u32 {
        self.geometry.capacity()
    }

    /// In units.
    pub fn free(&self) -> u32 {
        self.capacity() - self.replicas().iter().map(Replica::units).sum::<u32>()
    }

    /// The last flush that a replica has seen.
    pub fn stamp(&self, replica: usize) -> Epoch {
        self.tables[replica].stamp
    }

    pub fn places(&self, replica: usize, span: Span) -> &[Place] {
        &self.tables[replica].pages[span.unit as usize].latest[span.within_unit()]
    }

    /// Blocks as the disk has them, unchecked. Those that it cannot read are [`LOST`].
    pub fn read(&self, replica: usize, span: Span) -> Blocks {
        let places = self.places(replica, span);
        let mut blocks =
            Blocks { sums: places.iter().map(|place| place.sum).collect(), data: vec![] };
        if !places.iter().any(|place| has_data(place.sum)) {
            return blocks;
        }
        blocks.data = buffers::take(places.len() * BLOCK);
        for run in adjacent(places) {
            let mut read = |run: Range<usize>| {
                let into = &mut blocks.data[run.start * BLOCK..run.end * BLOCK];
                self.medium.read(self.geometry.slot(places[run.start].slot), into).is_ok()
            };
            if !read(run.clone()) {
                run.filter(|&index| !read(index..index + 1))
                    .for_each(|index| blocks.sums[index] = LOST);
            }
        }
        let each = blocks.data.chunks_mut(BLOCK).zip(&blocks.sums);
        each.filter(|(_, sum)| !has_data(**sum)).for_each(|(block, _)| block.fill(0));
        blocks
    }

    /// Writes blocks. They survive this process at once, and this machine after a commit.
    pub fn write(
        &mut self,
        replica: usize,
        span: Span,
        blocks: &Blocks,
        tag: u32,
    ) -> io::Result<()> {
        self.write_all(replica, &[(span, blocks)], tag)
    }

    /// Does several writes, of at most a unit together, in order. Their data shares requests to the disk.
    pub fn write_all(
        &mut self,
        replica: usize,
        writes: &[(Span, &Blocks)],
        tag: u32,
    ) -> io::Result<()> {
        self.check()?;
        let sums = || writes.iter().flat_map(|(_, blocks)| &blocks.sums);
        let mut left = sums().filter(|&&sum| has_data(sum)).count();
        if self.slots.free() < left {
            self.commit(None)?;
        }
        self.unstarted += left;
        let (mut places, mut previous) = (Vec::with_capacity(UNIT), None);
        for &sum in sums() {
            let mut place = Place { sum, slot: 0, tag };
            if has_data(sum) {
                place.slot = *previous.insert(self.slots.take(previous, left));
                left -= 1;
            }
            places.push(place);
        }
        let data: Vec<_> = (writes.iter())
            .flat_map(|(_, blocks)| (0..blocks.len()).map(|index| blocks.block(index)))
            .collect();
        let written = adjacent(&places).try_for_each(|run| {
            self.medium.write_pieces(self.geometry.slot(places[run.start].slot), &data[run])
        });
        if written.is_err() {
            places
                .iter()
                .filter_map(|place| place.slot())
                .for_each(|slot| self.slots.release(slot));
            return written;
        }
        // All the data has gone first, so none of it lands in a slot that an entry still names.
        let mut places = &places[..];
        for &(span, _) in writes {
            self.point(
                replica,
                span,
                places.split_off(..span.len()).expect("each block has a place"),
            )?;
        }
        if self.unstarted >= WRITE_BEHIND {
            self.unstarted = 0;
            self.medium.start_sync(self.geometry.slot(0));
        }
        Ok(())
    }

    /// Changes the tag of one block.
    pub fn retag(&mut self, replica: usize, span: Span, tag: u32) -> io::Result<()> {
        self.point(replica, span, &[Place { tag, ..self.places(replica, span)[0] }])
    }

    /// Makes these the latest versions.
    fn point(&mut self, replica: usize, span: Span, places: &[Place]) -> io::Result<()> {
        if self.places(replica, span) == places {
            return Ok(());
        }
        self.guarded(|image| {
            let volume = image.catalog.replicas[replica].record.id;
            let page = image.tables[replica].change(span.unit);
            let committed = page.committed.as_ref().expect("the page is changing");
            let mut bytes = vec![0; places.len() * ENTRY];
            for ((index, &place), entry) in
                span.within_unit().zip(places).zip(bytes.chunks_mut(ENTRY))
            {
                format::encode_entry(
                    [committed[index], place],
                    format::salt(volume, span.unit, index),
                    entry,
                );
                let old = std::mem::replace(&mut page.latest[index], place).slot();
                if let Some(slot) =
                    old.filter(|_| old != committed[index].slot() && old != place.slot())
                {
                    image.slots.release(slot);
                }
            }
            image.medium.write(image.geometry.entry(page.number, span.start.into()), &bytes)
        })
    }

    /// Makes every write durable, and notes a flush in a replica's stamp.
    pub fn commit(&mut self, stamp: Option<(usize, Epoch)>) -> io::Result<()> {
        self.unstarted = 0;
        let changed = self.tables.iter().any(|table| !table.changed.is_empty());
        self.guarded(|image| {
            if changed {
                image.medium.sync()?;
            }
            for (table, replica) in image.tables.iter_mut().zip(&image.catalog.replicas) {
                for unit in table.changed.drain(..) {
                    let page = &mut table.pages[unit as usize];
                    let old = page.committed.take().expect("the page has changed");
                    for (old, new) in old.iter().zip(&page.latest) {
                        if let Some(slot) = old.slot().filter(|_| old.slot() != new.slot()) {
                            image.slots.release(slot);
                        }
                    }
                    let bytes = page.encode(replica.record.id, unit);
                    image.medium.write(image.geometry.entry(page.number, 0), &bytes)?;
                }
            }
            if let Some((replica, stamp)) = stamp {
                image.tables[replica].stamp = stamp;
                image.catalog.replicas[replica].write_stamp(&*image.medium, stamp)?;
            }
            if changed || stamp.is_some() { image.medium.sync() } else { Ok(()) }
        })
    }

    /// Adds a replica of zeroes, and sets aside all the room that it can come to need.
    pub fn add(&mut self, owner: &str, record: Record, units: u32) -> Result<()> {
        self.check()?;
        ensure!(owner.len() <= MAX_OWNER, "a tenant's name has at most {MAX_OWNER} bytes here");
        let bytes = |units| show_size(u64::from(units) * UNIT_BYTES);
        ensure!(
            units <= self.free(),
            "it is full: {} are needed, and {} free",
            bytes(units),
            bytes(self.free())
        );
        let is_free = |seat: &u8| self.replicas().iter().all(|replica| replica.seat != *seat);
        let seat = (0..MAX_REPLICAS as u8).find(is_free);
        let Some(seat) = seat else { bail!("it is full: it has {MAX_REPLICAS} volumes") };
        let extents = self.unused_pages(units);
        ensure!(extents.len() <= MAX_EXTENTS, "its free room is in more than {MAX_EXTENTS} pieces");
        let replica =
            Replica { seat, extents, owner: owner.into(), promised: Term::default(), record };
        let page = |number| Page { number, latest: [Place::ZERO; UNIT], committed: None };
        let pages: Vec<_> = replica.pages().map(page).collect();
        for (unit, page) in (0..).zip(&pages) {
            self.medium.write(
                self.geometry.entry(page.number, 0),
                &page.encode(replica.record.id, unit),
            )?;
        }
        replica.write_stamp(&*self.medium, Epoch::default())?;
        self.guarded(|image| image.medium.sync())?;
        self.tables.push(Table { pages, changed: Vec::new(), stamp: Epoch::default() });
        self.catalog.replicas.push(replica);
        Ok(self.save()?)
    }

    fn unused_pages(&self, mut wanted: u32) -> Vec<Range<u32>> {
        let mut used: Vec<_> = self.replicas().iter().flat_map(|one| one.extents.clone()).collect();
        used.push(self.capacity()..self.capacity());
        used.sort_by_key(|extent| extent.start);
        let (mut found, mut start) = (Vec::new(), 0);
        for extent in used {
            let len = wanted.min(extent.start - start);
            found.extend((len > 0).then_some(start..start + len));
            (wanted, start) = (wanted - len, extent.end);
        }
        found
    }

    pub fn remove(&mut self, replica: usize) -> io::Result<()> {
        self.commit(None)?;
        self.catalog.replicas.remove(replica);
        for page in self.tables.remove(replica).pages {
            page.latest
                .iter()
                .filter_map(|place| place.slot())
                .for_each(|slot| self.slots.release(slot));
        }
        self.save()
    }

    /// Changes a replica's term and record, durably.
    pub fn amend(&mut self, replica: usize, promised: Term, record: Record) -> io::Result<()> {
        let replica = &mut self.catalog.replicas[replica];
        if replica.promised == promised && replica.record == record {
            return self.check();
        }
        (replica.promised, replica.record) = (promised, record);
        self.save()
    }

    /// Gives one tenant's replicas to another.
    pub fn rename_owner(&mut self, old: &str, new: &str) -> Result<()> {
        ensure!(new.len() <= MAX_OWNER, "a tenant's name has at most {MAX_OWNER} bytes here");
        let names = |owner| {
            self.replicas().iter().filter(move |one| one.owner == owner).map(|one| &one.record.name)
        };
        if let Some(name) =
            names(old).find(|name| old != new && names(new).any(|other| other == *name))
        {
            bail!("both {old:?} and {new:?} have a volume {name}");
        }
        self.catalog
            .replicas
            .iter_mut()
            .filter(|one| one.owner == old)
            .for_each(|one| one.owner = new.into());
        Ok(self.save()?)
    }

    fn save(&mut self) -> io::Result<()> {
        self.catalog.serial = self.catalog.serial.wrapping_add(1);
        self.guarded(|image| image.catalog.write(&*image.medium))
    }

    fn check(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(io::Error::other(failure.clone())))
    }

    /// Runs a step that cannot be undone or tried again.
    fn guarded(&mut self, step: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        self.check()?;
        step(self).inspect_err(|error| self.failure = Some(error.to_string()))
    }
}

impl Table {
    fn change(&mut self, unit: u32) -> &mut Page {
        let page = &mut self.pages[unit as usize];
        if page.committed.is_none() {
            page.committed = Some(Box::new(page.latest));
            self.changed.push(unit);
        }
        page
    }
}

impl Page {
    /// With each latest version as the committed one.
    fn encode(&self, volume: u64, unit: u32) -> [u8; BLOCK] {
        let mut bytes = [0; BLOCK];
        for (index, entry) in bytes.chunks_mut(ENTRY).enumerate() {
            format::encode_entry([self.latest[index]; 2], format::salt(volume, unit, index), entry);
        }
        bytes
    }
}

/// The runs of blocks whose data lies in consecutive slots.
fn adjacent(places: &[Place]) -> impl Iterator<Item = Range<usize>> {
    let follows = |index: usize| places[index].slot == places[index - 1].slot + 1;
    runs(places.len(), |index| has_data(places[index].sum), follows)
}

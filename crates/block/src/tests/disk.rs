//! A simulated disk, which tears writes and forgets what was not synced.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use rand::Rng;
use rand::rngs::SmallRng;

use crate::image::{self, Header, Image, Kind, Medium};

pub const SECTOR: usize = 512;

#[derive(Clone, Default)]
pub struct Platter {
    pub bytes: Vec<u8>,
    /// For each write since the last sync, its first sector's offset and what its sectors held before.
    undo: Vec<(usize, Vec<u8>)>,
    /// How many more writes and syncs succeed. The next is cut short, and the rest fail.
    pub fuse: Option<u32>,
    pub blown: bool,
}

#[derive(Clone, Default)]
pub struct Disk(pub Rc<RefCell<Platter>>);

impl Disk {
    pub fn of(bytes: Vec<u8>) -> Self {
        Self(Rc::new(Platter { bytes, ..Platter::default() }.into()))
    }

    pub fn new(kind: Kind, name: &str, size: u64) -> Self {
        let disk = Self::of(vec![0; size as usize]);
        image::initialize(&disk, &Header { kind, size, id: 7, name: name.into() }).unwrap();
        disk
    }

    /// Opens it, as a new process would.
    pub fn open(&self, kind: Kind, name: &str) -> anyhow::Result<Image> {
        self.0.borrow_mut().blown = false;
        Image::open(Box::new(self.clone()), kind, name, 0)
    }

    pub fn is_blown(&self) -> bool {
        self.0.borrow().blown
    }

    pub fn set_fuse(&self, fuse: Option<u32>) {
        self.0.borrow_mut().fuse = fuse;
    }

    /// Each unsynced sector falls back to any of its earlier contents, or to none.
    pub fn lose_power(&self, random: &mut SmallRng) {
        let platter = &mut *self.0.borrow_mut();
        let odds = [0.02, 0.3, 1.0][random.random_range(0..3)];
        for (start, old) in platter.undo.drain(..).rev() {
            for (index, old) in old.chunks(SECTOR).enumerate().filter(|_| random.random_bool(odds))
            {
                platter.bytes[start + index * SECTOR..][..SECTOR].copy_from_slice(old);
            }
        }
    }

    /// Where a block that starts with these bytes lies.
    pub fn find(&self, start: &[u8]) -> usize {
        let bytes = &self.0.borrow().bytes;
        (0..bytes.len())
            .step_by(4096)
            .find(|&at| bytes[at..].starts_with(start))
            .expect("it is there")
    }

    pub fn flip(&self, offset: usize) {
        self.0.borrow_mut().bytes[offset] ^= 0x10;
    }
}

impl Platter {
    /// Whether this step is done in full.
    fn step(&mut self) -> io::Result<bool> {
        if self.blown {
            return Err(io::Error::other("the process is dead"));
        }
        self.blown = self.fuse == Some(0);
        self.fuse = self.fuse.and_then(|fuse| fuse.checked_sub(1));
        Ok(!self.blown)
    }
}

impl Medium for Disk {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.borrow().bytes.len() as u64)
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let bytes = &self.0.borrow().bytes;
        io::Read::read_exact(&mut bytes.get(offset as usize..).unwrap_or_default(), into)
    }

    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        let (platter, offset) = (&mut *self.0.borrow_mut(), offset as usize);
        let is_whole = platter.step()?;
        let end = if is_whole {
            offset + from.len()
        } else {
            offset.max((offset + from.len() / 2) / SECTOR * SECTOR)
        };
        let sectors = offset / SECTOR * SECTOR..end.next_multiple_of(SECTOR);
        platter.undo.push((sectors.start, platter.bytes[sectors].to_vec()));
        platter.bytes[offset..end].copy_from_slice(&from[..end - offset]);
        if is_whole { Ok(()) } else { platter.step().map(drop) }
    }

    fn sync(&self) -> io::Result<()> {
        let platter = &mut *self.0.borrow_mut();
        if !platter.step()? {
            platter.step()?;
        }
        platter.undo.clear();
        Ok(())
    }
}

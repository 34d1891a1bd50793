//! The cold tier: numbered slots on one medium, or alike on two.

mod file;
pub mod loan;
mod writer;

use std::cell::RefCell;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use cordage_fabric::Device;
use rangemap::RangeSet;
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use self::writer::{Order, Writer};
use crate::{BATCH_PAGES, PAGE, say};

/// Where cold pages can go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// A file that does not exist yet.
    File(PathBuf),
    /// A lender's host, which may be empty, and its name.
    Lender(String, String),
}

impl FromStr for Place {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.trim_start().split_once(':').filter(|(_, rest)| !rest.trim().is_empty());
        match parts {
            Some((kind, path)) if kind.eq_ignore_ascii_case("file") => Ok(Self::File(path.into())),
            Some((kind, rest)) if kind.eq_ignore_ascii_case("fabric") => {
                let (name, host) = rest.split_once('@').unwrap_or((rest, ""));
                Ok(Self::Lender(host.trim().into(), name.trim().into()))
            }
            _ => Err("must be file:PATH, fabric:NAME or fabric:NAME@HOST"),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "the file {path:?}"),
            Self::Lender(host, name) if host.is_empty() => write!(f, "the lender {name:?}"),
            Self::Lender(host, name) => write!(f, "the lender {name:?} on {host:?}"),
        }
    }
}

/// Aligned, for a file that bypasses the page cache.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(4096))]
struct Page([u8; PAGE as usize]);

/// Why a medium did not do as it was asked.
enum Trouble {
    Full,
    /// What it has may still be read.
    Unwritable(String),
    Broken(String),
}

/// Each call is for at most a batch.
trait Medium: Send {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Trouble>;
    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<(), Trouble>;
}

struct Slots {
    free: RangeSet<u32>,
    used: u64,
}

/// A page on the shelf. Dropping it frees its slot.
pub struct Cold {
    slot: u32,
    checksum: u64,
    slots: Rc<RefCell<Slots>>,
}

impl Drop for Cold {
    fn drop(&mut self) {
        let mut slots = self.slots.borrow_mut();
        slots.free.insert(self.slot..self.slot + 1);
        slots.used -= 1;
    }
}

/// The media that still work.
#[derive(Default)]
struct Media(Mutex<Vec<(Place, Box<dyn Medium>)>>);

impl Media {
    fn lock(&self) -> MutexGuard<'_, Vec<(Place, Box<dyn Medium>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn lose(media: &mut Vec<(Place, Box<dyn Medium>)>, index: usize, why: &str) {
    let (place, _) = media.remove(index);
    match media.first() {
        Some((other, _)) => say(format_args!("{place} is lost: {why}; {other} has every page")),
        None => say(format_args!("{place} is lost, with its cold pages: {why}")),
    }
}

/// Its descriptor is readable when a store can be [finished](Shelf::finish).
pub struct Shelf {
    media: Arc<Media>,
    /// How many there were when they were last used.
    copies: usize,
    slots: Rc<RefCell<Slots>>,
    writer: Writer,
    /// The pages that are being written.
    storing: Vec<Cold>,
    buffer: Vec<Page>,
    /// Copies that failed their checksum.
    pub damaged: u64,
}

impl AsFd for Shelf {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }
}

impl Shelf {
    /// Holds at most `size` bytes.
    pub fn open(places: &[Place], size: Option<u64>, device: &Device) -> Result<Self> {
        ensure!((1..=2).contains(&places.len()), "cold pages go to one place, or to two");
        ensure!(places.first() != places.get(1), "{} is given twice", places[0]);
        let open = |place: &Place| {
            let medium: Result<Box<dyn Medium>> = match place {
                Place::File(path) => file::create(path).map(|it| Box::new(it) as _),
                Place::Lender(host, name) => {
                    loan::Loan::new(device, host, name).map(|it| Box::new(it) as _)
                }
            };
            Ok((place.clone(), medium.with_context(|| format!("cannot use {place}"))?))
        };
        Self::on(places.iter().map(open).collect::<Result<_>>()?, size)
    }

    fn on(media: Vec<(Place, Box<dyn Medium>)>, size: Option<u64>) -> Result<Self> {
        let count = size.map_or(u32::MAX, |size| (size / PAGE).try_into().unwrap_or(u32::MAX));
        let free = (count > 0).then_some(0..count).into_iter().collect();
        let (copies, media) = (media.len(), Arc::new(Media(media.into())));
        Ok(Self {
            writer: Writer::start(media.clone())?,
            media,
            copies,
            slots: Rc::new(RefCell::new(Slots { free, used: 0 })),
            storing: Vec::new(),
            buffer: (0..BATCH_PAGES).map(|_| Page::new_zeroed()).collect(),
            damaged: 0,
        })
    }

    pub fn bytes(&self) -> u64 {
        (self.slots.borrow().used - self.storing.len() as u64) * PAGE
    }

    /// How many copies each page has.
    pub fn copies(&self) -> usize {
        self.copies
    }

    /// Begins to store at most a batch of pages. The last store has been finished.
    pub fn begin(&mut self, pages: &[Rc<[u8]>]) {
        let mut order = Order::new();
        for page in pages {
            let mut slots = self.slots.borrow_mut();
            let Some(slot) = slots.free.first().map(|free| free.start) else { break };
            slots.free.remove(slot..slot + 1);
            slots.used += 1;
            order.push((slot, page.to_vec()));
            self.storing.push(Cold { slot, checksum: xxh3_64(page), slots: self.slots.clone() });
        }
        self.writer.begin(order);
    }

    /// Waits for the store, and returns the first of its pages: all, unless the shelf is full.
    pub fn finish(&mut self) -> Vec<Cold> {
        let written;
        (written, self.copies) = self.writer.finish();
        self.storing.truncate(written);
        std::mem::take(&mut self.storing)
    }

    /// Reads at most a batch. A page is `None` if no sound copy of it is left.
    pub fn load(&mut self, pages: &[Rc<Cold>]) -> Vec<Option<Rc<[u8]>>> {
        let mut all = Vec::new();
        for run in pages.chunk_by(|one, next| one.slot + 1 == next.slot) {
            let mut media = self.media.lock();
            let (mut found, mut index) = (vec![None; run.len()], 0);
            while index < media.len() && found.contains(&None) {
                let into = self.buffer[..run.len()].as_mut_bytes();
                if let Err(Trouble::Broken(why)) =
                    media[index].1.read(u64::from(run[0].slot) * PAGE, into)
                {
                    lose(&mut media, index, &why);
                    continue;
                }
                for ((found, cold), Page(bytes)) in found.iter_mut().zip(run).zip(&self.buffer) {
                    if xxh3_64(bytes) == cold.checksum {
                        found.get_or_insert_with(|| bytes[..].into());
                    } else {
                        if self.damaged == 0 {
                            say(format_args!("{} has a damaged page", media[index].0));
                        }
                        self.damaged += 1;
                    }
                }
                index += 1;
            }
            self.copies = media.len();
            all.extend(found);
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Breaks when its bytes are taken away.
    impl Medium for Arc<Mutex<Option<Vec<u8>>>> {
        fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Trouble> {
            let mut all = self.lock().unwrap();
            let rest = &mut all.as_mut().ok_or(Trouble::Broken("gone".into()))?[offset as usize..];
            rest.get_mut(..bytes.len()).ok_or(Trouble::Full)?.copy_from_slice(bytes);
            Ok(())
        }

        fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<(), Trouble> {
            let all = self.lock().unwrap();
            let rest = &all.as_ref().ok_or(Trouble::Broken("gone".into()))?[offset as usize..];
            into.copy_from_slice(&rest[..into.len()]);
            Ok(())
        }
    }

    #[test]
    fn a_page_comes_from_any_sound_copy_or_not_at_all() {
        let media = [(); 2].map(|()| Arc::new(Mutex::new(Some(vec![0u8; 4 * PAGE as usize]))));
        let boxed = media.clone().map(|it| (Place::File("x".into()), Box::new(it) as _));
        let mut shelf = Shelf::on(boxed.into(), None).unwrap();
        let store = |shelf: &mut Shelf, pages| {
            shelf.begin(pages);
            shelf.finish()
        };
        let pages: Vec<Rc<[u8]>> = (1..=3).map(|byte| [byte; PAGE as usize].into()).collect();
        let mut cold: Vec<_> = store(&mut shelf, &pages[..]).into_iter().map(Rc::new).collect();
        assert_eq!((store(&mut shelf, &pages[..]).len(), shelf.bytes()), (0, 3 * PAGE));
        let whole: Vec<_> = pages.iter().cloned().map(Some).collect();
        for (medium, page) in media.iter().zip([0, 1]) {
            medium.lock().unwrap().as_mut().unwrap()[page * PAGE as usize] ^= 1;
        }
        assert!(shelf.load(&cold) == whole);
        media[0].lock().unwrap().take();
        assert!(shelf.load(&cold) == [whole[0].clone(), None, whole[2].clone()]);
        cold.remove(1);
        assert_eq!(
            store(&mut shelf, &pages[..2]).iter().map(|it| it.slot).collect::<Vec<_>>(),
            [1, 3]
        );
        assert_eq!((shelf.copies(), shelf.bytes()), (1, 2 * PAGE));
    }

    #[test]
    fn a_file_that_cannot_be_written_is_given_up_unless_it_is_the_last() {
        let unwritable = || Box::new(std::fs::File::open("/dev/null").unwrap()) as Box<dyn Medium>;
        let sound = Box::new(Arc::new(Mutex::new(Some(vec![0u8; PAGE as usize]))));
        for (other, stored) in [(sound as _, 1), (unwritable(), 0)] {
            let media = [other, unwritable()].map(|it| (Place::File("x".into()), it));
            let mut shelf = Shelf::on(media.into(), None).unwrap();
            shelf.begin(&[[1; PAGE as usize].into()]);
            assert_eq!((shelf.finish().len(), shelf.copies()), (stored, 1));
        }
    }

    #[test]
    fn places_are_read_as_people_type_them() {
        assert_eq!(" Fabric: pool @ h2".parse(), Ok(Place::Lender("h2".into(), "pool".into())));
        assert_eq!("FILE:a:b".parse(), Ok(Place::File("a:b".into())));
        assert!(["cold.img", "file:", "disk:x"].iter().all(|it| it.parse::<Place>().is_err()));
    }
}

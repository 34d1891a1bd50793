//! What a disk may give back: for each sector, the writes to it in order, and how many of them count.

use std::ops::Range;

use super::disk::SECTOR;

/// A sector that holds the number of its write. Write 0 is zeroes.
pub fn contents(write: u64, sector: usize) -> Vec<u8> {
    let salt = if write == 0 { 0 } else { sector as u64 };
    [write.to_le_bytes(), salt.to_le_bytes()].as_flattened().repeat(SECTOR / 16)
}

#[derive(Clone)]
struct Sector {
    history: Vec<u64>,
    /// A read may give no write before this one.
    visible: usize,
    /// Nor before this one, whatever crashes.
    durable: usize,
    is_being_written: bool,
}

/// For each sector of a range, a place in its history.
pub struct Marks(pub Range<usize>, Vec<usize>);

pub struct Model(Vec<Sector>);

impl Model {
    pub fn new(sectors: usize) -> Self {
        Self(vec![
            Sector { history: vec![0], visible: 0, durable: 0, is_being_written: false };
            sectors
        ])
    }

    /// Concurrent writes to a sector have no order, so there are none.
    pub fn start_write(&mut self, range: Range<usize>, write: u64) -> Option<Marks> {
        let sectors = &mut self.0[range.clone()];
        if sectors.iter().any(|sector| sector.is_being_written) {
            return None;
        }
        let start = |sector: &mut Sector| {
            sector.is_being_written = true;
            sector.history.push(write);
            sector.history.len() - 1
        };
        Some(Marks(range, sectors.iter_mut().map(start).collect()))
    }

    pub fn end_write(&mut self, marks: &Marks) {
        self.0[marks.0.clone()].iter_mut().for_each(|sector| sector.is_being_written = false);
    }

    pub fn visible(&self, range: Range<usize>) -> Marks {
        Marks(range.clone(), self.0[range].iter().map(|sector| sector.visible).collect())
    }

    pub fn acknowledge(&mut self, marks: &Marks, durable: bool) {
        for (sector, &mark) in self.0[marks.0.clone()].iter_mut().zip(&marks.1) {
            sector.visible = sector.visible.max(mark);
            sector.durable = sector.durable.max(if durable { mark } else { 0 });
        }
    }

    /// Lets go of the writes that were not flushed.
    pub fn forget(&mut self) {
        self.0.iter_mut().for_each(|sector| sector.visible = sector.durable);
    }

    /// Checks what a read has given, which started at these marks.
    pub fn check(&self, marks: &Marks, data: &[u8]) {
        assert_eq!(data.len(), marks.0.len() * SECTOR);
        for ((index, &mark), found) in marks.0.clone().zip(&marks.1).zip(data.chunks(SECTOR)) {
            let (write, history) =
                (u64::from_le_bytes(found[..8].try_into().unwrap()), &self.0[index].history);
            assert!(
                history[mark..].contains(&write),
                "sector {index} has write {write}, not one of {:?}",
                &history[mark..]
            );
            assert!(found == contents(write, index), "sector {index} has wrong data");
        }
    }
}

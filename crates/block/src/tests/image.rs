//! Images on their own.

use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::disk::Disk;
use crate::blocks::{BLOCK, Blocks, LOST, Span, UNIT};
use crate::image::{Image, Kind};
use crate::record::{Epoch, Record, Shape};

const TABLE: usize = 292 << 10;

fn record(id: u64) -> Record {
    let shape = Shape { size: 1 << 20, stripes: 1, replicas: 1 };
    let members = shape.place(&["a".into()]).unwrap();
    Record { id, name: format!("v{id}"), shape, epoch: Epoch::default(), members, cache: None }
}

fn fill(image: &mut Image, replica: usize, unit: u32, byte: u8) -> std::io::Result<()> {
    image.write(replica, Span::whole(unit), &Blocks::of(vec![byte; UNIT * BLOCK]), 0)
}

/// A store that is full of ones, durably.
fn full() -> (Disk, Image) {
    let disk = Disk::new(Kind::Store, "a", 2 << 20);
    let mut image = disk.open(Kind::Store, "a").unwrap();
    image.add("", record(1), image.capacity()).unwrap();
    (0..image.capacity()).for_each(|unit| fill(&mut image, 0, unit, 1).unwrap());
    image.commit(None).unwrap();
    (disk, image)
}

#[test]
fn a_power_cut_at_any_step_leaves_each_block_old_or_new() {
    let mut random = SmallRng::seed_from_u64(1);
    for fuse in (0..24).flat_map(|fuse| [fuse; 4]) {
        let (disk, mut image) = full();
        disk.set_fuse(Some(fuse));
        // The third write finds no free slot, and has to commit.
        let written = (0..4).try_for_each(|unit| fill(&mut image, 0, unit, 2));
        let is_committed = written.and_then(|()| image.commit(None)).is_ok();
        assert!(is_committed || fuse < 23, "the fuses do not reach the last step");
        disk.set_fuse(None);
        disk.lose_power(&mut random);
        let image = disk.open(Kind::Store, "a").unwrap();
        for blocks in (0..4).map(|unit| image.read(0, Span::whole(unit))) {
            assert!(blocks.are_sound());
            assert!(
                blocks
                    .data
                    .chunks(BLOCK)
                    .all(|block| block == [2; BLOCK] || !is_committed && block == [1; BLOCK])
            );
        }
    }
}

/// Its catalog has several sectors, so each copy can be torn.
#[test]
fn a_death_and_then_a_power_cut_during_recovery_leave_a_catalog() {
    let mut random = SmallRng::seed_from_u64(1);
    let [old, new] = ["o", "n"].map(|letter| letter.repeat(128));
    let disk = Disk::new(Kind::Store, "a", 4 << 20);
    let mut image = disk.open(Kind::Store, "a").unwrap();
    (0..10).for_each(|id| image.add(&old, record(id), 1).unwrap());
    for round in 0..96 {
        let disk = Disk::of(disk.0.borrow().bytes.clone());
        let mut image = disk.open(Kind::Store, "a").unwrap();
        disk.set_fuse(Some(round % 4));
        assert!(image.rename_owner(&old, &new).is_err());
        disk.set_fuse(Some(round / 4 % 3));
        let _ = disk.open(Kind::Store, "a");
        disk.set_fuse(None);
        disk.lose_power(&mut random);
        assert_eq!(disk.open(Kind::Store, "a").unwrap().replicas().len(), 10);
    }
}

#[test]
fn writes_that_are_done_together_keep_their_order() {
    let (disk, mut image) = full();
    let blocks = [2, 0, 3, 4].map(|byte| Blocks::of(vec![byte; BLOCK]));
    let writes: Vec<_> = [5, 6, 70, 5].map(Span::of_block).into_iter().zip(&blocks).collect();
    image.write_all(0, &writes, 0).unwrap();
    for image in [image, disk.open(Kind::Store, "a").unwrap()] {
        let first = |block| image.read(0, Span::of_block(block)).into_data()[0];
        assert_eq!([4, 5, 6, 70].map(first), [1, 4, 0, 3]);
    }
}

#[test]
fn a_zeroed_table_is_damage_and_not_an_empty_volume() {
    let (disk, _) = full();
    disk.0.borrow_mut().bytes[TABLE..TABLE + 512].fill(0);
    let blocks = disk.open(Kind::Store, "a").unwrap().read(0, Span::whole(0));
    assert_eq!(blocks.sums[..8], [LOST; 8]);
    assert!(blocks.part(8..UNIT).are_sound());
}

#[test]
fn either_copy_of_the_catalog_suffices() {
    let (disk, _) = full();
    for offset in [4 << 10, 132 << 10, 4 << 10] {
        disk.flip(offset + 20);
        assert_eq!(disk.open(Kind::Store, "a").unwrap().replicas()[0].record, record(1));
    }
    [4 << 10, 132 << 10].into_iter().for_each(|offset| disk.flip(offset + 20));
    let before = disk.0.borrow().bytes.clone();
    assert!(disk.open(Kind::Store, "a").is_err_and(|error| error.to_string().contains("catalog")));
    assert!(before == disk.0.borrow().bytes);
}

#[test]
fn room_that_is_freed_is_used_again_and_reads_as_zeroes() {
    let disk = Disk::new(Kind::Store, "a", 2 << 20);
    let mut image = disk.open(Kind::Store, "a").unwrap();
    for id in 0..3 {
        image.add("", record(id), 1).unwrap();
        fill(&mut image, id as usize, 0, 1 + id as u8).unwrap();
    }
    assert!(image.add("", record(3), 2).is_err_and(|error| error.to_string().contains("full")));
    image.remove(1).unwrap();
    image.add("", record(3), 2).unwrap();
    fill(&mut image, 2, 1, 9).unwrap();
    let image = disk.open(Kind::Store, "a").unwrap();
    let first = |(replica, unit)| image.read(replica, Span::whole(unit)).into_data()[0];
    assert_eq!([(0, 0), (1, 0), (2, 0), (2, 1)].map(first), [1, 3, 0, 9]);
}

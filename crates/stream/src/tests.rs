//! A channel against a peer that sends damaged notes, or writes garbage in its file.

use std::fs::File;

use cordage_fuzz::{Rng, fuzz};
use cordage_ring::{Bytes, Space};
use rustix::io::{Errno, Result};
use tempfile::TempDir;

use crate::layout::{DISTANT, Layout};
use crate::survey::Survey;
use crate::*;

fn home() -> (TempDir, &'static Home) {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let home = Box::leak(Box::new(Home::open(&directory.path().join("home")).unwrap()));
    (directory, home)
}

#[test]
fn fuzz_notes_are_refused_or_leave_the_cursors_within_the_ring() {
    let (_directory, home) = home();
    let mut cookies = 1..;
    fuzz(300, |mutator| {
        let channel = home.join_distant(cookies.next().unwrap(), 7).unwrap();
        let (mirror, mut is_followed) = (Mirror(&channel), false);
        for _ in 0..50 {
            let (cursors, len) = (channel.incoming(), mutator.random_range(0..DISTANT / 2));
            let note = *mutator.pick(&[
                Note::Shape(cursors.anchor().saturating_add(len), DISTANT),
                Note::Thaw(cursors.pending()),
                Note::Freeze(len),
                Note::Tail(len),
            ]);
            let bytes = note.encode();
            assert_eq!((Note::decode(&bytes), Note::decode(&bytes[1..])), (Some(note), None));
            let bytes = if mutator.one_in(2) { mutator.mutated(&bytes) } else { bytes.into() };
            is_followed = match Note::decode(&bytes) {
                Some(Note::Shape(anchor, size)) => {
                    mirror.shape(anchor, size) && mirror.arrived(len)
                }
                Some(Note::Thaw(sent)) => mirror.thaw(sent),
                Some(Note::Freeze(_)) => mirror.freeze() == cursors.tail(),
                Some(Note::Tail(tail)) => mirror.read_to(tail),
                _ => mirror.arrived(len),
            };
            assert!(cursors.pending() <= DISTANT && channel.outgoing().pending() == 0);
        }
        channel.close();
        is_followed
    });
}

/// A socket that takes everything and has nothing.
struct Quiet;

impl Wire for Quiet {
    fn sending(&mut self) -> Option<Sending> {
        Some(Sending { written: 0, backlog: false, established: true })
    }

    fn room(&mut self, _: u64) -> Option<u64> {
        Some(1 << 20)
    }

    fn send(&mut self, pieces: [Bytes<'_>; 2]) -> usize {
        pieces[0].len() + pieces[1].len()
    }

    fn push(&mut self) {}

    fn taken(&mut self) -> Option<u64> {
        Some(0)
    }

    fn available(&mut self, _: usize) -> Result<usize> {
        Err(Errno::AGAIN)
    }

    fn is_blocking(&mut self) -> bool {
        false
    }

    fn hold_signals(&mut self) {}

    fn is_signalled(&mut self) -> bool {
        false
    }

    fn invite(&mut self) {}

    fn forward(&mut self) {}

    fn await_reader(&mut self, moved: impl Fn() -> bool) -> bool {
        moved()
    }

    fn reclaim(&mut self) -> Reclaimed {
        Reclaimed::Yes
    }

    fn release(&mut self, _: u64) {}

    fn abort(&mut self) {}
}

/// A caller's buffer, with this much left of it. It copies, so that a wild address would fault.
struct Buffer(usize);

impl Source for Buffer {
    fn left(&self) -> usize {
        self.0
    }

    fn give(&mut self, space: Space<'_>) {
        let len = space.len();
        self.0 = self.0.checked_sub(len).expect("no more is asked for than is left");
        space.fill(vec![1; len][..].into());
    }

    fn rewind(&mut self, len: usize) {
        self.0 += len;
    }
}

impl Sink for Buffer {
    fn room(&self) -> usize {
        self.0
    }

    fn put(&mut self, bytes: Bytes<'_>) {
        self.0 = self.0.checked_sub(bytes.len()).expect("no more is given than fits");
        Space::from(&mut vec![0; bytes.len()][..]).fill(bytes);
    }

    fn pull(&mut self, _: usize, _: bool) -> Result<usize> {
        Err(Errno::AGAIN)
    }

    fn rewind(&mut self, len: usize) {
        self.0 += len;
    }
}

/// The locks are left alone: a peer can keep one for ever without garbage, too.
#[test]
fn fuzz_garbage_in_a_channel_keeps_within_the_callers_buffers() {
    let (directory, home) = home();
    let path = directory.path().join("home");
    fuzz(500, |mutator| {
        let join = |ours, theirs| home.join(Ends { ours, theirs, inode: ours, stranger: false });
        let (writer, reader) = (join(1, 2).unwrap(), join(2, 1).unwrap());
        let entries = path.read_dir().unwrap().flatten();
        let is_channel = |entry: &std::fs::DirEntry| {
            entry.metadata().unwrap().len() == size_of::<Layout>() as u64
        };
        let names: Vec<_> = entries.filter(is_channel).map(|entry| entry.path()).collect();
        let file = File::options().read(true).write(true).open(&names[0]).unwrap();
        let (layout, mut is_read) = (&*writer.layout, false);
        let lane = &layout.front.lanes[0];
        for _ in 0..3 {
            reader.attend(&mut Quiet);
            drop(writer.send(&mut Quiet, &mut Buffer(*mutator.pick(&[1, 900, 5000]))));
            match mutator.random_range(0..8) {
                0 => mutator.scribble(&file, layout, &layout.front.head),
                1 => mutator.scribble(&file, layout, &lane.terms),
                2 => mutator.scribble(&file, layout, &lane.writer),
                3 => mutator.scribble(&file, layout, &lane.reader),
                _ => mutator.scribble(&file, layout, &lane.cursors),
            }
            let how = Reading { peek: mutator.one_in(4), thorough: mutator.one_in(2) };
            // A reader waits a while for a recall to end.
            if !reader.incoming().is_recalling() || mutator.one_in(100) {
                is_read |= reader.receive(&mut Quiet, &mut Buffer(3000), how).is_ok();
                reader.mark();
            }
            let _ = (reader.is_readable(), writer.has_room(), writer.outstanding());
        }
        drop(writer.recall(&mut Quiet));
        writer.shrink(&mut Quiet);
        assert!(!mutator.one_in(50) || Survey::of(std::slice::from_ref(&path)).is_some());
        [writer, reader].into_iter().for_each(Channel::close);
        names.iter().for_each(|name| _ = std::fs::remove_file(name));
        is_read
    });
}

#[test]
fn a_distant_channel_goes_when_it_is_closed_with_bytes_unread() {
    let (directory, home) = home();
    let channel = home.join_distant(7, 7).unwrap();
    assert!(Mirror(&channel).shape(0, DISTANT) && Mirror(&channel).arrived(10));
    let file = directory.path().join("home/7");
    assert!(file.exists());
    channel.close();
    assert!(!file.exists());
}

//! Every interleaving of a direction's reader, writer and sleeper.
#![cfg(loom)]

#[allow(dead_code)]
#[path = "../src/cursors.rs"]
mod cursors;

use std::sync::Arc;

use cursors::Cursors;
use loom::thread;

#[test]
fn a_byte_is_read_or_recalled_and_never_both() {
    loom::model(|| {
        let cursors = Arc::new(Cursors::default());
        let theirs = cursors.clone();
        let reader = thread::spawn(move || {
            let read_one = |_: &u32| theirs.unread().is_some_and(|unread| theirs.claim(unread, 1));
            (0..2).filter(read_one).count() as u64
        });
        cursors.publish(3);
        let unread = cursors.begin_recall();
        // The socket takes one byte, and the others are the reader's again.
        cursors.end_recall(unread, 1);
        let read = reader.join().unwrap();
        assert_eq!(read + cursors.recalled() + cursors.pending(), 3);
    });
}

#[test]
fn bytes_are_seen_with_their_own_anchor() {
    loom::model(|| {
        let cursors = Arc::new(Cursors::default());
        let theirs = cursors.clone();
        let reader = thread::spawn(move || {
            if let Some(unread) = theirs.unread().filter(|unread| theirs.holds(*unread)) {
                assert!(matches!((unread.tail, unread.anchor), (0, 10) | (2, 20)), "{unread:?}");
            }
        });
        cursors.set_anchor(10);
        cursors.publish(2);
        let unread = cursors.begin_recall();
        cursors.end_recall(unread, 2);
        cursors.set_anchor(20);
        cursors.publish(3);
        reader.join().unwrap();
    });
}

#[test]
fn a_sleeper_sees_the_bytes_or_the_writer_sees_the_sleeper() {
    loom::model(|| {
        let cursors = Arc::new(Cursors::default());
        cursors.set_anchor(1);
        let theirs = cursors.clone();
        let sleeper = thread::spawn(move || {
            theirs.set_taken(1);
            theirs.sleep();
            theirs.pending() != 0
        });
        let must_wake = cursors.publish(1);
        assert!(sleeper.join().unwrap() || must_wake);
    });
}

//! The smallest and the largest messages, and the limits on what is outstanding.

use cordage_transport::Operation::{Read, Send, Write, WriteWithImmediate};
use cordage_transport::Status::Success;
use cordage_transport::frame::Op;
use cordage_transport::*;

use crate::memory::{HOLLOW, NO_KEY, at, sge};
use crate::pair::{Pair, Setup};
use crate::recovery::first;

const HUGE: [Sge; 1] = [Sge { addr: 0, len: MAX_MESSAGE, key: HOLLOW }];
const FAR: Remote = Remote { addr: 0, key: HOLLOW };

/// A pair on which the largest message takes half of all sequence numbers.
fn wide() -> Pair {
    let pair = Setup::default().with(|attributes| attributes.mtu = Mtu::B256).connect();
    for end in pair.ends() {
        // Frames this large are fresh mappings, which cost nothing until they are touched.
        end.host.frame_size.set(64 << 20);
        end.host.room.set(2);
    }
    pair
}

#[test]
fn empty_transfers_need_no_key() {
    let (pair, nowhere) = (Setup::default().connect(), Remote { addr: u64::MAX, key: NO_KEY });
    pair.b.post_receive(9, &[]);
    pair.a.post(1, Read(nowhere), &[]);
    pair.a.post(2, Write(nowhere), &[Sge { key: NO_KEY, ..sge(0, 0) }]);
    pair.a.post(3, WriteWithImmediate(nowhere, 7), &[]);
    pair.settle();
    assert_eq!(pair.a.sent(), [(1, Success), (2, Success), (3, Success)]);
    assert_eq!(pair.b.received(), [(9, Success)]);
}

#[test]
fn the_largest_messages_cross_at_the_smallest_mtu() {
    for operation in [Send, Write(FAR), Read(FAR)] {
        let pair = wide();
        for id in 0..3 {
            pair.b.post_receive(id, &HUGE);
            pair.a.post(id, operation, &HUGE);
        }
        pair.settle();
        for id in 0..3 {
            let done = pair.a.poll_send().unwrap();
            assert_eq!((done.id, done.status, done.len), (id, Success, MAX_MESSAGE));
        }
        for end in pair.ends() {
            assert_eq!(end.arena().hollow_copies, [0..1 << 31, 0..1 << 31, 0..1 << 31]);
        }
    }
}

#[test]
fn the_largest_message_starts_again_at_once_if_its_first_frame_is_lost() {
    for (operation, lost) in [(Write(FAR), Op::Write), (Read(FAR), Op::Response)] {
        let pair = wide();
        pair.a.post(1, operation, &HUGE);
        pair.settle_losing(&mut first(lost));
        assert_eq!(pair.a.sent(), [(1, Success)]);
        let (source, sink) =
            if lost == Op::Write { (&pair.a, &pair.b) } else { (&pair.b, &pair.a) };
        assert_eq!(sink.arena().hollow_copies, std::slice::from_ref(&(0..1 << 31)));
        let frames = source.host.frames_sent.get();
        assert!(frames < 40, "{frames} frames carried the 32 of a {operation:?}");
    }
}

#[test]
fn reads_wait_for_their_limit_and_a_fence_waits_for_reads() {
    let pair = Setup::default().with(|attributes| attributes.max_reads = 2).connect();
    (0..3).for_each(|id| pair.a.post(id, Read(at(0)), &[sge(0, 8)]));
    assert_eq!(pair.a.in_flight(), 2);
    pair.settle();
    pair.a.post(3, Read(at(0)), &[sge(0, 8)]);
    pair.a.post(4, Write(at(0)), &[]);
    let flags = SendFlags::FENCE | SendFlags::SIGNALED;
    pair.a.submit(SendRequest { flags, ..pair.a.request(5, Write(at(0)), &[]) }).unwrap();
    assert_eq!(pair.a.in_flight(), 2);
    pair.settle();
    assert_eq!(pair.a.sent(), (0..6).map(|id| (id, Success)).collect::<Vec<_>>());
}

#[test]
fn a_request_long_after_a_burst_of_shortcuts_is_timed() {
    let pair = Setup::default().connect();
    pair.a.host.takes_shortcuts.set(true);
    let write = || {
        pair.a.post(1, Write(at(0)), &[sge(0, 8)]);
        assert_eq!(pair.a.sent(), [(1, Success)]);
    };
    (0..2000).for_each(|_| write());
    let samples = pair.a.host.samples.get();
    assert!(samples < 20, "{samples}");
    pair.run(std::time::Duration::from_secs(1));
    write();
    assert_eq!(pair.a.host.samples.get(), samples + 1);
}

#[test]
fn a_shortcut_never_overtakes_the_link() {
    let pair = Setup::default().connect();
    pair.a.host.takes_shortcuts.set(true);
    pair.a.post(1, Write(at(0)), &[sge(0, 8)]);
    assert_eq!((pair.a.sent(), pair.a.in_flight()), (vec![(1, Success)], 0));
    pair.a.post(2, Send, &[]);
    pair.a.post(3, Write(at(0)), &[sge(0, 8)]);
    assert_eq!((pair.a.sent(), pair.a.in_flight()), (vec![], 2));
}

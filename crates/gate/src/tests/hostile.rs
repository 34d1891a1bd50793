//! Ends that write what no library would.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64};

use cordage_ring::gate::{Delivery, MAX_PAYLOAD, Outcome, STAGING_BYTES, Staging};
use cordage_ring::{Segment, Shared};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

/// The places of the tail and of the ring in an array, in words.
const TAIL: usize = 8;
const DATA: usize = 24;

#[repr(C)]
struct Words<const N: usize>([AtomicU64; N]);

// SAFETY: it is `repr(C)` and holds only atomics.
unsafe impl<const N: usize> Shared for Words<N> {}

fn map<const N: usize>(fd: BorrowedFd<'_>) -> Segment<Words<N>> {
    Segment::open_array(fd).unwrap()
}

fn staging(link: &Link) -> Segment<Words<{ size_of::<Staging>() / 8 }>> {
    map(link.sender_fds()[1])
}

fn delivery(link: &Link) -> Segment<Words<{ size_of::<Delivery>() / 8 }>> {
    map(link.receiver_fds()[0])
}

fn first_word(position: u64, tag: u8, len: usize) -> u64 {
    (position / 64) << 32 | 1 << 31 | u64::from(tag) << 24 | len as u64
}

fn assert_breaks(mut rig: Rig) {
    assert_eq!([rig.sender.call(), rig.sender.call()], [Outcome::Broken; 2]);
    assert!(rig.link.is_closed() && rig.link.is_broken() && rig.pop().is_none());
}

#[test]
fn an_impossible_record_breaks_its_own_link_only() {
    let loader = loader!();
    let mut bystander = Rig::new(&loader);
    for (tag, len) in [
        (3, 4),
        (5, 56),
        (126, 56),
        (FRAME, 47),
        (FRAME, 49 + MAX_PAYLOAD),
        (FRAME, (1 << 24) - 1),
        (ALIGNED_FRAME, 55),
        (ALIGNED_FRAME, 57 + MAX_PAYLOAD),
        (MANAGEMENT, 255),
        (MANAGEMENT, 257),
        (DEMOTE, 9),
    ] {
        let rig = Rig::new(&loader);
        staging(&rig.link).0[DATA].store(first_word(0, tag, len), Relaxed);
        assert_breaks(rig);
    }

    let mut rig = Rig::new(&loader);
    let last_line = STAGING_BYTES - 64;
    for _ in 0..last_line / 64 {
        rig.stage_send(0);
        assert!(rig.sender.call() == Outcome::Sent && rig.pop().is_some());
    }
    let past_the_end = first_word(last_line as u64, FRAME, 57);
    staging(&rig.link).0[DATA + last_line / 8].store(past_the_end, Relaxed);
    assert_breaks(rig);

    let mut rig = Rig::new(&loader);
    delivery(&rig.link).0[TAIL].store(64, Relaxed);
    rig.stage_send(0);
    assert_breaks(rig);

    bystander.stage_send(0);
    assert!(bystander.sender.call() == Outcome::Sent && bystander.pop().is_some());
}

#[test]
fn garbage_in_the_senders_pages_arrives_as_whole_frames_that_were_paid_for() {
    let loader = loader!();
    let mut rig = Rig::new(&loader);
    let (words, random) = (staging(&rig.link), &mut SmallRng::seed_from_u64(2));
    let (mut bytes, mut position) = (0, 0);
    words.0.iter().for_each(|word| word.store(random.random(), Relaxed));
    for _ in 0..5000 {
        // A possible first word, so that the link lives on; the rest is noise or a true header.
        let at = position as usize % STAGING_BYTES;
        let len = random.random_range(48..=(STAGING_BYTES - at - 8).min(2000));
        words.0[DATA + at / 8].store(first_word(position, FRAME, len), Relaxed);
        let [mut start, source]: [u64; 2] =
            zerocopy::FromBytes::read_from_prefix(header(Op::Send, 0).as_bytes()).unwrap().0;
        start ^= random.random::<u64>() & random.random::<u64>() & random.random::<u64>() & 0xffff;
        words.0[DATA + at / 8 + 1].store(start, Relaxed);
        words.0[DATA + at / 8 + 2].store(source, Relaxed);
        words.0[..DATA].iter().for_each(|word| word.store(random.random(), Relaxed));
        position += (8 + len as u64).next_multiple_of(64);
        assert_eq!((rig.sender.call(), words.0[TAIL].load(Relaxed)), (Outcome::Sent, position));
        if let Some((tag, record)) = rig.pop() {
            assert_eq!((tag, record.len(), record[0]), (FRAME, len, VERSION));
            bytes += len as u64 - 48;
        }
    }
    let counters = &loader.tables().counters;
    assert_eq!(counters[0].bytes.load(Relaxed) + counters[1].bytes.load(Relaxed), bytes);
    assert!(bytes > 0 && counters[0].forged.load(Relaxed) > 0);
}

#[test]
fn garbage_in_the_receivers_pages_harms_nobody_else() {
    let loader = loader!();
    let mut rig = Rig::new(&loader);
    let (words, random) = (delivery(&rig.link), &mut SmallRng::seed_from_u64(3));
    let bell = map::<512>(rig.link.receiver_fds()[1]);
    let record = frame(ALIGNED_FRAME, header(Op::Send, 0), &[1; 20_000]);
    for round in 0..1000 {
        if round % 100 == 0 {
            words.0.iter().for_each(|word| word.store(random.random(), Relaxed));
        }
        words.0[..DATA].iter().chain(&bell.0).for_each(|word| word.store(random.random(), Relaxed));
        // Any tail that is not evidently false, aligned or not.
        let tail = rig.link.delivered().saturating_sub(random.random_range(0..400_000));
        words.0[TAIL].store(tail, Relaxed);
        rig.stage(&record);
        assert_eq!(rig.sender.call(), Outcome::Sent);
    }
    assert_eq!(loader.tables().counters[0].bytes.load(Relaxed), 1000 * 20_000);
}

#[test]
fn the_header_that_arrives_is_the_one_that_was_judged() {
    let loader = loader!();
    loader.tables().reach[0][1].store(allow::SEND, Relaxed);
    let mut rig = Rig::new(&loader);
    let (words, done) = (staging(&rig.link), AtomicBool::new(false));
    let start = |op| u64::from_ne_bytes(header(op, 0).as_bytes()[..8].try_into().unwrap());
    let (send, write) = (start(Op::Send), start(Op::Write));
    let mut smuggled = false;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                let next = words.0[TAIL].load(Relaxed) as usize % STAGING_BYTES / 8;
                for value in [write, send].repeat(8) {
                    words.0[DATA + next + 1].store(value, Relaxed);
                }
            }
        });
        for _ in 0..50_000 {
            smuggled |= !push(&mut rig.producer, &frame(FRAME, header(Op::Send, 0), &[]));
            smuggled |= rig.sender.call() != Outcome::Sent;
            smuggled |= rig.pop().is_some_and(|(_, bytes)| bytes[1] & 15 != Op::Send as u8);
        }
        done.store(true, Relaxed);
    });
    assert!(!smuggled);
}

//! The ring against a `VecDeque`, and against a peer that writes garbage.
#![cfg(not(loom))]

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cordage_fuzz::{Rng, fuzz};
use cordage_ring::{Consumer, Control, Corrupt, Producer, Ring, Space};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const CAPACITY: usize = 1024;
type Memory = Arc<(Control, Vec<AtomicU64>)>;

fn ring() -> (Memory, Producer, Consumer) {
    let memory = Arc::new((Control::default(), (0..CAPACITY / 8).map(|_| 0.into()).collect()));
    let end = |memory: &Memory| Ring::new(memory.clone(), |(control, data)| (control, data));
    let (producer, consumer) = (end(&memory).producer(), end(&memory).consumer());
    (memory, producer, consumer)
}

fn push(producer: &mut Producer, tag: u8, bytes: &[u8]) -> bool {
    let fill = |space: Space<'_>| {
        space.fill(bytes.into());
        Ok::<_, Infallible>(())
    };
    producer.push(tag, bytes.len(), fill).unwrap().is_some()
}

fn pop(consumer: &mut Consumer) -> Result<Option<(u8, Vec<u8>)>, Corrupt> {
    consumer.pop(|tag, bytes| {
        let mut copy = vec![0; bytes.len()];
        Space::from(&mut copy[..]).fill(bytes);
        (tag, copy)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(64) })]

    #[test]
    fn behaves_like_a_queue(
        steps in prop::collection::vec(prop::option::of((0u8..127, 0..=CAPACITY - 8)), 0..300),
    ) {
        let (_, mut producer, mut consumer) = ring();
        let mut model = VecDeque::new();
        for (index, step) in steps.into_iter().enumerate() {
            let Some((tag, len)) = step else {
                prop_assert_eq!(pop(&mut consumer), Ok(model.pop_front()));
                continue;
            };
            let bytes: Vec<u8> = (0..len).map(|at| (at + index) as u8).collect();
            if push(&mut producer, tag, &bytes) {
                model.push_back((tag, bytes));
            } else if model.is_empty() {
                // Only padding is in the way, so any record fits once that has been read.
                prop_assert_eq!(pop(&mut consumer), Ok(None));
                prop_assert!(push(&mut producer, tag, &bytes));
                model.push_back((tag, bytes));
            }
        }
    }
}

#[test]
fn fuzz_garbage_never_leads_outside() {
    fuzz(3000, |mutator| {
        let (memory, mut producer, mut consumer) = ring();
        let inside = memory.1.as_ptr_range();
        let is_within = |_, bytes: cordage_ring::Bytes<'_>| {
            bytes.as_ptr() > inside.start.cast()
                && bytes.as_ptr().wrapping_add(bytes.len()) <= inside.end.cast()
        };
        (0..3).all(|_| {
            let mut push = |len| producer.push(0, len, |_| Ok::<_, Infallible>(()));
            while let Ok(Some(_)) = push(*mutator.pick(&[0, 56, 57, 300])) {}
            // A record starts with the first word of a line.
            let word = &memory.1[8 * mutator.random_range(0..CAPACITY / 64)];
            let mut bytes = word.load(Ordering::Relaxed).to_le_bytes();
            mutator.overwrite(&mut bytes);
            word.store(u64::from_le_bytes(bytes), Ordering::Relaxed);
            loop {
                assert!(consumer.peek().is_none_or(|(tag, bytes)| is_within(tag, bytes)));
                match consumer.pop(is_within) {
                    Ok(Some(is_within)) => assert!(is_within),
                    end => return end.is_ok(),
                }
            }
        })
    });
}

#[test]
fn an_old_payload_is_not_taken_for_a_record() {
    let (_, mut producer, mut consumer) = ring();
    // Puts the first word of the next lap's second line into this lap's payload.
    let mut payload = vec![0; CAPACITY - 8];
    let forged = (CAPACITY as u64 / 64 + 1) << 32 | 1 << 31 | 8;
    payload[56..64].copy_from_slice(&forged.to_ne_bytes());
    for record in [&payload[..], b"small"] {
        assert!(push(&mut producer, 0, record));
        assert_eq!(pop(&mut consumer), Ok(Some((0, record.to_vec()))));
    }
    assert_eq!(pop(&mut consumer), Ok(None));
}

#[test]
fn a_failed_fill_appends_nothing() {
    let (_, mut producer, mut consumer) = ring();
    assert_eq!(producer.push(0, 8, |_| Err("fault")), Ok(Some(Err("fault"))));
    assert_eq!(pop(&mut consumer), Ok(None));
}

#[test]
fn a_cursor_beyond_what_was_written_is_refused() {
    let (memory, mut producer, mut consumer) = ring();
    assert!(push(&mut producer, 0, b"one"));
    memory.1[8].store(1 << 32 | 1 << 31, Ordering::Relaxed);
    while let Ok(Some(_)) = pop(&mut consumer) {}
    assert_eq!(producer.unread(), Err(Corrupt));
}

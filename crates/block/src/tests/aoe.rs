//! AoE's frames, an initiator on a bad network, and a fuzzer.

use cordage_fuzz::fuzz;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::aoe::{Job, Step, Target};
use crate::export::Operation;
use crate::volume::Fault;

const SIZE: usize = 8 * 512;
const OURS: [u8; 6] = [2, 0, 0, 0, 0, 1];

fn target() -> Target {
    Target::new(OURS, "3.4".parse().unwrap(), 1500, ("v", 1, SIZE as u64))
}

fn frame(from: u8, command: u8, tag: u32, argument: &[u8]) -> Vec<u8> {
    [
        &OURS[..],
        &[2, 0, 0, 0, 0, from],
        &[0x88, 0xa2, 0x10, 0, 0, 3, 4, command],
        &tag.to_be_bytes(),
        argument,
    ]
    .concat()
}

fn ata(tag: u32, command: u8, sector: u8, count: u8, data: &[u8]) -> Vec<u8> {
    let flags = 0x40 | u8::from(!data.is_empty());
    frame(2, 0, tag, &[&[flags, 0, count, command, sector, 0, 0, 0, 0, 0, 0, 0], data].concat())
}

fn config(command: u8, text: &[u8]) -> Vec<u8> {
    frame(2, 1, 0, &[&[0, 0, 0, 0, 0, command, 0, text.len() as u8], text].concat())
}

fn perform(target: &mut Target, disk: &mut [u8], operation: Operation, job: Job) -> Vec<u8> {
    let mut read = Vec::new();
    match operation {
        Operation::Read { offset, len } => {
            read.push(disk[offset as usize..][..len as usize].to_vec())
        }
        Operation::Write { offset, data, .. } => {
            disk[offset as usize..][..data.len()].copy_from_slice(&data)
        }
        Operation::Flush | Operation::Zero { .. } => {}
    }
    target.finish(job, Ok(read))
}

fn exchange(target: &mut Target, disk: &mut [u8], frame: &[u8]) -> Option<Vec<u8>> {
    Some(match target.receive(frame)? {
        Step::Send(response) => response,
        Step::Perform(operation, job) => perform(target, disk, operation, job),
    })
}

#[test]
fn commands_are_answered_as_specified() {
    let (mut target, mut disk) = (target(), [0; SIZE]);
    let mut ask = |frame: Vec<u8>| exchange(&mut target, &mut disk, &frame);
    let answer = ask(config(0, b"")).unwrap();
    assert_eq!(answer[..12], [2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1]);
    assert_eq!(
        answer[12..32],
        [0x88, 0xa2, 0x18, 0, 0, 3, 4, 1, 0, 0, 0, 0, 0, 64, 0, 1, 2, 0x10, 0, 0]
    );
    assert_eq!(ask(config(3, b"mine")).unwrap()[30..36], *b"\0\x04mine");
    assert_eq!(ask(config(3, b"yours")).unwrap()[14..16], [0x1c, 4]);
    assert!(ask(config(1, b"mi")).is_none() && ask(config(2, b"mi")).is_some());
    assert_eq!(ask(frame(2, 9, 0, b"")).unwrap()[14..16], [0x1c, 1]);

    let identity = ask(ata(1, 0xec, 0, 1, b"")).unwrap();
    assert_eq!(
        (identity[27], identity[36 + 200], &identity[36 + 54..][..10]),
        (0x40, 8, &b"ocdrga e v"[..])
    );
    assert_eq!(ask(ata(2, 0x24, 7, 2, b"")).unwrap()[25..28], [0x10, 2, 0x41]);
    assert_eq!(ask(ata(3, 0x24, 0, 3, b"")).unwrap()[14..16], [0x1c, 2]);
    assert_eq!(ask(ata(4, 0x34, 0, 1, &[1; 511])).unwrap()[14..16], [0x1c, 2]);

    assert_eq!(
        ask(frame(4, 3, 0, &[1, 1, 2, 0, 0, 0, 0, 4])).unwrap()[24..32],
        [1, 1, 2, 0, 0, 0, 0, 4]
    );
    assert_eq!(ask(ata(5, 0x24, 0, 1, b"")).unwrap()[14..16], [0x1c, 6]);
    assert!(ask(frame(4, 2, 0, &[0, 1, 0, 1, 0, 1, 2, 0, 0, 0, 0, 4])).is_some());
    assert!(ask(config(0, b"")).is_none());
}

#[test]
fn a_write_is_durable_and_is_done_again_only_if_it_failed() {
    let (mut target, write) = (target(), ata(1, 0x34, 0, 1, &[1; 512]));
    let Some(Step::Perform(Operation::Write { durable: true, .. }, job)) = target.receive(&write)
    else {
        panic!()
    };
    assert!(target.receive(&write).is_none());
    assert_eq!(target.finish(job, Err(Fault::Unavailable))[27], 0x41);
    let Some(Step::Perform(_, job)) = target.receive(&write) else { panic!() };
    let answer = target.finish(job, Ok(vec![]));
    assert!(matches!(target.receive(&write), Some(Step::Send(again)) if again == answer));
    assert!(matches!(target.receive(&ata(1, 0x34, 0, 1, &[2; 512])), Some(Step::Perform(..))));
}

#[test]
fn lost_repeated_and_late_frames_change_nothing() {
    let (mut random, mut target) = (SmallRng::seed_from_u64(1), target());
    let (mut disk, mut expected, mut wire) = ([0; SIZE], [0; SIZE], Vec::new());
    for tag in 0..2000u32 {
        let (sector, data) = (random.random_range(0..8), [random.random(); 512]);
        let (place, is_write) = (usize::from(sector) * 512, random.random());
        let request = if is_write {
            ata(tag, 0x34, sector, 1, &data)
        } else {
            ata(tag, 0x24, sector, 1, b"")
        };
        let answer = loop {
            wire.extend(std::iter::repeat_n(request.clone(), random.random_range(0..3)));
            let arrivals: Vec<_> = wire.extract_if(.., |_| random.random_bool(0.3)).collect();
            let answers: Vec<_> = arrivals
                .iter()
                .filter_map(|frame| exchange(&mut target, &mut disk, frame))
                .collect();
            if let Some(answer) = answers
                .into_iter()
                .find(|answer| answer[20..24] == tag.to_be_bytes() && random.random())
            {
                break answer;
            }
        };
        match is_write {
            true => expected[place..][..512].copy_from_slice(&data),
            false => assert!(answer[36..] == expected[place..][..512]),
        }
        assert!(disk == expected);
    }
}

#[test]
fn fuzz_frames_stay_within_the_volume_and_the_mtu() {
    let frames = [
        ata(1, 0x34, 6, 2, &[1; 1024]),
        ata(2, 0x24, 6, 2, b""),
        ata(3, 0xec, 0, 1, b""),
        config(4, &[5; 200]),
        frame(2, 2, 0, &[0, 1, 0, 2, 0, 1, 2, 0, 0, 0, 0, 2, 0, 2, 2, 0, 0, 0, 0, 3]),
        frame(2, 3, 0, &[2, 1, 2, 0, 0, 0, 0, 2]),
    ];
    fuzz(1000, |mutator| {
        let (mut target, mut disk, mut is_answered) = (target(), [0; SIZE], false);
        for _ in 0..20 {
            let frame = mutator.pick(&frames);
            let mut frame = mutator.mutated(frame);
            // The interface passes nothing longer.
            frame.truncate(1514);
            let answer = exchange(&mut target, &mut disk, &frame);
            is_answered = answer.is_some();
            let Some(answer) = answer else { continue };
            assert!(
                (60..=1514).contains(&answer.len())
                    && answer[..6] == frame[6..12]
                    && answer[14] & 8 != 0
            );
        }
        is_answered
    });
}

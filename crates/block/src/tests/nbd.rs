//! NBD's bytes, written out from the specification, and a fuzzer.

use cordage_fuzz::{Rng, fuzz};

use crate::export::Operation;
use crate::nbd::{MAX_PAYLOAD, Session};
use crate::volume::Fault;

const SIZE: u64 = 64 << 20;

fn option(code: u32, data: &[u8]) -> Vec<u8> {
    [b"IHAVEOPT", &code.to_be_bytes()[..], &(data.len() as u32).to_be_bytes(), data].concat()
}

fn request(flags: u8, command: u8, offset: u64, len: u32) -> Vec<u8> {
    [
        &[0x25, 0x60, 0x95, 0x13, 0, flags, 0, command],
        b"a cookie",
        &offset.to_be_bytes(),
        &len.to_be_bytes()[..],
    ]
    .concat()
}

/// Gives the input in pieces of some size, and returns the operations and the output.
fn feed(session: &mut Session, input: &[u8], piece: usize) -> (Vec<Operation>, Vec<u8>) {
    let mut operations = Vec::new();
    for mut piece in input.chunks(piece) {
        while !piece.is_empty() {
            operations.extend(session.receive(&mut piece).map(|request| request.operation));
        }
    }
    (operations, Vec::from(std::mem::take(&mut session.output)).concat())
}

fn negotiating() -> Session {
    let mut session = Session::new("v", SIZE);
    assert_eq!(feed(&mut session, &[0, 0, 0, 3], 1).1, b"NBDMAGICIHAVEOPT\0\x03");
    session
}

fn transmitting() -> Session {
    let mut session = negotiating();
    assert_eq!(feed(&mut session, &option(1, b""), 5).1, [0, 0, 0, 0, 4, 0, 0, 0, 0x09, 0x6d]);
    session
}

#[test]
fn options_are_answered_or_refused_by_kind() {
    let mut session = negotiating();
    for (input, kind) in [
        (option(8, b""), 0x8000_0001_u32),
        (option(3, b"x"), 0x8000_0003),
        (option(7, b"\0\0\0\x09v\0\0"), 0x8000_0003),
        (option(7, b"\0\0\0\x01w\0\0"), 0x8000_0006),
        (option(3, b""), 2),
        (option(6, b"\0\0\0\x01v\0\x01\0\x03"), 3),
    ] {
        let output = feed(&mut session, &input, 3).1;
        assert_eq!(
            output[..16],
            [&[0, 3, 0xe8, 0x89, 4, 0x55, 0x65, 0xa9], &input[8..12], &kind.to_be_bytes()].concat()
        );
        assert!(session.is_negotiating());
    }
    feed(&mut session, &option(7, b"\0\0\0\0\0\0"), 100);
    assert!(!session.is_negotiating() && !session.has_ended());
}

#[test]
fn bad_requests_get_errors_and_the_connection_goes_on() {
    let mut session = transmitting();
    for (input, error) in [
        (request(0, 0, SIZE, 1), 22),
        (request(0, 0, u64::MAX, 2), 22),
        (request(0, 0, 0, MAX_PAYLOAD + 1), 22),
        ([request(0, 1, SIZE - 1, 2), vec![7, 7]].concat(), 28),
        ([request(2, 1, 0, 2), vec![7, 7]].concat(), 22),
        (request(0, 6, SIZE, 1), 28),
        (request(0, 4, SIZE, 1), 22),
        (request(0, 99, 0, 0), 22),
    ] {
        let reply =
            [&[0x67, 0x44, 0x66, 0x98, 0, 0, 0, error], b"a cookie"].map(|part| &part[..]).concat();
        assert_eq!(feed(&mut session, &input, 7), (vec![], reply));
    }
    let input = [
        request(1, 1, 5, 2),
        vec![7, 8],
        request(0, 1, 0, 0),
        request(0, 2, 0, 0),
        request(0, 3, 0, 0),
    ];
    let write = |offset, data, durable| Operation::Write { offset, data, durable };
    assert_eq!(
        feed(&mut session, &input.concat(), 1).0,
        [write(5, vec![7, 8], true), write(0, vec![], false)]
    );
    assert!(session.has_ended());
    session.reply(1, Err(Fault::Corrupt));
    assert_eq!(session.output, [[0x67, 0x44, 0x66, 0x98, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0, 1]]);
}

#[test]
fn an_endless_message_ends_the_connection_at_once() {
    let (mut early, mut late) = (negotiating(), transmitting());
    feed(&mut early, b"IHAVEOPT\0\0\0\x07\xff\xff\xff\xff", 16);
    feed(&mut late, &request(0, 1, 0, MAX_PAYLOAD + 1), 28);
    assert!(early.has_ended() && late.has_ended());
}

#[test]
fn fuzz_input_gives_only_operations_within_the_volume_however_it_is_cut() {
    let messages = [
        vec![0, 0, 0, 1],
        option(3, b""),
        option(6, b"\0\0\0\x01v\0\x02\0\x01\0\x03"),
        option(7, b"\0\0\0\x01v\0\0"),
        request(0, 0, SIZE - 512, 512),
        [request(1, 1, SIZE - 9, 9), vec![1; 9]].concat(),
        request(0x12, 6, 0, 4096),
        request(0, 3, 0, 0),
    ];
    fuzz(5000, |mutator| {
        let mut input = messages.clone();
        let index = mutator.random_range(0..messages.len());
        input[index] = mutator.mutated(&messages[index]);
        let run = |piece| feed(&mut Session::new("v", SIZE), &input.concat(), piece);
        let whole = run(usize::MAX);
        assert_eq!(whole, run(mutator.random_range(1..40)));
        let is_served = !whole.0.is_empty();
        for operation in whole.0 {
            let end = match operation {
                Operation::Read { offset, len } | Operation::Zero { offset, len, .. } => {
                    offset + u64::from(len)
                }
                Operation::Write { offset, data, .. } => offset + data.len() as u64,
                Operation::Flush => 0,
            };
            assert!(end <= SIZE);
        }
        is_served
    });
}

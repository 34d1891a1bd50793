//! Frames that no correct peer sends.

use cordage_fuzz::{Mutator, fuzz};
use cordage_transport::frame::{Flags, Header};
use cordage_transport::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use zerocopy::IntoBytes;

use crate::host::Frame;
use crate::memory::{HOLLOW, KEY, at, sge};
use crate::model::length;
use crate::pair::{End, Setup};
use crate::simulation::{change_link, random_setup};

/// Peers may use the memory below this. Above it lie the buffers, and then what nothing may touch.
const OPEN: u64 = 16_000;
const BUFFERS_END: usize = 32_000;
const LOCAL: u32 = 0x300;
const REQUESTS: u64 = 12;

/// Besides any bytes, it changes fields to what would be right for another frame.
fn damage(mutator: &mut Mutator, frame: &mut Frame) {
    let (header, step) = (&mut frame.header, mutator.random_range(-9..9));
    match mutator.random_range(0..12) {
        0 => header.psn = header.psn.wrapping_add_signed(step),
        1 => header.ack = header.ack.wrapping_add_signed(step),
        2 => header.total = header.total.wrapping_add_signed(step),
        3 => header.key = LOCAL,
        4 => header.addr = OPEN.wrapping_add_signed(i64::from(step) - i64::from(header.total)),
        5 => header.kind = header.kind & 0xf0 | mutator.random_range(0..10),
        6 => header.flags = Flags::from_bits_retain(mutator.random()),
        7 => (header.kind, header.detail) = (header.kind & 0xf0 | 8, mutator.random_range(31..101)),
        8 => frame.payload.resize(length(&mut SmallRng::from_rng(mutator), 9000) as usize, 0xee),
        9 => mutator.fill(&mut header.as_mut_bytes()[16..]),
        _ => mutator.overwrite(header.as_mut_bytes()),
    }
}

fn load(random: &mut SmallRng, end: &End) {
    for id in 0..REQUESTS {
        let buffer = |len| [Sge { key: LOCAL, ..sge(BUFFERS_END as u64 - u64::from(len), len) }];
        end.post_receive(id, &buffer(10_000));
        let (operation, len) = match (end.qp.config().service, random.random_range(0..5)) {
            (Service::Ud, _) => (Operation::Send, length(random, 4096)),
            (_, 0) => (Operation::Send, length(random, 10_000)),
            (Service::Rc, 1) => (Operation::Read(at(0)), length(random, 10_000)),
            (Service::Rc, 2) => (Operation::FetchAdd(at(8), 1), 8),
            _ => (Operation::WriteWithImmediate(at(0), 0), length(random, 10_000)),
        };
        end.post(id, operation, &buffer(len));
    }
}

#[test]
fn fuzz_garbage_touches_no_memory_without_a_key_and_loses_no_request() {
    fuzz(3000, |mutator| {
        let random = &mut SmallRng::from_rng(mutator);
        let service =
            [Service::Rc, Service::Rc, Service::Uc, Service::Ud][random.random_range(0..4)];
        let mut setup = Setup { shared_receives: false, ..random_setup(random, service) };
        setup.capacity.sends = REQUESTS as u32;
        let pair = setup.connect();
        let before = pair.ends().map(|end| end.arena().bytes.clone());
        for end in pair.ends() {
            end.arena().regions.remove(&HOLLOW);
            end.arena().register(KEY, 0..OPEN, Access::all());
            end.arena().register(LOCAL, 0..setup.memory as u64, Access::LOCAL_WRITE);
            change_link(random, end);
            load(random, end);
        }
        for _ in 0..150 {
            let side = random.random_range(0..2);
            let (from, to) = (pair.ends()[side], pair.ends()[1 - side]);
            from.acknowledge();
            from.resume(random.random());
            let Some(mut frame) = from.take_frame() else {
                pair.jump(std::time::Duration::MAX);
                continue;
            };
            if random.random_ratio(7, 8) {
                to.accept(&frame);
            }
            if mutator.one_in(4) {
                (0..mutator.random_range(1..4)).for_each(|_| damage(mutator, &mut frame));
                to.accept(&frame);
            }
        }
        for (end, before) in pair.ends().into_iter().zip(before) {
            end.enter(State::Error);
            for completions in [end.sent(), end.received()] {
                assert!(completions.iter().map(|(id, _)| *id).eq(0..REQUESTS), "{completions:?}");
            }
            for closed in [OPEN as usize..BUFFERS_END - 10_000, BUFFERS_END..setup.memory] {
                assert!(end.arena().bytes[closed.clone()] == before[closed]);
            }
        }
    });
}

#[test]
fn strays_are_dropped_and_counted() {
    let changes: [fn(&mut Header); 5] = [
        |header| header.version += 1,
        |header| header.kind |= 0xf,
        |header| header.kind ^= 0x10,
        |header| header.source_qp += 1,
        |header| header.source_lid += 1,
    ];
    for change in changes {
        let pair = Setup::default().connect();
        pair.b.post_receive(1, &[]);
        pair.a.post(1, Operation::Send, &[]);
        let mut frame = pair.a.take_frame().unwrap();
        change(&mut frame.header);
        pair.b.accept(&frame);
        assert_eq!((pair.b.received(), pair.b.in_flight()), (vec![], 0));
        assert_eq!((pair.b.count(Counter::Drops), pair.b.state()), (1, State::Rts));
    }
}

#[test]
fn an_acknowledgement_of_what_was_never_sent_is_ignored() {
    let pair = Setup::default().connect();
    pair.a.post(1, Operation::Write(at(0)), &[]);
    pair.b.accept(&pair.a.take_frame().unwrap());
    pair.b.acknowledge();
    let mut ack = pair.b.take_frame().unwrap();
    ack.header.ack = (ack.header.ack + 1) & frame::MASK_24;
    pair.a.accept(&ack);
    assert_eq!(pair.a.sent(), []);
}

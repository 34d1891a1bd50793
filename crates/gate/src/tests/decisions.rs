//! The C and the Rust make the same decisions.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use cordage_policy::tables::{MAX_BYTE_CREDIT, MAX_REPLY_CREDIT, SLOTS};
use cordage_policy::{Frame, Verdict};
use cordage_ring::gate::{MAX_PAYLOAD, Outcome};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;

const USED_SLOTS: [u32; 3] = [0, 1, SLOTS as u32 - 1];
const USED_TENANTS: [u8; 3] = [0, 1, 255];

fn pick<T: Copy>(random: &mut SmallRng, from: &[T]) -> T {
    *from.choose(random).unwrap()
}

fn mostly<T: Copy>(random: &mut SmallRng, usual: T, rare: &[T]) -> T {
    if random.random_ratio(1, 16) { pick(random, rare) } else { usual }
}

/// Sets a policy, which depends on the seed alone. It leaves debts and counters as they are.
fn configure(tables: &Tables, seed: u64, now: u64) {
    let random = &mut SmallRng::seed_from_u64(seed);
    tables.valid_until.store(mostly(random, u64::MAX, &[now, now + 100_000]), Relaxed);
    for (block, slot) in USED_SLOTS.into_iter().enumerate() {
        let (id, tenant) = (mostly(random, 100 + slot, &[0, 5]), pick(random, &USED_TENANTS));
        let occupant = Occupant { id, lid: LID, tenant, state: mostly(random, 0, &[1, 2, 3]) };
        tables.endpoints[slot as usize].store(occupant.pack(), Relaxed);
        tables.blocks[block].store(mostly(random, slot + 1, &[0, 1, 4097]), Relaxed);
    }
    for from in USED_TENANTS.map(usize::from) {
        tables.states[from].store(mostly(random, 0, &[0, 1, 2]), Relaxed);
        let limits = &tables.limits[from];
        for bucket in [&limits.bytes, &limits.messages, &limits.share] {
            bucket.cost.store(pick(random, &[0, 0, 1, 1 << 18, 1 << 24, 1 << 30]), Relaxed);
            bucket.tolerance.store(pick(random, &[0, 1 << 24, 1 << 36]), Relaxed);
            bucket.waited.store(0, Relaxed);
        }
        for to in USED_TENANTS.map(usize::from) {
            let some = random.random_range(0..16);
            tables.reach[from][to].store(pick(random, &[0, some, 15, 15, 15]), Relaxed);
            let credit = &tables.credits[from][to];
            credit.replies.store(pick(random, &[-1, 0, 3, MAX_REPLY_CREDIT - 1]) as u64, Relaxed);
            credit
                .bytes
                .store(pick(random, &[-1, 0, 8, 4096, MAX_BYTE_CREDIT - 1]) as u64, Relaxed);
        }
    }
}

fn any_frame(random: &mut SmallRng, source_block: u32) -> (Header, usize) {
    let (op, odd) = (random.random_range(0..9), random.random());
    let service = pick(random, &[2, 2, 2, 3, 4, 9, 10]);
    let sizes = [0, 1, 7, 8, 9, 16, 4095, 4096, MAX_PAYLOAD];
    let usual = match op {
        2 | 7 | 8 => 0,
        3..=5 => 16,
        _ => pick(random, &sizes),
    };
    let header = Header {
        version: mostly(random, VERSION, &[0, 1, 1, 3]),
        kind: mostly(random, service << 4 | op, &[odd]),
        flags: Flags::from_bits_retain(random.random()),
        source_lid: mostly(random, LID, &[LID, LID + 1]),
        source_qp: mostly(random, source_block, &[0, 1, 2, 3, 1 << 14]) << BLOCK_SHIFT | 5,
        total: pick(random, &[0, 8, 5000, 100_000, 1 << 31, (1 << 31) + 1]),
        addr: random.random(),
        ..Header::default()
    };
    (header, mostly(random, usual, &sizes))
}

/// Every word that a decision is meant to write.
fn written(tables: &Tables) -> Vec<u64> {
    let mut words: Vec<&AtomicU64> = Vec::new();
    for c in USED_SLOTS.map(|slot| &tables.counters[slot as usize]) {
        words.extend([&c.messages, &c.bytes, &c.throttled, &c.denied, &c.forged]);
    }
    for from in USED_TENANTS.map(usize::from) {
        let limits = &tables.limits[from];
        for bucket in [&limits.bytes, &limits.messages, &limits.share] {
            words.extend([&bucket.due, &bucket.waited]);
        }
        for credit in USED_TENANTS.map(|to| &tables.credits[from][usize::from(to)]) {
            words.extend([&credit.replies, &credit.bytes]);
        }
    }
    words.iter().map(|word| word.load(Relaxed)).collect()
}

fn all_bytes(tables: &Tables) -> &[u8] {
    // SAFETY: the tables have no padding between fields, and nothing writes them any more.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(tables).cast(), size_of::<Tables>()) }
}

#[test]
fn the_gate_and_the_tables_decide_and_count_alike() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED is a number"));
    let random = &mut SmallRng::seed_from_u64(seed);
    let (loader, model) = (loader!(), Tables::boxed());
    populate(&model);
    let mut links = [(0, 1), (1, 0), (2, 0), (1, 1)].map(|(from, to): (usize, usize)| {
        let (source_slot, destination_slot) = (USED_SLOTS[from], USED_SLOTS[to]);
        let (source_id, destination_id) = (100 + source_slot, 100 + destination_slot);
        let crossing = Crossing { source_slot, source_id, destination_slot, destination_id };
        (Rig::across(&loader, crossing), crossing, from as u32, None)
    });
    // The ticks wrap on the way.
    let mut now = (1 << 52) - 1_000_000_000;
    for bucket in [loader.tables(), &model].iter().flat_map(|tables| &tables.limits) {
        for bucket in [&bucket.bytes, &bucket.messages, &bucket.share] {
            bucket.due.store(now << cordage_policy::tables::TICK_SHIFT, Relaxed);
        }
    }
    let (mut seen, mut passed) = (HashSet::new(), 0);
    for step in 0..60_000 {
        if step % 25 == 0 {
            let policy = random.random();
            configure(loader.tables(), policy, now);
            configure(&model, policy, now);
        }
        now += pick(random, &[0, 1, 100, 10_000, 1_000_000]);
        let (rig, crossing, block, held) = &mut links[random.random_range(0..4)];
        let (tag, header, len) = *held.get_or_insert_with(|| {
            let (header, len) = any_frame(random, *block);
            let tag = pick(random, &[FRAME, FRAME, FRAME, ALIGNED_FRAME, MANAGEMENT]);
            let record = match tag {
                MANAGEMENT => (tag, frame(FRAME, header, &[1; 208]).1),
                _ => frame(tag, header, &vec![1; len]),
            };
            rig.stage(&record);
            (tag, header, len)
        });
        let frame = match tag {
            MANAGEMENT => Frame::Management,
            _ => Frame::Transport { header: &header, payload: len as u32 },
        };
        let verdict = model.admit(now, crossing, &frame);
        let (outcome, kind) = match verdict {
            Verdict::Wait(until) => (Outcome::Wait(Duration::from_nanos(until - now)), None),
            Verdict::Pass => (Outcome::Sent, Some(0)),
            Verdict::Drop(reason) => (Outcome::Sent, Some(reason as u32)),
        };
        rig.set_clock(now);
        assert_eq!(
            (rig.sender.call(), rig.pop().is_some(), written(loader.tables())),
            (outcome, verdict == Verdict::Pass, written(&model)),
            "SEED={seed}, step {step}: {frame:?} should have had {verdict:?}"
        );
        held.take_if(|_| outcome == Outcome::Sent);
        seen.insert(kind);
        passed += u32::from(verdict == Verdict::Pass);
    }
    assert!(all_bytes(loader.tables()) == all_bytes(&model));
    assert!(seen.len() >= 7 && passed > 5000, "only {seen:?}, and {passed} passed");
}

#[test]
fn a_run_of_small_sends_fares_as_its_frames_would_one_by_one() {
    let random = &mut SmallRng::seed_from_u64(2);
    let (loader, model) = (loader!(), Tables::boxed());
    populate(&model);
    let crossing =
        Crossing { source_slot: 0, source_id: 100, destination_slot: 1, destination_id: 101 };
    let mut rig = Rig::across(&loader, crossing);
    let (mut staged, mut now, mut passed) = (std::collections::VecDeque::new(), 1 << 40, 0);
    for step in 0..3000 {
        let policy = random.random();
        configure(loader.tables(), policy, now);
        configure(&model, policy, now);
        now += pick(random, &[0, 100, 10_000, 1_000_000]);
        let (usual, len) =
            (Header { source_qp: 5, ..header(Op::Send, 0) }, pick(random, &[0, 3, 8]));
        while staged.len() < 60 {
            let (psn, ack) = random.random();
            let mut header = Header { psn, ack, ..usual };
            header.flags.set(Flags::ACK_REQUEST, random.random());
            let (header, len) = match random.random_range(0..60) {
                0 => any_frame(random, 0),
                1 => (Header { key: 1, ..header }, len),
                _ => (header, len),
            };
            let payload: Vec<u8> = (0..len.min(64)).map(|_| random.random()).collect();
            rig.stage(&frame(FRAME, header, &payload));
            staged.push_back((header, payload));
        }
        rig.set_clock(now);
        while rig.sender.call() == Outcome::More {}
        while let Some((header, payload)) = staged.front() {
            let judged = Frame::Transport { header, payload: payload.len() as u32 };
            match model.admit(now, &crossing, &judged) {
                Verdict::Wait(_) => break,
                Verdict::Drop(_) => {}
                Verdict::Pass => {
                    let stamped = Header { source_lid: STAMPED_LID, ..*header };
                    assert_eq!(rig.pop(), Some(frame(FRAME, stamped, payload)), "step {step}");
                    passed += 1;
                }
            }
            staged.pop_front();
        }
        assert_eq!((rig.pop(), written(loader.tables())), (None, written(&model)), "step {step}");
    }
    assert!(passed > 30_000, "only {passed} passed");
}

#[test]
fn a_crossing_that_cannot_exist_passes_nothing() {
    let loader = loader!();
    let beyond = SLOTS as u32;
    for crossing in [
        Crossing { source_slot: beyond, ..CROSSING },
        Crossing { destination_slot: beyond + 1, ..CROSSING },
        Crossing { destination_slot: 2, destination_id: 0, ..CROSSING },
    ] {
        loader.tables().reach[0][0].store(allow::ALL, Relaxed);
        let mut rig = Rig::across(&loader, crossing);
        rig.stage_send(0);
        assert_eq!((rig.sender.call(), rig.pop()), (Outcome::Sent, None));
    }
}

//! Reach, forgery and who pays for replies.

use cordage_policy::Verdict::{Drop, Pass, Wait};
use cordage_policy::{Frame, Reason, Seat, Tables};
use cordage_transport::Service;
use cordage_transport::frame::{Flags, Header, Op};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::{DAY, World, header};

/// Tenant a may reach b.
fn pair(operations: &str, a: &str, b: &str) -> (World, Seat, Seat) {
    let mut world = World::new(&format!(
        "[tenant.a]\nusers = [1]\nreach = [{{ tenant = 'b', operations = [{operations}] }}]\n{a}\n\
         [tenant.b]\nusers = [2]\n{b}"
    ));
    let (a, b) = (world.join(1), world.join(2));
    (world, a, b)
}

#[test]
fn each_request_needs_its_operations() {
    let (names, none) = (["'send'", "'write'", "'read'", "'atomic'"], Flags::empty());
    for set in 0..16 {
        let listed: Vec<_> =
            (0..4).filter(|bit| set >> bit & 1 == 1).map(|bit| names[bit]).collect();
        let (world, a, b) = pair(&listed.join(","), "", "");
        for (op, flags, payload, needs) in [
            (Op::Send, none, 8, &names[..1]),
            (Op::Send, Flags::IMMEDIATE, 8, &names[..1]),
            (Op::Send, Flags::INVALIDATE, 8, &names[..2]),
            (Op::Write, none, 8, &names[1..2]),
            (Op::Write, Flags::IMMEDIATE, 8, &names[..2]),
            (Op::AtomicWrite, none, 16, &names[1..2]),
            (Op::Read, none, 0, &names[2..3]),
            (Op::CompareSwap, none, 16, &names[3..]),
            (Op::FetchAdd, none, 16, &names[3..]),
        ] {
            let allowed = needs.iter().all(|name| listed.contains(name));
            let verdict = world.offer(a, b, &Header { flags, ..header(a, op, 8) }, payload);
            assert_eq!(
                verdict,
                if allowed { Pass } else { Drop(Reason::Denied) },
                "{op:?} {listed:?}"
            );
            assert_eq!(world.send(b, a, op, payload), Drop(Reason::Denied));
        }
        let back = if set == 0 { Drop(Reason::Denied) } else { Pass };
        for op in [Op::Response, Op::Ack, Op::Nak] {
            assert_eq!(world.send(b, a, op, 0), back);
        }
        assert_eq!(world.governor.tables().admit(world.now, &b.to(a), &Frame::Management), back);
        assert_eq!(world.governor.may_meet(b, a), set != 0);
    }
}

#[test]
fn forged_and_malformed_frames_are_dropped_and_counted() {
    let (mut world, a, b) = pair("'send'", "", "");
    let sibling = world.join(1);
    let (good, xrc) = (header(a, Op::Send, 0), (Service::XrcReceive as u8) << 4);
    let answer = |seat| Header { kind: xrc | Op::Ack as u8, ..header(seat, Op::Ack, 0) };
    let cases = [
        (header(b, Op::Send, 0), 0, Reason::Forged),
        (header(sibling, Op::Ack, 0), 0, Reason::Forged),
        (answer(b), 0, Reason::Forged),
        (Header { source_qp: 1, ..good }, 0, Reason::Forged),
        (Header { source_qp: good.source_qp | 1 << 24, ..good }, 0, Reason::Forged),
        (Header { source_lid: 2, ..good }, 0, Reason::Forged),
        (Header { kind: xrc, ..header(sibling, Op::Send, 0) }, 0, Reason::Malformed),
        (Header { version: 0, ..good }, 0, Reason::Malformed),
        (Header { kind: good.kind | 9, ..good }, 0, Reason::Malformed),
        (Header { kind: 0, ..good }, 0, Reason::Malformed),
        (good, u32::MAX, Reason::Malformed),
        (header(a, Op::Ack, 0), 1, Reason::Malformed),
        (header(a, Op::Read, 8), 8, Reason::Malformed),
        (header(a, Op::Read, u32::MAX), 0, Reason::Malformed),
        (header(a, Op::FetchAdd, 8), 17, Reason::Malformed),
    ];
    for (header, payload, reason) in cases {
        assert_eq!(world.offer(a, b, &header, payload), Drop(reason), "{header:?}");
    }
    assert_eq!(world.offer(a, b, &answer(sibling), 0), Pass);
    assert_eq!((world.traffic("a").forged, world.traffic("a").bytes), (cases.len() as u64, 0));
}

#[test]
fn responses_are_the_requesters_to_pay_as_far_as_it_asked() {
    let tight = "message_rate = 1\nmessage_burst = 1";
    let (world, a, b) = pair("'read'", "", tight);
    assert_eq!(world.offer(a, b, &header(a, Op::Read, 10 * 4096), 0), Pass);
    assert_eq!(world.flood(b, a, &header(b, Op::Response, 0), 4096), 10 + 2);
    assert_eq!((world.traffic("a").bytes, world.traffic("b").bytes), (10 * 4096, 2 * 4096));

    // Cutting a response into crumbs is no way to flood.
    let (world, a, b) = pair("'read'", "", tight);
    assert_eq!(world.offer(a, b, &header(a, Op::Read, 1 << 20), 0), Pass);
    assert_eq!(world.flood(b, a, &header(b, Op::Response, 0), 1), 2 + 2);

    let (world, a, b) = pair("'read'", "rate = '1 MB/s'\nburst = '16 KiB'", "");
    assert_eq!(world.offer(a, b, &header(a, Op::Read, 1 << 20), 0), Pass);
    assert_eq!(world.flood(b, a, &header(b, Op::Response, 0), 4096), 4);
    assert_eq!((world.traffic("a").throttled, world.traffic("b").throttled), (1, 0));
}

#[test]
fn acknowledgements_are_free_once_for_each_request() {
    let (world, a, b) = pair("'send'", "", "message_rate = 1\nmessage_burst = 1");
    for _ in 0..50 {
        assert_eq!(world.send(a, b, Op::Send, 8), Pass);
    }
    assert_eq!(world.flood(b, a, &header(b, Op::Ack, 0), 0), 50 + 2);
}

#[test]
fn nothing_passes_without_a_lease() {
    let (mut world, a, b) = pair("'send'", "", "");
    assert!(matches!(Tables::boxed().admit(0, &a.to(b), &Frame::Management), Wait(_)));
    world.now += DAY;
    assert!(matches!(world.send(a, b, Op::Send, 8), Wait(_)));
    world.governor.renew(world.now, world.now + 1);
    assert_eq!(world.send(a, b, Op::Send, 8), Pass);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(12) })]

    #[test]
    fn no_frames_pass_the_limit_reach_a_stranger_or_cost_another(
        frames in prop::collection::vec(
            (0..3_usize, 0x20..0x2a_u8, any::<u8>(), 0..5_u32, any::<u32>(), 0..100_000_u64,
                prop_oneof![Just(0), Just(16), 0..9000_u32, any::<u32>()]),
            2000,
        ),
    ) {
        let all = "'send', 'write', 'read', 'atomic'";
        let (mut world, a, b) = pair(all, "rate = '1 MB/s'\nburst = 1000", "rate = '1 kbit/s'");
        let (seats, start, mut cost) = ([a, b, world.join(3)], world.now, 0);
        for (to, kind, flags, block, total, pause, payload) in frames {
            world.now += pause;
            let (flags, source_qp) = (Flags::from_bits_retain(flags), block.saturating_sub(2).max(1) << 10);
            let header = Header { kind, flags, source_qp, total, ..header(a, Op::Send, 0) };
            if world.offer(a, seats[to], &header, payload) == Pass {
                prop_assert!(to != 2 && source_qp >> 10 == a.id);
                cost += u64::from(payload);
            }
        }
        prop_assert!(cost > 0 && cost <= (world.now - start) / 1000 + 1000 + 9000 + 8 * 2000);
        prop_assert_eq!(world.traffic("a").bytes, cost);
        prop_assert_eq!(world.traffic("b"), Default::default());
        prop_assert_eq!(world.send(b, b, Op::Send, 8), Pass);
    }
}

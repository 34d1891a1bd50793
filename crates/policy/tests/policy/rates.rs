//! A tenant's own rates.

use cordage_policy::Verdict;
use cordage_transport::frame::{Flags, Header, Op};

use crate::world::{DAY, MS, SECOND, Sender, World, assert_near, header};

fn limited(keys: &str) -> String {
    format!("[tenant.a]\nusers = [1]\n{keys}")
}

#[test]
fn rates_hold_for_late_wakers_over_the_whole_range() {
    for (bits, size, duration) in [
        (1e3, 8, 100 * SECOND),
        (1e6, 65536, 400 * SECOND),
        (1e7, 8, 2 * SECOND),
        (2e9, 4096, 2 * SECOND),
        (4e11, 1 << 20, 2 * SECOND),
    ] {
        let mut world = World::new(&limited(&format!("rate = '{bits} bit/s'")));
        let mut senders = [Sender::greedy(world.join(1), size)];
        assert_near(world.run(&mut senders, duration)[0], bits, 0.5);
    }
}

#[test]
fn the_smallest_frames_are_priced_right_at_the_highest_rates() {
    for bits in [3.7e10, 4e11] {
        // A frame's time is below the clock's unit, so see what fits a burst of 100 µs.
        let mut world =
            World::new(&limited(&format!("rate = '{bits} bit/s'\nburst = {}", bits / 8e4)));
        let seat = world.join(1);
        let frames = world.flood(seat, seat, &header(seat, Op::Send, 8), 8);
        assert_near(frames as f64 * 64e4, bits, 0.3);
    }
}

#[test]
fn a_limit_holds_for_all_of_a_tenants_endpoints_together() {
    let mut world = World::new(&limited("rate = '1 Gbit/s'\nmessage_rate = '20k/s'"));
    for (size, bits) in [(65536, 1e9), (64, 20e3 * 512.0)] {
        let mut senders: Vec<_> = (0..5).map(|_| Sender::greedy(world.join(1), size)).collect();
        assert_near(world.run(&mut senders, 2 * SECOND).iter().sum(), bits, 0.5);
    }
}

#[test]
fn racing_senders_lose_no_charge_and_no_count() {
    let mut world = World::new(&limited("rate = '8 Mbit/s'\nburst = '800 kB'"));
    let seats = [(); 4].map(|()| world.join(1));
    world.now += SECOND;
    let passed: usize = std::thread::scope(|scope| {
        let world = &world;
        let threads = seats.map(|seat| {
            scope.spawn(move || world.flood(seat, seat, &header(seat, Op::Send, 8), 8))
        });
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!((100_000..=100_000 + seats.len()).contains(&passed), "{passed}");
    assert_eq!(world.traffic("a").bytes, 8 * passed as u64);
}

#[test]
fn a_long_message_counts_once_and_odd_frames_are_not_free() {
    let mut world = World::new(&limited("message_rate = 10\nmessage_burst = 9"));
    let seat = world.join(1);
    let middle = Header { flags: Flags::empty(), ..header(seat, Op::Write, 1 << 20) };
    for _ in 0..100 {
        assert_eq!(world.offer(seat, seat, &middle, 4096), Verdict::Pass);
    }
    assert_eq!(world.send(seat, seat, Op::Write, 1), Verdict::Pass);
    assert_eq!(world.traffic("a").messages, 1);
    assert_eq!(world.flood(seat, seat, &middle, 4095), 9);

    world.reload(&limited("rate = '1 MB/s'\nburst = 80"));
    assert_eq!(world.flood(seat, seat, &middle, 0), 11);
}

#[test]
fn a_reload_neither_refills_a_bucket_nor_stalls_it() {
    let fast = limited("rate = '10 Gbit/s'");
    let mut world = World::new(&fast);
    let seat = world.join(1);
    let frame = header(seat, Op::Send, 1000);
    assert!(world.flood(seat, seat, &frame, 1000) >= 5000);
    for config in
        [&fast, &limited("rate = '20 Gbit/s'\nburst = '1 GB'"), &limited("rate = '1 MB/s'")]
    {
        world.reload(config);
        assert_eq!(world.flood(seat, seat, &frame, 1000), 0);
    }
    world.now += 2 * MS;
    assert_eq!(world.offer(seat, seat, &frame, 1000), Verdict::Pass);
}

#[test]
fn weeks_of_idleness_are_not_taken_for_a_debt() {
    for (days, step) in [(30, DAY / 2), (40, 40 * DAY)] {
        let mut world = World::new(&limited("rate = '1 MB/s'\nburst = 80"));
        let seat = world.join(1);
        for _ in 0..days * DAY / step {
            world.now += step;
            world.governor.renew(world.now, world.now + SECOND);
        }
        world.now += MS;
        assert_eq!(world.flood(seat, seat, &header(seat, Op::Send, 8), 8), 11);
    }
}

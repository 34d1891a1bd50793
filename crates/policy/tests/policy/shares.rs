//! Shares of a capped device.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::world::{MS, SECOND, Sender, World, assert_near};

const CAP: f64 = 1e9;

/// Tenant N, of user N, has the Nth keys.
fn capped(tenants: &[impl AsRef<str>]) -> World {
    let mut config = String::from("[device]\nrate = '1 Gbit/s'\n");
    for (index, keys) in tenants.iter().enumerate() {
        config += &format!("[tenant.t{index}]\nusers = [{index}]\n{}\n", keys.as_ref());
    }
    World::new(&config)
}

/// The fair allocation, by bisection.
fn fair(tenants: &[(f64, f64)]) -> Vec<f64> {
    let at = |level: f64| tenants.iter().map(move |(weight, demand)| demand.min(weight * level));
    let (mut low, mut high) = (0.0, CAP);
    for _ in 0..60 {
        let middle = (low + high) / 2.0;
        *(if at(middle).sum::<f64>() > CAP { &mut high } else { &mut low }) = middle;
    }
    at(low).collect()
}

#[test]
fn any_mix_of_tenants_gets_its_fair_shares_and_fills_the_device() {
    for seed in 0..40 {
        println!("seed {seed}");
        let mut random = SmallRng::seed_from_u64(seed);
        // Greedy, paced by itself, or held by its own rate.
        let mix: Vec<(u32, u32, f64)> = (0..random.random_range(2..7))
            .map(|_| {
                let bits = f64::from(random.random_range(20..600)) * 1e6;
                (random.random_range(0..3), random.random_range(1..9), bits)
            })
            .collect();
        let keys = mix.iter().map(|(kind, weight, bits)| match kind {
            2 => format!("weight = {weight}\nrate = '{bits} bit/s'"),
            _ => format!("weight = {weight}"),
        });
        let mut world = capped(&keys.collect::<Vec<_>>());
        let (mut senders, mut wishes) = (Vec::new(), Vec::new());
        for (uid, &(kind, weight, bits)) in (0..).zip(&mix) {
            let (seat, size) = (world.join(uid), 4096 << random.random_range(0..5));
            senders.push(if kind == 1 {
                Sender::paced(seat, size, bits)
            } else {
                Sender::greedy(seat, size)
            });
            wishes.push((f64::from(weight), if kind == 0 { CAP } else { bits }));
        }
        let (rates, fair) = (world.run(&mut senders, 3 * SECOND), fair(&wishes));
        rates.iter().zip(&fair).for_each(|(rate, fair)| assert_near(*rate, *fair, 3.0));
        assert_near(rates.iter().sum(), fair.iter().sum(), 1.0);
    }
}

#[test]
fn an_idle_share_is_lent_out_and_is_back_at_once() {
    let mut world = capped(&["weight = 1", "weight = 3"]);
    let mut senders = [0, 1].map(|uid| Sender::greedy(world.join(uid), 16384));
    assert_near(world.run(&mut senders[..1], 2 * SECOND)[0], CAP, 1.5);
    assert!(world.run(&mut senders, 10 * MS)[1] >= 0.7 * CAP);
    world.run(&mut senders, 200 * MS);
    let rates = world.run(&mut senders, SECOND);
    assert_near(rates[0], 0.25 * CAP, 2.0);
    assert_near(rates[1], 0.75 * CAP, 2.0);
}

#[test]
fn taking_turns_gains_nothing_over_the_cap() {
    for turn in [7 * MS, 10 * MS, 25 * MS, 60 * MS] {
        let mut world = capped(&[""; 4]);
        let mut senders = [0, 1, 2, 3].map(|uid| Sender::greedy(world.join(uid), 16384));
        let mut excess = 0.0;
        for round in 0..200 {
            let rates = world.run(&mut senders[round % 3..][..2], turn);
            excess += (rates.iter().sum::<f64>() - CAP) * turn as f64 / 1e9;
            assert!(excess < 0.04 * CAP, "{excess} bits over, with turns of {turn} ns");
        }
    }
}

#[test]
fn a_tenant_that_sends_in_clumps_wastes_little_of_the_device() {
    let mut world = capped(&["", ""]);
    let mut senders =
        [Sender::greedy(world.join(0), 16384), Sender::paced(world.join(1), 16384, 1e8)];
    senders[1].clump = 40;
    let rates = world.run(&mut senders, 4 * SECOND);
    assert_near(rates[1], 1e8, 2.0);
    assert_near(rates[0], 9e8, 3.0);
}

#[test]
fn the_latency_class_never_waits_for_bulk() {
    let mut world = capped(&["weight = 10000", "priority = 'latency'\nrate = '300 Mbit/s'"]);
    let (bulk, urgent) = (world.join(0), world.join(1));
    let mut senders = [Sender::greedy(bulk, 65536), Sender::paced(urgent, 64, 1e7)];
    world.run(&mut senders[..1], SECOND);
    assert_near(world.run(&mut senders, SECOND)[0], 0.99 * CAP, 1.0);
    assert_eq!(senders[1].waits, 0);

    senders[1] = Sender::greedy(urgent, 4096);
    let rates = world.run(&mut senders, 2 * SECOND);
    assert_near(rates[0], 0.7 * CAP, 1.0);
    assert_near(rates[1], 0.3 * CAP, 1.0);
}

#[test]
fn an_unlimited_latency_tenant_leaves_a_reserve() {
    let mut world = capped(&["", "priority = 'latency'"]);
    let mut senders = [0, 1].map(|uid| Sender::greedy(world.join(uid), 16384));
    world.run(&mut senders, SECOND);
    let rates = world.run(&mut senders, 2 * SECOND);
    assert_near(rates[0], 0.05 * CAP, 3.0);
    assert_near(rates[1], 0.95 * CAP, 1.0);
}

#[test]
fn a_lone_tenant_has_the_whole_device_and_needs_no_timer() {
    let mut world = capped(&["", ""]);
    let (stays, leaves) = (world.join(0), world.join(1));
    assert!(world.governor.rebalance(world.now).is_some());
    world.governor.release(world.now, leaves);
    assert_eq!(world.governor.rebalance(world.now), None);
    let mut senders = [Sender::greedy(stays, 16384)];
    assert_near(world.run(&mut senders, 2 * SECOND)[0], CAP, 0.5);

    world.reload("[tenant.t0]\nusers = [0]");
    let mut senders = [Sender::paced(stays, 65536, 5.0 * CAP)];
    assert_near(world.run(&mut senders, SECOND)[0], 5.0 * CAP, 0.5);
}

//! Shares and rates, on a pretend clock.

use cordage_fuzz::{Rng, fuzz};

use super::{frame, tenants};
use crate::Share;
use crate::forwarding::{Frame, MILLISECOND, Queue};

/// The parts of 100 Mbit/s that ports get in a second, when each has a tenant and a size of frame.
fn shares(policy: &str, share: Share, ports: &[(usize, usize)]) -> Vec<f64> {
    let (tenants, mut queue, mut got) = (tenants(policy), Queue::default(), vec![0.0; ports.len()]);
    queue.set_cap(Some(100_000_000));
    let mut send = |frame: &Frame<'_>| {
        got[frame.meta.source] += frame.bytes.len() as f64 / 12.5e6;
        true
    };
    for now in (0..1000).map(|step| step * MILLISECOND) {
        for (port, &(tenant, len)) in ports.iter().enumerate() {
            let bytes = vec![0; len];
            let mut frame = frame(port, &bytes);
            frame.meta.tenant = Some(tenant);
            for _ in 0..=12_500 / len {
                queue.offer(now, &frame, || tenants.claim(&frame.meta, share), &mut send);
            }
        }
        queue.drain(now, 1000, &mut send);
    }
    got
}

#[track_caller]
fn assert_near(got: &[f64], wanted: &[f64]) {
    assert!(
        got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() < 0.015),
        "{got:?}, not {wanted:?}"
    );
}

#[test]
fn a_cap_is_divided_by_weight_or_in_turn_whatever_the_frames_sizes() {
    fuzz(8, |random| {
        let weight = random.random_range(1..20);
        let policy = format!("[tenant.a]\nweight = {weight}\n[tenant.b]\n");
        let ports = [0, 1, 1].map(|tenant| (tenant, random.random_range(1000..9000)));
        let rest = 1.0 / f64::from(weight + 1);
        assert_near(&shares(&policy, Share::Weight, &ports), &[1.0 - rest, rest / 2.0, rest / 2.0]);
        assert_near(&shares(&policy, Share::RoundRobin, &ports), &[1.0 / 3.0; 3]);
    });
}

#[test]
fn the_latency_class_leaves_a_twentieth() {
    let policy = "[tenant.a]\npriority = 'latency'\nrate = '1 Gbit/s'\n[tenant.b]\nweight = 100\n";
    assert_near(&shares(policy, Share::Weight, &[(0, 1500), (1, 1500)]), &[0.95, 0.05]);
}

#[test]
fn a_stalled_port_holds_a_bounded_amount_and_a_quiet_sender_loses_nothing() {
    let (tenants, mut queue, bytes) = (tenants(""), Queue::default(), [0; 9000]);
    let mut dropped = 0;
    for port in (0..2000).map(|turn| turn % 8).chain([9]) {
        let frame = frame(port, &bytes);
        dropped += queue.offer(0, &frame, || tenants.claim(&frame.meta, Share::Weight), |_| false);
    }
    let mut order = Vec::new();
    queue.unblock();
    queue.drain(0, 5000, |frame| {
        order.push(frame.meta.source);
        true
    });
    assert!(order.len() * 9000 <= 4 << 20 && order[..9].contains(&9));
    assert_eq!(order.len() as u64 + dropped, 2001);
}

#[test]
fn a_tenant_sends_its_rate_and_its_burst() {
    for limit in ["rate = '8 Mbit/s'\nburst = 50000", "message_rate = 1000\nmessage_burst = 50"] {
        let (mut tenants, mut sent) = (tenants(&format!("[tenant.a]\n{limit}")), 0);
        for now in (1000..2000).map(|step| step * MILLISECOND) {
            while tenants.ready_at(Some(0)) <= now {
                tenants.charge(now, Some(0), &frame(0, &[0; 1000]));
                sent += 1;
            }
        }
        assert!((1049..=1052).contains(&sent), "{sent}");
    }
}

//! Chains, through the firewall example and a service of the test's own.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cordage_fabric::{Device, Options};
use cordage_switch::service::{Direction, Passing, Service, Verdict};
use cordage_testkit::{Cluster, Fabric, Process, Signal, Switch, example, wait_until};

use crate::{exchange, ping, reaches};

pub fn firewall(host: &Fabric, words: &str) -> Process {
    let command = host.plain(host.stage(example("firewall"))).privileged().words(words);
    let mut firewall = command.timeout(std::time::Duration::from_secs(600)).spawn();
    firewall.wait_for_output("serving");
    firewall
}

#[test]
fn a_chain_filters_and_fails_closed_until_its_service_returns() {
    let Some(hosts) = Cluster::network(1) else { return };
    let (host, switch) = (&hosts[0], Switch::start(&hosts[0], ""));
    let inner = switch.container(1, "--chain first,second --chain-timeout 1h");
    let outer = switch.container(2, "");
    assert!(!ping(&inner, 2, ""));
    assert_eq!(switch.port("c1")["state"], "closed");
    assert_eq!(switch.count("c2", "received_frames"), 0);

    let (_first, second) =
        (firewall(host, "first tcp:5201 icmp"), firewall(host, "second TCP:5201"));
    switch.wait_for("c1", "up");
    reaches(&inner, 2);
    wait_until("a ping was filtered", || {
        !ping(&outer, 1, "") && switch.count("c1", "filtered") > 0
    });
    exchange((&outer, 2), (&inner, 1), "-n 16M");

    second.kill();
    switch.wait_for("c1", "closed");
    let before = switch.count("c1", "unserved");
    wait_until("it was counted", || {
        !ping(&inner, 2, "") && switch.count("c1", "unserved") > before
    });
    let _second = firewall(host, "second icmp");
    reaches(&outer, 1);
}

#[test]
fn an_open_chain_goes_round_a_service_that_is_missing_or_stalled() {
    let Some(hosts) = Cluster::network(1) else { return };
    let (host, switch) = (&hosts[0], Switch::start(&hosts[0], ""));
    let _inner = switch.container(1, "--chain wall --fail-open --chain-timeout 200ms");
    let outer = switch.container(2, "");
    reaches(&outer, 1);
    assert_eq!(switch.port("c1")["state"], "bypassed");
    let wall = firewall(host, "wall");
    let is_filtered = |before| !ping(&outer, 1, "") && switch.count("c1", "filtered") > before;
    wait_until("it filtered", || is_filtered(0));
    wall.signal(Signal::STOP);
    reaches(&outer, 1);
    let before = switch.count("c1", "filtered");
    wall.signal(Signal::CONT);
    wait_until("it filtered again", || is_filtered(before));
}

#[test]
fn a_service_can_change_frames_but_not_whose_they_are() {
    let Some(hosts) = Cluster::network(1) else { return };
    let (host, switch) = (&hosts[0], Switch::start(&hosts[0], ""));
    let device = Device::open(&Options::in_directory(host.directory_from_outside())).unwrap();
    let mut service = Service::open(&device, "hop").unwrap();
    let _inner = switch.container(1, "--chain hop --chain-timeout 1h");
    let outer = switch.container(2, "");
    let forges = AtomicBool::new(false);
    let judge = |frame: Passing<'_>| {
        if frame.direction == Direction::Outbound && frame.bytes[12..14] == [8, 0] {
            // The time to live and the identification trade one, so the checksum stays right.
            let id = u32::from(u16::from_be_bytes([frame.bytes[18], frame.bytes[19]])) + 0x100;
            frame.bytes[18..20].copy_from_slice(&((id + (id >> 16)) as u16).to_be_bytes());
            frame.bytes[22] -= 1;
            frame.bytes[11] ^= if forges.load(Relaxed) { 3 } else { 0 };
        }
        Verdict::Pass
    };
    std::thread::scope(|scope| {
        let checks = scope.spawn(|| {
            let answer = || outer.sh("ip neigh flush nud failed; busybox ping -c 1 -W 1 10.0.0.1");
            wait_until("an answer had been changed", || {
                answer().output().stdout.contains("ttl=63")
            });
            assert_eq!(switch.count("c1", "spoofed"), 0);
            forges.store(true, Relaxed);
            wait_until("it was refused", || {
                !ping(&outer, 1, "") && switch.count("c1", "spoofed") > 0
            });
        });
        while !checks.is_finished() {
            service.serve(Some(std::time::Duration::from_millis(20)), judge).unwrap();
        }
    });
}

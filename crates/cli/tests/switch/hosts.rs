//! One segment across hosts.

use cordage_testkit::{Cluster, Switch, wait_until};

use crate::chains::firewall;
use crate::{exchange, ping, reaches};

fn join(switch: &Switch<'_>, own: usize, count: usize) {
    for other in (1..=count).filter(|other| *other != own) {
        switch.command(&format!("add h{other} --peer h{other}")).succeed();
    }
}

#[test]
fn three_hosts_make_one_segment_without_a_loop() {
    let Some(hosts) = Cluster::start(3, "[tenant.a]\n[tenant.b]\n") else { return };
    let mut switches =
        Vec::from_iter(hosts.iter().map(|it| Switch::start(it, "--config cordage.toml")));
    switches.iter().zip(1..).for_each(|(switch, own)| join(switch, own, 3));
    let containers =
        [1, 2, 3].map(|number| switches[number - 1].container(number as u8, "--tenant a"));
    let _stranger = switches[1].container(4, "--tenant b");
    // Two uplinks lead to the network that the trunks use.
    for switch in &switches[..2] {
        switch.command("add up --uplink eth0").succeed();
    }
    for (switch, own) in switches.iter().zip(1..) {
        (1..=3)
            .filter(|other| *other != own)
            .for_each(|it| switch.wait_for(&format!("h{it}"), "up"));
    }
    switches[0].wait_for("up", "up");
    switches[1].wait_for("up", "standby");

    // The hosts' own broadcasts come by the uplink too, so these have a protocol of their own.
    let heard = |at: usize| {
        let counts = containers[at].sh("awk '/^Icmp: [0-9]/ {print $2}' /proc/net/snmp").succeed();
        counts.stdout.trim().parse::<u64>().unwrap()
    };
    containers[2].sh("busybox ping -c 1 -W 1 10.0.0.255 || :").succeed();
    wait_until("the broadcast had arrived", || heard(0) > 0 && heard(1) > 0);
    exchange((&containers[0], 1), (&containers[1], 2), "-n 8M");
    assert_eq!([heard(0), heard(1)], [1, 1]);
    assert!(!ping(&containers[0], 4, ""), "tenants stay apart between hosts");

    // The third host has no uplink, and uses another's.
    containers[2].sh("ip address add 192.0.2.77/24 dev eth0").succeed();
    let ask = containers[2].sh("busybox ping -c 1 -W 1 192.0.2.3");
    wait_until("the network had answered", || ask.clone().output().status.success());

    switches.remove(0).process.kill();
    switches[0].wait_for("up", "up");
    reaches(&containers[1], 3);
    let again = Switch::start(&hosts[0], "--config cordage.toml");
    join(&again, 1, 3);
    let _wall = firewall(&hosts[2], "wall");
    wait_until("its device had gone", || {
        !containers[0].sh("ip link show eth0").output().status.success()
    });
    again.plug(&containers[0], 1, "--tenant a --chain wall@h3");
    [2, 3].into_iter().for_each(|number| reaches(&containers[0], number));

    again.command("add me --peer h1").succeed();
    wait_until("it had found itself", || again.port("me")["reason"] == "it is this switch itself");
}

#[test]
fn an_uplink_that_takes_over_is_used_at_once() {
    let Some(hosts) = Cluster::start(3, "") else { return };
    let switches = [0, 1].map(|index| Switch::start(&hosts[index], ""));
    switches.iter().zip(1..).for_each(|(switch, own)| join(switch, own, 2));
    switches[1].command("add up --uplink eth0").succeed();
    let container = switches[0].container(1, "");
    container.sh("ip address add 192.0.2.77/24 dev eth0").succeed();
    let ask = container.sh("busybox ping -c 1 -W 1 192.0.2.3");
    wait_until("the network had answered", || ask.clone().output().status.success());
    let is_by_peer = || {
        let addresses = crate::json(switches[0].command("addresses"));
        addresses["addresses"].as_array().unwrap().iter().any(|it| it["port"] == "h2")
    };
    assert!(is_by_peer());

    switches[0].command("add up --uplink eth0").succeed();
    switches[1].wait_for("up", "standby");
    container.sh("busybox ping -c 1 -W 4 192.0.2.3").succeed();
}

//! TAP ports and an uplink.

use cordage_testkit::{Cluster, Container, Switch, wait_until};

use crate::{exchange, json, ping, reaches};

#[test]
fn containers_come_and_go_and_get_their_addresses_by_dhcp() {
    let Some(hosts) = Cluster::network(1) else { return };
    let switch = Switch::start(&hosts[0], "");
    let [one, two, bystander] = [1, 2, 3].map(|number| switch.container(number, ""));
    reaches(&one, 2);
    exchange((&one, 1), (&two, 2), "-n 32M");
    assert!(switch.count("c2", "received_bytes") > 8 << 20);
    assert!(switch.count("c3", "received_bytes") < 16 << 10, "unicast goes to one port");
    // The segments were counted one by one, and crossed in far fewer pieces.
    let pieces = two.sh("awk '/eth0/ {print $3}' /proc/net/dev").succeed().stdout;
    assert!(pieces.trim().parse::<u64>().unwrap() < switch.count("c2", "received_frames"));

    let config =
        "interface eth0\nstart 10.0.0.50\nend 10.0.0.50\nmax_leases 1\nlease_file leases\n";
    std::fs::write(hosts[0].scratch().join("dhcp.conf"), config).unwrap();
    let _server = one.sh("touch leases; exec busybox udhcpd -f -a 1 dhcp.conf").spawn();
    let client = bystander.sh("busybox udhcpc -f -q -n -t 50 -T 1 -i eth0 -s /bin/true");
    client.succeed().assert_contains("lease of 10.0.0.50");

    switch.command("remove c2").succeed();
    assert!(!two.sh("ip link show eth0").output().status.success());
    switch.plug(&two, 2, "");
    reaches(&one, 2);
    drop(two);
    wait_until("the port had gone with its container", || switch.port("c2").is_null());
    reaches(&one, 3);
}

#[test]
fn vlans_mtus_and_addresses_are_enforced() {
    let Some(hosts) = Cluster::network(1) else { return };
    let switch = Switch::start(&hosts[0], "");
    let one = switch.container(1, "--vlan 10 --mtu 9000");
    let _two = switch.container(2, "--vlan 10 --mtu 9000");
    let small = switch.container(3, "--vlan 10");
    let _apart = switch.container(4, "--vlan 20");
    wait_until("a jumbo frame crossed", || ping(&one, 2, "-s 8972"));
    reaches(&one, 3);
    assert!(!ping(&one, 3, "-s 8972") && !ping(&one, 4, ""));
    wait_until("it was counted", || switch.count("c3", "oversized") == 1);
    assert_eq!(switch.count("c4", "received_frames"), 0);

    small.sh("ip link set eth0 address 02:00:00:00:00:02").succeed();
    wait_until("posing was counted", || !ping(&small, 1, "") && switch.count("c3", "spoofed") > 0);
    reaches(&one, 2);
}

#[test]
fn an_uplink_is_shared_and_what_is_behind_it_ages() {
    let Some(hosts) = Cluster::network(1) else { return };
    let (host, switch) = (&hosts[0], Switch::start(&hosts[0], "--ageing 2s"));
    let (near, far) = (switch.container(1, ""), switch.outside(100, ""));
    let wire = || host.plain("ip").words("-d link show wire").succeed();
    wire().assert_contains("promiscuity 1");
    let is_learnt = || json(switch.command("addresses")).to_string().contains("\"vlan\":1");
    wait_until("it had learnt", || ping(&near, 100, "") && is_learnt());
    exchange((&near, 1), (&far, 100), "-n 16M");
    wait_until("it had forgotten", || !is_learnt());
    reaches(&far, 1);

    far.sh("ip link set eth0 down").succeed();
    switch.wait_for("up", "down");
    far.sh("ip link set eth0 up").succeed();
    reaches(&near, 100);
    switch.command("remove up").succeed();
    wire().assert_contains("promiscuity 0");
    switch.command("add up --uplink wire").succeed();
    drop(far);
    wait_until("the port had gone with its interface", || switch.port("up").is_null());
}

#[test]
fn a_trunk_between_two_uplinks_carries_tags() {
    let Some(hosts) = Cluster::network(2) else { return };
    let switches = [0, 1].map(|at| Switch::start(&hosts[at], ""));
    for switch in &switches {
        switch.command("add up --uplink eth0 --vlan 0 --tagged 10-20").succeed();
    }
    let (one, two) = (switches[0].container(1, "--vlan 10"), switches[1].container(2, "--vlan 10"));
    let _apart = switches[1].container(3, "--vlan 20");
    reaches(&one, 2);
    exchange((&one, 1), (&two, 2), "-n 8M");
    assert_eq!(switches[1].count("c3", "received_frames"), 0);
    assert_eq!(switches[1].count("up", "malformed"), 0);
}

#[test]
fn a_full_switch_floods_to_every_port_and_shows_them_all() {
    let Some(hosts) = Cluster::network(1) else { return };
    let (host, switch) = (&hosts[0], Switch::start(&hosts[0], ""));
    let (first, crowd) = (switch.container(1, ""), Container::new(host));
    let script = format!(
        "for n in $(seq 127); do cordage switch add p$n --tap t$n --netns {}; done",
        crowd.id()
    );
    let minutes = std::time::Duration::from_secs(300);
    host.plain("sh").privileged().args(["-ec", &script]).timeout(minutes).succeed();
    crate::refused(switch.command("add more --tap more"), "at most 128 ports");
    crowd.sh("ip address add 10.0.0.2/24 dev t127").succeed();
    reaches(&first, 2);
    wait_until("every port had had the broadcast", || {
        let status = json(host.cordage().privileged().arg("status"));
        let ports = status["switch_ports"].as_array().cloned().unwrap_or_default();
        ports.iter().filter(|port| port["received_frames"] != 0).count() == 128
    });
}

//! What an operator sees, is refused, and is left with.

use cordage_testkit::{Cluster, Container, Fabric, Signal, Switch, Terminal, wait_until};

use crate::{ping, reaches, refused};

#[test]
fn ports_are_in_status_top_and_the_metrics_and_can_be_captured() {
    let Some(hosts) = Cluster::network(1) else { return };
    let host = &hosts[0];
    host.write_config("[metrics]\nlisten = 9464\n[tenant.web]\n");
    host.start_daemon();
    let switch = Switch::start(host, "--config cordage.toml");
    let (one, _two) = (switch.container(1, "--tenant web"), switch.container(2, ""));
    let mut capture = switch.command("capture c1 c1.pcapng").spawn();
    capture.wait_for_output("capturing");
    reaches(&one, 2);
    capture.signal(Signal::INT);
    capture.succeed();
    let packets = host.plain("tshark").privileged().words("-n -r c1.pcapng").succeed();
    packets.assert_contains("Who has 10.0.0.2").assert_contains("Echo (ping) reply");
    let mut capture = switch.command("capture c1 one.pcapng --count 1").spawn();
    capture.wait_for_output("capturing");
    reaches(&one, 2);
    capture.succeed().assert_contains("captured 1 packets");

    switch.command("list").succeed().assert_contains("eth0 in ");
    switch.command("addresses").succeed().assert_contains("02:00:00:00:00:02");
    let status = host.status();
    assert_eq!(status["switch_ports"][0]["owner"], "web", "{status:#}");
    assert!(status["switch_ports"][0]["sent_frames"].as_u64() >= Some(2));
    let series = r#"cordage_switch_drops_spoofed_total{tenant="user:0",switch="main",port="c1",owner="web"} 0"#;
    host.cordage().privileged().arg("metrics").succeed().assert_contains(series);
    let scrape = host.plain("curl").privileged().words("-s http://127.0.0.1:9464/metrics");
    scrape.succeed().assert_contains(series);
    let top = Terminal::as_operator(host, (200, 30), "cordage top");
    top.wait_until("it had the page", |screen| screen.contains("Switch ports"));
    wait_until("it showed the port", || {
        top.tmux(["send-keys", "Tab"]);
        let screen = top.tmux(["capture-pane", "-p"]);
        screen.contains("c1") && screen.contains("web")
    });

    let mut capture = switch.command("capture c1 last.pcapng").spawn();
    capture.wait_for_output("capturing");
    switch.command("remove c1").succeed();
    capture.succeed();
}

#[test]
fn a_capture_that_reaches_its_count_says_what_it_missed() {
    let Some(hosts) = Cluster::network(1) else { return };
    let switch = Switch::start(&hosts[0], "");
    let (one, two) = (switch.container(1, ""), switch.container(2, ""));
    let mut capture = switch.command("capture c1 c1.pcapng --count 5").spawn();
    capture.wait_for_output("capturing");
    capture.signal(Signal::STOP);
    crate::transfer(&one, (&two, 2), "-n 256M");
    capture.signal(Signal::CONT);
    capture.succeed().assert_contains("5 packets").assert_contains("were not read in time");
}

#[test]
fn mistakes_are_refused_with_their_causes() {
    let Some(hosts) = Cluster::network(1) else { return };
    let switch = Switch::start(&hosts[0], "");
    let one = switch.container(1, "");
    std::fs::write(hosts[0].scratch().join("precious"), "data").unwrap();
    switch.command("add up --uplink eth0 --tagged 5").succeed();
    for (words, why) in [
        ("run", "a switch called main already"),
        ("list --switch other", "no switch called other"),
        ("add c1 --tap t", "a port called c1 already"),
        ("add a/b --tap t", "is not a name"),
        ("add p --tap a-name-that-is-too-long", "not an interface's name"),
        (&format!("add p --tap eth0 --netns {}", one.id()), "called eth0 already"),
        ("add p --tap t --netns nowhere", "no network namespace"),
        ("add p --tap t --netns ./precious", "not a network namespace"),
        ("add p --tap t --mac 02-00-00-00-00-01", "the address of port c1"),
        ("add p --tap t --mac ff:ff:ff:ff:ff:ff", "not a station's"),
        ("add p --tap t --tenant ghost", "no tenant called"),
        ("add p --tap t --vlan 4095", "from 1 to 4094"),
        ("add p --tap t --mtu 10000", "from 68 to 9216"),
        ("add p --uplink lo", "not an Ethernet interface"),
        ("add p --uplink missing", "no interface called"),
        ("add p --vhost-user precious", "cannot make the socket"),
        ("remove p", "no port called"),
    ] {
        refused(switch.command(words), why);
    }
    let ip = |words| hosts[0].plain("ip").privileged().words(words).output().status.success();
    assert!(!ip("link show t") && ip("link add second type veth"));
    refused(switch.command("add p --uplink second --vlan 5"), "could make a loop");
    assert!(ip("link add twin address 02:00:00:00:09:09 type veth"));
    assert!(ip("link set second address 02:00:00:00:09:09"));
    switch.command("add p --uplink second --vlan 6").succeed();
    refused(switch.command("add q --uplink twin --vlan 7"), "add the card once");
    assert_eq!(std::fs::read(hosts[0].scratch().join("precious")).unwrap(), b"data");
    refused(hosts[0].cordage().words("switch remove c1"), "only root and its own user");
}

#[test]
fn the_switch_needs_no_privilege_and_a_port_says_which_it_needs() {
    let Some(hosts) = Cluster::network(1) else { return };
    let host: &Fabric = &hosts[0];
    let mut switch = host.cordage().words("switch run").spawn();
    switch.wait_for_output("is ready");
    refused(host.cordage().words("switch add p --tap t"), "CAP_NET_ADMIN");
    refused(host.cordage().words("switch add p --uplink eth0"), "CAP_NET_RAW");
    let containers = [1, 2].map(|number| {
        let container = Container::new(host);
        let words = format!("switch add c{number} --tap eth0 --netns {}", container.id());
        host.cordage().privileged().words(&words).succeed();
        container.sh(&format!("ip address add 10.0.0.{number}/24 dev eth0")).succeed();
        container
    });
    wait_until("they had met", || ping(&containers[0], 2, ""));
}

#[test]
fn nothing_is_left_behind_however_it_ends() {
    let Some(hosts) = Cluster::network(1) else { return };
    let (host, container) = (&hosts[0], Container::new(&hosts[0]));
    for signal in [Signal::KILL, Signal::TERM] {
        let switch = Switch::start(host, "");
        switch.plug(&container, 1, "--chain missing");
        switch.command("add up --uplink eth0").succeed();
        switch.command("add vm --vhost-user vm.sock").succeed();
        switch.process.signal(signal);
        wait_until("all had gone", || {
            let uplink = host.plain("ip").words("-d link show eth0").succeed().stdout;
            !host.scratch().join("vm.sock").exists()
                && uplink.contains("promiscuity 0")
                && !container.sh("ip link show eth0").output().status.success()
        });
        assert_eq!(switch.process.output().status.success(), signal == Signal::TERM);
    }
    assert_eq!(host.files(), [std::path::Path::new("directory")]);
}

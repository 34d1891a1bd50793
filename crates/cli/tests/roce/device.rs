//! The device as programs see it, between two hosts that both have cordage.

use std::time::Duration;

use cordage_testkit::{CProgram, Cluster, Fabric};

use crate::site::{DEVICE, Site, count, ip, serve, wait_for_listener};

#[test]
fn it_is_an_ethernet_port_with_the_interfaces_addresses() {
    let Some(site) = Site::start("") else { return };
    let output = site[0].run("ibv_devinfo").words("-v -d").arg(DEVICE).succeed();
    let words = output.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "state: PORT_ACTIVE",
        "active_mtu: 4096",
        "port_lid: 0",
        "link_layer: Ethernet",
        "GID[ 0]: ::ffff:192.0.2.1, RoCE v2",
        "GID[ 1]: fd00::1, RoCE v2",
    ] {
        assert!(words.contains(expected), "no {expected:?} in {output}");
    }
    let port = format!("/sys/class/infiniband/{DEVICE}/ports/1");
    let files = ["link_layer", "gids/1", "gid_attrs/types/1", "gid_attrs/ndevs/1"];
    let shown = site[0].run("cat").args(files.map(|file| format!("{port}/{file}"))).succeed();
    assert_eq!(shown.stdout, "Ethernet\nfd00:0000:0000:0000:0000:0000:0000:0001\nRoCE v2\neth0\n");

    ip(&site[0], "link set eth0 mtu 1500\naddress add 192.0.2.9/24 dev eth0");
    site[0].policy("reload").succeed();
    let output = site[0].run("ibv_devinfo").words("-v -d").arg(DEVICE).succeed();
    output.assert_contains("::ffff:192.0.2.9").assert_contains("1024 (3)");
    assert!(!Fabric::managed("").run("ibv_devices").succeed().stdout.contains(DEVICE));
}

#[test]
fn a_daemon_that_cannot_have_the_port_says_why() {
    let Some(hosts) = Cluster::network(2) else { return };
    let host = &hosts[0];
    let _first = serve(host, "eth0", "");
    for (config, why) in [
        ("interface = 'eth0'", "cannot take UDP port 4791 of 192.0.2.1"),
        ("interface = 'eth7'", "there is no network interface \"eth7\""),
        ("rate = '1gbit'", "[roce] needs an interface"),
        ("interface = 'eth0'\nwindow = '1 GiB'", "from 8 KiB to 2 MiB"),
        ("interface = 'eth0'\ntenants = 'nobody'", "unknown tenant \"nobody\""),
    ] {
        host.write_config(&format!("[roce]\r\n{config}"));
        let second = host.cordage().words("daemon --fabric other --config").arg(host.config_file());
        let output = second.output();
        assert!(!output.status.success(), "{output}");
        output.assert_contains(why);
    }
    host.write_config("[roce]\ninterface = 'lo'");
    host.policy("reload").output().assert_contains("restart");
}

#[test]
fn every_service_runs_on_both_families_and_every_mtu() {
    let Some(site) = Site::start("") else { return };
    for (turn, mtu) in [256, 512, 1024, 2048, 4096].into_iter().enumerate() {
        site.run(&[], &format!("ibv_rc_pingpong -c -n 20 -s 70001 -m {mtu} -g {}", turn % 2));
    }
    for gid in 0..2 {
        site.run(&[], &format!("ibv_uc_pingpong -c -n 20 -s 9000 -g {gid} -e"));
        site.run(&["--mode", "relay"], &format!("ibv_ud_pingpong -c -n 20 -s 4096 -g {gid}"));
    }
    site.run(&[], "ib_read_bw -F -n 5 -s 600000 -b -q 2");
    for host in site.iter() {
        assert!(count(host, "received_bytes") > 12_000_000);
        assert_eq!(["malformed", "bad_crc", "unsent"].map(|name| count(host, name)), [0; 3]);
    }
}

#[test]
fn the_verbs_behave_as_on_any_device() {
    const SOURCES: [&str; 2] =
        ["crates/cli/tests/c/verbs/harness", "crates/cli/tests/c/verbs/cases"];
    static CASES: CProgram = CProgram::new("verbs-cases", &SOURCES);
    let Some(site) = Site::start("") else { return };
    let cases = site[0].run(site[0].stage(CASES.path())).env("VERBS_DEVICE", DEVICE);
    let topics = "operations protection srq unreliable";
    cases.words(topics).timeout(Duration::from_secs(300)).succeed();
    assert!(count(&site[0], "received_packets") > 100);
}

#[test]
fn one_listener_serves_the_wire_and_its_own_host() {
    let Some(site) = Site::start("") else { return };
    let mut server = site[0].run("rping").words("-s -P -V -a ::").spawn();
    wait_for_listener(&site[0], &mut server);
    let ping = |host: usize, options| site[host].run("rping").words("-c -V -C 3").words(options);
    ping(0, "-a 127.0.0.1").succeed();
    assert_eq!(count(&site[0], "received_packets"), 0);
    for (host, options) in [(1, "-a 192.0.2.1"), (1, "-a fd00::1 -I fd00::2"), (0, "-a 192.0.2.1")]
    {
        let before = count(&site[0], "received_packets");
        ping(host, options).succeed();
        assert!(count(&site[0], "received_packets") > before + 10);
    }
    ping(1, "-a 192.0.2.1 -p 9").output().assert_contains("RDMA_CM_EVENT_REJECTED, error 8");
}

#[test]
fn the_daemon_disconnects_for_a_process_that_is_killed() {
    let Some(site) = Site::start("") else { return };
    let mut server = site[0].run("rping").words("-s -a 192.0.2.1").spawn();
    wait_for_listener(&site[0], &mut server);
    let mut client = site[1].run("stdbuf").words("-oL rping -c -v -a 192.0.2.1").spawn();
    client.wait_for_output("rdma-ping-3");
    client.kill();
    server.wait_for_output("DISCONNECT EVENT");
}

//! `--host` and `--devices`: several ports on one fabric directory.

use cordage_testkit::{Command, Fabric};

fn on(fabric: &Fabric, options: &str, program: &str) -> Command {
    fabric.run_with(&options.split_whitespace().collect::<Vec<_>>(), program)
}

/// What `ibv_devinfo` says of each device under one heading.
fn devinfo(fabric: &Fabric, options: &str, heading: &str) -> Vec<String> {
    let output = on(fabric, options, "ibv_devinfo").arg("-v").succeed();
    let values = output.stdout.lines().filter_map(|line| line.trim().strip_prefix(heading));
    values.map(|value| value.trim().to_owned()).collect()
}

#[test]
fn each_device_of_each_host_has_its_own_addresses_and_keeps_them() {
    let fabric = Fabric::new();
    for heading in ["port_lid:", "node_guid:", "GID[  0]:"] {
        let hosts = ["--devices 2", "--host a --devices 3", "--host b"];
        let mut all = hosts.map(|options| devinfo(&fabric, options, heading)).concat();
        assert_eq!(devinfo(&fabric, "--host A", heading), all[2..3]);
        all.sort();
        all.dedup();
        assert_eq!(all.len(), 6, "{all:?}");
    }
    let lid: u16 = devinfo(&fabric, "--host a --devices 2", "port_lid:")[1].parse().unwrap();
    let sysfs = on(&fabric, "--host a --devices 2", "cat");
    let shown = sysfs.arg("/sys/class/infiniband/cordage1/ports/1/lid").succeed();
    assert_eq!(shown.stdout.trim(), format!("{lid:#x}"));
}

#[test]
fn traffic_crosses_between_hosts_and_devices() {
    let fabric = Fabric::new();
    // Without -F, perftest fails if it is preempted while it measures the CPU's clock.
    for (program, options) in [
        ("ibv_rc_pingpong", ""),
        ("ibv_ud_pingpong", ""),
        ("ib_write_bw", "-F"),
        ("ib_read_lat", "-F"),
    ] {
        let port = fabric.free_port();
        let both = format!("-n 200 -p {port} {options}");
        let server = on(&fabric, "--host a --devices 2", program).words(&both).words("-d cordage1");
        server.serve(port, on(&fabric, "--host b", program).words(&both).arg("127.0.0.1"));
    }
    fabric.assert_carried(1200, 200 * 65536);
}

#[test]
fn the_connection_manager_finds_a_listener_on_another_host() {
    for (program, server, client) in
        [("rping", "-s -V -C 5", "-c -V -C 5 -a 127.0.0.1"), ("udaddy", "", "-s 127.0.0.1")]
    {
        let fabric = Fabric::new();
        let mut server = on(&fabric, "--host a", program).words(server).spawn();
        let listens = |_: &_| fabric.status()["processes"][0]["listeners"][0].is_object();
        server.wait_until("it listens", listens);
        let process = &fabric.status()["processes"][0];
        assert_eq!((&process["host"], &process["device"]), (&"a".into(), &"cordage0".into()));
        fabric.cordage().arg("status").succeed().assert_contains("host a, cordage0 with LID");
        on(&fabric, "--host b", program).words(client).succeed();
        server.succeed();
        fabric.assert_carried(20, 640);
    }
}

#[test]
fn bad_hosts_and_counts_are_named() {
    let fabric = Fabric::new();
    for (command, cause) in [
        (on(&fabric, "--host a/b", "true"), "letters, digits"),
        (on(&fabric, "--devices 9", "true"), "1..=8"),
        (fabric.run("true").env("CORDAGE_HOST", "a b"), "CORDAGE_HOST must be"),
    ] {
        assert!(!command.output().assert_contains(cause).status.success());
    }
}

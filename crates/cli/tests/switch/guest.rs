//! Linux's own virtio-net and AoE drivers, in an emulated machine.

use std::time::Duration;

use cordage_testkit::{Cluster, SoftRoce, Switch, repository};

#[test]
fn a_guest_has_dhcp_ping_tcp_and_a_disk_through_the_switch() {
    let Some(hosts) = Cluster::network(1) else { return };
    let Some(guest) = SoftRoce::new() else { return };
    let (host, switch) = (&hosts[0], Switch::start(&hosts[0], ""));
    let server = switch.container(1, "--mtu 9000");
    switch.command("add vm --vhost-user vm.sock --mtu 9000").succeed();
    let config =
        "interface eth0\nstart 10.0.0.50\nend 10.0.0.50\nmax_leases 1\nlease_file leases\n";
    std::fs::write(host.scratch().join("dhcp.conf"), config).unwrap();
    let start = |line: &str| server.sh(line).timeout(Duration::from_secs(600)).spawn();
    let _dhcp = start("touch leases; exec busybox udhcpd -f -a 1 dhcp.conf");
    let _iperf = [5201, 5202].map(|port| server.serve(&format!("iperf3 -s -p {port}"), port));
    let mut store = start("exec cordage block store --name a --file a.img --size 8MiB");
    store.wait_for_output("is ready");
    let mut disk = start(
        "exec cordage block serve --volume v --size 4MiB --stores a --aoe eth0 --aoe-address 1.2 \
         --store-timeout 5min",
    );
    disk.wait_for_output("serving");

    guest.stage(repository().join("crates/cli/tests/switch/machine"));
    let output = guest.run_at(&host.scratch().join("vm.sock"), "machine").succeed();
    output.assert_contains("lease of 10.0.0.50").assert_contains("AoE has kept the data");
    switch.wait_for("vm", "down");
    for counter in ["malformed", "bad_descriptors", "oversized", "spoofed"] {
        assert_eq!(switch.count("vm", counter), 0, "{counter}");
    }
    assert!(
        switch.count("vm", "sent_bytes") > 256 << 10
            && switch.count("vm", "received_bytes") > 256 << 10
    );
}

//! Policy, faults and capture on the device.

use cordage_testkit::wait_until;

use crate::site::{DEVICE, Site, count};

const TENANT: &str = "[tenant.red]\nusers = 65534\n";

#[test]
fn only_the_tenants_named_have_the_device() {
    let Some(site) = Site::start(&format!("tenants = 'RED'\n{TENANT}")) else { return };
    site[0].run("ibv_devices").succeed().assert_contains(DEVICE);
    assert!(!site[0].run_as(1234, "ibv_devices").succeed().stdout.contains(DEVICE));

    let (server, port, client) = site.commands(&[], "ibv_rc_pingpong -g 0 -e -n 1000000000");
    let mut server = server.spawn();
    server.wait_for_port(port);
    let mut client = client.spawn();
    client.wait_until("it had traffic", |_| count(&site[0], "received_packets") > 10);
    for host in site.iter() {
        host.reload(&format!("[roce]\ninterface = 'eth0'\ntenants = []\n{TENANT}"));
    }
    // One of the two may be waiting for a receive, which nothing ends.
    let failed = |it: &cordage_testkit::Process| it.stderr().contains("retry counter exceeded");
    wait_until("a request failed", || failed(&server) || failed(&client));
}

#[test]
fn a_tenants_rate_and_operations_hold_on_the_wire() {
    let reach = "reach = [{ tenant = 'self', operations = ['send', 'read'] }]";
    let config = format!("{TENANT}rate = '40 Mbit/s'\nburst = '8 KiB'\n{reach}");
    let Some(site) = Site::start(&config) else { return };
    site.run(&[], "ibv_rc_pingpong -c -g 0 -e -n 5 -s 100000");
    let counted = |host: usize, name| site[host].tenant("red")["account"][name].as_u64().unwrap();
    assert!(counted(1, "throttled") > 0 && counted(1, "bytes") >= 500_000);

    // The daemon sends a process's last acknowledgement once more when it ends.
    let is_empty = || site[1].status()["processes"].as_array().is_none_or(Vec::is_empty);
    wait_until("the client had left", is_empty);
    let before = count(&site[1], "sent_packets");
    let (server, port, client) = site.commands(&[], "ib_write_bw -F -n 5 -u 10");
    let mut server = server.spawn();
    server.wait_for_port(port);
    assert!(!client.output().status.success());
    assert!(counted(1, "denied") > 0);
    assert_eq!(count(&site[1], "sent_packets"), before);
}

#[test]
fn faults_and_capture_apply() {
    let Some(site) = Site::start("") else { return };
    // A lost last acknowledgement would fail the program, whose peer has exited by the retry.
    let options = ["--fault", "drop:op=send,every=4", "--capture", "wire.pcap"];
    site.run(&options, "ibv_rc_pingpong -c -g 0 -e -n 15 -s 3000");
    assert!(site.iter().map(|host| host.total("retries")).sum::<u64>() > 0);
    let read = site[1].plain("tshark").words("-r wire.pcap -Y infiniband.bth.opcode==0").succeed();
    assert!(read.stdout.lines().count() >= 30, "{read}");
}

//! The policy, on the switch.

use std::time::Instant;

use cordage_testkit::{Cluster, Signal, Switch, wait_until};

use crate::{ping, reaches, refused, transfer};

#[test]
fn tenants_have_their_reach_and_their_rates_through_reloads() {
    let Some(hosts) = Cluster::network(1) else { return };
    let host = &hosts[0];
    host.write_config("[device]\nrate = '40 Mbit/s'\n[tenant.a]\n[tenant.b]\n");
    let switch = Switch::start(host, "--config cordage.toml");
    let (a, b) = (switch.container(1, "--tenant a"), switch.container(2, "--tenant b"));
    let far = switch.outside(100, "");
    reaches(&b, 100);
    a.sh("ip neigh add 10.0.0.2 lladdr 02:00:00:00:00:02 dev eth0").succeed();
    wait_until("it was denied", || !ping(&a, 2, "") && switch.count("c1", "denied") > 0);

    // However slow the machine is, a limit can only be undercut.
    let within = |(port, counter), bytes_per_second: f64, traffic: &dyn Fn()| {
        let (start, before) = (Instant::now(), switch.count(port, counter));
        traffic();
        let bytes = (switch.count(port, counter) - before) as f64;
        assert!(bytes > 0.0 && bytes < bytes_per_second * (start.elapsed().as_secs_f64() + 0.1));
    };
    within(("up", "received_bytes"), 5e6, &|| transfer(&b, (&far, 100), "-n 4M"));
    host.write_config("[tenant.a]\nrate = '40 Mbit/s'\nreach = 'b'\n[tenant.b]\n");
    switch.command("reload").succeed();
    within(("c1", "sent_bytes"), 5e6, &|| transfer(&a, (&b, 2), "-n 4M"));
    assert!(switch.count("c1", "throttled") > 0 && switch.port("up")["bits_per_second"].is_null());

    host.write_config("[tenant.a]\nrate = 'fast'\n");
    refused(switch.command("reload"), "line 2");
    reaches(&b, 1);
    host.write_config("[tenant.b]\n");
    switch.process.signal(cordage_testkit::Signal::HUP);
    switch.wait_for("c1", "refused");
    assert!(!ping(&a, 100, ""));
}

#[test]
fn it_follows_the_daemons_suspensions_and_outlives_the_daemon() {
    let Some(hosts) = Cluster::network(1) else { return };
    let host = &hosts[0];
    host.write_config("[tenant.a]\n");
    host.start_daemon();
    let switch = Switch::start(host, "--config cordage.toml");
    let (a, _other) = (switch.container(1, "--tenant a"), switch.container(2, ""));
    host.policy("suspend --tenant a").succeed();
    switch.wait_for("c1", "suspended");
    assert!(!ping(&a, 2, ""));
    host.policy("resume --tenant a").succeed();
    reaches(&a, 2);
    host.kill_daemon();
    reaches(&a, 2);
    host.start_daemon();
    wait_until("it was back in the status", || host.status()["switch_ports"][1]["port"] == "c2");

    // The next daemon answers nobody.
    switch.process.signal(Signal::STOP);
    host.kill_daemon();
    host.start_daemon();
    host.with_daemon(|daemon| daemon.signal(Signal::STOP));
    switch.process.signal(Signal::CONT);
    wait_until("it had noticed", || switch.process.stderr().matches("has failed").count() == 2);
    reaches(&a, 2);
    host.with_daemon(|daemon| daemon.signal(Signal::CONT));
}

//! perftest on `cordage_roce0`, and its peers on TCP, between two network namespaces.
//!
//! Each host has one CPU, for its program, its daemon and its share of the kernel's work.

use cordage_testkit::{Cluster, Command, Fabric};

use super::{numbers, pin_daemon, pinned_pair, two_cpus};

const LARGE: u64 = 1 << 20;
const LARGE_MESSAGES: u64 = 4000;
const ROUND_TRIPS: u64 = 50_000;

/// Two hosts with jumbo frames, which a path MTU of 4,096 needs.
fn hosts() -> Cluster {
    let hosts = Cluster::network(2).expect("the suite needs root, for its network namespaces");
    for host in hosts.iter() {
        host.plain("ip").privileged().words("link set eth0 mtu 9000").succeed();
    }
    hosts
}

/// Runs a server on the first host and its client on the second, and returns what the client prints.
fn run(
    hosts: &Cluster,
    program: impl Fn(&Fabric) -> Command,
    [server, client]: [&str; 2],
) -> String {
    let port = hosts[0].free_port();
    let side = |at: usize, words| program(&hosts[at]).words(&format!("-p {port} {words}"));
    pinned_pair(side(0, server), port, side(1, client).arg(hosts.address(0))).stdout
}

fn perftest(program: &str, bytes: u64, iterations: u64, filter: Option<&str>) -> String {
    let hosts = hosts();
    for (index, host) in hosts.iter().enumerate() {
        filter.into_iter().for_each(|rules| hosts.filter(index, rules));
        host.write_config("[roce]\ninterface = 'eth0'");
        host.start_daemon();
        pin_daemon(host, <[_; 2]>::from(two_cpus())[index]);
    }
    let options = format!("-d cordage_roce0 -F -s {bytes} -n {iterations}");
    let output = run(&hosts, |host| host.run(program).words(&options), ["", ""]);
    assert!(hosts[0].status()["roce"][0]["received_bytes"].as_u64() > Some(bytes * iterations));
    if filter.is_some() {
        let count =
            |at: usize, name| hosts[at].status()["roce"][0][name].as_f64().expect("a count");
        let lost = 1.0 - count(0, "received_packets") / count(1, "sent_packets");
        assert!(lost > 0.0005, "only {lost} of the packets were lost");
    }
    output
}

pub(crate) fn write_bandwidth(filter: Option<&str>) -> f64 {
    let [_bytes, _iterations, _peak, mebibytes, _rate] =
        numbers(&perftest("ib_write_bw", LARGE, LARGE_MESSAGES, filter));
    mebibytes * f64::from(1 << 20) / 1e9
}

pub(crate) fn send_latency() -> f64 {
    let [_bytes, _iterations, _min, _max, median, _mean, _deviation, _p99, _p999] =
        numbers(&perftest("ib_send_lat", 8, ROUND_TRIPS, None));
    median
}

pub(crate) fn iperf3() -> f64 {
    let client = format!("-J -l {LARGE} -n {} -c", LARGE * LARGE_MESSAGES);
    let report = run(&hosts(), |host| host.plain("iperf3"), ["-s -1", &client]);
    let report: serde_json::Value = serde_json::from_str(&report).expect("iperf3 prints JSON");
    report["end"]["sum_received"]["bits_per_second"].as_f64().expect("iperf3 reports a rate") / 8e9
}

pub(crate) fn ucx_latency() -> f64 {
    let ucx = |host: &Fabric| {
        host.plain("ucx_perftest").env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "eth0")
    };
    let client = format!("-f -w 200 -t tag_lat -s 8 -n {ROUND_TRIPS}");
    let [_iterations, median, ..] = numbers::<8>(&run(&hosts(), ucx, ["", &client]));
    median
}

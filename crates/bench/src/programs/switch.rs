//! iperf3 between network namespaces, through three kinds of switch. Nothing is pinned.

use cordage_testkit::{Cluster, Command, Container, Fabric, Process, Switch, wait_until};
use serde_json::Value;

const SENDERS: u8 = 4;
/// In Gb/s.
const CAP: f64 = 2.0;

fn host() -> Cluster {
    Cluster::network(1).expect("this machine allows network namespaces")
}

fn shell(host: &Fabric, line: &str) -> Command {
    host.plain("sh").privileged().args(["-ec", line])
}

/// What arrived, in Gb/s.
fn received(client: Process) -> f64 {
    let report: Value = serde_json::from_str(&client.succeed().stdout).expect("iperf3 prints JSON");
    report["end"]["sum_received"]["bits_per_second"].as_f64().expect("iperf3 has a result") / 1e9
}

/// From the first container to the second, which is 10.0.0.2.
fn stream([from, to]: &[Container; 2]) -> f64 {
    let _server = to.serve("iperf3 -s -1", 5201);
    received(from.sh("exec iperf3 -c 10.0.0.2 -t 2 -J").spawn())
}

/// Two containers, each of which gets its `eth0` from `plug`.
fn pair(host: &Fabric, plug: impl Fn(u8, u32)) -> [Container; 2] {
    [1, 2].map(|number| {
        let container = Container::new(host);
        plug(number, container.id());
        container
            .sh(&format!("ip address add 10.0.0.{number}/24 dev eth0; ip link set eth0 up"))
            .succeed();
        container
    })
}

pub(crate) fn through_cordage() -> f64 {
    let hosts = host();
    let switch = Switch::start(&hosts[0], "");
    stream(&[1, 2].map(|number| switch.container(number, "")))
}

pub(crate) fn through_vde() -> f64 {
    let hosts = host();
    let line = "sleep 600 | vde_switch --sock \"$PWD/vde\" --tap t1 --tap t2";
    let _switch = shell(&hosts[0], line).spawn();
    stream(&pair(&hosts[0], |number, id| {
        let line =
            format!("ip link set t{number} down; ip link set t{number} netns {id} name eth0");
        let moved = || shell(&hosts[0], &line).output().status.success();
        wait_until("vde_switch had made its TAP device", moved);
    }))
}

pub(crate) fn through_bridge() -> f64 {
    let hosts = host();
    shell(&hosts[0], "ip link add bridge up type bridge").succeed();
    stream(&pair(&hosts[0], |number, id| {
        let line =
            format!("ip link add v{number} up master bridge type veth peer name eth0 netns {id}");
        shell(&hosts[0], &line).succeed();
    }))
}

/// Sender N has N connections, so TCP alone would give the first a tenth.
pub(crate) fn slowest_sender() -> f64 {
    let hosts = host();
    let switch = Switch::start(&hosts[0], "");
    let far = switch.outside(100, &format!("--rate {CAP}Gbit/s"));
    let senders = Vec::from_iter((1..=SENDERS).map(|number| {
        let port = 5200 + u16::from(number);
        let server = far.serve(&format!("iperf3 -s -1 -p {port}"), port);
        let client = format!("exec iperf3 -c 10.0.0.100 -p {port} -P {number} -t 3 -J");
        (switch.container(number, ""), client, server)
    }));
    let clients = Vec::from_iter(senders.iter().map(|(near, client, _)| near.sh(client).spawn()));
    clients.into_iter().map(received).fold(f64::INFINITY, f64::min)
}

/// The cap counts whole frames, and iperf3 only their payload.
pub(crate) fn equal_share() -> f64 {
    CAP / f64::from(SENDERS)
}

//! One fabric across hosts in network namespaces.

mod cards;
mod connect;
mod faults;
mod membership;
mod policy;
mod programs;
mod refusals;
mod traffic;

use cordage_testkit::{Cluster, Command, Fabric, Output, wait_until};

/// Runs a server on the first host and its client on another, and returns the client's output.
fn between(cluster: &Cluster, client: usize, program: &str, options: &str) -> Output {
    let [server, client] = [0, client].map(|index| cluster[index].run(program).words(options));
    serve(server, client.arg(cluster.address(0)))
}

/// Every network has the port of the pingpongs and of perftest to itself.
fn serve(server: Command, client: Command) -> Output {
    server.serve(18515, client).1
}

fn ping_pong(cluster: &Cluster, client: usize) {
    between(cluster, client, "ibv_rc_pingpong", "-n 20 -e -c").assert_contains("20 iters");
}

/// One of the figures of a host's trunk to another.
#[track_caller]
fn figure(host: &Fabric, other: &str, name: &str) -> u64 {
    let trunk = host.trunk(other);
    trunk[name].as_u64().unwrap_or_else(|| panic!("no {name} in {trunk:#}"))
}

#[track_caller]
fn wait_for_log(host: &Fabric, text: &str) {
    host.with_daemon(|daemon| daemon.wait_for_output(text));
}

#[track_caller]
fn wait_for_figure(host: &Fabric, other: &str, name: &str, holds: impl Fn(u64) -> bool) {
    wait_until(&format!("the trunk's {name} was right"), || holds(figure(host, other, name)));
}

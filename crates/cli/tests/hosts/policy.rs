//! Tenants' policy between hosts.

use cordage_testkit::{Cluster, Process, wait_until};

use crate::{serve, wait_for_log};

const BLUE: u32 = 70001;
const GREEN: u32 = 70002;

fn account(cluster: &Cluster, host: usize, tenant: &str, figure: &str) -> u64 {
    cluster[host].tenant(tenant)["account"][figure].as_u64().unwrap()
}

#[test]
fn reach_goes_by_tenant_and_host_and_both_hosts_have_a_say() {
    let policy = |reach: &str| {
        format!(
            "[tenant.blue]\nusers = {BLUE}\nreach = [{reach}]\n[tenant.green]\nusers = {GREEN}\nreach = {{ tenant = 'blue', operations = 'send' }}\n"
        )
    };
    let Some(cluster) = Cluster::start(3, &policy("{ tenant = 'green', host = 'h2' }")) else {
        return;
    };
    // Blue on the first host calls somebody on another.
    let pair = |user, host: usize| {
        let pingpong =
            |at: usize, user| cluster[at].run_as(user, "ibv_rc_pingpong").words("-n 10 -e");
        (pingpong(host, user), pingpong(0, BLUE).arg(cluster.address(host)))
    };
    let passes = |user, host| {
        let (server, client) = pair(user, host);
        serve(server, client).assert_contains("10 iters");
    };
    let is_denied_at = |judge: usize, user, host| {
        let (before, (server, client)) =
            (account(&cluster, judge, "blue", "denied"), pair(user, host));
        let mut server = server.spawn();
        server.wait_for_port(18515);
        client.output().assert_contains("retry counter exceeded");
        assert!(account(&cluster, judge, "blue", "denied") > before);
    };
    passes(BLUE, 2);
    passes(GREEN, 1);
    is_denied_at(0, GREEN, 2);
    cluster[1].reload(&cluster.config(1, &policy("{ tenant = 'self', host = 'local' }")));
    is_denied_at(1, BLUE, 1);

    cluster[2].reload(&cluster.config(2, &format!("[tenant.teal]\nusers = {BLUE}\nreach = '*'\n")));
    let (server, client) = pair(BLUE, 2);
    let mut server = server.spawn();
    server.wait_for_port(18515);
    client.output().assert_contains("retry counter exceeded");
    wait_for_log(&cluster[0], "refused a process of the tenant \"teal\" on host h3");
}

#[test]
fn weights_divide_the_way_out_and_a_tenants_rate_holds_across_hosts() {
    let policy = |blue: &str| {
        format!(
            "rate = '40 Mbit/s'\n[tenant.blue]\nusers = {BLUE}\n{blue}\n[tenant.green]\nusers = {GREEN}\n"
        )
    };
    let Some(cluster) = Cluster::start(2, &policy("weight = 3")) else { return };
    let flood = |user, port: u16| -> [Process; 2] {
        let options = format!("-s 262144 -n 1000000 -e -p {port} -F");
        let mut server = cluster[1].run_as(user, "ib_send_bw").words(&options).spawn();
        server.wait_for_port(port);
        [
            server,
            cluster[0].run_as(user, "ib_send_bw").words(&options).arg(cluster.address(1)).spawn(),
        ]
    };
    let _floods = [flood(BLUE, 18001), flood(GREEN, 18002)];
    // A sender that the machine leaves waiting spoils a window, so the next is tried.
    let wait_for_ratio = |range: std::ops::Range<f64>| {
        let sent = || {
            let tenants = &cluster[0].status()["tenants"];
            [0, 1].map(|at| tenants[at]["account"]["bytes"].as_f64().unwrap())
        };
        let mut start = sent();
        wait_until(&format!("blue's part over green's was in {range:?}"), || {
            let [blue, green] = {
                let now = sent();
                [0, 1].map(|at| now[at] - start[at])
            };
            let is_whole = blue + green > 2e6;
            start = if is_whole { sent() } else { start };
            is_whole && range.contains(&(blue / green))
        });
    };
    wait_for_ratio(2.7..3.3);
    cluster[0].reload(&cluster.config(0, &policy("priority = 'latency'")));
    wait_for_ratio(12.0..30.0);
    cluster[0].reload(&cluster.config(0, &policy("priority = 'latency'\nrate = '8 Mbit/s'")));
    wait_for_ratio(0.2..0.3);
    assert!(account(&cluster, 0, "blue", "throttled") > 0);
}

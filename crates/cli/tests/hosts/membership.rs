//! Making a cluster, and hosts that come and go.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cordage_testkit::{Cluster, Fabric, Process, Signal, have_program, skip, wait_until};

use crate::traffic::Stream;
use crate::{between, figure, ping_pong, wait_for_log};

const LIFETIME: Duration = Duration::from_secs(600);

/// Runs `cordage cluster init` and `add` for these names and hosts, and returns the directory.
pub fn make_cluster(
    cluster: &Cluster,
    name: &str,
    options: &str,
    hosts: &[(&str, usize)],
) -> PathBuf {
    for (place, (host, index)) in hosts.iter().enumerate() {
        let action = if place == 0 { format!("init {options}") } else { "add".into() };
        let words = format!("cluster {action} --dir {name} {host} {}", cluster.address(*index));
        cluster[0].cordage().words(&words).succeed().assert_contains("cordage daemon --config");
    }
    cluster[0].scratch().join(name)
}

/// Starts a daemon as `nobody`, from a folder that `cordage cluster` has made.
pub fn start_unprivileged(host: &Fabric, folder: &Path) -> Process {
    let command = host.cordage().words("daemon --config").arg(folder.join("cordage.toml"));
    let mut daemon = command.timeout(LIFETIME).spawn();
    daemon.wait_for_output("serving");
    daemon
}

#[test]
fn two_commands_make_a_cluster_with_tls_that_needs_no_root() {
    let Some(cluster) = Cluster::network(2) else { return };
    let directory = make_cluster(&cluster, "made", "", &[("Alpha", 0), ("beta.example", 1)]);
    for (words, why) in [
        ("init --dir made gamma 192.0.2.9", "is not empty"),
        ("add --dir made ALPHA 192.0.2.9", "the name alpha already belongs to host alpha"),
        (
            "add --dir made gamma 192.0.2.2",
            "the address 192.0.2.2:7470 already belongs to host beta",
        ),
        ("add --dir made gamma 192.0.2.9 --lid 2", "LID 2 already belongs"),
        ("add --dir made ../gamma 192.0.2.9", "cannot name a host"),
        ("add gamma 192.0.2.9", "`cordage cluster init` starts one"),
    ] {
        cluster[0].cordage().arg("cluster").words(words).output().assert_contains(why);
    }
    let _daemons = [(0, "alpha"), (1, "beta.example")]
        .map(|(at, name)| start_unprivileged(&cluster[at], &directory.join(name)));
    cluster.wait_for_trunks();
    between(&cluster, 1, "ibv_rc_pingpong", "-n 20 -s 500000 -e -c").assert_contains("20 iters");
    assert_eq!(cluster[1].trunk("alpha")["carrier"], "tls");
    assert!(figure(&cluster[1], "alpha", "sent_bytes") >= 20 * 500_000);
    cluster[1].run("ibv_devinfo").succeed().assert_contains("port_lid:\t\t2");
    cluster[1].cordage().arg("status").succeed().assert_contains("192.0.2.1:7470");
}

#[test]
fn a_daemon_without_a_cluster_listens_on_no_address() {
    let Some(cluster) = Cluster::network(1) else { return };
    cluster[0].write_config("");
    cluster[0].start_daemon();
    assert_eq!(cluster[0].plain("ss").arg("-Htuln").succeed().stdout, "");
    cluster[0].write_config(&cluster.config(0, ""));
    cluster[0].policy("reload").output().assert_contains("cannot change without a restart");
}

#[test]
fn hosts_join_and_leave_by_a_reload_while_others_run() {
    let Some(cluster) = Cluster::network(3) else { return };
    let without_third = |index| {
        cluster.config(index, "").replace("[host.h3]\nlid = 3\naddress = '192.0.2.3'\n", "")
    };
    for index in 0..2 {
        cluster[index].write_config(&without_third(index));
        cluster[index].start_daemon();
    }
    cluster[0].wait_for_trunks(1);
    let stream = Stream::start(&cluster, 17);
    (0..2).for_each(|index| cluster[index].reload(&cluster.config(index, "")));
    cluster[2].write_config(&cluster.config(2, ""));
    cluster[2].start_daemon();
    cluster.wait_for_trunks();
    ping_pong(&cluster, 2);
    cluster[0].reload(&without_third(0));
    wait_for_log(&cluster[0], "host h3 has left the cluster");
    cluster[2].wait_for_trunks(1);
    stream.finish();
    assert_eq!(figure(&cluster[0], "h2", "connects"), 1);
}

#[test]
fn etcd_assigns_lids_and_standing_traffic_survives_its_loss() {
    if !have_program("etcd") {
        return skip("the test needs etcd");
    }
    let Some(cluster) = Cluster::network(4) else { return };
    let url = format!("http://{}:2379", cluster.address(3));
    let start_etcd = || {
        let options =
            format!("--listen-client-urls {url} --advertise-client-urls {url} --data-dir etcd");
        let etcd = cluster[3]
            .plain("etcd")
            .words(&options)
            .words("--heartbeat-interval 10 --election-timeout 100");
        etcd.timeout(LIFETIME).spawn()
    };
    let write = |index: usize, name: &str, lid: &str| {
        cluster[index].write_config(&format!(
            "[cluster]\nname = '{name}'\nsecurity = 'plain'\ntimeout = '60 s'\netcd.servers = ['http://192.0.2.4:1', '{url}']\n\
             [host.{name}]\naddress = '{}'\n{lid}",
            cluster.address(index)
        ));
    };
    let etcd = start_etcd();
    for (index, name) in ["h1", "h2"].into_iter().enumerate() {
        write(index, name, "");
        cluster[index].start_daemon();
        wait_for_log(&cluster[index], &format!("this is host {name} with LID {}", index + 1));
    }
    cluster[0].wait_for_trunks(1);
    let mut stream = Stream::start(&cluster, 17);

    write(2, "h3", "lid = 2");
    let daemon = cluster[2].cordage().words("daemon --config").arg(cluster[2].config_file());
    daemon
        .privileged()
        .output()
        .assert_contains("duplicate LID: in etcd, LID 2 belongs to host \"h2\"");
    write(2, "h3", "");
    cluster[2].start_daemon();
    cluster[2].wait_for_trunks(2);
    let third = cluster[2].take_daemon();
    third.signal(Signal::TERM);
    third.succeed();
    wait_until("the third host had left", || cluster[0].hosts().len() == 1);

    etcd.kill();
    wait_for_log(&cluster[0], "going on with the hosts that are known, without etcd");
    stream.wait_for_progress();
    ping_pong(&cluster, 1);
    let _etcd = start_etcd();
    cluster[2].start_daemon();
    wait_for_log(&cluster[2], "this is host h3 with LID 3");
    cluster[2].wait_for_trunks(2);
    ping_pong(&cluster, 2);
    stream.finish();
    assert_eq!(figure(&cluster[0], "h2", "connects"), 1);
}

#[test]
fn hosts_with_ipv6_addresses_meet_in_an_etcd_that_asks_for_certificates() {
    if !have_program("etcd") {
        return skip("the test needs etcd");
    }
    let Some(cluster) = Cluster::network(2) else { return };
    for (host, number) in cluster.iter().zip(1..) {
        let words = format!("address add fd00::{number}/64 dev eth0 nodad");
        host.plain("ip").privileged().words(&words).succeed();
    }
    let made = make_cluster(&cluster, "made", "", &[("h1", 0), ("h2", 1)]);
    let signer = std::fs::read_to_string(made.join("authority.key")).unwrap();
    let own = cordage_trunk::certificates::new_host(&signer, &cluster.address(0)).unwrap();
    for (name, text) in [("etcd.pem", own.certificate), ("etcd.key", own.key)] {
        cluster[0].plain("tee").arg(name).input(text).succeed();
    }
    let file = |host: &str, name: &str| made.join(host).join(name).display().to_string();
    let credentials = |host: &str, prefix: &str| {
        let [authority, certificate, key] =
            ["authority.pem", "host.pem", "host.key"].map(|name| file(host, name));
        format!(
            "{prefix}authority = '{authority}'\n{prefix}certificate = '{certificate}'\n{prefix}key = '{key}'\n"
        )
    };
    let url = "https://192.0.2.1:2379";
    let etcd = cluster[0]
        .plain("etcd")
        .words(&format!("--listen-client-urls {url} --advertise-client-urls {url} --data-dir etcd"))
        .words("--heartbeat-interval 10 --election-timeout 100 --client-cert-auth")
        .args(["--trusted-ca-file", &file("h1", "authority.pem")])
        .words("--cert-file etcd.pem --key-file etcd.key");
    let _etcd = etcd.timeout(LIFETIME).spawn();
    for (index, name) in ["h1", "h2"].into_iter().enumerate() {
        cluster[index].write_config(&format!(
            "[cluster]\nname = '{name}'\ntimeout = '60 s'\n{}etcd.servers = ['{url}']\n{}[host.{name}]\naddress = 'fd00::{}'\n",
            credentials(name, ""),
            credentials(name, "etcd."),
            index + 1
        ));
        cluster[index].start_daemon();
    }
    cluster.wait_for_trunks();
    assert_eq!(cluster[0].hosts()[0]["address"], "[fd00::2]:7470");
    between(&cluster, 1, "ibv_rc_pingpong", "-n 10 -s 500000 -e -c").assert_contains("10 iters");
}

#[test]
fn thirty_two_hosts_form_a_fabric() {
    let Some(cluster) = Cluster::start(32, "") else { return };
    let pairs = (0..16).map(|index| {
        let [server, client] =
            [index, 31 - index].map(|at| cluster[at].run("ibv_rc_pingpong").words("-n 10 -e -c"));
        let mut server = server.spawn();
        server.wait_for_port(18515);
        [server, client.arg(cluster.address(index)).spawn()]
    });
    for process in pairs.collect::<Vec<_>>().into_iter().flatten() {
        process.succeed().assert_contains("10 iters");
    }
}

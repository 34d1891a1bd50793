//! Stock programs and the verbs cases, with their two sides on different hosts.

use std::time::Duration;

use cordage_testkit::{CProgram, Cluster, Command, Fabric, Mode, Process, hpcc, wait_until};

use crate::traffic::cases;
use crate::{between, figure};

static CASES: CProgram = CProgram::new(
    "hosts-cases",
    &["crates/cli/tests/c/verbs/harness", "crates/cli/tests/c/verbs/cases"],
);

#[test]
fn every_type_of_queue_pair_crosses_in_every_mode() {
    for mode in [Mode::Direct, Mode::Relay, Mode::Gate] {
        let Some(cluster) = Cluster::start_in(2, mode) else { return };
        for kind in ["rc", "uc", "ud", "srq"] {
            let program = format!("ibv_{kind}_pingpong");
            between(&cluster, 1, &program, "-n 100 -s 2000 -e -c").assert_contains("100 iters");
        }
        between(&cluster, 1, "ibv_xsrq_pingpong", "-n 100 -s 2000").assert_contains("success");
        assert!(figure(&cluster[0], "h2", "sent_bytes") >= 5 * 100 * 2000);
    }
}

#[test]
fn the_verbs_cases_pass_between_hosts() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    cases(&cluster, &CASES)
        .words("--cold operations protection unreliable srq retries peers sizes")
        .succeed();
    assert!(figure(&cluster[0], "h2", "moves") > 0);
}

/// Starts a server of the connection manager's, and waits until it listens.
fn listening(host: &Fabric, server: Command) -> Process {
    let mut server = server.spawn();
    server.wait_until("it listened", |_| host.status()["processes"][0]["listeners"][0].is_object());
    server
}

#[test]
fn the_connection_manager_crosses() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    let (here, there) = (cluster.address(0), cluster.address(1));
    for (program, server, client) in [
        ("rping", "-s -V -C 10".to_owned(), format!("-c -V -C 10 -S 60 -a {there}")),
        ("ucmatose", "-c 4".to_owned(), format!("-c 4 -s {there}")),
        ("udaddy", format!("-b {there}"), format!("-b {here} -s {there}")),
    ] {
        let server = listening(&cluster[1], cluster[1].run(program).words(&server));
        cluster[0].run(program).words(&client).succeed();
        server.succeed();
    }
    // The port is this host's too, and that listener must not be taken for the other host's.
    let _local = listening(&cluster[0], cluster[0].run("rping").arg("-s"));
    let ping = |address: &str| cluster[0].run("rping").words("-c -C 1 -a").arg(address).output();
    ping(&there).assert_contains("RDMA_CM_EVENT_REJECTED, error 8");
    ping("192.0.2.99").assert_contains("ADDR_ERROR");
}

#[test]
fn plain_trunks_and_the_connection_manager_run_on_ipv6() {
    let Some(cluster) = Cluster::network(2) else { return };
    for (index, host) in cluster.iter().enumerate() {
        let words = format!("address add fd00::{}/64 dev eth0 nodad", index + 1);
        host.plain("ip").privileged().words(&words).succeed();
        host.write_config(&cluster.config(index, "").replace("192.0.2.", "fd00::"));
        host.start_daemon();
    }
    cluster.wait_for_trunks();
    let server = listening(&cluster[1], cluster[1].run("rping").words("-s -V -C 10 -a ::"));
    cluster[0].run("rping").words("-c -V -C 10 -a fd00::2").succeed();
    server.succeed();
    assert!(figure(&cluster[0], "h2", "sent_frames") >= 10);
}

#[test]
fn a_multicast_reaches_every_host_that_has_joined() {
    let Some(cluster) = Cluster::start(4, "") else { return };
    let mckey = |index: usize| {
        let options = format!("mckey -m 239.1.2.3 -C 5 -b {}", cluster.address(index));
        cluster[index].run("stdbuf").arg("-oL").words(&options)
    };
    let mut receivers = [1, 2].map(|index| mckey(index).spawn());
    receivers.iter_mut().for_each(|receiver| receiver.wait_for_output("joined"));
    let peers = || {
        cluster[0].hosts().iter().map(|host| host["peers"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    wait_until("the sender's host knew the members", || peers() == [1, 1, 0]);
    mckey(0).arg("-s").succeed();
    for receiver in receivers {
        receiver.succeed().assert_contains("test complete");
    }
    assert_eq!(["h2", "h3", "h4"].map(|host| figure(&cluster[0], host, "sent_frames")), [5, 5, 0]);
}

#[test]
fn hpcc_runs_on_ucx_across_four_hosts() {
    let Some(cluster) = Cluster::start(4, "") else { return };
    hpcc::prepare(&cluster[0], 160, [2, 2]);
    let hosts: Vec<_> = (0..4).map(|index| cluster.address(index)).collect();
    let options = "--allow-run-as-root --mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self --mca btl self \
                   --mca plm_rsh_no_tree_spawn 1 --leave-session-attached --bind-to none -np 4";
    let mpirun =
        cluster[0].run("mpirun").privileged().words(options).args(["--host", &hosts.join(",")]);
    let mpirun = mpirun.words("--mca plm_rsh_agent").arg(cluster.remote_shell()).arg("hpcc");
    mpirun.timeout(Duration::from_secs(600)).succeed();
    assert!(hpcc::assert_passed(&cluster[0]).contains("\nCommWorldProcs=4\n"));
    for (index, host) in cluster.iter().enumerate() {
        // The ring test alone has every rank send messages of 2,000,000 bytes to its neighbours.
        assert!(figure(host, &format!("h{}", (index + 1) % 4 + 1), "sent_bytes") > 2_000_000);
    }
}

//! The stock programs of ibverbs-utils.

use cordage_testkit::{Fabric, Setup};

#[test]
fn devices_lists_the_device() {
    Fabric::new().run("ibv_devices").succeed().assert_contains("cordage0");
}

#[test]
fn devinfo_shows_an_active_infiniband_port() {
    let output = Fabric::new().run("ibv_devinfo").words("-v -d cordage0").succeed();
    let words = output.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "hca_id: cordage0",
        "state: PORT_ACTIVE",
        "active_mtu: 4096",
        "link_layer: InfiniBand",
        "GID[ 0]: fe80:",
    ] {
        assert!(words.contains(expected), "no {expected:?} in {output}");
    }
    assert_eq!(output.stderr, "");
}

const ITERATIONS: u64 = 1000;

/// Runs a ping-pong program that checks its data, polling and then sleeping on events.
fn pingpong(setup: Setup, program: &str, bytes: u64) {
    for waiting in ["", "-e"] {
        let Some(fabric) = setup.start() else { return };
        let port = fabric.free_port();
        let options = format!("-d cordage0 -c -s {bytes} -n {ITERATIONS} -p {port} {waiting}");
        let server = fabric.run(program).words(&options);
        let (server, client) = server.clone().serve(port, server.arg("127.0.0.1"));
        for side in [server, client] {
            side.assert_contains(&format!("{ITERATIONS} iters"));
            // Damaged data is reported, but does not change the exit status.
            assert!(!side.stdout.contains("invalid data"), "{side}");
        }
        fabric.assert_carried(2 * ITERATIONS, 2 * ITERATIONS * bytes);
    }
}

#[test]
fn rc_pingpong() {
    pingpong(Setup::default(), "ibv_rc_pingpong", 65536);
}

#[test]
fn rc_pingpong_in_a_container() {
    pingpong(Setup::default().container(), "ibv_rc_pingpong", 65536);
}

#[test]
fn uc_pingpong() {
    pingpong(Setup::default(), "ibv_uc_pingpong", 65536);
}

#[test]
fn ud_pingpong() {
    pingpong(Setup::default(), "ibv_ud_pingpong", 2048);
}

#[test]
fn srq_pingpong() {
    pingpong(Setup::default(), "ibv_srq_pingpong", 16384);
}

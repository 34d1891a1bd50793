//! The programs of rdmacm-utils, and perftest through the connection manager.

use cordage_testkit::{Command, Fabric, Output, Process};

/// Starts a server and waits until it listens. Its ports are the fabric's own, so any will do.
fn listening(fabric: &Fabric, server: Command) -> Process {
    let mut server = server.spawn();
    server
        .wait_until("it listens", |_| fabric.status()["processes"][0]["listeners"][0].is_object());
    server
}

/// Runs `program` with `both`, as a server and as a client, each with its own options.
fn pair(program: &str, both: &str, server: &str, client: &str) -> (Fabric, Output) {
    let fabric = Fabric::new();
    let program = fabric.run(program).words(both);
    let server = listening(&fabric, program.clone().words(server));
    let output = program.words(client).succeed();
    server.succeed();
    (fabric, output)
}

#[test]
fn rping() {
    for options in ["-a 127.0.0.1", "-a ::1 -S 65535", "-a 127.0.0.1 -q"] {
        let (fabric, client) = pair("rping", &format!("-V -C 20 {options}"), "-s", "-c -v");
        client.assert_contains("ping data: rdma-ping-19");
        fabric.assert_carried(20 * 6, 20 * 2 * 64);
    }
}

#[test]
fn rping_serves_one_client_after_another() {
    let fabric = Fabric::new();
    let _server = listening(&fabric, fabric.run("rping").words("-s -P -V"));
    let listener = serde_json::json!({"space": "TCP", "address": "0.0.0.0", "port": 7174});
    assert_eq!(fabric.status()["processes"][0]["listeners"][0], listener);
    fabric.cordage().arg("status").succeed().assert_contains("listens on 0.0.0.0 port 7174");
    for _ in 0..5 {
        fabric.run("rping").words("-c -V -C 3 -a 127.0.0.1").succeed();
    }
    fabric.assert_carried(5 * 3 * 6, 1);
}

#[test]
fn ucmatose() {
    for options in ["", "-m -t 32 -a 15", "-P ib"] {
        let (fabric, client) = pair("ucmatose", &format!("-c 16 {options}"), "", "-s 127.0.0.1");
        client.assert_contains("return status 0");
        fabric.assert_carried(16 * 20, 16 * 20 * 100);
    }
}

#[test]
fn udaddy() {
    for options in ["", "-P ipoib"] {
        let (fabric, client) = pair("udaddy", &format!("-c 4 {options}"), "", "-s 127.0.0.1");
        client.assert_contains("return status 0");
        fabric.assert_carried(4 * 20, 4 * 20 * 100);
    }
}

#[test]
fn mckey() {
    let fabric = Fabric::new();
    let mckey = fabric.run("stdbuf").words("-oL mckey -m 239.1.2.3");
    let mut receivers = ["", "-b 127.0.0.1"].map(|options| mckey.clone().words(options).spawn());
    receivers.iter_mut().for_each(|receiver| receiver.wait_for_output("receiving data transfers"));
    mckey.words("-s -o").succeed();
    for receiver in receivers {
        receiver.succeed().assert_contains("data transfers complete");
    }
    assert_eq!(fabric.total("messages_received"), 2 * 10);
}

#[test]
fn rstream() {
    // A client that polls takes it for an error if the server's last bytes and its shutdown come together.
    for (options, server) in [("-S 64", ""), ("-S 1000000 -T b", ""), ("-S 4096 -k 1", "-T a")] {
        let (fabric, client) =
            pair("rstream", &format!("-T v -I 4 -C 5 {options}"), server, "-s 127.0.0.1");
        client.assert_contains("custom");
        fabric.assert_carried(40, 40 * 64);
    }
}

#[test]
fn riostream() {
    let (fabric, _) = pair("riostream", "-T v -I 4 -C 5 -S 65536", "", "-s 127.0.0.1");
    fabric.assert_carried(40, 40 * 65536);
}

#[test]
fn the_rsockets_preload_carries_a_plain_sockets_program() {
    let fabric = Fabric::new();
    let preload = format!("/usr/lib/{}-linux-gnu/rsocket/librspreload.so", std::env::consts::ARCH);
    let rstream =
        fabric.run("rstream").env("LD_PRELOAD", preload).words("-T s -T b -T v -I 4 -C 5 -S 4096");
    let server = listening(&fabric, rstream.clone());
    rstream.words("-s 127.0.0.1").succeed();
    server.succeed();
    fabric.assert_carried(40, 40 * 4096);
}

#[test]
fn rdma_client() {
    let (fabric, client) = pair("env", "", "rdma_server", "rdma_client");
    client.assert_contains("rdma_client: end 0");
    fabric.assert_carried(2, 32);
}

#[test]
fn rdma_xclient_over_xrc() {
    let (fabric, client) = pair("env", "", "rdma_xserver -c x", "rdma_xclient -c x");
    client.assert_contains("end 0");
    fabric.assert_carried(1, 16);
}

/// Makes a test of each perftest program with `-R`.
macro_rules! perftest {
    ($($program:ident: $options:literal,)*) => {
        $(#[test]
        fn $program() {
            let both = concat!("-R -F -n 20 ", $options);
            let (fabric, client) = pair(stringify!($program), both, "", "127.0.0.1");
            client.assert_contains("rdma_cm QPs\t : ON");
            fabric.assert_carried(20, 20 * 2);
        })*
    };
}

perftest! {
    ib_send_lat: "-e",
    ib_write_lat: "",
    ib_read_lat: "",
    ib_atomic_lat: "",
    ib_send_bw: "-b",
    ib_write_bw: "-q 8",
    ib_read_bw: "-a",
    ib_atomic_bw: "",
}

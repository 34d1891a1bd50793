//! `ibv_xsrq_pingpong`, whose processes all share one XRC domain through `/tmp/xrc_domain`.

use cordage_testkit::{Command, Fabric};

use super::on_a_fabric;

const ROUNDS: u64 = 100;
const BYTES: u64 = 8192;

pub fn pingpong(fabric: &Fabric, program: Command, clients: u64) {
    let port = fabric.free_port();
    let program = program.words(&format!("-d cordage0 -n {ROUNDS} -s {BYTES} -p {port}"));
    let mut server = program.clone().words(&format!("-c {clients}")).spawn();
    server.wait_for_port(port);
    let started: Vec<_> = (0..clients).map(|_| program.clone().arg("127.0.0.1").spawn()).collect();
    for process in started.into_iter().chain([server]) {
        process.succeed().assert_contains("success");
    }
    // Nobody waits for the completion of a last message.
    let messages = 2 * clients * (ROUNDS - 1);
    fabric.assert_carried(messages, messages * BYTES);
}

#[test]
fn one_client() {
    on_a_fabric(|fabric| pingpong(fabric, fabric.run("ibv_xsrq_pingpong"), 1));
}

#[test]
fn several_clients() {
    on_a_fabric(|fabric| pingpong(fabric, fabric.run("ibv_xsrq_pingpong"), 3));
}

#[test]
fn several_clients_sleeping_on_events() {
    on_a_fabric(|fabric| pingpong(fabric, fabric.run("ibv_xsrq_pingpong").arg("-e"), 3));
}

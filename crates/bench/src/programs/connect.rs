//! The programs that time connections: `crates/fabric/examples/timing`, `crates/bench/c/cm-connect.c`
//! and the key-value example.

use std::path::PathBuf;
use std::sync::LazyLock;

use cordage_testkit::{CProgram, Command, Fabric};

use super::numbers;

static TIMING: LazyLock<PathBuf> = LazyLock::new(|| super::example("timing"));
static KEY_VALUE: LazyLock<PathBuf> = LazyLock::new(|| super::example("key-value"));
static CM_CONNECT: CProgram = CProgram::new("cm-connect", &["crates/bench/c/cm-connect.c"]);

const RECORDS: u64 = 100_000;
const CLIENTS: usize = 2;

/// What `timing` prints for these words.
pub(crate) fn timing(words: &str) -> f64 {
    let fabric = Fabric::embedded();
    numbers::<1>(&fabric.plain(fabric.stage(&*TIMING)).words(words).succeed().stdout)[0]
}

/// The microseconds of one connection, by `rdma` or `tcp`.
pub(crate) fn cm_connect(kind: &str) -> f64 {
    let fabric = Fabric::embedded();
    let program = fabric.stage(CM_CONNECT.path());
    let command = if kind == "tcp" { fabric.plain(program) } else { fabric.run(program) };
    numbers::<1>(&command.words(&format!("{kind} 3000 {}", fabric.free_port())).succeed().stdout)[0]
}

/// The thousands of reads a second of all clients together, each of which makes `count`.
fn ycsb_c(client: Command, count: u64) -> f64 {
    client.clone().words(&format!("load {RECORDS}")).succeed();
    let run = client.words(&format!("c {RECORDS} {count}"));
    let rates = [(); CLIENTS]
        .map(|()| run.clone().spawn())
        .map(|client| numbers::<1>(&client.succeed().stdout.replace("operations a second", ""))[0]);
    // Whoever is left alone at the end gets no credit for that.
    rates.into_iter().fold(f64::INFINITY, f64::min) * CLIENTS as f64 / 1e3
}

pub(crate) fn key_value() -> f64 {
    let fabric = Fabric::embedded();
    let program = fabric.plain(fabric.stage(&*KEY_VALUE));
    let mut node = program.clone().words("node table").spawn();
    node.wait_for_output("serving");
    ycsb_c(program.arg("table"), 400_000)
}

pub(crate) fn redis() -> f64 {
    let fabric = Fabric::embedded();
    let port = fabric.free_port();
    let server = fabric.plain("redis-server").args(["--save", "", "--bind", "127.0.0.1", "--port"]);
    let mut server = server.arg(port.to_string()).spawn();
    server.wait_for_port(port);
    ycsb_c(fabric.plain(fabric.stage(&*TIMING)).words(&format!("redis {port}")), 40_000)
}

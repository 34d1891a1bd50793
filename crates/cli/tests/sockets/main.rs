//! `cordage run --sockets`, with real programs.

mod behaviours;
mod cpython;
mod fabric;
mod paths;
mod programs;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use cordage_testkit::{CProgram, Command, Fabric, repository};
use serde_json::Value;

static CASES: CProgram = CProgram::new("socket-cases", &["crates/cli/tests/c/sockets"]);
/// The system's, which has the test suite beside it.
const PYTHON: &str = "/usr/bin/python3";

fn run(fabric: &Fabric, program: impl AsRef<OsStr>) -> Command {
    // Programs that take turns are dozens of times slower on a crowded machine.
    fabric.run_with(&["--sockets"], program).timeout(Duration::from_secs(300))
}

/// Has each connection look for its channel when it is first used.
fn eager(command: Command) -> Command {
    command.env("CORDAGE_SOCKETS_AFTER", "0")
}

fn script(fabric: &Fabric, name: &str) -> PathBuf {
    fabric.stage(repository().join("crates/cli/tests/sockets").join(name))
}

/// How many connections have been accelerated, and the bytes that went past TCP.
#[track_caller]
fn totals(fabric: &Fabric) -> (u64, u64) {
    let status = fabric.status();
    let total = |name| status["socket_totals"][0][name].as_u64().expect("a total");
    (total("accelerated"), total("carried_bytes"))
}

/// Small messages to a reader that sleeps go by TCP, so under load only bulk is sure to be carried.
#[track_caller]
fn assert_accelerated(fabric: &Fabric, connections: u64, bytes: u64) {
    let totals = totals(fabric);
    assert!(totals.0 >= connections && totals.1 >= bytes, "{totals:?} in {:#}", fabric.status());
}

/// The open ends of the connections to a port.
fn ends(fabric: &Fabric, port: u16) -> Vec<Value> {
    let mut all = fabric.status()["sockets"].as_array().cloned().unwrap_or_default();
    let has_port = |address: &Value| address.as_str().unwrap().ends_with(&format!(":{port}"));
    all.retain(|end| has_port(&end["local"]) || has_port(&end["remote"]));
    all
}

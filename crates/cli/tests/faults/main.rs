//! Fault rules and captures, with real programs.

mod capture;
mod cluster;
mod commands;
mod connections;
mod tenants;
mod tutorial;

use std::path::Path;

use cordage_testkit::{CProgram, Command, Fabric, Mode, Process, Setup};
use serde_json::Value;

static CASES: CProgram = CProgram::new(
    "fault-cases",
    &["crates/cli/tests/c/verbs/harness", "crates/cli/tests/c/faults"],
);

fn run_cases(fabric: &Fabric, topics: &str) {
    let cases = fabric.run(fabric.stage(CASES.path())).words(topics);
    cases.timeout(std::time::Duration::from_secs(300)).succeed();
}

#[test]
fn calls_and_completions() {
    run_cases(&Fabric::embedded(), "calls");
}

#[test]
fn frames() {
    run_cases(&Fabric::embedded(), "frames");
}

#[test]
fn ports_and_kills() {
    run_cases(&Fabric::embedded(), "state");
}

#[test]
fn through_the_relay() {
    let Some(fabric) = Setup::default().start_in(Mode::Relay) else { return };
    run_cases(&fabric, "frames state");
}

#[test]
fn through_gates() {
    let Some(fabric) = Setup::default().start_in(Mode::Gate) else { return };
    run_cases(&fabric, "frames");
}

/// `cordage fault` with these words.
fn fault(fabric: &Fabric, words: &str) -> Command {
    fabric.cordage().arg("fault").words(words)
}

/// The rules that `cordage fault list` shows to whoever runs `list`.
fn rules(list: Command) -> Vec<Value> {
    let listed: Value = serde_json::from_str(&list.arg("--json").succeed().stdout).unwrap();
    listed["rules"].as_array().unwrap().clone()
}

/// Starts a server, and waits until it has a port of the connection manager.
fn listening(fabric: &Fabric, server: Command) -> Process {
    let mut server = server.spawn();
    server.wait_until("it listens", |server| {
        let status = fabric.status();
        let mut processes = status["processes"].as_array().into_iter().flatten();
        processes.any(|it| it["pid"] == server.id() && it["listeners"][0].is_object())
    });
    server
}

/// These fields of each packet, as tshark decodes them. No packet may be malformed.
fn decode(file: &Path, fields: &str) -> Vec<Vec<String>> {
    let fields = ["_ws.malformed", "frame.protocols"].into_iter().chain(fields.split(' '));
    // Left to guess, it takes some payloads for those of other protocols.
    let tshark = Command::host("tshark").words("-n -T fields --disable-protocol eth -r").arg(file);
    let output = tshark.args(fields.flat_map(|field| ["-e", field])).succeed();
    let row = |line: &str| {
        let row: Vec<_> = line.split('\t').map(str::to_owned).collect();
        assert!(row[0].is_empty() && row[1].contains("infiniband"), "{line}");
        row[2..].to_vec()
    };
    output.stdout.lines().map(row).collect()
}

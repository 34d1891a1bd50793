//! `cordage tier`, as an unprivileged user who has `CAP_SYS_PTRACE`.

mod faults;
mod memory;

use cordage_testkit::{CProgram, Command, Fabric, Process, is_root, skip};
use serde_json::Value;

static TIERED: CProgram = CProgram::new("tiered", &["crates/cli/tests/c/tier"]);

const MIB: u64 = 1 << 20;
/// Everything leaves as soon as it is seen, used or not.
const EAGER: &str = "--policy clock --scan 4ms --budget 4KiB";
/// Only what is unused leaves.
const QUICK: &str = "--scan 10ms --longest-scan 40ms";

/// Whether tiering can be tested here. If not, the test has been skipped.
fn can_tier(fabric: &Fabric) -> bool {
    let trial =
        is_root().then(|| tier(fabric, "--to file:trial --policy clock").arg("true").output());
    match trial {
        None => skip("granting CAP_SYS_PTRACE takes root"),
        Some(trial) if trial.stderr.contains("tiering needs") => skip(&trial.stderr),
        Some(_) => return true,
    }
    false
}

fn fabric() -> Option<Fabric> {
    Some(Fabric::embedded()).filter(can_tier)
}

fn tier(fabric: &Fabric, options: &str) -> Command {
    fabric.cordage_with_ptrace().words("tier run").words(options).arg("--")
}

fn case(fabric: &Fabric, options: &str, words: &str) -> Command {
    tier(fabric, options).arg(fabric.stage(TIERED.path())).words(words)
}

fn lend(fabric: &Fabric, options: &str) -> Process {
    let mut lender = fabric.cordage().words("tier lend").words(options).spawn();
    lender.wait_for_output("lending");
    lender
}

/// A table of `cordage status --json`.
fn rows(fabric: &Fabric, table: &str) -> Vec<Value> {
    fabric.status()[table].as_array().cloned().unwrap_or_default()
}

/// Waits until the program's row has something, and returns it.
#[track_caller]
fn await_row(
    (fabric, program): (&Fabric, &mut Process),
    what: &str,
    holds: impl Fn(&Value) -> bool,
) -> Value {
    let mut found = None;
    program.wait_until(what, |program| {
        found = rows(fabric, "tiers")
            .into_iter()
            .find(|row| number(row, "pid") == u64::from(program.id()));
        found.as_ref().is_some_and(&holds)
    });
    found.unwrap()
}

/// A figure, or a label that is a number.
fn number(row: &Value, column: &str) -> u64 {
    let label = || row[column].as_str()?.parse().ok();
    row[column].as_u64().or_else(label).unwrap_or_else(|| panic!("no {column} in {row}"))
}

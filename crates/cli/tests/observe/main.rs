//! Watching a fabric: `top`, the metrics, `--trace` and `--explain`.

mod explain;
mod metrics;
mod top;
mod trace;

use cordage_testkit::{CProgram, Command, Fabric};

static MISTAKES: CProgram = CProgram::new(
    "observed-cases",
    &["crates/cli/tests/c/verbs/harness", "crates/cli/tests/c/observe"],
);

/// The users of the tenants `red` and `blue`.
const RED: u32 = 61_001;
const BLUE: u32 = 61_002;

/// One case of `tests/c/observe/mistakes.c`, under `cordage run` with these options.
fn case(fabric: &Fabric, options: &[&str], name: &str) -> Command {
    fabric.run_with(options, fabric.stage(MISTAKES.path())).arg(format!("mistakes/{name}"))
}

/// A config with two tenants that reach each other, of which `red` has these further lines.
fn two_tenants(red: &str) -> String {
    format!(
        "[tenant.blue]\nusers = {BLUE}\nreach = 'red'\n[tenant.red]\nusers = {RED}\nreach = 'blue'\n{red}\n"
    )
}

/// Whether `line` has the parts of `pattern` in order, where `*` stands for anything.
fn matches(mut line: &str, pattern: &str) -> bool {
    pattern.split('*').all(|part| line.split_once(part).map(|(_, rest)| line = rest).is_some())
}

/// Panics unless each pattern matches a line of `text`.
#[track_caller]
fn assert_lines(text: &str, patterns: &[&str]) {
    for pattern in patterns {
        assert!(
            text.lines().any(|line| matches(line, pattern)),
            "no line like `{pattern}` in:\n{text}"
        );
    }
}

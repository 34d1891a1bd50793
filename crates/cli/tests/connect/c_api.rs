//! Programs that are built as a user would: with `cordage sdk` and pkg-config.

use std::path::PathBuf;

use cordage_testkit::{Command, Fabric, Mode, Setup, repository};

const CASES: &str = "crates/cli/tests/c/connect/cases.c";
const CHAIN: &str = "examples/function-chain/chain.c";

fn build(fabric: &Fabric, source: &str) -> PathBuf {
    let (prefix, program) = (fabric.scratch().join("sdk"), fabric.scratch().join("program"));
    fabric.cordage().arg("sdk").arg(&prefix).succeed().assert_contains("cordage.pc");
    let flags = Command::host("pkg-config").words("--cflags --libs cordage");
    let flags = flags.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")).succeed().stdout;
    let compile = Command::host("cc").words("-Wall -Wextra -Werror -o").arg(&program);
    compile.arg(repository().join(source)).words(&flags).succeed();
    program
}

fn run_cases(fabric: &Fabric, tenant: &str) {
    let program = build(fabric, CASES);
    fabric.run(&program).arg("conversation").succeed().assert_contains(tenant);
    for case in ["killed_caller", "killed_server", "mistakes"] {
        fabric.run(&program).arg(case).succeed();
    }
}

#[test]
fn the_cases_pass_without_a_daemon() {
    run_cases(&Fabric::embedded(), "tenant none");
}

#[test]
fn the_cases_pass_through_the_relay() {
    let Some(fabric) = Setup::default().start_in(Mode::Relay) else { return };
    let tenant = fabric.status()["tenants"][0]["name"].as_str().unwrap().to_owned();
    run_cases(&fabric, &format!("tenant {tenant}"));
}

#[test]
fn allocated_memory_is_written_while_its_owner_is_stopped() {
    let fabric = Fabric::embedded();
    let program = build(&fabric, CASES);
    fabric.run(&program).arg("allocated").succeed();
    fabric
        .run_with(&["--fault", "fail:call=reg_mr,errno=EPERM,nth=2"], &program)
        .arg("refused")
        .succeed();
}

#[test]
fn an_idle_connection_takes_under_600_bytes() {
    let fabric = Fabric::embedded();
    fabric.run(build(&fabric, CASES)).arg("idle").succeed().assert_contains("50000 connections");
}

#[test]
fn outside_cordage_run_a_call_says_what_is_missing() {
    let fabric = Fabric::embedded();
    fabric.plain(build(&fabric, CASES)).output().assert_contains("started by `cordage run`");
}

#[test]
fn a_chain_of_functions_passes_a_payload_along() {
    let fabric = Fabric::new();
    let chain = fabric.run(build(&fabric, CHAIN));
    // Under `cordage run` the installed library is not needed.
    std::fs::remove_dir_all(fabric.scratch().join("sdk")).unwrap();
    for (functions, bytes) in [(20, 100), (1, 0), (4, 3_000_000)] {
        let output = chain.clone().words(&format!("{functions} {bytes}")).succeed();
        output.assert_contains(&format!("{bytes} bytes passed through {functions} functions"));
    }
}

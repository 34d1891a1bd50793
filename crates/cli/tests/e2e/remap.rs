//! `--remap`, by the cases in `tests/c/remap`, and by programs that know nothing of it.

use std::time::Duration;

use cordage_testkit::{CProgram, Command, Fabric, Setup};

static CASES: CProgram =
    CProgram::new("remap-cases", &["crates/cli/tests/c/verbs/harness", "crates/cli/tests/c/remap"]);

fn remapped(fabric: &Fabric, program: impl AsRef<std::ffi::OsStr>) -> Command {
    fabric.run_with(&["--remap"], program).timeout(Duration::from_secs(300))
}

fn run_topic(topic: &str) {
    let fabric = Fabric::embedded();
    let output = remapped(&fabric, fabric.stage(CASES.path())).arg(topic).succeed();
    assert_eq!(output.stderr, "", "the library printed unasked");
    assert_ne!(fabric.total("shortcut_operations"), 0);
}

#[test]
fn pages_move_and_come_back() {
    run_topic("life");
}

#[test]
fn fork_madvise_and_mremap_mean_what_they_did() {
    run_topic("calls");
}

#[test]
fn threads_lose_nothing() {
    run_topic("threads");
}

#[test]
fn nothing_is_moved_unasked() {
    let fabric = Fabric::embedded();
    let case = "life/pages_stay_moved_while_any_region_has_them";
    let output = fabric.run(fabric.stage(CASES.path())).arg(case).output();
    output.assert_contains("is_moved(pages) && ");
}

#[test]
fn the_verbs_behave_as_without_it() {
    let fabric = Fabric::embedded();
    let cases = remapped(&fabric, fabric.stage(crate::verbs::CASES.path()));
    cases.words("--cold operations protection sizes peers states").succeed();
}

#[test]
fn perftest_needs_neither_the_kernel_nor_the_target() {
    for program in ["ib_write_lat", "ib_write_bw -s 1048576", "ib_read_bw -s 1048576"] {
        let Some(fabric) = Setup::default().deny_process_vm().start_embedded() else { return };
        let (port, (program, options)) =
            (fabric.free_port(), program.split_once(' ').unwrap_or((program, "")));
        let server = remapped(&fabric, program).words(&format!("-F -n 50 -p {port} {options}"));
        server.clone().serve(port, server.arg("127.0.0.1"));
        assert_eq!(fabric.total("shortcut_operations"), fabric.total("messages_sent"), "{program}");
        fabric.assert_carried(50, 100);
    }
}

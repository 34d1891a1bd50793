//! Crowds of threads, signals at random moments, and containers. The programs are in `tests/c/stress`.

use std::time::Duration;

use cordage_testkit::{CProgram, Fabric, Setup, require};

static CASES: CProgram = CProgram::new(
    "verbs-stress",
    &[
        "crates/cli/tests/c/stress/cases",
        "crates/cli/tests/c/stress/stream.c",
        "crates/cli/tests/c/verbs/harness",
    ],
);

static CONTAINERS: CProgram = CProgram::new(
    "verbs-containers",
    &[
        "crates/cli/tests/c/stress/containers.c",
        "crates/cli/tests/c/stress/stream.c",
        "crates/cli/tests/c/verbs/harness/check.c",
        "crates/cli/tests/c/verbs/harness/device.c",
        "crates/cli/tests/c/verbs/harness/qp.c",
        "crates/cli/tests/c/verbs/harness/usage.c",
        "crates/cli/tests/c/verbs/harness/work.c",
    ],
);

fn run(fabric: &Fabric, case: &str) {
    let mut command = fabric.run(fabric.stage(CASES.path())).arg(case);
    for name in ["SEED", "ROUNDS"] {
        if let Some(value) = std::env::var_os(name) {
            command = command.env(name, value);
        }
    }
    let output = command.timeout(Duration::from_secs(900)).succeed();
    assert_eq!(output.stderr, "", "the library printed unasked");
    fabric.assert_carried(1000, 1 << 20);
}

#[test]
fn threads_share_queue_pairs_and_completion_queues() {
    run(&Fabric::new(), "threads");
}

/// In a `/dev/shm` of its own, where the program can count the blocks in use.
fn run_signals(case: &str) {
    let Some(fabric) = Setup::default().shm_bytes(64 << 20).start() else { return };
    run(&fabric, case);
}

#[test]
fn a_thousand_kills_leave_no_hang_and_no_leak() {
    run_signals("signals/killed");
}

#[test]
fn a_thousand_stops_break_no_connection_and_hold_up_nobody() {
    run_signals("signals/stopped");
}

#[test]
fn containers_need_share_only_the_fabric_directory() {
    const UNSHARE: &str = "unshare --user --map-current-user --keep-caps --mount --ipc --net --uts \
                           --pid --fork --kill-child --mount-proc";
    // The working directory still leads to the programs once /tmp is covered.
    const ENTER: &str = r#"
        mount -t tmpfs tmp /tmp
        cp bin/cordage bin/verbs-containers /tmp
        cd /tmp
        mkdir "fabric$SIDE"
        mount --bind "$CORDAGE_FABRIC" "fabric$SIDE"
        mount -t tmpfs shm /dev/shm
        export HOME=/tmp TMPDIR=/tmp
        exec ./cordage run --fabric "/tmp/fabric$SIDE" -- ./verbs-containers"#;

    let fabric = Fabric::new();
    let trial = fabric.plain("env").words(UNSHARE).arg("true").output();
    require!(trial.status.success(), "cannot make namespaces: {}", trial.stderr.trim());
    fabric.plain("mkdir").args(["-m", "700"]).arg(fabric.directory()).succeed();
    let launcher = fabric.plain(fabric.stage(CONTAINERS.path()));
    launcher.words(UNSHARE).args(["sh", "-ec", ENTER]).succeed();
    fabric.assert_carried(8000, 2 << 20);
    assert_eq!(fabric.total("shortcut_operations"), 0);
}

//! The gate's own timing program, `crates/gate/examples/steps.rs`.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use cordage_testkit::Command;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = Command::host(env!("CARGO"))
        .words("build --locked --release -p cordage-gate --features gate --example steps")
        .arg("--message-format=json")
        .timeout(Duration::from_secs(900))
        .succeed();
    let executable = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    built.stdout.lines().find_map(executable).expect("cargo names what it built")
});

/// The nanoseconds of one measurement.
pub(crate) fn nanoseconds(measurement: &str) -> f64 {
    let output = Command::host(&*PROGRAM).arg(measurement).succeed();
    super::numbers::<1>(&output.stdout.replace(measurement, ""))[0]
}

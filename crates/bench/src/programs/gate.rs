//! The gate's own timing program, `crates/gate/examples/steps.rs`.

use std::path::PathBuf;
use std::sync::LazyLock;

use cordage_testkit::Command;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| super::example("steps"));

/// The nanoseconds of one measurement.
pub(crate) fn nanoseconds(measurement: &str) -> f64 {
    let output = Command::host(&*PROGRAM).arg(measurement).succeed();
    super::numbers::<1>(&output.stdout.replace(measurement, ""))[0]
}

//! Tests that need something the machine may lack.

use std::io::Write;

/// Reports that the calling test cannot run here; the caller then returns.
///
/// With `CI=true` every test has to run, so this panics instead.
#[track_caller]
pub fn skip(reason: &str) {
    let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    assert!(!in_ci, "this test may not be skipped when CI=true: {reason}");
    let thread = std::thread::current();
    // The test harness hides what `eprintln!` prints in a test that passes.
    let _ = writeln!(std::io::stderr(), "skipped {}: {reason}", thread.name().unwrap_or("a test"));
}

/// Returns from the test through [`skip`] unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return $crate::skip(&format!($($reason)+));
        }
    };
}

/// Whether the tests run as root.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Whether a program of this name is on the `PATH`.
pub fn have_program(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| directory.join(name).is_file())
}

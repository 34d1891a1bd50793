//! Where the sources and the build's products are.

use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the kit is in crates/")
}

/// Cargo's output directory for the running profile, such as `target/debug`.
pub fn target_dir() -> PathBuf {
    // Tests run from `deps/` and examples from `examples/`, both one level down.
    let running = std::env::current_exe().expect("find the running executable");
    running.ancestors().nth(2).expect("run from a cargo target directory").to_owned()
}

/// The executable under test: `CORDAGE_TEST_EXE`, or the one built beside the running program.
pub(crate) fn cordage() -> PathBuf {
    std::env::var_os("CORDAGE_TEST_EXE").map_or_else(|| target_dir().join("cordage"), PathBuf::from)
}

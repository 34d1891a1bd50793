//! The workspace's Rust examples, as programs for tests and benchmarks.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Command, repository, target_dir};

/// An example of the workspace's. `cargo test` has built it, unless it was asked for one test alone.
pub fn example(name: &str) -> PathBuf {
    let built = target_dir().join("examples").join(name);
    if is_fresh(&built) { built } else { build_example("--workspace", name) }
}

/// Whether it is newer than every source that cargo lists for it.
fn is_fresh(program: &Path) -> bool {
    let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    let rule = std::fs::read_to_string(program.with_extension("d")).unwrap_or_default();
    rule.split_once(": ").zip(modified(program)).is_some_and(|((_, sources), built)| {
        let is_older = |source| modified(Path::new(source)).is_some_and(|time| time <= built);
        sources.split_whitespace().all(is_older)
    })
}

/// Builds an example with these further options for cargo, and returns its path.
pub fn build_example(options: &str, name: &str) -> PathBuf {
    let built = Command::host(env!("CARGO"))
        .current_dir(repository())
        .words("build --locked --message-format=json")
        .words(options)
        .args(["--example", name])
        .timeout(Duration::from_secs(900))
        .succeed();
    let executable = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    built.stdout.lines().find_map(executable).expect("cargo names what it built")
}

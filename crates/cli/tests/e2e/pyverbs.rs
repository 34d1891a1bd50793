//! rdma-core's own tests, unmodified.

use std::time::Duration;

use cordage_testkit::{Fabric, repository};

const LEAST_PASSES: usize = 130;

/// The reasons for which a test may skip. `docs/compatibility.md` explains each.
const SKIPS: [&str; 7] = [
    "Allocating dmabuf is not supported",
    "Ethernet link layer",
    "skip RoCE test",
    "no huge pages",
    "Importing a device is not supported",
    "Some object imports are not supported",
    "All gid indices populated",
];

#[test]
fn the_suite_passes() {
    let fabric = Fabric::new();
    let runner = fabric.stage(repository().join("crates/cli/tests/pyverbs-suite.py"));
    let output =
        fabric.run(runner).words("--dev cordage0").timeout(Duration::from_secs(600)).succeed();
    let (passed, others): (Vec<_>, Vec<_>) =
        output.stdout.lines().partition(|line| line.contains("\tpass\t"));
    let is_known_skip = |line: &&str| {
        let is_tag_matching = line.starts_with("test_tag_matching");
        line.contains("\tskip\t") && (is_tag_matching || SKIPS.iter().any(|why| line.contains(why)))
    };
    let unexpected: Vec<_> = others.into_iter().filter(|line| !is_known_skip(line)).collect();
    assert!(unexpected.is_empty(), "{unexpected:#?}\n{}", output.stderr);
    assert!(passed.len() >= LEAST_PASSES, "{output}");
    fabric.assert_carried(1000, 1 << 20);
}

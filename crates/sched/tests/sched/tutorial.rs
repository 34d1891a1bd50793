//! The tutorial's program, as the manual shows it.

use cordage_testkit::{Fabric, example, repository};

#[test]
fn the_tutorial_is_short_and_runs() {
    let source = include_str!("../../examples/tutorial.rs");
    assert!(source.lines().count() < 100);
    let page = std::fs::read_to_string(repository().join("docs/policy-tutorial.md")).unwrap();
    let blocks: Vec<_> = page.split("```rust\n").skip(1).collect();
    assert!(!blocks.is_empty());
    for block in blocks {
        let code = block.split("```").next().unwrap();
        assert!(source.contains(code), "the example does not have:\n{code}");
    }
    let fabric = Fabric::embedded();
    let program = fabric.stage(example("tutorial"));
    fabric.plain(program).succeed().assert_contains("the short task passed the long one");
}

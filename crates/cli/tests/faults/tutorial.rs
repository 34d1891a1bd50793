//! Runs the commands of docs/failover.md in one shell, and compares what they print.

use std::time::Duration;

use cordage_testkit::{Fabric, have_program, repository, require};

const PROMPT: &str = "--- the next command";

/// A line with each number as one `0`, and single blanks.
fn outline(line: &str) -> String {
    let mut letters: Vec<_> = line.replace(|it: char| it.is_ascii_digit(), "0").chars().collect();
    letters.dedup_by(|a, b| a == b && "0 ".contains(*a));
    String::from_iter(letters).trim().to_owned()
}

fn fits(shown: &str, printed: &str) -> bool {
    let (shown, printed) = (outline(shown), outline(printed));
    let found = |rest: &'_ str, part: &str| rest.find(part).map(|at| at + part.len());
    let end = shown.split("...").try_fold(0, |at, part| Some(at + found(&printed[at..], part)?));
    if shown.contains("...") { end.is_some() } else { shown == printed }
}

#[test]
fn the_tutorial_prints_what_it_shows() {
    require!(have_program("tshark"), "the tutorial needs tshark");
    let page = std::fs::read_to_string(repository().join("docs/failover.md")).unwrap();
    let blocks = page.split("```console\n").skip(1).filter_map(|it| it.split("```").next());
    let mut steps: Vec<(&str, Vec<&str>)> = Vec::new();
    for line in blocks.flat_map(str::lines) {
        match line.strip_prefix("$ ") {
            Some(command) => steps.push((command, Vec::new())),
            None => steps.last_mut().unwrap().1.push(line),
        }
    }
    assert!(steps.len() > 20);

    let fabric = Fabric::embedded();
    let example = "examples/failover/failover.c";
    std::fs::create_dir_all(fabric.scratch().join(example).parent().unwrap()).unwrap();
    std::fs::copy(repository().join(example), fabric.scratch().join(example)).unwrap();
    let script = steps.iter().map(|(command, _)| format!("echo '{PROMPT}'\n{command}\n"));
    let script = format!("exec 2>&1\n{}", String::from_iter(script));
    let shell = fabric.plain("bash").args(["-c", &script]).timeout(Duration::from_secs(180));
    let output = shell.succeed();
    assert_eq!(output.stdout.matches(PROMPT).count(), steps.len(), "{output}");
    for ((command, shown), printed) in steps.iter().zip(output.stdout.split(PROMPT).skip(1)) {
        let mut lines = printed.lines();
        for line in shown {
            assert!(lines.any(|it| fits(line, it)), "`{command}` lacks {line:?} in {output}");
        }
    }
}

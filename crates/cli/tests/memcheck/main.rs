//! The C cases, and so the libraries beneath them, under valgrind.
//!
//! A few of each kind run by default, and all with `CORDAGE_MEMCHECK=all`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cordage_testkit::{CProgram, Command, Fabric, Mode, Setup, have_program, repository, skip};

const C: &str = "crates/cli/tests/c";
const ERROR: &str = "memcheck-error";

static VERBS: CProgram = CProgram::new(
    "verbs-cases",
    &["crates/cli/tests/c/verbs/harness", "crates/cli/tests/c/verbs/cases"],
);
static CM: CProgram = CProgram::new("cm-cases", &["crates/cli/tests/c/cm"]);
static SOCKETS: CProgram = CProgram::new("socket-cases", &["crates/cli/tests/c/sockets"]);
static FREED: CProgram = CProgram::new("freed", &["crates/cli/tests/memcheck/freed.c"]);

/// Parts of the names of the cases that cannot run there.
const LEFT_OUT: &[&str] = &[
    // They use memory that is not there, on purpose.
    "a_null_buffer",
    "memory_gone_from",
    "fault_handler",
    "own_fault",
    // They measure time or memory, or replace the allocator.
    "footprint/",
    "churn/registering",
    "churn/reconnecting",
    "huge/",
    // valgrind's own calls do not pass a filter, and it has no rings.
    "a_sandbox",
    "uring/",
    // Its log takes a descriptor's number, and it trips over its own copy of a restarted pselect's mask.
    "unseen_means_its_new_file",
    "a_signal_interrupts_a_spin",
    // It does not see another process's writes, so it takes memory that only those fill for undefined.
    "any_kind_of_memory",
    // It takes another argument.
    "foreign_address",
];

/// The verbs cases that destroy all that they make, so that what is lost is the library's.
const TIDY: [&str; 2] = ["an_object_in_use_cannot", "opening_the_device"];

fn is_thorough() -> bool {
    std::env::var("CORDAGE_MEMCHECK").is_ok_and(|value| value == "all")
}

/// `FILE/CASE` for each case in a directory, or else those that are given.
fn cases(directory: &str, few: &[&str]) -> Vec<String> {
    let mut all = Vec::new();
    for file in repository().join(C).join(directory).read_dir().unwrap() {
        let path = file.unwrap().path();
        let (text, stem) = (std::fs::read_to_string(&path).unwrap(), path.file_stem().unwrap());
        let names =
            text.lines().filter_map(|line| line.strip_prefix("CASE(")?.split([',', ')']).next());
        all.extend(names.map(|name| format!("{}/{name}", stem.display())));
    }
    all.sort();
    let is_in = |case: &String, parts: &[&str]| parts.iter().any(|part| case.contains(part));
    assert!(few.iter().all(|part| all.iter().any(|case| case.contains(part))), "{all:?}");
    all.retain(|case| if is_thorough() { !is_in(case, LEFT_OUT) } else { is_in(case, few) });
    all
}

fn name(case: &str) -> &str {
    case.split_once('/').map_or(case, |(_, name)| name)
}

struct Site {
    fabric: Fabric,
    suppressions: PathBuf,
    /// What valgrind has reported, the cases that failed by themselves, and how many there were in all.
    errors: String,
    failures: Vec<String>,
    count: usize,
}

impl Site {
    fn new(mode: Option<Mode>) -> Option<Self> {
        if !have_program("valgrind") {
            skip("the test needs valgrind");
            return None;
        }
        let setup = Setup::default().private_network();
        let fabric = mode.map_or_else(|| setup.start_embedded(), |mode| setup.start_in(mode))?;
        let suppressions =
            fabric.stage(repository().join("crates/cli/tests/memcheck/suppressions"));
        Some(Self { fabric, suppressions, errors: String::new(), failures: Vec::new(), count: 0 })
    }

    fn valgrind(&self, options: &[&str], leaks: bool, program: &Path) -> Command {
        (self.fabric.run_with(options, "valgrind"))
            .words(
                "--quiet --vgdb=no --fair-sched=yes --read-inline-info=no --log-file=memcheck.%p",
            )
            .words("--show-leak-kinds=definite --errors-for-leak-kinds=definite")
            .arg(if leaks { "--leak-check=full" } else { "--leak-check=no" })
            .arg(format!("--error-markers={ERROR},"))
            .arg(format!("--suppressions={}", self.suppressions.display()))
            .arg(self.fabric.stage(program))
            .timeout(Duration::from_secs(600))
    }

    fn run(&mut self, case: &str, command: Command) {
        let output = command.output();
        self.count += 1;
        self.failures.extend((!output.status.success()).then(|| output.to_string()));
        for file in self.fabric.scratch().read_dir().unwrap().flatten() {
            if file.file_name().to_string_lossy().starts_with("memcheck.") {
                let log = std::fs::read_to_string(file.path()).unwrap();
                if log.contains(ERROR) {
                    self.errors += &format!("--- {case}\n{log}");
                }
                std::fs::remove_file(file.path()).unwrap();
            }
        }
    }

    /// Among all the cases are some with limits on time, which valgrind's pace can break.
    #[track_caller]
    fn assert_clean(&self) {
        let failures = self.failures.join("\n");
        assert!(self.errors.is_empty(), "{}{failures}", self.errors);
        assert!(
            self.failures.len() <= if is_thorough() { self.count / 10 } else { 0 },
            "{failures}"
        );
        println!(
            "{} cases without an error, of which these did not finish:\n{failures}",
            self.count
        );
    }

    /// Builds a program as a user would, against one of the SDK's packages.
    fn build(&self, package: &str, source: &str) -> PathBuf {
        let (prefix, program) =
            (self.fabric.scratch().join("sdk"), self.fabric.scratch().join("program"));
        self.fabric.cordage().arg("sdk").arg(&prefix).succeed();
        let flags = Command::host("pkg-config").args(["--cflags", "--libs", package]);
        let flags = flags.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")).succeed().stdout;
        Command::host("cc").words("-g -o").arg(&program).arg(source).words(&flags).succeed();
        program
    }
}

fn check_verbs(mode: Option<Mode>, cases: Vec<String>) {
    let Some(mut site) = Site::new(mode) else { return };
    for case in cases {
        let program = site.valgrind(&[], TIDY.iter().any(|part| case.contains(part)), VERBS.path());
        site.run(&case, program.arg("--cold").arg(&case));
    }
    site.assert_clean();
}

#[test]
fn verbs() {
    check_verbs(None, cases("verbs/cases", &["scatter_lists_are", TIDY[0]]));
}

#[test]
fn verbs_through_the_relay() {
    let mut cases = cases("verbs/cases", &["two_contexts_of_one_process"]);
    cases.retain(|case| case.starts_with("operations/") || case.starts_with("peers/"));
    check_verbs(Some(Mode::Relay), cases);
}

#[test]
fn connection_manager() {
    let Some(mut site) = Site::new(None) else { return };
    for case in cases("cm", &["terms_and_private_data"]) {
        let program = site.valgrind(&[], false, CM.path());
        site.run(&case, program.args([name(&case), "127.0.0.1"]));
    }
    site.assert_clean();
}

#[test]
fn sockets() {
    let Some(mut site) = Site::new(None) else { return };
    for case in cases("sockets", &["every_name_of_read", "an_edge_is_reported_once"]) {
        let program = site.valgrind(&["--sockets"], false, SOCKETS.path());
        site.run(&case, program.arg(name(&case)));
    }
    site.assert_clean();
    assert_ne!(site.fabric.status()["socket_totals"][0]["accelerated"], 0);
}

#[test]
fn sockets_through_the_relay() {
    let Some(mut site) = Site::new(Some(Mode::Relay)) else { return };
    let mut cases = cases("sockets", &["sendfile_keeps_offsets"]);
    cases.retain(|case| {
        ["sendfile_keeps", "sizes_around", "close_and_exit", "two_threads"]
            .iter()
            .any(|it| case.contains(it))
    });
    for case in cases {
        let program = site.valgrind(&["--sockets"], false, SOCKETS.path());
        site.run(
            &case,
            program.arg(name(&case)).env("CORDAGE_SOCKETS_AFTER", "0").env("SETTLE", "1"),
        );
    }
    site.assert_clean();
}

#[test]
fn connecting_in_one_call() {
    let Some(mut site) = Site::new(None) else { return };
    let program = site.build("cordage", &format!("{C}/connect/cases.c"));
    let all = ["conversation", "mistakes", "killed_caller", "killed_server"];
    for case in &all[..if is_thorough() { all.len() } else { 1 }] {
        site.run(case, site.valgrind(&[], false, &program).arg(case));
    }
    site.assert_clean();
}

#[test]
fn tasks() {
    let Some(mut site) = Site::new(None) else { return };
    let program = site.build("cordage-tasks", "crates/cli/tests/tasks/api.c");
    site.run("api", site.valgrind(&[], true, &program));
    site.assert_clean();
}

#[test]
fn a_use_of_freed_memory_is_reported() {
    let Some(mut site) = Site::new(None) else { return };
    site.run("freed", site.valgrind(&[], false, FREED.path()));
    assert!(
        site.errors.contains("Invalid read") && site.errors.contains("ibv_dealloc_pd"),
        "{}",
        site.errors
    );
}

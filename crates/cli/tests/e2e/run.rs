//! `cordage run` as a launcher: what reaches the program, and what is refused.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use cordage_testkit::{Command, Fabric, Output, Signal};

fn shell(fabric: &Fabric, script: &str) -> Command {
    fabric.run("sh").args(["-c", script])
}

fn compile(source: &str, output: &Path, options: &str) {
    fs::create_dir_all(output.parent().unwrap()).unwrap();
    Command::host("cc").words("-x c - -o").arg(output).words(options).input(source).succeed();
}

#[track_caller]
fn assert_refused(output: Output, status: i32, message: &str) {
    assert_eq!(output.status.code(), Some(status), "{output}");
    assert!(output.stdout.is_empty() && output.stderr.contains(message), "{output}");
}

#[test]
fn streams_and_exit_status_pass_through() {
    let fabric = Fabric::new();
    let output = shell(&fabric, "cat; echo $0 >&2; exit 42").input("data").output();
    assert_eq!((&*output.stdout, &*output.stderr), ("data", "sh\n"));
    assert_eq!(output.status.code(), Some(42));
}

#[test]
fn the_program_takes_over_the_process_and_its_signals() {
    let fabric = Fabric::new();
    let mut process = shell(&fabric, "echo pid $$.; exec sleep 60").spawn();
    process.wait_for_output(&format!("pid {}.", process.id()));
    process.signal(Signal::TERM);
    assert_eq!(process.output().status.signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn signal_dispositions_and_descriptors_are_as_without_cordage() {
    let fabric = Fabric::new();
    for setup in ["", "trap '' PIPE;"] {
        let [plain, ours] = ["", "cordage run --"].map(|launcher| {
            let probe = "sh -c 'grep ^Sig[BIC] /proc/self/status; ls /proc/self/fd'";
            fabric.plain("sh").args(["-c", &format!("{setup} {launcher} {probe}")]).succeed().stdout
        });
        assert_eq!(plain, ours);
    }
}

#[test]
fn the_fabric_reaches_children_as_an_absolute_path() {
    let fabric = Fabric::new();
    let print = fabric.run_with(&["--fabric", "relative"], "printenv").arg("CORDAGE_FABRIC");
    assert_eq!(Path::new(print.succeed().stdout.trim()), fabric.scratch().join("relative"));
}

#[test]
fn programs_that_cannot_run_are_refused_with_a_shells_status() {
    let fabric = Fabric::new();
    assert_refused(fabric.run("no-such-program").output(), 127, "not found");
    assert_refused(fabric.run("./no\x1b[2Jsuch").output(), 127, "no\\u{1b}[2Jsuch");
    assert_refused(fabric.run("/etc/passwd").output(), 126, "not an executable file");
    assert_refused(fabric.run("/etc").output(), 126, "not an executable file");

    let script = fabric.scratch().join("script");
    fs::write(&script, "#!/no/such/interpreter\n").unwrap();
    assert_refused(fabric.run(fabric.stage(&script)).output(), 127, "interpreter");

    let program = fabric.scratch().join("static");
    compile("int main(void) { return 0; }", &program, "-static");
    assert_refused(fabric.run(&program).output(), 126, "statically linked");

    assert_refused(fabric.cordage().arg("run").output(), 2, "PROGRAM");
}

#[test]
fn nesting_changes_nothing() {
    let fabric = Fabric::new();
    let sorted = |command: Command| {
        let mut lines: Vec<_> = command.succeed().stdout.lines().map(str::to_owned).collect();
        lines.sort();
        lines
    };
    assert_eq!(sorted(fabric.run("env")), sorted(fabric.run("cordage").words("run -- env")));
}

#[test]
fn a_child_may_overwrite_the_library_path() {
    let fabric = Fabric::new();
    let output = shell(&fabric, "LD_LIBRARY_PATH=/none ls /sys/class/infiniband").succeed();
    assert_eq!(output.assert_contains("cordage0").stderr, "");
}

#[test]
fn many_launchers_unpack_at_once_without_a_home() {
    let fabric = Fabric::new();
    let list = fabric.run("ls").arg("/sys/class/infiniband").env("HOME", "/nonexistent");
    let launchers: Vec<_> = (0..16).map(|_| list.clone().spawn()).collect();
    for launcher in launchers {
        assert_eq!(launcher.succeed().assert_contains("cordage0").stderr, "");
    }
}

#[test]
fn a_cache_that_others_can_write_is_passed_over() {
    let fabric = Fabric::new();
    let preload = || fabric.run("printenv").arg("LD_PRELOAD").succeed().stdout;
    let cache = fabric.scratch().join(".cache/cordage");
    assert!(Path::new(&preload()).starts_with(&cache));
    fs::set_permissions(&cache, fs::Permissions::from_mode(0o777)).unwrap();
    assert!(!Path::new(&preload()).starts_with(&cache));
}

#[test]
fn a_damaged_cache_is_repaired() {
    let fabric = Fabric::new();
    let preload = fabric.run("printenv").arg("LD_PRELOAD").succeed().stdout;
    fs::remove_file(fs::canonicalize(preload.trim()).unwrap()).unwrap();
    let output = fabric.run("ls").arg("/sys/class/infiniband").succeed();
    assert_eq!(output.assert_contains("cordage0").stderr, "");
}

/// A prefix whose program `bin/which-verbs` prints "own" if it gets the prefix's libibverbs, which
/// in turn needs a library that only its `$ORIGIN` leads to.
fn prefix_with_own_libibverbs(fabric: &Fabric) -> PathBuf {
    let prefix = fabric.scratch().join("prefix");
    let lib = prefix.join("lib");
    let link = format!("-L{} -Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib", lib.display());
    compile("char *own(void) { return \"own\"; }", &lib.join("libown.so"), "-shared -fPIC");
    compile(
        "char *own(void); char *ibv_wc_status_str(int s) { return own(); }",
        &lib.join("libibverbs.so.1"),
        &format!("-shared -fPIC -Wl,-soname,libibverbs.so.1 {link} -lown"),
    );
    compile(
        "int puts(const char *); char *ibv_wc_status_str(int);
         int main(void) { puts(ibv_wc_status_str(0)); }",
        &prefix.join("bin/which-verbs"),
        &format!("{link} -l:libibverbs.so.1"),
    );
    prefix
}

#[test]
fn a_program_keeps_the_libibverbs_of_its_own_search_path() {
    let fabric = Fabric::new();
    let program = prefix_with_own_libibverbs(&fabric).join("bin/which-verbs");
    assert_eq!(fabric.run(&program).succeed().stdout, "own\n");
    assert_eq!(fabric.run("env").arg(&program).succeed().stdout, "own\n");
    assert_eq!(fabric.run("cordage").arg("run").arg(&program).succeed().stdout, "own\n");
}

#[test]
fn conda_and_system_programs_in_one_script_each_keep_their_libibverbs() {
    let fabric = Fabric::new();
    let prefix = prefix_with_own_libibverbs(&fabric);
    fs::create_dir(prefix.join("conda-meta")).unwrap();
    let script = "$CONDA_PREFIX/bin/which-verbs; grep -c prefix/lib /proc/self/maps; true";
    assert_eq!(shell(&fabric, script).env("CONDA_PREFIX", &prefix).succeed().stdout, "own\n0\n");
}

#[test]
fn an_unpacking_that_fails_leaves_no_short_shim() {
    let fabric = Fabric::embedded();
    let prefix = fabric.scratch().join("prefix");
    let script = r#"trap '' XFSZ; ulimit -f 512; exec "$0" unpack "$1""#;
    let unpack =
        fabric.plain("sh").privileged().args(["-c", script, env!("CARGO_BIN_EXE_cordage")]);
    unpack.arg(&prefix).output().assert_contains("File too large");
    for entry in std::fs::read_dir(prefix.join("lib/cordage")).unwrap().flatten() {
        assert!(entry.metadata().unwrap().len() < 512 * 512, "{entry:?}");
    }
}

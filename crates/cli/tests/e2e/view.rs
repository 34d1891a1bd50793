//! The view of `/sys` and `/dev`, through every family of libc calls that programs use.

use cordage_testkit::{CProgram, Fabric};

static PATHS: CProgram = CProgram::new("view-paths", &["crates/cli/tests/c/view-paths.c"]);

fn shell(fabric: &Fabric, script: &str) -> String {
    let output = fabric.run("sh").args(["-ec", script]).succeed();
    assert_eq!(output.stderr, "", "{output}");
    output.stdout
}

#[test]
fn coreutils_and_the_shell_see_the_device() {
    let fabric = Fabric::new();
    for (script, expected) in [
        ("ls -l /sys/class/infiniband /dev/infiniband", "cordage0 -> "),
        ("cat /sys/class/infiniband/c*/ports/1/state", "4: ACTIVE"),
        ("ls /sys/class/infiniband/cordage0/device/net/", "lo"),
        ("cd /sys/class/infiniband_verbs; cat */ibdev", "cordage0"),
        ("cat $(realpath /sys/class/infiniband/cordage0)/node_type", "1: CA"),
        ("find /sys/class/infiniband/cordage0/ -name link_layer", "ports/1/link_layer"),
        ("stat -c %F /dev/infiniband/uverbs255", "character special file"),
        ("read version </sys/class/misc/rdma_cm/abi_version; echo v$version", "v4"),
    ] {
        let printed = shell(&fabric, script);
        assert!(printed.contains(expected), "{script} printed {printed}");
    }
}

#[test]
fn python_sees_the_device() {
    let script = "
import glob, os, pathlib
assert 'cordage0' in os.listdir('/sys/class/infiniband')
assert pathlib.Path('/dev/infiniband/rdma_cm').is_char_device()
assert os.access('/dev/infiniband/uverbs255', os.R_OK | os.W_OK)
[path] = glob.glob('/sys/class/infiniband/cordage*/ports/*/link_layer')
assert open(path).read() == 'InfiniBand\\n'
";
    Fabric::new().run("python3").args(["-c", script]).succeed();
}

#[test]
fn libc_calls_see_the_device_and_keep_their_contracts() {
    let fabric = Fabric::new();
    fabric.run(fabric.stage(PATHS.path())).succeed();
}

#[test]
fn programs_cannot_overwrite_the_view() {
    let fabric = Fabric::new();
    let state = "/sys/class/infiniband/cordage0/ports/1/state";
    let script = format!("! (echo DOWN >{state}) 2>/dev/null; cat {state}");
    assert_eq!(shell(&fabric, &script), "4: ACTIVE\n");
}

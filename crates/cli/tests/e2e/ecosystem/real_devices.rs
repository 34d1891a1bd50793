//! A kernel's device beside cordage's, in the Soft-RoCE guest.

use cordage_testkit::SoftRoce;
use serde_json::Value;

/// Leaves what each step printed in a file of the step's name.
const SCRIPT: &str = r#"
export CORDAGE_FABRIC=/dev/shm/fabric HOME=/tmp
pingpong() {
    name=$1; shift
    cordage run -- "$@" -c -n 20 -s 4096 >"$name.server" & server=$!
    until [ -n "$(ss -Hltn sport = 18515)" ]; do kill -0 $server; done
    cordage run -- "$@" -c -n 20 -s 4096 127.0.0.1 >"$name.client"
    wait $server
}
ibv_devinfo -v -d rxe0 >rxe0.without
cordage run -- ibv_devinfo -v -d rxe0 >rxe0.with
cordage run -- ibv_devinfo -l >devices
cordage run -- sh -ec '
    ls /dev/infiniband >files
    grep . /sys/class/infiniband/*/ports/1/link_layer /sys/class/infiniband_verbs/*/ibdev >view'

pingpong cordage0 ibv_rc_pingpong -d cordage0
cordage status --json >status.before
pingpong rxe0 ibv_rc_pingpong -d rxe0 -g 1
pingpong rxe0-extended ibv_rc_pingpong -d rxe0 -g 1 -N -e
pingpong rxe0-srq ibv_srq_pingpong -d rxe0 -g 1 -q 2
cordage status --json >status.after
cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rdma_recvs >rxe0.receives
"#;

#[test]
fn are_listed_and_usable_beside_ours() {
    let Some(guest) = SoftRoce::new() else { return };
    guest.run("sh").args(["-exc", SCRIPT]).succeed();
    let read = |name: &str| std::fs::read_to_string(guest.shared().join(name)).unwrap();
    let assert_has = |name: &str, expected: &str| {
        assert!(read(name).contains(expected), "no {expected:?} in {name}:\n{}", read(name));
    };

    assert_eq!(read("rxe0.with"), read("rxe0.without"));
    for (name, expected) in [
        ("devices", "cordage0"),
        ("devices", "rxe0"),
        ("files", "uverbs0\n"),
        ("files", "uverbs255\n"),
        ("view", "/cordage0/ports/1/link_layer:InfiniBand"),
        ("view", "/rxe0/ports/1/link_layer:Ethernet"),
        ("view", "/uverbs0/ibdev:rxe0"),
        ("view", "/uverbs255/ibdev:cordage0"),
    ] {
        assert_has(name, expected);
    }
    for run in ["cordage0", "rxe0", "rxe0-extended", "rxe0-srq"] {
        for name in ["server", "client"].map(|side| format!("{run}.{side}")) {
            assert_has(&name, "20 iters");
            assert!(!read(&name).contains("invalid data"), "{}", read(&name));
        }
    }

    // Each device carried its own traffic and none of the other's.
    for name in ["status.before", "status.after"] {
        let status: Value = serde_json::from_str(&read(name)).unwrap();
        assert_eq!(status["totals"]["bytes_received"], 2 * 20 * 4096, "{status:#}");
    }
    assert!(read("rxe0.receives").trim().parse::<u64>().unwrap() >= 3 * 2 * 20);
}

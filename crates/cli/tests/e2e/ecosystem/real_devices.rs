//! A kernel's device beside cordage's, in the Soft-RoCE guest.

use cordage_testkit::{CProgram, SoftRoce};
use serde_json::Value;

static CARD: CProgram = CProgram::new("card", &["crates/cli/tests/c/card.c"]);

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

# `card` pauses after three messages, for as long as descriptor 3 is open.
mkfifo /tmp/go; : >list.run
cordage run --trace=list.trace -- card list 5 3 </tmp/go >list.run & card=$!
exec 3>/tmp/go
until grep -q paused list.run; do kill -0 $card; sleep 0.05; done
cordage status --json >list.status
cordage status >status.text
cordage metrics >metrics
kill $card
"#;

#[test]
fn are_listed_and_usable_beside_ours() {
    let Some(guest) = SoftRoce::new() else { return };
    guest.stage(CARD.path());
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

    // A program that uses the device directly is counted and traced.
    let status: Value = serde_json::from_str(&read("list.status")).unwrap();
    let process = &status["processes"][0];
    let pair = &process["queue_pairs"][0];
    assert_eq!(process["device"], "rxe0", "{process:#}");
    assert_eq!(process["registered_bytes"], 2000, "{process:#}");
    assert_eq!(pair["state"], "RTS", "{process:#}");
    assert_eq!(pair["peer"]["queue_pair"], pair["number"], "{process:#}");
    for way in ["sent", "received"] {
        assert_eq!(pair["traffic"][format!("messages_{way}")], 3, "{process:#}");
        assert_eq!(pair["traffic"][format!("bytes_{way}")], 3000, "{process:#}");
    }
    let is_sent = |line: &&str| line.starts_with("cordage_cards_sent_bytes_total{");
    let metrics = read("metrics");
    let sent = metrics.lines().find(is_sent).unwrap_or_default();
    assert!(sent.contains("device=\"rxe0\"") && sent.ends_with(" 3000"), "{metrics}");
    assert_has("status.text", "real device rxe0");
    assert_has("list.trace", "ibv_post_send(");
    assert_has("list.trace", "SEND 1000 B SUCCESS");
}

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
    until [ -n "$(ss -Hltn sport = 18515)" ]; do kill -0 $server; sleep 0.5; done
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

# Starts `card`, which goes on from each pause when a line is written to descriptor 3.
begin() {
    name=$1; shift
    rm -f /tmp/go; mkfifo /tmp/go; : >"$name"
    cordage run "$@" </tmp/go >"$name" & card=$!
    exec 3>/tmp/go
    await paused
}
await() { until grep -q "$1" "$name"; do kill -0 $card; sleep 0.5; done; }
finish() { exec 3>&-; wait $card; }
broken() { cordage run --fault "$2" -- card "$3" 5 >"$1" 2>&1; }

for way in list builders; do
    begin $way.run --trace=$way.trace -- card $way 5 3
    cordage status --json >$way.status
    if [ $way = list ]; then
        cordage status >status.text
        cordage metrics >metrics
        cordage fault add kill-qp:device=rxe0
    fi
    finish
    broken $way.fail fail:call=post_send,nth=2,errno=EIO,device=rxe0 $way
    broken $way.complete complete:op=send,nth=3,status=retry-exceeded,device=rxe0 $way
done
broken receive complete:op=recv,nth=2,status=local-length builders
broken kill kill-qp:op=send,nth=4,device=rxe0 list
broken region fail:call=reg_mr,device=rxe0 list
broken elsewhere fail:call=reg_mr,device=cordage0+rxe1 list
cordage run -- env CORDAGE_FABRIC=/proc/none card builders 5 >alone

export CORDAGE_FABRIC=/dev/shm/managed
policy() { printf '[tenant.t]\nusers = ["root"]\n%s\n' "$1" >/tmp/policy.toml; }
limited() { policy "$2"; cordage policy reload; cordage run -- card "$3" 6 >"$1"; }
policy 'max_queue_pairs = 1'
cordage daemon --config /tmp/policy.toml 2>daemon & daemon=$!
until grep -q serving daemon; do kill -0 $daemon; sleep 0.5; done
begin resumed --mode relay -- card list 5 3
cordage run -- card builders 1 >pairs
cordage policy suspend --tenant t
sleep 0.1; echo >&3; sleep 0.3
cordage status --json >suspended.status
cordage policy resume --tenant t
finish
limited memory 'max_memory = 1999' list
limited rate 'rate = "10 kB/s"' list
limited message-rate 'message_rate = 10' builders
kill $daemon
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
    let process = |name: &str| {
        let status: Value = serde_json::from_str(&read(name)).unwrap();
        status["processes"][0].clone()
    };
    for name in ["list.status", "builders.status", "suspended.status"] {
        let process = process(name);
        let pair = &process["queue_pairs"][0];
        assert_eq!(process["device"], "rxe0", "{process:#}");
        assert_eq!(process["registered_bytes"], 2000, "{process:#}");
        assert_eq!(pair["state"], "RTS", "{process:#}");
        assert_eq!(pair["peer"]["queue_pair"], pair["number"], "{process:#}");
        for way in ["sent", "received"] {
            assert_eq!(pair["traffic"][format!("messages_{way}")], 3, "{name}: {process:#}");
            assert_eq!(pair["traffic"][format!("bytes_{way}")], 3000, "{name}: {process:#}");
        }
    }
    let is_sent = |line: &&str| line.starts_with("cordage_cards_sent_bytes_total{");
    let metrics = read("metrics");
    let sent = metrics.lines().find(is_sent).unwrap_or_default();
    assert!(sent.contains("device=\"rxe0\"") && sent.ends_with(" 3000"), "{metrics}");
    for (name, expected) in [
        ("status.text", "real device rxe0"),
        ("list.trace", "ibv_post_send("),
        ("list.trace", "ibv_poll_cq("),
        ("builders.trace", "ibv_wr_set_sge("),
        ("builders.trace", "1000 B SUCCESS"),
        ("builders.run", "done in"),
        // Fault rules. Status 5 is a flush.
        ("list.run", "message 4: send 5, receive 5, arrived 0"),
        ("list.fail", "post_send: Input/output error"),
        ("builders.fail", "wr_complete: Input/output error"),
        ("list.complete", "message 3: send 12, receive 5, arrived 0"),
        ("builders.complete", "message 3: send 12, receive 5, arrived 0"),
        ("receive", "receive 1, arrived 1"),
        ("kill", "message 4: send 5, receive 5, arrived 0"),
        ("region", "reg_mr: Cannot allocate memory"),
        ("elsewhere", "done in"),
        ("alone", "done in"),
        // A tenant's limits.
        ("resumed", "done in"),
        ("pairs", "create_qp: Cannot allocate memory"),
        ("memory", "reg_mr: Cannot allocate memory"),
    ] {
        assert_has(name, expected);
    }
    // Five gaps of 100 ms, less a burst. Load can only make them longer.
    for name in ["rate", "message-rate"] {
        let took = read(name).split(' ').nth(2).and_then(|took| took.parse::<u32>().ok());
        assert!(took >= Some(350), "{name}: {}", read(name));
    }
}

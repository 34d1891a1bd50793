//! The RocksDB service, its agent and its load generator, which checks every value.

use cordage_testkit::{Fabric, skip};
use serde_json::Value;

#[test]
fn the_service_answers_through_its_agent_and_then_through_its_fallback() {
    let fabric = Fabric::embedded();
    let example = fabric.plain(fabric.stage(cordage_testkit::example("rocksdb")));
    let start = |words: &str| example.clone().words(words).spawn();
    let mut host =
        start("host --listen 127.0.0.1:7000 --fallback 127.0.0.1:7001 --watchdog 1h --pcie");
    let missing = |text: String| text.contains("install librocksdb-dev");
    host.wait_until("it was ready", |host| {
        host.stdout().contains("attach") || missing(host.stderr())
    });
    if missing(host.stderr()) {
        return skip("the test needs librocksdb-dev");
    }
    let tcp = format!("tcp:127.0.0.1:{}", fabric.free_port());
    let mut agent = start(&format!(
        "agent 127.0.0.1:7000 --listen 127.0.0.1:7002 --listen {tcp} --policy multi-queue"
    ));
    agent.wait_for_output("attached");
    // An open loop sends the same requests however slowly they are served.
    let load = |addresses: &str| {
        let output =
            start(&format!("load {addresses} --load 0.3 --scans 0.02 --time 200ms")).succeed();
        let figures: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(figures["errors"], 0, "{output}");
        [&figures["get"]["count"], &figures["scan"]["count"]].map(|count| count.as_u64().unwrap())
    };
    let counts = load("127.0.0.1:7002");
    assert!(counts[0] > 100 && counts[1] > 0, "{counts:?}");
    assert_eq!(load(&tcp), counts);

    agent.kill();
    let probe = example.clone().words("load 127.0.0.1:7001 --scans 0 --time 1ms");
    host.wait_until("the fallback listened", |_| probe.clone().output().status.success());
    assert_eq!(load("127.0.0.1:7001"), counts);
}

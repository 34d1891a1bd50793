//! The key-value example.

use std::path::PathBuf;
use std::sync::LazyLock;

use cordage_testkit::{Command, Fabric, Process, example};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| example("key-value"));

/// Two memory nodes, each on a virtual host of its own, and the start of a client's command.
fn cluster(fabric: &Fabric) -> ([Process; 2], Command) {
    let program = fabric.plain(fabric.stage(&*PROGRAM));
    let nodes = ["left", "right"].map(|host| {
        let mut node = program.clone().env("CORDAGE_HOST", host).words("node table 4").spawn();
        node.wait_for_output("serving");
        node
    });
    (nodes, program.arg("left/table,right/table"))
}

#[test]
fn a_value_outlives_its_writer_and_not_its_node() {
    let fabric = Fabric::new();
    let (nodes, client) = cluster(&fabric);
    let run = |words| client.clone().words(words).output();
    for words in ["put colour red", "put shape round", "put colour green", "delete shape"] {
        client.clone().words(words).succeed();
    }
    assert_eq!(run("get colour").stdout, "green\n");
    run("get shape").assert_contains("no such key");
    client.clone().words("put long").arg("x".repeat(20_000)).output().assert_contains("at most");
    let [_left, _right] = nodes.map(Process::kill);
    cordage_testkit::wait_until("the name to be withdrawn", || {
        run("get colour").stderr.contains("nobody has published \"table\" on the host \"left\"")
    });
}

#[test]
fn concurrent_writers_lose_no_update_and_insert_no_key_twice() {
    let fabric = Fabric::new();
    let (_nodes, client) = cluster(&fabric);
    let writers = [(); 4].map(|()| client.clone().words("add 5 60").spawn());
    writers.into_iter().for_each(|writer| _ = writer.succeed());
    for key in 0..5 {
        assert_eq!(client.clone().words(&format!("get counter-{key}")).succeed().stdout, "240\n");
    }
}

#[test]
fn ycsb_reads_only_whole_values_while_others_write_and_die() {
    let fabric = Fabric::new();
    let (_nodes, client) = cluster(&fabric);
    let start = |words| client.clone().words(words).spawn();
    [start("load 200"), start("load 200")].into_iter().for_each(|load| _ = load.succeed());
    let doomed = start("a 200 1000000000");
    let clients = [start("a 200 600"), start("a 200 600"), start("c 200 600")];
    clients.into_iter().for_each(|client| _ = client.succeed().assert_contains("a second"));
    assert_eq!(doomed.kill().stderr, "");
    start("c 200 600").succeed();
    start("c 400 600").output().assert_contains("is missing");
}

//! Checked traffic over a network that misbehaves, and past daemons and readers that do.

use cordage_testkit::{Cluster, Command, Fabric, Signal, have_program, skip, wait_until};

use crate::traffic::Stream;
use crate::{figure, ping_pong, wait_for_figure, wait_for_log};

/// Retries that last a few seconds, and those that last half a second.
const PATIENT: u8 = 17;
const HASTY: u8 = 14;

fn filtered(count: usize, policy: &str) -> Option<Cluster> {
    if !have_program("nft") {
        skip("the test needs nftables");
        return None;
    }
    Cluster::start(count, policy)
}

/// Ends the TCP connections that `selector` picks, as each next sends something.
fn reset(cluster: &Cluster, selector: &str) {
    let rule = format!("meta l4proto tcp {selector} reject with tcp reset");
    (0..2).for_each(|index| cluster.filter(index, &rule));
}

fn heal(cluster: &Cluster) {
    (0..2).for_each(|index| cluster.filter(index, ""));
}

#[test]
fn a_trunk_that_breaks_and_returns_loses_and_repeats_nothing() {
    let Some(cluster) = filtered(2, "") else { return };
    let mut stream = Stream::start(&cluster, PATIENT);
    wait_for_figure(&cluster[0], "h2", "own_connections", |count| count == 2);
    for connects in 2..4 {
        // Those that are made afresh are spared, so the time that this test takes does not count.
        let ports = cluster[0].plain("ss").words("-Htn state established").succeed().stdout;
        let ports =
            ports.split_whitespace().filter_map(|word| word.rsplit_once(':')).map(|it| it.1);
        let ports = ports.filter(|port| *port != "7470").collect::<Vec<_>>().join(",");
        reset(&cluster, &format!("tcp sport {{ {ports} }}"));
        wait_for_figure(&cluster[0], "h2", "connects", |count| count >= connects);
        stream.wait_for_progress();
    }
    stream.finish();
    assert!(cluster[0].total("retries") + cluster[1].total("retries") > 0);
}

#[test]
fn loss_and_a_short_partition_go_unnoticed() {
    let Some(cluster) = filtered(2, "") else { return };
    let mut stream = Stream::start(&cluster, HASTY);
    let dropped = || {
        let rules = cluster[1].plain("nft").privileged().words("list ruleset").succeed().stdout;
        rules.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse::<u64>().unwrap()
    };
    cluster.filter(0, "numgen random mod 100 0 drop");
    cluster.filter(1, "numgen random mod 100 0 counter drop");
    wait_until("packets were lost", || dropped() >= 5);
    stream.wait_for_progress();
    cluster.filter(1, "counter drop");
    wait_until("nothing got through", || dropped() >= 3);
    heal(&cluster);
    stream.finish();
}

#[test]
fn delay_and_jitter_go_unnoticed() {
    let Some(cluster) = Cluster::network(3) else { return };
    let Some(_delay) = cluster.delay(1, "4+2") else { return };
    cluster.start_daemons("");
    Stream::start(&cluster, HASTY).finish();
    assert!(figure(&cluster[0], "h2", "round_trip_nanoseconds") >= 2_000_000);
}

#[test]
fn a_long_partition_gives_retry_exceeded_and_the_trunk_returns() {
    let Some(cluster) = filtered(2, "") else { return };
    let stream = Stream::start(&cluster, HASTY);
    let set =
        |policy| (0..2).for_each(|index| cluster[index].reload(&cluster.config(index, policy)));
    cluster.filter(1, "drop");
    set("timeout = '200 ms'");
    stream.expect_retry_exceeded();
    // Only the second host is deaf. The first may hear it hang up before its own patience ends.
    wait_for_log(&cluster[1], "the trunk to host h1 is down: it has been silent for 200 ms");
    wait_for_log(&cluster[0], "the trunk to host h2 is down");
    assert!(figure(&cluster[0], "h2", "lost_frames") > 0);
    set("");
    heal(&cluster);
    cluster.wait_for_trunks();
    ping_pong(&cluster, 1);
}

#[test]
fn a_dead_daemon_gives_retry_exceeded_and_its_successor_starts_afresh() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    let peers = || cluster[0].hosts()[0]["peers"].as_u64().unwrap();
    // Retries that never run out, so that the old queue pair is still sending when the host returns.
    for timeout in [HASTY, 0] {
        let stream = Stream::start(&cluster, timeout);
        cluster[1].kill_daemon();
        cluster[0].wait_for_trunks(0);
        let mut old = Some(stream);
        old.take_if(|_| timeout == HASTY).into_iter().for_each(Stream::expect_retry_exceeded);
        assert_eq!(peers(), 1);
        cluster[1].start_daemon();
        cluster.wait_for_trunks();
        assert_eq!(peers(), 0);
        old.into_iter().for_each(Stream::expect_retry_exceeded);
        assert_eq!(figure(&cluster[1], "h1", "received_frames"), 0);
        // The new process has the endpoint number that the old one had.
        ping_pong(&cluster, 1);
        wait_until("the ended peer was forgotten", || peers() == 0);
    }
}

fn resident_kib(host: &Fabric) -> u64 {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", host.with_daemon(|it| it.id())));
    let status = status.unwrap();
    status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_stopped_reader_holds_up_nobody_else_and_breaks_no_connection() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    let stream = Stream::start(&cluster, HASTY);
    let signal = |name: &str| Command::host("kill").arg(name).arg(stream.target()).succeed();
    signal("-STOP");
    let stopped = std::time::Instant::now();

    // A second reader is offered 64 MiB at once, which is not acknowledged and so has no other bound.
    let options = "-F -c UC -s 1048576 -t 64 -r 512 -D 600";
    let mut reader = cluster[1].run("ib_send_bw").words(options).spawn();
    reader.wait_for_port(18515);
    let (before, sent) = (resident_kib(&cluster[1]), || figure(&cluster[0], "h2", "sent_bytes"));
    let start = sent();
    let _writer = cluster[0].run("ib_send_bw").words(options).arg(cluster.address(1)).spawn();
    wait_until("the flood began", || sent() > start + (2 << 20));
    reader.signal(Signal::STOP);
    let mut last = 0;
    wait_until("the flood was held back", || std::mem::replace(&mut last, sent()) == last);

    ping_pong(&cluster, 1);
    let grown = resident_kib(&cluster[1]).saturating_sub(before);
    assert!(grown < 8 << 10, "the daemon has grown by {grown} KiB");
    assert!(figure(&cluster[1], "h1", "buffered_bytes") < 1 << 20);
    wait_until("the stream's retry time had passed twice", || stopped.elapsed().as_millis() > 1200);
    signal("-CONT");
    stream.finish();
}

//! What a program can see of a socket, against kernel TCP.

use cordage_testkit::{Fabric, Process, Setup, require, wait_until};

use crate::{CASES, assert_accelerated, eager, run, totals};

/// Runs a file's cases on kernel TCP, which shows that they are right, and then on channels.
fn agree(file: &str) {
    let Some(fabric) = Setup::default().private_network().start_embedded() else { return };
    let cases = fabric.stage(CASES.path());
    fabric.plain(&cases).arg(file).succeed();
    run(&fabric, &cases).arg(file).succeed();
    assert_accelerated(&fabric, 10, 1000);
    eager(run(&fabric, &cases)).arg(file).succeed();
}

#[test]
fn streams() {
    agree("streams.c");
}

#[test]
fn waits() {
    agree("waits.c");
}

#[test]
fn handovers() {
    agree("handovers.c");
}

#[test]
fn changes_to_epoll_sets() {
    agree("changes.c");
}

#[test]
fn io_uring_gets_every_byte_and_is_named_as_the_reason() {
    let fabric = Fabric::embedded();
    let cases = fabric.stage(CASES.path());
    let kernel = fabric.plain(&cases).arg("uring.c").succeed();
    require!(!kernel.stdout.contains("no rings"), "io_uring is not allowed");
    run(&fabric, &cases).arg("uring.c").succeed();
    assert_accelerated(&fabric, 2, 1);
    let returns = serde_json::json!([{ "reason": "io_uring", "connections": 1 }]);
    assert_eq!(fabric.status()["socket_returns"], returns);
}

#[test]
fn random_calls_give_what_the_kernel_gives() {
    let Some(fabric) = Setup::default().private_network().start_embedded() else { return };
    let (cases, seeds) = (fabric.stage(CASES.path()), "--differential 0 80");
    let kernel = fabric.plain(&cases).words(seeds).succeed().stdout;
    let ours = run(&fabric, &cases).words(seeds).succeed().stdout;
    let difference = kernel.lines().zip(ours.lines()).find(|(kernel, ours)| kernel != ours);
    assert_eq!((difference, ours.len()), (None, kernel.len()));
    assert_accelerated(&fabric, 80, 1 << 19);
}

#[test]
fn a_full_file_system_costs_only_speed() {
    let Some(fabric) = Setup::default().shm_bytes(1 << 20).start_embedded() else { return };
    let cases = "sizes_around sendfile_keeps two_threads a_write_that";
    run(&fabric, fabric.stage(CASES.path())).words(cases).succeed();
    assert_accelerated(&fabric, 1, 100);
}

#[test]
fn ten_thousand_idle_connections_take_under_100_mb_and_no_time() {
    const HOLDERS: usize = 5;
    const EACH: u64 = 2000;
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    require!(limit.is_none_or(|limit| limit > 2 * EACH + 50), "too few descriptors are allowed");
    require!(rustix::param::page_size() == 4096, "a connection takes a page");
    let Some(fabric) = Setup::default().private_network().start_embedded() else { return };
    let holders = [(); HOLDERS].map(|()| {
        let command = eager(run(&fabric, fabric.stage(CASES.path())));
        let mut holder = command.args(["--idle", &EACH.to_string()]).spawn();
        holder.wait_for_output("idle");
        holder
    });
    let field = |holder: &Process, name: &str| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", holder.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap().to_owned();
        line.split_whitespace().next().unwrap().to_owned()
    };
    let sum = |name| holders.iter().map(|it| field(it, name).parse::<u64>().unwrap()).sum::<u64>();
    // With its courier gone, the one thread left sleeps without a timeout.
    let is_idle = |it| field(it, "Threads:") == "1" && field(it, "State:") == "S";
    wait_until("the couriers have ended", || holders.iter().all(is_idle));
    let switches = sum("voluntary_ctxt_switches:");
    // Each run sweeps. What stays is the totals, and a name for each end of each channel.
    let names_after_a_sweep = || {
        run(&fabric, "true").succeed();
        fabric.files().iter().filter(|file| file.starts_with("sockets")).count() as u64
    };
    assert_eq!(names_after_a_sweep(), 1 + 2 * HOLDERS as u64 * EACH);
    assert_eq!(sum("voluntary_ctxt_switches:"), switches);
    // A holder has both ends, so it counts each shared page twice.
    let kibibytes = [sum("RssShmem:") / 2, sum("RssAnon:"), sum("VmPTE:")];
    assert!(kibibytes.iter().sum::<u64>() * 1024 < 100_000_000, "{kibibytes:?}");

    holders.into_iter().for_each(|holder| _ = holder.kill());
    // Whoever reads a process's entries in `/proc` keeps its mappings for that long.
    wait_until("the channels have been swept away", || names_after_a_sweep() == 1);
    assert_eq!(totals(&fabric).0, HOLDERS as u64 * EACH);
}

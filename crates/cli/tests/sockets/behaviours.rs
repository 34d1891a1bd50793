//! What a program can see of a socket, against kernel TCP.

use cordage_testkit::{Fabric, Setup, require, wait_until};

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
fn idle_connections_take_a_page_each_and_no_time() {
    const CONNECTIONS: u64 = 1000;
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    require!(limit.is_none_or(|limit| limit > 3 * CONNECTIONS), "too few descriptors are allowed");
    let fabric = Fabric::embedded();
    let command = run(&fabric, fabric.stage(CASES.path()));
    let mut holder = command.args(["--idle", &CONNECTIONS.to_string()]).spawn();
    holder.wait_for_output("idle");
    let field = |name: &str| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", holder.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap().to_owned();
        line.split_whitespace().next().unwrap().to_owned()
    };
    // With the courier gone, the one thread left sleeps without a timeout.
    wait_until("the courier has ended", || field("Threads:") == "1" && field("State:") == "S");
    let switches = field("voluntary_ctxt_switches:");
    assert_eq!(totals(&fabric).0, CONNECTIONS);
    assert_eq!(field("voluntary_ctxt_switches:"), switches);
    // Both ends are in this process, so it counts each shared page twice.
    let [shared, private] = ["RssShmem:", "RssAnon:"].map(|it| field(it).parse::<u64>().unwrap());
    let each = (shared / 2 + private) / CONNECTIONS;
    assert!(each <= 2 * rustix::param::page_size() as u64 / 1024, "{each} KiB a connection");

    holder.kill();
    run(&fabric, "true").succeed();
    let left = fabric.files().into_iter().filter(|file| file.starts_with("sockets"));
    assert_eq!(left.collect::<Vec<_>>(), [std::path::Path::new("sockets/totals")]);
}

//! Redis and RocksDB, with and without tiering.

use std::fs;
use std::time::{Duration, Instant};

use cordage_testkit::{Command, Fabric, Process, Signal, repository};

/// The defaults are 300 ms, 9.6 s and 38.4 s.
const PERIODS: &str = "--scan 200ms --longest-scan 800ms --epoch 3.2s";
/// Six epochs.
const SETTLING: Duration = Duration::from_secs(20);
const KEYS: u32 = 1_000_000;

/// What starts a program, and how long to run it before it is measured.
fn launcher(fabric: &Fabric, is_tiered: bool) -> (Command, Duration) {
    let (command, settling) = match is_tiered {
        true => (
            fabric.cordage_with_ptrace().words(&format!("tier run --to file:cold {PERIODS} --")),
            SETTLING,
        ),
        false => (fabric.plain("env"), Duration::from_secs(2)),
    };
    (command.timeout(Duration::from_secs(600)), settling)
}

/// The resident MiB of a program, of its pager, and of the pager's guardian and agent.
fn resident(fabric: &Fabric, program: &Process) -> f64 {
    let mut all = vec![program.id().to_string()];
    if let Some(pager) = fabric.status()["tiers"][0]["pager"].as_str() {
        let children = fs::read_to_string(format!("/proc/{pager}/task/{pager}/children"));
        all.extend(children.expect("list the pager's children").split_whitespace().map(Into::into));
        all.push(pager.into());
    }
    let kibibytes = |pid: &String| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse::<f64>().ok()
    };
    all.iter().map(|pid| kibibytes(pid).expect("the process is running")).sum::<f64>() / 1024.0
}

/// The resident MiB, and the thousands of GETs a second on the first tenth of a million 1,000-byte values.
pub(crate) fn redis(is_tiered: bool) -> (f64, f64) {
    let fabric = Fabric::embedded();
    let (port, (launcher, settling)) = (fabric.free_port(), launcher(&fabric, is_tiered));
    let server = launcher.words(&format!("redis-server --bind 127.0.0.1 --port {port}"));
    let mut server = server.args(["--save", ""]).spawn();
    server.wait_for_port(port);
    let load = format!(
        "local value = string.rep('v', 1000) \
         for key = 0, {KEYS} - 1 do redis.call('SET', string.format('key:%012d', key), value) end"
    );
    fabric.plain("redis-cli").words(&format!("-e -p {port} eval")).args([&load, "0"]).succeed();
    let rate = |count: u32| {
        let words = format!("-p {port} -t get -r {} -n {count} --csv", KEYS / 10);
        let output = fabric.plain("redis-benchmark").words(&words).succeed().stdout;
        let rate = output
            .split_once("\"GET\",\"")
            .and_then(|(_, rest)| rest.split('"').next()?.parse().ok());
        rate.unwrap_or_else(|| panic!("no rate in:\n{output}"))
    };
    let start = Instant::now();
    while start.elapsed() < settling {
        rate(100_000);
    }
    // About an epoch, so that its scans and migrations count.
    let rate: f64 = rate(400_000);
    (resident(&fabric, &server), rate / 1e3)
}

/// The resident MiB after the hot set has been in this many places.
pub(crate) fn rocksdb(is_tiered: bool, phases: u32) -> f64 {
    let fabric = Fabric::embedded();
    let (program, (launcher, settling)) =
        (fabric.scratch().join("rocksdb-hot"), launcher(&fabric, is_tiered));
    let source = repository().join("crates/bench/c/rocksdb-hot.c");
    let compiler = Command::host("cc").words("-O2 -Wall -Wextra -Werror").arg(source);
    compiler.words("-lrocksdb -o").arg(&program).succeed();
    let mut running =
        launcher.arg(program).words(&format!("db {phases} {}", settling.as_secs())).spawn();
    for phase in 1..=phases {
        running.wait_for_output(&format!("phase {phase}"));
        if phase < phases {
            running.signal(Signal::USR1);
        }
    }
    resident(&fabric, &running)
}

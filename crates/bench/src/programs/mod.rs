//! The stock programs that take the measurements, and how to read what they print.

pub(crate) mod connect;
pub(crate) mod disk;
pub(crate) mod gate;
pub(crate) mod hosts;
pub(crate) mod mpi;
pub(crate) mod perftest;
pub(crate) mod roce;
pub(crate) mod sched;
pub(crate) mod sockets;
pub(crate) mod switch;
pub(crate) mod tasks;
pub(crate) mod tier;
pub(crate) mod ucx;

use std::path::PathBuf;

use cordage_testkit::{Command, Fabric, Mode, Output, Setup, build_example};
use rustix::thread::{CpuSet, sched_getaffinity};

/// What one run of a point-to-point test found.
pub(crate) struct Rate {
    messages_per_second: f64,
    message_bytes: u64,
}

impl Rate {
    pub(crate) fn millions_per_second(&self) -> f64 {
        self.messages_per_second / 1e6
    }

    pub(crate) fn gigabytes_per_second(&self) -> f64 {
        self.messages_per_second * self.message_bytes as f64 / 1e9
    }
}

/// A managed fabric in this mode, or else one without a daemon.
fn fabric(mode: Option<Mode>) -> Fabric {
    let managed = |mode| Setup::default().start_in(mode).expect("this machine offers the mode");
    mode.map_or_else(Fabric::embedded, managed)
}

/// Builds an optimised example. With the same packages and features for each, they share what they depend on.
fn example(name: &str) -> PathBuf {
    build_example("--release --workspace --features gate", name)
}

/// The same two for every program.
fn two_cpus() -> (usize, usize) {
    let allowed = sched_getaffinity(None).expect("read the CPU affinity");
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    cpus.next().zip(cpus.next()).expect("benchmarks need two CPUs")
}

/// Runs a server and its client on a CPU each.
fn pinned_pair(server: Command, port: u16, client: Command) -> Output {
    let (first, second) = two_cpus();
    server.pin(first).serve(port, client.pin(second)).1
}

/// Confines a host's daemon to the CPU that the host's program has.
fn pin_daemon(host: &cordage_testkit::Fabric, cpu: usize) {
    let mut set = rustix::thread::CpuSet::new();
    set.set(cpu);
    let daemon = rustix::process::Pid::from_raw(host.with_daemon(|daemon| daemon.id()) as i32);
    rustix::thread::sched_setaffinity(daemon, &set).expect("pin the daemon");
}

/// The last line of `text` that consists of `N` numbers.
#[track_caller]
fn numbers<const N: usize>(text: &str) -> [f64; N] {
    let parse = |line: &str| {
        let numbers: Result<Vec<f64>, _> = line.split_whitespace().map(str::parse).collect();
        numbers.ok()?.try_into().ok()
    };
    text.lines()
        .rev()
        .find_map(parse)
        .unwrap_or_else(|| panic!("no line of {N} numbers in:\n{text}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_full_line_of_numbers_is_the_result() {
        let text = " #bytes #iterations rate\n 2 10 0.5\n 8\t10   1.25\n 7 7\n-----\n";
        assert_eq!(super::numbers(text), [8.0, 10.0, 1.25]);
    }
}

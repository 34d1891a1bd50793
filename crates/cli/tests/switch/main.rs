//! `cordage switch`, between network namespaces and machines. Every switch is in a namespace of its own.

mod chains;
mod commands;
mod containers;
mod guest;
mod hosts;
mod machines;
mod monitor;
mod tenants;

use cordage_testkit::{Command, Container, wait_until};
use serde_json::Value;

/// One ping to 10.0.0.N, which is given a second. A neighbour that failed earlier is asked for afresh.
fn ping(from: &Container, number: u8, options: &str) -> bool {
    let line =
        format!("ip neigh flush nud failed; busybox ping -c 1 -W 1 {options} 10.0.0.{number}");
    from.sh(&line).output().status.success()
}

#[track_caller]
fn reaches(from: &Container, number: u8) {
    wait_until(&format!("10.0.0.{number} answered"), || ping(from, number, ""));
}

/// Sends this much by TCP to the container with the address 10.0.0.N.
#[track_caller]
fn transfer(from: &Container, (to, number): (&Container, u8), options: &str) {
    let server = to.serve("iperf3 -s -1", 5201);
    from.sh(&format!("iperf3 -c 10.0.0.{number} {options}")).succeed();
    server.succeed();
}

/// The same each way.
#[track_caller]
fn exchange(one: (&Container, u8), other: (&Container, u8), options: &str) {
    transfer(one.0, other, options);
    transfer(other.0, one, options);
}

#[track_caller]
fn refused(command: Command, why: &str) {
    let output = command.output();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output}");
    output.assert_contains(why);
}

#[track_caller]
fn json(command: Command) -> Value {
    serde_json::from_str(&command.arg("--json").succeed().stdout).unwrap()
}

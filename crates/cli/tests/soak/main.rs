//! A short soak, and a defect for each of its checks.

use std::time::Duration;

use cordage_soak::{Flaw, Soak, Workload};

#[test]
fn a_short_soak_passes() {
    let soak = Soak { time: Duration::from_secs(15), seed: 1, verbose: false, flaw: None };
    if let Some(Err(failure)) = soak.run() {
        panic!("{failure}");
    }
}

#[track_caller]
fn assert_found(flaw: Flaw, reasons: &[&str]) {
    let soak = Soak { time: Duration::ZERO, seed: 1, verbose: false, flaw: Some(flaw) };
    let Some(outcome) = soak.run() else { return };
    let failure = outcome.expect_err("the flaw went unnoticed");
    assert!(reasons.iter().all(|reason| failure.reason.contains(reason)), "{failure}");
    assert!(failure.evidence.contains("serving"), "{failure}");
}

#[test]
fn one_wrong_bit_fails_each_workload() {
    assert_found(Flaw::WrongData(Workload::Mpi), &["mpi got wrong data: byte 0"]);
    assert_found(Flaw::WrongData(Workload::Redis), &["got wrong data", "in a reply"]);
    assert_found(Flaw::WrongData(Workload::Volumes), &["got wrong data: block"]);
}

#[test]
fn what_the_schedule_does_not_explain_fails() {
    assert_found(Flaw::Death, &["store-b ended, and no fault explains it"]);
    assert_found(Flaw::Break, &["broke, and no fault explains it"]);
}

#[test]
fn a_hang_fails() {
    assert_found(Flaw::Hang, &["client-1 makes no progress"]);
}

#[test]
fn a_workload_that_bypasses_the_fabric_fails() {
    assert_found(Flaw::Bypass, &["client-2 does not use the fabric", "client-local does not use"]);
}

#[test]
fn growth_fails() {
    let grown = ["client-1: private KiB", "client-1: descriptors", "client-1: mappings"];
    assert_found(Flaw::Leak, &[&grown[..], &["h3: KiB", "h3: files"]].concat());
}

//! `--progress-cpu`.

use std::path::Path;

use cordage_testkit::Fabric;
use rustix::thread::{CpuSet, sched_getaffinity};

fn last_cpu() -> String {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).rfind(|cpu| allowed.is_set(*cpu)).unwrap().to_string()
}

#[test]
fn the_thread_keeps_to_its_cpu_and_serves_a_program_that_makes_no_call() {
    let (fabric, cpu) = (Fabric::embedded(), last_cpu());
    let port = fabric.free_port();
    let options = format!("-F -n 50 -p {port}");
    let mut server =
        fabric.run_with(&["--progress-cpu", &cpu], "ib_atomic_lat").words(&options).spawn();
    server.wait_for_port(port);
    let read = |thread: &Path, file| std::fs::read_to_string(thread.join(file)).unwrap();
    let threads = std::fs::read_dir(format!("/proc/{}/task", server.id())).unwrap();
    let mut threads = threads.map(|thread| thread.unwrap().path());
    let thread = threads.find(|thread| read(thread, "comm") == "cordage\n").unwrap();
    let status = read(&thread, "status");
    assert!(status.contains(&format!("Cpus_allowed_list:\t{cpu}\n")), "{status}");
    let ticks = || read(&thread, "stat").split(' ').nth(13).unwrap().parse::<u64>().unwrap();
    server.wait_until("the idle thread to use its CPU", |_| ticks() >= 10);

    fabric.run("ib_atomic_lat").words(&options).arg("127.0.0.1").succeed();
    server.succeed();
    fabric.assert_carried(50, 400);
}

#[test]
fn the_verbs_behave_as_without_it() {
    let fabric = Fabric::embedded();
    let cases = fabric.stage(crate::verbs::CASES.path());
    let cases = fabric.run_with(&["--progress-cpu", &last_cpu()], cases);
    cases.words("--cold events retries").timeout(std::time::Duration::from_secs(300)).succeed();
}

#[test]
fn a_cpu_that_cannot_be_had_is_refused() {
    let fabric = Fabric::embedded();
    let output = fabric.run_with(&["--progress-cpu", "100000"], "true").output();
    output.assert_contains("CPU does not exist");
    let output = fabric.run("true").env("CORDAGE_PROGRESS_CPU", "first").output();
    output.assert_contains("CORDAGE_PROGRESS_CPU must be");
}

//! What happens when a part of tiering fails, or is not allowed.

use std::os::unix::process::ExitStatusExt;

use cordage_testkit::{Signal, wait_until};
use rustix::process::{Pid, kill_process};

use crate::*;

/// A program whose 16 MiB are cold, and its row.
fn cold_program(fabric: &Fabric, places: &str) -> (Process, Value) {
    let mut program = case(fabric, &format!("{places} {EAGER}"), "hold").spawn();
    program.wait_for_output("filled");
    let row = await_row((fabric, &mut program), "all was cold", |row| {
        number(row, "cold_bytes") >= 16 * MIB
    });
    (program, row)
}

fn signal(pid: u64, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn assert_stopped(program: Process, why: &str) {
    let output = program.output();
    output.assert_contains(why);
    assert!(
        output.status.signal() == Some(libc::SIGKILL) && !output.stdout.contains("verified"),
        "{output}"
    );
}

#[test]
fn the_clock_takes_over_from_a_dead_agent() {
    let Some(fabric) = fabric() else { return };
    let mut program =
        case(&fabric, "--to file:cold --scan 10ms --epoch 3s --listen 127.0.0.1:7000", "hold")
            .spawn();
    program.wait_for_output("filled");
    let agent = fabric.cordage().words("tier agent 127.0.0.1:7000").spawn();
    await_row((&fabric, &mut program), "it attached", |row| row["decider"] == "agent");
    drop(agent);
    program.wait_for_output("the agent was dismissed");
    await_row((&fabric, &mut program), "pages left", |row| {
        row["decider"] == "fallback" && number(row, "cold_bytes") >= 16 * MIB
    });
    program.signal(Signal::USR1);
    program.succeed().assert_contains("verified");
}

#[test]
fn an_agent_that_cannot_attach_says_why() {
    // The pager takes the tenant's one endpoint.
    let fabric = Fabric::managed("[tenant.small]\nusers = [65534]\nmax_endpoints = 1\n");
    if can_tier(&Fabric::embedded()) {
        let mut program = case(&fabric, &format!("--to file:cold {QUICK}"), "hold").spawn();
        program.wait_for_output("filled");
        program.wait_for_output("the agent cannot attach, so the clock policy decides: ");
        program.signal(Signal::USR1);
        program.succeed().assert_contains("verified").assert_contains("endpoint");
    }
}

#[test]
fn a_full_tier_stops_eviction_and_says_so() {
    let setup = cordage_testkit::Setup::default().shm_bytes(12 * MIB);
    let Some(fabric) = setup.start_embedded().filter(can_tier) else { return };
    let _lender = lend(&fabric, "--name small --size 8MiB");
    for places in ["--to fabric:small", "--to file:cold --size 2MiB", "--to file:/dev/shm/cold"] {
        let mut program = case(&fabric, &format!("{places} {EAGER}"), "hold").spawn();
        program.wait_for_output("filled");
        program.wait_for_output("the cold tier is full at ");
        await_row((&fabric, &mut program), "status said so", |row| {
            number(row, "full") == 1 && number(row, "hot_bytes") >= 4 * MIB
        });
        program.signal(Signal::USR1);
        program.succeed().assert_contains("verified");
    }
}

#[test]
fn a_stopped_process_holds_up_no_other() {
    let Some(fabric) = fabric() else { return };
    let program = case(&fabric, &format!("--to file:cold {EAGER}"), "stopped").spawn();
    program.succeed().assert_contains("verified");
}

#[test]
fn one_of_two_lenders_can_be_lost() {
    let Some(fabric) = fabric() else { return };
    let (first, _second) = (lend(&fabric, "--name a"), lend(&fabric, "--name b"));
    let (program, row) = cold_program(&fabric, "--to fabric:a --to fabric:b");
    assert_eq!(number(&row, "copies"), 2);
    drop(first);
    program.signal(Signal::USR1);
    program
        .succeed()
        .assert_contains("verified")
        .assert_contains("the lender \"b\" has every page");
}

#[test]
fn the_loss_of_a_pages_only_copy_stops_the_program() {
    let Some(fabric) = fabric() else { return };
    let lender = lend(&fabric, "--name a");
    let (program, _) = cold_program(&fabric, "--to fabric:a");
    drop(lender);
    program.signal(Signal::USR1);
    assert_stopped(program, "of which no sound copy is left");
}

#[test]
fn a_damaged_page_is_never_read() {
    let Some(fabric) = fabric() else { return };
    let (program, row) = cold_program(&fabric, "--to file:cold");
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", number(&row, "pager"))).unwrap();
    let is_it =
        |path: &std::path::PathBuf| path.read_link().is_ok_and(|it| it.ends_with("cold (deleted)"));
    let file = descriptors.flatten().map(|entry| entry.path()).find(is_it).unwrap();
    let file = std::fs::File::options().write(true).open(file).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &vec![0xff; MIB as usize], 8 * MIB).unwrap();
    file.sync_all().unwrap();
    program.signal(Signal::USR1);
    assert_stopped(program, "the file \"cold\" has a damaged page");
}

#[test]
fn no_process_reads_zeroes_when_the_pager_is_killed() {
    let Some(fabric) = fabric() else { return };
    let mut program = case(&fabric, &format!("--to file:cold {EAGER}"), "orphan").spawn();
    program.wait_until("it forked", |program| program.stdout().ends_with('\n'));
    let child: u64 = program.stdout().trim().strip_prefix("forked ").unwrap().parse().unwrap();
    signal(
        number(&await_row((&fabric, &mut program), "it had a pager", |_| true), "pager"),
        Signal::KILL,
    );
    wait_until("it was said", || program.stderr().contains("the pager has died"));
    signal(child, Signal::USR1);
    wait_until("the child had ended", || {
        std::fs::read_to_string(format!("/proc/{child}/stat"))
            .map_or(true, |it| it.contains(") Z "))
    });
    // A child that had read zeroes would have named the line of its check.
    assert!(!program.stderr().contains("line "), "{}", program.stderr());
    assert_stopped(program, "the program is stopped");
}

#[test]
fn refusals_name_their_cause() {
    let Some(fabric) = fabric() else { return };
    let denied = fabric.cordage().words("tier run --to file:cold true").output();
    assert_eq!(denied.assert_contains("needs CAP_SYS_PTRACE").status.code(), Some(125));
    std::fs::write(fabric.scratch().join("precious"), "data").unwrap();
    for (options, why) in [
        ("--to file:precious", "cannot use the file \"precious\": File exists"),
        ("--to fabric:nobody", "it is not running; `cordage tier lend` starts one"),
        ("--to file:a --to file:a", "is given twice"),
        ("--to file:a --to file:b --to file:c", "one place, or to two"),
        (
            "--to file:a --scan 1s --longest-scan 0.5s",
            "the longest scan period is under the shortest",
        ),
        ("--to cold.img", "must be file:PATH"),
    ] {
        assert!(!tier(&fabric, options).arg("true").output().assert_contains(why).status.success());
    }
    assert_eq!(std::fs::read(fabric.scratch().join("precious")).unwrap(), b"data");
    let _lender = lend(&fabric, "--name a");
    fabric.cordage().words("tier lend --name a").output().assert_contains("is running already");
    let exit = tier(&fabric, "--to file:cold").args(["sh", "-c", "exit 7"]).output();
    assert_eq!((exit.status.code(), &*exit.stderr), (Some(7), ""));
}

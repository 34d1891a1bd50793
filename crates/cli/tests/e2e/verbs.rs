//! The verbs' behaviour, checked by the cases in `tests/c/verbs`, a topic at a time.

use std::time::Duration;

use cordage_testkit::{CProgram, Command, Fabric, Setup, repository, require};

const CASES_DIRECTORY: &str = "crates/cli/tests/c/verbs/cases";
pub static CASES: CProgram =
    CProgram::new("verbs-cases", &["crates/cli/tests/c/verbs/harness", CASES_DIRECTORY]);

fn cases(fabric: &Fabric) -> Command {
    fabric.run(fabric.stage(CASES.path())).timeout(Duration::from_secs(300))
}

/// Makes two tests of each topic that moves data between processes.
macro_rules! topics {
    ($($topic:ident)*) => {
        const TOPICS: &[&str] = &[$(stringify!($topic)),*];

        $(#[test]
        fn $topic() {
            run_topic(&Fabric::new(), stringify!($topic));
        })*

        mod in_a_container {
            use super::*;

            $(#[test]
            fn $topic() {
                let Some(fabric) = Setup::default().container().start() else { return };
                run_topic(&fabric, stringify!($topic));
                assert_eq!(fabric.total("shortcut_operations"), 0);
            })*
        }
    };
}

topics!(churn events extended footprint memory operations peers posting protection retries sizes srq states
    unreliable);

fn run_topic(fabric: &Fabric, topic: &str) {
    let output = cases(fabric).arg(topic).succeed();
    assert_eq!(output.stderr, "", "the library printed unasked");
    fabric.assert_carried(1, 1);
}

#[test]
fn objects() {
    cases(&Fabric::new()).arg("objects").succeed();
}

#[test]
fn huge() {
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap();
    let available = memory.split("MemAvailable:").nth(1).unwrap().split_whitespace().next();
    let kibibytes: u64 = available.unwrap().parse().unwrap();
    require!(kibibytes > 5 << 20, "messages of 2 GiB need 5 GiB of free memory");
    let fabric = Fabric::new();
    cases(&fabric).arg("huge").succeed();
    fabric.assert_carried(3, 4 << 30);
}

#[test]
fn every_topic_has_a_test() {
    for file in repository().join(CASES_DIRECTORY).read_dir().unwrap() {
        let path = file.unwrap().path();
        let topic = path.file_stem().unwrap().to_str().unwrap();
        assert!(TOPICS.contains(&topic) || ["objects", "huge"].contains(&topic), "{topic}");
    }
}

#[test]
fn a_refused_request_counts_no_bytes() {
    let fabric = Fabric::new();
    let case = "protection/a_bad_remote_key_range_or_right_touches_nothing";
    cases(&fabric).args(["--cold", case]).succeed();
    assert_eq!(fabric.total("bytes_received"), 0);
}

/// What holds only for a fabric without a daemon.
mod embedded {
    use super::*;

    /// A link that is busy soon gets a dedicated ring, unless there is no room for one.
    #[test]
    fn lanes_alone_carry_everything() {
        let Some(fabric) = Setup::default().deny_process_vm().shm_bytes(1 << 20).start_embedded()
        else {
            return;
        };
        cases(&fabric).words("--cold sizes operations protection srq unreliable").succeed();
        fabric.assert_carried(1, 1);
    }

    #[test]
    fn a_passive_target_is_reached_by_the_shortcut() {
        let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        require!(scope.map_or(true, |scope| scope.trim() == "0"), "Yama forbids process_vm_writev");
        let fabric = Fabric::embedded();
        cases(&fabric).args(["--cold", "memory/any_kind_of_memory_can_be_registered"]).succeed();
        assert_ne!(fabric.total("shortcut_operations"), 0);
    }

    #[test]
    fn killed_processes_leave_no_files_once_the_fabric_is_next_used() {
        let fabric = Fabric::embedded();
        let open_and_close = || cases(&fabric).arg("churn/opening_the_device").succeed();
        open_and_close();
        let at_rest = fabric.files();

        // Here a survivor sees the death.
        cases(&fabric).arg("peers/a_killed_peer_exhausts_the_retries").succeed();
        open_and_close();
        assert_eq!(fabric.files(), at_rest);

        // Here nobody does.
        let port = fabric.free_port();
        let mut server = fabric.run("ibv_rc_pingpong").words(&format!("-p {port}")).spawn();
        server.wait_for_port(port);
        assert_ne!(fabric.files(), at_rest);
        server.kill();
        open_and_close();
        assert_eq!(fabric.files(), at_rest);
    }
}

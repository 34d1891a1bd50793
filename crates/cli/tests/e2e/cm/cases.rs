//! The cases in `tests/c/cm`.

use cordage_testkit::{CProgram, Fabric, PRIVATE_ADDRESS, Setup, SoftRoce, repository};

const DIRECTORY: &str = "crates/cli/tests/c/cm";
static CASES: CProgram = CProgram::new("cm-cases", &[DIRECTORY]);

fn run(fabric: &Fabric, arguments: &str) -> String {
    let output = fabric.run(fabric.stage(CASES.path())).words(arguments).succeed();
    assert_eq!(output.stderr, "", "the library printed unasked");
    output.stdout
}

/// Makes a test of each case, which runs it on both loopback addresses.
macro_rules! cases {
    ($($case:ident)*) => {
        const ON_ANY_ADDRESS: &[&str] = &[$(stringify!($case)),*];

        $(#[test]
        fn $case() {
            let fabric = Fabric::new();
            for address in ["127.0.0.1", "::1"] {
                run(&fabric, &format!("{} {address}", stringify!($case)));
            }
        })*
    };
}

cases!(terms_and_private_data rejections simultaneous_disconnect killed_server killed_client
    external_queue_pair_and_notify synchronous_ids child_connects_to_its_parent udp_port_space
    multicast a_port_has_one_owner reuseaddr bad_calls events_follow_their_id signals cancellation
    channel_made_before_fork unreliable_connection more_clients_than_the_backlog stopped_server);

const OTHERS: &[&str] = &[
    "late_listener",
    "afonly",
    "foreign_address",
    "reconnects",
    "each_address_in_one_thread",
    "freed_channel",
];

#[test]
fn every_case_has_a_test() {
    for file in repository().join(DIRECTORY).read_dir().unwrap() {
        let source = std::fs::read_to_string(file.unwrap().path()).unwrap();
        for case in source.lines().filter_map(|line| line.strip_prefix("CASE(")?.split(')').next())
        {
            assert!(ON_ANY_ADDRESS.contains(&case) || OTHERS.contains(&case), "{case}");
        }
    }
}

#[test]
fn afonly() {
    run(&Fabric::new(), "afonly 127.0.0.1");
}

#[test]
fn late_listener() {
    run(&Fabric::new(), "late_listener 127.0.0.1");
}

#[test]
fn freed_channel() {
    run(&Fabric::new(), "freed_channel 127.0.0.1");
}

#[test]
fn reconnects() {
    let fabric = Fabric::new();
    run(&fabric, "reconnects 127.0.0.1");
    fabric.assert_carried(3000, 3000 * 4);
}

#[test]
fn the_hosts_own_addresses_are_served_and_no_others() {
    let Some(fabric) = Setup::default().container().private_network().start() else { return };
    let served =
        run(&fabric, &format!("each_address_in_one_thread 127.0.0.2 ::1 {PRIVATE_ADDRESS}"));
    assert_eq!(served.matches(" on cordage0\n").count(), 3, "{served}");
    run(&fabric, &format!("foreign_address 192.0.2.2 {PRIVATE_ADDRESS}"));
}

/// The cases run on the kernel alone, which shows that they expect the right things. Then they run
/// under cordage, on Soft-RoCE's address and on loopback, where every channel serves both devices.
#[test]
fn beside_soft_roce() {
    let Some(guest) = SoftRoce::new() else { return };
    guest.stage(CASES.path());
    // The kernel retries after a full backlog every four seconds, which would take too long.
    let quick = ON_ANY_ADDRESS.iter().filter(|case| !case.contains("backlog"));
    let cases = quick.copied().collect::<Vec<_>>().join(" ") + " afonly";
    // Programs start much sooner from the guest's own memory.
    let script = r#"
        export HOME=/tmp PATH=/tmp:$PATH cases
        cp cm-cases /tmp
        all='for address; do for case in $cases; do
            echo $case $address; timeout 60 cm-cases $case $address
        done; done'
        sh -ec "$all" sh 192.0.2.1
        cordage run -- sh -ec "$all" sh 192.0.2.1 127.0.0.1
        cordage run -- cm-cases each_address_in_one_thread 192.0.2.1 127.0.0.1 192.0.2.1"#;
    let output = guest.run("sh").args(["-ec", &format!("cases='{cases}'{script}")]).succeed();
    output.assert_contains("192.0.2.1 on rxe0\n127.0.0.1 on cordage0\n192.0.2.1 on rxe0\n");
}

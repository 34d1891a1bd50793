//! Under a daemon, a tenant breaks and captures only its own, and an operator anybody's.

use cordage_testkit::{Fabric, Signal, have_program, is_root, require};

use crate::{decode, fault, listening, rules};

const ALICE: u32 = 61001;
const BOB: u32 = 61002;
const CONFIG: &str = "[tenant.alice]\nusers = 61001\n[tenant.bob]\nusers = 61002\n";

fn is_down(fabric: &Fabric, user: u32) -> bool {
    fabric.run_as(user, "ibv_devinfo").succeed().stdout.contains("PORT_DOWN")
}

#[test]
fn rules_stay_within_a_tenant_unless_an_operator_gives_them() {
    require!(is_root(), "the test needs several users");
    let fabric = Fabric::managed(CONFIG);
    let by = |user, words| fabric.as_user(user, fault(&fabric, words));
    let operator = |words| fault(&fabric, words).privileged();
    let down = || [ALICE, BOB].map(|user| is_down(&fabric, user));

    by(ALICE, "add port-down").succeed();
    assert_eq!(down(), [true, false]);
    assert!(rules(by(BOB, "list")).is_empty());
    for words in ["add rnr --tenant alice", "clear --tenant alice", "list --tenant nobody"] {
        by(BOB, words).output().assert_contains("only root and the daemon's own user");
    }
    by(BOB, "clear").succeed();
    assert_eq!(rules(operator("list"))[0]["tenant"], "alice");

    operator("add port-down --tenant bob").succeed();
    assert_eq!(down(), [true, true]);
    operator("clear 1").output().assert_contains("several tenants have a rule 1");
    operator("add rnr --tenant carol").output().assert_contains("the tenants are alice, bob");
    operator("clear").succeed().assert_contains("rule 1 of the tenant \"bob\"");
    assert_eq!(down(), [false, false]);

    let run = fabric.run_with(&["--fault", "port-down"], "ibv_devinfo");
    fabric.as_user(BOB, run).succeed().assert_contains("PORT_DOWN").assert_contains("fired once");

    // Who had the old board must have no hold on the tenant's new members.
    by(ALICE, "add port-down").succeed();
    fabric.reload("[tenant.alice]\nusers = 61002\n");
    assert!(!is_down(&fabric, BOB));
}

#[test]
fn a_capture_shows_a_tenant_its_own_traffic_and_an_operator_all() {
    require!(is_root() && have_program("tshark"), "the test needs several users, and tshark");
    let fabric = Fabric::managed(CONFIG);
    let rping =
        |user, words: &str| fabric.run_as(user, "rping").words(&format!("{words} -p {user}"));
    let servers = [ALICE, BOB].map(|user| listening(&fabric, rping(user, "-s -P")));
    let capture = |words: &str| fabric.cordage().arg("capture").words(words);
    for words in [format!("--pid {} stolen", servers[0].id()), "--tenant alice stolen".into()] {
        assert!(!fabric.as_user(BOB, capture(&words)).output().status.success());
    }

    let captures = [fabric.as_user(BOB, capture("own")), capture("all").privileged()].map(|it| {
        let mut capture = it.spawn();
        capture.wait_for_output("capturing");
        capture
    });
    for user in [ALICE, BOB] {
        rping(user, "-c -C 1 -a 127.0.0.1").succeed();
    }
    for capture in captures {
        capture.signal(Signal::TERM);
        capture.succeed();
    }
    let ports = |file: &str| {
        let packets = decode(&fabric.scratch().join(file), "infiniband.cm.req.serviceid.dport");
        let ports = packets.concat().into_iter().filter(|port| !port.is_empty());
        Vec::from_iter(std::collections::BTreeSet::from_iter(ports))
    };
    assert_eq!(ports(&format!("home-{BOB}/own")), [format!("{BOB:#x}")]);
    assert_eq!(ports("all"), [ALICE, BOB].map(|port| format!("{port:#x}")));
}

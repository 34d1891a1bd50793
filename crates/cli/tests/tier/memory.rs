//! A program sees its memory unchanged, and its cold pages leave.

use cordage_testkit::{Cluster, Signal, Terminal, wait_until};

use crate::*;

#[test]
fn every_call_works_on_cold_pages() {
    let Some(fabric) = fabric() else { return };
    let output = case(&fabric, &format!("--to file:cold {EAGER}"), "calls").succeed();
    assert_eq!((&*output.stdout, &*output.stderr), ("verified\n", ""));
    assert!(!fabric.scratch().join("cold").exists());
    wait_until("the pagers had gone", || fabric.files().len() == 1);
}

#[test]
fn memory_matches_a_model_while_pages_move() {
    let Some(fabric) = fabric() else { return };
    let _lender = lend(&fabric, "--name pool");
    for (seed, place) in [(1, "file:cold"), (2, "fabric:pool")] {
        let stress = case(&fabric, &format!("--to {place} {EAGER}"), &format!("stress {seed}"));
        stress.timeout(std::time::Duration::from_secs(240)).succeed().assert_contains("verified");
    }
}

#[test]
fn registered_regions_are_tiered_too() {
    let Some(fabric) = fabric() else { return };
    let run = tier(&fabric, &format!("--to file:cold {EAGER}")).words("cordage run --");
    run.arg(fabric.stage(TIERED.path())).arg("verbs").succeed().assert_contains("verified");
}

#[test]
fn both_policies_follow_the_hot_set_and_are_seen_to() {
    let Some(fabric) = fabric() else { return };
    for (policy, decider) in [("sol", "agent"), ("clock", "fallback")] {
        let options = format!("--to file:cold {QUICK} --policy {policy} --chart run.svg");
        let mut program = case(&fabric, &options, "moving").spawn();
        program.wait_for_output("followed");
        let row = await_row((&fabric, &mut program), "all was cold again", |row| {
            let figure = |name| number(row, name);
            row["decider"] == decider
                && figure("cold_bytes") >= 8 * MIB
                && figure("hot_bytes") < MIB
        });
        // It has read 7 MiB that were cold, in order.
        assert!(number(&row, "read_ahead_bytes") > 4 * MIB && number(&row, "faults") > 0, "{row}");
        assert_eq!(row["program"], "tiered");
        if policy == "sol" {
            let top = Terminal::open(&fabric, (160, 20), "cordage top --interval 100ms");
            top.wait_until("it had the page", |screen| screen.contains("Tiers"));
            top.tmux(["send-keys", "Tab"]);
            top.wait_until("it showed it", |screen| {
                screen.contains("COLD") && screen.contains("tiered")
            });
            fabric.cordage().arg("metrics").succeed().assert_contains("cordage_tiers_cold_bytes{");
        }
        program.signal(Signal::USR1);
        program.succeed().assert_contains("verified");
        wait_until("the pager had gone", || rows(&fabric, "tiers").is_empty());
        let chart = std::fs::read_to_string(fabric.scratch().join("run.svg")).unwrap();
        assert!(chart.contains(" MiB</text>") && chart.ends_with("</svg>\n"), "{chart}");
    }
}

#[test]
fn redis_saves_its_cold_data_in_the_background() {
    let Some(fabric) = fabric() else { return };
    let port = fabric.free_port();
    let server = format!("redis-server --port {port} --bind 127.0.0.1 --enable-debug-command yes");
    let ask =
        |words| fabric.plain("redis-cli").words(&format!("-p {port} {words}")).succeed().stdout;
    let start = |launcher: Command| {
        let mut running = launcher.words(&server).spawn();
        running.wait_for_output("Ready to accept");
        running
    };
    let digest_of = |running: Process| {
        let digest = ask("debug digest");
        ask("shutdown nosave");
        running.succeed();
        digest
    };
    let plain = start(fabric.plain("env"));
    ask("debug populate 5000 key 1000");
    let digest = digest_of(plain);

    let mut tiered = start(tier(&fabric, "--to file:cold --scan 50ms --longest-scan 200ms"));
    ask("debug populate 5000 key 1000");
    await_row((&fabric, &mut tiered), "most was cold", |row| number(row, "cold_bytes") > 5 * MIB);
    ask("bgsave");
    tiered.wait_for_output("Background saving terminated with success");
    assert_eq!(digest_of(tiered), digest);
    assert_eq!(digest_of(start(fabric.plain("env"))), digest, "what was saved");
}

#[test]
fn the_agent_and_the_lender_can_be_on_another_host() {
    let Some(cluster) = Cluster::start(2, "").filter(|cluster| can_tier(&cluster[0])) else {
        return;
    };
    let _lender = lend(&cluster[1], "--name pool");
    let address = format!("{}:7000", cluster.address(0));
    let options = format!("--to fabric:pool@h2 {QUICK} --listen {address}");
    let mut program = case(&cluster[0], &options, "hold").spawn();
    program.wait_for_output("filled");
    let agent = cluster[1].cordage().words("tier agent").arg(address).spawn();
    await_row((&cluster[0], &mut program), "its pages had left", |row| {
        row["decider"] == "agent" && number(row, "cold_bytes") >= 16 * MIB
    });
    program.signal(Signal::USR1);
    program.succeed().assert_contains("verified");
    agent.succeed().assert_contains("attached");
    wait_until("the memory was back", || {
        number(&rows(&cluster[1], "lenders")[0], "lent_bytes") == 0
    });
}

//! `cordage sched run`, and its agents.

use std::os::unix::process::ExitStatusExt;

use cordage_testkit::{Cluster, Command, Fabric, Process, Signal, wait_until};

/// Two processes that compute for at most a minute, and print their IDs. They ignore the SIGHUP that
/// Linux sends if cordage's death orphans their group an instant before they are continued.
const SPINNERS: &str = "trap '' HUP; for n in 1 2; do
    sh -c 'ulimit -t 60; echo $$; while :; do :; done' &
done; wait";

fn run(fabric: &Fabric, options: &str, script: &str) -> Command {
    let core = cordage_sched::allowed_cores()[0];
    let command = fabric.cordage().words(&format!("sched run --cores {core} {options}"));
    command.args(["--", "sh", "-c", script])
}

struct Spinners(Process, Vec<String>);

impl Spinners {
    fn start(fabric: &Fabric, options: &str) -> Self {
        let mut process = run(fabric, options, SPINNERS).spawn();
        process.wait_until("both started", |process| process.stdout().matches('\n').count() == 2);
        let ids = process.stdout().lines().map(String::from).collect();
        Self(process, ids)
    }

    fn is_stopped(&self, which: usize) -> bool {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.1[which])).unwrap();
        stat.contains(") T ")
    }

    /// Waits until each has been seen to be stopped, and to run, several times over.
    fn take_turns(&self) {
        for which in [0, 1, 0, 1] {
            wait_until("one is stopped", || self.is_stopped(which));
            wait_until("it runs again", || !self.is_stopped(which));
        }
    }
}

#[test]
fn streams_status_and_signals_pass_through() {
    let fabric = Fabric::embedded();
    let output = run(&fabric, "", "cat; echo err >&2; exit 7").input("in").output();
    assert_eq!((output.status.code(), &*output.stdout, &*output.stderr), (Some(7), "in", "err\n"));

    let mut process = run(&fabric, "", "echo ready; exec sleep 60").spawn();
    process.wait_for_output("ready");
    process.signal(Signal::TERM);
    assert_eq!(process.output().status.signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn bad_arguments_are_named() {
    let fabric = Fabric::embedded();
    for (words, status, text) in [
        ("run -- no-such-program", 127, "no-such-program"),
        ("run --cores 1023 -- true", 125, "core 1023"),
        ("run --watchdog 5 -- true", 2, "unit"),
        ("run --watchdog 1us -- true", 125, "1 ms"),
        ("agent 127.0.0.1:7000", 1, "127.0.0.1:7000"),
        ("agent 127.0.0.1:7000 --slice 1ms", 1, "shinjuku"),
    ] {
        let output = fabric.cordage().arg("sched").words(words).output();
        assert_eq!(output.assert_contains(text).status.code(), Some(status), "{output}");
    }
}

#[test]
fn processes_take_turns_and_none_stays_stopped_when_cordage_is_killed() {
    let fabric = Fabric::embedded();
    let spinners = Spinners::start(&fabric, "");
    spinners.take_turns();
    // With cordage frozen, a process that is stopped is still so at the kill.
    wait_until("cordage is frozen while one is stopped", || {
        spinners.0.signal(Signal::STOP);
        let stat = format!("/proc/{}/stat", spinners.0.id());
        wait_until("it is frozen", || std::fs::read_to_string(&stat).unwrap().contains(") T "));
        let caught = spinners.is_stopped(0) || spinners.is_stopped(1);
        spinners.0.signal(if caught { Signal::KILL } else { Signal::CONT });
        caught
    });
    wait_until("both run", || !spinners.is_stopped(0) && !spinners.is_stopped(1));
}

/// Under FIFO one process keeps the core, so turns that follow it show that another policy took over.
fn replace_and_lose_agents(host: &Fabric, elsewhere: &Fabric, address: &str) {
    let mut spinners = Spinners::start(host, "--listen 0.0.0.0:7000 --watchdog 1h --delay pcie");
    let start = |policy: &str| {
        let mut agent =
            elsewhere.cordage().words(&format!("sched agent {address} {policy}")).spawn();
        agent.wait_for_output("attached");
        agent
    };
    let fifo = start("--policy fifo");
    wait_until("one is stopped", || spinners.is_stopped(0) || spinners.is_stopped(1));
    let upgrade = start("--policy Shinjuku --slice 5ms");
    fifo.succeed();
    spinners.take_turns();
    let fifo = start("--policy fifo");
    upgrade.succeed();
    fifo.kill();
    spinners.0.wait_for_output("the agent was dismissed: it left or died");
    spinners.take_turns();
}

#[test]
fn an_agent_on_this_host_is_upgraded_and_lost() {
    let fabric = Fabric::embedded();
    replace_and_lose_agents(&fabric, &fabric, "127.0.0.1:7000");
}

#[test]
fn an_agent_on_another_host_is_upgraded_and_lost() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    replace_and_lose_agents(&cluster[0], &cluster[1], &format!("{}:7000", cluster.address(0)));
}

#[test]
fn a_hung_agent_is_dismissed_and_a_wrong_secret_refused() {
    let fabric = Fabric::embedded();
    let mut spinners = Spinners::start(&fabric, "--listen 127.0.0.1:7000");
    let agent = fabric.cordage().words("sched agent 127.0.0.1:7000 --policy fifo");
    agent.clone().env("CORDAGE_AGENT_SECRET", "guess").output().assert_contains("secret is wrong");
    // On a busy machine the watchdog may fire before the agent is frozen, or has said anything.
    let agent = agent.spawn();
    wait_until("it has attached", || !(agent.stdout() + &agent.stderr()).is_empty());
    agent.signal(Signal::STOP);
    spinners.0.wait_for_output("within the watchdog's period");
    spinners.take_turns();
}

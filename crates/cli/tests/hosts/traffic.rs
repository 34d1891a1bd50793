//! The verbs cases with their target on another host, and endless checked traffic.

use std::time::Duration;

use cordage_testkit::{CProgram, Cluster, Command, Process};

static STREAM: CProgram = CProgram::new(
    "hosts-stream",
    &[
        "crates/cli/tests/c/verbs/harness",
        "crates/cli/tests/c/stress/stream.c",
        "crates/cli/tests/c/hosts",
    ],
);

/// A program of cases, whose initiator is on the first host's fabric and whose target is on the second's.
pub fn cases(cluster: &Cluster, program: &CProgram) -> Command {
    let command = cluster[0].run(cluster[0].stage(program.path())).privileged();
    command
        .env("TARGET_FABRIC", cluster[1].directory_from_outside())
        .timeout(Duration::from_secs(600))
}

/// SENDs, WRITEs, READs and atomics in both directions. Every byte is checked, and every atomic's result
/// shows that it was carried out once.
pub struct Stream<'a> {
    cluster: &'a Cluster,
    pub process: Process,
}

impl<'a> Stream<'a> {
    /// Its queue pairs have seven retries, each after 4.096 µs times two to the power of `timeout`.
    pub fn start(cluster: &'a Cluster, timeout: u8) -> Self {
        let _ = std::fs::remove_file(cluster[0].scratch().join("stop"));
        let command = cases(cluster, &STREAM)
            .env("STREAM_TIMEOUT", timeout.to_string())
            .arg("traffic/stream");
        let mut stream = Self { cluster, process: command.spawn() };
        stream.wait_for_progress();
        stream
    }

    /// Waits until both sides have completed requests that were posted after this call.
    #[track_caller]
    pub fn wait_for_progress(&mut self) {
        let reports = |process: &Process| {
            let text = process.stdout();
            assert!(!text.contains(" ends with "), "the traffic has failed:\n{text}");
            ["initiator at", "target at"].map(|side| text.matches(side).count())
        };
        let before = reports(&self.process);
        self.process.wait_until("the traffic went on", |process| {
            reports(process).iter().zip(before).all(|(now, before)| *now >= before + 2)
        });
    }

    pub fn target(&self) -> String {
        let text = self.process.stdout();
        text.lines().find_map(|line| line.strip_prefix("target is process ")).unwrap().to_owned()
    }

    /// Panics unless all went well.
    #[track_caller]
    pub fn finish(mut self) {
        self.wait_for_progress();
        std::fs::write(self.cluster[0].scratch().join("stop"), "").unwrap();
        let output = self.process.succeed();
        output.assert_contains("initiator ends with success");
        output.assert_contains("target ends with success");
    }

    #[track_caller]
    pub fn expect_retry_exceeded(mut self) {
        self.process.wait_for_output("initiator ends with transport retry counter exceeded");
    }
}

#[test]
fn traffic_from_another_host_keeps_to_the_receivers_pool() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    let command = cases(&cluster, &STREAM).env("STREAM_TIMEOUT", "18").env("CORDAGE_POOL", "0");
    let mut stream = Stream { cluster: &cluster, process: command.arg("traffic/stream").spawn() };
    stream.wait_for_progress();
    for host in cluster.iter() {
        assert_eq!(host.status()["processes"][0]["pool"]["ring_bytes"], 0);
    }
    stream.finish();
}

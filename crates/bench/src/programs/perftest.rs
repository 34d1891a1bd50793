//! perftest on cordage, with its default settings.

use cordage_testkit::{Fabric, Mode};

use super::{Rate, fabric, numbers, pinned_pair};

/// One of the programs, and how it is run.
#[derive(Clone, Copy)]
pub(crate) struct Perftest {
    program: &'static str,
    mode: Option<Mode>,
    options: &'static str,
    /// Those of `cordage run`.
    launch: &'static [&'static str],
}

impl Perftest {
    /// Polling, on a fabric without a daemon.
    pub(crate) const fn new(program: &'static str) -> Self {
        Self { program, mode: None, options: "", launch: &[] }
    }

    pub(crate) fn in_mode(self, mode: Mode) -> Self {
        Self { mode: Some(mode), ..self }
    }

    pub(crate) fn remapped(self) -> Self {
        Self { launch: &["--remap"], ..self }
    }

    /// Sleeping on completion events.
    pub(crate) fn on_events(self) -> Self {
        Self { options: "-e", ..self }
    }

    /// The median half round trip, in microseconds.
    pub(crate) fn latency(self, bytes: u64, iterations: u64) -> f64 {
        self.latency_on(&fabric(self.mode), bytes, iterations)
    }

    /// The same on a fabric of the caller's.
    pub(crate) fn latency_on(self, fabric: &Fabric, bytes: u64, iterations: u64) -> f64 {
        let [_bytes, _iterations, _min, _max, median, _mean, _deviation, _p99, _p999] =
            numbers(&self.run(fabric, bytes, iterations));
        median
    }

    /// The mean rate of a one-way stream.
    pub(crate) fn rate(self, bytes: u64, iterations: u64) -> Rate {
        let [_bytes, _iterations, _peak, _mean, millions] =
            numbers(&self.run(&fabric(self.mode), bytes, iterations));
        Rate { messages_per_second: millions * 1e6, message_bytes: bytes }
    }

    fn run(self, fabric: &Fabric, bytes: u64, iterations: u64) -> String {
        let port = fabric.free_port();
        let options = format!("-d cordage0 -F -s {bytes} -n {iterations} -p {port}");
        let server = fabric.run_with(self.launch, self.program).words(&options).words(self.options);
        let output = pinned_pair(server.clone(), port, server.arg("127.0.0.1"));
        fabric.assert_carried(iterations, iterations * bytes);
        output.stdout
    }
}

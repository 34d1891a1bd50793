//! Two hosts on a veth pair, and the programs that are run between them.
//!
//! Each host has one CPU, for its program, its daemon and its share of the kernel's work.

use std::path::PathBuf;
use std::sync::LazyLock;

use cordage_testkit::{Cluster, Command, Output, wait_until};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{Rate, numbers, pin_daemon};

/// The networks are the hosts' own, so any port is free.
const PORT: u16 = 18515;
/// The processes that make their first connection, for one figure.
const CALLERS: usize = 41;

static TIMING: LazyLock<PathBuf> = LazyLock::new(|| super::example("timing"));

/// What joins the hosts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Way {
    /// TCP alone, without daemons.
    Tcp,
    Plain,
    Tls,
}

/// The server's host is the first.
pub(crate) struct Hosts {
    cluster: Cluster,
    cpus: [usize; 2],
    way: Way,
}

impl Hosts {
    pub(crate) fn start(way: Way) -> Self {
        let cluster = Cluster::network(2).expect("this suite needs root");
        // The kernel reports a new link's carrier a moment later, and until then UCX does not see the link.
        for host in cluster.iter() {
            let state = || host.plain("ip").words("link show eth0").succeed().stdout;
            wait_until("the link was up", || state().contains("state UP"));
        }
        let allowed = sched_getaffinity(None).expect("read the CPU affinity");
        let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let cpus = [(); 2].map(|()| cpus.next().expect("benchmarks need two CPUs"));
        match way {
            Way::Tcp => return Self { cluster, cpus, way },
            Way::Plain => cluster.start_daemons(""),
            Way::Tls => cluster.start_daemons_with_tls(),
        }
        cluster.iter().zip(cpus).for_each(|(host, cpu)| pin_daemon(host, cpu));
        Self { cluster, cpus, way }
    }

    fn command(&self, index: usize, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let host = &self.cluster[index];
        let command = if self.way == Way::Tcp { host.plain(program) } else { host.run(program) };
        command.pin(self.cpus[index])
    }

    fn serve(&self, program: &str, server: &str, client: &str, env: &[(&str, &str)]) -> Output {
        let [server, client] = [(0, server), (1, client)].map(|(index, words)| {
            let command = self.command(index, program).words(&format!("-p {PORT} {words}"));
            env.iter().fold(command, |command, (name, value)| command.env(name, value))
        });
        server.serve(PORT, client.arg(self.cluster.address(0))).1
    }

    fn perftest(&self, program: &str, bytes: u64, iterations: u64) -> String {
        let options = format!("-d cordage0 -F -s {bytes} -n {iterations}");
        let output = self.serve(program, &options, &options, &[]);
        let sent = self.cluster[1].trunk("h1")["sent_bytes"].as_u64();
        assert!(sent >= Some(bytes * iterations), "the trunk has carried only {sent:?} bytes");
        output.stdout
    }

    fn ucx(&self, test: &str, bytes: u64, iterations: u64) -> [f64; 8] {
        let options = format!("-f -w 200 -t {test} -s {bytes} -n {iterations}");
        let env = [("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "eth0")];
        numbers(&self.serve("ucx_perftest", "", &options, &env).stdout)
    }

    /// The median half round trip of a SEND or of UCX's tagged message, in microseconds.
    pub(crate) fn latency(&self, bytes: u64, iterations: u64) -> f64 {
        match self.way {
            Way::Tcp => self.ucx("tag_lat", bytes, iterations)[1],
            _ => numbers::<9>(&self.perftest("ib_send_lat", bytes, iterations))[4],
        }
    }

    /// The mean rate of a stream of them.
    pub(crate) fn rate(&self, bytes: u64, iterations: u64) -> Rate {
        let messages_per_second = match self.way {
            Way::Tcp => self.ucx("tag_bw", bytes, iterations)[7],
            _ => numbers::<5>(&self.perftest("ib_send_bw", bytes, iterations))[4] * 1e6,
        };
        Rate { messages_per_second, message_bytes: bytes }
    }

    /// The mean rate of a stream of WRITEs, or of as many bytes through iperf3.
    pub(crate) fn bandwidth(&self, bytes: u64, iterations: u64) -> Rate {
        let messages_per_second = if self.way == Way::Tcp {
            let client = format!("--json --bytes {} --client", bytes * iterations);
            let report = self.serve("iperf3", "--server --one-off", &client, &[]).stdout;
            let report: serde_json::Value = serde_json::from_str(&report).expect("iperf3's JSON");
            let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
            bits.expect("iperf3's rate") / 8.0 / bytes as f64
        } else {
            let mebibytes = numbers::<5>(&self.perftest("ib_write_bw", bytes, iterations))[3];
            mebibytes * f64::from(1 << 20) / bytes as f64
        };
        Rate { messages_per_second, message_bytes: bytes }
    }

    /// The median time from a new process's connect to its first reply, in microseconds.
    pub(crate) fn first_reply(&self) -> f64 {
        let network = if self.way == Way::Tcp { "tcp" } else { "cordage" };
        let program = self.cluster[0].stage(&*TIMING);
        let timing = |index: usize, words: String| {
            let command = self.cluster[index].plain(&program).pin(self.cpus[index]);
            command.env("TIMING_HOST", self.cluster.address(0)).words(&words)
        };
        // It is to outlive its last caller.
        let mut server = timing(0, format!("server {network} {}", CALLERS + 1)).spawn();
        server.wait_for_output("\n");
        let call = |_| {
            numbers::<1>(
                &timing(1, format!("first {network} {}", server.stdout())).succeed().stdout,
            )[0]
        };
        let mut times: Vec<_> = (0..CALLERS).map(call).collect();
        times.sort_by(f64::total_cmp);
        times[CALLERS / 2]
    }
}

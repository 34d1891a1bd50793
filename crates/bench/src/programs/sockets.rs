//! TCP programs, under `--sockets` or on the kernel's TCP.

use cordage_testkit::{CProgram, Cluster, Command, Fabric, Output};

use super::{numbers, two_cpus};

static CONNECT: CProgram = CProgram::new("tcp-connect", &["crates/bench/c/tcp-connect.c"]);

/// What carries the bytes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Carrier {
    Cordage,
    Kernel,
}

impl Carrier {
    fn start(self, fabric: &Fabric, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        match self {
            Self::Cordage => fabric.run_with(&["--sockets"], program).words(arguments),
            Self::Kernel => fabric.plain(program).words(arguments),
        }
    }

    /// Runs a server, and then its client to the end, on a CPU each. `PORT` stands for their port.
    fn pair(self, [far, near]: [&Fabric; 2], server: &str, client: &str) -> Output {
        let (port, (first, second)) = (far.free_port(), two_cpus());
        let start =
            |fabric, line: &str| self.start(fabric, &line.replace("PORT", &port.to_string()));
        let mut server = start(far, server).pin(first).spawn();
        server.wait_for_port(port);
        start(near, client).pin(second).succeed()
    }

    fn local_pair(self, server: &str, client: &str) -> Output {
        let fabric = Fabric::embedded();
        self.pair([&fabric; 2], server, client)
    }
}

/// The number that follows `label`.
#[track_caller]
fn after(output: &Output, label: &str) -> f64 {
    let rest = output.stdout.rsplit_once(label).map_or("", |(_, rest)| rest);
    let mut words = rest.split(|it: char| !(it.is_ascii_digit() || ".e+".contains(it)));
    words.find_map(|word| word.parse().ok()).unwrap_or_else(|| panic!("no {label} in {output}"))
}

fn sockperf(carrier: Carrier, fabrics: [&Fabric; 2], address: &str) -> f64 {
    let common = format!("--tcp -i {address} -p PORT");
    // The rate only sizes its table of samples, which by default overflows at 600,000 a second.
    let client = format!("sockperf ping-pong {common} -m 16 -t 1 --mps 3000000");
    after(
        &carrier.pair(fabrics, &format!("sockperf server {common}"), &client),
        "percentile 50.000 =",
    )
}

/// The median half round trip, in microseconds.
pub(crate) fn latency(carrier: Carrier) -> f64 {
    sockperf(carrier, [&Fabric::embedded(); 2], "127.0.0.1")
}

/// The same between two network namespaces, each with a daemon, joined by a veth pair.
pub(crate) fn latency_between_hosts(carrier: Carrier) -> f64 {
    let cluster = Cluster::start(2, "").expect("this machine allows network namespaces");
    sockperf(carrier, [&cluster[0], &cluster[1]], &cluster.address(0))
}

pub(crate) fn gigabits_per_second(carrier: Carrier) -> f64 {
    let client = "iperf3 -c 127.0.0.1 -p PORT -t 1 -J";
    let output = carrier.local_pair("iperf3 -s -B 127.0.0.1 -p PORT", client);
    after(&output, "\"bits_per_second\":") / 1e9
}

/// Thousands of GETs a second.
pub(crate) fn redis(carrier: Carrier, clients: u32, requests: u32) -> f64 {
    let client = format!("redis-benchmark -p PORT -c {clients} -n {requests} -t get --csv");
    after(&carrier.local_pair("redis-server --bind 127.0.0.1 --port PORT", &client), "\"GET\",")
        / 1e3
}

/// Thousands of requests a second, for a file of 612 bytes.
pub(crate) fn nginx(carrier: Carrier) -> f64 {
    let fabric = Fabric::embedded();
    let root = fabric.scratch().display().to_string();
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let paths = paths.map(|name| format!("{name}_temp_path {root}/{name};")).concat();
    let (port, (first, second)) = (fabric.free_port(), two_cpus());
    let config = format!(
        "daemon off; pid {root}/pid; error_log stderr; events {{}}
         http {{ access_log off; {paths} server {{ listen 127.0.0.1:{port}; root {root}; }} }}"
    );
    std::fs::write(format!("{root}/nginx.conf"), config).expect("write the config");
    std::fs::write(format!("{root}/index.html"), [b'x'; 612]).expect("write the page");
    let server = carrier.start(&fabric, &format!("nginx -e stderr -c {root}/nginx.conf"));
    let mut server = server.pin(first).spawn();
    server.wait_for_port(port);
    let client = format!("wrk -t 1 -c 10 -d 1 http://127.0.0.1:{port}/index.html");
    let output = carrier.start(&fabric, &client).pin(second).succeed();
    assert!(!output.stdout.contains("Non-2xx"), "{output}");
    after(&output, "Requests/sec:") / 1e3
}

/// The median microseconds to connect, exchange one request and close.
pub(crate) fn connect(carrier: Carrier) -> f64 {
    let fabric = Fabric::embedded();
    let program = fabric.stage(CONNECT.path()).display().to_string();
    let output =
        carrier.pair([&fabric; 2], &format!("{program} PORT"), &format!("{program} PORT 4000"));
    numbers::<1>(&output.stdout)[0]
}

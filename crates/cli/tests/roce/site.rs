//! Hosts whose daemons have the device, and run without any privilege.

use std::ops::Deref;

use cordage_testkit::{Cluster, Command, Fabric, Output, Process};

pub const DEVICE: &str = "cordage_roce0";

/// Runs commands of `ip`, one a line, on a host.
#[track_caller]
pub fn ip(host: &Fabric, commands: &str) {
    host.plain("ip").privileged().words("-batch -").input(commands).succeed();
}

/// Starts a host's daemon as the programs' own user. `rest` starts inside `[roce]`.
#[track_caller]
pub fn serve(host: &Fabric, interface: &str, rest: &str) -> Process {
    host.write_config(&format!("[roce]\ninterface = '{interface}'\n{rest}"));
    let daemon = host.cordage().timeout(std::time::Duration::from_secs(1200));
    let mut daemon = daemon.args(["daemon", "--config"]).arg(host.config_file()).spawn();
    daemon.wait_for_output("serving");
    daemon
}

/// One of the port's counters.
#[track_caller]
pub fn count(host: &Fabric, counter: &str) -> u64 {
    let status = host.status();
    status["roce"][0][counter].as_u64().unwrap_or_else(|| panic!("no {counter} in {status:#}"))
}

/// Waits until a program listens for the connection manager's requests on both devices.
#[track_caller]
pub fn wait_for_listener(host: &Fabric, server: &mut Process) {
    server.wait_until("it listened", |_| {
        let processes = host.status()["processes"].as_array().cloned().unwrap_or_default();
        processes.iter().any(|it| it["lid"] == 0 && it["listeners"][0].is_object())
    });
}

/// Two hosts on a veth pair. Each has an IPv4 and an IPv6 address, in that order.
pub struct Site {
    _daemons: Vec<Process>,
    hosts: Cluster,
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.hosts
    }
}

impl Site {
    #[track_caller]
    pub fn start(config: &str) -> Option<Self> {
        let hosts = Cluster::network(2)?;
        let start = |(host, number): (&Fabric, u8)| {
            ip(
                host,
                &format!("link set eth0 mtu 9000\naddress add fd00::{number}/64 dev eth0 nodad"),
            );
            serve(host, "eth0", config)
        };
        Some(Self { _daemons: hosts.iter().zip(1..).map(start).collect(), hosts })
    }

    /// A program that meets its peer by TCP, as the server on the first host and the client on the second.
    pub fn commands(&self, options: &[&str], line: &str) -> (Command, u16, Command) {
        let port = self[0].free_port();
        let line = format!("{line} -d {DEVICE} -p {port}");
        let [server, client] = [0, 1].map(|at| self[at].run_with(options, "env").words(&line));
        (server, port, client.arg(self.address(0)))
    }

    /// Runs [such a program](Self::commands), and returns the client's output.
    #[track_caller]
    pub fn run(&self, options: &[&str], line: &str) -> Output {
        let (server, port, client) = self.commands(options, line);
        let (server, client) = server.serve(port, client);
        // The ping-pong programs report damaged data without failing.
        assert!(
            ![&server, &client].iter().any(|it| it.stdout.contains("invalid data")),
            "{server}"
        );
        client
    }
}

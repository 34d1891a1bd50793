//! A running `cordage switch`, and network namespaces to plug into it.

use std::time::Duration;

use serde_json::Value;

use crate::{Command, Fabric, Process, wait_until};

const LIFETIME: Duration = Duration::from_secs(3600);

/// A network namespace without IPv6, which would send frames unasked. It ends when it is dropped.
pub struct Container {
    keeper: Process,
    shell: Command,
}

impl Container {
    /// Makes one without interfaces. It takes root.
    #[track_caller]
    pub fn new(host: &Fabric) -> Self {
        let script =
            "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6; echo ready; exec sleep 3600";
        let unshare = host.plain("unshare").privileged().timeout(LIFETIME);
        let mut keeper = unshare.args(["--net", "sh", "-c", script]).spawn();
        keeper.wait_for_output("ready");
        let enter = format!("--net --target {} sh -ec", keeper.id());
        Self { shell: host.plain("nsenter").privileged().words(&enter), keeper }
    }

    /// The id of a process that is in it.
    pub fn id(&self) -> u32 {
        self.keeper.id()
    }

    /// A line of shell, as root.
    pub fn sh(&self, line: &str) -> Command {
        self.shell.clone().arg(line)
    }

    /// Starts a server, and waits until it listens on the TCP port.
    #[track_caller]
    pub fn serve(&self, line: &str, port: u16) -> Process {
        let mut server = self.sh(&format!("exec {line}")).timeout(LIFETIME).spawn();
        let listening = self.sh(&format!("ss -Hltn sport = {port}"));
        server.wait_until("it listened", |_| !listening.clone().succeed().stdout.is_empty());
        server
    }
}

/// A switch that root runs on a host. Its containers are in 10.0.0.0/24.
pub struct Switch<'a> {
    host: &'a Fabric,
    /// The switch's own process.
    pub process: Process,
}

impl<'a> Switch<'a> {
    /// Starts it with these options. The host must have a network of its own.
    #[track_caller]
    pub fn start(host: &'a Fabric, options: &str) -> Self {
        let command = host.cordage().privileged().words("switch run").words(options);
        let mut process = command.timeout(LIFETIME).spawn();
        process.wait_for_output("is ready");
        Self { host, process }
    }

    /// `cordage switch` with these words, as root.
    pub fn command(&self, words: &str) -> Command {
        self.host.cordage().privileged().arg("switch").words(words)
    }

    /// Makes a container whose `eth0` has the address 10.0.0.N, on a port called cN with these options.
    #[track_caller]
    pub fn container(&self, number: u8, options: &str) -> Container {
        let container = Container::new(self.host);
        self.plug(&container, number, options);
        container
    }

    /// The same for one that exists.
    #[track_caller]
    pub fn plug(&self, container: &Container, number: u8, options: &str) {
        let place = format!("--netns {} --mac 02:00:00:00:00:{number:02x}", container.id());
        self.command(&format!("add c{number} --tap eth0 {place} {options}")).succeed();
        container.sh(&format!("ip address add 10.0.0.{number}/24 dev eth0")).succeed();
    }

    /// Makes a container with the address 10.0.0.N, at the far end of the port `up`, an uplink.
    #[track_caller]
    pub fn outside(&self, number: u8, options: &str) -> Container {
        let far = Container::new(self.host);
        let script = format!(
            "ip link add wire type veth peer name eth0 netns {}
             ip link set wire addrgenmode none; ip link set wire up",
            far.id()
        );
        self.host.plain("sh").privileged().args(["-ec", &script]).succeed();
        far.sh(&format!("ip address add 10.0.0.{number}/24 dev eth0; ip link set eth0 up"))
            .succeed();
        self.command(&format!("add up --uplink wire {options}")).succeed();
        self.wait_for("up", "up");
        far
    }

    /// A port's entry in `cordage switch list --json`, or null.
    #[track_caller]
    pub fn port(&self, name: &str) -> Value {
        let list = self.command("list --json").succeed().stdout;
        let list: Value = serde_json::from_str(&list).expect("the list is JSON");
        let mut ports = list["ports"].as_array().into_iter().flatten();
        ports.find(|port| port["port"] == name).cloned().unwrap_or_default()
    }

    /// One of a port's counters, of traffic or of drops.
    #[track_caller]
    pub fn count(&self, port: &str, counter: &str) -> u64 {
        let counters = &self.port(port)["counters"];
        let count = counters[counter].as_u64().or(counters["drops"][counter].as_u64());
        count.unwrap_or_else(|| panic!("no {counter} in {counters}"))
    }

    /// Waits until a port is in a state.
    #[track_caller]
    pub fn wait_for(&self, port: &str, state: &str) {
        wait_until(&format!("port {port} was {state}"), || self.port(port)["state"] == state);
    }
}

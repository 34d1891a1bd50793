//! Hosts in network namespaces, each with its own daemon, fabric directory and `/dev/shm`.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::Fabric;
use crate::confine::{Confinement, NOBODY, Namespaces};
use crate::{Command, Mode, Process, have_program, is_root, skip, wait_until};

/// What a container runtime gives, and plenty for programs whose rings are the daemon's.
const SHM_BYTES: u64 = 64 << 20;

/// Hosts on a network of their own, which leads nowhere. Index it for a host's [`Fabric`].
///
/// Host `i` is named `h{i+1}`, has LID `i+1`, and has `192.0.2.{i+1}/24` on `eth0`. Two hosts share one
/// veth pair, and more are joined by a bridge.
pub struct Cluster {
    hosts: Vec<Fabric>,
    switch: Option<Namespaces>,
}

impl Deref for Cluster {
    type Target = [Fabric];

    fn deref(&self) -> &[Fabric] {
        &self.hosts
    }
}

impl Cluster {
    /// Makes the hosts and their network without daemons, or [skips](skip) the test.
    #[track_caller]
    pub fn network(count: usize) -> Option<Self> {
        assert!((1..=254).contains(&count));
        let make = |shm| Namespaces::empty_network(shm).map_err(|error| error.to_string());
        let made = match is_root() {
            true => (0..count).map(|_| make(Some(SHM_BYTES))).collect::<Result<Vec<_>, _>>(),
            false => Err("this user is not root".into()),
        };
        let made = made.inspect_err(|why| skip(&format!("the test needs hosts of its own: {why}")));
        let spaces = made.ok()?;
        let switch = (count != 2).then(|| make(None).expect("make the switch"));
        let end = |host: &Namespaces| format!("type veth peer name eth0 netns {}", host.id());
        match &switch {
            None => spaces[0].ip(&format!("link add eth0 {}", end(&spaces[1]))),
            Some(switch) => {
                let port = |(index, host)| {
                    format!("link add p{index} {}\nlink set p{index} master switch up\n", end(host))
                };
                let ports: String = spaces.iter().enumerate().map(port).collect();
                switch.ip(&format!("link add switch up type bridge\n{ports}"));
            }
        }
        let mut hosts = Vec::new();
        for (index, space) in spaces.into_iter().enumerate() {
            // Without IPv6 there is no address that becomes usable only after a delay.
            space.ip(&format!(
                "address add {}/24 dev eth0\nlink set eth0 addrgenmode none\nlink set eth0 up\nlink set lo up",
                address(index)
            ));
            let (user, namespaces) = (Some(NOBODY), Some(Arc::new(space)));
            let confinement = Confinement { user, namespaces, ..Confinement::default() };
            hosts.push(Fabric::beside(hosts.first(), confinement, true));
        }
        Some(Self { hosts, switch })
    }

    /// Starts hosts whose daemons have this policy, and waits for their plain trunks.
    #[track_caller]
    pub fn start(count: usize, policy: &str) -> Option<Self> {
        let cluster = Self::network(count)?;
        cluster.start_daemons(policy);
        Some(cluster)
    }

    /// The same, with every program in one mode, under rates that never bind.
    #[track_caller]
    pub fn start_in(count: usize, mode: Mode) -> Option<Self> {
        let cluster = Self::start(count, &mode.config(&[0, NOBODY]))?;
        cluster[0].offers(mode).then_some(cluster)
    }

    /// Gives each host its [config](Self::config) and a daemon, and waits for the trunks.
    #[track_caller]
    pub fn start_daemons(&self, policy: &str) {
        for (index, host) in self.iter().enumerate() {
            host.write_config(&self.config(index, policy));
            host.start_daemon();
        }
        self.wait_for_trunks();
    }

    /// The same without a policy, and with the certificates and configs that `cordage cluster` makes.
    #[track_caller]
    pub fn start_daemons_with_tls(&self) {
        for index in 0..self.len() {
            let action = if index == 0 { "init" } else { "add" };
            let words = format!("cluster {action} h{} {}", index + 1, address(index));
            self[0].cordage().words(&words).succeed();
        }
        for (index, host) in self.iter().enumerate() {
            let folder = self[0].scratch().join(format!("cordage-cluster/h{}/.", index + 1));
            Command::host("cp").arg("-r").args([&folder, host.scratch()]).succeed();
            host.start_daemon();
        }
        self.wait_for_trunks();
    }

    /// A host's config: every host with plain trunks, and then `rest`, which starts inside `[cluster]`.
    pub fn config(&self, index: usize, rest: &str) -> String {
        let host = |at| format!("[host.h{0}]\nlid = {0}\naddress = '{1}'\n", at + 1, address(at));
        let hosts: String = (0..self.len()).map(host).collect();
        // A busy machine must not pass for a partition.
        let timeout = if rest.contains("timeout") { "" } else { "timeout = '60 s'\n" };
        format!("{hosts}[cluster]\nname = 'h{}'\nsecurity = 'plain'\n{timeout}{rest}", index + 1)
    }

    /// A host's IP address.
    pub fn address(&self, index: usize) -> String {
        address(index)
    }

    /// Waits until every host has a trunk to every other.
    #[track_caller]
    pub fn wait_for_trunks(&self) {
        self.iter().for_each(|host| host.wait_for_trunks(self.len() - 1));
    }

    /// Delays a host's link in both directions, by `MS` or `MS+JITTER`, until the process is dropped.
    /// It needs a bridge, and is for a host whose link is not in use yet.
    #[track_caller]
    pub fn delay(&self, index: usize, milliseconds: &str) -> Option<Process> {
        if !(have_program("vde_switch") && have_program("wirefilter")) {
            skip("the test needs vde-switch and vde-wirefilter");
            return None;
        }
        let switch = self.switch.as_ref().expect("the hosts are on a bridge");
        switch.ip(&format!(
            "tuntap add a{index} mode tap\ntuntap add b{index} mode tap\nlink add slow{index} up type bridge\n\
             link set p{index} master slow{index}\nlink set a{index} master slow{index} up\n\
             link set b{index} master switch up"
        ));
        let script = r#"sleep infinity | vde_switch --hub --tap "a$1" --sock "$0" &
            until [ -S "$0/ctl" ]; do sleep 0.01; done
            sleep infinity | wirefilter -v "$0:tap://b$1" -d "$2""#;
        let (id, socket) = (switch.id().to_string(), self[index].scratch().join("vde"));
        let shell = Command::host("nsenter").args(["--net", "--target", &id, "sh", "-c", script]);
        Some(
            shell
                .arg(socket)
                .arg(index.to_string())
                .arg(milliseconds)
                .timeout(Duration::from_secs(3600))
                .spawn(),
        )
    }

    /// A program for root that stands in for `ssh ADDRESS COMMAND`. It runs the command under `cordage run`
    /// on that host, which has a host name of its own, in the first host's scratch directory.
    #[track_caller]
    pub fn remote_shell(&self) -> PathBuf {
        let case = |(index, host): (usize, &Fabric)| {
            let keeper = host.confinement.namespaces.as_ref().map_or(0, |it| it.id());
            format!("{}) keeper={keeper} name=h{};;\n", address(index), index + 1)
        };
        let (cases, home) =
            (self.iter().enumerate().map(case).collect::<String>(), self[0].scratch());
        let script = format!(
            "#!/bin/sh\ncase $1 in\n{cases}esac\nshift\n\
             exec nsenter --net --mount --target $keeper unshare --uts env -i PATH=\"$PATH\" HOME=\"$HOME\" \
             CORDAGE_FABRIC=\"$CORDAGE_FABRIC\" cordage run -- sh -c \"hostname $name; cd {home:?}; $*\"\n"
        );
        let draft = home.join("remote-shell");
        std::fs::write(&draft, script).expect("write the script");
        self[0].stage(draft)
    }

    /// Puts these nftables rules in force on what arrives at a host, in place of earlier ones.
    #[track_caller]
    pub fn filter(&self, index: usize, rules: &str) {
        let script = format!(
            "table inet test; delete table inet test; \
             table inet test {{ chain input {{ type filter hook input priority 0; {rules}\n}}; }}"
        );
        self[index].plain("nft").privileged().arg(script).succeed();
    }
}

fn address(index: usize) -> String {
    format!("192.0.2.{}", index + 1)
}

impl Namespaces {
    /// Runs commands of `ip`, one a line, in the network.
    #[track_caller]
    fn ip(&self, commands: &str) {
        let script =
            r#"PATH=$PATH:/usr/sbin:/sbin; echo "$1" | nsenter --net --target "$0" ip -batch -"#;
        Command::host("sh").args(["-c", script, &self.id().to_string(), commands]).succeed();
    }
}

impl Fabric {
    /// Its directory, as root reaches it from another host.
    pub fn directory_from_outside(&self) -> PathBuf {
        let namespaces = self.confinement.namespaces.as_ref();
        namespaces.map_or(self.directory.clone(), |it| it.reach(&self.directory))
    }

    /// The other hosts in `cordage status --json`.
    #[track_caller]
    pub fn hosts(&self) -> Vec<Value> {
        let hosts = self.status()["hosts"].as_array().cloned().unwrap_or_default();
        hosts.into_iter().filter(|host| host["state"] != "local").collect()
    }

    /// The figures of its trunk to a host.
    #[track_caller]
    pub fn trunk(&self, host: &str) -> Value {
        let status = self.status();
        let trunk = status["trunks"].as_array().into_iter().flatten().find(|it| it["host"] == host);
        trunk.cloned().unwrap_or_else(|| panic!("no trunk to {host} in {status:#}"))
    }

    /// Waits until exactly this many of its trunks are up.
    #[track_caller]
    pub fn wait_for_trunks(&self, count: usize) {
        let up = || self.hosts().iter().filter(|host| host["state"] == "up").count();
        wait_until(&format!("{count} trunks were up"), || up() == count);
    }
}

//! The effective policy, for people and for programs.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use super::units::{show_rate, show_size};
use super::{Config, Mode, Operations, OtherUsers, Principal, Priority, Reach, Tenant};

/// The version of the JSON rendering.
const JSON_VERSION: u32 = 1;

impl Config {
    /// The policy as JSON, with every default filled in.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Document<'a> {
            version: u32,
            #[serde(flatten)]
            config: &'a Config,
            warnings: Vec<String>,
        }
        let document = Document { version: JSON_VERSION, config: self, warnings: self.warnings() };
        serde_json::to_string_pretty(&document).expect("a config's paths come from text")
    }

    /// Sentences about what is allowed but unlikely to be meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for tenant in &self.tenants {
            let mut warn = |what| warnings.push(format!("tenant {} {what}", tenant.name));
            if tenant.users.is_empty() && tenant.groups.is_empty() && tenant.socket.is_none() {
                warn("has no users, groups or socket, so only a switch's ports can belong to it");
            }
            match (self.device.rate, tenant.rate) {
                (None, _) if tenant.weight != 1 && self.cluster.is_none() => {
                    warn("has a weight, which only a switch applies until [device] has a rate");
                }
                (Some(_), None) if tenant.priority == Priority::Latency => {
                    warn(
                        "is served first and has no rate, so it can take nearly all of the device",
                    );
                }
                (Some(cap), Some(rate)) if rate.per_second > cap => {
                    warn("has a rate above the device's");
                }
                _ => {}
            }
        }
        if self.cluster.as_ref().is_some_and(|it| it.rdma.is_some() && it.tls.is_some()) {
            warnings.push("TLS identifies the hosts, but does not encrypt trunks over RDMA".into());
        }
        warnings
    }

    fn show_tenant(&self, f: &mut Formatter<'_>, tenant: &Tenant) -> fmt::Result {
        writeln!(f, "\ntenant {}", tenant.name)?;
        row(f, "users", list(&tenant.users, ", "))?;
        row(f, "groups", list(&tenant.groups, ", "))?;
        row(f, "socket", tenant.socket.as_ref().map(|path| path.display()))?;
        let rate = tenant.rate.map_or("unlimited".into(), |rate| {
            format!("{}, burst {}", show_rate(rate.per_second), show_size(rate.burst))
        });
        row(f, "rate", Some(rate))?;
        let messages =
            tenant.message_rate.map(|r| format!("{}/s, burst {}", r.per_second, r.burst));
        row(f, "message rate", messages)?;
        let is_weighed = self.device.rate.is_some() || self.cluster.is_some();
        row(f, "weight", is_weighed.then_some(tenant.weight))?;
        row(f, "priority", (tenant.priority == Priority::Latency).then_some("latency"))?;
        row(f, "reach", list(&tenant.reach, "; "))?;
        row(f, "endpoints", tenant.max_endpoints.map(|most| format!("at most {most}")))?;
        row(f, "queue pairs", tenant.max_queue_pairs.map(|most| format!("at most {most}")))?;
        row(f, "memory", tenant.max_memory.map(|most| format!("at most {}", show_size(most))))?;
        let usable = tenant.modes.iter().filter(|mode| self.objection(tenant, **mode).is_none());
        let mut modes = usable.map(|mode| mode.name()).collect::<Vec<_>>().join(", ");
        if tenant.modes.contains(&Mode::Direct)
            && let Some(why) = self.objection(tenant, Mode::Direct)
        {
            modes += &format!(" (not direct: {why})");
        }
        row(f, "modes", Some(modes))
    }
}

fn row(f: &mut Formatter<'_>, label: &str, value: Option<impl Display>) -> fmt::Result {
    value.map_or(Ok(()), |value| writeln!(f, "  {label:<14}{value}"))
}

fn list(items: &[impl Display], separator: &str) -> Option<String> {
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    (!items.is_empty()).then(|| items.join(separator))
}

/// The policy as lines of text, without the [warnings](Config::warnings).
impl Display for Config {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "daemon")?;
        row(f, "user", self.daemon.user.as_ref())?;
        row(f, "BPF policy", self.daemon.bpf_policy.as_ref().map(|path| path.display()))?;
        let others = match self.daemon.other_users {
            OtherUsers::Isolate => "each is a tenant that reaches only itself",
            OtherUsers::Refuse => "refused",
        };
        row(f, "other users", Some(others))?;
        row(f, "device rate", Some(self.device.rate.map_or("unlimited".into(), show_rate)))?;
        if let Some(metrics) = &self.metrics {
            row(f, "metrics", Some(metrics.listen))?;
            row(f, "token file", metrics.token_file.as_ref().map(|path| path.display()))?;
            row(f, "readers", list(&metrics.readers, ", "))?;
        }
        if let Some(cluster) = &self.cluster {
            writeln!(f, "\ncluster")?;
            row(f, "this host", Some(&cluster.name))?;
            row(f, "listens on", Some(cluster.listen))?;
            row(f, "security", Some(if cluster.tls.is_some() { "tls" } else { "plain" }))?;
            let rdma = cluster.rdma.as_ref();
            row(f, "carried by", rdma.map(|it| format!("{:?}, port {}", it.device, it.port)))?;
            row(f, "exit rate", Some(cluster.rate.map_or("unlimited".into(), show_rate)))?;
            row(f, "etcd", cluster.etcd.as_ref().and_then(|etcd| list(&etcd.servers, ", ")))?;
            for host in &cluster.hosts {
                let lid = host.lid.map_or("from etcd".into(), |lid| lid.to_string());
                row(f, "host", Some(format!("{}, LID {lid}, at {}", host.name, host.address)))?;
            }
        }
        if let Some(roce) = &self.roce {
            writeln!(f, "\nroce")?;
            roce.rows().into_iter().try_for_each(|(label, value)| row(f, label, value))?;
        }
        self.tenants.iter().try_for_each(|tenant| self.show_tenant(f, tenant))
    }
}

impl Display for Principal {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "{name} ({})", self.id),
            None => write!(f, "{}", self.id),
        }
    }
}

impl Display for Reach {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.tenant.as_deref().unwrap_or("every other tenant"))?;
        match self.host.as_deref() {
            None => {}
            Some("local") => f.write_str(" on its own host")?,
            Some(host) => write!(f, " on {host}")?,
        }
        match self.operations {
            Operations::ALL => Ok(()),
            Operations(0) => f.write_str(" (nothing)"),
            some => write!(f, " ({})", some.names().collect::<Vec<_>>().join(", ")),
        }
    }
}

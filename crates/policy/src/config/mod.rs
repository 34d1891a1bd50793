//! The daemon's config file.

pub mod cluster;
mod metrics;
mod parse;
mod render;
mod roce;
mod value;

use std::path::PathBuf;

use serde::{Serialize, Serializer};

use self::cluster::Cluster;
use crate::tables::allow;
pub use cordage_link::calls::Mode;
use cordage_units as units;
pub use metrics::Metrics;
pub use roce::Roce;
pub(crate) use units::MIN_RATE;
pub use value::ConfigError;
pub(crate) use value::quote;

/// The longest config, in bytes.
pub const MAX_LEN: usize = 1 << 20;
/// The default burst is what a rate gives in this time, so a sender that wakes late loses nothing.
pub(crate) const BURST_NS: u64 = 4_000_000;

/// A name that the caller of [`Config::parse`] is asked to look up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name<'a> {
    /// A user's.
    User(&'a str),
    /// A group's.
    Group(&'a str),
}

/// A checked policy. The default is that of an empty file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Config {
    /// The `[daemon]` section.
    pub daemon: Daemon,
    /// The `[device]` section.
    pub device: Device,
    /// The `[metrics]` section.
    pub metrics: Option<Metrics>,
    /// The `[cluster]` section, with the hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Cluster>,
    /// The `[roce]` section.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roce: Option<Roce>,
    /// In the file's order.
    pub tenants: Vec<Tenant>,
}

/// The daemon's own settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Daemon {
    /// The user that it drops to.
    pub user: Option<Principal>,
    /// The operator's BPF object, to be linked into the gate.
    pub bpf_policy: Option<PathBuf>,
    /// What becomes of users that no tenant names.
    pub other_users: OtherUsers,
}

/// What all tenants share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Device {
    /// The cap that weights divide, in bits a second.
    #[serde(rename = "bits_per_second")]
    pub rate: Option<u64>,
}

/// One tenant's members and policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tenant {
    /// Its name.
    pub name: String,
    /// The users that belong to it.
    pub users: Vec<Principal>,
    /// The groups whose members belong to it.
    pub groups: Vec<Principal>,
    /// A socket, all of whose clients belong to it.
    pub socket: Option<PathBuf>,
    /// Bits a second, with a burst in bytes.
    #[serde(rename = "bit_rate")]
    pub rate: Option<Rate>,
    /// Messages a second, with a burst in messages.
    pub message_rate: Option<Rate>,
    /// Its weight on a capped device.
    pub weight: u32,
    /// Its class.
    pub priority: Priority,
    /// Whom it may reach. The first entry is for itself.
    pub reach: Vec<Reach>,
    /// The most endpoints.
    pub max_endpoints: Option<u64>,
    /// The most queue pairs.
    pub max_queue_pairs: Option<u64>,
    /// The most registered bytes.
    pub max_memory: Option<u64>,
    /// The modes that it may use, fastest first.
    #[serde(serialize_with = "mode_names")]
    pub modes: Vec<Mode>,
}

impl Tenant {
    /// A tenant without members or limits, which reaches only itself.
    pub(crate) fn unlimited(name: String) -> Self {
        Self {
            reach: vec![Reach::everywhere(&name)],
            name,
            users: Vec::new(),
            groups: Vec::new(),
            socket: None,
            rate: None,
            message_rate: None,
            weight: 1,
            priority: Priority::Normal,
            max_endpoints: None,
            max_queue_pairs: None,
            max_memory: None,
            modes: vec![Mode::Direct, Mode::Gate, Mode::Relay],
        }
    }

    /// What it may ask of the tenant with this name, on this host.
    pub fn operations_on(&self, name: &str) -> Operations {
        self.operations(name, |entry| entry.is_here)
    }

    /// The same on the host with this name, from another.
    pub fn operations_at(&self, name: &str, host: &str) -> Operations {
        self.operations(name, |entry| entry.host.as_deref() == Some(host))
    }

    /// An entry for the tenant beats one for all, and then one for the host beats one for all.
    fn operations(&self, name: &str, names_host: impl Fn(&Reach) -> bool) -> Operations {
        let entries = self.reach.iter().filter(|entry| {
            entry.tenant.as_deref().is_none_or(|tenant| tenant == name)
                && (entry.host.is_none() || names_host(entry))
        });
        let closest = entries.max_by_key(|entry| (entry.tenant.is_some(), entry.host.is_some()));
        closest.map_or(Operations(0), |entry| entry.operations)
    }
}

impl Config {
    /// Why the tenant may not use a mode: the end of a sentence.
    pub(crate) fn objection(&self, tenant: &Tenant, mode: Mode) -> Option<&'static str> {
        if !tenant.modes.contains(&mode) {
            return Some("its `modes` leave that out");
        }
        let enforced = [
            (tenant.rate.is_some(), "it has a rate to enforce"),
            (tenant.message_rate.is_some(), "it has a message rate to enforce"),
            (self.device.rate.is_some(), "it shares a capped device"),
            (
                tenant.operations_on(&tenant.name) != Operations::ALL,
                "its operations are restricted",
            ),
            (self.daemon.bpf_policy.is_some(), "a BPF policy has to see every frame"),
        ];
        enforced.into_iter().find(|(holds, _)| *holds && mode == Mode::Direct).map(|(_, why)| why)
    }
}

/// A user or a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Principal {
    /// Its number.
    pub id: u32,
    /// Its name, if the file gave that.
    pub name: Option<String>,
}

/// A rate with its burst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Rate {
    /// Bits or messages.
    pub per_second: u64,
    /// Bytes or messages.
    pub burst: u64,
}

/// Permission to make requests of a tenant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Reach {
    /// `None` stands for every tenant that has no entry of its own.
    pub tenant: Option<String>,
    /// A host's name, or `local` for the requester's own. `None` stands for every host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Whether `host` means this one.
    #[serde(skip)]
    is_here: bool,
    /// Which requests.
    pub operations: Operations,
}

impl Reach {
    /// Every operation on a tenant, on every host.
    fn everywhere(tenant: &str) -> Self {
        Self {
            tenant: Some(tenant.into()),
            host: None,
            is_here: false,
            operations: Operations::ALL,
        }
    }
}

/// A set of operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operations(pub(crate) u8);

impl Operations {
    /// Every operation.
    pub const ALL: Self = Self(allow::ALL);
    const WORDS: [(&str, u8); 4] = [
        ("send", allow::SEND),
        ("write", allow::WRITE),
        ("read", allow::READ),
        ("atomic", allow::ATOMIC),
    ];

    /// The members' names.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        Self::WORDS.into_iter().filter(move |(_, bit)| self.0 & bit != 0).map(|(name, _)| name)
    }
}

impl Serialize for Operations {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.names())
    }
}

fn mode_names<S: Serializer>(modes: &[Mode], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(modes.iter().map(|mode| mode.name()))
}

/// A tenant's class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// It shares what the latency class leaves.
    Normal,
    /// It is served first.
    Latency,
}

/// What becomes of users that no tenant names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OtherUsers {
    /// Each is an unlimited tenant that reaches only itself.
    #[default]
    Isolate,
    /// They cannot attach.
    Refuse,
}

//! The report, whose fields are those of the JSON in `docs/cli.md`.

use std::net::IpAddr;

use cordage_abi::view::DEVICES;
use cordage_fabric::connection::{Listening, Space};
use cordage_fabric::status::{
    self, EndpointStatus, PoolStatus, QueuePairStatus, Snapshot, TenantStatus,
};
use cordage_fabric::{Fabric, Service, State};
use serde::Serialize;

use super::sections::Sections;

/// Raised when a field changes its meaning or goes. New fields do not raise it.
const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    pub fabric: String,
    pub managed: bool,
    pub processes: Vec<Process>,
    pub tenants: Vec<Tenant>,
    #[serde(with = "Traffic")]
    pub totals: status::Traffic,
    #[serde(flatten)]
    pub sections: Sections,
}

#[derive(Serialize)]
pub struct Process {
    pub endpoint: u32,
    pub pid: u32,
    pub name: String,
    pub host: Option<String>,
    pub device: String,
    pub real_device: bool,
    pub lid: u16,
    pub mode: &'static str,
    pub tenant: Option<String>,
    pub cgroup: String,
    pub suspended: bool,
    pub registered_bytes: u64,
    pub queue_pairs: Vec<QueuePair>,
    pub links: Vec<Link>,
    pub pool: PoolStatus,
    pub dormant: u64,
    pub listeners: Vec<Listener>,
    #[serde(with = "Traffic")]
    pub traffic: status::Traffic,
}

#[derive(Serialize)]
pub struct QueuePair {
    pub number: u32,
    pub r#type: &'static str,
    pub state: &'static str,
    pub peer: Option<Peer>,
    #[serde(with = "Traffic")]
    pub traffic: status::Traffic,
}

#[derive(Serialize)]
pub struct Peer {
    pub lid: u16,
    pub queue_pair: u32,
    pub endpoint: Option<u32>,
    pub pid: Option<u32>,
}

#[derive(Serialize)]
pub struct Link {
    pub from: u32,
    pub dedicated: bool,
    pub gate: bool,
}

#[derive(Serialize)]
pub struct Tenant {
    pub name: String,
    pub state: &'static str,
    #[serde(with = "Traffic")]
    pub traffic: status::Traffic,
    #[serde(with = "Account")]
    pub account: status::Account,
    pub relayed_bytes: u64,
}

#[derive(Serialize)]
#[serde(remote = "status::Account")]
struct Account {
    messages: u64,
    bytes: u64,
    throttled: u64,
    denied: u64,
    forged: u64,
}

#[derive(Serialize)]
pub struct Listener {
    pub space: &'static str,
    pub address: IpAddr,
    pub port: u16,
}

#[derive(Serialize)]
#[serde(remote = "status::Traffic")]
struct Traffic {
    messages_sent: u64,
    bytes_sent: u64,
    messages_received: u64,
    bytes_received: u64,
    shortcut_operations: u64,
    retries: u64,
    rnr_waits: u64,
    drops: u64,
}

impl Report {
    pub fn new(fabric: &Fabric, snapshot: Snapshot) -> Self {
        let listeners = fabric.listeners();
        let all = &snapshot.endpoints;
        let process = |endpoint: &EndpointStatus| Process {
            endpoint: endpoint.id,
            pid: endpoint.pid,
            name: endpoint.name.clone(),
            host: endpoint.host.clone(),
            device: endpoint.card.clone().unwrap_or_else(|| {
                DEVICES[usize::from(endpoint.device) % DEVICES.len()].name.into()
            }),
            real_device: endpoint.card.is_some(),
            lid: endpoint.lid,
            mode: endpoint.mode.name(),
            tenant: endpoint.tenant.clone(),
            cgroup: endpoint.cgroup.clone(),
            suspended: endpoint.suspended,
            registered_bytes: endpoint.registered_bytes,
            queue_pairs: endpoint
                .queue_pairs
                .iter()
                .map(|pair| QueuePair::new(pair, all))
                .collect(),
            pool: endpoint.pool,
            dormant: endpoint.dormant,
            links: (endpoint.links.iter())
                .map(|link| Link { from: link.from, dedicated: link.dedicated, gate: link.gate })
                .collect(),
            listeners: (listeners.iter())
                .filter(|listener| listener.endpoint == endpoint.id)
                .map(Listener::new)
                .collect(),
            traffic: endpoint.traffic,
        };
        Self {
            version: VERSION,
            fabric: fabric.path().to_string_lossy().into_owned(),
            managed: fabric.is_managed(),
            tenants: snapshot.tenants.iter().map(Tenant::new).collect(),
            processes: all.iter().map(process).collect(),
            totals: snapshot.totals,
            sections: Sections(snapshot.sections),
        }
    }
}

impl Tenant {
    fn new(tenant: &TenantStatus) -> Self {
        let state = match (tenant.cut_off, tenant.suspended) {
            (true, _) => "cut off",
            (_, true) => "suspended",
            _ => "running",
        };
        Self {
            name: tenant.name.clone(),
            state,
            traffic: tenant.traffic,
            account: tenant.account,
            relayed_bytes: tenant.relayed_bytes,
        }
    }
}

impl Listener {
    fn new(listening: &Listening) -> Self {
        let space = match listening.space {
            Space::Tcp => "TCP",
            Space::Udp => "UDP",
            Space::Ipoib => "IPOIB",
            Space::InfiniBand => "IB",
            _ => "UNKNOWN",
        };
        Self { space, address: listening.address.ip(), port: listening.address.port() }
    }
}

impl QueuePair {
    pub fn new(pair: &QueuePairStatus, endpoints: &[EndpointStatus]) -> Self {
        let owner = endpoints.iter().find(|endpoint| Some(endpoint.id) == pair.peer_endpoint);
        let (endpoint, pid) = owner.map(|owner| (owner.id, owner.pid)).unzip();
        Self {
            number: pair.number,
            r#type: match pair.service {
                Service::Rc => "RC",
                Service::Uc => "UC",
                Service::Ud => "UD",
                Service::XrcSend => "XRC_SEND",
                Service::XrcReceive => "XRC_RECV",
                _ => "UNKNOWN",
            },
            state: match pair.state {
                State::Reset => "RESET",
                State::Init => "INIT",
                State::Rtr => "RTR",
                State::Rts => "RTS",
                State::Sqd => "SQD",
                State::Sqe => "SQE",
                State::Error => "ERR",
            },
            peer: pair.peer.map(|(lid, queue_pair)| Peer { lid, queue_pair, endpoint, pid }),
            traffic: pair.traffic,
        }
    }
}

//! What a switch and its ports are made with.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, ensure};
use cordage_policy::Config;
use serde::{Deserialize, Serialize};

use crate::forwarding::{MAX_MTU, Mac, Vlans};

pub(crate) const MAX_NAME: usize = 32;
const MAX_MACS: usize = 64;
const MAX_ADDRESSES: u32 = 16_384;
const MAX_CHAIN: usize = 8;
/// The least that IPv4 allows.
const MIN_MTU: u32 = 68;

pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    ensure!(
        (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_plain),
        "{name:?} is not a name: that is 1 to {MAX_NAME} letters, digits, dots, hyphens and underscores"
    );
    Ok(())
}

/// How senders share a port that cannot take all their frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// Tenants by weight and priority, and each tenant's ports equally.
    Weight,
    /// All ports equally.
    RoundRobin,
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_ascii_lowercase().replace(['-', '_', ' '], "") {
            "weight" => Ok(Self::Weight),
            "roundrobin" => Ok(Self::RoundRobin),
            _ => Err("the ways to share are weight and round-robin"),
        }
    }
}

/// What a switch runs with.
pub struct SwitchOptions {
    /// Its name on this host.
    pub name: String,
    /// Its fabric.
    pub fabric: cordage_fabric::Options,
    /// How long a learnt address outlasts its last frame.
    pub ageing: Duration,
    /// How senders share a port.
    pub share: Share,
    /// Reads the policy, at first and at each reload.
    pub policy: Box<dyn Fn() -> Result<Config>>,
}

/// A service or a switch, and where it is: `NAME` on this host, or `NAME@HOST`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub(crate) name: String,
    /// Empty for this host.
    pub(crate) host: String,
}

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.splitn(2, '@').map(|part| part.trim().to_owned());
        let (name, host) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        check_name(&name)?;
        ensure!(
            host.len() <= 64 && host.bytes().all(|byte| byte.is_ascii_graphic()),
            "{host:?} is not a host's name, address or LID"
        );
        Ok(Self { name, host })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.host {
            "" => f.write_str(&self.name),
            host => write!(f, "{}@{host}", self.name),
        }
    }
}

/// What a port leads to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Attach {
    /// A new TAP device.
    Tap {
        /// Its name.
        interface: String,
        /// Its network namespace: a name of `ip netns`, a process's id, or a path.
        netns: Option<String>,
    },
    /// The virtual machine that connects to a new vhost-user socket, at this absolute path.
    Vm(PathBuf),
    /// The network behind this interface.
    Uplink(String),
    /// Another switch on the fabric.
    Peer(Address),
}

/// What a port is added with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortOptions {
    /// Its name on the switch.
    pub name: String,
    /// What it leads to.
    pub attach: Attach,
    /// Whose it is. Without a tenant it has no limit, and reaches every port.
    pub tenant: Option<String>,
    /// The VLAN of its untagged frames, or zero to refuse those.
    pub vlan: u16,
    /// The VLANs that it carries with tags. The default is none, or all for a peer.
    pub tagged: Option<Vlans>,
    /// The addresses that are its alone. A TAP device is given the first, or else a random one.
    pub macs: Vec<Mac>,
    /// How many other addresses it may learn.
    pub addresses: Option<u32>,
    /// The most that a frame carries after its Ethernet header.
    pub mtu: Option<u32>,
    /// The cap on what it is given, in bits a second. An uplink's default is the policy's device rate.
    pub rate: Option<u64>,
    /// The services that its frames pass, the nearest first.
    pub chain: Vec<Address>,
    /// Whether frames go round a service that is missing or has stalled.
    pub fail_open: bool,
    /// How long a service may leave a frame unanswered before it counts as stalled.
    pub chain_timeout: Duration,
}

impl PortOptions {
    pub(crate) fn is_edge(&self) -> bool {
        matches!(self.attach, Attach::Tap { .. } | Attach::Vm(_))
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_name(&self.name)?;
        ensure!(self.vlan <= Vlans::LAST, "a VLAN is a number from 1 to {}", Vlans::LAST);
        ensure!(
            self.vlan != 0 || self.tagged.is_some() || matches!(self.attach, Attach::Peer(_)),
            "a port without an untagged VLAN needs tagged ones"
        );
        ensure!(
            self.is_edge() || self.tenant.is_none() && self.macs.is_empty(),
            "an uplink or a peer is shared, so it has no tenant and no address of its own"
        );
        ensure!(self.macs.len() <= MAX_MACS, "a port has at most {MAX_MACS} addresses of its own");
        for mac in &self.macs {
            ensure!(
                mac.is_station(),
                "{mac} is a group's address or all zeros, and not a station's"
            );
        }
        ensure!(
            self.addresses.is_none_or(|count| count <= MAX_ADDRESSES),
            "a port learns at most {MAX_ADDRESSES} addresses"
        );
        ensure!(
            self.mtu.is_none_or(|mtu| (MIN_MTU..=MAX_MTU).contains(&mtu)),
            "an MTU is from {MIN_MTU} to {MAX_MTU}"
        );
        ensure!(self.chain.len() <= MAX_CHAIN, "a chain has at most {MAX_CHAIN} services");
        ensure!(!self.chain_timeout.is_zero(), "a chain's timeout cannot be zero");
        Ok(())
    }
}

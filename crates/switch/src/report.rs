//! What a switch shows of itself. The field names are those of the JSON.

use cordage_fabric::status::{Audience, EndpointStatus, Figure, Section};
use serde::{Deserialize, Serialize};

use crate::forwarding::Reason;

const TAG: &[u8] = b"switch/1";

/// What a port leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A TAP device.
    Tap,
    /// A virtual machine.
    Vm,
    /// An interface of the host.
    Uplink,
    /// Another switch.
    Peer,
}

/// How a port is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It carries frames.
    Up,
    /// Its machine, its peer or its carrier is missing.
    Down,
    /// Another host's uplink carries some of its VLANs.
    Standby,
    /// A service is missing or has stalled, so nothing passes.
    Closed,
    /// A service is missing or has stalled, and frames go round it.
    Bypassed,
    /// Its tenant is suspended, so its frames wait.
    Suspended,
    /// Its tenant is cut off or no longer in the policy.
    Refused,
}

/// The word that the JSON has for a [`Kind`] or a [`State`].
pub fn word(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

/// The frames that were dropped, by cause.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs, reason = "`DROPS` describes them")]
pub struct Drops {
    pub runt: u64,
    pub oversized: u64,
    pub malformed: u64,
    pub bad_descriptors: u64,
    pub spoofed: u64,
    pub denied: u64,
    pub overflow: u64,
    pub filtered: u64,
    pub unserved: u64,
}

const DROPS: [(&str, &str); 9] = [
    ("runt", "Frames with nothing after an Ethernet header."),
    ("oversized", "Frames from or for the port that exceed its MTU."),
    ("malformed", "Frames with an impossible sender, tag or offload."),
    ("bad_descriptors", "Impossible descriptors and indices in a machine's rings."),
    ("spoofed", "Frames from an address that is not the port's."),
    ("denied", "Frames that the port's VLANs or its tenant's reach do not allow."),
    ("overflow", "Frames for the port that found it down or without room."),
    ("filtered", "Frames that a service of the port's chain dropped."),
    ("unserved", "Frames lost because a service of the port's chain was missing."),
];

impl Drops {
    pub(crate) fn count(&mut self, reason: Reason, frames: u64) {
        *match reason {
            Reason::Runt => &mut self.runt,
            Reason::Oversized => &mut self.oversized,
            Reason::Malformed => &mut self.malformed,
            Reason::BadDescriptor => &mut self.bad_descriptors,
            Reason::Spoofed => &mut self.spoofed,
            Reason::Denied => &mut self.denied,
            Reason::Overflow => &mut self.overflow,
            Reason::Filtered => &mut self.filtered,
            Reason::Unserved => &mut self.unserved,
        } += frames;
    }

    fn values(&self) -> [u64; 9] {
        let it = self;
        let [runt, oversized, malformed] = [it.runt, it.oversized, it.malformed];
        let [bad, spoofed, denied] = [it.bad_descriptors, it.spoofed, it.denied];
        [runt, oversized, malformed, bad, spoofed, denied, it.overflow, it.filtered, it.unserved]
    }

    /// All of them.
    pub fn total(&self) -> u64 {
        self.values().into_iter().fold(0, u64::saturating_add)
    }
}

/// A port's traffic, as whatever it leads to sees that. Offloaded segments count one by one.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    /// The well-formed frames that it has sent to the switch.
    pub sent_frames: u64,
    /// Their bytes.
    pub sent_bytes: u64,
    /// The frames that it has been given.
    pub received_frames: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// The times that it had to wait for its tenant's rate.
    pub throttled: u64,
    /// What was dropped.
    pub drops: Drops,
}

/// A port's line in `cordage status`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// Its name.
    pub port: String,
    /// Its tenant.
    pub owner: Option<String>,
    /// What it leads to.
    pub kind: Kind,
    /// How it is.
    pub state: State,
    /// The addresses that it has or has learnt.
    pub addresses: u64,
    /// Its traffic.
    pub counters: Counters,
}

/// How a port is set up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// Its interface, its socket or its peer.
    pub attached: String,
    /// Why it is not up.
    pub reason: Option<String>,
    /// The VLAN of its untagged frames, or zero.
    pub vlan: u16,
    /// The VLANs that it carries with tags.
    pub tagged: String,
    /// The addresses that it was added with.
    pub macs: Vec<String>,
    /// Its MTU.
    pub mtu: u32,
    /// The cap on what it is given.
    pub bits_per_second: Option<u64>,
    /// Its services.
    pub chain: Vec<String>,
    /// Whether frames go round a missing one.
    pub fail_open: bool,
}

/// An address that a switch knows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Station {
    /// Where it is.
    pub port: String,
    /// The VLAN in which it was learnt. A port's own address has none.
    pub vlan: Option<u16>,
    /// The address.
    pub mac: String,
    /// The time since its last frame, if it was learnt.
    pub idle_seconds: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Bulletin {
    pub switch: String,
    pub ports: Vec<Summary>,
}

impl Bulletin {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, TAG.to_vec()).expect("a vector has room")
    }
}

/// The tables `switch_ports` and `switch_drops`, unless no switch has a port.
pub fn sections(endpoints: &[EndpointStatus]) -> impl Iterator<Item = Section> + use<> {
    let figures = [
        Figure::counter("sent_frames", "Well-formed frames that the port has sent to the switch."),
        Figure::counter("sent_bytes", "Their bytes."),
        Figure::counter("received_frames", "Frames that the switch has given the port."),
        Figure::counter("received_bytes", "Their bytes."),
        Figure::counter("throttled", "Times that the port had to wait for its tenant's rate."),
        Figure::counter("dropped", "Frames from or for the port that were dropped."),
        Figure::gauge("addresses", "The Ethernet addresses that it has or has learnt."),
    ];
    let labels = ["switch", "port", "owner"];
    let mut ports = Section::new("switch_ports", &labels, &figures).with_notes(&["kind", "state"]);
    let figures = DROPS.map(|(name, help)| Figure::counter(name, help));
    let mut drops = Section::new("switch_drops", &labels, &figures);
    for endpoint in endpoints {
        let bulletin = endpoint.bulletin.strip_prefix(TAG).map(postcard::from_bytes::<Bulletin>);
        let Some(Ok(bulletin)) = bulletin else { continue };
        // Any process can post a bulletin, so its rows are its own tenant's, whatever owner they name.
        let audience = endpoint.tenant.clone().map_or(Audience::Everybody, Audience::Tenant);
        for Summary { port, owner, kind, state, addresses, counters: it } in bulletin.ports {
            let (owner, kind, state) = (owner.unwrap_or_default(), word(kind), word(state));
            let texts = [&*bulletin.switch, &port, &owner, &kind, &state];
            let traffic = [it.sent_frames, it.sent_bytes, it.received_frames, it.received_bytes];
            let values = [&traffic[..], &[it.throttled, it.drops.total(), addresses]].concat();
            ports.push(audience.clone(), &texts, &values);
            drops.push(audience.clone(), &texts[..labels.len()], &it.drops.values());
        }
    }
    [ports, drops].into_iter().filter(|section| !section.rows.is_empty())
}

//! What is on a fabric, read from its shared segments without disturbing anybody.

#[doc(hidden)]
pub mod bulletin;
#[doc(hidden)]
pub mod card;

use std::ops::AddAssign;
use std::sync::atomic::Ordering;

use cordage_transport::{Counter, Service, State};
use serde::{Deserialize, Serialize};

use crate::EndpointId;
use crate::calls::{Mode, Quota};
use crate::cgroup::CgroupStatus;
use crate::directory::Directory;
use crate::inbox::{Counts, Extra, Inbox, Record};
use crate::latency::Latency;
pub use crate::pool::PoolStatus;
use crate::section::Section;

/// Traffic that succeeded, and the troubles on the way. Bytes are payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Send requests that completed: SENDs, WRITEs, READs and atomics.
    pub messages_sent: u64,
    /// Bytes that left: sent, written, or read by a peer.
    pub bytes_sent: u64,
    /// Peers' requests that were carried out.
    pub messages_received: u64,
    /// Bytes that arrived: received, written by a peer, or read from one.
    pub bytes_received: u64,
    /// Those of the messages sent that took the shortcut.
    pub shortcut_operations: u64,
    /// Retransmissions after a loss or a timeout.
    pub retries: u64,
    /// Waits for a peer to post a receive.
    pub rnr_waits: u64,
    /// Frames that were dropped, on arrival or for want of a destination.
    pub drops: u64,
}

impl Traffic {
    #[doc(hidden)]
    pub fn of(Counts(counts): &Counts) -> Self {
        let sum = |indices: &[usize]| {
            indices
                .iter()
                .fold(0u64, |sum, index| sum.wrapping_add(counts[*index].load(Ordering::Relaxed)))
        };
        Self {
            messages_sent: sum(&[Counter::Requests as _]),
            bytes_sent: sum(&[
                Counter::BytesPushed as _,
                Counter::BytesReturned as _,
                Extra::BytesReturned as _,
            ]),
            messages_received: sum(&[Counter::Served as _, Extra::Served as _]),
            bytes_received: sum(&[
                Counter::BytesPulled as _,
                Counter::BytesAccepted as _,
                Extra::BytesAccepted as _,
            ]),
            shortcut_operations: sum(&[Extra::Shortcuts as _]),
            retries: sum(&[Counter::Retries as _]),
            rnr_waits: sum(&[Counter::RnrWaits as _]),
            drops: sum(&[Counter::Drops as _]),
        }
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        macro_rules! add {
            ($($field:ident),*) => { $(self.$field = self.$field.wrapping_add(other.$field);)* };
        }
        add!(
            messages_sent,
            bytes_sent,
            messages_received,
            bytes_received,
            shortcut_operations,
            retries,
            rnr_waits,
            drops
        );
    }
}

/// A queue pair.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueuePairStatus {
    /// Its number.
    pub number: u32,
    /// Its type.
    pub service: Service,
    /// Its state.
    pub state: State,
    /// The LID and number of its peer, once it is connected.
    pub peer: Option<(u16, u32)>,
    /// The endpoint that has that number.
    pub peer_endpoint: Option<u32>,
    /// Its traffic.
    pub traffic: Traffic,
    /// Its requests' latency. The counts wrap around, which [`Latency::since`] allows for.
    pub latency: Latency,
}

/// A link into an endpoint.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkStatus {
    /// The endpoint that sends on it.
    pub from: u32,
    /// Whether it has a dedicated ring, and not a lane alone.
    pub dedicated: bool,
    /// Whether its frames come through a gate.
    pub gate: bool,
}

/// A process's endpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EndpointStatus {
    /// Its number on the fabric.
    pub id: u32,
    /// Its port's LID.
    pub lid: u16,
    /// Its virtual host, unless it is on the real one.
    pub host: Option<String>,
    /// The index of its device among its host's.
    pub device: u8,
    /// The real device that it stands beside. Its traffic is then that device's, and in no total.
    pub card: Option<String>,
    #[doc(hidden)]
    pub bulletin: Vec<u8>,
    /// The process's id: in its own PID namespace, or under a daemon in the daemon's.
    pub pid: u32,
    /// The process's name when it attached. It may hold any character.
    pub name: String,
    /// How its frames leave it.
    pub mode: Mode,
    /// Under a daemon, its tenant.
    pub tenant: Option<String>,
    /// Whether an operator has suspended it.
    pub suspended: bool,
    /// The bytes that it has registered, without those that are paged on demand.
    pub registered_bytes: u64,
    /// Its queue pairs.
    pub queue_pairs: Vec<QueuePairStatus>,
    /// The links into it.
    pub links: Vec<LinkStatus>,
    /// The memory of those links.
    pub pool: PoolStatus,
    /// Its queue pair numbers that need no queue pair: connections that have not been used, and ports.
    pub dormant: u64,
    /// Its traffic, that of its former queue pairs included.
    pub traffic: Traffic,
    /// Its requests' latency, likewise.
    pub latency: Latency,
    /// The times that a daemon or a gate made one of its frames wait for a rate.
    pub throttled: u64,
    /// The control group that it was in when it attached, or `other`.
    pub cgroup: String,
}

/// What the relay and the gates have counted. A tenant has no way to change it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Account {
    /// Requests and connection messages that passed.
    pub messages: u64,
    /// Their payload, and that which READs and atomics fetched.
    pub bytes: u64,
    /// The times that a frame was made to wait for a rate.
    pub throttled: u64,
    /// Frames dropped because policy does not allow them.
    pub denied: u64,
    /// Frames dropped as forged or malformed.
    pub forged: u64,
}

/// A tenant of a managed fabric.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TenantStatus {
    /// Its name.
    pub name: String,
    /// Whether an operator has suspended it.
    pub suspended: bool,
    /// Whether an operator has cut it off.
    pub cut_off: bool,
    /// Its traffic in every mode, as its processes report it.
    pub traffic: Traffic,
    /// Its traffic through the relay and the gates.
    pub account: Account,
    /// The payload that the relay has carried for it. What its gates carry is not in this.
    pub relayed_bytes: u64,
}

/// A fabric at about one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The live endpoints, oldest first.
    pub endpoints: Vec<EndpointStatus>,
    /// Under a daemon, the tenants.
    pub tenants: Vec<TenantStatus>,
    /// All traffic since the fabric was made, that of ended processes included.
    pub totals: Traffic,
    /// The same by tenant and control group.
    pub cgroups: Vec<CgroupStatus>,
    /// Whatever else there is to show.
    pub sections: Vec<Section>,
}

/// Reads what is present, and the counts of what has ended. It tries again if something ends meanwhile,
/// since a count that is missed or doubled looks like a reset to whoever takes rates.
#[doc(hidden)]
pub fn settled<T>(ended: impl Fn() -> Traffic, mut present: impl FnMut() -> T) -> (Traffic, T) {
    let mut tries = 3;
    loop {
        let (before, found, after) = (ended(), present(), ended());
        tries -= 1;
        if before == after || tries == 0 {
            return (after, found);
        }
    }
}

impl EndpointStatus {
    /// What an inbox, and those of its records that can be trusted to exist, say of their endpoint.
    #[doc(hidden)]
    pub fn of(id: EndpointId, inbox: &Inbox, records: &[Record], directory: &Directory) -> Self {
        let head = &inbox.head;
        let (mut traffic, mut queue_pairs) = settled(
            || Traffic::of(&head.retired),
            || {
                records
                    .iter()
                    .filter_map(|record| QueuePairStatus::of(record, directory))
                    .collect::<Vec<_>>()
            },
        );
        queue_pairs.iter().for_each(|pair| traffic += pair.traffic);
        if head.card.get().is_some() {
            // A real device's numbers are not the fabric's.
            queue_pairs.iter_mut().for_each(|pair| pair.peer_endpoint = None);
        }
        let link = |(_, from): (usize, EndpointId)| LinkStatus {
            from: from.get(),
            gate: false,
            dedicated: head
                .dedicated_owners
                .iter()
                .any(|owner| owner.load(Ordering::Relaxed) == from.get()),
        };
        let lid = head.lid.load(Ordering::Relaxed) as u16;
        Self {
            id: id.get(),
            lid,
            host: directory.virtual_hosts.name_of(lid).map(|name| name.to_string()),
            device: crate::ports::place_of(lid).1,
            card: head.card.get(),
            bulletin: inbox.bulletin.read(&head.edition),
            mode: Mode::Direct,
            tenant: None,
            suspended: false,
            registered_bytes: inbox.usage(Quota::RegisteredBytes).load(Ordering::Relaxed),
            pid: head.pid.load(Ordering::Relaxed),
            name: inbox.name(),
            pool: PoolStatus::of(inbox),
            dormant: (inbox.usage(Quota::QueuePairs).load(Ordering::Relaxed))
                .saturating_sub(queue_pairs.len() as u64),
            queue_pairs,
            links: inbox.senders().map(link).collect(),
            traffic,
            latency: head.latency.read(),
            throttled: 0,
            cgroup: directory.cgroups.name_of(inbox),
        }
    }
}

impl QueuePairStatus {
    fn of(record: &Record, directory: &Directory) -> Option<Self> {
        let number = Some(record.number.load(Ordering::Acquire)).filter(|number| *number != 0)?;
        let connection = record.connection()?;
        let lid = record.peer_lid.load(Ordering::Relaxed) as u16;
        Some(Self {
            number,
            service: connection.service,
            state: connection.state,
            peer: (connection.peer_qp != 0).then_some((lid, connection.peer_qp)),
            peer_endpoint: (directory.owner(connection.peer_qp))
                .filter(|_| directory.is_local(lid))
                .map(EndpointId::get),
            traffic: Traffic::of(&record.counts),
            latency: record.latency.read(),
        })
    }
}

//! What is on a fabric, read from its shared files without disturbing anybody.

use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering};

use cordage_transport::{Counter, Service, State};

use crate::error::Result;
use crate::shared::inbox::{COUNTS, Extra, Inbox, Record};
use crate::shared::{EndpointId, Fabric};

/// Traffic that succeeded, and the troubles on the way. Bytes are payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    fn of(counts: &[AtomicU64; COUNTS]) -> Self {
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
#[derive(Clone, Debug)]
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
}

/// A link into an endpoint.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LinkStatus {
    /// The endpoint that sends on it.
    pub from: u32,
    /// Whether it has a dedicated ring, and not a lane alone.
    pub dedicated: bool,
}

/// A process's endpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointStatus {
    /// Its number on the fabric.
    pub id: u32,
    /// The process's id, in its own PID namespace.
    pub pid: u32,
    /// The process's name when it attached. It may hold any character.
    pub name: String,
    /// Its queue pairs.
    pub queue_pairs: Vec<QueuePairStatus>,
    /// The links into it.
    pub links: Vec<LinkStatus>,
    /// The traffic of those queue pairs.
    pub traffic: Traffic,
}

/// A fabric at about one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The live endpoints, oldest first.
    pub endpoints: Vec<EndpointStatus>,
    /// All traffic since the fabric was made, that of ended processes included.
    pub totals: Traffic,
}

impl Fabric {
    /// Reads the endpoints and the totals.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let mut endpoints = Vec::new();
        for id in self.list("inbox")? {
            match self.map_inbox(id)? {
                Some(inbox) if inbox.head.pulse.has_stopped() => self.remove(id),
                Some(inbox) => endpoints.push(self.describe(id, &inbox)),
                None => {}
            }
        }
        let mut totals = Traffic::of(self.directory.retired());
        endpoints.iter().for_each(|endpoint| totals += endpoint.traffic);
        Ok(Snapshot { endpoints, totals })
    }

    fn describe(&self, id: EndpointId, inbox: &Inbox) -> EndpointStatus {
        let head = &inbox.head;
        let name = head.name.iter().flat_map(|half| half.load(Ordering::Relaxed).to_le_bytes());
        let name: Vec<u8> = name.take_while(|byte| *byte != 0).collect();
        let queue_pairs: Vec<_> =
            inbox.records().iter().filter_map(|record| self.describe_pair(record)).collect();
        let mut traffic = Traffic::default();
        queue_pairs.iter().for_each(|pair| traffic += pair.traffic);
        let link = |(_, from): (usize, EndpointId)| LinkStatus {
            from: from.get(),
            dedicated: head
                .dedicated_owners
                .iter()
                .any(|owner| owner.load(Ordering::Relaxed) == from.get()),
        };
        EndpointStatus {
            id: id.get(),
            pid: head.pid.load(Ordering::Relaxed),
            name: String::from_utf8_lossy(&name).into_owned(),
            queue_pairs,
            links: inbox.senders().map(link).collect(),
            traffic,
        }
    }

    fn describe_pair(&self, record: &Record) -> Option<QueuePairStatus> {
        let number = Some(record.number.load(Ordering::Acquire)).filter(|number| *number != 0)?;
        let connection = record.connection()?;
        let lid = record.peer_lid.load(Ordering::Relaxed) as u16;
        Some(QueuePairStatus {
            number,
            service: connection.service,
            state: connection.state,
            peer: (connection.peer_qp != 0).then_some((lid, connection.peer_qp)),
            peer_endpoint: self.directory.owner(connection.peer_qp).map(EndpointId::get),
            traffic: Traffic::of(&record.counts),
        })
    }
}

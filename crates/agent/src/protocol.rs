//! The words that a host and its agents share.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What one kind of host and its agents say to each other.
pub trait Protocol: 'static {
    /// A name and a version, such as `"cooling/1"`. An agent with another is refused.
    const NAME: &'static str;
    /// What the host publishes about a resource. It is kept, and told to every new agent.
    type State: Serialize + DeserializeOwned + Send;
    /// What the host says once. It is lost with the agent that it was sent to.
    type Message: Serialize + DeserializeOwned + Send;
    /// What a transaction asks the host to do.
    type Decision: Serialize + DeserializeOwned + Send;
    /// What the host answers when it has done that.
    type Reply: Serialize + DeserializeOwned + Send;
}

/// A queue's number within its host. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId(pub u32);

/// A transaction's number within its agent. Later transactions have greater numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TransactionId(pub u64);

/// One version of one resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stamp {
    /// The host's own number for the resource.
    pub resource: u64,
    /// It grows with every publication in the host, so it also gives their order.
    pub version: u64,
}

/// How a queue's entries travel, in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueKind {
    /// At once, to a reader that polls. For latency.
    InPlace,
    /// In batches, without waiting for the receiver. For throughput.
    BatchedAsync,
    /// In batches, and a flush or a commit returns when the batch is in the receiver's memory.
    BatchedSync,
}

/// Whether a commit interrupts the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wake {
    /// It ends [`Queue::wait_for_wake`](crate::Queue::wait_for_wake).
    Yes,
    /// The host finds it when it next looks, which is how a decision is prestaged.
    No,
}

/// What became of a transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome<R> {
    /// The host carried it out.
    Applied(R),
    /// What it was decided on has changed, and nothing was done.
    Stale,
    /// The host could not carry it out, for this reason.
    Failed(String),
}

/// An emulated delay between a host and its agent, on top of the fabric's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delay {
    /// From the host's message to the agent.
    pub message: Duration,
    /// From the host's first look at a transaction until it has read it. Prefetching hides this.
    pub read: Duration,
    /// The same for a transaction that wakes the host.
    pub wake: Duration,
}

impl Delay {
    pub(crate) const LONGEST: Duration = Duration::from_secs(1);

    /// A SmartNIC across PCIe, as the Wave paper measured it: a read is a round trip of 750 ns, a
    /// write half of that, and an interrupt takes 1.6 µs from end to end.
    pub const PCIE: Self = Self {
        message: Duration::from_nanos(375),
        read: Duration::from_nanos(750),
        wake: Duration::from_nanos(1600),
    };

    /// The same delay for everything.
    pub const fn uniform(delay: Duration) -> Self {
        Self { message: delay, read: delay, wake: delay }
    }
}

/// What an agent hears. The events of all queues keep the order in which the host caused them.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
#[non_exhaustive]
pub enum Event<P: Protocol> {
    /// A queue was made or changed.
    Queue {
        /// Which.
        queue: QueueId,
        /// How its entries travel.
        kind: QueueKind,
        /// The core that it is tied to.
        core: Option<u32>,
    },
    /// A queue is gone. Its resources have been retracted, and its transactions answered.
    QueueDestroyed(QueueId),
    /// A resource is new or has changed.
    Published {
        /// The queue that it was published through.
        queue: QueueId,
        /// The resource and its version.
        stamp: Stamp,
        /// Its state.
        state: P::State,
    },
    /// The resource with this number is gone.
    Retracted(u64),
    /// The host said something.
    Message {
        /// The queue that it came through.
        queue: QueueId,
        /// What it said.
        message: P::Message,
    },
    /// The host has dealt with a transaction.
    Outcome {
        /// Its queue.
        queue: QueueId,
        /// Which.
        transaction: TransactionId,
        /// What became of it.
        outcome: Outcome<P::Reply>,
    },
    /// The agent has now heard of all that existed when it attached.
    Synced,
}

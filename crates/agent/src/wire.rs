//! The records between a host and an agent.

use serde::{Deserialize, Serialize};

use crate::{Delay, Dismissal, Event, Protocol, QueueId, Stamp, TransactionId, Wake};

/// The version of these records.
pub(crate) const VERSION: u32 = 1;

/// What a host sets for an agent that it starts.
pub(crate) const ADDRESS_VARIABLE: &str = "CORDAGE_AGENT_ADDRESS";
pub(crate) const SECRET_VARIABLE: &str = "CORDAGE_AGENT_SECRET";
pub(crate) const LAUNCH_VARIABLE: &str = "CORDAGE_AGENT_LAUNCH";

/// An agent's first record.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) version: u32,
    pub(crate) protocol: String,
    pub(crate) secret: String,
    /// Which of the processes that the host started this is.
    pub(crate) launch: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(crate) enum ToAgent<P: Protocol> {
    // First, so that agents of every version understand a refusal.
    Dismissed(Dismissal),
    Welcome(Delay),
    Ping,
    Event(Event<P>),
}

/// The agent writes it with borrowed guards and decision, and the host reads it with owned ones.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToHost<G, D> {
    Pong,
    Create { queue: QueueId, id: TransactionId, guards: G, decision: D },
    Commit { queue: QueueId, wake: Wake },
}

pub(crate) type Written<'a, P> = ToHost<&'a [Stamp], &'a <P as Protocol>::Decision>;
pub(crate) type Read<P> = ToHost<Vec<Stamp>, <P as Protocol>::Decision>;

//! What a scheduler's host and its agent say to each other.

use std::time::Duration;

use cordage_agent::{Protocol, QueueId, TransactionId};
use serde::{Deserialize, Serialize};

/// The protocol of both mechanisms. The resources are the cores and the tasks that wait for one.
pub struct Scheduling;

impl Protocol for Scheduling {
    const NAME: &'static str = "sched/1";
    type State = State;
    type Message = ();
    type Decision = Decision;
    /// The answer to [`Decision::Serve`], and otherwise empty.
    type Reply = Vec<u8>;
}

/// What the host knows of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Account {
    /// Its number, which is never reused.
    pub id: u64,
    /// The latency that it should keep within.
    pub objective: Option<Duration>,
    /// How long it has run, before its present turn.
    pub ran: Duration,
}

/// The state of a resource.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum State {
    /// A task that waits for a core. It is retracted when it starts to run.
    Ready(Account),
    /// A core.
    Core {
        /// Where it takes [`Decision::Run`] and [`Decision::Serve`] from, whenever it is free.
        work: QueueId,
        /// Where it takes [`Decision::Preempt`] and [`Decision::Recall`] from, when woken or at a tick.
        interrupts: QueueId,
        /// Its task, and the transaction that put it there.
        running: Option<(Account, TransactionId)>,
        /// Whether it looks at `interrupts` by itself at each tick, and so needs no wake-up.
        ticking: bool,
    },
}

/// What an agent asks of a core.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decision {
    /// Run the task that is the transaction's one guard.
    Run {
        /// How often to look for interrupts meanwhile, if the core is not to rely on wake-ups.
        tick: Option<Duration>,
    },
    /// Run a new task that serves a request. The outcome comes when it has ended.
    Serve {
        /// As for [`Decision::Run`].
        tick: Option<Duration>,
        /// The task's objective.
        objective: Option<Duration>,
        /// What the host's handler is given.
        request: Vec<u8>,
    },
    /// Take the running task off. The guard is the core.
    Preempt,
    /// Give back, as stale, the work that is prestaged.
    Recall,
}

//! What a rule says.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use cordage_transport::Status;

/// What a rule does when it fires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// A call fails with this error number.
    Fail(i32),
    /// A request completes with this status, and is not carried out.
    Complete(Status),
    /// A frame is lost.
    Drop,
    /// A frame leaves later.
    Delay {
        /// By this much,
        time: Duration,
        /// and by up to this much more.
        jitter: Duration,
    },
    /// Frames leave at no more than this many bits of payload a second.
    Cap(u64),
    /// A message is refused as if no receive had been posted.
    NotReady,
    /// The port is down.
    PortDown,
    /// The port is up, whatever earlier rules say.
    PortUp,
    /// A queue pair goes to the error state.
    KillQueuePair,
    /// The device fails.
    KillDevice,
    /// A connection request is rejected for the reason with this number.
    Reject(u16),
    /// A connection request is never answered, and its sender gives up after this long.
    TimeOut(Duration),
    /// No frame passes between two sets of hosts.
    Partition,
    /// A frame is recorded. See [`Rule::capture`].
    Capture,
}

impl Action {
    /// Whether it changes the device's state, at once or when an operation sets it off. The others
    /// act on one occasion at a time.
    pub fn changes_state(self) -> bool {
        self.kills() || matches!(self, Self::PortDown | Self::PortUp | Self::Partition)
    }

    /// Whether it can lose or delay frames.
    pub fn touches_frames(self) -> bool {
        use Action::*;
        matches!(self, Drop | Delay { .. } | PortDown | Partition | KillDevice)
    }

    /// Whether it works on a real device, none of whose frames and events pass through cordage.
    pub(crate) fn reaches_cards(self) -> bool {
        matches!(self, Self::Fail(_) | Self::Complete(_) | Self::KillQueuePair)
    }

    /// Whether it happens once and cannot be taken back.
    pub fn kills(self) -> bool {
        matches!(self, Self::KillQueuePair | Self::KillDevice)
    }
}

/// One of cordage's devices by its index, or a real one by its folded name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Device {
    Own(u8),
    Card(String),
}

/// The operation of a request or a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// A SEND.
    Send,
    /// A WRITE.
    Write,
    /// A READ request.
    Read,
    /// Any atomic.
    Atomic,
    /// The binding or invalidation of a window.
    Bind,
    /// A receive that a message takes.
    Receive,
    /// A READ's data, or an atomic's old word.
    Response,
    /// An ACK or a NAK.
    Ack,
    /// A connection message.
    Management,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
    Both,
}

/// An action, where it applies, and how often. An empty list matches everything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub(crate) text: String,
    pub(crate) action: Action,

    pub(crate) processes: Vec<String>,
    pub(crate) pids: Vec<u32>,
    pub(crate) hosts: Vec<String>,
    pub(crate) devices: Vec<Device>,
    pub(crate) peers: Vec<String>,
    pub(crate) qps: Vec<u32>,
    pub(crate) ops: Vec<Op>,
    pub(crate) calls: Vec<&'static str>,
    pub(crate) direction: Direction,

    pub(crate) nth: Option<RangeInclusive<u64>>,
    pub(crate) every: Option<u64>,
    /// The share that is picked, in 2³²nds.
    pub(crate) rate: Option<u64>,
    pub(crate) seed: u64,
    pub(crate) count: Option<u64>,
    pub(crate) after: Duration,
    pub(crate) lasts: Option<Duration>,
}

impl Rule {
    /// What it does.
    pub fn action(&self) -> Action {
        self.action
    }

    /// How long it waits before it applies.
    pub fn after(&self) -> Duration {
        self.after
    }

    /// How long it applies, or how long the state lasts that it sets off.
    pub fn lasts(&self) -> Option<Duration> {
        self.lasts
    }

    /// Whether it [changes the state](Action::changes_state) only when an operation sets it off.
    pub fn has_trigger(&self) -> bool {
        let counts = self.nth.is_some() || self.every.is_some() || self.rate.is_some();
        self.action.changes_state() && (counts || !self.ops.is_empty())
    }

    /// The rule as it is meant for a program that has yet to start: there is nothing to kill then, so
    /// the first operation sets it off.
    pub fn for_launch(mut self) -> Self {
        if self.action.kills() && !self.has_trigger() && self.after.is_zero() {
            self.nth = Some(1..=1);
        }
        self
    }
}

/// The text that it was parsed from, without spare blanks. It holds no control character.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

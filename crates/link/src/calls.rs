//! What is asked of the daemon, and what it answers. The daemon never speaks first: it sets a flag in
//! the inbox and rings, and the endpoint asks for the news.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::EndpointId;
use crate::abroad::{Found, Query};
use crate::ethernet::{Ethernet, Path};
use crate::names::{Name, Ticket};
use crate::ports::HostName;
use crate::status::Snapshot;
use crate::verdict::PeerView;

/// The daemon's socket in a fabric directory. Where it exists, the fabric is a managed one.
pub const SOCKET: &str = "daemon.sock";
/// The fabric directory of a daemon that root has started.
pub const SYSTEM_FABRIC: &str = "/run/cordage";

/// How a process's frames leave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mode {
    /// It writes its peers' rings itself. Nothing is enforced.
    Direct,
    /// A BPF program applies policy and copies, on the sender's core.
    Gate,
    /// The daemon applies policy and copies.
    Relay,
}

impl Mode {
    /// `direct`, `gate` or `relay`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Gate => "gate",
            Self::Relay => "relay",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |mode: &Self| mode.name().eq_ignore_ascii_case(text.trim());
        [Self::Direct, Self::Gate, Self::Relay]
            .into_iter()
            .find(named)
            .ok_or("the modes are direct, gate and relay")
    }
}

/// What a process asks to join with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wish {
    /// `None` for the fastest.
    pub mode: Option<Mode>,
    /// Why the process cannot call a gate, if it cannot.
    pub no_gate: Option<String>,
    /// Its virtual host, if it is not on the real one, and the index of that host's device.
    pub host: Option<HostName>,
    pub device: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quota {
    QueuePairs,
    RegisteredBytes,
}

/// Whom an operator's command is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Subject {
    Tenant(String),
    /// A process, by its id in the daemon's PID namespace.
    Process(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Suspend,
    Resume,
    CutOff,
}

/// How far one direction has got.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// Frames are waiting to be delivered, or to be read.
    pub holding: bool,
    /// The bytes ever delivered, and how many of them have been read.
    pub delivered: u64,
    pub read: u64,
}

/// The frames that are on their way between two endpoints.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Backlog {
    /// One for each direction.
    pub ways: [Progress; 2],
    /// It changes whenever a rate holds either endpoint back.
    pub throttled: u64,
}

impl Backlog {
    /// Whether a frame may have been waiting all the time since an earlier look. If not, the links are
    /// merely busy, and whatever has not come through them is lost.
    pub fn may_hold(&self, earlier: Option<Self>) -> bool {
        let earlier = earlier.filter(|earlier| earlier.throttled == self.throttled);
        self.ways.iter().enumerate().any(|(index, way)| {
            way.holding && earlier.is_none_or(|earlier| way.read <= earlier.ways[index].delivered)
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// [`Reply::Done`], with the directory.
    Directory,
    /// [`Reply::Status`].
    Status,
    /// What [`Request::Join`] would answer, without joining and without descriptors.
    Check(Wish),
    /// [`Reply::Joined`], with the inbox, the outbox, the two ends of the endpoint's doorbell and the
    /// daemon's doorbell. The endpoint lasts as long as the connection.
    Join(Wish),
    /// [`Reply::Ethernet`].
    Ethernet,

    /// [`Reply::Path`], for an endpoint on the RoCEv2 device.
    Path(Path),
    /// [`Reply::Gone`], or else [`Reply::Met`] and news of its end in due course. If it may be
    /// written to directly, its inbox and its doorbell come too.
    Meet(EndpointId),
    /// [`Reply::Done`] or [`Reply::Gone`].
    IsAlive(EndpointId),
    /// [`Reply::Identity`], or [`Reply::Gone`].
    Identify(EndpointId),
    /// [`Reply::News`].
    News,
    /// [`Reply::Block`].
    ClaimBlock,
    /// [`Reply::Ticket`].
    InsertName(Name),
    WithdrawName(Ticket),
    /// Whether the use that the inboxes now show is within the tenant's quota.
    CheckQuota(Quota),
    /// [`Reply::Allowance`], for having posted this many messages and bytes to a real device.
    Spend([u64; 2]),
    /// Makes room for large frames to that endpoint: [`Reply::Done`] for the relay, and with a gate's
    /// program and staging ring for a gate.
    Promote(EndpointId),
    /// The ring and doorbell of the gate that a marker from that endpoint has announced.
    TakeGate(EndpointId),
    /// [`Reply::Held`]: what is waiting somewhere on its way to or from that endpoint.
    IsHeld(EndpointId),
    /// Rings that endpoint's doorbell. The one request without a reply.
    Nudge(EndpointId),
    /// Lets the other processes of this user and tenant map the inbox, for its XRC targets.
    ShareInbox,
    /// [`Reply::Done`], with an inbox that has been shared.
    MapInbox(EndpointId),
    /// [`Reply::Peer`] if the queue pair with this number is of the caller's tenant, and otherwise
    /// [`Reply::Gone`], whether it exists or not.
    Inspect(u32),
    /// [`Reply::Found`] once the other host has answered, or [`Reply::Gone`] if it is out of reach.
    LookUp(Query),

    /// For operators, like those below: [`Reply::Text`], the policy in force.
    ShowPolicy {
        json: bool,
    },
    /// Reads the config file again. [`Reply::Text`].
    Reload,
    /// [`Reply::Text`].
    Command(Command, Subject),

    /// For anybody: [`Reply::Board`], about the board of a tenant, or else of the caller's own.
    Board(Option<String>, crate::board::Call),
    /// [`Reply::Ticket`] of the socket's [name](crate::tcp::name), if it is the caller's user's.
    ClaimSocket {
        local: std::net::SocketAddr,
        remote: std::net::SocketAddr,
        cookie: u64,
        port: u16,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Gone,
    /// An error number, and a sentence.
    Refused(i32, String),
    Joined {
        id: EndpointId,
        mode: Mode,
        lid: u16,
    },
    /// The LID of an endpoint that is running.
    Met(u16),
    /// The endpoints that have ended, whose frames have all been delivered, and whether writing to
    /// peers directly is still allowed.
    News {
        ended: Vec<EndpointId>,
        direct: bool,
    },
    /// Whether the asker may ask anything of that endpoint, and whether that may READ from the asker.
    Identity {
        user: u32,
        process: u32,
        tenant: String,
        is_reachable: bool,
        may_read: bool,
    },
    /// The RoCEv2 device, if the caller has one.
    Ethernet(Option<Ethernet>),
    /// The LID and the proxy that stand for a path's far end.
    Path(u16, EndpointId),
    /// The nanoseconds to wait before asking again, or else the messages and bytes that may follow.
    Allowance {
        wait: u64,
        most: [u64; 2],
    },
    Block(u32),
    Ticket(Ticket),
    Held(Backlog),
    Peer(PeerView),
    Found(Vec<Found>),
    Status(Snapshot),
    Text(String),
    Board(crate::board::Answer),
}

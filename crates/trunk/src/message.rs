//! What daemons say to each other, besides frames.
//!
//! An endpoint is named by its id on its own host. `from` is always the sender of a flow's frames and `to`
//! their receiver, whichever daemon speaks.

use cordage_link::EndpointId;
use cordage_link::abroad::Found;
use cordage_link::calls::Backlog;
use serde::{Deserialize, Serialize};

use crate::catalog::Span;

/// The version of the records and messages, which every stream starts with.
pub const VERSION: u8 = 2;
/// The longest name of a tenant.
pub const MAX_TENANT: usize = 64;

/// Who is speaking.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub lid: u16,
    /// Random for each run of the daemon. Ids from another run mean nothing.
    pub incarnation: u64,
}

/// Whose an endpoint is, by its own daemon's word.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub tenant: String,
    pub user: u32,
    pub process: u32,
}

/// What a stream is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// The trunk, which the lower LID dials. It replaces any earlier one.
    Trunk { session: u64 },
    /// The higher LID has no trunk, and asks for one.
    Knock,
    /// One flow's frames, once the trunk has said [`Message::Moved`] with this serial number.
    Flow { session: u64, serial: u32 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// The dialler's first. The answer is one of the next two.
    Hello(Identity, Purpose),
    Welcome(Identity),
    Refused(String),

    Ping(u64),
    Pong(u64),
    /// The daemon is stopping.
    Bye,

    /// Comes before any other message about an endpoint. Its end will be told.
    Introduce(EndpointId, Owner),
    /// All its frames have been sent.
    Ended(EndpointId),
    /// What has become of these? For those that were met before a break, or in the catalog.
    Recall(Vec<EndpointId>),

    /// A one-sided READ of the [catalog](crate::catalog).
    Read(Span),
    /// Its response: the offset, and the bytes.
    Data(u32, Vec<u8>),
    /// What was last read at this offset has changed.
    Written(u32),
    /// The host's members of the multicast group with this number, now.
    Group(u32, Vec<Found>),

    /// This many bytes of a flow's records have left the receiver's buffer.
    Credit {
        from: EndpointId,
        to: EndpointId,
        bytes: u32,
    },
    /// The answer to a [probe](crate::Kind::Probe).
    Probed {
        from: EndpointId,
        to: EndpointId,
        backlog: Backlog,
    },
    /// The flow goes on in a stream of its own, and comes back here when that ends.
    Moved {
        from: EndpointId,
        to: EndpointId,
        serial: u32,
    },
    /// That stream has failed, and its end may never be seen.
    Abandoned(u32),
}

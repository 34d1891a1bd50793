//! What a server asks of a store. A link is ordered, and each request gets one reply, in turn.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::blocks::{Blocks, Span, Sum};
use crate::record::{Epoch, Record, Term};

/// The most units that one [`Request::Digests`] covers.
pub(crate) const MAX_DIGESTS: u32 = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Ping,
    /// The store, and the caller's volumes on it.
    Survey,
    Create(Record),
    Delete {
        id: u64,
    },
    /// Makes this link the only one that may use a volume. The requests below are about that volume.
    Claim {
        id: u64,
        term: Term,
    },
    /// Makes the writes durable, and then the record.
    Record(Record),
    Flush(Epoch),
    Read(Span),
    Write(Span, #[serde(with = "sums")] Rc<Blocks>),
    Sums(Span),
    /// For each unit, a hash of its checksums.
    Digests {
        first: u32,
        count: u32,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Survey(Survey),
    Claimed(Holding),
    Blocks(#[serde(with = "sums")] Blocks),
    Sums(Vec<Sum>),
    /// Another server has claimed the volume. This ends the link, and may come unasked.
    Fenced,
    /// This ends the link too.
    Refused(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Survey {
    pub store: String,
    /// Who the store takes the caller for.
    pub tenant: String,
    /// In units.
    pub capacity: u32,
    pub free: u32,
    pub volumes: Vec<Holding>,
}

impl Survey {
    pub fn volume(&self, name: &str) -> Option<&Holding> {
        self.volumes.iter().find(|holding| holding.record.name == name)
    }
}

/// What a store has of a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Holding {
    pub record: Record,
    pub promised: Term,
    /// The last flush that it has seen.
    pub stamp: Epoch,
    /// Whether a server's link has it claimed.
    pub served: bool,
}

/// A value that travels as an encoded head, and data that is copied as it is.
pub(crate) trait Message: Serialize + serde::de::DeserializeOwned {
    fn data(&self) -> &[u8] {
        &[]
    }

    /// Joins the data to a decoded head, if they fit each other.
    fn with_data(self, data: Vec<u8>) -> Option<Self> {
        data.is_empty().then_some(self)
    }
}

fn attach(blocks: &mut Blocks, data: Vec<u8>) -> Option<()> {
    let none_due = !blocks.sums.iter().any(|&sum| crate::blocks::has_data(sum));
    let fits = data.len() == blocks.len() * crate::blocks::BLOCK || data.is_empty() && none_due;
    fits.then(|| blocks.data = data)
}

impl Message for Request {
    fn data(&self) -> &[u8] {
        if let Self::Write(_, blocks) = self { &blocks.data } else { &[] }
    }

    fn with_data(mut self, data: Vec<u8>) -> Option<Self> {
        match &mut self {
            Self::Write(_, blocks) => attach(Rc::get_mut(blocks)?, data).map(|()| self),
            _ => data.is_empty().then_some(self),
        }
    }
}

impl Message for Reply {
    fn data(&self) -> &[u8] {
        if let Self::Blocks(blocks) = self { &blocks.data } else { &[] }
    }

    fn with_data(mut self, data: Vec<u8>) -> Option<Self> {
        match &mut self {
            Self::Blocks(blocks) => attach(blocks, data).map(|()| self),
            _ => data.is_empty().then_some(self),
        }
    }
}

/// Encodes blocks without their data.
mod sums {
    use std::borrow::Borrow;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::blocks::Blocks;

    pub fn serialize<S: Serializer>(
        blocks: &impl Borrow<Blocks>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        blocks.borrow().sums.serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>, T: From<Blocks>>(from: D) -> Result<T, D::Error> {
        Ok(Blocks { sums: Vec::deserialize(from)?, data: Vec::new() }.into())
    }
}

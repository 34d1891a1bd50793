//! The records of which messages are made.

use serde::{Deserialize, Serialize};

use crate::forwarding::{Frame, MAX_FRAME, Meta, Offload, Raw, Vlans};

/// Of these records. It is the first byte of a desk's card.
pub(super) const PROTOCOL: u8 = 1;
/// The longest message, which holds any one record.
pub(crate) const MESSAGE: usize = 65 << 10;
const _: () = assert!(Head::LEN + u8::MAX as usize + MAX_FRAME <= MESSAGE);

pub(crate) mod kind {
    pub const HELLO: u8 = 0;
    /// A frame for a peer, or one that a chain's port has sent.
    pub const OUTBOUND: u8 = 1;
    /// A frame for a chain's port.
    pub const INBOUND: u8 = 2;
    /// In a service's answer, in place of a frame that it has dropped.
    pub const DROPPED: u8 = 3;
}

/// A line's first record. Between switches it is repeated, to show that the line works.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub switch: String,
    /// The switch's host, as the policy names it.
    pub host: String,
    /// The port that the line is for, and its tenant.
    pub port: String,
    pub tenant: Option<String>,
    /// The VLANs of this line for which the switch has an uplink.
    pub uplinks: Vlans,
}

/// What stands before a record's tenant and body, with their lengths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    pub kind: u8,
    pub tci: u16,
    /// The port that a frame came in by, on the switch that wrote the record.
    pub source: u16,
    pub offload: [u8; Offload::LEN],
}

impl Head {
    pub const LEN: usize = 10 + Offload::LEN;

    pub fn of(frame: &Frame<'_>) -> Self {
        let Meta { offload, tci, source, is_inbound, .. } = frame.meta;
        let kind = if is_inbound { kind::INBOUND } else { kind::OUTBOUND };
        Self { kind, tci, source: source as u16, offload: offload.header(false) }
    }

    pub fn encode(&self, tenant: usize, body: usize) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&(body as u32).to_le_bytes());
        (bytes[4], bytes[5]) = (tenant as u8, self.kind);
        bytes[6..10].copy_from_slice([self.tci, self.source].map(u16::to_le_bytes).as_flattened());
        bytes[10..].copy_from_slice(&self.offload);
        bytes
    }
}

pub(crate) struct Record<'a> {
    pub head: Head,
    /// The name of a frame's sender's tenant, or nothing.
    pub tenant: &'a [u8],
    pub body: &'a mut [u8],
}

impl<'a> Record<'a> {
    /// Takes the first record off a message. `None`, with something left, means that it is damaged.
    pub fn take(message: &mut &'a mut [u8]) -> Option<Self> {
        let bytes: [u8; Head::LEN] = *message.first_chunk()?;
        let (body, tenant) = (u32::from_le_bytes(*bytes.first_chunk()?) as usize, bytes[4].into());
        message.get(Head::LEN + tenant..)?.get(..body)?;
        let (tenant, rest) = std::mem::take(message)[Head::LEN..].split_at_mut(tenant);
        let (body, rest) = rest.split_at_mut(body);
        *message = rest;
        let [tci, source] = [6, 8].map(|at| u16::from_le_bytes([bytes[at], bytes[at + 1]]));
        let head = Head { kind: bytes[5], tci, source, offload: *bytes.last_chunk()? };
        Some(Self { head, tenant, body })
    }

    pub fn hello(&self) -> Option<Hello> {
        postcard::from_bytes(self.body).ok().filter(|_| self.head.kind == kind::HELLO)
    }

    /// Its frame, which is yet to be checked.
    pub fn into_raw(self) -> Raw<'a> {
        let meta = Meta { tci: self.head.tci, ..Meta::default() };
        Raw { offload: self.head.offload, tag: meta.tag(0), bytes: self.body }
    }
}

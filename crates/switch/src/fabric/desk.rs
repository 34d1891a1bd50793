//! The end that is dialled.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail};
use cordage_fabric::dial::{BindOptions, Bound, Event, Publication};
use cordage_fabric::{Access, Completion, ProtectionDomain, Region};

use super::record::{MESSAGE, PROTOCOL};

const RECEIVES: usize = 64;
/// A card has the protocol, and the number of the port.
pub(super) const CARD: usize = 3;

/// Who keeps a desk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trade {
    Switch,
    Service,
}

impl Trade {
    pub(super) fn card(self, name: &str) -> String {
        format!("ethernet/{self}/{name}")
    }
}

impl fmt::Display for Trade {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Switch { "switch" } else { "service" })
    }
}

pub(crate) struct Desk {
    _card: Publication,
    pub bound: Bound,
    receives: Region,
}

impl Desk {
    pub fn open(domain: &ProtectionDomain, trade: Trade, name: &str) -> Result<Self> {
        let mut options = BindOptions::default();
        options.receive_size = MESSAGE as u32;
        let bound = domain.bind(0, &options)?;
        let receives = domain.register(RECEIVES * MESSAGE, Access::LOCAL_WRITE)?;
        let (card, [high, low]) =
            (domain.register(CARD, Access::empty())?, bound.port().to_be_bytes());
        card.write(0, &[PROTOCOL, high, low]);
        let _card = match Arc::new(card).publish(&trade.card(name), Access::REMOTE_READ) {
            Err(error) if error.errno() == libc::EADDRINUSE => {
                bail!("this host has a {trade} called {name} already")
            }
            other => other?,
        };
        let desk = Self { _card, bound, receives };
        (0..RECEIVES).try_for_each(|slot| desk.offer(slot))?;
        Ok(desk)
    }

    fn offer(&self, slot: usize) -> cordage_fabric::Result<()> {
        let piece = self.receives.piece(slot * MESSAGE..(slot + 1) * MESSAGE);
        self.bound.post_receive(slot as u64, &[piece])
    }

    /// Copies out the message that an event brings, and posts its receive again.
    pub fn collect<'a>(&self, event: &Event, buffer: &'a mut [u8]) -> Result<&'a mut [u8]> {
        let (slot, len) = match event {
            Event::Message(_, Completion { id, len, .. }) => (*id as usize, *len as usize),
            Event::Completed(_, it) if it.is_receive() => (it.id as usize, 0),
            _ => return Ok(&mut []),
        };
        // A WRITE with an immediate value has a length too.
        let message = &mut buffer[..len.min(MESSAGE)];
        self.receives.read(slot * MESSAGE, message);
        self.offer(slot)?;
        Ok(message)
    }
}

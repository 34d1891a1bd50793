//! The published regions by which stores and servers are found.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cordage_fabric::dial::Publication;
use cordage_fabric::{
    Access, Device, Operation, ProtectionDomain, QueuePairOptions, SendRequest, Service, Status,
};
use serde::{Deserialize, Serialize};

use super::Dialler;

/// Of the links and their messages. It is the first byte of a card.
const PROTOCOL: u8 = 1;
const LEN: usize = 64;
/// How many stores and servers a host can have. Each has a numbered card, so that all can be listed.
const SEATS: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    Store,
    Server,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    pub role: Role,
    /// The store's, or the volume's.
    pub name: String,
    pub port: u16,
}

impl Card {
    pub(super) fn publish(&self, domain: &ProtectionDomain) -> Result<Vec<Publication>> {
        let region = Arc::new(domain.register(LEN, Access::empty())?);
        region.write(0, &postcard::to_extend(self, vec![PROTOCOL])?);
        let publish = |name: String| match region.publish(&name, Access::REMOTE_READ) {
            Err(error) if error.errno() == libc::EADDRINUSE => Ok(None),
            other => other.map(Some),
        };
        let mut publications = Vec::new();
        if self.role == Role::Store {
            let named = publish(format!("block/store/{}", self.name))?;
            publications.push(named.context("this host has a store of that name already")?);
        }
        let seat = (0..SEATS).find_map(|seat| publish(format!("block/{seat}")).transpose());
        publications.push(
            seat.with_context(|| format!("this host has {SEATS} stores and servers already"))??,
        );
        Ok(publications)
    }

    /// Waits for a store's card.
    pub fn of_store(device: &Device, host: &str, name: &str, timeout: Duration) -> Result<Self> {
        let card =
            Self::read(&Dialler::new(device)?, host, &format!("block/store/{name}"), timeout)?;
        card.context("it is not running")
    }

    /// The cards of a host that this tenant can read.
    pub fn all(device: &Device, host: &str, timeout: Duration) -> Result<Vec<Self>> {
        let (dialler, mut cards) = (Dialler::new(device)?, Vec::new());
        for seat in 0..SEATS {
            match Self::read(&dialler, host, &format!("block/{seat}"), timeout) {
                Ok(card) => cards.extend(card),
                Err(error) if errno(&error) == Some(libc::EHOSTUNREACH) => return Err(error),
                // It is another tenant's, or has just gone.
                Err(_) => {}
            }
        }
        Ok(cards)
    }

    fn read(dialler: &Dialler, host: &str, name: &str, timeout: Duration) -> Result<Option<Self>> {
        let options = QueuePairOptions::new(Service::Rc, &dialler.completions);
        let remote = match dialler.domain.look_up(host, name, &options) {
            Err(error) if error.errno() == libc::ENOENT => return Ok(None),
            other => other?,
        };
        let (region, mut bytes) = (dialler.domain.register(LEN, Access::LOCAL_WRITE)?, [0; LEN]);
        let (read, into) = (Operation::Read(remote.at(0)), [region.piece(0..LEN)]);
        remote.queue_pair().post_send(&SendRequest::new(0, read, &into))?;
        if dialler.wait(timeout)?.status != Status::Success {
            bail!("it has gone, or policy does not let this tenant READ from it");
        }
        region.read(0, &mut bytes);
        Self::parse(&bytes).map(Some)
    }

    fn parse(bytes: &[u8; LEN]) -> Result<Self> {
        ensure!(
            bytes[0] == PROTOCOL,
            "it speaks protocol {}, and this release {PROTOCOL}",
            bytes[0]
        );
        let card: Self = postcard::from_bytes(&bytes[1..])?;
        crate::record::check_name(&card.name)?;
        Ok(card)
    }
}

fn errno(error: &anyhow::Error) -> Option<i32> {
    error.downcast_ref().map(cordage_fabric::Error::errno)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_card_is_refused_or_has_a_plain_name() {
        let (card, mut sound) =
            (Card { role: Role::Store, name: "store".into(), port: 50_000 }, [0; LEN]);
        postcard::to_slice(&(PROTOCOL, card), &mut sound).unwrap();
        cordage_fuzz::fuzz(2000, |mutator| {
            let mut bytes = sound;
            mutator.overwrite(&mut bytes);
            let Ok(card) = Card::parse(&bytes) else { return false };
            assert!(!card.name.is_empty() && card.name.bytes().all(|byte| byte.is_ascii_graphic()));
            true
        });
    }
}

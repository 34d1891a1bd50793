//! What each end tells the other of its queue pair, over the connection that they have met by.

use std::io::{self, ErrorKind};

/// The last byte is the version of the offer and of the window.
const MAGIC: &[u8; 13] = b"cordage-rdma\x01";
pub(super) const LEN: usize = MAGIC.len() + 4 + 4 + 2 + 1 + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) number: u32,
    pub(super) psn: u32,
    pub(super) lid: u16,
    /// As verbs codes it.
    pub(super) mtu: u8,
    pub(super) gid: [u8; 16],
}

impl Offer {
    pub(super) fn encode(&self) -> Vec<u8> {
        let [number, psn] = [self.number, self.psn].map(u32::to_be_bytes);
        [&MAGIC[..], &number, &psn, &self.lid.to_be_bytes(), &[self.mtu], &self.gid].concat()
    }

    /// `None` while it is incomplete.
    pub(super) fn parse(bytes: &[u8]) -> io::Result<Option<Self>> {
        let refuse = |why: &str| Err(io::Error::new(ErrorKind::InvalidData, why));
        match bytes.iter().zip(MAGIC).position(|(one, other)| one != other) {
            Some(at) if at == MAGIC.len() - 1 => {
                return refuse("it has another version of trunks over RDMA");
            }
            Some(_) => {
                return refuse("it offers no queue pair; every host needs [cluster.rdma], or none");
            }
            None if bytes.len() > LEN => return refuse("it sent more than its offer"),
            None => {}
        }
        let whole = || {
            let (number, rest) = bytes.get(MAGIC.len()..)?.split_first_chunk()?;
            let (psn, rest) = rest.split_first_chunk()?;
            let (lid, rest) = rest.split_first_chunk()?;
            let (mtu, gid) = rest.split_first()?;
            let [number, psn] = [*number, *psn].map(u32::from_be_bytes);
            Some(Self {
                number,
                psn,
                lid: u16::from_be_bytes(*lid),
                mtu: *mtu,
                gid: gid.try_into().ok()?,
            })
        };
        match whole() {
            Some(it) if (it.number | it.psn) >> 24 != 0 || !(1..=5).contains(&it.mtu) => {
                refuse("its offer is malformed")
            }
            offer => Ok(offer),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_an_offer_comes_whole_or_is_refused() {
        let offer = Offer { number: 0x12_3456, psn: 7, lid: 9, mtu: 3, gid: [5; 16] };
        let bytes = offer.encode();
        assert_eq!(Offer::parse(&bytes).unwrap(), Some(offer));
        assert!((0..LEN).all(|len| Offer::parse(&bytes[..len]).unwrap().is_none()));
        cordage_fuzz::fuzz(5000, |mutator| {
            let changed = mutator.mutated(&bytes);
            let Ok(Some(offer)) = Offer::parse(&changed) else { return false };
            assert_eq!(offer.encode(), changed);
            true
        });
        assert!(Offer::parse(b"cordage-trunk").unwrap_err().to_string().contains("[cluster.rdma]"));
    }
}

//! Which port an endpoint has: the real host's, or one of a virtual host's.
//!
//! A real host's first device has the LID that the daemon sets. Every other device, of that host or of a
//! virtual one, has a LID from [`VIRTUAL`], which means something only within one fabric directory.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

/// The LID of a host that is in no cluster.
pub const DEFAULT_LID: u16 = 1;
/// The LIDs of virtual hosts and of further devices. Multicast starts where they end.
pub(crate) const VIRTUAL: Range<u16> = 0x8000..0xc000;
/// The devices of one host.
pub const MAX_DEVICES: u8 = 8;
/// The virtual hosts of one fabric directory. The real host takes the first run of LIDs.
const MAX_VIRTUAL_HOSTS: usize = (VIRTUAL.end - VIRTUAL.start) as usize / MAX_DEVICES as usize - 1;

const NAME_BYTES: usize = 32;

/// A virtual host's name, in lower case.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct HostName(String);

impl HostName {
    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn words(&self) -> [u64; NAME_BYTES / 8] {
        let mut bytes = [0; NAME_BYTES];
        bytes[..self.0.len()].copy_from_slice(self.0.as_bytes());
        std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
    }

    /// FNV-1a, which every build computes alike. It is never zero.
    fn hash(&self) -> u64 {
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        self.0.bytes().fold(0xcbf2_9ce4_8422_2325, step).max(1)
    }
}

impl FromStr for HostName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim().to_ascii_lowercase();
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        match plain && (1..=NAME_BYTES).contains(&name.len()) {
            true => Ok(Self(name)),
            false => Err("a host's name is 1 to 32 letters, digits, dots, hyphens and underscores"),
        }
    }
}

impl TryFrom<String> for HostName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[repr(C)]
struct Slot {
    hash: AtomicU64,
    name: [AtomicU64; NAME_BYTES / 8],
}

/// The virtual hosts, in the order in which they were first named. A name keeps its LIDs for as long as
/// the directory exists, so a process that restarts comes back at the same address.
#[repr(C)]
pub struct VirtualHosts([Slot; MAX_VIRTUAL_HOSTS]);

impl VirtualHosts {
    /// The host's number, from one.
    pub fn find(&self, name: &HostName) -> Option<u16> {
        let wanted = name.hash();
        let hashes = self.0.iter().map(|slot| slot.hash.load(Ordering::Acquire));
        let index = hashes.take_while(|hash| *hash != 0).position(|hash| hash == wanted)?;
        Some(index as u16 + 1)
    }

    /// The host's number, which is given to it now if it has none. `None` if the table is full.
    pub fn claim(&self, name: &HostName) -> Option<u16> {
        let hash = name.hash();
        let index = self.0.iter().position(|slot| {
            let claimed = slot.hash.compare_exchange(0, hash, Ordering::AcqRel, Ordering::Acquire);
            claimed.is_ok() || claimed == Err(hash)
        })?;
        // Every claimant writes the same words, so it does not matter if one dies half-way.
        for (to, word) in self.0[index].name.iter().zip(name.words()) {
            to.store(word, Ordering::Release);
        }
        Some(index as u16 + 1)
    }

    /// The name of the virtual host that has a LID.
    pub fn name_of(&self, lid: u16) -> Option<HostName> {
        let slot = self.0.get(usize::from(place_of(lid).0).checked_sub(1)?)?;
        let bytes = slot.name.iter().flat_map(|word| word.load(Ordering::Acquire).to_le_bytes());
        String::from_utf8(bytes.take_while(|byte| *byte != 0).collect()).ok()?.parse().ok()
    }
}

/// The LID in [`VIRTUAL`] for a host's number and a device's index.
pub(crate) fn virtual_lid(host: u16, device: u8) -> u16 {
    VIRTUAL.start + host * u16::from(MAX_DEVICES) + u16::from(device)
}

/// The virtual host's number, or zero for a real host, and the device's index.
pub fn place_of(lid: u16) -> (u16, u8) {
    if lid == crate::ethernet::LID {
        return (0, crate::ethernet::DEVICE);
    }
    let offset = if VIRTUAL.contains(&lid) { lid - VIRTUAL.start } else { 0 };
    (offset / u16::from(MAX_DEVICES), (offset % u16::from(MAX_DEVICES)) as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Box<VirtualHosts> {
        let layout = std::alloc::Layout::new::<VirtualHosts>();
        // SAFETY: it is atomics only, for which zero is valid, and the layout is its own.
        unsafe { Box::from_raw(std::alloc::alloc_zeroed(layout).cast()) }
    }

    fn name(number: usize) -> HostName {
        format!("{number:->32}").parse().unwrap()
    }

    #[test]
    fn racing_claimants_agree_and_a_full_table_refuses() {
        let hosts = table();
        let claim_all =
            || (0..MAX_VIRTUAL_HOSTS).map(|n| hosts.claim(&name(n))).collect::<Vec<_>>();
        let (ours, theirs) = std::thread::scope(|scope| {
            let other = scope.spawn(claim_all);
            (claim_all(), other.join().unwrap())
        });
        assert_eq!(ours, theirs);
        let last = virtual_lid(ours[MAX_VIRTUAL_HOSTS - 1].unwrap(), MAX_DEVICES - 1);
        assert_eq!(last, VIRTUAL.end - 1);
        assert_eq!(hosts.name_of(last), Some(name(MAX_VIRTUAL_HOSTS - 1)));
        assert_eq!(hosts.claim(&name(MAX_VIRTUAL_HOSTS)), None);
        assert_eq!(hosts.find(&name(7)), ours[7]);
    }

    #[test]
    fn names_ignore_case_and_hold_nothing_odd() {
        assert_eq!(" Node-1\r".parse::<HostName>().unwrap().as_str(), "node-1");
        for bad in ["", "a b", "a,b", "\u{1b}[2J", &"x".repeat(33)] {
            assert!(bad.parse::<HostName>().is_err(), "{bad:?}");
        }
    }
}

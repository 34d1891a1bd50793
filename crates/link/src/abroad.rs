//! What a daemon shows of the world beyond its host: its proxies, and the answers to recent look-ups.
//!
//! The daemon alone writes it. An answer may be pushed out at any time, so one that is missing is asked for.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use serde::{Deserialize, Serialize};

use crate::EndpointId;
use crate::directory::BLOCK;
use crate::names::{Name, Space};

/// The places for proxies. A proxy's is its id modulo this.
pub const PROXIES: usize = 4096;
const SETS: usize = 256;
const WAYS: usize = 8;
/// The bits of a key that are not its host's LID.
const THERE: u64 = (1 << 48) - 1;

/// A question about another host's directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Query {
    /// Who has this block of queue pair numbers?
    Block { lid: u16, block: u32 },
    /// Who holds the names of this space and number?
    Names { lid: u16, space: Space, number: u32 },
    /// Which host has this address? The value is its LID.
    Host(IpAddr),
    /// Which host has a name with this [hash](Query::named)?
    Named([u8; 16]),
}

/// One answer to a [`Query`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    /// An endpoint's id, or a LID. Never zero.
    pub value: u32,
    /// The rest of a name.
    pub flags: u16,
    pub address: [u8; 16],
}

impl Found {
    pub fn of(value: u32) -> Self {
        Self { value, flags: 0, address: [0; 16] }
    }

    pub fn of_name(holder: EndpointId, name: &Name) -> Self {
        Self { value: holder.get(), flags: name.flags, address: name.address }
    }

    /// The answer to a query for a host.
    pub fn of_host(lid: u16, query: Query) -> Self {
        Self { address: query.subject().unwrap_or_default(), ..Self::of(lid.into()) }
    }
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

impl Query {
    /// The question of who has a queue pair number.
    pub fn number(lid: u16, number: u32) -> Self {
        Self::Block { lid, block: number / BLOCK }
    }

    /// The question of which host has a name, in any letter case. The hash is FNV-1a.
    pub fn named(name: &str) -> Self {
        let step = |hash: u128, byte: u8| {
            (hash ^ u128::from(byte.to_ascii_lowercase())).wrapping_mul(1 << 88 | 0x13b)
        };
        Self::Named(
            name.bytes().fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, step).to_le_bytes(),
        )
    }

    /// What a query for a host is about.
    fn subject(self) -> Option<[u8; 16]> {
        match self {
            Self::Host(ip) => Some(octets(ip)),
            Self::Named(hash) => Some(hash),
            Self::Block { .. } | Self::Names { .. } => None,
        }
    }

    /// The host that is asked.
    pub fn lid(self) -> Option<u16> {
        match self {
            Self::Block { lid, .. } | Self::Names { lid, .. } => Some(lid),
            Self::Host(_) | Self::Named(_) => None,
        }
    }

    /// What is looked for in that host's directory: the space or zero for a block, and then the number.
    pub fn subject_there(self) -> u64 {
        self.key() & THERE
    }

    fn key(self) -> u64 {
        let (lid, kind, number) = match self {
            Self::Block { lid, block } => (lid, 0, block),
            Self::Names { lid, space, number } => (lid, space as u16, number),
            Self::Host(ip) => (0, 0, Name::of_address(Space::Port, octets(ip)).number),
            Self::Named(hash) => (0, 1, Name::of_address(Space::Port, hash).number),
        };
        u64::from(lid) << 48 | u64::from(kind) << 32 | u64::from(number)
    }
}

#[repr(C)]
struct Entry {
    /// The value, the flags and a count of the entry's uses. Without a value it is free.
    word: AtomicU64,
    key: AtomicU64,
    address: [AtomicU64; 2],
}

impl Entry {
    fn read(&self) -> Option<(u64, Found)> {
        let word = self.word.load(Ordering::Acquire);
        let key = self.key.load(Ordering::Relaxed);
        let [low, high] = self.address.each_ref().map(|half| half.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        let address = (u128::from(high) << 64 | u128::from(low)).to_le_bytes();
        let found = Found { value: (word >> 32) as u32, flags: (word >> 16) as u16, address };
        (found.value != 0 && self.word.load(Ordering::Relaxed) == word).then_some((key, found))
    }

    fn clear(&self) -> u64 {
        let uses = self.word.load(Ordering::Relaxed).wrapping_add(1) & 0xffff;
        self.word.store(uses, Ordering::Relaxed);
        fence(Ordering::Release);
        uses
    }

    fn write(&self, key: u64, found: &Found) {
        let (uses, address) = (self.clear(), u128::from_le_bytes(found.address));
        self.key.store(key, Ordering::Relaxed);
        self.address[0].store(address as u64, Ordering::Relaxed);
        self.address[1].store((address >> 64) as u64, Ordering::Relaxed);
        let word = u64::from(found.value) << 32 | u64::from(found.flags) << 16 | uses;
        self.word.store(word, Ordering::Release);
    }
}

#[repr(C)]
pub struct Abroad {
    /// Each proxy's id and LID.
    proxies: [AtomicU64; PROXIES],
    sets: [[Entry; WAYS]; SETS],
    evictions: AtomicU32,
}

impl Abroad {
    fn place(&self, id: EndpointId) -> &AtomicU64 {
        &self.proxies[id.get() as usize % PROXIES]
    }

    /// Takes the page faults of reading it.
    pub fn touch(&self) {
        let entries = self.sets.iter().step_by(4096 / size_of::<[Entry; WAYS]>());
        let words = self.proxies.iter().step_by(4096 / 8).chain(entries.map(|set| &set[0].word));
        words.for_each(|word| _ = std::hint::black_box(word.load(Ordering::Relaxed)));
    }

    /// A proxy's LID, unless it has been closed.
    pub fn lid_of(&self, id: EndpointId) -> Option<u16> {
        let word = self.place(id).load(Ordering::Acquire);
        (word >> 32 == u64::from(id.get())).then_some(word as u16)
    }

    /// Shows a proxy, if its place is free.
    pub fn open(&self, id: EndpointId, lid: u16) -> bool {
        let word = u64::from(id.get()) << 32 | u64::from(lid);
        self.place(id).compare_exchange(0, word, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    pub fn close(&self, id: EndpointId) {
        self.forget_holder(id);
        self.place(id).store(0, Ordering::Release);
    }

    fn set(&self, key: u64) -> &[Entry; WAYS] {
        &self.sets[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % SETS]
    }

    /// The answers that are at hand. There may be others.
    pub fn find(&self, query: Query) -> impl Iterator<Item = Found> {
        let key = query.key();
        let fits = move |found: &Found| query.subject().is_none_or(|it| found.address == it);
        let entries = self.set(key).iter().filter_map(Entry::read);
        entries.filter(move |(other, _)| *other == key).map(|(_, found)| found).filter(fits)
    }

    /// Replaces the answers to a query.
    pub fn remember(&self, query: Query, answers: &[Found]) {
        let (key, set) = (query.key(), self.set(query.key()));
        for entry in set {
            if entry.read().is_some_and(|(other, found)| other == key && !answers.contains(&found))
            {
                entry.clear();
            }
        }
        for answer in answers.iter().take(WAYS) {
            if !set.iter().any(|entry| entry.read() == Some((key, *answer))) {
                let victim =
                    || &set[self.evictions.fetch_add(1, Ordering::Relaxed) as usize % WAYS];
                let free = set.iter().find(|entry| entry.read().is_none());
                free.unwrap_or_else(victim).write(key, answer);
            }
        }
    }

    /// Forgets the answers that name a proxy.
    pub fn forget_holder(&self, id: EndpointId) {
        self.forget(|_, found| found.value == id.get());
    }

    /// Forgets what a host has said; with LID 0, which host has which address.
    pub fn forget_host(&self, lid: u16) {
        self.forget_subjects(lid, |_| true);
    }

    /// The same for the [subjects](Query::subject_there) that `pick` accepts.
    pub fn forget_subjects(&self, lid: u16, pick: impl Fn(u64) -> bool) {
        self.forget(|key, _| key >> 48 == u64::from(lid) && pick(key & THERE));
    }

    fn forget(&self, pick: impl Fn(u64, &Found) -> bool) {
        let used =
            self.sets.iter().flatten().filter(|it| it.word.load(Ordering::Relaxed) >> 32 != 0);
        for entry in used {
            if entry.read().is_some_and(|(key, found)| pick(key, &found)) {
                entry.clear();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_found_for_its_own_query_alone_until_it_is_replaced_or_its_holder_ends() {
        // SAFETY: it is atomics only, for which zero is valid.
        let abroad: Box<Abroad> = Box::new(unsafe { std::mem::zeroed() });
        let values = |query| abroad.find(query).map(|found| found.value).collect::<Vec<_>>();
        for block in 0..4 * (SETS * WAYS) as u32 {
            abroad.remember(Query::Block { lid: 2, block }, &[Found::of(block + 100)]);
            assert_eq!(values(Query::Block { lid: 2, block }), [block + 100]);
            assert_eq!(values(Query::Block { lid: 3, block }), []);
            assert!(
                values(Query::Block { lid: 2, block: block / 2 })
                    .iter()
                    .all(|value| *value == block / 2 + 100)
            );
        }
        abroad.forget_host(2);
        let port = Query::Names { lid: 2, space: Space::Port, number: 7 };
        abroad.remember(port, &[Found::of(1), Found::of(2)]);
        abroad.remember(port, &[Found::of(2), Found::of(3)]);
        abroad.forget_holder(EndpointId::new(2).unwrap());
        assert_eq!(values(port), [3]);
    }
}

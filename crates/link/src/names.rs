//! Names that endpoints hold across the fabric: ports, multicast memberships and XRC domains.
//!
//! The table is an open-addressed multimap without a lock, so a process that is killed or stopped in
//! the middle of a change holds up nobody.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use serde::{Deserialize, Serialize};

use crate::EndpointId;

const SLOTS: usize = 1 << 14;
/// A slot's word is its holder, then a count of its uses, then this bit once the name is readable.
const VISIBLE: u64 = 1;
const USES: u64 = 0xffff_fffe;
/// How often a claim is tried again after it has met a rival that was being claimed at the same time.
const ATTEMPTS: u32 = 8;

/// The kinds of name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u32)]
pub enum Space {
    Group = 1,
    XrcDomain,
    /// A connection manager's port. Its number holds the port space and the port.
    Port,
    /// A bound queue pair's port. Its number holds the host's LID and the port.
    Dial,
    /// A part of a published region's listing. Its number is a hash of the host's LID and the name.
    Region,
    /// The same as [`Space::Port`], on the RoCEv2 device.
    RocePort,
    /// One end of a TCP connection, which the daemon has vouched for. Its flags hold a port.
    Socket,
}

/// A name. Those of one space and number are found together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    pub space: Space,
    pub number: u32,
    /// Bits for the holder to give a meaning to.
    pub flags: u16,
    pub address: [u8; 16],
}

/// The flags of a connection manager's port.
pub mod port {
    pub const IPV4: u16 = 1;
    /// A wildcard leaves the other family out.
    pub const FAMILY_ONLY: u16 = 2;
    pub const SHARED: u16 = 4;
    pub const LISTENING: u16 = 8;
}

impl Name {
    /// Whether a connection manager's port takes the requests for an address.
    pub fn listens_at(&self, destination: IpAddr) -> bool {
        let (has, wide) = (|flag| self.flags & flag != 0, Ipv6Addr::from(self.address));
        let own = if has(port::IPV4) { wide.to_canonical() } else { wide.into() };
        let of_family = own.is_ipv4() == destination.is_ipv4() || !has(port::FAMILY_ONLY);
        has(port::LISTENING) && (own == destination || own.is_unspecified() && of_family)
    }

    /// A name that is nothing but an address.
    pub fn of_address(space: Space, address: [u8; 16]) -> Self {
        let number =
            address.iter().fold(0u32, |hash, byte| hash.wrapping_mul(31) ^ u32::from(*byte));
        Self { space, number, flags: 0, address }
    }
}

/// A name that somebody holds.
#[derive(Clone, Copy, Debug)]
pub struct Holding {
    pub holder: EndpointId,
    pub name: Name,
    pub ticket: Ticket,
}

/// What withdraws a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ticket {
    slot: usize,
    word: u64,
}

/// Why a name could not be published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unclaimed {
    Taken,
    Full,
}

#[repr(C)]
struct Slot {
    word: AtomicU64,
    key: AtomicU64,
    address: [AtomicU64; 2],
}

#[repr(C)]
pub struct Names {
    /// For each group of home slots, the furthest that a name has ever been put from its home.
    reach: [AtomicU32; SLOTS / 16],
    slots: [Slot; SLOTS],
}

fn home(space: Space, number: u32) -> usize {
    let key = u64::from(number) << 8 | space as u64;
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % SLOTS
}

impl Names {
    /// Publishes a name, unless `conflicts` is true of another of its space and number. The table is
    /// changed through `insert` and `withdraw`, since a daemon's clients can only read it.
    pub fn publish(
        &self,
        (holder, name): (EndpointId, &Name),
        conflicts: impl Fn(&Holding) -> bool,
        insert: impl Fn() -> Result<Ticket, Unclaimed>,
        withdraw: impl Fn(Ticket),
    ) -> Result<Ticket, Unclaimed> {
        let rival = |mine: Option<Ticket>| {
            self.find(name.space, name.number)
                .any(|other| Some(other.ticket) != mine && conflicts(&other))
        };
        // Each claimant shows its name and then looks for rivals, so two never both succeed. Two can
        // both retreat, and then try again out of step.
        for attempt in 0..ATTEMPTS {
            if rival(None) {
                break;
            }
            let ticket = insert()?;
            fence(Ordering::SeqCst);
            if !rival(Some(ticket)) {
                return Ok(ticket);
            }
            withdraw(ticket);
            (0..(holder.get() % 8 + 1) * (attempt + 1)).for_each(|_| std::thread::yield_now());
        }
        Err(Unclaimed::Taken)
    }

    /// Puts a name in the table, whatever else is there.
    pub fn insert(&self, holder: EndpointId, name: &Name) -> Option<Ticket> {
        let home = home(name.space, name.number);
        (0..SLOTS).find_map(|step| {
            let index = (home + step) % SLOTS;
            let slot = &self.slots[index];
            let free = Some(slot.word.load(Ordering::Relaxed)).filter(|word| word >> 32 == 0)?;
            let word = u64::from(holder.get()) << 32 | (free + 2) & USES;
            slot.word.compare_exchange(free, word, Ordering::AcqRel, Ordering::Relaxed).ok()?;
            fence(Ordering::Release);
            let key =
                (name.space as u64) << 48 | u64::from(name.flags) << 32 | u64::from(name.number);
            let address = u128::from_le_bytes(name.address);
            slot.key.store(key, Ordering::Relaxed);
            slot.address[0].store(address as u64, Ordering::Relaxed);
            slot.address[1].store((address >> 64) as u64, Ordering::Relaxed);
            self.reach[home / 16].fetch_max(step as u32, Ordering::AcqRel);
            slot.word.store(word | VISIBLE, Ordering::Release);
            Some(Ticket { slot: index, word: word | VISIBLE })
        })
    }

    pub fn withdraw(&self, Ticket { slot, word }: Ticket) {
        let slot = &self.slots[slot].word;
        let _ = slot.compare_exchange(word, word & USES, Ordering::AcqRel, Ordering::Relaxed);
    }

    pub fn withdraw_all(&self, holder: EndpointId) {
        for (slot, entry) in self.slots.iter().enumerate() {
            let word = entry.word.load(Ordering::Relaxed);
            if word >> 32 == holder.get().into() {
                self.withdraw(Ticket { slot, word });
            }
        }
    }

    /// The names of one space and number. A holder may have died since.
    pub fn find(&self, space: Space, number: u32) -> impl Iterator<Item = Holding> {
        let home = home(space, number);
        let reach = (self.reach[home / 16].load(Ordering::Acquire) as usize).min(SLOTS - 1);
        (home..=home + reach)
            .filter_map(move |index| self.read(index % SLOTS, space))
            .filter(move |held| held.name.number == number)
    }

    /// All the names of one space.
    pub fn all(&self, space: Space) -> impl Iterator<Item = Holding> {
        (0..SLOTS).filter_map(move |index| self.read(index, space))
    }

    #[inline]
    fn read(&self, index: usize, space: Space) -> Option<Holding> {
        let slot = &self.slots[index];
        let word = slot.word.load(Ordering::Acquire);
        let key = slot.key.load(Ordering::Relaxed);
        let [low, high] =
            slot.address.each_ref().map(|half| u128::from(half.load(Ordering::Relaxed)));
        fence(Ordering::Acquire);
        let whole = word & VISIBLE != 0 && slot.word.load(Ordering::Relaxed) == word;
        if !(whole && key >> 48 == space as u64) {
            return None;
        }
        let address = (high << 64 | low).to_le_bytes();
        let name = Name { space, number: key as u32, flags: (key >> 32) as u16, address };
        let ticket = Ticket { slot: index, word };
        Some(Holding { holder: EndpointId::new((word >> 32) as u32)?, name, ticket })
    }

    /// The endpoints that hold exactly this name.
    pub fn holders(&self, name: Name) -> impl Iterator<Item = EndpointId> {
        self.find(name.space, name.number)
            .filter(move |held| held.name == name)
            .map(|held| held.holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Box<Names> {
        // SAFETY: it is atomics only, for which zero is valid, and the layout is its own.
        unsafe {
            Box::from_raw(std::alloc::alloc_zeroed(std::alloc::Layout::new::<Names>()).cast())
        }
    }

    fn publish(
        names: &Names,
        holder: u32,
        name: &Name,
        exclusive: bool,
    ) -> Result<Ticket, Unclaimed> {
        let insert = || names.insert(id(holder), name).ok_or(Unclaimed::Full);
        names.publish((id(holder), name), |_| exclusive, insert, |ticket| names.withdraw(ticket))
    }

    fn id(number: u32) -> EndpointId {
        EndpointId::new(number).unwrap()
    }

    #[test]
    fn rivals_never_hold_one_name_together() {
        let (names, holders, wins) = (table(), AtomicU32::new(0), AtomicU32::new(0));
        let name = Name::of_address(Space::Port, [1; 16]);
        let names = &*names;
        let contend = &|me| {
            for ticket in (0..20_000).filter_map(|_| publish(names, me, &name, true).ok()) {
                assert_eq!(holders.fetch_add(1, Ordering::SeqCst), 0);
                wins.fetch_add(1, Ordering::Relaxed);
                holders.fetch_sub(1, Ordering::SeqCst);
                names.withdraw(ticket);
            }
        };
        std::thread::scope(|scope| (1..=3).for_each(|me| _ = scope.spawn(move || contend(me))));
        assert!(wins.into_inner() > 0);
    }

    #[test]
    fn a_full_table_says_so_and_a_stale_ticket_withdraws_nothing() {
        let names = table();
        let name =
            |n: usize| Name { space: Space::Port, number: n as u32, flags: 0, address: [0; 16] };
        let tickets: Vec<_> = (0..SLOTS).map(|n| names.insert(id(1), &name(n)).unwrap()).collect();
        assert_eq!(publish(&names, 2, &name(SLOTS), false), Err(Unclaimed::Full));
        names.withdraw(tickets[7]);
        publish(&names, 1, &name(SLOTS), false).unwrap();
        names.withdraw(tickets[7]);
        assert_eq!(names.holders(name(SLOTS)).collect::<Vec<_>>(), [id(1)]);
        names.withdraw_all(id(1));
        assert_eq!(names.holders(name(SLOTS)).count(), 0);
    }
}

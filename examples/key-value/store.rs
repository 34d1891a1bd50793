//! The hash table's operations, which take no lock, so a client may die at any point.
//!
//! A search READs a key's buckets, and then the block of each slot whose fingerprint matches. A change
//! WRITEs a new block and swings the slot to it by compare-and-swap. Every client tries a key's slots in
//! the same order, and none is ever emptied, so two that insert one key at once go for the same slot.
//!
//! A client remembers where it last found a key, and then needs one READ. That is safe because a writer
//! marks a block as outdated before it replaces it: a block without the mark is still the current one.

use std::collections::HashMap;

use cordage_fabric::{Device, Options};

use crate::Result;
use crate::layout::{self, LINE, MAX_BLOCK, OUTDATED, SLOTS, Slot};
use crate::node::Node;

/// A block that is unreadable this often in a row is damaged, and not merely being replaced.
const ATTEMPTS: u32 = 10_000;
/// The keys whose places a client remembers.
const REMEMBERED: usize = 1 << 18;

pub struct Store {
    nodes: Vec<Node>,
    /// The block that the last search found.
    block: Vec<u8>,
    /// By a key's hash.
    places: HashMap<u64, Place>,
}

/// A key's slot, or the empty one that it would get.
#[derive(Clone, Copy)]
struct Place {
    node: usize,
    at: u64,
    slot: Slot,
}

impl Store {
    pub fn open(nodes: &str) -> Result<Self> {
        let domain = Device::open(&Options::from_env()?)?.protection_domain()?;
        let nodes = nodes.split(',').map(|address| Node::open(&domain, address.trim()));
        Ok(Self { nodes: nodes.collect::<Result<_>>()?, block: Vec::new(), places: HashMap::new() })
    }

    /// `None` if the key is absent and its buckets are full.
    fn search(&mut self, key: &[u8], hash: u64) -> Result<Option<Place>> {
        let index = (layout::hash(&hash.to_le_bytes()) % self.nodes.len() as u64) as usize;
        let node = &self.nodes[index];
        let choices = node.layout.choices(hash);
        'attempt: for _ in 0..ATTEMPTS {
            let mut buckets = [0; 4 * LINE as usize];
            node.read(choices.map(|(start, _)| start), &mut buckets)?;
            // Taking the two choices in turn fills the emptier one first.
            for step in 0..4 * SLOTS {
                let (choice, overflow) = (step % 2, step / (2 * SLOTS));
                let (start, main) = choices[choice];
                let word = (main ^ overflow) * SLOTS + step / 2 % SLOTS;
                let slot =
                    Slot(u64::from_ne_bytes(buckets.as_chunks().0[choice * 2 * SLOTS + word]));
                let place = Place { node: index, at: start + 8 * word as u64, slot };
                if slot.0 == 0 {
                    return Ok(Some(place));
                }
                if slot.matches(hash) {
                    self.block.resize(usize::from(slot.lines()) * LINE as usize, 0);
                    node.read([slot.block()], &mut self.block)?;
                    match layout::checked_key(slot, &self.block) {
                        Some(found) if found == key => return Ok(Some(place)),
                        Some(_) => {}
                        None => continue 'attempt,
                    }
                }
            }
            return Ok(None);
        }
        Err("the table is damaged".into())
    }

    /// The value that the last search found.
    fn value(&self, place: &Place) -> Option<&[u8]> {
        layout::split(&self.block).filter(|_| place.slot.0 != 0)?.1
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        let hash = layout::hash(key);
        if let Some(&place @ Place { node, slot, .. }) = self.places.get(&hash) {
            self.block.resize(usize::from(slot.lines()) * LINE as usize, 0);
            self.nodes[node].read([slot.block()], &mut self.block)?;
            if self.block[OUTDATED] == 0 && layout::checked_key(slot, &self.block) == Some(key) {
                return Ok(self.value(&place));
            }
        }
        let Some(place) = self.search(key, hash)?.filter(|place| place.slot.0 != 0) else {
            return Ok(None);
        };
        if self.places.len() >= REMEMBERED {
            self.places.clear();
        }
        self.places.insert(hash, place);
        Ok(self.value(&place))
    }

    /// Replaces a key's value by what `new` makes of it, atomically. `None` stands for absence.
    pub fn change(
        &mut self,
        key: &[u8],
        new: impl Fn(Option<&[u8]>) -> Option<Vec<u8>>,
    ) -> Result<()> {
        let hash = layout::hash(key);
        loop {
            let place = self.search(key, hash)?;
            let old = place.as_ref().and_then(|place| self.value(place));
            let value = new(old);
            if old.is_none() && value.is_none() {
                return Ok(());
            }
            let place = place.ok_or("the key's buckets are full")?;
            let len = layout::block_len(key, value.as_deref());
            if len > MAX_BLOCK {
                return Err(format!("a record has at most {MAX_BLOCK} bytes").into());
            }
            let node = &mut self.nodes[place.node];
            let slot = node.allocate(len.div_ceil(LINE as usize) as u8)?.renewed(hash);
            node.write(slot.block(), &layout::encode(slot, key, value.as_deref()))?;
            if place.slot.0 != 0 {
                // If the block has been reused meanwhile, the mark only costs its readers a search.
                node.write(place.slot.block() + OUTDATED as u64, &[1])?;
            }
            if node.compare_and_swap(place.at, place.slot.0, slot.0)? != place.slot.0 {
                node.free(slot);
                continue;
            }
            if place.slot.0 != 0 {
                node.free(place.slot);
            }
            return Ok(());
        }
    }
}

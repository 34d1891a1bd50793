//! What a volume is, and which stores have all of it. Each of its stores keeps a copy.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::blocks::UNIT_BYTES;

/// The most stores that a volume can be spread over.
pub(crate) const MAX_STORES: usize = 16;
/// The largest volume. A cache's tags have room for the number of each of its blocks.
pub(crate) const MAX_VOLUME: u64 = 4 << 40;
pub(crate) const MAX_NAME: usize = 32;

/// Checks the name of a store or of a volume.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    ensure!(
        (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(allowed),
        "{name:?} is not a name: use 1 to {MAX_NAME} letters, digits, dots, dashes and underscores"
    );
    Ok(())
}

/// One server's hold on a volume. A store obeys the highest that it has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Term {
    /// Rises when an operator gives a store up, so that nothing on that store can win again.
    pub era: u32,
    pub number: u32,
    /// Random, to order servers that start together.
    pub server: u64,
}

/// Orders the records, or the flushes, of all of a volume's servers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Epoch {
    pub term: Term,
    pub count: u64,
}

/// A store's part in a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub store: String,
    /// A bit for each stripe that it holds. They follow each other in its replica.
    pub stripes: u16,
    /// Whether it has every write that has been flushed.
    pub current: bool,
    /// The member that leaves once this one is current.
    pub replaces: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// Random, to tell volumes of one name apart.
    pub id: u64,
    pub name: String,
    pub shape: Shape,
    /// The default until the volume has been made on all of its stores.
    pub epoch: Epoch,
    pub members: Vec<Member>,
    /// The write-back cache that may hold writes which the stores lack.
    pub cache: Option<u64>,
}

impl Record {
    pub fn member(&self, store: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.store == store)
    }

    pub fn check(&self) -> Result<()> {
        check_name(&self.name)?;
        self.shape.check()?;
        ensure!(self.members.len() <= MAX_STORES + 1, "a volume has at most {MAX_STORES} stores");
        self.members.iter().try_for_each(|member| {
            ensure!(self.shape.all_stripes() | member.stripes == self.shape.all_stripes());
            member.replaces.iter().chain([&member.store]).try_for_each(|name| check_name(name))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shape {
    /// In bytes.
    pub size: u64,
    pub stripes: u8,
    pub replicas: u8,
}

impl Shape {
    pub fn check(self) -> Result<()> {
        ensure!((1..=MAX_VOLUME).contains(&self.size), "a volume has from 512 B to 4 TiB");
        ensure!(
            self.size.is_multiple_of(512),
            "a volume's size is a multiple of 512 B, such as {} B",
            self.size.next_multiple_of(512)
        );
        let counts = 1..=MAX_STORES as u8;
        ensure!(
            counts.contains(&self.stripes) && counts.contains(&self.replicas),
            "a volume has from 1 to {MAX_STORES} stripes, and as many replicas"
        );
        Ok(())
    }

    /// Deals the replicas of each stripe out to the stores in turn.
    pub fn place(self, stores: &[String]) -> Result<Vec<Member>> {
        self.check()?;
        let (stripes, replicas) = (usize::from(self.stripes), usize::from(self.replicas));
        ensure!(
            stripes.max(replicas) <= stores.len(),
            "{stripes} stripes and {replicas} replicas need at least {} stores, not {}",
            stripes.max(replicas),
            stores.len()
        );
        let member = |store: &String| Member {
            store: store.clone(),
            stripes: 0,
            current: true,
            replaces: None,
        };
        let mut members: Vec<_> = stores.iter().take(stripes * replicas).map(member).collect();
        for copy in 0..stripes * replicas {
            members[copy % stores.len()].stripes |= 1 << (copy / replicas);
        }
        Ok(members)
    }

    pub fn all_stripes(self) -> u16 {
        u16::MAX >> (16 - self.stripes)
    }

    pub fn units_per_stripe(self) -> u32 {
        self.size.div_ceil(UNIT_BYTES * u64::from(self.stripes)) as u32
    }

    /// The units of a replica that holds these stripes.
    pub fn replica_units(self, stripes: u16) -> u32 {
        self.units_per_stripe() * stripes.count_ones()
    }

    pub fn stripe_of(self, unit: u32) -> u32 {
        unit % u32::from(self.stripes)
    }

    /// The volume's unit that is a stripe's `index`th.
    pub fn unit_of(self, stripe: u32, index: u32) -> u32 {
        index * u32::from(self.stripes) + stripe
    }

    /// Where a unit of the volume lies in a replica that holds these stripes.
    pub fn in_replica(self, stripes: u16, unit: u32) -> u32 {
        let earlier = stripes & ((1 << self.stripe_of(unit)) - 1);
        self.replica_units(earlier) + unit / u32::from(self.stripes)
    }
}

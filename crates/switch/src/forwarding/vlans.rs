//! Sets of VLANs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A set of VLANs, written like `10,20-29` or `all`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Vlans(Vec<u64>);

impl Vlans {
    pub(crate) const LAST: u16 = 4094;

    pub(crate) fn all() -> Self {
        let mut words = vec![u64::MAX; 64];
        (words[0], words[63]) = (u64::MAX << 1, u64::MAX >> 1);
        Self(words)
    }

    pub(crate) fn contains(&self, vlan: u16) -> bool {
        self.0.get(usize::from(vlan / 64)).is_some_and(|word| word >> (vlan % 64) & 1 == 1)
    }

    /// Zero is no VLAN, and adds nothing.
    pub(crate) fn with(mut self, vlan: u16) -> Self {
        self.0.resize(64, 0);
        self.0[usize::from(vlan / 64)] |= u64::from(vlan != 0) << (vlan % 64);
        self
    }

    pub(crate) fn first(&self) -> Option<u16> {
        let word = self.0.iter().take(64).position(|word| *word != 0)?;
        Some(word as u16 * 64 + self.0[word].trailing_zeros() as u16)
    }

    fn combine(&self, other: &Self, each: fn(u64, u64) -> u64) -> Self {
        let word = |set: &Self, at| set.0.get(at).copied().unwrap_or(0);
        Self((0..64).map(|at| each(word(self, at), word(other, at))).collect())
    }

    pub(crate) fn and(&self, other: &Self) -> Self {
        self.combine(other, |one, other| one & other)
    }

    pub(crate) fn or(&self, other: &Self) -> Self {
        self.combine(other, |one, other| one | other)
    }
}

impl PartialEq for Vlans {
    fn eq(&self, other: &Self) -> bool {
        self.combine(other, |one, other| one ^ other).first().is_none()
    }
}

impl FromStr for Vlans {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match &*text.trim().to_ascii_lowercase() {
            "all" => return Ok(Self::all()),
            "none" => return Ok(Self::default()),
            _ => {}
        }
        text.split(',').try_fold(Self::default(), |set, part| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse(), last.trim().parse()) {
                (Ok(first @ 1..), Ok(last @ ..=Self::LAST)) if first <= last => {
                    Ok((first..=last).fold(set, Self::with))
                }
                _ => Err(format!(
                    "{part:?} is not a VLAN from 1 to {}, or a range such as 10-19",
                    Self::LAST
                )),
            }
        })
    }
}

impl fmt::Display for Vlans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members: Vec<u16> = (1..=Self::LAST).filter(|vlan| self.contains(*vlan)).collect();
        let runs = members.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}
